/* Decides which nodes are stored, and which of those share a kernel. Every other node is computed
 * afresh by each kernel that reads it. */
#pragma once

#include "daemon/compiler/fuse/fusion.h"

Fusion *choose_stored(Ir *ir);
void fuse(Fusion *f, Adoption *adopt);
/* Follows fuse(). */
void join_products(Fusion *f);
/* Drops the groups whose members another has taken, and numbers the rest anew. */
void fusion_drop_merged(Fusion *f);
size_t group_count_buffers(const Fusion *f, const Group *group);
bool group_is_kernel(const Group *group);
/* For a walk in the order of the groups. `last_accesses` has, for each input, the position of the
 * last group so far that reads or writes it. */
int *fusion_new_accesses(const Fusion *f);
/* Whether all that the group must follow comes before that position. */
bool fusion_may_run_at(const Fusion *f, const Group *group, int position, const int *accesses);
void fusion_note_accesses(const Fusion *f, const Node *member, int *last_accesses);
void fusion_verify(const Fusion *f);
void fusion_print(Text *text, const Fusion *f);
