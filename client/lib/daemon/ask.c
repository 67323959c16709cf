/* Which daemon to ask, whether to trust it, and what to do when it is absent, dies or freezes. */
#include "client/lib/daemon/ask.h"

#include <errno.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "build_info.h"
#include "client/lib/daemon/channel.h"
#include "client/lib/daemon/start.h"
#include "client/lib/daemon/wait.h"
#include "common/abilities.h"
#include "common/graph/graph.h"
#include "common/log.h"
#include "common/settings.h"
#include "common/system/ceilings.h"
#include "common/system/peers.h"
#include "common/table.h"

static const double SILENCE_SECONDS = 10;  /* after which a daemon counts as frozen */
static const double MOMENT_SECONDS = 0.1;  /* that a frozen one then gets to show that it is not */
static const double SHUNNING_SECONDS = 60; /* of a system daemon that will not do, or of starting */
enum { MAX_ATTEMPTS = 10 };
/* What a process says once. The numbers before these are the daemon's settings. */
enum { NOTICE_UNCACHED = DAEMON_SETTINGS, NOTICE_SYSTEM_DAEMON, NOTICE_OTHER_BUILD };

typedef struct {
    Channel channel;
    const Paths *paths;
    const Request *request; /* NULL only greets */
    Gcd__Reply__KindCase expected;
    Patience patience;
    bool is_system, greeted;
    bool would_start; /* a daemon of its own, in place of one that has less room */
    Reply *reply;
} Exchange;

/* What this process remembers of daemons, each by a hash of its socket's path. */
static _Atomic uint64_t frozen, frozen_at_start;
static _Atomic double starting_shunned_until;

static uint64_t hash_of(const char *path) {
    return table_hash(path, strlen(path));
}

static double greeting_seconds(const Exchange *x) {
    return frozen == hash_of(x->channel.path) ? fmin(MOMENT_SECONDS, x->patience.silence)
                                              : x->patience.silence;
}

/* Always in the same words, so that a user is warned once. */
static void note_frozen(const Exchange *x, Error *error) {
    frozen = hash_of(x->channel.path);
    error_set(error, ERROR_DAEMON, "the daemon at %s did not answer within %g seconds",
              x->channel.path, x->patience.silence);
}

static void forget_frozen(const char *path) {
    atomic_compare_exchange_strong(&frozen, &(uint64_t){hash_of(path)}, 0);
}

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
    const char *ours = x->paths->nvrtc_version;
    bool is_same = !strcmp(daemon->build, GCD_BUILD);
    if (is_same && x->is_system && x->paths->nvrtc[0] &&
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
    request->hello->pulse = true;
    if (x->would_start && !x->is_system) {
        Ceilings own =
            ceilings_read(CEILINGS_WHEN_LIFTED, setting_read(arena, SETTING_DEADLINE).number);
        request->hello->ceilings = arena_copy(arena, own.at, sizeof own.at);
        request->hello->n_ceilings = CEILINGS;
    }
    require_trust(x);
    x->reply = channel_ask(&x->channel, request, GCD__REPLY__KIND_HELLO,
                           (Patience){x->patience.silence, greeting_seconds(x)});
    forget_frozen(x->channel.path);
    atomic_compare_exchange_strong(&frozen_at_start, &(uint64_t){hash_of(x->channel.path)}, 0);
    const Gcd__Hello *daemon = x->reply->hello;
    check_versions(x, daemon);
    x->greeted = true;
    mention_ignored_settings(&x->channel, daemon);
}

/* With the abilities that both sides have, and no field that the daemon does not know. */
static const Request *fit_request(Arena *arena, const Request *given, const Gcd__Hello *daemon) {
    Request *request = arena_copy(arena, given, sizeof *given);
    if (wire_has_graph(request)) {
        Gcd__Compile *compile = arena_copy(arena, given->compile, sizeof *compile);
        compile->options = arena_copy(arena, compile->options, sizeof *compile->options);
        compile->options->abilities = OWN_ABILITIES & daemon->abilities;
        request->compile = compile;
    }
    return abilities_fit(arena, &request->base, daemon->abilities, "the daemon");
}

static void converse(void *context) {
    Exchange *x = context;
    greet(x);
    const Gcd__Hello *daemon = x->reply->hello;
    Patience patience = {x->patience.seconds, daemon->pulse ? x->patience.silence : INFINITY};
    if (x->request)
        x->reply = channel_ask(&x->channel, fit_request(x->channel.arena, x->request, daemon),
                               x->expected, patience);
    const char *uncached =
        x->reply->kind_case == GCD__REPLY__KIND_COMPILED ? x->reply->compiled->uncached : "";
    if (*uncached && is_news(NOTICE_UNCACHED))
        log_line(LOG_WARNING, "a graph was compiled, but not cached: %s", uncached);
}

