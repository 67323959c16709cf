#include "daemon/compiler/plan/plan.h"

#include <string.h>

#include "common/plan/plan.h"
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/plan/sizes.h"

typedef struct {
    const Fusion *f;
    Ir *ir;
    Arena *arena;
    Assembly *assembly;
    Plan *plan;
    SizeTable *sizes;
    Batches batches;
    Buffer **buffer_of; /* by node id */
    Nodes *results;     /* by a step's id */
    Buffer **inputs;
    Buffers buffers, freed_inputs;
    Table narrow;
} Planner;

/* Buffers */

/* The node whose memory it has. */
static const Node *owner_of(const Planner *n, const Node *node) {
    if (node->op == OP_MUTATED)
        return owner_of(n, node->operands[1]->location.base);
    if (node->op == OP_SCATTER)
        return owner_of(n, node->operands[0]);
    if (node->op == OP_RESULT && flash_sums_of(node->operands[0]))
        return owner_of(n, flash_sums_of(node->operands[0]));
    const Node *donor = n->f->of[node->id].donor;
    return donor ? owner_of(n, donor) : node;
}

static Buffer **slot_of(const Planner *n, const Node *node) {
    node = owner_of(n, node);
    return ir_input_of(node) >= 0 ? &n->inputs[ir_input_of(node)] : &n->buffer_of[node->id];
}

static Buffer *buffer_of(const Planner *n, const Node *node) {
    return *slot_of(n, node);
}

static View *make_view(Planner *n, const Buffer *buffer, Type *type) {
    View *view = MESSAGE(n->arena, view);
    view->buffer = (uint32_t)buffer->number;
    view->type = type;
    return view;
}

static View *view_of(Planner *n, const Node *node) {
    const Location *location = &node->location;
    return make_view(
        n, buffer_of(n, location->base),
        size_type_of(n->sizes, node->dtype, &node->sizes, &location->strides, location->offset));
}

static void add_buffer(Planner *n, const Node *node, int position) {
    Buffer *buffer = n->buffer_of[node->id] = NEW(n->arena, Buffer);
    *buffer = (Buffer){node->dtype,
                       dims_span(n->ir->algebra, &node->sizes, &node->strides),
                       position,
                       position,
                       .given = node->op == OP_RESULT && node->operands[0]->op != OP_FLASH,
                       .call = node->call};
    PUSH(n->arena, n->buffers, buffer);
}

static void extend_lives(Planner *n, const Node *member, int position) {
    const NodeFacts *facts = &n->f->of[member->id];
    EACH (result, n->results[member->id])
        if (!flash_sums_of(member))
            add_buffer(n, result, position);
    /* A kernel leaves out a store that nothing reads, but a step writes its value regardless. */
    bool is_always_written = !group_is_kernel(facts->group) && ir_has_value(member);
    if (is_always_written || (facts->escapes && !facts->on_chip && !buffer_of(n, member)))
        add_buffer(n, member, position);
    EACH (read, facts->reads) {
        Buffer *buffer = buffer_of(n, read);
        if (buffer) {
            buffer->last = position;
            buffer->seen_by_client |= member->op == OP_OPAQUE;
        }
    }
}

static void find_lives(Planner *n) {
    EACH (node, n->ir->nodes)
        if (node->op == OP_RESULT)
            PUSH(n->arena, n->results[node->operands[0]->id], node);
    EACH (batch, n->batches)
        EACH (group, batch->groups)
            EACH (member, group->members)
                extend_lives(n, member, batch->position);
    EACH (output, n->ir->outputs)
        if (output->node)
            buffer_of(n, output->node->location.base)->returned = true;
}

static void number_buffers(Planner *n) {
    EACH (buffer, n->buffers) {
        buffer->number = buffer->ancestor ? buffer->ancestor->number : (int)n->plan->n_buffers;
        if (buffer->ancestor)
            continue;
        Gcd__Buffer *message = MESSAGE(n->arena, buffer);
        message->dtype = (Gcd__DType)buffer->dtype;
        message->elements = size_of(n->sizes, buffer->elements);
        ADD(n->arena, n->plan, buffers, message);
    }
}

/* Steps */

static Step *add_step(Planner *n, const Batch *batch, Gcd__Step__KindCase kind) {
    Step *step = MESSAGE(n->arena, step);
    step->call = (uint32_t)batch->groups.at[0]->members.at[0]->call;
    step->kind_case = kind;
    ADD(n->arena, n->plan, steps, step);
    return step;
}

