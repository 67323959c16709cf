/* What one thread of a kernel computes: the group's nodes, taken at one point of its domain.
 *
 * The domain is `rows` x `length`, and `length` is 1 without an anchor. A member has an element for
 * each row or for each point, and takes them in the order in which it lies in memory. Views turn
 * into arithmetic on the point's coordinates. Members can share a kernel if each reads the others
 * only at the element that its own thread has just computed. */
#pragma once

#include "daemon/compiler/fuse/fusion.h"

enum {
    USES_LANE = USES_CALLER,        /* differs between the elements that a thread takes at once */
    USES_STEP = USES_CALLER << 1,   /* differs along a row */
    USES_OTHERS = USES_CALLER << 2, /* needs an element of a member that another thread computes */
};

enum { MAX_LANES = 8 };             /* elements that a thread takes at once */
enum { LONGEST_ON_CHIP = 1 << 14 }; /* two such rows fit in a processor: one loads, one computes */

typedef enum {
    SCALAR_CONSTANT,
    SCALAR_VARIABLE, /* a coordinate, or anything in symbols alone: `atom` */
    SCALAR_ATOM,     /* a quotient or the like, or an index from operand 0: `atom` */
    SCALAR_INDEX,    /* `index`, as an i64 */
    SCALAR_SIZE,     /* likewise, in symbols alone and never narrowed */
    SCALAR_TEST,     /* index >= 0 */
    SCALAR_LOAD,     /* element `index` of `source`, or 0 unless `mask` */
    SCALAR_OP,       /* a CHECK has its bound in `index`, and a `mask` */
    SCALAR_PHILOX,   /* 128 bits: block `index` of stream `constant` of the seed in operand 0 */
    SCALAR_BITS,     /* part `index` of those */
    SCALAR_REDUCE,   /* `op` over the row */
    SCALAR_SCAN,
    SCALAR_SORT, /* of a row that is bitonic if `constant` says so */
    SCALAR_SUM,  /* a thin product's result, on side `constant` of the thread's pair */
    SCALAR_SCORE,
} ScalarKind;

typedef struct Scalar Scalar;
struct Scalar {
    ScalarKind kind;
    DType dtype;
    Op op;
    Scalar *operands[3], *mask;
    Number constant;
    const Expr *index;
    const Atom *atom;
    Node *source;

    LIST(Scalar *) needs; /* operands, mask, and the atoms of its expressions */
    unsigned uses;
    int phase; /* how many reductions must finish, one after another, before it is known */
    int id;
};

typedef struct {
    Node *node;
    bool per_point; /* not per row */
    bool is_term;   /* `value` is one term of the node: its schedule adds those up, and stores it */
    const Expr *address;
    Scalar *value;
    LIST(Scalar *) address_needs; /* its atoms, which body_admit() finds */
} Member;

/* A thin product's domain. A thread has two of the columns, which lie `distance` apart, for one
 * token. The first is 2 * distance * run + offset. */
typedef struct {
    Node *product;
    int64_t distance;
    const Expr *token, *run, *offset;
    const Expr *columns[2];
} Pairs;

typedef struct Body {
    const Fusion *f;
    const Node *anchor;
    const Expr *rows, *length;
    const Expr *row, *step; /* the point's coordinates */
    const Pairs *pairs;     /* in place of all those */
    int lanes;
    bool proven;     /* the members are known to fit, so addresses are not compared */
    bool is_formula; /* of a FLASH, where arithmetic bounds the kernel */
    bool is_rough;   /* and its results end in 16 bits */
    LIST(Member *) members;
    LIST(Scalar *) scalars;
    int64_t weight; /* of them all */
    int phases;
    Nodes visited;
    Table values, atoms, seen, conditions, indices;
} Body;

/* domain.c */

/* The domain that a node has on its own. The caller may change `row`, `step`, `lanes` and `proven`
 * before it adds the first member. */
Body *body_new(const Fusion *f, const Node *leader);
/* False if the node does not fit. The body is then as good as before. */
bool body_add(Body *body, Node *node);
/* Adds the node's element at that position in its order. */
bool body_add_element(Body *body, Node *node, const Expr *position);
/* Adds a member that the caller has worked out. False if it needs another thread's results. */
bool body_admit(Body *body, Member member);
/* Where the point lies in the anchor's operand, if that is dense. */
const Expr *body_point_position(const Body *body);

/* Whether some of its data are indices. */
bool body_takes_indices(const Body *body);

/* indices.c */

/* Restates an op on indices as an index or a constant, if it can. An index takes 32 bits. */
void scalar_simplify_indices(Algebra *algebra, Scalar *scalar);

/* pairs.c */

Body *pairs_new(const Fusion *f, Node *product);
/* The body with the node added, which may be another with other pairs; NULL if it does not fit. */
Body *pairs_add(Body *old, Node *node);

/* rows.c */

/* The divisor, if the atom is this operation on the element's number. */
const Expr *body_divisor_in(const Body *body, const Atom *atom, AtomKind kind);
/* The length of the rows across which a large tensor runs, or NULL. */
const Expr *body_find_transposed(const Body *body);

/* scalars.c: nothing is read from memory unless `mask` holds, and NULL stands for true. */

/* An element of the node, as its readers get it. */
Scalar *body_evaluate(Body *body, Node *node, const Dims *index, Scalar *mask);
/* The same from its operands, even if the node is stored. */
Scalar *body_compute(Body *body, Node *node, const Dims *index, Scalar *mask);
/* A reduction or a scan along the row. `index` is the point's element of its operand. */
Scalar *body_combine(Body *body, Node *node, const Dims *index);
/* The element, of a tensor of these sizes, that the node's last operands name. */
Dims body_indexed_element(Body *body, Node *node, Dims sizes, const Dims *index, Scalar *mask);
/* Where a stored node has an element in its buffer. */
const Expr *body_address(Body *body, Node *node, const Dims *index);
Scalar *body_sum(Body *body, int side);
Scalar *body_atom(Body *body, const Atom *atom);
/* Adds the node to `visited`, once. */
void body_visit(Body *body, Node *node);
int scalar_weight(const Scalar *scalar);
