/* The primitives. This one table drives their enum, names, printing, checks and CUDA. */
#pragma once

#include "common/dtype.h"

/* Name, operands (-1: any number), class. */
#define STRUCTURAL_OPS(X)                                                                          \
    X(INPUT, 0, MEMORY)     /* the graph's input number `position` */                              \
    X(CONSTANT, 0, SOURCE)  /* `constant` everywhere */                                            \
    X(SIZE, 0, SOURCE)      /* `size` everywhere; in an f64, the float with those bits */          \
    X(IOTA, 0, SOURCE)      /* the index along dimension `position` */                             \
    X(SCORE, 0, SOURCE)     /* the scaled product that a FLASH has at hand */                      \
    X(RESHAPE, 1, VIEW)     /* the same elements in row-major order */                             \
    X(VIEW, 1, VIEW)        /* the elements that `map` selects */                                  \
    X(ALIAS, 1, VIEW)       /* the operand, known to lie in memory at this node's strides */       \
    X(UPDATE, 2, INDEXING)  /* operand 0, with operand 1 where `map` selects */                    \
    X(GATHER, -1, INDEXING) /* operand 0, at the indices that the others give, one for each dim */ \
    X(SCATTER, -1, STORE)  /* operand 0, with operand 1 combined into it at the others' indices */ \
    X(RANDOM, 1, INDEXING) /* stream `position` of a seed: 16 bits in an i32, 32 in an i64 */      \
    X(REDUCE, 1, LOOP)     /* `combiner` over `axes`, which keep size 1 */                         \
    X(SCAN, 1, LOOP)       /* a running `combiner` along the one of `axes` */                      \
    X(SORT, 1, LOOP)       /* each row of i64s, ascending; see ir_sort() */                        \
    X(PRODUCT, 2, MATRIX)  /* [1, m, k] x [1, k, n] in float32, for a few rows m */                \
    X(ATTEND, 4, MATRIX)   /* query, key, value and bias; see passes/few_queries.c */              \
    X(FLASH, -1, MATRIX)   /* see flash/flash.h; no value of its own */                            \
    X(COPY, 1, STORE)      /* the operand, stored at this node's strides for a `purpose` */        \
    X(WRITE, -1, STORE)    /* into input `position`, at offset `size`; see ir_write() */           \
    X(MATMUL, -1, STEP)    /* [batch, m, k] x [batch, k, n], more such terms, a bias [n] */        \
    X(GROUPED, 3, STEP)    /* a product whose rows or sum are cut; see gemm/gemm.h */              \
    X(CONVOLVE, 2, STEP)   /* `convolution` of an input and a weight, by cuDNN */                  \
    X(LIBRARY, -1, STEP)   /* `library` of the operands; no value of its own */                    \
    X(OPAQUE, -1, STEP)    /* the client runs a call of the graph; no value of its own */          \
    X(BLANK, 0, STEP)      /* new memory, for an opaque step to fill */                            \
    X(RESULT, 1, MEMORY)   /* result number `position` of a step; a token if it has no dtype */    \
    X(MUTATED, 2, MEMORY)  /* operand 1 after the step's write; `position` if it was blank */      \
    X(REREAD, 1, MEMORY)   /* input `position` from offset `size`, once the operand has written */ \
    X(INCOMING, 0, MEMORY) /* stands for the gradient of result `position` of a `backward` */      \
    X(OUTGOING, -1, MEMORY) /* a `backward`'s INCOMINGs, then each source and its gradient */      \
    X(AFTER, -1, MARK)      /* operand 0, in backward, if a gradient reaches any operand */        \
    X(DETACH, 1, MARK)      /* the operand, which gets no gradient from it */                      \
    X(DERIVED, -1, MARK)    /* operand 0; `derivative` says what gradient each operand gets */

