/* What fusion finds out: which nodes are stored, and the groups in which they are computed. */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* One step of the plan: a kernel that computes its members, or a single step node. */
typedef struct Group {
    int position;
    Nodes members;
    Node *anchor;      /* its first reduction or scan, or its matrix op, which shapes the kernel */
    struct Body *body; /* what the members so far come to */
    /* Of a thin product; see products.c. Their members are also this group's. */
    LIST(struct Group *) siblings;
    struct Group *prologue;
    /* Of a MATMUL; see gemm/gemm.h. The epilogue's members are also this group's. */
    const struct GemmTiling *tiling; /* NULL if it is left to cuBLASLt */
    struct Group *epilogue;
    bool keeps_product;   /* in memory */
    int algorithm;        /* cuBLASLt's, counted from its best guess */
    bool follows_product; /* it could be an epilogue, and is timed with the product */
    int doublings;  /* of the work that its schedule would give each thread; may be negative */
    bool has_donor; /* some member has one */
    /* For people: why it is not part of the last group that it reads from, and its name. */
    const char *apart, *kernel_name;
} Group;

typedef LIST(Group *) Groups;

static inline bool group_has_matrix(const Group *group) {
    return group->tiling || (group->anchor && ir_class(group->anchor) == CLASS_MATRIX);
}

typedef struct {
    bool stored;
    bool escapes;      /* something outside its group reads it, so it needs a buffer */
    bool on_chip;      /* it escapes from a prologue, into each block's shared memory */
    bool returned;     /* an output lies in it */
    bool is_crosswise; /* a copy that takes its elements in its operand's order */
    Nodes reads;       /* the stored nodes that computing it needs */
    Group *group;      /* if it is stored; NULL for an input */
    Group *last_reader;
    Node *donor; /* whose buffer it takes over, element by element; or NULL */
} NodeFacts;

/* Is offered a reduction that runs the other way than the body's anchor. It makes that a member if
 * some schedule can compute both, and else returns false. */
typedef bool Adoption(struct Body *body, Node *node);

typedef struct {
    Ir *ir;
    NodeFacts *of; /* by node id */
    Groups groups;
    int last_step; /* the position of the latest group that is no kernel */
    Adoption *adopt;
} Fusion;

enum { MAX_BUFFERS = 192 }; /* a kernel's parameters must fit in 4 KiB */

/* loops.c */

/* Whether it is a loop that has a result for each point of its rows. */
bool fills_rows(const Node *node);
/* Whether it is a scatter, or a write that combines: each value must be stored just once. */
bool scatters(const Node *node);

/* A reduction over at most this many elements is written out, like pointwise work. */
enum { MAX_UNROLLED = 9 };

const Expr *reduction_length(const Ir *ir, const Node *node);
/* Whether the node needs a kernel that loops over rows. */
bool needs_rows(const Ir *ir, const Node *node);
/* Whether the innermost dimension of x, or of the node's operand, is one of those reduced. */
bool runs_along_rows(const Node *x, Axes axes);
bool reduces_rows(const Node *node);
