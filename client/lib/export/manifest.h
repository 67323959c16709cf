/* The manifest of an exported directory: its names, and which file holds what. */
#pragma once

#include "client/lib/export/folder.h"

#define MANIFEST "manifest.json"

enum { EXPORT_FORMAT = 1 };

typedef LIST(const char *) Names;

typedef struct {
    const char *text;    /* a file */
    const char *kernels; /* a file, or NULL if there is none for the target */
    Names weights;       /* the graph's inputs, after the model's own */
} ExportedGraph;

typedef struct {
    Names inputs, outputs;
    const char *weights, *example; /* files */
    LIST(ExportedGraph *) graphs;  /* the most general is last */
} Manifest;

/* Fails the folder's arena. The result lasts as long as the folder. */
Manifest manifest_read(Folder *folder, const char *target);
