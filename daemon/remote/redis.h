/* A blocking connection to Redis or Valkey, made when it is first needed. One thread at a time. */
#pragma once

#include <hiredis.h>

#include "common/arena.h"

typedef struct {
    const char *host, *user, *password, *database; /* the last three may be "" */
    int port;
    struct timeval timeout; /* for connecting, and for each read and write */
    redisContext *context;
} Redis;

/* Reads redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]. Fails the arena on anything else. */
Redis redis_parse(Arena *arena, const char *url, double timeout);
/* As redisvCommand(). NULL on failure: ERROR_INVALID if the server has refused this command, and
 * ERROR_SYSTEM if it cannot be used at all. */
redisReply *redis_ask(Redis *redis, Error *error, const char *format, va_list args);
void redis_close(Redis *redis);
