/* One thread, the courier, talks to the server. The loop keeps the time, so no wait depends on
 * what the courier is stuck in. */
#include "daemon/remote/fleet.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log.h"
#include "common/system/file.h"
#include "daemon/remote/redis.h"
#include "daemon/workers/workers.h"

#define ENTRY "gcd:entry:%s"
#define LEASE "gcd:lease:%s"

enum { LEASE_MILLISECONDS = 10000, FEWEST_KEY_BYTES = 32, MOST_KEY_BYTES = 4096 };
static const double RENEWAL_SECONDS = 2, REST_SECONDS = 30;

struct Fleet {
    Arena arena;
    const Setting *settings;
    Cache *cache;
    Secret secret;
    Workers *courier;
    Redis redis;                  /* the courier's */
    _Atomic double resting_until; /* the server is left alone till then */
    _Atomic double busy_since;    /* of the courier, with its present step; else 0 */
    atomic_bool warned;
    Claim *claims;
};

struct Claim {
    Task task;
    void (*step)(Claim *claim);
    Claim *next;
    Fleet *fleet;
    Key key;
    void (*answer)(void *context, const CacheEntry *found); /* NULL once it has been called */
    void *context;
    double asked, step_began;
    bool running, settled;
    Arena parcel;
    Bytes sealed;
    /* The courier's, while a step runs. */
    bool found, rejected, leased, contested;
    Arena arena;
    CacheEntry entry;
    Bytes fetched;
};

static bool is_resting(const Fleet *fleet) {
    return log_clock() < fleet->resting_until;
}

/* Warns once until an entry has next been stored or fetched. */
static void report(Fleet *fleet, const Error *error) {
    if (is_resting(fleet))
        return;
    if (error->code == ERROR_SYSTEM)
        fleet->resting_until = log_clock() + REST_SECONDS;
    cache_count(fleet->cache, COUNTER_remote_errors, 1);
    log_line(atomic_exchange(&fleet->warned, true) ? LOG_INFO : LOG_WARNING,
             "%s the remote cache at %s:%d: %s",
             error->code == ERROR_SYSTEM ? "for a while, doing without" : "refused by",
             fleet->redis.host, fleet->redis.port, error->message);
}

/* The courier's steps */

/* NULL if the server rests or fails. */
static redisReply *ask(Fleet *fleet, const char *format, ...) {
    Error error;
    if (is_resting(fleet))
        return NULL;
    va_list args;
    va_start(args, format);
    redisReply *reply = redis_ask(&fleet->redis, &error, format, args);
    va_end(args);
    if (!reply)
        report(fleet, &error);
    return reply;
}

static void open_entry(void *context) {
    Claim *c = context;
    c->entry = record_open(&c->arena, c->fetched, &c->fleet->secret);
    if (!key_equal(&c->entry.key, &c->key))
        arena_fail(&c->arena, ERROR_INVALID, "it is the entry of another key");
}

static bool fetch(Claim *c) {
    Fleet *fleet = c->fleet;
    Error error;
    redisReply *reply = ask(fleet, "GET " ENTRY, c->key.hex);
    if (reply && reply->type == REDIS_REPLY_STRING) {
        arena_free(&c->arena);
        c->fetched = (Bytes){reply->len, (uint8_t *)reply->str};
        c->found = arena_try(&c->arena, open_entry, c, &error);
        if (!c->found && !c->rejected) {
            c->rejected = true;
            cache_count(fleet->cache, COUNTER_remote_rejected, 1);
            log_line(LOG_WARNING, "ignoring the remote entry %s: %s", c->key.hex, error.message);
        }
    }
    freeReplyObject(reply);
    return c->found;
}

/* Whoever last held the lease may have published between the first look and the taking of it. */
static void look(Claim *c) {
    c->contested = false;
    if (fetch(c))
        return;
    redisReply *reply = ask(c->fleet, "SET " LEASE " 1 NX PX %d", c->key.hex, LEASE_MILLISECONDS);
    c->contested = reply && reply->type == REDIS_REPLY_NIL;
    c->leased = reply && !c->contested;
    freeReplyObject(reply);
    if (c->leased)
        fetch(c);
}

static void renew(Claim *c) {
    freeReplyObject(ask(c->fleet, "PEXPIRE " LEASE " %d", c->key.hex, LEASE_MILLISECONDS));
}

static void publish(Claim *c) {
    Fleet *fleet = c->fleet;
    int expiry = (int)fleet->settings[SETTING_REMOTE_EXPIRY].number;
    redisReply *reply = c->sealed.len ? ask(fleet, "SET " ENTRY " %b EX %d", c->key.hex,
                                            c->sealed.data, c->sealed.len, expiry)
                        : c->found    ? ask(fleet, "EXPIRE " ENTRY " %d", c->key.hex, expiry)
                                      : NULL;
    if (c->leased)
        freeReplyObject(ask(fleet, "DEL " LEASE, c->key.hex));
    if (reply)
        fleet->warned = false;
    cache_count(fleet->cache, COUNTER_remote_stores, reply && c->sealed.len);
    freeReplyObject(reply);
}

static void run_step(Task *task) {
    Claim *c = CONTAINER_OF(task, Claim, task);
    c->fleet->busy_since = log_clock();
    c->step(c);
    c->fleet->busy_since = 0;
}

/* The loop's part */

/* A step may also be late because of those that are queued before it, which is not the server's
 * fault. */
