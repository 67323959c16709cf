/* Which daemon to ask, whether to trust it, and what to do when it is absent or dies. */
#include "client/lib/daemon.h"

#include <errno.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "build_info.h"
#include "client/lib/channel.h"
#include "common/graph.h"
#include "common/log.h"
#include "common/peers.h"
#include "common/settings.h"

static const double GREETING_SECONDS = 10;
static const double SHUNNING_SECONDS = 60; /* of a system daemon that has not answered */
enum { MAX_ATTEMPTS = 10 };
/* What a process says once. The numbers before these are the daemon's settings. */
enum { NOTICE_UNCACHED = DAEMON_SETTINGS, NOTICE_SYSTEM_DAEMON, NOTICE_OTHER_BUILD };

typedef struct {
    Channel channel;
    const Places *places;
    const Request *request; /* NULL only greets */
    Gcd__Reply__KindCase expected;
    double seconds;
    bool is_system, greeted;
    Reply *reply;
} Exchange;

static bool is_news(int notice) {
    static atomic_uint told;
    return !(atomic_fetch_or(&told, 1U << notice) & 1U << notice);
}

/* The daemon's kernels will run in this process. */
static void require_trust(const Exchange *x) {
    Arena *arena = x->channel.arena;
    const char *named = setting_read(arena, SETTING_DAEMON_USER).text;
    struct ucred daemon;
    struct stat dir;
    uid_t user;
    if (!peer_credentials(x->channel.socket, &daemon))
        arena_fail(arena, ERROR_DAEMON, "cannot tell who listens at %s", x->channel.path);
    if (peer_is_trusted(daemon.uid) ||
        (named && peer_user_named(named, &user) && user == daemon.uid) ||
        (!strcmp(x->channel.path, SYSTEM_SOCKET) && stat(SYSTEM_DIR, &dir) == 0 &&
         dir.st_uid == daemon.uid))
        return;
    arena_fail(arena, ERROR_DAEMON,
               "the daemon at %s runs as user %u; to trust it, set GCD_DAEMON_USER=%u",
               x->channel.path, daemon.uid, daemon.uid);
}

/* A label is no reason to fail a job, so it is made to fit. */
static char *job_label(Arena *arena) {
    const char *given = setting_read(arena, SETTING_JOB).text;
    char *label = arena_format(arena, "%.*s", MAX_JOB, given ? given : "");
    for (char *at = label; *at; at++)
        if (!graph_is_word((char[]){*at, '\0'}))
            *at = '_';
    return label;
}

static void mention_ignored_settings(const Channel *channel, const Gcd__Hello *daemon) {
    for (SettingId id = SETTING_CACHE_DIR; id < DAEMON_SETTINGS; id++) {
        if (!setting_variable(setting_name(id)))
            continue;
        const char *ours = setting_show(channel->arena, id, setting_read(channel->arena, id));
        for (size_t i = 0; i < daemon->n_settings; i++) {
            const Gcd__Setting *its = daemon->settings[i];
            if (!strcmp(its->name, setting_name(id)) && strcmp(its->value, ours) != 0 &&
                is_news((int)id))
                log_line(LOG_WARNING, "%s=%s is ignored: the daemon at %s has %s (%s)", its->name,
                         ours, channel->path, *its->value ? its->value : "none", its->origin);
        }
    }
}

/* A daemon that the user has named is used all the same. The system's is passed over. */
static void check_versions(const Exchange *x, const Gcd__Hello *daemon) {
    Arena *arena = x->channel.arena;
    const char *ours = x->places->nvrtc_version;
    bool is_same = !strcmp(daemon->build, GCD_BUILD);
    if (is_same && x->is_system && x->places->nvrtc[0] &&
        strtol(daemon->nvrtc, NULL, 10) != strtol(ours, NULL, 10))
        arena_fail(arena, ERROR_DAEMON, "its NVRTC is %.16s, and this gcd's is %s", daemon->nvrtc,
                   ours);
    if (is_same)
        return;
    const char *mismatch =
        arena_format(arena, "it is gcd %s (build %s), and this is gcd %s (build %s)",
                     daemon->version, daemon->build, GCD_VERSION, GCD_BUILD);
    if (x->is_system)
        arena_fail(arena, ERROR_DAEMON, "%s", mismatch);
    if (*daemon->build && is_news(NOTICE_OTHER_BUILD))
        log_line(LOG_WARNING, "using the daemon at %s, though %s", x->channel.path, mismatch);
}

