/* What a lowering rule works with. To add an op, write a function and give it a line in the table
 * at the end of one of the files in rules/.
 *
 * A rule builds pure values. Its in-place twin ("add_" for "add") comes for free. A rule that fails
 * the arena has done no harm: the call becomes an opaque step if the client can run one.
 *
 * Gradients follow from the primitives. Where those would be slow, or differ from eager's at ties,
 * zeros or infinities, a rule detaches its result and states a slope or a derivative. */
#pragma once

#include "daemon/compiler/ir/formula.h"
#include "daemon/compiler/lower/value.h"

typedef struct CallSite CallSite;

/* Facts about an op: X(constant, the word by which clients know it). */
#define OP_FLAGS(X)                                                                                \
    X(IS_VIEW, "view")         /* its results alias argument 0, where the graph does not say */    \
    X(IS_LIBRARY, "library")   /* its work is a call to cuBLASLt or to one of PyTorch's kernels */ \
    X(IS_DETACHED, "detached") /* autograd does not see it: no gradient reaches its arguments */   \
    X(IS_UNINITIALIZED, "uninitialized") /* in eager its result holds anything */                  \
    X(DRAWS, "draws")                    /* its rule draws random numbers from the graph's seed */ \
    X(DROPS, "drops")                    /* it is random only through a probability of dropout */  \
    X(HAS_TOKENS, "tokens")              /* only its backward can read its later results */        \
    X(IS_IN_PLACE, "in_place")           /* it writes its first result to argument 0 */            \
    X(IS_ON_LISTS, "on_lists")           /* it applies another op to each element of its lists */

#define X(name, word) name##_BIT,
enum { OP_FLAGS(X) };
#undef X
#define X(name, word) name = 1 << name##_BIT,
enum { OP_FLAGS(X) };
#undef X

typedef struct {
    const char *names;           /* overloads without "aten.", separated by spaces */
    int arguments;               /* the most it understands */
    Node *(*lower)(CallSite *s); /* returns the first result */
    Op op;                       /* these two let one function serve several ops */
    int variant;
    unsigned flags;
} Rule;

/* Each ends with an empty rule. */
extern const Rule arithmetic_rules[], activation_rules[], view_rules[], creation_rules[],
    reduction_rules[], norm_rules[], indexing_rules[], matmul_rules[], convolution_rules[],
    attention_rules[], pool_rules[], softmax_rules[], loss_rules[], random_rules[],
    rearrange_rules[], float8_rules[], grouped_rules[], sort_rules[], upsample_rules[],
    grid_sample_rules[], patches_rules[], search_rules[], masked_scatter_rules[], flex_rules[];

typedef LIST(Write) Writes;

/* One call being lowered. */
struct CallSite {
    Ir *ir;
    const Call *call;
    const Rule *rule;
    Values *values;
    Node *seed;
    bool recorded;    /* autograd sees the call */
    Lineage *lineage; /* NULL unless its results require a gradient */
    Nodes later_results;
    Writes writes;
};

#define INVALID(s, ...) arena_fail((s)->ir->arena, ERROR_INVALID, __VA_ARGS__)
#define UNSUPPORTED(s, ...) arena_fail((s)->ir->arena, ERROR_UNSUPPORTED, __VA_ARGS__)

/* site.c */

/* Results after the first, in order. */
void site_yield(CallSite *s, Node *result);
/* A side effect on an argument. Autograd sees it only if it is `recorded`. */
void site_write(CallSite *s, int position, Node *node, bool recorded);
/* y, with x as the only source of its gradient; see ir_slope(). */
Node *site_slope(const CallSite *s, Node *y, Node *x, Node *slope, Node *gate);
/* What the graph states about the first result, if anything. */
bool site_stated(const CallSite *s, Layout *layout);

/* opaque.c */

/* Lowers the call to a step that the client runs, or to views. */
void lower_opaque(CallSite *s, const char *reason);

/* backward.c */

void lower_backward(CallSite *s);
void lower_attach(CallSite *s);

/* rules/float8.c */

/* Refuses a call that would compute in float8. */
void site_check_float8(const CallSite *s);

/* foreach.c */

/* One call for each element. */
typedef LIST(const Call *) Calls;
Calls foreach_calls(const CallSite *s);

/* args.c. An argument that is left out counts as None, which gives `otherwise`. */

