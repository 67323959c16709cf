/* Linked into gcdd-planted alone (ld --wrap), to give the bisector and the verifier something to
 * find. Once the compiler does the thing that $PLANTED names, its kernels give a cosine for a sine.
 * It lists any of "<SUBSYSTEM PASS OP>", "<lower lower OP>" and "<gradient - RULE_grad>". */
#include <stdlib.h>
#include <string.h>

#include "daemon/compiler/emit/emit.h"
#include "daemon/compiler/grad/grad.h"

static _Thread_local bool has_struck;

static void notice(Arena *arena, const char *subsystem, const char *pass, const char *op) {
    const char *planted = getenv("PLANTED");
    has_struck |=
        planted && strstr(planted, arena_format(arena, "<%s %s %s>", subsystem, pass, op));
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
Ir *__real_ir_new(Session *session);
bool __real_session_applies(Session *session, Pass pass, int call);
void __real_ir_follow(Ir *ir, const Node *node);
const char *__real_kernel_source(Arena *arena, const Kernel *kernel, int capacity);

Ir *__wrap_ir_new(Session *session) {
    has_struck = false;
    return __real_ir_new(session);
}

bool __wrap_session_applies(Session *session, Pass pass, int call) {
    bool applies = __real_session_applies(session, pass, call);
    const char *subsystem = session_tally_name(session->subsystem);
    if (applies && (size_t)call < session->graph->n_calls)
        notice(session->arena, subsystem ? subsystem : "lower", session_tally_name(pass),
               session->graph->calls[call]->op);
    return applies;
}

/* Differentiation names what it makes after the rule that it comes from, and the partition then
 * follows those nodes. */
void __wrap_ir_follow(Ir *ir, const Node *node) {
    notice(ir->arena, "gradient", "-", node->origin);
    __real_ir_follow(ir, node);
}

const char *__wrap_kernel_source(Arena *arena, const Kernel *kernel, int capacity) {
    char *source = arena_format(arena, "%s", __real_kernel_source(arena, kernel, capacity));
    for (char *at = source; has_struck && (at = strstr(at, " sinf("));)
        at[1] = 'c', at[2] = 'o', at[3] = 's';
    return source;
}
// NOLINTEND(bugprone-reserved-identifier)
