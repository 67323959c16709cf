/* Reading the files of an exported directory, or one that the user names. docs/formats.md has the
 * layout. The functions that read fail the folder's arena. */
#pragma once

#include <jansson.h>

#include "common/wire.h"

/* Zero-initialise all but the path. What is read lasts until the folder is closed. */
typedef struct {
    const char *path;    /* NULL if files are named by their own paths */
    const char *reading; /* the path that an error is blamed on, or NULL */
    Arena arena;
    LIST(Bytes) maps;
    LIST(json_t *) documents;
} Folder;

/* As arena_try(), and an error names the file that was being read. */
bool folder_try(Folder *folder, void (*body)(void *context), void *context, Error *error);
/* Gives up the files' bytes. What has been parsed or copied stays. */
void folder_unmap(Folder *folder);
void folder_close(Folder *folder);

/* Later errors are this file's. */
void folder_blame(Folder *folder, const char *name);
Bytes folder_read(Folder *folder, const char *name);
/* Of a file whose name holds its checksum. That of a text leaves out what an editor may change. */
Bytes folder_read_checked(Folder *folder, const char *name);
Bytes folder_read_checked_text(Folder *folder, const char *name);

json_t *folder_parse(Folder *folder, Bytes json);
/* As json_unpack(). */
void folder_unpack(Folder *folder, json_t *value, const char *format, ...);
/* In hexadecimal. */
const char *folder_checksum(Folder *folder, Bytes bytes);
