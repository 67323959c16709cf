/* Decides which nodes are stored, and which of those share a kernel. Every other node is computed
 * afresh by each kernel that reads it. */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* One step of the plan: a kernel that computes its members, or a single step node. */
typedef struct {
    int position;
    Nodes members;
    Node *anchor;      /* its first reduction or scan, which gives the kernel its rows */
    struct Body *body; /* what the members so far come to */
    /* For people: why it is not part of the last group that it reads from, and its name. */
    const char *apart, *kernel_name;
} Group;

typedef LIST(Group *) Groups;

typedef struct {
    bool stored;
    bool escapes;  /* something outside its group reads it, so it needs a buffer */
    bool returned; /* an output lies in it */
    Nodes reads;   /* the stored nodes that computing it needs */
    Group *group;  /* if it is stored; NULL for an input */
    Group *last_reader;
} NodeFacts;

typedef struct {
    Program *p;
    NodeFacts *of; /* by node id */
    Groups groups;
    int last_step; /* the position of the latest group that is no kernel */
} Fusion;

/* A reduction over at most this many elements is written out, like pointwise work. */
enum { MAX_UNROLLED = 9 };

const Expr *reduction_length(const Program *p, const Node *node);
/* Whether the node needs a kernel that loops over rows. */
bool needs_rows(const Program *p, const Node *node);
/* Whether the innermost dimension of x, or of the node's operand, is one of those reduced. */
bool runs_along_rows(const Node *x, Axes axes);
bool reduces_rows(const Node *node);
bool group_is_kernel(const Group *group);

Fusion *choose_stored(Program *p);
void fuse(Fusion *f);
void fusion_verify(const Fusion *f);
void fusion_print(Text *text, const Fusion *f);
