/* What a client or a daemon can do that release 0.1.0 could not. docs/formats.md has the rules. */
#pragma once

#include "common/text.h"
#include "common/wire.h"

/* X(name, optional fields, essential fields). An ability's position is its bit on the wire, so add
 * at the end and remove none. Fields are written as "Graph.one Matmul.other". For a peer without
 * the ability an optional field is left out, and an essential one that is set fails the request. */
#define ABILITIES(X)                                                                               \
    X(product_flags,                                                                               \
      "Graph.reduced_precision_f16_sums Graph.reduced_precision_bf16_sums Graph.f16_accumulation " \
      "Matmul.f16_accumulation",                                                                   \
      "Graph.no_f16_split_k Graph.no_bf16_split_k Matmul.no_split_k")                              \
    X(op_flags, "Request.with_op_flags", "")                                                       \
    X(overlapping_launches, "Launch.overlaps", "")                                                 \
    X(size_classes, "Plan.few_extents", "Options.bounds")                                          \
    X(saving_policies, "Call.kept Graph.thrift", "")                                               \
    X(float8, "", "Graph.saturating_e4m3")                                                         \
    X(tiles, "Graph.library_attention", "Launch.shared_bytes Launch.tensor_maps")                  \
    X(convolutions, "Graph.cudnn", "Step.convolution")                                             \
    X(tuning, "Graph.tuning",                                                                      \
      "Options.picks Matmul.algorithm Artifact.choices Artifact.sites Artifact.verdict")

#define X(name, optional, essential) ABILITY_##name,
typedef enum { ABILITIES(X) ABILITY_COUNT } Ability;
#undef X

typedef uint64_t Abilities;

static const Abilities OWN_ABILITIES = ((Abilities)1 << ABILITY_COUNT) - 1;

static inline bool abilities_have(Abilities abilities, Ability ability) {
    return abilities >> ability & 1;
}

/* The message as a peer with these abilities may get it: itself, or a copy. `peer` is "the daemon"
 * or "the client". Fails the arena. */
const void *abilities_fit(Arena *arena, const ProtobufCMessage *message, Abilities abilities,
                          const char *peer);
/* Each name, behind a space. */
void abilities_print(Text *text, Abilities abilities);
