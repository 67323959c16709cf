/* From the times of a choice's alternatives to its winner. */
#include <math.h>

#include "common/plan/plan.h"

static const double NOISE = 0.015;

uint32_t plan_fastest(const double *seconds, size_t count) {
    uint32_t best = 0;
    for (uint32_t i = 1; i < count; i++)
        if (seconds[i] < seconds[best] * (best ? 1 : 1 - NOISE))
            best = i;
    return best;
}

void plan_print_times(Text *text, const Gcd__Ballot *ballot, uint32_t winner) {
    text_add(text, "%s\n", ballot->subject);
    for (size_t i = 0; i < ballot->n_seconds; i++) {
        text_put(text, i == winner ? "  winner " : "         ");
        if (isfinite(ballot->seconds[i]))
            text_add(text, "%8.0f us", ballot->seconds[i] * 1e6);
        else
            text_put(text, " cannot run");
        text_add(text, "  %s\n", ballot->names[i]);
    }
}
