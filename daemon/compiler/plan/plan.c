#include "daemon/compiler/plan/plan.h"

#include <string.h>

#include "common/size.h"
#include "daemon/compiler/lower/value.h"

typedef struct {
    const Fusion *f;
    Program *p;
    Arena *arena;
    Artifact *artifact;
    Plan *plan;
    Buffer **buffer_of; /* by node id */
    Buffers buffers;
    LIST(const char *) sources;
    Table sizes, kernel_numbers, narrow;
} Planner;

/* Sizes */

static Size size_of(Planner *n, const Expr *e);

static Size operation(Planner *n, Gcd__SizeExpr__Op op, int64_t a, int64_t b) {
    const int64_t key[] = {op, a, b};
    Size **known = (Size **)table_slot(n->arena, &n->sizes, key, sizeof key);
    if (!*known) {
        Size size = size_append(n->arena, &n->plan->exprs, &n->plan->n_exprs, op, a, b);
        *known = arena_copy(n->arena, &size, sizeof size);
    }
    return **known;
}

static Size size_of_atom(Planner *n, const Atom *atom) {
    static const Gcd__SizeExpr__Op ops[] = {[ATOM_DIV] = GCD__SIZE_EXPR__OP__FLOOR_DIV,
                                            [ATOM_MOD] = GCD__SIZE_EXPR__OP__MOD,
                                            [ATOM_MIN] = GCD__SIZE_EXPR__OP__MIN,
                                            [ATOM_MAX] = GCD__SIZE_EXPR__OP__MAX};
    if (atom->kind == ATOM_SYMBOL)
        return operation(n, GCD__SIZE_EXPR__OP__SYMBOL, atom->symbol, 0);
    Size a = size_of(n, atom->a);
    return operation(n, ops[atom->kind], a, size_of(n, atom->b));
}

static Size size_of(Planner *n, const Expr *e) {
    Size sum = 0;
    for (int i = 0; i < e->count; i++) {
        int64_t factor = e->terms[i].factor;
        Size term = factor >= 0 ? factor : operation(n, GCD__SIZE_EXPR__OP__CONSTANT, factor, 0);
        for (int k = 0; k < e->terms[i].product->degree; k++) {
            Size atom = size_of_atom(n, e->terms[i].product->atoms[k]);
            term = term == 1 ? atom : operation(n, GCD__SIZE_EXPR__OP__MUL, term, atom);
        }
        sum = i ? operation(n, GCD__SIZE_EXPR__OP__ADD, sum, term) : term;
    }
    return sum;
}

/* Buffers */

static uint32_t number_of_node(const Planner *n, const Node *node) {
    bool is_input = node->op == OP_INPUT || node->op == OP_WRITE;
    return (uint32_t)(is_input ? node->with.position : n->buffer_of[node->id]->number);
}

static View *make_view(Planner *n, uint32_t buffer, DType dtype, const Dims *sizes,
                       const Dims *strides, const Expr *offset) {
    View *view = MESSAGE(n->arena, view);
    Type *type = view->type = MESSAGE(n->arena, type);
    view->buffer = buffer;
    type->dtype = (Gcd__DType)dtype;
    type->offset = size_of(n, offset);
    for (int d = 0; d < sizes->rank; d++) {
        ADD(n->arena, type, sizes, size_of(n, sizes->at[d]));
        ADD(n->arena, type, strides, size_of(n, strides->at[d]));
    }
    return view;
}

static View *view_of(Planner *n, const Node *node) {
    const Place *place = &node->place;
    return make_view(n, number_of_node(n, place->base), node->dtype, &node->sizes, &place->strides,
                     place->offset);
}

static void add_buffer(Planner *n, const Node *node, int position) {
    Buffer *buffer = n->buffer_of[node->id] = NEW(n->arena, Buffer);
    *buffer =
        (Buffer){node->dtype, dims_span(n->p->algebra, &node->sizes, &node->strides), position,
                 position, .given = node->op == OP_RESULT || node->op == OP_LIBRARY};
    PUSH(n->arena, n->buffers, buffer);
}

static Buffer *buffer_of(const Planner *n, const Node *node) {
    return n->buffer_of[(node->op == OP_MUTATED ? node->operands[1] : node)->id];
}

