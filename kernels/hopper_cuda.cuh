// Bulk copies and products of warpgroups, which only sm_90 has. A *warpgroup* is four neighbouring
// warps. hopper_emu.cuh gives the same on a CPU.
#include "async.cuh"

// A tensor of four dimensions, and the size of a box of it; see TensorMap in artifact.proto.
struct alignas(64) TensorMap {
    u64 words[16];
};

// The phase does not end before so many more bytes of boxes have landed.
DEVICE void expect_bytes(Barrier &barrier, int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

// The box from that element lands as a panel of a Tile. What lies outside the tensor is zeros.
DEVICE void copy_box(void *to, const TensorMap &map, int batch, int head, int row, int column,
                     Barrier &barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch),
                   "r"(shared_address(&barrier))
                 : "memory");
}

// Between a thread's stores to shared memory, and the barrier after which a product reads them.
DEVICE void show_stores_to_products() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// All 128 threads of a warpgroup must call the rest.

template <int COUNT>
DEVICE void shed_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Products are started in batches, and run while the threads go on. Until a batch has been waited
// for, its registers may not be touched, nor its operands overwritten.

DEVICE void open_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void close_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// For all but the last LEFT batches.
template <int LEFT>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Keeps NVRTC from moving a use of the register past a wait or an opening.
DEVICE void pin(float &x) {
    asm volatile("" : "+f"(x)::"memory");
}

DEVICE void pin(unsigned &x) {
    asm volatile("" : "+r"(x)::"memory");
}

// clang-format off
#define SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64 SUMS_16(0), SUMS_16(16)
#define SUMS_128 SUMS_64, SUMS_16(32), SUMS_16(48)
#define SUMS_192 SUMS_128, SUMS_16(64), SUMS_16(80)
#define SUMS_256 SUMS_192, SUMS_16(96), SUMS_16(112)
#define TEN(d) "%" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9, "
#define NAMES_64 "{" TEN() TEN(1) TEN(2) "%30, %31}, "
#define SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define NAMES_128 "{" SIXTY "%60, %61, %62, %63}, "
#define NAMES_192 "{" SIXTY TEN(6) TEN(7) TEN(8) "%90, %91, %92, %93, %94, %95}, "
#define NAMES_256 "{" SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
#define WGMMA_OF(type, n, flag, rest, ...) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " " NAMES_##n rest "; }" \
                 : SUMS_##n : __VA_ARGS__)
#define WGMMA(...) \
    do { if constexpr (IS_SAME<T, bf16>) WGMMA_OF("bf16", __VA_ARGS__); else WGMMA_OF("f16", __VA_ARGS__); } while (0)
// clang-format on

// C[64, N] = A[64, 16] x B[16, N], added to C if `adds`. N is a multiple of 64, up to 256. Each
// warp has 16 rows of C, which lie as those of N / 8 calls of multiply_add(). The sum runs along
// the rows of an operand's Tile, or else DOWN its columns. See describe() in tile_hopper.cuh.
template <class T, int N, bool A_DOWN = false, bool B_DOWN = false>
DEVICE void start_product(float *c, u64 a, u64 b, bool adds) {
#define OPERANDS "l"(a), "l"(b), "r"(int(adds)), "n"(int(A_DOWN)), "n"(int(B_DOWN))
    if constexpr (N == 64)
        WGMMA(64, "%34", "%32, %33, adds, 1, 1, %35, %36", OPERANDS);
    else if constexpr (N == 128)
        WGMMA(128, "%66", "%64, %65, adds, 1, 1, %67, %68", OPERANDS);
    else if constexpr (N == 192)
        WGMMA(192, "%98", "%96, %97, adds, 1, 1, %99, %100", OPERANDS);
    else
        WGMMA(256, "%130", "%128, %129, adds, 1, 1, %131, %132", OPERANDS);
}

// C[64, N] += A[64, 16] x B[16, N], where a is as for multiply_add().
template <class T, int N>
DEVICE void start_product(float *c, const unsigned *a, u64 b) {
    if constexpr (N == 64)
        WGMMA(64, "1", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]),
              "r"(a[3]), "l"(b));
    else
        WGMMA(128, "1", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]),
              "r"(a[3]), "l"(b));
}
