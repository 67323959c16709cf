// Copies that a block does not wait for, and the barriers at which they land. These need sm_80.
// async_emu.cuh gives the same on a CPU.
#include "mma.cuh"

DEVICE unsigned shared_address(const void *pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

// The launch's dynamic shared memory, which needs 1 KiB to spare.
template <class T, int BYTES>
DEVICE T &dynamic_shared() {
    static_assert(sizeof(T) + 1024 <= BYTES);
    extern __shared__ u8 dynamic[];
    return *reinterpret_cast<T *>(dynamic + (0 - shared_address(dynamic)) % 1024);
}

// It lies in shared memory. A phase ends with each `count` arrivals.
struct Barrier {
    u64 state;

    // A barrier() must follow.
    DEVICE void start(int count) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count));
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }

    DEVICE void arrive() {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
                     :
                     : "r"(shared_address(this))
                     : "memory");
    }

    // Arrives once this thread's calls of copy_async() have landed.
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif

    // For the end of the latest phase of that parity. Phase -1 has ended from the start.
    DEVICE void wait(unsigned parity) {
        asm volatile("{ .reg .pred ended; AGAIN: mbarrier." POLL
                     ".parity.shared.b64 ended, [%0], %1;"
                     "@!ended bra AGAIN; }"
                     :
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
    }
};

// 4 or 16 aligned bytes into shared memory. They are zeros unless `wanted`.
template <int BYTES>
DEVICE void copy_async(void *to, const void *from, bool wanted) {
#define COPY(cache)                                                                                \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;"                            \
                 :                                                                                 \
                 : "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(wanted ? BYTES : 0)         \
                 : "memory")
    if constexpr (BYTES == 16)
        COPY("cg");
    else
        COPY("ca");
}

DEVICE void wait_for_own_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// Returns what was there.
DEVICE int count_up(int *counter) {
    return atomicAdd(counter, 1);
}

// It surfaces as a failed launch. Unlike an assertion, it is no call.
DEVICE void stop_kernel() {
    asm volatile("trap;");
}

// Its relative error is at most 2^-11.
DEVICE float quick_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within 2 units in the last place.
DEVICE float quick_quotient(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// All 32 threads of the warp must call the rest.

// A bit for each thread.
DEVICE unsigned ballot(bool holds) {
    return __ballot_sync(0xffffffffu, holds);
}

DEVICE int lowest_bit(unsigned bits) {
    return __ffs(bits) - 1;
}

// Four matrices of 8 x 8 short floats from shared memory. Thread 8m + r names row r of matrix m.
// Thread t of quad g gets elements 2t and 2t + 1 of each one's row g, or of its column g.
template <bool TRANSPOSED>
DEVICE void load_matrices(unsigned (&pairs)[4], const void *row) {
#define LOAD(how)                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])                  \
                 : "r"(shared_address(row))                                                        \
                 : "memory")
    if constexpr (TRANSPOSED)
        LOAD(".trans");
    else
        LOAD("");
}
