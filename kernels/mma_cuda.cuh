// What fragments.cuh needs from a GPU. mma_emu.cuh gives the same on a CPU.

// Both floats, rounded to T. The first is in the lower half.
template <class T>
DEVICE unsigned round_pair(float first, float second) {
    unsigned pair;
    if constexpr (IS_SAME<T, bf16>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// Each of the selector's four digits names one of the eight bytes.
DEVICE unsigned choose_bytes(unsigned low, unsigned high, unsigned selector) {
    return __byte_perm(low, high, selector);
}

// Sixteen bytes that are read once. The load stays where it is written, ahead of any wait.
DEVICE void load_once(unsigned (&words)[4], const void *address) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
}

// All 32 threads of the warp must call the rest.

DEVICE void meet_in_warp() {
    __syncwarp();
}

DEVICE bool any_in_warp(bool holds) {
    return __any_sync(0xffffffffu, holds);
}

#define MMA(type)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// C[16, 8] += A[16, 16] x B[16, 8]. Thread t of quad g has these elements, those of A and B in
// pairs along the sum:
//
//   a   A[g][2t]   A[g + 8][2t]   A[g][2t + 8]   A[g + 8][2t + 8]
//   b   B[2t][g]   B[2t + 8][g]
//   c   C[g][2t]   C[g][2t + 1]   C[g + 8][2t]   C[g + 8][2t + 1]
template <class T>
DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    if constexpr (IS_SAME<T, bf16>)
        MMA("bf16");
    else
        MMA("f16");
}