static bool is_stuck(const Fleet *fleet, double timeouts) {
    double since = fleet->busy_since;
    return since && log_clock() - since > timeouts * fleet->settings[SETTING_REMOTE_TIMEOUT].number;
}

static void give_answer(Claim *c, const CacheEntry *found) {
    void (*answer)(void *, const CacheEntry *) = c->answer;
    c->answer = NULL;
    answer(c->context, found);
}

static void finish_step(Task *task);

static void begin_step(Claim *c, void (*step)(Claim *claim)) {
    c->step = step;
    c->task = (Task){run_step, finish_step};
    c->running = true;
    c->step_began = log_clock();
    workers_submit(c->fleet->courier, &c->task, NULL);
}

static void finish_step(Task *task) {
    Claim *c = CONTAINER_OF(task, Claim, task), **link = &c->fleet->claims;
    c->running = false;
    if (c->step == publish) {
        while (*link != c)
            link = &(*link)->next;
        *link = c->next;
        arena_free(&c->arena);
        arena_free(&c->parcel);
        free(c);
    } else if (c->settled) {
        begin_step(c, publish);
    } else if (c->answer && !c->contested) {
        give_answer(c, c->found ? &c->entry : NULL);
    }
}

Claim *fleet_ask(Fleet *fleet, const Key *key,
                 void (*answer)(void *context, const CacheEntry *found), void *context) {
    Claim *c = fleet && !is_resting(fleet) && !is_stuck(fleet, 1) ? malloc(sizeof *c) : NULL;
    if (!c)
        return NULL;
    *c = (Claim){.next = fleet->claims, fleet, *key, answer, context, log_clock()};
    fleet->claims = c;
    begin_step(c, look);
    return c;
}

void fleet_settle(Claim *c, Arena *arena, Bytes sealed) {
    if (!c)
        return;
    c->settled = true;
    c->sealed = sealed;
    c->parcel = *arena;
    *arena = (Arena){0};
    if (!c->running)
        begin_step(c, publish);
}

void fleet_tick(Fleet *fleet, bool patient) {
    double now = log_clock();
    for (Claim *c = fleet ? fleet->claims : NULL; c; c = c->next) {
        double step = now - c->step_began;
        if (c->running && c->answer && step > fleet->settings[SETTING_REMOTE_TIMEOUT].number) {
            if (is_stuck(fleet, 0.5))
                report(fleet, &(Error){ERROR_SYSTEM, NO_CALL, "it did not answer in time"});
            give_answer(c, NULL);
        } else if (!c->running && c->answer) {
            if (patient && now - c->asked < fleet->settings[SETTING_DEADLINE].number)
                begin_step(c, look);
            else
                give_answer(c, NULL);
        } else if (!c->running && c->leased && step > RENEWAL_SECONDS) {
            begin_step(c, renew);
        }
    }
}

Bytes fleet_seal(const Fleet *fleet, Arena *arena, const CacheEntry *entry) {
    return record_seal(arena, entry, &fleet->secret);
}

/* Opening and closing */

/* White space at the file's end does not count, since tools add and drop it. */
static bool read_secret(Secret *secret, const char *path, Error *error) {
    if (!path)
        return error_set(error, ERROR_INVALID, "GCD_REMOTE needs GCD_REMOTE_KEY_FILE");
    struct stat status;
    size_t size = 0;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    char *key =
        file >= 0 && fstat(file, &status) == 0 ? file_read(file, MOST_KEY_BYTES, &size) : NULL;
    const char *fault = !key                   ? strerror(errno)
                        : status.st_mode & 007 ? "it is open to all users"
                                               : NULL;
    while (key && size && strchr(" \t\r\n", key[size - 1]))
        size--;
    if (!fault && size < FEWEST_KEY_BYTES)
        fault = "it has fewer than 32 bytes";
    if (!fault)
        crypto_generichash(secret->bytes, sizeof secret->bytes, (uint8_t *)key, size, NULL, 0);
    free(key);
    if (file >= 0)
        close(file);
    return !fault || error_set(error, ERROR_INVALID, "cannot use the key in %s: %s", path, fault);
}

static void read_url(void *context) {
    Fleet *fleet = context;
    fleet->redis = redis_parse(&fleet->arena, fleet->settings[SETTING_REMOTE].text,
                               fleet->settings[SETTING_REMOTE_TIMEOUT].number);
}

Fleet *fleet_open(uv_loop_t *loop, Cache *cache, const Setting settings[DAEMON_SETTINGS],
                  Error *error) {
    Fleet *fleet = calloc(1, sizeof *fleet);
    if (!fleet) {
        error_set(error, ERROR_MEMORY, "out of memory");
        return NULL;
    }
    fleet->settings = settings;
    fleet->cache = cache;
    if (arena_try(&fleet->arena, read_url, fleet, error) &&
        read_secret(&fleet->secret, settings[SETTING_REMOTE_KEY_FILE].text, error) &&
        (fleet->courier = workers_start(loop, 1, 0, error)))
        return fleet;
    fleet_close(fleet);
    return NULL;
}

bool fleet_busy(const Fleet *fleet) {
    return fleet && fleet->claims;
}

void fleet_close(Fleet *fleet) {
    if (!fleet)
        return;
    if (fleet->courier)
        workers_stop(fleet->courier);
    redis_close(&fleet->redis);
    arena_free(&fleet->arena);
    free(fleet);
}
