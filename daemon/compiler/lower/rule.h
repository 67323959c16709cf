/* What a lowering rule works with. To add an op, write a function and give it a line in the table
 * at the end of one of the rules_*.c files.
 *
 * A rule builds pure values. Its in-place twin ("add_" for "add") comes for free. A rule that fails
 * the arena has done no harm: the call becomes an opaque step if the client can run one.
 *
 * Gradients follow from the primitives. Where those would be slow, or differ from eager's at ties,
 * zeros or infinities, a rule detaches its result and states a slope or a derivative. */
#pragma once

#include "daemon/compiler/ir/formula.h"
#include "daemon/compiler/lower/value.h"

typedef struct Site Site;

typedef struct {
    const char *names;       /* overloads without "aten.", separated by spaces */
    int arguments;           /* the most it understands */
    Node *(*lower)(Site *s); /* returns the first result */
    Op op;                   /* these two let one function serve several ops */
    int variant;
    bool is_view; /* its results alias argument 0, where the graph does not say */
} Rule;

/* Each ends with an empty rule. */
extern const Rule arithmetic_rules[], activation_rules[], view_rules[], creation_rules[],
    reduction_rules[], norm_rules[], indexing_rules[], matmul_rules[], convolution_rules[],
    attention_rules[], pool_rules[], softmax_rules[], loss_rules[], random_rules[],
    rearrange_rules[];

typedef LIST(Write) Writes;

/* One call being lowered. */
struct Site {
    Program *p;
    const Call *call;
    const Rule *rule;
    Values *values;
    Node *seed;
    bool recorded;    /* autograd sees the call */
    Lineage *lineage; /* NULL unless its results require a gradient */
    Nodes later_results;
    Writes writes;
};

#define INVALID(s, ...) arena_fail((s)->p->arena, ERROR_INVALID, __VA_ARGS__)
#define UNSUPPORTED(s, ...) arena_fail((s)->p->arena, ERROR_UNSUPPORTED, __VA_ARGS__)

/* Results after the first, in order. */
void site_yield(Site *s, Node *result);
/* A side effect on an argument, which autograd does not see. */
void site_write(Site *s, int position, Node *node);
/* y, with x as the only source of its gradient; see ir_slope(). */
Node *site_slope(const Site *s, Node *y, Node *x, Node *slope, Node *gate);
/* What the graph states about the first result, if anything. */
bool site_stated(const Site *s, Layout *layout);
/* Lowers the call to a step that the client runs, or to views. */
void lower_opaque(Site *s, const char *reason);

/* foreach.c */

/* The op that "aten._foreach_mul_.List" applies to each element, as "aten.mul_"; or NULL. */
const char *foreach_element_op(Arena *arena, const char *op);
/* One call for each element. */
typedef LIST(const Call *) Calls;
Calls foreach_calls(const Site *s);

/* args.c. An argument that is left out counts as None, which gives `otherwise`. */

bool arg_is_none(const Site *s, int position);
bool arg_is_tensor(const Site *s, int position);
/* Whether it is a number that only a launch will know. */
bool arg_is_symbolic(const Site *s, int position);
Value *arg_value(const Site *s, int position);
Node *arg_tensor(const Site *s, int position);
Node *arg_optional(const Site *s, int position);
/* None in the list is NULL, if `allow_none`. */
Nodes arg_tensors(const Site *s, int position, bool allow_none);
/* The tensor in memory, as eager would have it there. */
Node *arg_pinned(const Site *s, int position);
const Expr *arg_size(const Site *s, int position, const Expr *otherwise);
Dims arg_sizes(const Site *s, int position);
int64_t arg_int(const Site *s, int position, int64_t otherwise);
double arg_real(const Site *s, int position, double otherwise);
bool arg_bool(const Site *s, int position, bool otherwise);
const char *arg_word(const Site *s, int position, const char *otherwise);
DType arg_dtype(const Site *s, int position, DType otherwise);
int site_wrap_dim(const Site *s, int64_t dim, int rank);
int arg_dim(const Site *s, int position, int rank, int otherwise);
/* None and the empty list mean all of them. */
Axes arg_axes(const Site *s, int position, int rank);

/* promote.c */

DType dtype_promote(DType a, DType b);
/* PyTorch's result type for the arguments first .. last; None is passed over. */
DType site_promote(const Site *s, int first, int last);
/* Itself if it is a float, else the graph's default. */
DType site_float(const Site *s, DType dtype);
/* A tensor or a number, in exactly this dtype. */
Node *arg_as(const Site *s, int position, DType dtype);
/* Likewise, ready for arithmetic in `dtype`: a number keeps float32's precision, as on CUDA. */
Node *arg_operand(const Site *s, int position, DType dtype);
/* An optional number, in the other node's dtype. Unlike arg_real(), it may be symbolic. */
Node *arg_number(const Site *s, int position, const Node *other, double otherwise);
/* The float tensor at `position`, ready for arithmetic. */
Node *arg_float(const Site *s, int position);

/* Formulas that several files use. Their float operands are already widened. */

/* The sum of squared distances from the mean. */
Node *formula_spread(const Site *s, Node *x, Node *mean, Axes axes);
/* With `safe`, a row of minus infinities gives zeros. */
Node *formula_softmax(const Site *s, Node *x, int dim, bool safe, DType dtype);
/* The least of `positions` at which x equals `extreme`, or is NaN. */
Node *formula_first_match(const Site *s, Node *x, Node *extreme, Node *positions, Axes axes);
/* torch.matmul for operands of rank 2 or more, in their own dtype. The bias may be NULL. */
Node *formula_product(const Site *s, Node *a, Node *b, Node *bias);
/* No more exact than is needed for a value that is then rounded to `ends_in`. It has no gradient.
 */
Node *formula_exp(const Site *s, Node *x, DType ends_in);
Node *formula_log_sigmoid(const Site *s, Node *x);
/* Zeroes each element with this probability, and scales the rest. `kept` may be NULL. */
Node *formula_dropout(const Site *s, Node *x, double probability, Node **kept);
/* Whether the node is a log-softmax along `dim`, but for casts; if so, of what. */
bool formula_is_log_softmax(const Node *node, int dim, Node **logits, Node **logarithms);
/* Whether it is the result of a norm that works out its own statistics, but for a cast. */
bool formula_is_norm(const Node *node);