static void find_lives(Planner *n) {
    EACH (group, n->f->groups) {
        EACH (member, group->members) {
            if (member->op == OP_OPAQUE)
                EACH (result, member->with.opaque->results)
                    add_buffer(n, result, group->position);
            else if (member->op != OP_WRITE &&
                     (n->f->of[member->id].escapes || !group_is_kernel(group)))
                add_buffer(n, member, group->position);
            EACH (read, n->f->of[member->id].reads) {
                Buffer *buffer = n->buffer_of[read->id] = buffer_of(n, read);
                if (buffer) {
                    buffer->last = group->position;
                    buffer->seen_by_client |= member->op == OP_OPAQUE;
                }
            }
        }
    }
    EACH (output, n->p->outputs) {
        const Node *base = output->node ? output->node->place.base : NULL;
        if (base)
            (n->buffer_of[base->id] = buffer_of(n, base))->returned = true;
    }
}

static void number_buffers(Planner *n) {
    EACH (buffer, n->buffers) {
        buffer->number = buffer->ancestor ? buffer->ancestor->number : (int)n->plan->n_buffers;
        if (buffer->ancestor)
            continue;
        Gcd__Buffer *message = MESSAGE(n->arena, buffer);
        message->dtype = (Gcd__DType)buffer->dtype;
        message->elements = size_of(n, buffer->elements);
        ADD(n->arena, n->plan, buffers, message);
    }
}

/* Steps */

static Step *add_step(Planner *n, const Group *group, Gcd__Step__KindCase kind) {
    Step *step = MESSAGE(n->arena, step);
    step->call = (uint32_t)group->members.at[0]->call;
    step->kind_case = kind;
    ADD(n->arena, n->plan, steps, step);
    return step;
}

static uint32_t kernel_number(Planner *n, const Kernel *kernel) {
    void **known = table_slot(n->arena, &n->kernel_numbers, kernel->source, strlen(kernel->source));
    if (!*known) {
        *known = arena_copy(n->arena, &n->sources.count, sizeof n->sources.count);
        PUSH(n->arena, n->sources, kernel->source);
        ADD(n->arena, n->artifact, kernels, (char *)kernel->name);
    }
    return (uint32_t) * (const size_t *)*known;
}

static Gcd__Launch *make_launch(Planner *n, const Kernel *kernel) {
    Gcd__Launch *launch = MESSAGE(n->arena, launch);
    launch->kernel = kernel_number(n, kernel);
    launch->blocks = size_of(n, kernel->blocks);
    launch->threads = (uint32_t)kernel->threads;
    EACH (buffer, kernel->buffers) {
        uint32_t number = number_of_node(n, buffer->node);
        ADD(n->arena, launch, buffers, number);
        if (number < n->plan->n_inputs) {
            n->plan->inputs[number]->aligned |= buffer->packed;
            n->plan->inputs[number]->mutated |= buffer->written;
        }
    }
    EACH (symbol, kernel->symbols)
        ADD(n->arena, launch, symbols, (uint32_t)symbol->symbol);
    EACH (extent, kernel->narrow) {
        void **seen = table_slot(n->arena, &n->narrow, &extent, sizeof(const Expr *));
        if (!*seen)
            ADD(n->arena, n->plan, narrow_extents, size_of(n, extent));
        *seen = n;
    }
    return launch;
}

static Gcd__Matmul *make_matmul(Planner *n, const Node *node) {
    Gcd__Matmul *matmul = MESSAGE(n->arena, matmul);
    matmul->a = view_of(n, node->operands[0]);
    matmul->b = view_of(n, node->operands[1]);
    matmul->bias = node->count > 2 ? view_of(n, node->operands[2]) : NULL;
    matmul->out = view_of(n, node);
    matmul->tf32 = n->p->job->graph->tf32;
    matmul->reduced_precision_sums = n->p->job->graph->reduced_precision_sums;
    return matmul;
}

static Gcd__Library *make_library(Planner *n, const Node *node) {
    Gcd__Library *library = node->with.library;
    for (int i = 0; i < node->count; i++)
        ADD(n->arena, library, operands, view_of(n, node->operands[i]));
    ADD(n->arena, library, results, view_of(n, node));
    return library;
}