/* Name, operands, the kinds of dtype it takes, traits, and its CUDA for floats and for the others.
 * In the CUDA, a to c after $ are operands, $T is the result's type, $f is "f" for float32.
 * Arithmetic never happens in a float under 32 bits: rules cast to float32 and back. */
#define POINTWISE_OPS(X)                                                                           \
    X(CAST, 1, ANY, 0, NULL, NULL)                                                                 \
    X(CHECK, 1, INTEGERS, 0, NULL, NULL) /* an index; fails the kernel unless in 0 .. size - 1 */  \
    X(WHERE, 3, ANY, 0, "$a ? $b : $c", "$a ? $b : $c")                                            \
    X(ADD, 2, ANY, 0, "$a + $b", "($T)((u64)$a + (u64)$b)")                                        \
    X(SUB, 2, NUMBERS, 0, "$a - $b", "($T)((u64)$a - (u64)$b)")                                    \
    X(MUL, 2, ANY, 0, "$a * $b", "($T)((u64)$a * (u64)$b)")                                        \
    X(NEG, 1, NUMBERS, 0, "-$a", "($T)(0 - (u64)$a)")                                              \
    X(ABS, 1, NUMBERS, 0, "fabs$f($a)", "($T)($a < 0 ? 0 - (u64)$a : (u64)$a)")                    \
    X(FMA, 3, FLOATS, 0, "fma$f($a, $b, $c)", NULL)                                                \
    X(DIV, 2, NUMBERS, 0, "$a / $b", "divide<$T>($a, $b)") /* integers round towards zero */       \
    X(FMOD, 2, NUMBERS, SLOW, "fmod$f($a, $b)", "modulo<$T>($a, $b)")                              \
    X(POW, 2, NUMBERS, SLOW, "pow$f($a, $b)", "power<$T>($a, $b)")                                 \
    X(MAX, 2, ANY, 0, "maximum<$T>($a, $b)", "maximum<$T>($a, $b)")                                \
    X(MIN, 2, ANY, 0, "minimum<$T>($a, $b)", "minimum<$T>($a, $b)")                                \
    X(EQ, 2, ANY, COMPARES, "$a == $b", "$a == $b")                                                \
    X(NE, 2, ANY, COMPARES, "$a != $b", "$a != $b")                                                \
    X(LT, 2, ANY, COMPARES, "$a < $b", "$a < $b")                                                  \
    X(LE, 2, ANY, COMPARES, "$a <= $b", "$a <= $b")                                                \
    X(AND, 2, BITS, 0, NULL, "($T)($a & $b)")                                                      \
    X(OR, 2, BITS, 0, NULL, "($T)($a | $b)")                                                       \
    X(XOR, 2, BITS, 0, NULL, "($T)($a ^ $b)")                                                      \
    X(SHIFT_LEFT, 2, INTEGERS, 0, NULL, "shift_left<$T>($a, $b)")                                  \
    X(SHIFT_RIGHT, 2, INTEGERS, 0, NULL, "shift_right<$T>($a, $b)")                                \
    X(COPYSIGN, 2, FLOATS, 0, "copysign$f($a, $b)", NULL)                                          \
    X(ATAN2, 2, FLOATS, SLOW, "atan2$f($a, $b)", NULL)                                             \
    X(ORDINAL, 1, FLOATS, RANKS, "ordinal($a)", NULL) /* see kernels/prelude.cuh */                \
    X(FLOOR, 1, FLOATS, 0, "floor$f($a)", NULL)                                                    \
    X(CEIL, 1, FLOATS, 0, "ceil$f($a)", NULL)                                                      \
    X(TRUNC, 1, FLOATS, 0, "trunc$f($a)", NULL)                                                    \
    X(ROUND, 1, FLOATS, 0, "rint$f($a)", NULL)                                                     \
    X(SQRT, 1, FLOATS, 0, "sqrt$f($a)", NULL)                                                      \
    X(RSQRT, 1, FLOATS, 0, "rsqrt$f($a)", NULL)                                                    \
    X(EXP, 1, FLOATS, SLOW, "exp$f($a)", NULL)                                                     \
    X(EXP2, 1, FLOATS, SLOW, "exp2$f($a)", NULL)                                                   \
    X(EXPM1, 1, FLOATS, SLOW, "expm1$f($a)", NULL)                                                 \
    X(LOG, 1, FLOATS, SLOW, "log$f($a)", NULL)                                                     \
    X(LOG2, 1, FLOATS, SLOW, "log2$f($a)", NULL)                                                   \
    X(LOG10, 1, FLOATS, SLOW, "log10$f($a)", NULL)                                                 \
    X(LOG1P, 1, FLOATS, SLOW, "log1p$f($a)", NULL)                                                 \
    X(SIN, 1, FLOATS, SLOW, "sin$f($a)", NULL)                                                     \
    X(COS, 1, FLOATS, SLOW, "cos$f($a)", NULL)                                                     \
    X(TAN, 1, FLOATS, SLOW, "tan$f($a)", NULL)                                                     \
    X(ASIN, 1, FLOATS, SLOW, "asin$f($a)", NULL)                                                   \
    X(ACOS, 1, FLOATS, SLOW, "acos$f($a)", NULL)                                                   \
    X(ATAN, 1, FLOATS, SLOW, "atan$f($a)", NULL)                                                   \
    X(SINH, 1, FLOATS, SLOW, "sinh$f($a)", NULL)                                                   \
    X(COSH, 1, FLOATS, SLOW, "cosh$f($a)", NULL)                                                   \
    X(TANH, 1, FLOATS, SLOW, "tanh$f($a)", NULL)                                                   \
    X(ASINH, 1, FLOATS, SLOW, "asinh$f($a)", NULL)                                                 \
    X(ACOSH, 1, FLOATS, SLOW, "acosh$f($a)", NULL)                                                 \
    X(ATANH, 1, FLOATS, SLOW, "atanh$f($a)", NULL)                                                 \
    X(ERF, 1, FLOATS, SLOW, "erf$f($a)", NULL)                                                     \
    X(ERFC, 1, FLOATS, SLOW, "erfc$f($a)", NULL)                                                   \
    X(QUICK_EXP, 1, FLOATS, SLOW, "quick_exp($a)", NULL) /* see kernels/prelude.cuh */             \
    X(QUICK_LOGISTIC, 1, FLOATS, 0, "quick_logistic($a)", NULL)                                    \
    X(QUICK_ERF, 1, FLOATS, SLOW, "quick_erf($a)", NULL)

