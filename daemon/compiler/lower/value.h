/* Tensors as the graph sees them: views of storages whose contents change.
 *
 * A value remembers the chain of view nodes that leads from its storage's contents to itself. After
 * a write the chain is replayed on the new contents; to write, it is walked backwards. */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* As eager has it. */
typedef struct {
    DType dtype;
    Dims sizes, strides;
    const Expr *offset;
} Layout;

typedef struct {
    Node *contents;
    Dims strides; /* eager's, of the contents */
    Node *input;  /* the graph's input that it is, if any */
    int outputs;  /* how many of the graph's outputs lie in it */
    const Export *first_output;
    int first_output_position;
} Storage;

typedef struct {
    Storage *storage;
    Node *node, *root; /* the two ends of the chain */
    Layout layout;
} Value;

typedef LIST(Value *) Values;

Layout layout_of_type(const Program *p, const Type *type);
Layout layout_row_major(const Program *p, const Node *node);

Value *value_fresh(Program *p, Node *node, Layout layout);
/* NULL unless `node` is a chain of views of the other value's node. */
Value *value_view(Program *p, Value *of, Node *node, Layout layout);
/* The view that eager's strides and offset describe. */
Value *value_strided(Program *p, Value *of, Layout layout);
Node *value_read(Program *p, Value *value);
void value_write(Program *p, Value *value, Node *node);

/* Gives the program its outputs, and its writes to inputs. */
void lower_outputs(Program *p, const Values *values);
