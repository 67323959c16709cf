/* Tensors as the graph sees them: views of storages whose contents change.
 *
 * A value remembers the chain of view nodes that leads from its storage's contents to itself. After
 * a write the chain is replayed on the new contents; to write, it is walked backwards.
 *
 * Autograd sees a storage through one history for each base tensor. detach() starts another, and
 * a write that a history does not record changes its value and leaves its gradient's way alone. */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* As eager has it. */
typedef struct {
    DType dtype;
    Dims sizes, strides;
    const Expr *offset;
} Layout;

/* The shape of eager's autograd graph. It decides which inputs get a gradient, be it all zeros. */
typedef struct Lineage {
    LIST(struct Lineage *) parents;
    bool reached;
} Lineage;

typedef struct {
    Node *contents;
    Node *as_of;              /* the storage's contents that those stand for */
    Lineage *lineage, *first; /* now and at first; NULL where it requires no gradient */
} History;

typedef struct {
    Node *contents;
    Dims strides; /* eager's, of the contents */
    int call;     /* that made it */
    Node *input;  /* the graph's input that it is, if any */
    Node *blank;  /* its first contents, if eager leaves those uninitialized */
} Storage;

typedef struct {
    Storage *storage;
    History *history;
    Node *node, *root; /* the two ends of the chain */
    Layout layout;
} Value;

typedef LIST(Value *) Values;

typedef struct {
    Value *target;
    Node *node;
    bool recorded;    /* by autograd */
    Lineage *lineage; /* of the call, whose arguments include the target */
} Write;

Layout layout_of_type(const Ir *ir, const Type *type);
Layout layout_row_major(const Ir *ir, const Node *node);

Value *value_fresh(Ir *ir, Node *node, Layout layout, Lineage *lineage);
/* NULL unless `node` is a chain of views of the other value's node. */
Value *value_view(Ir *ir, Value *of, Node *node, Layout layout);
/* The view that eager's strides and offset describe. */
Value *value_strided(Ir *ir, Value *of, Layout layout);
/* All of the value's storage. */
Value *value_whole(Ir *ir, Value *of);
Value *value_detached(Ir *ir, const Value *of);
Node *value_read(Ir *ir, Value *value);
void value_write(Ir *ir, Write write);

/* Gives the IR its outputs and mutations, and says which gradients there will be. */
void lower_outputs(Ir *ir, const Values *values);
