/* Writing a file so that a failure leaves what was there. The new one is written beside it, and
 * takes its name only when it is whole. A device or a pipe is simply written to. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "common/error.h"

/* Zero-initialise it. */
typedef struct {
    FILE *file;
    char path[PATH_MAX];
    char temporary[PATH_MAX + 32]; /* the file being written; empty if that is `path` */
} Replacement;

bool replacement_open(Replacement *r, const char *path, Error *error);
/* It also closes the file, and abandons it on a failure. */
bool replacement_commit(Replacement *r, Error *error);
/* Does nothing after a commit. */
void replacement_abandon(Replacement *r);
