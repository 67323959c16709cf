/* What the rest of the compiler asks of the table of schedules. */
#pragma once

#include "daemon/compiler/emit/emit.h"

/* NULL if the group stores nothing. Its statements are not CUDA until share_sources() has run. */
Kernel *schedule_kernel(const Group *group);
/* The Adoption for fuse(): it offers the node to each schedule. */
bool schedule_adopt(struct Body *body, Node *node);