#define X(name, ...) OP_##name,
typedef enum { STRUCTURAL_OPS(X) POINTWISE_OPS(X) OP_COUNT } Op;
#undef X

typedef enum {
    CLASS_MEMORY, /* is in memory without a step of its own */
    CLASS_SOURCE, /* costs nothing to compute */
    CLASS_VIEW,
    CLASS_INDEXING,
    CLASS_LOOP,
    CLASS_MATRIX, /* begins a kernel whose main loop is written by hand */
    CLASS_STORE,
    CLASS_STEP, /* is a step of the plan, and reads its operands from memory */
    CLASS_MARK, /* steers differentiation, which removes it */
    CLASS_POINTWISE,
} OpClass;

typedef struct {
    const char *name;
    int operands;
    OpClass class;
    unsigned kinds; /* a bit for each DTypeKind */
    bool slow;      /* worth storing rather than computing twice */
    DType gives;    /* NO_DTYPE for that of its operands */
    const char *float_code, *integer_code;
} OpInfo;

const OpInfo *op_info(Op op);

/* A value of some dtype: `real` for the floats, `integer` for the others. */
typedef union {
    int64_t integer;
    double real;
} Number;

Number number_of(DType dtype, double value);
/* What a reduction starts from. */
Number op_identity(Op combiner, DType dtype);
