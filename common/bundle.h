/* A bundle is a cache's entries in one file: a line that names the format, a frame for each entry,
 * and an empty frame, by which a file that was cut short is known. What is in a frame is the
 * daemon's business. Everything here fails the arena on an error. */
#pragma once

#include <stdio.h>

#include "common/wire.h"

void bundle_write_start(Arena *arena, FILE *file);
/* An empty entry ends the bundle. */
void bundle_write(Arena *arena, FILE *file, Bytes entry);

void bundle_read_start(Arena *arena, FILE *file);
/* Empty at the bundle's end. */
Bytes bundle_read(Arena *arena, FILE *file);
