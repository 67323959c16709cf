#include "client/lib/program/tuning.h"

#include <math.h>

#include "client/lib/daemon/ask.h"
#include "client/lib/run/trial.h"
#include "common/plan/plan.h"

typedef struct {
    Arena *arena;
    Variant *offer;
    const VariantRequest *asked;
    Device *device;
} Tuning;

static const Gcd__Verdict *submit(const Tuning *t, Gcd__Ballot *ballot) {
    Arena *arena = t->arena;
    Request *request = MESSAGE(arena, request);
    request->kind_case = GCD__REQUEST__KIND_BALLOT;
    request->ballot = ballot;
    return daemon_ask(arena, t->asked->paths, START_IF_ABSENT, request, GCD__REPLY__KIND_VERDICT)
        ->verdict;
}

/* False if no alternative could run. */
static bool fill_in_times(const Tuning *t, const Gcd__Choice *choice, Gcd__Ballot *ballot) {
    Arena *arena = t->arena;
    Error error;
    if (!variant_load(t->offer, t->device, &error))
        arena_raise(arena, &error);
    ballot->seconds = NEW_ARRAY(arena, double, ballot->n_seconds = choice->n_alternatives);
    trial_run(t->device, t->offer, choice, ballot->seconds);
    for (size_t i = 0; i < choice->n_alternatives; i++)
        ADD(arena, ballot, names, choice->alternatives[i]->name);
    return isfinite(ballot->seconds[plan_fastest(ballot->seconds, ballot->n_seconds)]);
}

/* One with no times is undecided, and its winner is the cost model's. */
static const Gcd__Verdict *settle(const Tuning *t, const Gcd__Choice *choice) {
    Arena *arena = t->arena;
    Gcd__Ballot *ballot = MESSAGE(arena, ballot);
    ballot->choice = choice->key;
    ballot->target = t->offer->options->target;
    ballot->card = t->device->card;
    ballot->subject = choice->subject;
    bool is_shared = t->asked->cache != GCD__COMPILE__CACHE__OFF;
    Gcd__Verdict *own = MESSAGE(arena, verdict);
    const Gcd__Verdict *verdict = is_shared ? submit(t, ballot) : own;
    if (*verdict->times || t->asked->first || !fill_in_times(t, choice, ballot))
        return verdict;
    if (is_shared)
        return submit(t, ballot);
    Text text = text_new(arena);
    plan_print_times(&text, ballot, own->winner = plan_fastest(ballot->seconds, ballot->n_seconds));
    own->times = text.data;
    return own;
}

const char *tuning_pick(Arena *arena, Variant *offer, const VariantRequest *asked, Device *device,
                        Options *options) {
    const Artifact *artifact = offer->artifact;
    uint32_t *winners = NEW_ARRAY(arena, uint32_t, artifact->n_choices);
    Text times = text_new(arena);
    for (size_t i = 0; i < artifact->n_choices; i++) {
        const Gcd__Verdict *verdict =
            settle(&(Tuning){arena, offer, asked, device}, artifact->choices[i]);
        winners[i] = verdict->winner;
        text_put(&times, verdict->times);
    }
    for (size_t i = 0; i < artifact->n_sites; i++)
        ADD(arena, options, picks, winners[artifact->sites[i]]);
    return times.data;
}