static Gcd__Opaque *make_opaque(Planner *n, const Node *node) {
    const OpaqueCall *call = node->with.opaque;
    Gcd__Opaque *opaque = MESSAGE(n->arena, opaque);
    opaque->op = (char *)call->op;
    opaque->reason = (char *)call->reason;
    for (int i = 0; i < node->count; i++)
        ADD(n->arena, opaque, operands, view_of(n, node->operands[i]));
    EACH (scalar, call->scalars)
        ADD(n->arena, opaque, scalars, size_of(n, scalar));
    EACH (result, call->results)
        ADD(n->arena, opaque, results, view_of(n, result));
    return opaque;
}

static void add_work(Planner *n, const Group *group) {
    const Node *node = group->members.at[0];
    const Kernel *kernel = group_is_kernel(group) ? emit_kernel(n->f, group) : NULL;
    if (kernel)
        add_step(n, group, GCD__STEP__KIND_LAUNCH)->launch = make_launch(n, kernel);
    else if (node->op == OP_MATMUL)
        add_step(n, group, GCD__STEP__KIND_MATMUL)->matmul = make_matmul(n, node);
    else if (node->op == OP_LIBRARY)
        add_step(n, group, GCD__STEP__KIND_LIBRARY)->library = make_library(n, node);
    else if (node->op == OP_OPAQUE)
        add_step(n, group, GCD__STEP__KIND_OPAQUE)->opaque = make_opaque(n, node);
}

static void add_steps(Planner *n) {
    Buffers *born = NEW_ARRAY(n->arena, Buffers, n->f->groups.count);
    Buffers *dying = NEW_ARRAY(n->arena, Buffers, n->f->groups.count);
    EACH (buffer, n->buffers) {
        if (!buffer->given && !buffer->ancestor)
            PUSH(n->arena, born[buffer->first], buffer);
        if (!buffer->returned && !buffer->heir)
            PUSH(n->arena, dying[buffer->last], buffer);
    }
    EACH (group, n->f->groups) {
        EACH (buffer, born[group->position])
            add_step(n, group, GCD__STEP__KIND_ALLOCATE)->allocate = (uint32_t)buffer->number;
        add_work(n, group);
        EACH (buffer, dying[group->position])
            add_step(n, group, GCD__STEP__KIND_FREE)->free = (uint32_t)buffer->number;
    }
}

/* The calling convention */

static void add_input(Planner *n, const Input *given) {
    Gcd__Parameter *parameter = MESSAGE(n->arena, parameter);
    Input *input = parameter->input = arena_copy(n->arena, given, sizeof *given);
    if (given->kind_case == GCD__INPUT__KIND_TENSOR) {
        Layout layout = layout_of_type(n->p, given->tensor);
        input->tensor =
            make_view(n, 0, layout.dtype, &layout.sizes, &layout.strides, layout.offset)->type;
    } else {
        input->scalar = size_of(n, ir_size_of(n->p, given->scalar));
    }
    ADD(n->arena, n->plan, inputs, parameter);
    ADD(n->arena, n->plan, buffers, MESSAGE(n->arena, buffer));
}

static void add_output(Planner *n, const Export *export) {
    Gcd__Output *output = MESSAGE(n->arena, output);
    output->kind = export->kind;
    output->origin = (uint32_t) export->base;
    if (export->scalar)
        output->scalar = size_of(n, export->scalar);
    else
        output->view = make_view(
            n, export->node ? number_of_node(n, export->node->place.base) : output->origin,
            export->dtype, &export->sizes, &export->strides, export->offset);
    ADD(n->arena, n->plan, outputs, output);
}

Artifact *plan_artifact(const Fusion *f, const char ***sources) {
    Program *p = f->p;
    const Graph *graph = p->job->graph;
    Planner n = {f,
                 p,
                 p->arena,
                 MESSAGE(p->arena, artifact),
                 MESSAGE(p->arena, plan),
                 .buffer_of = NEW_ARRAY(p->arena, Buffer *, p->nodes.count)};
    n.artifact->forward = n.plan;
    n.plan->symbols = graph->symbols;
    n.plan->n_symbols = graph->n_symbols;
    for (size_t i = 0; i < graph->n_inputs; i++)
        add_input(&n, graph->inputs[i]);
    find_lives(&n);
    reuse_buffers(p->job, n.buffers, f->groups.count);
    number_buffers(&n);
    add_steps(&n);
    EACH (output, p->outputs)
        add_output(&n, output);
    *sources = n.sources.at;
    return n.artifact;
}
