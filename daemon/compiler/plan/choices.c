#include "daemon/compiler/plan/choices.h"

#include <sodium.h>
#include <string.h>

#include "common/abilities.h"
#include "daemon/compiler/schedule/choose.h"

enum { KEY_BYTES = 16 };

bool choices_are_tuned(const Ir *ir) {
    const Session *session = ir->session;
    return session->graph->tuning && !session->graph->deterministic && !session->options->n_skips &&
           !session->graph->n_symbols &&
           abilities_have(session->options->abilities, ABILITY_tuning);
}

Offer offer_new(Ir *ir, const char *subject, const char *facts) {
    Offer offer = {MESSAGE(ir->arena, choice), .facts = facts};
    offer.choice->subject = (char *)subject;
    return offer;
}

Batch *offer_make_step(Ir *ir, Group *group) {
    Batch *batch = NEW(ir->arena, Batch);
    PUSH(ir->arena, batch->groups, group);
    Kernel *kernel = group_is_kernel(group) ? schedule_kernel(group) : NULL;
    if (kernel) {
        share_sources(ir, &kernel, 1);
        PUSH(ir->arena, batch->kernels, kernel);
    }
    return batch;
}

void offer_add(Ir *ir, Offer *offer, const char *name, Batch *step, Batch *then) {
    Gcd__Alternative *alternative = MESSAGE(ir->arena, alternative);
    alternative->name = (char *)name;
    alternative->steps = then ? 2 : 1;
    ADD(ir->arena, offer->choice, alternatives, alternative);
    PUSH(ir->arena, offer->trial, step);
    if (then)
        PUSH(ir->arena, offer->trial, then);
}

/* Of all that the times depend on, and nothing else, so that layers and models share it. */
static char *make_key(const Ir *ir, Offer offer) {
    Text text = text_new(ir->arena);
    text_add(&text, "%s %s", offer.choice->subject, offer.facts);
    EACH (batch, offer.trial)
        text_put(&text,
                 batch->kernels.count ? kernel_source(ir->arena, batch->kernels.at[0], 0) : ";");
    uint8_t digest[KEY_BYTES];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)text.data, text.length, NULL, 0);
    return sodium_bin2hex(NEW_ARRAY(ir->arena, char, 2 * KEY_BYTES + 1), 2 * KEY_BYTES + 1, digest,
                          KEY_BYTES);
}

/* Picks that are too few or too large go round. */
size_t choices_take_pick(const Ir *ir, Assembly *assembly, size_t count) {
    const Options *options = ir->session->options;
    return options->picks[assembly->picked++ % options->n_picks] % count;
}

size_t offer_settle(const Fusion *f, Assembly *assembly, Offer offer) {
    Ir *ir = f->ir;
    Artifact *artifact = assembly->artifact;
    Gcd__Choice *choice = offer.choice;
    if (ir->session->options->n_picks)
        return choices_take_pick(ir, assembly, choice->n_alternatives);
    choice->key = make_key(ir, offer);
    uint32_t number = 0;
    while (number < artifact->n_choices && strcmp(artifact->choices[number]->key, choice->key) != 0)
        number++;
    ADD(ir->arena, artifact, sites, number);
    if (number == artifact->n_choices) {
        choice->trial = make_trial(f, assembly, offer.trial);
        ADD(ir->arena, artifact, choices, choice);
    }
    return 0;
}
