#include "daemon/compiler/fuse/weight.h"

/* From chains of each function, compiled for sm_90. CUDA's library is inlined, slow paths and all.
 */
int op_weight(Op op, DType dtype) {
    int width = dtype == F64 ? 4 : 1;
    switch (op) {
    case OP_SIN:
    case OP_COS:
    case OP_TAN: return 256;
    case OP_FMOD:
    case OP_POW: return dtype == F64 ? 384 : 256;
    case OP_ATAN2:
    case OP_ASINH:
    case OP_ACOSH:
    case OP_ATANH:
    case OP_LOG1P:
    case OP_ERFC: return 96 * width;
    case OP_DIV:
    case OP_SQRT:
    case OP_CHECK: return dtype == F32 ? 16 : 32;
    case OP_RSQRT:
    case OP_QUICK_EXP:
    case OP_QUICK_LOGISTIC:
    case OP_QUICK_ERF: return 8 * width;
    default: return op_info(op)->slow ? 32 * width : 1;
    }
}