static uint32_t kernel_number(Planner *n, const Kernel *kernel, int capacity) {
    Assembly *a = n->assembly;
    const char *source = kernel_source(n->arena, kernel, capacity);
    const size_t **known =
        (const size_t **)table_slot(n->arena, &a->numbers, source, strlen(source));
    if (!*known) {
        *known = arena_copy(n->arena, &a->sources.count, sizeof a->sources.count);
        PUSH(n->arena, a->sources, source);
        ADD(n->arena, a->artifact, kernels, (char *)kernel->name);
    }
    return (uint32_t)(*known)[0];
}

static Gcd__Part *make_part(Planner *n, const Kernel *kernel) {
    Gcd__Part *part = MESSAGE(n->arena, part);
    part->blocks = size_of(n->sizes, kernel->blocks);
    EACH (buffer, kernel->buffers) {
        uint32_t number = (uint32_t)buffer_of(n, buffer->node)->number;
        ADD(n->arena, part, buffers, number);
        if (number < n->plan->n_inputs) {
            n->plan->inputs[number]->aligned |= buffer->packed;
            n->plan->inputs[number]->mutated |= buffer->written;
        }
    }
    EACH (integer, kernel->integers)
        ADD(n->arena, part, integers, size_of(n->sizes, integer));
    EACH (extent, kernel->narrow) {
        void **seen = table_slot(n->arena, &n->narrow, &extent, sizeof(const Expr *));
        if (!*seen)
            ADD(n->arena, n->plan, narrow_extents, size_of(n->sizes, extent));
        *seen = n;
    }
    return part;
}

static Gcd__Launch *make_launch(Planner *n, const Batch *batch) {
    Gcd__Launch *launch = MESSAGE(n->arena, launch);
    launch->capacity = (uint32_t)batch_capacity(batch);
    launch->kernel = kernel_number(n, batch->kernels.at[0], (int)launch->capacity);
    launch->overlaps = batch->kernels.at[0]->overlaps;
    launch->threads = (uint32_t)batch->kernels.at[0]->threads;
    launch->shared_bytes = (uint32_t)batch->kernels.at[0]->shared_bytes;
    EACH (map, batch->kernels.at[0]->maps) {
        Gcd__TensorMap *message = MESSAGE(n->arena, tensor_map);
        message->tensor = view_of(n, map->node);
        message->box_rows = (uint32_t)map->rows;
        ADD(n->arena, launch, tensor_maps, message);
    }
    EACH (kernel, batch->kernels)
        ADD(n->arena, launch, parts, make_part(n, kernel));
    return launch;
}

static Gcd__Matmul *make_matmul(Planner *n, const Group *group) {
    const Node *node = group->members.at[0];
    Gcd__Matmul *matmul = MESSAGE(n->arena, matmul);
    matmul->a = view_of(n, node->operands[0]);
    matmul->b = view_of(n, node->operands[1]);
    matmul->bias = node->count > 2 ? view_of(n, node->operands[2]) : NULL;
    matmul->out = view_of(n, node);
    const Graph *graph = n->ir->session->graph;
    bool is_f16 = node->dtype == F16, is_bf16 = node->dtype == BF16;
    matmul->algorithm = (uint32_t)group->algorithm;
    matmul->tf32 = graph->tf32;
    matmul->reduced_precision_sums = graph->reduced_precision_sums ||
                                     (is_f16 && graph->reduced_precision_f16_sums) ||
                                     (is_bf16 && graph->reduced_precision_bf16_sums);
    matmul->f16_accumulation = is_f16 && graph->f16_accumulation;
    matmul->no_split_k = (is_f16 && graph->no_f16_split_k) || (is_bf16 && graph->no_bf16_split_k);
    return matmul;
}

static Gcd__Convolution *make_convolution(Planner *n, const Node *node) {
    Gcd__Convolution *step = arena_copy(n->arena, node->with.convolution, sizeof *step);
    step->input = view_of(n, node->operands[0]);
    step->weight = view_of(n, node->operands[1]);
    step->out = view_of(n, node);
    return step;
}

/* PyTorch's attention wants a stride of 1 along a row, even a row of one element. */
static View *view_for_attention(Planner *n, const Node *node) {
    Node twin = *node;
    int last = node->sizes.rank - 1;
    if (last >= 0 && expr_is(node->sizes.at[last], 1))
        twin.location.strides.at[last] = ir_int(n->ir, 1);
    return view_of(n, &twin);
}

