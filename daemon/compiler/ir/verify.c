/* Checks the invariants of ir.h. It runs after every stage, so that a faulty pass is an error that
 * names it and not a wrong kernel. Each check returns what is wrong, or NULL. */
#include "daemon/compiler/ir/ir.h"

static bool is_in(const Ir *ir, const Node *node, size_t before) {
    return (size_t)node->id < before && ir->nodes.at[node->id] == node;
}

static const char *check_pointwise(const Node *node) {
    const OpInfo *info = op_info(node->op);
    DType dtype = node->operands[node->count - 1]->dtype;
    for (int i = 0; i < node->count; i++) {
        if (!dims_equal(&node->operands[i]->sizes, &node->sizes))
            return "an operand has other sizes";
        if (node->operands[i]->dtype != (node->op == OP_WHERE && i == 0 ? BOOL : dtype))
            return "its operands' dtypes disagree";
    }
    if (node->op == OP_CAST)
        return NULL;
    if (dtype_widened(dtype) != dtype && node->op != OP_WHERE)
        return "it does arithmetic in a narrow float";
    return node->dtype != (info->gives ? info->gives : dtype) ? "its dtype is wrong" : NULL;
}

/* Whether a map's corner provably lies outside its source. */
static const char *check_map(const Map *map, const Dims *sizes, const Dims *source) {
    if (map->step.rank != sizes->rank || map->start.rank != source->rank)
        return "its map has the wrong rank";
    Dims last = *sizes;
    for (int k = 0; k < last.rank; k++)
        if ((last.at[k] = expr_plus(last.at[k], -1))->min < 0)
            return NULL; /* it may be empty */
    Dims end = map_apply(map, &last);
    for (int d = 0; d < source->rank; d++)
        if (map->start.at[d]->max < 0 || end.at[d]->max < 0 ||
            map->start.at[d]->min >= source->at[d]->max || end.at[d]->min >= source->at[d]->max)
            return "its map leaves the source";
    return NULL;
}

static const char *check_matmul(const Node *node) {
    if (node->count < 2)
        return "it needs two operands";
    for (int i = 0; i + 1 < node->count; i += 2) {
        const Dims *a = &node->operands[i]->sizes, *b = &node->operands[i + 1]->sizes;
        if (a->rank != 3 || b->rank != 3 || a->at[0] != b->at[0] || a->at[2] != b->at[1] ||
            !dims_equal(&node->sizes, &DIMS(a->at[0], a->at[1], b->at[2])))
            return "its sizes do not fit";
    }
    for (int i = 0; i < node->count; i++)
        if (node->operands[i]->dtype != node->dtype)
            return "its operands' dtypes disagree";
    return NULL;
}

static const char *check_indices(const Node *node, int first, const Dims *sizes) {
    for (int i = first; i < node->count; i++)
        if (node->operands[i]->dtype != I64 || !dims_equal(&node->operands[i]->sizes, sizes))
            return "an index has the wrong type";
    return node->count != first + node->operands[0]->sizes.rank
               ? "it needs an index for each dimension"
               : NULL;
}

static const char *check_structure(const Ir *ir, const Node *node) {
    const Node *first = node->operands[0];
    if (first->dtype != node->dtype)
        return "it changes the dtype";
    switch (node->op) {
    case OP_RESHAPE:
        return ir_numel(ir, first) != ir_numel(ir, node) ? "it changes the element count" : NULL;
    case OP_VIEW: return check_map(node->with.map, &node->sizes, &first->sizes);
    case OP_UPDATE:
        if (node->operands[1]->dtype != node->dtype)
            return "the piece has another dtype";
        return check_map(node->with.map, &node->operands[1]->sizes, &node->sizes);
    case OP_GATHER: return check_indices(node, 1, &node->sizes);
    case OP_SCATTER:
        if (node->operands[1]->dtype != node->dtype ||
            (node->with.combiner != OP_COPY && dtype_info(node->dtype)->bytes < 4))
            return "it writes another dtype, or combines a short one";
        return check_indices(node, 2, &node->operands[1]->sizes);
    case OP_REDUCE:
        return dtype_widened(node->dtype) != node->dtype ? "it reduces in a narrow float" : NULL;
    default: return dims_equal(&first->sizes, &node->sizes) ? NULL : "it changes the sizes";
    }
}

static const char *check_node(const Ir *ir, const Node *node, size_t position) {
    const OpInfo *info = op_info(node->op);
    if ((size_t)node->id != position)
        return "it is misnumbered";
    if (info->operands >= 0 && node->count != info->operands)
        return "it has the wrong number of operands";
    if (node->strides.rank != node->sizes.rank)
        return "its strides have the wrong rank";
    for (int i = 0; i < node->count; i++)
        if (!is_in(ir, node->operands[i], position))
            return "an operand does not come before it";
    if (node->is_virtual && info->class != CLASS_POINTWISE && info->class != CLASS_MARK &&
        node->op != OP_SCORE)
        return "it reads a score, and is not pointwise";
    if (info->class == CLASS_POINTWISE)
        return check_pointwise(node);
    if (node->op == OP_MATMUL)
        return check_matmul(node);
    bool has_no_rule = info->class == CLASS_MEMORY || info->class == CLASS_SOURCE ||
                       info->class == CLASS_STEP || info->class == CLASS_MATRIX ||
                       node->op == OP_RANDOM;
    return has_no_rule ? NULL : check_structure(ir, node);
}

void ir_verify(const Ir *ir) {
    EACH (node, ir->nodes) {
        const char *fault = check_node(ir, node, node_at);
        if (fault) {
            Text text = text_new(ir->arena);
            ir_print_node(&text, node);
            COMPILER_BUG(ir->session, "%s, from node %d: %s", text.data, node->call, fault);
        }
    }
    EACH (output, ir->outputs)
        if (output->node && !ir_contains(ir, output->node))
            COMPILER_BUG(ir->session, "output %zu is not in the IR", output_at);
}
