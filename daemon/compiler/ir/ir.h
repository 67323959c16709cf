/* The compiler's one representation: a list of primitives in which operands come before their
 * users. Nodes are pure values, except for opaque steps and writes, which keep their order. All the
 * writes come last. Operands of a pointwise node have its sizes: broadcasts are views. */
#pragma once

#include "daemon/compiler/ir/dims.h"
#include "daemon/compiler/ir/ops.h"
#include "daemon/compiler/job.h"

typedef struct Node Node;
typedef struct Program Program;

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
} Place;

typedef enum {
    COPY_LAYOUT,  /* a step wants these strides; any memory will do */
    COPY_OUTPUT,  /* the caller gets the buffer */
    COPY_SAVED,   /* backward gets the buffer, which may also be an input's or an output's */
    COPY_PRIVATE, /* it must be a real copy */
} CopyPurpose;

typedef struct {
    const char *op, *reason;
    LIST(const Expr *) scalars;
} OpaqueCall;

/* One node being differentiated. */
typedef struct {
    Program *p;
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
    const Gcd__Library *library; /* without its operands and results */
    OpaqueCall *opaque;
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

    int id;             /* its position in the program */
    int call;           /* the graph's call that it stems from */
    const char *origin; /* the name of that call's rule */
    uint32_t region;    /* that call's region to recompute, or 0 */
    Dims strides;       /* its layout if it is stored; given for inputs, copies and steps */
    Place place;
    Node *replacement; /* set by a rewrite */
};

/* An input of the plan. With no dtype it is a scalar or else a token. */
typedef struct {
    DType dtype;
    Dims sizes, strides;
    const Expr *scalar;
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

struct Program {
    Job *job;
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
    Program *backward;
    bool is_backward;
    int call; /* for the nodes that are made next, and likewise their origin and region */
    const char *origin;
    uint32_t region;
};

/* program.c */

Program *ir_program(Job *job);
/* A program with the same symbols, and nothing in it. */
Program *ir_sibling(const Program *p);
/* A size of the graph. */
const Expr *ir_size_of(const Program *p, int64_t size);
const Expr *ir_int(const Program *p, int64_t value);
const Expr *ir_numel(const Program *p, const Node *node);
OpClass ir_class(const Node *node);
bool ir_has_effect(const Node *node);
/* Whether it does no work: its readers might as well be its operand's. */
bool ir_is_transparent(const Node *node);
/* Copies the node and its operands' array to the end of the program. */
Node *ir_add(Program *p, Node node);
/* Runs `work`. If that fails the arena, the error names the call that was at hand. */
void ir_blame_call(Program *p, void (*work)(void *context), void *context);
/* The nodes that are made next stem from the same call as this one. */
void ir_follow(Program *p, const Node *node);
/* Adds the twin of another program's node. `twins` has this program's, by the other's ids. */
Node *ir_clone(Program *p, const Node *node, Node **twins);
/* Marks, by id, all that the marked nodes depend on. */
void ir_mark_operands(const Program *p, bool *marked);
/* Marks, by id, the nodes that outputs, mutations and effects name. */
void ir_mark_roots(const Program *p, bool *marked);
/* Calls `rewrite` on each node in turn, once its operands are rewritten. It returns the node, an
 * earlier or a new node to stand for it, or NULL to drop it. */
typedef Node *Rewrite(Program *p, Node *node, void *context);
void ir_rewrite(Program *p, Rewrite *rewrite, void *context);

/* build.c: these return an existing node where the op would do nothing. Sizes that do not fit are
 * an ERROR_INVALID. */

Node *ir_constant(Program *p, DType dtype, Dims sizes, Number value);
/* A constant with the dtype and sizes of another node. */
Node *ir_like(Program *p, const Node *other, double value);
Node *ir_size(Program *p, const Expr *size);
Node *ir_iota(Program *p, Dims sizes, int dim);
Node *ir_cast(Program *p, Node *x, DType dtype);
/* Broadcasts the operands, whose dtypes must already agree. Unused ones are NULL. */
Node *ir_pointwise(Program *p, Op op, Node *a, Node *b, Node *c);
Node *ir_check(Program *p, Node *index, const Expr *size);
Node *ir_gather(Program *p, Node *source, Dims sizes, Node **indices);
/* In any order. The combiner is OP_COPY, or OP_ADD for dtypes of 32 bits or more. */
Node *ir_scatter(Program *p, Op combiner, Node *base, Node *values, Node **indices);
Node *ir_reduce(Program *p, Op combiner, Node *x, Axes axes);
Node *ir_scan(Program *p, Op combiner, Node *x, int dim);
Node *ir_copy(Program *p, Node *x, Dims strides, CopyPurpose purpose);
/* The value in memory at these strides, which may be 0. */
Node *ir_pin(Program *p, Node *x, Dims strides);
Dims ir_broadcast_sizes(const Program *p, const Dims *a, const Dims *b);
/* Of operands of rank 3. The bias may be NULL. */
Node *ir_matmul(Program *p, Node *a, Node *b, Node *bias);
Node *ir_library(Program *p, const Gcd__Library *library, int count, Node **operands);
Node *ir_result(Program *p, Node *step, int position, DType dtype, Dims sizes, Dims strides);

/* marks.c */

Node *ir_detach(Program *p, Node *x);
/* operands[0], differentiated by `with.derivative`. */
Node *ir_derived(Program *p, Attributes with, int count, Node **operands);
/* y, whose gradient also gives x this term: itself times `slope` where `gate` holds, and 0
 * elsewhere. Either may be NULL. Both broadcast to the common sizes of y and x. */
Node *ir_slope(Program *p, Node *y, Node *x, Node *slope, Node *gate);

/* views.c */

Map map_identity(const Program *p, int rank);
Dims map_apply(const Map *map, const Dims *index);
/* The map of a view of a view. */
Map map_compose(const Map *outer, const Map *inner);
/* Whether no element is selected twice, as far as can be told from the axes alone. */
bool map_is_injective(const Map *map, const Dims *sizes);

Node *ir_reshape(Program *p, Node *x, Dims sizes);
Node *ir_view(Program *p, Node *x, Dims sizes, Map map);
/* Dimension k of the result is dimension order[k] of x. */
Node *ir_permute(Program *p, Node *x, Order order);
Node *ir_transpose(Program *p, Node *x, int a, int b);
Node *ir_expand(Program *p, Node *x, Dims sizes);
Node *ir_slice(Program *p, Node *x, int dim, const Expr *start, const Expr *count,
               const Expr *step);
Node *ir_flip(Program *p, Node *x, Axes axes);
/* Drops dimensions of size 1. */
Node *ir_squeeze(Program *p, Node *x, Axes axes);
Node *ir_unsqueeze(Program *p, Node *x, int dim);
Node *ir_update(Program *p, Node *x, Node *piece, Map map);
/* A tensor of `sizes` that has x at `start`, and `fill` around it. */
Node *ir_pad(Program *p, Node *x, Dims sizes, Dims start, Number fill);
/* The same kind of view as `view`, of another node. */
Node *ir_review(Program *p, const Node *view, Node *x);

/* place.c, print.c, verify.c */

void ir_place(Program *p, Node *node);
Order ir_order(const Node *node);
void ir_print_node(Text *text, const Node *node);
void ir_print(Text *text, const Program *p);
void ir_verify(const Program *p);
