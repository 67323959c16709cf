/* The compiler's one representation: a list of primitives in which operands come before their
 * users. Nodes are pure values, except for opaque steps and writes, which keep their order. After a
 * write nothing reads what the input held before, be it through nodes that are not stored. Operands
 * of a pointwise node have its sizes: broadcasts are views. */
#pragma once

#include "daemon/compiler/ir/dims.h"
#include "daemon/compiler/ir/ops.h"
#include "daemon/compiler/session.h"

typedef struct Node Node;
typedef struct Ir Ir;

/* Selects elements of a source. Index 0 is at `start`; one step along dimension k is `step[k]`
 * along the source's dimension `axis[k]`. A step of 0 is a broadcast, and has no axis. */
typedef struct {
    Dims start, step;
    int axis[MAX_DIMS];
} Map;

/* Where a value would be found if `base` were stored. Views that strides cannot describe have no
 * base. */
typedef struct {
    Node *base;
    Dims strides;
    const Expr *offset;
} Location;

typedef enum {
    COPY_LAYOUT,  /* a step wants these strides; any memory will do */
    COPY_OUTPUT,  /* the caller gets the buffer */
    COPY_SAVED,   /* backward gets the buffer, which may also be an input's or an output's */
    COPY_PRIVATE, /* it must be a real copy */
} CopyPurpose;

/* A backward that the graph spells out. Its nodes are those that depend on its INCOMINGs, and its
 * opaque steps. They are a pattern, which grad/backwards.c repeats on the real gradients. */
typedef struct {
    int call;       /* that opens it */
    int results;    /* of the forward that it belongs to */
    Node **arrived; /* their gradients, or NULL */
} Backward;

typedef struct {
    const char *op, *reason;
    const Backward *backward; /* that it is part of. A repetition has an AFTER as a last operand */
    LIST(const Expr *) scalars;
} OpaqueCall;

/* The part of an input that a write's indices choose from. */
typedef struct {
    Dims sizes, strides;
} Indexed;

/* One node being differentiated. */
typedef struct {
    Ir *ir;
    Node *node;
    Node *g;      /* the gradient of its result */
    Node *shared; /* for work that serves several operands; NULL at first */
} Pullback;

/* The gradient of one operand, in its dtype and sizes, or NULL for none. It is linear in g. */
typedef Node *Derivative(Pullback *d, int operand);

/* Each op uses those that ops.h names for it, and leaves the others zero. There is no padding, so
 * the bytes can be compared. */
typedef struct {
    Number constant;
    const Expr *size;
    const Map *map;
    const Indexed *indexed;
    const Gcd__Library *library;         /* without its operands and results */
    const Gcd__Convolution *convolution; /* likewise */
    OpaqueCall *opaque;
    const Backward *backward;
    Derivative *derivative;
    const void *context; /* whatever else the derivative needs */
    int position;
    Axes axes;
    Op combiner;
    CopyPurpose purpose;
} Attributes;

struct Node {
    Op op;
    DType dtype;
    Dims sizes;
    int count;
    Node **operands;
    Attributes with;

    int id;             /* its position in the IR */
    int call;           /* the graph's call that it stems from */
    const char *origin; /* the name of that call's rule */
    uint32_t region;    /* that call's region to recompute, or 0 */
    Dims strides;       /* its layout if it is stored; given for inputs, copies and steps */
    Location location;
    bool is_virtual;   /* it depends on a SCORE, so it can never be stored */
    Node *replacement; /* set by a rewrite */
};

/* An input of the plan. With no dtype it is a scalar or else a token. */
typedef struct {
    DType dtype;
    Dims sizes, strides;
    const Expr *scalar;
    bool is_written; /* by a write, or in place by an opaque step */
} Import;

/* An output of the plan. */
typedef struct {
    Gcd__Output__Kind kind;
    int base;
    Node *node; /* whose buffer it lies in, unless it is an input's or a scalar */
    DType dtype;
    Dims sizes, strides;
    const Expr *offset, *scalar;
    bool requires_grad;
    bool is_saved;      /* the planner finds out whose buffer it lies in */
    bool replaces_base; /* it is the new value of input `base` */
    Node *primal;       /* where its gradient enters, until that is done */
    Node *tangent;      /* that gradient, from then until backward is split off */
} Export;

typedef LIST(Node *) Nodes;
typedef LIST(Export *) Exports;