static void greet(Exchange *x) {
    Arena *arena = x->channel.arena;
    Request *request = daemon_request(arena, GCD__REQUEST__KIND_HELLO);
    request->hello = MESSAGE(arena, hello);
    request->hello->protocol = PROTOCOL_VERSION;
    request->hello->version = GCD_VERSION;
    request->hello->job = job_label(arena);
    require_trust(x);
    x->reply = channel_ask(&x->channel, request, GCD__REPLY__KIND_HELLO,
                           fmin(x->seconds, GREETING_SECONDS));
    const Gcd__Hello *daemon = x->reply->hello;
    check_versions(x, daemon);
    x->greeted = true;
    mention_ignored_settings(&x->channel, daemon);
}

static void converse(void *context) {
    Exchange *x = context;
    greet(x);
    if (x->request)
        x->reply = channel_ask(&x->channel, x->request, x->expected, x->seconds);
    const char *uncached =
        x->reply->kind_case == GCD__REPLY__KIND_COMPILED ? x->reply->compiled->uncached : "";
    if (*uncached && is_news(NOTICE_UNCACHED))
        log_line(LOG_WARNING, "a graph was compiled, but not cached: %s", uncached);
}

static bool exchange(Exchange *x, Error *error) {
    x->greeted = false;
    bool answered = arena_try(x->channel.arena, converse, x, error);
    channel_close(&x->channel);
    return answered;
}

/* After a start, the socket may still be another starter's to bind, so both are tried again for a
 * while. */
static bool connect_to_own(Exchange *x, const Places *places, Starting starting) {
    Arena *arena = x->channel.arena;
    double end = log_clock() + fmin(x->seconds, GREETING_SECONDS);
    for (unsigned pause = 0;; pause = pause < 100000 ? 2 * pause + 1000 : pause) {
        Error error;
        int cause = channel_open(&x->channel, places->socket);
        bool absent = cause == ENOENT || cause == ECONNREFUSED;
        if (!cause || (absent && starting == NEVER_START))
            return !cause;
        if (absent && !setting_read(arena, SETTING_AUTOSTART).number)
            arena_fail(arena, ERROR_DAEMON, "no daemon listens at %s, and GCD_AUTOSTART is 0",
                       places->socket);
        if ((!absent && cause != EAGAIN) || log_clock() > end)
            arena_fail(arena, ERROR_DAEMON, "cannot connect to %s: %s", places->socket,
                       strerror(cause));
        usleep(pause);
        if (absent && !daemon_start(places, &error))
            arena_raise(arena, &error);
    }
}

/* A daemon that others share would refuse it. */
static bool is_for_emulator(const Request *request) {
    bool compiles = request && (request->kind_case == GCD__REQUEST__KIND_COMPILE ||
                                request->kind_case == GCD__REQUEST__KIND_PLAN);
    return compiles && !strcmp(request->compile->options->target, "emu");
}

/* The system's daemon comes first, if there is one that will have this client. */
static Reply *ask(Exchange *x, Starting starting) {
    static _Atomic double shunned_until;
    const Places *places = x->places;
    bool may_use_system =
        places->is_default && !is_for_emulator(x->request) && log_clock() > shunned_until;
    x->seconds = setting_read(x->channel.arena, SETTING_TIMEOUT).number;
    for (int attempt = 1;; attempt++) {
        Error error;
        x->is_system = may_use_system && channel_open(&x->channel, SYSTEM_SOCKET) == 0;
        if (!x->is_system && !connect_to_own(x, places, starting))
            return NULL;
        if (exchange(x, &error))
            return x->reply;
        if (x->is_system && !x->greeted) {
            may_use_system = false;
            shunned_until = log_clock() + SHUNNING_SECONDS;
            if (is_news(NOTICE_SYSTEM_DAEMON))
                log_line(LOG_WARNING, "not using the daemon at %s: %s", SYSTEM_SOCKET,
                         error.message);
        } else if (!x->channel.lost || attempt >= MAX_ATTEMPTS) {
            arena_raise(x->channel.arena, &error);
        }
    }
}

Reply *daemon_ask(Arena *arena, const Places *places, Starting starting, const Request *request,
                  Gcd__Reply__KindCase expected) {
    return ask(&(Exchange){{arena}, places, request, expected}, starting);
}

const char *daemon_find(Arena *arena, const Places *places) {
    Exchange x = {{arena}, places};
    return ask(&x, NEVER_START) ? x.channel.path : NULL;
}

Request *daemon_request(Arena *arena, Gcd__Request__KindCase kind) {
    Request *request = MESSAGE(arena, request);
    request->kind_case = kind;
    request->stats = MESSAGE(arena, empty); /* the fields of a oneof share their memory */
    return request;
}
