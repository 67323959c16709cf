/* The list of nodes, and the one way in which passes change it. */
#include "common/size.h"
#include "daemon/compiler/flash/flash.h"

const Expr *ir_int(const Ir *ir, int64_t value) {
    return expr_int(ir->algebra, value);
}

const Expr *ir_size_of(const Ir *ir, int64_t size) {
    return size_is_constant(size) ? ir_int(ir, size) : ir->exprs[size_entry(size)];
}

static const Expr *translate(const Ir *ir, const SizeExpr *e) {
    static const Expr *(*const operations[])(const Expr *, const Expr *) = {
        [GCD__SIZE_EXPR__OP__ADD] = expr_add,       [GCD__SIZE_EXPR__OP__MUL] = expr_mul,
        [GCD__SIZE_EXPR__OP__FLOOR_DIV] = expr_div, [GCD__SIZE_EXPR__OP__MOD] = expr_mod,
        [GCD__SIZE_EXPR__OP__MIN] = expr_min,       [GCD__SIZE_EXPR__OP__MAX] = expr_max,
    };
    if (e->op == GCD__SIZE_EXPR__OP__CONSTANT)
        return ir_int(ir, e->a);
    if (e->op == GCD__SIZE_EXPR__OP__SYMBOL)
        return ir->symbols[e->a];
    return operations[e->op](ir_size_of(ir, e->a), ir_size_of(ir, e->b));
}

Ir *ir_new(Session *session) {
    const Graph *graph = session->graph;
    Ir *ir = NEW(session->arena, Ir);
    *ir = (Ir){session, session->arena, &session->algebra, .maps = NEW(session->arena, Table),
               .origin = "copy"};
    ir->symbols = NEW_ARRAY(ir->arena, const Expr *, graph->n_symbols);
    ir->exprs = NEW_ARRAY(ir->arena, const Expr *, graph->n_exprs);
    for (size_t i = 0; i < graph->n_symbols; i++)
        ir->symbols[i] =
            expr_symbol(ir->algebra, (int)i, session->symbols[i]->min, session->symbols[i]->max);
    for (size_t i = 0; i < graph->n_exprs; i++)
        ir->exprs[i] = translate(ir, graph->exprs[i]);
    return ir;
}

Ir *ir_sibling(const Ir *ir) {
    Ir sibling = {ir->session, ir->arena, ir->algebra,     ir->symbols,
                  ir->exprs,   ir->maps,  .origin = "copy"};
    return arena_copy(ir->arena, &sibling, sizeof sibling);
}

const Expr *ir_numel(const Ir *ir, const Node *node) {
    return dims_product(ir->algebra, &node->sizes);
}

bool ir_is_few(Ir *ir, const Expr *extent, int most) {
    bool is_new = extent->min > 0 && extent->min <= most && extent->max > most;
    EACH (known, ir->few_extents)
        is_new &= known != extent;
    if (is_new)
        PUSH(ir->arena, ir->few_extents, extent);
    return extent->min > 0 && extent->max <= most;
}

OpClass ir_class(const Node *node) {
    return op_info(node->op)->class;
}

bool ir_has_effect(const Node *node) {
    return node->op == OP_OPAQUE || node->op == OP_WRITE;
}

int ir_input_of(const Node *node) {
    bool is_input = node->op == OP_INPUT || node->op == OP_WRITE || node->op == OP_REREAD;
    return is_input ? node->with.position : -1;
}

/* In the options, backward's inputs are numbered after forward's. */
bool ir_input_is_aligned(const Ir *ir, int input) {
    const Options *options = ir->session->options;
    size_t number = (size_t)input + (ir->is_backward ? ir->session->graph->n_inputs : 0);
    for (size_t i = 0; i < options->n_unaligned; i++)
        if (options->unaligned[i] == number)
            return false;
    return true;
}

bool ir_has_value(const Node *node) {
    return node->op != OP_LIBRARY && node->op != OP_OPAQUE && node->op != OP_FLASH;
}

bool ir_contains(const Ir *ir, const Node *node) {
    return (size_t)node->id < ir->nodes.count && ir->nodes.at[node->id] == node;
}

