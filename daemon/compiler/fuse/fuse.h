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

/* transposes.c */

/* Whether one of the two transposes, and the other has a loop. */
bool fusion_spoils_tiles(const Fusion *f, const Group *group, Node *node);
/* Whether just one of them transposes, so that they have no load in common. */
bool fusion_reads_the_other_way(const Fusion *f, const Group *group, Node *node);
/* Whether the node transposes a member, and a tile could store both in packs. */
bool fusion_copies_crosswise(const Fusion *f, const Group *group, const Node *node);