struct Ir {
    Session *session;
    Arena *arena;
    Algebra *algebra;
    const Expr **symbols, **exprs; /* of the graph's tables */
    Table *maps;
    Nodes nodes;
    LIST(Import *) inputs;
    Exports outputs;
    Exports mutations; /* `node` is what input `base` is to hold, until that becomes a write */
    Exports gradients; /* one for each input `base` that requires it, until backward is split off */
    bool *incoming;    /* by differentiable output: whether backward gets its gradient */
    LIST(const Expr *) few_extents; /* see ir_is_few() */
    Ir *backward;
    bool is_backward;
    Nodes open; /* the INCOMINGs of the backward whose calls are being lowered */
    int call;   /* for the nodes that are made next, and likewise their origin and region */
    const char *origin;
    uint32_t region;
};

/* nodes.c */

Ir *ir_new(Session *session);
/* An IR with the same symbols, and nothing in it. */
Ir *ir_sibling(const Ir *ir);
/* A size of the graph. */
const Expr *ir_size_of(const Ir *ir, int64_t size);
const Expr *ir_int(const Ir *ir, int64_t value);
const Expr *ir_numel(const Ir *ir, const Node *node);
/* Whether the extent is from 1 to `most`. If it only may be, the plan tells its client so, which
 * then asks for another with bounds on the symbols when it is. */
bool ir_is_few(Ir *ir, const Expr *extent, int most);
OpClass ir_class(const Node *node);
bool ir_has_effect(const Node *node);
/* The position of the input whose memory it is, or -1. */
int ir_input_of(const Node *node);
/* Whether the plan may take that input's address to be a multiple of ALIGNMENT. */
bool ir_input_is_aligned(const Ir *ir, int input);
/* False for a step that delivers its results as nodes of their own. */
bool ir_has_value(const Node *node);
/* False for another IR's node, and for one that a rewrite has replaced or dropped. */
bool ir_contains(const Ir *ir, const Node *node);
/* Whether that operand must lie in memory, and is never computed by the node's own kernel. */
bool ir_needs_in_memory(const Node *node, int operand);
/* Whether it does no work: its readers might as well be its operand's. */
bool ir_is_transparent(const Node *node);
/* Copies the node and its operands' array to the end of the IR. */
Node *ir_add(Ir *ir, Node node);
/* Runs `work`. If that fails the arena, the error names the call that was at hand. */
void ir_blame_call(Ir *ir, void (*work)(void *context), void *context);
/* The nodes that are made next stem from the same call as this one. */
void ir_follow(Ir *ir, const Node *node);
/* Adds the twin of another IR's node. `twins` has this IR's, by the other's ids. */
Node *ir_clone(Ir *ir, const Node *node, Node **twins);
/* Marks, by id, all that the marked nodes depend on. */
void ir_mark_operands(const Ir *ir, bool *marked);
/* Which of the nodes from `first` to `last` depend on the first, by id counted from its own. */
bool *ir_find_dependents(const Ir *ir, const Node *first, const Node *last);
/* Marks, by id, the nodes that outputs, mutations and effects name. */
void ir_mark_roots(const Ir *ir, bool *marked);
/* By id. A root counts as two readers, so that 1 means exactly one use by another node. */
int *ir_count_readers(const Ir *ir);
/* Calls `rewrite` on each node in turn, once its operands are rewritten. It returns the node, an
 * earlier or a new node to stand for it, or NULL to drop it. */
typedef Node *Rewrite(Ir *ir, Node *node, void *context);
void ir_rewrite(Ir *ir, Rewrite *rewrite, void *context);

/* build.c: these return an existing node where the op would do nothing. Sizes that do not fit are
 * an ERROR_INVALID. */

Node *ir_constant(Ir *ir, DType dtype, Dims sizes, Number value);
/* A constant with the dtype and sizes of another node. */
Node *ir_like(Ir *ir, const Node *other, double value);
Node *ir_size(Ir *ir, const Expr *size);
Node *ir_iota(Ir *ir, Dims sizes, int dim);
Node *ir_cast(Ir *ir, Node *x, DType dtype);
/* Broadcasts the operands, whose dtypes must already agree. Unused ones are NULL. */
Node *ir_pointwise(Ir *ir, Op op, Node *a, Node *b, Node *c);
Node *ir_check(Ir *ir, Node *index, const Expr *size);
Node *ir_gather(Ir *ir, Node *source, Dims sizes, Node **indices);
/* In any order. The combiner is OP_COPY, or a reduction's for dtypes of 32 bits or more. Only
 * OP_COPY and OP_ADD have a derivative. */
