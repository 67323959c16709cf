#include "client/lib/run/replay/staging.h"

enum {
    SMALL = 256 << 10,      /* bytes: a port that is staged as soon as it moves */
    LEAST_STAGED = 4,       /* ports that any segment may stage */
    MOST_STAGED = 16,       /* but as a last resort: each copy costs the host what a launch does */
    LEAST_BYTES = 16 << 20, /* that any segment may stage, and SMALL more for each launch */
};

static bool needs_stage(const Executor *e, const Segment *s, const Recording *last, size_t i) {
    const Port *p = &s->ports.at[i];
    return recording_differs(last, e, s, i) && !recording_can_stage(p, e->buffers[p->buffer].data);
}

bool staging_is_costly(const Executor *e, const Segment *s, const Recording *last) {
    size_t stages = 0;
    for (size_t i = 0; i < s->ports.count; i++)
        stages +=
            s->ports.at[i].stage || (s->ports.at[i].may_be_staged && needs_stage(e, s, last, i));
    return stages > MOST_STAGED;
}

const Port *staging_add(const Executor *e, Segment *s, const Recording *last, bool is_last_resort) {
    const Port *left = NULL;
    size_t most = is_last_resort                  ? LEAST_STAGED + 2 * s->launches
                  : staging_is_costly(e, s, last) ? 0
                                                  : LEAST_STAGED + s->launches / 4;
    size_t stages = 0, bytes = 0;
    for (size_t i = 0; i < s->ports.count; i++) {
        stages += s->ports.at[i].stage != NULL;
        bytes += s->ports.at[i].stage ? s->ports.at[i].bytes : 0;
    }
    for (size_t i = 0; i < s->ports.count; i++) {
        Port *p = &s->ports.at[i];
        if (!needs_stage(e, s, last, i))
            continue;
        bool may = p->may_be_staged && !p->stage && stages < most &&
                   (p->bytes <= SMALL || (is_last_resort && p->is_result)) &&
                   bytes + p->bytes <= LEAST_BYTES + s->launches * SMALL;
        if (may && (p->stage = e->host->reserve(e->host, p->bytes))) {
            stages++;
            bytes += p->bytes;
        } else if (!left || (left->is_result && !p->is_result)) {
            left = p;
        }
    }
    return left;
}

void staging_free(Segment *s) {
    for (size_t i = 0; i < s->ports.count; i++)
        if (s->ports.at[i].stage)
            s->ports.at[i].stage->free(s->ports.at[i].stage);
}
