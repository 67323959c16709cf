#include "common/graph/graph.h"
#include "common/plan/plan.h"

bool step_is_triton(const Step *step) {
    return step_kind(step) == STEP_OPAQUE && !step->opaque->n_results &&
           op_is_triton(step->opaque->op);
}

typedef struct {
    void (*visit)(void *context, BufferAccess access);
    void *context;
} Visitor;

static void visit_views(Visitor v, View *const *views, size_t count, AccessKind kind) {
    for (size_t i = 0; i < count; i++)
        v.visit(v.context, (BufferAccess){views[i]->buffer, kind, views[i]});
}

static void visit_launch(Visitor v, const Gcd__Launch *launch) {
    for (size_t k = 0; k < launch->n_parts; k++)
        for (size_t i = 0; i < launch->parts[k]->n_buffers; i++)
            v.visit(v.context, (BufferAccess){launch->parts[k]->buffers[i], ACCESS_USE});
    for (size_t i = 0; i < launch->n_tensor_maps; i++)
        visit_views(v, &launch->tensor_maps[i]->tensor, 1, ACCESS_USE);
}

static void visit_matmul(Visitor v, const Gcd__Matmul *m) {
    visit_views(v, (View *[]){m->a, m->b, m->out, m->bias}, m->bias ? 4 : 3, ACCESS_USE);
}

static void visit_convolution(Visitor v, const Gcd__Convolution *c) {
    visit_views(v, (View *[]){c->input, c->weight, c->out}, 3, ACCESS_USE);
}

void step_visit_buffers(const Step *step, void (*visit)(void *context, BufferAccess access),
                        void *context) {
    Visitor v = {visit, context};
    switch (step_kind(step)) {
    case STEP_ALLOCATE: visit(context, (BufferAccess){step->allocate, ACCESS_ALLOCATE}); break;
    case STEP_FREE: visit(context, (BufferAccess){step->free, ACCESS_FREE}); break;
    case STEP_LAUNCH: visit_launch(v, step->launch); break;
    case STEP_MATMUL: visit_matmul(v, step->matmul); break;
    case STEP_CONVOLUTION: visit_convolution(v, step->convolution); break;
    case STEP_LIBRARY:
        visit_views(v, step->library->operands, step->library->n_operands, ACCESS_USE);
        visit_views(v, step->library->results, step->library->n_results, ACCESS_RESULT);
        break;
    case STEP_OPAQUE:
        visit_views(v, step->opaque->operands, step->opaque->n_operands, ACCESS_USE);
        visit_views(v, step->opaque->results, step->opaque->n_results, ACCESS_RESULT);
        break;
    }
}