bool ir_needs_in_memory(const Node *node, int operand) {
    if (node->op == OP_FLASH)
        return !flash_computes(operand);
    return ir_class(node) == CLASS_STEP || (ir_class(node) == CLASS_MATRIX && operand == 0);
}

bool ir_is_transparent(const Node *node) {
    if (node->op == OP_CAST)
        return dtype_info(node->dtype)->bytes > dtype_info(node->operands[0]->dtype)->bytes;
    return ir_class(node) == CLASS_VIEW;
}

static void append(Ir *ir, Node *node) {
    node->id = (int)ir->nodes.count;
    PUSH(ir->arena, ir->nodes, node);
}

Node *ir_add(Ir *ir, Node node) {
    Node *added = arena_copy(ir->arena, &node, sizeof node);
    added->operands = arena_copy(ir->arena, node.operands, (size_t)node.count * sizeof(Node *));
    added->call = ir->call;
    added->origin = ir->origin;
    added->region = ir->region;
    added->replacement = NULL;
    ir_locate(ir, added);
    append(ir, added);
    return added;
}

void ir_blame_call(Ir *ir, void (*work)(void *context), void *context) {
    const Graph *graph = ir->session->graph;
    Error error;
    if (arena_try(ir->arena, work, context, &error))
        return;
    if ((size_t)ir->call < graph->n_calls) {
        error_wrap(&error, "node %d (%s)", ir->call, graph->calls[ir->call]->op);
        error.call = ir->call;
    }
    arena_raise(ir->arena, &error);
}

void ir_follow(Ir *ir, const Node *node) {
    ir->call = node->call;
    ir->origin = node->origin;
    ir->region = node->region;
}

Node *ir_clone(Ir *ir, const Node *node, Node **twins) {
    Node twin = *node;
    twin.operands = NEW_ARRAY(ir->arena, Node *, (size_t)node->count);
    for (int i = 0; i < node->count; i++)
        twin.operands[i] = twins[node->operands[i]->id];
    ir_follow(ir, node);
    return twins[node->id] = ir_add(ir, twin);
}

void ir_mark_operands(const Ir *ir, bool *marked) {
    for (size_t i = ir->nodes.count; i-- > 0;)
        for (int k = 0; marked[i] && k < ir->nodes.at[i]->count; k++)
            marked[ir->nodes.at[i]->operands[k]->id] = true;
}

bool *ir_find_dependents(const Ir *ir, const Node *first, const Node *last) {
    bool *depends = NEW_ARRAY(ir->arena, bool, (size_t)(last->id - first->id) + 1);
    depends[0] = true;
    for (int n = first->id + 1; n <= last->id; n++) {
        for (int i = 0; i < ir->nodes.at[n]->count; i++) {
            int at = ir->nodes.at[n]->operands[i]->id - first->id;
            depends[n - first->id] |= at >= 0 && depends[at];
        }
    }
    return depends;
}

void ir_mark_roots(const Ir *ir, bool *marked) {
    EACH (output, ir->outputs)
        if (output->node)
            marked[output->node->id] = true;
    EACH (mutation, ir->mutations)
        marked[mutation->node->id] = true;
    /* An opaque step delivers all its results, wanted or not. */
    EACH (node, ir->nodes)
        marked[node->id] |= ir_has_effect(node->op == OP_RESULT ? node->operands[0] : node);
}

int *ir_count_readers(const Ir *ir) {
    bool *is_root = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    int *readers = NEW_ARRAY(ir->arena, int, ir->nodes.count);
    ir_mark_roots(ir, is_root);
    EACH (node, ir->nodes) {
        readers[node->id] += 2 * is_root[node->id];
        for (int i = 0; i < node->count; i++)
            readers[node->operands[i]->id]++;
    }
    return readers;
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

void ir_rewrite(Ir *ir, Rewrite *rewrite, void *context) {
    Nodes old = ir->nodes;
    ir->nodes = (Nodes){0};
    EACH (node, old) {
        for (int i = 0; i < node->count; i++)
            node->operands[i] = current(node->operands[i]);
        ir_follow(ir, node);
        ir_locate(ir, node);
        Node *result = rewrite(ir, node, context);
        if (result == node)
            append(ir, node);
        else
            node->replacement = result;
    }
    update_exports(&ir->outputs);
    update_exports(&ir->mutations);
    update_exports(&ir->gradients);
}
