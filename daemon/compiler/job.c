#include "daemon/compiler/job.h"

#include <string.h>

const char *job_pass_name(Pass pass) {
#define X(id, name) name,
    static const char *const names[] = {PASSES(X)};
#undef X
    return names[pass];
}

bool job_applies(Job *job, Pass pass) {
    uint32_t number = job->applications[pass]++;
    for (size_t i = 0; i < job->options->n_skips; i++) {
        const Gcd__Skip *skip = job->options->skips[i];
        if (skip->first <= number && number <= skip->last &&
            !strcmp(skip->pass, job_pass_name(pass)))
            return false;
    }
    return true;
}

bool job_input_is_aligned(const Job *job, int input) {
    for (size_t i = 0; i < job->options->n_unaligned; i++)
        if (job->options->unaligned[i] == (uint32_t)input)
            return false;
    return true;
}
