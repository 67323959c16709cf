/* A verdict is an entry with no kernels, so it is stored, exported and shared as a graph is. The
 * first times to arrive for a choice and a card decide it. All that a client gives is those times,
 * and some words for people. */
#include "daemon/build/verdicts.h"

#include <stdlib.h>
#include <string.h>

#include "common/graph/graph.h"
#include "common/plan/plan.h"
#include "daemon/server/reply.h"

enum { MOST_ALTERNATIVES = 64, LONGEST_WORDS = 200 };

struct Hearing {
    Task task;
    Hearing *next;
    Connection *requester, *waiters;
    Arena arena;
    Claim *claim;
    CacheEntry entry; /* it has an artifact once the choice is decided */
    bool is_fetched;
    Bytes sealed;
};

static const Gcd__Ballot *ballot_of(const Connection *c) {
    return c->parsed.request->ballot;
}

static bool is_plain_text(const char *words) {
    for (const char *c = words; *c; c++)
        if (*c < ' ' || *c > '~' || c - words >= LONGEST_WORDS)
            return false;
    return true;
}

static void check(Connection *c) {
    const Gcd__Ballot *b = ballot_of(c);
    bool is_sound = graph_is_word(b->target) && key_is_prefix(b->choice) &&
                    is_plain_text(b->choice) && is_plain_text(b->card) &&
                    is_plain_text(b->subject) && b->n_seconds == b->n_names &&
                    b->n_names <= MOST_ALTERNATIVES;
    for (size_t i = 0; is_sound && i < b->n_names; i++)
        is_sound = is_plain_text(b->names[i]) && b->seconds[i] >= 0;
    if (!is_sound)
        arena_fail(&c->arena, ERROR_INVALID, "the ballot is malformed");
}

static void decide(void *context) {
    Hearing *h = context;
    const Gcd__Ballot *b = ballot_of(h->requester);
    Artifact *artifact = MESSAGE(&h->arena, artifact);
    Gcd__Verdict *verdict = artifact->verdict = MESSAGE(&h->arena, verdict);
    artifact->forward = MESSAGE(&h->arena, plan); /* so that any release can show it */
    verdict->winner = plan_fastest(b->seconds, b->n_seconds);
    Text text = text_new(&h->arena);
    text_add(&text, "# target %s\n" VERDICT_MARK "%s, on %s\n", b->target, b->choice, b->card);
    size_t start = text.length;
    plan_print_times(&text, b, verdict->winner);
    verdict->times = text.data + start;
    h->entry = (CacheEntry){h->entry.key, b->target, text.data,
                            .artifact = wire_pack(&h->arena, &artifact->base)};
}

static void seal(void *context) {
    Hearing *h = context;
    h->sealed = fleet_seal(h->requester->server->fleet, &h->arena, &h->entry);
}

static void store(Task *task) {
    Hearing *h = CONTAINER_OF(task, Hearing, task);
    Error ignored;
    if (!h->is_fetched &&
        !(ballot_of(h->requester)->n_seconds && arena_try(&h->arena, decide, h, &ignored)))
        return;
    cache_store(h->requester->server->cache, &h->entry, &ignored);
    if (h->claim && !h->is_fetched)
        arena_try(&h->arena, seal, h, &ignored);
}

typedef struct {
    Connection *connection;
    Bytes verdict;
} Answer;

static void send_verdict(void *context) {
    const Answer *a = context;
    Connection *c = a->connection;
    Reply *reply = reply_new(c, GCD__REPLY__KIND_VERDICT);
    const Artifact *artifact = UNPACK(&c->arena, artifact, a->verdict);
    reply->verdict = artifact->verdict ? artifact->verdict : MESSAGE(&c->arena, verdict);
    cache_note_use(c->server->cache, &c->requester, &c->key);
    connection_reply(c, reply);
}

static void answer(Connection *c, Bytes verdict) {
    Error error;
    if (!arena_try(&c->arena, send_verdict, &(Answer){c, verdict}, &error))
        connection_fail(c, &error);
}

static void hear(Connection *c);

/* If nothing was decided, those who have waited may have times of their own. */
static void conclude(Task *task) {
    Hearing *h = CONTAINER_OF(task, Hearing, task), **link = &h->requester->server->hearings;
    while (*link != h)
        link = &(*link)->next;
    *link = h->next;
    Bytes verdict = h->entry.artifact;
    answer(h->requester, verdict);
    for (Connection *c = h->waiters, *next; c; c = next) {
        next = c->next_waiter;
        if (verdict.len)
            answer(c, verdict);
        else
            hear(c);
    }
    fleet_settle(h->claim, &h->arena, h->sealed);
    arena_free(&h->arena);
    free(h);
}

static void take_from_fleet(void *context, const CacheEntry *found) {
    Hearing *h = context;
    if ((h->is_fetched = found))
        h->entry = *found;
    h->task = (Task){store, conclude};
    workers_submit(h->requester->server->pools[POOL_STORE], &h->task, NULL);
}

static void hear(Connection *c) {
    Server *server = c->server;
    Hearing *h = server->hearings;
    while (h && !key_equal(&h->entry.key, &c->key))
        h = h->next;
    if (h) {
        c->next_waiter = h->waiters;
        h->waiters = c;
    } else if (!(h = malloc(sizeof *h))) {
        connection_fail(c, &(Error){ERROR_MEMORY, NO_CALL, "out of memory"});
    } else {
        *h = (Hearing){.next = server->hearings, c, .entry.key = c->key};
        server->hearings = h;
        if (!(h->claim = fleet_ask(server->fleet, &c->key, take_from_fleet, h)))
            take_from_fleet(h, NULL);
    }
}

void verdict_start(Connection *c) {
    check(c);
    CacheEntry entry = {c->key = key_of_verdict(ballot_of(c)->choice, ballot_of(c)->card)};
    if (reply_find_entry(c, &entry)) {
        answer(c, entry.artifact);
        return;
    }
    connection_queue(c);
    hear(c);
}