Node *ir_scatter(Ir *ir, Op combiner, Node *base, Node *values, Node **indices);
Node *ir_reduce(Ir *ir, Op combiner, Node *x, Axes axes);
Node *ir_scan(Ir *ir, Op combiner, Node *x, int dim);
/* Of a matrix whose rows' length is a power of two, up to LONGEST_SORT. A *bitonic* row rises and
 * then falls, or is a rotation of one that does, and takes less work. */
enum { LONGEST_SORT = 1024 };
Node *ir_sort(Ir *ir, Node *x, bool is_bitonic);
Node *ir_copy(Ir *ir, Node *x, Dims strides, CopyPurpose purpose);
/* The value in memory at these strides, which may be 0. It then keeps one of the copies alone, so
 * a derivative must name x, and not this. */
Node *ir_pin(Ir *ir, Node *x, Dims strides);
/* Stores x in an input, at the strides and offset of `place`. */
Node *ir_write(Ir *ir, Node *x, int input, Location place);
/* The same for a scatter's values, where `place` is that of its first operand. */
Node *ir_write_scattered(Ir *ir, const Node *scatter, int input, Location place);
Dims ir_broadcast_sizes(const Ir *ir, const Dims *a, const Dims *b);
/* Of operands of rank 3. The bias may be NULL. */
Node *ir_matmul(Ir *ir, Node *a, Node *b, Node *bias);
Node *ir_library(Ir *ir, const Gcd__Library *library, int count, Node **operands);
Node *ir_result(Ir *ir, Node *step, int position, DType dtype, Dims sizes, Dims strides);

/* marks.c */

Node *ir_detach(Ir *ir, Node *x);
/* x, tied to gradients so that it is computed when and if one of them is. */
Node *ir_after(Ir *ir, Node *x, const Nodes *gradients);
/* operands[0], differentiated by `with.derivative`. */
Node *ir_derived(Ir *ir, Attributes with, int count, Node **operands);
/* y, whose gradient also gives x this term: itself times `slope` where `gate` holds, and 0
 * elsewhere. Either may be NULL. Both broadcast to the common sizes of y and x. */
Node *ir_slope(Ir *ir, Node *y, Node *x, Node *slope, Node *gate);
bool ir_is_slope(const Node *node);

/* views.c */

Map map_identity(const Ir *ir, int rank);
Dims map_apply(const Map *map, const Dims *index);
/* The map of a view of a view. */
Map map_compose(const Map *outer, const Map *inner);
/* Of an injective map that selects everything; `sizes` are the view's. */
Map map_invert(const Ir *ir, const Map *map, const Dims *sizes);
/* Whether no element is selected twice, as far as can be told from the axes alone. */
bool map_is_injective(const Map *map, const Dims *sizes);

Node *ir_reshape(Ir *ir, Node *x, Dims sizes);
Node *ir_view(Ir *ir, Node *x, Dims sizes, Map map);
/* Dimension k of the result is dimension order[k] of x. */
Node *ir_permute(Ir *ir, Node *x, Order order);
Node *ir_transpose(Ir *ir, Node *x, int a, int b);
Node *ir_expand(Ir *ir, Node *x, Dims sizes);
Node *ir_slice(Ir *ir, Node *x, int dim, const Expr *start, const Expr *count, const Expr *step);
Node *ir_flip(Ir *ir, Node *x, Axes axes);
/* Drops dimensions of size 1. */
Node *ir_squeeze(Ir *ir, Node *x, Axes axes);
Node *ir_unsqueeze(Ir *ir, Node *x, int dim);
Node *ir_update(Ir *ir, Node *x, Node *piece, Map map);
/* A tensor of `sizes` that has x at `start`, and `fill` around it. */
Node *ir_pad(Ir *ir, Node *x, Dims sizes, Dims start, Number fill);
/* The same kind of view as `view`, of another node. */
Node *ir_review(Ir *ir, const Node *view, Node *x);

/* locate.c, print.c, verify.c */

/* Where the same elements lie under other sizes, or those that a map selects. */
Location location_reshape(Ir *ir, Location from, const Dims *old_sizes, const Dims *sizes);
Location location_select(Ir *ir, Location from, const Map *map);
void ir_locate(Ir *ir, Node *node);
Order ir_order(const Node *node);
void ir_print_node(Text *text, const Node *node);
void ir_print(Text *text, const Ir *ir);
void ir_verify(const Ir *ir);
