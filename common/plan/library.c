/* What is known of each op of the host's library. artifact.proto gives their arguments. */
#include "common/plan/plan.h"

typedef struct {
    const char *name;
    size_t tokens;
    bool has_dropout; /* whose rate is the first of its reals */
} LibraryOp;

static LibraryOp look_up(Gcd__Library__Op op) {
    static const LibraryOp ops[] = {
        [GCD__LIBRARY__OP__CONVOLUTION] = {"convolution"},
        [GCD__LIBRARY__OP__ATTENTION_CUDNN] = {"cudnn_attention", 3, .has_dropout = true},
        [GCD__LIBRARY__OP__ATTENTION_FLASH] = {"flash_attention", 3, .has_dropout = true},
        [GCD__LIBRARY__OP__ATTENTION_EFFICIENT] = {"efficient_attention", 3, .has_dropout = true},
        [GCD__LIBRARY__OP__ATTENTION_CPU] = {"cpu_attention", 1, .has_dropout = true},
        [GCD__LIBRARY__OP__SCALED_PRODUCT] = {"scaled_mm"},
    };
    return (size_t)op < COUNT_OF(ops) ? ops[op] : (LibraryOp){"unknown"};
}

const char *plan_library_name(Gcd__Library__Op op) {
    return look_up(op).name;
}

bool plan_is_attention(Gcd__Library__Op op) {
    return look_up(op).tokens > 0;
}

size_t plan_token_count(Gcd__Library__Op op) {
    return look_up(op).tokens;
}

bool plan_library_draws(const Gcd__Library *call) {
    return look_up(call->op).has_dropout && call->n_reals && call->reals[0] != 0;
}