static Gcd__Library *make_library(Planner *n, const Node *node) {
    Gcd__Library *library = arena_copy(n->arena, node->with.library, sizeof *library);
    bool attends = plan_is_attention(library->op);
    for (int i = 0; i < node->count; i++)
        ADD(n->arena, library, operands,
            (attends ? view_for_attention : view_of)(n, node->operands[i]));
    EACH (result, n->results[node->id]) {
        ADD(n->arena, library, results, view_of(n, result));
        if (library->wanted >> result->with.position)
            COMPILER_BUG(n->ir->session, "the results of %%%d are out of order", node->id);
        library->wanted |= 1u << result->with.position;
    }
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
        ADD(n->arena, opaque, scalars, size_of(n->sizes, scalar));
    EACH (result, n->results[node->id])
        ADD(n->arena, opaque, results, view_of(n, result));
    return opaque;
}

static void add_work(Planner *n, const Batch *batch) {
    const Node *node = batch->groups.at[0]->members.at[0];
    if (batch->kernels.count)
        add_step(n, batch, GCD__STEP__KIND_LAUNCH)->launch = make_launch(n, batch);
    else if (node->op == OP_MATMUL)
        add_step(n, batch, GCD__STEP__KIND_MATMUL)->matmul = make_matmul(n, batch->groups.at[0]);
    else if (node->op == OP_CONVOLVE)
        add_step(n, batch, GCD__STEP__KIND_CONVOLUTION)->convolution = make_convolution(n, node);
    else if (node->op == OP_LIBRARY)
        add_step(n, batch, GCD__STEP__KIND_LIBRARY)->library = make_library(n, node);
    else if (node->op == OP_OPAQUE)
        add_step(n, batch, GCD__STEP__KIND_OPAQUE)->opaque = make_opaque(n, node);
}

static void add_steps(Planner *n) {
    Buffers *born = NEW_ARRAY(n->arena, Buffers, n->batches.count + 1);
    Buffers *dying = NEW_ARRAY(n->arena, Buffers, n->batches.count + 1);
    EACH (buffer, n->freed_inputs)
        PUSH(n->arena, dying[buffer->last], buffer);
    EACH (buffer, n->buffers) {
        if (!buffer->given && !buffer->ancestor)
            PUSH(n->arena, born[buffer->first], buffer);
        if (!buffer->returned && !buffer->heir)
            PUSH(n->arena, dying[buffer->last], buffer);
    }
    EACH (batch, n->batches) {
        EACH (buffer, born[batch->position])
            add_step(n, batch, GCD__STEP__KIND_ALLOCATE)->allocate = (uint32_t)buffer->number;
        add_work(n, batch);
        EACH (buffer, dying[batch->position])
            add_step(n, batch, GCD__STEP__KIND_FREE)->free = (uint32_t)buffer->number;
    }
}

/* The calling convention */

static void add_input(Planner *n, const Import *import) {
    Gcd__Parameter *parameter = MESSAGE(n->arena, parameter);
    Input *input = parameter->input =
        import->dtype || import->scalar ? MESSAGE(n->arena, input) : NULL;
    if (import->dtype) {
        input->kind_case = GCD__INPUT__KIND_TENSOR;
        input->tensor = size_type_of(n->sizes, import->dtype, &import->sizes, &import->strides,
                                     ir_int(n->ir, 0));
    } else if (import->scalar) {
        input->kind_case = GCD__INPUT__KIND_SCALAR;
        input->scalar = size_of(n->sizes, import->scalar);
    }
    parameter->mutated = import->is_written;
    Buffer *buffer = n->inputs[n->plan->n_inputs] = NEW(n->arena, Buffer);
    *buffer = (Buffer){import->dtype, dims_span(n->ir->algebra, &import->sizes, &import->strides),
                       .given = true, .number = (int)n->plan->n_inputs};
    if (n->ir->is_backward && !import->scalar)
        PUSH(n->arena, n->freed_inputs, buffer);
    ADD(n->arena, n->plan, inputs, parameter);
    ADD(n->arena, n->plan, buffers, MESSAGE(n->arena, buffer));
}

