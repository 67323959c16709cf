/* The IR as text, for dumps. It is for people: nothing reads it back. */
#include <inttypes.h>

#include "common/plan/plan.h"
#include "daemon/compiler/ir/ir.h"

static void print_map(Text *text, const Map *map) {
    text_add(text, " from %s by [", dims_text(text->arena, &map->start));
    for (int k = 0; k < map->step.rank; k++) {
        text_separate(text, (size_t)k);
        text_put(text, expr_text(map->step.at[k]));
        if (!expr_is(map->step.at[k], 0))
            text_add(text, " along %d", map->axis[k]);
    }
    text_put(text, "]");
}

static void print_attributes(Text *text, const Node *node) {
    static const char *const purposes[] = {"for a layout", "for the caller", "for backward",
                                           "private"};
    const Attributes *with = &node->with;
    if (node->op == OP_CONSTANT && dtype_is_float(node->dtype)) {
        text_put(text, " ");
        text_add_real(text, with->constant.real);
    } else if (node->op == OP_CONSTANT) {
        text_add(text, " %" PRId64, with->constant.integer);
    } else if (ir_input_of(node) >= 0) {
        text_add(text, " %d", with->position);
        if (with->size && !expr_is(with->size, 0))
            text_add(text, " from %s", expr_text(with->size));
    } else if (with->size) {
        text_add(text, " %s", expr_text(with->size));
    } else if (with->map) {
        print_map(text, with->map);
    } else if (with->library) {
        text_add(text, " %s%s", plan_library_name(with->library->op),
                 with->library->backward ? "_backward" : "");
    } else if (with->opaque) {
        text_add(text, " %s", with->opaque->op);
    } else if (node->op == OP_SORT) {
        text_put(text, with->position ? " of bitonic rows" : "");
    } else if (with->axes) {
        text_add(text, " %s over", op_info(with->combiner)->name);
        for (int d = 0; d < node->sizes.rank; d++)
            if (axes_have(with->axes, d))
                text_add(text, " %d", d);
    } else if (node->op == OP_COPY) {
        text_add(text, " %s", purposes[with->purpose]);
    } else if (node->op == OP_IOTA || node->op == OP_RESULT || node->op == OP_RANDOM ||
               node->op == OP_INCOMING || node->op == OP_FLASH) {
        text_add(text, " %d", with->position);
    }
}

void ir_print_node(Text *text, const Node *node) {
    text_add(text, "%%%d = %s(", node->id, op_info(node->op)->name);
    for (int i = 0; i < node->count; i++)
        text_add(text, "%s%%%d", i ? ", " : "", node->operands[i]->id);
    text_put(text, ")");
    print_attributes(text, node);
    text_add(text, " : %s%s strides %s", dtype_info(node->dtype)->name,
             dims_text(text->arena, &node->sizes), dims_text(text->arena, &node->location.strides));
}

void ir_print(Text *text, const Ir *ir) {
    EACH (node, ir->nodes) {
        ir_print_node(text, node);
        text_put(text, "\n");
    }
    EACH (output, ir->outputs) {
        if (output->node)
            text_add(text, "output %%%d\n", output->node->id);
        else if (output->scalar)
            text_add(text, "output %s\n", expr_text(output->scalar));
        else if (output->kind == GCD__OUTPUT__KIND__NONE)
            text_put(text, "output none\n");
        else
            text_add(text, "output in input %d\n", output->base);
    }
    EACH (mutation, ir->mutations)
        text_add(text, "input %d becomes %%%d\n", mutation->base, mutation->node->id);
    EACH (gradient, ir->gradients)
        if (gradient->node)
            text_add(text, "input %d has the gradient %%%d\n", gradient->base, gradient->node->id);
}
