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
    *p = (Program){job, job->arena, &job->algebra, .origin = "copy"};
    p->symbols = NEW_ARRAY(p->arena, const Expr *, graph->n_symbols);
    p->exprs = NEW_ARRAY(p->arena, const Expr *, graph->n_exprs);
    for (size_t i = 0; i < graph->n_symbols; i++)
        p->symbols[i] =
            expr_symbol(p->algebra, (int)i, graph->symbols[i]->min, graph->symbols[i]->max);
    for (size_t i = 0; i < graph->n_exprs; i++)
        p->exprs[i] = translate(p, graph->exprs[i]);
    return p;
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

static void append(Program *p, Node *node) {
    node->id = (int)p->nodes.count;
    PUSH(p->arena, p->nodes, node);
}

Node *ir_add(Program *p, Node node) {
    Node *added = arena_copy(p->arena, &node, sizeof node);
    added->operands = arena_copy(p->arena, node.operands, (size_t)node.count * sizeof(Node *));
    added->call = p->call;
    added->origin = p->origin;
    ir_place(p, added);
    append(p, added);
    return added;
}

static Node *current(Node *node) {
    return node->replacement ? node->replacement : node;
}

void ir_rewrite(Program *p, Rewrite *rewrite, void *context) {
    Nodes old = p->nodes;
    p->nodes = (Nodes){0};
    EACH (node, old) {
        for (int i = 0; i < node->count; i++)
            node->operands[i] = current(node->operands[i]);
        p->call = node->call;
        p->origin = node->origin;
        ir_place(p, node);
        Node *result = rewrite(p, node, context);
        if (result == node)
            append(p, node);
        else
            node->replacement = result;
    }
    EACH (output, p->outputs)
        output->node = output->node ? current(output->node) : NULL;
}
