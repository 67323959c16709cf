/* The beginning and the end of a kernel's making. Its schedule writes the statements in between. */
#include <string.h>

#include "daemon/compiler/emit/emitter.h"

enum { MAX_NAME_PARTS = 4 };

/* Indices are 32 bits wide if every tensor that the kernel touches is small enough. Where that
 * depends on a symbol, it becomes a launch condition. */
static void bound_extent(Emitter *e, const Expr *extent) {
    if (extent->max <= NARROW_LIMIT && extent->min >= -NARROW_LIMIT)
        return;
    if (extent->min > NARROW_LIMIT || e->ir->session->options->wide_index)
        e->kernel->wide = true;
    else
        PUSH(e->ir->arena, e->kernel->narrow, extent);
}

/* Whether an index of it may be flattened. Attention's scores are many, and seldom counted. */
static bool is_counted_through(const Body *body, const Node *node) {
    return !body->is_formula || node->op == OP_RANDOM || node->op == OP_RESHAPE;
}

static void bound_body(Emitter *e) {
    bound_extent(e, expr_mul(e->body->rows, e->body->length));
    EACH (node, e->body->visited) {
        if (is_counted_through(e->body, node))
            bound_extent(e, ir_numel(e->ir, node));
        else
            for (int d = 0; d < node->sizes.rank; d++)
                bound_extent(e, node->sizes.at[d]);
    }
}

static Emitter *with_body(const Emitter *whole, const Group *group, Geometry geometry, Body *body) {
    Emitter e = {
        whole->ir, group, geometry, body, .kernel = whole->kernel, .listing = whole->listing};
    return arena_copy(whole->ir->arena, &e, sizeof e);
}

Emitter *emitter_for_body(const Emitter *whole, Body *body) {
    const Expr *none = ir_int(whole->ir, 0);
    Emitter *e = with_body(whole, whole->group, (Geometry){1, .x = none, none, none, none}, body);
    e->placements = NEW_ARRAY(e->ir->arena, Placement, body->scalars.count);
    e->in_lanes = true;
    bound_body(e);
    return e;
}

Emitter *emitter_for_points(const Emitter *whole, const Group *group, Geometry geometry,
                            Body *body) {
    Emitter *e = with_body(whole, group, geometry, body);
    emitter_plan_phases(e);
    emitter_plan_unrolling(e);
    bound_body(e);
    return e;
}

Emitter *emitter_for_group(const Emitter *whole, const Group *group, Geometry geometry) {
    Body *body = body_new(group->body->f, group->anchor ? group->anchor : group->members.at[0]);
    body->row = geometry.row;
    body->step = geometry.step;
    body->lanes = geometry.lanes;
    body->proven = true;
    EACH (member, group->members)
        if (!body_add(body, member))
            COMPILER_BUG(whole->ir->session, "node %%%d no longer fits its kernel", member->id);
    return emitter_for_points(whole, group, geometry, body);
}

Emitter *emitter_new(const Group *group, Geometry geometry) {
    Ir *ir = group->body->f->ir;
    Emitter whole = {ir, .kernel = NEW(ir->arena, Kernel), .listing = NEW(ir->arena, Listing)};
    *whole.listing = (Listing){text_new(ir->arena), .depth = 1};
    return group_has_matrix(group) ? with_body(&whole, group, geometry, group->body)
                                   : emitter_for_group(&whole, group, geometry);
}

const Expr *emitter_name(Emitter *e, const char *name, const Expr *variable) {
    Variable named = {expr_atom(variable), name};
    PUSH(e->ir->arena, e->listing->variables, arena_copy(e->ir->arena, &named, sizeof named));
    return variable;
}

static const Expr *span_of(const Ir *ir, const Node *node) {
    const Import *input = ir_input_of(node) >= 0 ? ir->inputs.at[ir_input_of(node)] : NULL;
    return input ? dims_span(ir->algebra, &input->sizes, &input->strides)
                 : dims_span(ir->algebra, &node->sizes, &node->strides);
}

static void choose_index_width(Emitter *e) {
    EACH (buffer, e->kernel->buffers)
        bound_extent(e, span_of(e->ir, buffer->node));
    if (e->kernel->wide)
        e->kernel->narrow.count = 0;
}

/* Such as "row_add_layer_norm": the schedule, and the first rules that did work in it. */
static const char *make_name(const Emitter *e, const char *schedule) {
    Text name = text_new(e->ir->arena);
    text_put(&name, schedule);
    int parts = 0;
    EACH (node, e->body->visited) {
        OpClass class = ir_class(node);
        const NodeFacts *facts = &e->body->f->of[node->id];
        bool is_read = facts->stored && facts->group != e->group;
        if (is_read || class == CLASS_VIEW || class == CLASS_SOURCE || parts == MAX_NAME_PARTS)
            continue;
        const char *part =
            arena_format(name.arena, "_%s", node->origin + strspn(node->origin, "_"));
        if (!strstr(name.data, part)) {
            text_put(&name, part);
            parts++;
        }
    }
    return name.data;
}

Kernel *emitter_finish(Emitter *e, const char *schedule, const Expr *blocks) {
    choose_index_width(e);
    Kernel *kernel = e->kernel;
    kernel->threads = e->geometry.across * e->geometry.along;
    kernel->blocks = blocks;
    kernel->name = make_name(e, schedule);
    kernel->call = e->group->members.at[0]->call;
    kernel->statements = e->listing->text.data;
    return kernel;
}
