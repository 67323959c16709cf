#include "daemon/remote/redis.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_PORT = 6379 };

/* Undoes %XX in place. */
static char *unescape(char *text) {
    char *to = text;
    for (const char *from = text; *from; from++) {
        bool escape = from[0] == '%' && isxdigit((uint8_t)from[1]) && isxdigit((uint8_t)from[2]);
        *to++ = (char)(escape ? strtol((char[]){from[1], from[2], '\0'}, NULL, 16) : *from);
        from += escape ? 2 : 0;
    }
    *to = '\0';
    return text;
}

/* Ends a string at `mark`, and returns what followed it. */
static char *cut(char *mark) {
    if (mark)
        *mark = '\0';
    return mark ? mark + 1 : "";
}

static bool is_digits(const char *text, size_t most) {
    return strlen(text) <= most && !text[strspn(text, "0123456789")];
}

/* The message never quotes the URL, which may hold a password. */
static noreturn void reject(Arena *arena) {
    arena_fail(arena, ERROR_INVALID,
               "GCD_REMOTE must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]");
}

Redis redis_parse(Arena *arena, const char *url, double timeout) {
    static const char scheme[] = "redis://";
    if (strncmp(url, scheme, strlen(scheme)) != 0)
        reject(arena);
    Redis redis = {.user = "", .password = ""};
    char *host = arena_format(arena, "%s", url + strlen(scheme)), *at = strrchr(host, '@');
    if (at) {
        char *login = host;
        host = cut(at);
        char *colon = strchr(login, ':');
        redis.password = unescape(colon ? cut(colon) : login);
        redis.user = colon ? unescape(login) : "";
    }
    redis.database = cut(strchr(host, '/'));
    char *bracket = host[0] == '[' ? strchr(host, ']') : NULL; /* around an IPv6 address */
    const char *port = cut(strchr(bracket ? bracket : host, ':'));
    redis.host = host + (bracket != NULL);
    redis.port = *port && is_digits(port, 5) ? (int)strtol(port, NULL, 10)
                 : *port                     ? 0
                                             : DEFAULT_PORT;
    if (*cut(bracket) || !*redis.host || !redis.port || redis.port > UINT16_MAX ||
        !is_digits(redis.database, 9))
        reject(arena);
    redis.timeout.tv_sec = (time_t)timeout;
    redis.timeout.tv_usec = (suseconds_t)((timeout - (double)redis.timeout.tv_sec) * 1e6);
    return redis;
}

void redis_close(Redis *redis) {
    redisFree(redis->context);
    redis->context = NULL;
}

static bool lose(Redis *redis, Error *error) {
    const redisContext *context = redis->context;
    bool timed_out = context && context->err == REDIS_ERR_IO && errno == EAGAIN;
    error_set(error, ERROR_SYSTEM, "%s",
              timed_out ? "it did not answer in time"
              : context ? context->errstr
                        : "out of memory");
    redis_close(redis);
    return false;
}

static redisReply *check(Redis *redis, redisReply *reply, Error *error) {
    if (!reply) {
        lose(redis, error);
    } else if (reply->type == REDIS_REPLY_ERROR) {
        error_set(error, ERROR_INVALID, "%.200s", reply->str);
        freeReplyObject(reply);
        return NULL;
    }
    return reply;
}

static bool is_accepted(Redis *redis, redisReply *reply, Error *error) {
    reply = check(redis, reply, error);
    freeReplyObject(reply);
    return reply;
}

static bool log_in(Redis *redis, Error *error) {
    redisContext *context = redis->context =
        redisConnectWithTimeout(redis->host, redis->port, redis->timeout);
    if (!context || context->err || redisSetTimeout(context, redis->timeout) != REDIS_OK)
        return lose(redis, error);
    fcntl(context->fd, F_SETFD, FD_CLOEXEC);
    const char *words[] = {"AUTH", *redis->user ? redis->user : redis->password, redis->password};
    if ((!*redis->password ||
         is_accepted(redis, redisCommandArgv(context, *redis->user ? 3 : 2, words, NULL), error)) &&
        (!*redis->database ||
         is_accepted(redis, redisCommand(context, "SELECT %s", redis->database), error)))
        return true;
    error->code = ERROR_SYSTEM;
    redis_close(redis);
    return false;
}

/* Servers close connections that have been idle, so an old one that has ended is tried anew. */
redisReply *redis_ask(Redis *redis, Error *error, const char *format, va_list args) {
    for (;;) {
        bool is_old = redis->context;
        if (!is_old && !log_in(redis, error))
            return NULL;
        va_list copy;
        va_copy(copy, args);
        errno = 0;
        redisReply *reply = redisvCommand(redis->context, format, copy);
        va_end(copy);
        if (reply || !is_old || errno == EAGAIN)
            return check(redis, reply, error);
        redis_close(redis);
    }
}
