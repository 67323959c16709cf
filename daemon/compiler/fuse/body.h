/* What one thread of a kernel computes: the group's nodes, taken at one point of its domain.
 *
 * The domain is `rows` x `length`, and `length` is 1 without an anchor. A member has an element for
 * each row or for each point, and takes them in the order in which it lies in memory. Views turn
 * into arithmetic on the point's coordinates. Members can share a kernel if each reads the others
 * only at the element that its own thread has just computed.
 *
 * A kernel of rows may also sum their columns, over each *band* of neighbouring rows. A block then
 * takes a whole band. A norm's backward needs both kinds of sum, and so reads its inputs once. */
#pragma once

#include "daemon/compiler/fuse/fuse.h"

enum {
    USES_LANE = USES_CALLER,        /* differs between the elements that a thread takes at once */
    USES_STEP = USES_CALLER << 1,   /* differs along a row */
    USES_OTHERS = USES_CALLER << 2, /* needs an element of a member that another thread computes */
};

enum { BAND_UNIT = 16 }; /* divides every band */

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
    bool is_banded; /* it is the sum of `value` over the rows of a band, and has no address */
    const Expr *address;
    Scalar *value;
} Member;

typedef struct Body {
    const Fusion *f;
    const Node *anchor;
    const Expr *rows, *length;
    const Expr *row, *step; /* the point's coordinates */
    int lanes;
    bool proven; /* the members are known to fit, so addresses are not compared */
    LIST(Member *) members;
    LIST(Scalar *) scalars;
    Nodes visited;
    Table values, atoms, seen;
} Body;

/* The rows in each band, if the sums of columns of this many rows can be had so; else 0. */
int64_t body_choose_band(const Target *target, const Expr *rows, const Expr *length);
/* The domain that a node has on its own. The caller may change `row`, `step`, `lanes` and `proven`
 * before it adds the first member. */
Body *body_new(const Fusion *f, const Node *leader);
/* False if the node does not fit. The body is then as good as before. */
bool body_add(Body *body, Node *node);
Scalar *body_atom(Body *body, const Atom *atom);
