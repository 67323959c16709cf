/* A frame from a client, read and checked. Nothing in it is trusted until it has passed here. */
#pragma once

#include "common/wire.h"
#include "daemon/compiler/target.h"

typedef struct {
    const Request *request;
    const Target *target; /* if it has a graph; likewise the text */
    const char *text;     /* all that the compiler will read */
} ParsedRequest;

/* Fails the arena on a mistake. The request is set as soon as it has been unpacked. */
void parse_request(Arena *arena, Bytes frame, ParsedRequest *parsed);
