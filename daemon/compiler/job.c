#include "daemon/compiler/job.h"

#include <string.h>

const char *job_tally_name(int tally) {
#define X(id, name) name,
    static const char *const names[TALLIES] = {PASSES(X) NULL, "pre_grad", "post_grad", "fusion"};
#undef X
    return names[tally];
}

static bool count(Job *job, int which, Pass pass, int call) {
    Tally *tally = &job->tallies[which];
    uint32_t number = tally->applications++;
    for (size_t i = 0; i < job->options->n_skips; i++) {
        const Gcd__Skip *skip = job->options->skips[i];
        if (skip->first > number || number > skip->last ||
            strcmp(skip->pass, job_tally_name(which)) != 0)
            continue;
        if (!tally->skipped_pass)
            *tally = (Tally){tally->applications, job_tally_name(pass), call};
        return false;
    }
    return true;
}

bool job_applies(Job *job, Pass pass, int call) {
    bool in_pass = count(job, pass, pass, call);
    return (job->subsystem == NO_SUBSYSTEM || count(job, job->subsystem, pass, call)) && in_pass;
}

bool job_input_is_aligned(const Job *job, int input) {
    for (size_t i = 0; i < job->options->n_unaligned; i++)
        if (job->options->unaligned[i] == (uint32_t)input)
            return false;
    return true;
}