static void add_output(Planner *n, const Export *export) {
    Output *output = MESSAGE(n->arena, output);
    ADD(n->arena, n->plan, outputs, output);
    n->assembly->artifact->saved += export->is_saved;
    output->kind = export->kind;
    output->requires_grad = export->requires_grad;
    if (export->scalar)
        output->scalar = size_of(n->sizes, export->scalar);
    if (export->scalar || export->kind == GCD__OUTPUT__KIND__NONE)
        return;
    Buffer *buffer =
        export->node ? buffer_of(n, export->node->location.base) : n->inputs[export->base];
    output->view = make_view(
        n, buffer,
        size_type_of(n->sizes, export->dtype, &export->sizes, &export->strides, export->offset));
    if (export->replaces_base) {
        output->fate_case = GCD__OUTPUT__FATE_COPIED_TO;
        output->copied_to = (uint32_t) export->base;
        n->plan->inputs[export->base]->mutated = true;
    }
    if (export->kind != GCD__OUTPUT__KIND__FRESH) {
        output->origin = (uint32_t) export->base;
    } else if (output->view->buffer < n->plan->n_inputs) {
        output->kind = GCD__OUTPUT__KIND__INPUT;
        output->origin = output->view->buffer;
    } else if (buffer->output) {
        output->kind = GCD__OUTPUT__KIND__VIEW_OF_OUTPUT;
        output->origin = (uint32_t)buffer->output - 1;
    } else {
        buffer->output = (int)n->plan->n_outputs;
    }
}

static Planner new_planner(const Fusion *f, Assembly *assembly, Batches batches) {
    Ir *ir = f->ir;
    SizeTable *sizes = NEW(ir->arena, SizeTable);
    *sizes = (SizeTable){ir->arena, MESSAGE(ir->arena, plan)};
    return (Planner){f,
                     ir,
                     ir->arena,
                     assembly,
                     sizes->plan,
                     sizes,
                     batches,
                     NEW_ARRAY(ir->arena, Buffer *, ir->nodes.count),
                     NEW_ARRAY(ir->arena, Nodes, ir->nodes.count),
                     NEW_ARRAY(ir->arena, Buffer *, ir->inputs.count)};
}

static void provide(Planner *n, const Node *node) {
    Buffer **slot = slot_of(n, node);
    if (*slot)
        return;
    const Node *owner = owner_of(n, node);
    const Import *input = ir_input_of(owner) >= 0 ? n->ir->inputs.at[ir_input_of(owner)] : NULL;
    *slot = NEW(n->arena, Buffer);
    **slot =
        (Buffer){owner->dtype, input ? dims_span(n->ir->algebra, &input->sizes, &input->strides)
                                     : dims_span(n->ir->algebra, &owner->sizes, &owner->strides)};
    PUSH(n->arena, n->buffers, *slot);
}

Plan *make_trial(const Fusion *f, Assembly *assembly, Batches batches) {
    Planner n = new_planner(f, assembly, batches);
    EACH (batch, batches) {
        EACH (member, batch->groups.at[0]->members) {
            if (f->of[member->id].escapes || member->op == OP_MATMUL)
                provide(&n, member);
            EACH (read, f->of[member->id].reads)
                if (f->of[read->id].escapes)
                    provide(&n, read);
        }
    }
    number_buffers(&n);
    EACH (buffer, n.buffers)
        add_step(&n, batches.at[0], GCD__STEP__KIND_ALLOCATE)->allocate = (uint32_t)buffer->number;
    EACH (batch, batches)
        add_work(&n, batch);
    EACH (buffer, n.buffers)
        add_step(&n, batches.at[0], GCD__STEP__KIND_FREE)->free = (uint32_t)buffer->number;
    return n.plan;
}

Plan *make_plan(const Fusion *f, Assembly *assembly) {
    Ir *ir = f->ir;
    choose_donors(f);
    Planner n = new_planner(f, assembly, batch_kernels(f));
    n.plan->symbols = ir->session->symbols;
    n.plan->n_symbols = ir->session->graph->n_symbols;
    EACH (import, ir->inputs)
        add_input(&n, import);
    find_lives(&n);
    reuse_buffers(ir->session, n.buffers, n.freed_inputs, n.batches.count);
    number_buffers(&n);
    add_steps(&n);
    EACH (output, ir->outputs)
        add_output(&n, output);
    /* Bounds could change what is saved, on which all of a graph's artifacts must agree. */
    for (size_t i = 0; !ir->backward && !ir->is_backward && i < ir->few_extents.count; i++)
        ADD(ir->arena, n.plan, few_extents, size_of(n.sizes, ir->few_extents.at[i]));
    return n.plan;
}