static bool exchange(Exchange *x, Error *error) {
    x->greeted = false;
    bool answered = arena_try(x->channel.arena, converse, x, error);
    channel_close(&x->channel);
    if (x->channel.silent)
        note_frozen(x, error);
    return answered;
}

/* Each attempt would leave one more process that is stuck where the first is. */
static bool may_start(const char *path) {
    return frozen_at_start != hash_of(path) || log_clock() > starting_shunned_until;
}

/* After a start, the socket may still be another starter's to bind, so both are tried again for a
 * while. So is a socket whose queue is full. */
static bool connect_to_own(Exchange *x, Starting starting) {
    Arena *arena = x->channel.arena;
    const char *path = x->paths->socket;
    double waited = 0;
    Error error;
    for (int pause = 0;; pause = 2 * pause % 128 + 1) { /* milliseconds */
        int cause = channel_open(&x->channel, path);
        bool absent = cause == ENOENT || cause == ECONNREFUSED;
        if (!cause || (absent && starting == NEVER_START))
            return !cause;
        if (absent && !setting_read(arena, SETTING_AUTOSTART).number)
            arena_fail(arena, ERROR_DAEMON, "no daemon listens at %s, and GCD_AUTOSTART is 0",
                       path);
        if (!absent && cause != EAGAIN)
            arena_fail(arena, ERROR_DAEMON, "cannot connect to %s: %s", path, strerror(cause));
        if (absent && !may_start(path))
            break;
        if (absent)
            forget_frozen(path);
        if (waited >= greeting_seconds(x)) {
            frozen_at_start = absent ? hash_of(path) : 0;
            starting_shunned_until = log_clock() + SHUNNING_SECONDS;
            break;
        }
        x->would_start &= !absent;
        if (!wait_briefly(WAIT_FOR_NOTHING, 1e-3 * pause, &waited, &error) ||
            (absent && !start_daemon(x->paths, x->patience.silence, &waited, &error)))
            arena_raise(arena, &error);
    }
    note_frozen(x, &error);
    arena_raise(arena, &error);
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
    Arena *arena = x->channel.arena;
    const Paths *paths = x->paths;
    bool may_use_system =
        paths->is_default && !is_for_emulator(x->request) && log_clock() > shunned_until;
    double seconds = setting_read(arena, SETTING_TIMEOUT).number;
    x->patience = (Patience){seconds, fmin(seconds, SILENCE_SECONDS)};
    x->would_start =
        x->request && wire_has_graph(x->request) && setting_read(arena, SETTING_AUTOSTART).number;
    for (int attempt = 1;; attempt++) {
        Error error;
        x->is_system = may_use_system && channel_open(&x->channel, SYSTEM_SOCKET) == 0;
        if (!x->is_system && !connect_to_own(x, starting))
            return NULL;
        if (exchange(x, &error))
            return x->reply;
        if (x->is_system && (!x->greeted || x->channel.silent) && error.code != ERROR_INTERRUPTED) {
            may_use_system = false;
            shunned_until = log_clock() + SHUNNING_SECONDS;
            if (is_news(NOTICE_SYSTEM_DAEMON))
                log_line(LOG_WARNING, "not using the daemon at %s: %s", SYSTEM_SOCKET,
                         error.message);
        } else if (!x->channel.lost || attempt >= MAX_ATTEMPTS) {
            arena_raise(arena, &error);
        }
    }
}

Reply *daemon_ask(Arena *arena, const Paths *paths, Starting starting, const Request *request,
                  Gcd__Reply__KindCase expected) {
    return ask(&(Exchange){{arena}, paths, request, expected}, starting);
}

const char *daemon_find(Arena *arena, const Paths *paths) {
    Exchange x = {{arena}, paths};
    return ask(&x, NEVER_START) ? x.channel.path : NULL;
}

Request *daemon_request(Arena *arena, Gcd__Request__KindCase kind) {
    Request *request = MESSAGE(arena, request);
    request->kind_case = kind;
    request->stats = MESSAGE(arena, empty); /* the fields of a oneof share their memory */
    return request;
}

Request *daemon_graph_request(Arena *arena, Gcd__Request__KindCase kind, Graph *graph,
                              Options *options, Gcd__Compile__Cache cache) {
    Request *request = MESSAGE(arena, request);
    request->kind_case = kind;
    request->compile = MESSAGE(arena, compile);
    request->compile->graph = graph;
    request->compile->options = options;
    request->compile->cache = cache;
    return request;
}
