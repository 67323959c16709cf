/* How long NVRTC takes over a piece of work, in units of one addition. Its time grows faster than a
 * kernel does, so only a bound on each kernel's weight keeps the time in proportion to the graph.
 */
#pragma once

#include "daemon/compiler/ir/ops.h"

enum {
    PHILOX_WEIGHT = 64,
    MAX_WEIGHT = 8192,           /* of one element's work, past which a kernel takes no more */
    MAX_UNROLLED_WEIGHT = 16384, /* of all its copies; about a second with NVRTC 13.0 */
};

int op_weight(Op op, DType dtype);