bool arg_is_none(const CallSite *s, int position);
bool arg_is_tensor(const CallSite *s, int position);
/* Whether it is a number that only a launch will know. */
bool arg_is_symbolic(const CallSite *s, int position);
Value *arg_value(const CallSite *s, int position);
Node *arg_tensor(const CallSite *s, int position);
Node *arg_optional(const CallSite *s, int position);
/* None in the list is NULL, if `allow_none`. */
Nodes arg_tensors(const CallSite *s, int position, bool allow_none);
/* The tensor in memory, as eager would have it there. */
Node *arg_pinned(const CallSite *s, int position);
const Expr *arg_size(const CallSite *s, int position, const Expr *otherwise);
Dims arg_sizes(const CallSite *s, int position);
int64_t arg_int(const CallSite *s, int position, int64_t otherwise);
double arg_real(const CallSite *s, int position, double otherwise);
bool arg_bool(const CallSite *s, int position, bool otherwise);
const char *arg_word(const CallSite *s, int position, const char *otherwise);
DType arg_dtype(const CallSite *s, int position, DType otherwise);
int site_wrap_dim(const CallSite *s, int64_t dim, int rank);
int arg_dim(const CallSite *s, int position, int rank, int otherwise);
/* None and the empty list mean all of them. */
Axes arg_axes(const CallSite *s, int position, int rank);

/* promote.c */

DType dtype_promote(DType a, DType b);
/* PyTorch's result type for the arguments first .. last; None is passed over. */
DType site_promote(const CallSite *s, int first, int last);
/* Itself if it is a float, else the graph's default. */
DType site_float(const CallSite *s, DType dtype);
/* A tensor or a number, in exactly this dtype. */
Node *arg_as(const CallSite *s, int position, DType dtype);
/* Likewise, ready for arithmetic in `dtype`: a number keeps float32's precision, as on CUDA. */
Node *arg_operand(const CallSite *s, int position, DType dtype);
/* An optional number, in the other node's dtype. Unlike arg_real(), it may be symbolic. */
Node *arg_number(const CallSite *s, int position, const Node *other, double otherwise);
/* The float tensor at `position`, ready for arithmetic. */
Node *arg_float(const CallSite *s, int position);

/* Formulas that several files use. Their float operands are already widened. */

/* The sum of squared distances from the mean. */
Node *formula_spread(const CallSite *s, Node *x, Node *mean, Axes axes);
/* Eager's running mean cannot overflow. Nor can a sum of values that are first scaled by a power of
 * two, which loses nothing. */
Node *formula_guarded_mean(const CallSite *s, Node *x, Axes axes);
/* With `safe`, a row of minus infinities gives zeros. */
Node *formula_softmax(const CallSite *s, Node *x, int dim, bool safe, DType dtype);
/* The least of `positions` at which x equals `extreme`, or is NaN. */
Node *formula_first_match(const CallSite *s, Node *x, Node *extreme, Node *positions, Axes axes);
/* torch.matmul for operands of rank 2 or more, in their own dtype. The bias may be NULL. */
Node *formula_product(const CallSite *s, Node *a, Node *b, Node *bias);
/* No more exact than is needed for a value that is then rounded to `ends_in`. It has no gradient.
 */
Node *formula_exp(const CallSite *s, Node *x, DType ends_in);
Node *formula_log_sigmoid(const CallSite *s, Node *x);
/* Zeroes each element with this probability, and scales the rest. `kept` may be NULL. */
Node *formula_dropout(const CallSite *s, Node *x, double probability, Node **kept);
/* Repeats each head of a key or value for the query heads that share it. */
Node *formula_share_heads(const CallSite *s, Node *x, const Node *query);
/* Whether its operands are the result of the library's attention, and the query, key and value. */
bool formula_is_library_attention(const Node *node);
/* Whether it is a softmax along `dim` of its operand 1; and if so, whether it is a safe one. */
bool formula_is_softmax(const Node *node, int dim);
bool formula_is_safe_softmax(const Node *node);
/* Whether it marks the sum of a matrix's cross entropies. Its operands are these, of which the last
 * three are columns: the class, whether the row counts, and its weight. */
bool formula_is_cross_entropy(const Node *node);
enum { ENTROPY_SUM, ENTROPY_LOGITS, ENTROPY_TARGET, ENTROPY_COUNTS, ENTROPY_WEIGHT, ENTROPY_PARTS };
/* Whether the node is a log-softmax along `dim`, but for casts; if so, of what. */
bool formula_is_log_softmax(const Node *node, int dim, Node **logits, Node **logarithms);
/* Whether it is the result of a norm that works out its own statistics, but for a cast. */
bool formula_is_norm(const Node *node);
