/* The list of nodes, and the one way in which passes change it. */
#include "common/size.h"
#include "daemon/compiler/ir/ir.h"

const Expr *ir_int(const Program *p, int64_t value) {
    return expr_int(p->algebra, value);
}

const Expr *ir_size_of(const Program *p, int64_t size) {
    return size_is_constant(size) ? ir_int(p, size) : p->exprs[size_entry(size)];
}

static const Expr *translate(const Program *p, const SizeExpr *e) {
    static const Expr *(*const operations[])(const Expr *, const Expr *) = {
        [GCD__SIZE_EXPR__OP__ADD] = expr_add,       [GCD__SIZE_EXPR__OP__MUL] = expr_mul,
        [GCD__SIZE_EXPR__OP__FLOOR_DIV] = expr_div, [GCD__SIZE_EXPR__OP__MOD] = expr_mod,
        [GCD__SIZE_EXPR__OP__MIN] = expr_min,       [GCD__SIZE_EXPR__OP__MAX] = expr_max,
    };
    if (e->op == GCD__SIZE_EXPR__OP__CONSTANT)
        return ir_int(p, e->a);
    if (e->op == GCD__SIZE_EXPR__OP__SYMBOL)
        return p->symbols[e->a];
    return operations[e->op](ir_size_of(p, e->a), ir_size_of(p, e->b));
}

Program *ir_program(Job *job) {
    const Graph *graph = job->graph;
    Program *p = NEW(job->arena, Program);
    *p =
        (Program){job, job->arena, &job->algebra, .maps = NEW(job->arena, Table), .origin = "copy"};
    p->symbols = NEW_ARRAY(p->arena, const Expr *, graph->n_symbols);
    p->exprs = NEW_ARRAY(p->arena, const Expr *, graph->n_exprs);
    for (size_t i = 0; i < graph->n_symbols; i++)
        p->symbols[i] =
            expr_symbol(p->algebra, (int)i, graph->symbols[i]->min, graph->symbols[i]->max);
    for (size_t i = 0; i < graph->n_exprs; i++)
        p->exprs[i] = translate(p, graph->exprs[i]);
    return p;
}

Program *ir_sibling(const Program *p) {
    Program sibling = {p->job,   p->arena, p->algebra,      p->symbols,
                       p->exprs, p->maps,  .origin = "copy"};
    return arena_copy(p->arena, &sibling, sizeof sibling);
}

const Expr *ir_numel(const Program *p, const Node *node) {
    return dims_product(p->algebra, &node->sizes);
}

OpClass ir_class(const Node *node) {
    return op_info(node->op)->class;
}

bool ir_has_effect(const Node *node) {
    return node->op == OP_OPAQUE || node->op == OP_WRITE;
}

bool ir_is_transparent(const Node *node) {
    if (node->op == OP_CAST)
        return dtype_info(node->dtype)->bytes > dtype_info(node->operands[0]->dtype)->bytes;
    return ir_class(node) == CLASS_VIEW;
}

static void append(Program *p, Node *node) {
    node->id = (int)p->nodes.count;
    PUSH(p->arena, p->nodes, node);
}

Node *ir_add(Program *p, Node node) {
    Node *added = arena_copy(p->arena, &node, sizeof node);
    added->operands = arena_copy(p->arena, node.operands, (size_t)node.count * sizeof(Node *));
    added->call = p->call;
    added->origin = p->origin;
    added->region = p->region;
    added->replacement = NULL;
    ir_place(p, added);
    append(p, added);
    return added;
}

void ir_blame_call(Program *p, void (*work)(void *context), void *context) {
    const Graph *graph = p->job->graph;
    Error error;
    if (arena_try(p->arena, work, context, &error))
        return;
    if ((size_t)p->call < graph->n_calls) {
        error_wrap(&error, "node %d (%s)", p->call, graph->calls[p->call]->op);
        error.call = p->call;
    }
    arena_raise(p->arena, &error);
}

void ir_follow(Program *p, const Node *node) {
    p->call = node->call;
    p->origin = node->origin;
    p->region = node->region;
}

Node *ir_clone(Program *p, const Node *node, Node **twins) {
    Node twin = *node;
    twin.operands = NEW_ARRAY(p->arena, Node *, (size_t)node->count);
    for (int i = 0; i < node->count; i++)
        twin.operands[i] = twins[node->operands[i]->id];
    ir_follow(p, node);
    return twins[node->id] = ir_add(p, twin);
}

void ir_mark_operands(const Program *p, bool *marked) {
    for (size_t i = p->nodes.count; i-- > 0;)
        for (int k = 0; marked[i] && k < p->nodes.at[i]->count; k++)
            marked[p->nodes.at[i]->operands[k]->id] = true;
}

void ir_mark_roots(const Program *p, bool *marked) {
    EACH (output, p->outputs)
        if (output->node)
            marked[output->node->id] = true;
    EACH (mutation, p->mutations)
        marked[mutation->node->id] = true;
    /* An opaque step delivers all its results, wanted or not. */
    EACH (node, p->nodes)
        marked[node->id] |= ir_has_effect(node->op == OP_RESULT ? node->operands[0] : node);
}

static Node *current(Node *node) {
    return node && node->replacement ? node->replacement : node;
}

static void update_exports(const Exports *exports) {
    EACH (export, *exports) {
        export->node = current(export->node);
        export->primal = current(export->primal);
    }
}

void ir_rewrite(Program *p, Rewrite *rewrite, void *context) {
    Nodes old = p->nodes;
    p->nodes = (Nodes){0};
    EACH (node, old) {
        for (int i = 0; i < node->count; i++)
            node->operands[i] = current(node->operands[i]);
        ir_follow(p, node);
        ir_place(p, node);
        Node *result = rewrite(p, node, context);
        if (result == node)
            append(p, node);
        else
            node->replacement = result;
    }
    update_exports(&p->outputs);
    update_exports(&p->mutations);
    update_exports(&p->gradients);
}
