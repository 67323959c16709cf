/* Handing a dead buffer's memory straight to a new one saves a call to the allocator and to free
 * it. It is done only where holding the memory in between leaves the peak as it was. */
#include "daemon/compiler/plan/plan.h"

enum { MAX_WAIT = 32 }; /* steps */

static double bytes_of(const Buffer *buffer) {
    return (double)expr_hint(buffer->elements) * dtype_info(buffer->dtype)->bytes;
}

static bool fits_under(const double *live, const Buffer *dead, const Buffer *fresh, double peak) {
    for (int step = dead->last + 1; step < fresh->first; step++)
        if (live[step] + bytes_of(dead) > peak)
            return false;
    return true;
}

void reuse_buffers(Session *session, Buffers buffers, Buffers freed_inputs, size_t steps) {
    double *live = NEW_ARRAY(session->arena, double, steps + 2), peak = 0;
    Buffers *dying = NEW_ARRAY(session->arena, Buffers, steps);
    EACH (input, freed_inputs) {
        live[0] += bytes_of(input);
        live[input->last + 1] -= bytes_of(input);
    }
    EACH (buffer, buffers) {
        live[buffer->first] += bytes_of(buffer);
        live[buffer->returned ? steps : (size_t)buffer->last + 1] -= bytes_of(buffer);
        if (!buffer->given && !buffer->returned && !buffer->seen_by_client)
            PUSH(session->arena, dying[buffer->last], buffer);
    }
    for (size_t step = 0; step < steps; step++) {
        live[step] += step ? live[step - 1] : 0;
        peak = live[step] > peak ? live[step] : peak;
    }
    EACH (fresh, buffers) {
        for (int step = fresh->first - 1; step >= 0 && step >= fresh->first - MAX_WAIT; step--) {
            EACH (dead, dying[step]) {
                if (fresh->given || fresh->ancestor || dead->heir || dead->dtype != fresh->dtype ||
                    dead->elements != fresh->elements || !fits_under(live, dead, fresh, peak) ||
                    !session_applies(session, PASS_REUSE, fresh->call))
                    continue;
                dead->heir = fresh;
                fresh->ancestor = dead;
                for (int held = step + 1; held < fresh->first; held++)
                    live[held] += bytes_of(dead);
            }
        }
    }
}
