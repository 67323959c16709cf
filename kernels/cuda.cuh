// What prelude.cuh needs from a GPU. emu.cuh gives the same on a CPU.

// It takes a block's threads, and perhaps how many blocks a processor must have room for.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define EXPORT(kernel)
#define DEVICE __device__ __forceinline__
#define IN_PLACE(T) const __grid_constant__ T // a parameter that is read where it lies
#define UNROLLED _Pragma("unroll")
#define PRAGMA(words) _Pragma(#words)
#define UNROLLED_BY(turns) PRAGMA(unroll turns)

DEVICE float float_from_bits(unsigned bits) {
    return __uint_as_float(bits);
}

DEVICE double double_from_bits(long long bits) {
    return __longlong_as_double(bits);
}

DEVICE unsigned bits_of_float(float x) {
    return __float_as_uint(x);
}

DEVICE long long bits_of_double(double x) {
    return __double_as_longlong(x);
}

DEVICE unsigned upper_halves(unsigned first, unsigned second) {
    return __byte_perm(first, second, 0x7632);
}

// The upper half of the pair is the result, so it is already a float.
DEVICE float round_to_bf16(float x) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
    return __uint_as_float(pair);
}

DEVICE unsigned short f16_bits(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

DEVICE float f16_value(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

// These two need sm_89.
DEVICE unsigned char saturated_e4m3_bits(float x) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
    return pair;
}

DEVICE unsigned char saturated_e5m2_bits(float x) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
    return pair;
}

DEVICE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float min_or_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// Within 2 units in the last place, and 0 in place of a subnormal.
DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within 1 unit in the last place, and 0 in place of a subnormal.
DEVICE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The value that thread `source` of this warp passes. All 32 must call it.
template <class T>
DEVICE T shuffle(T value, int source) {
    return T(__shfl_sync(0xffffffffu, value, source));
}

template <class T>
DEVICE void add_atomically(T &place, T x) {
    atomicAdd(&place, x);
}

DEVICE void add_atomically(long long &place, long long x) {
    atomicAdd(reinterpret_cast<unsigned long long *>(&place), x);
}

// To 16 aligned bytes. It needs sm_90.
DEVICE void add_atomically(float *first, const float (&x)[4]) {
    asm volatile("red.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(first), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
                 : "memory");
}

// `Word` is the unsigned integer of T's size.
template <class Combiner, class Word, class T>
DEVICE void combine_in_word(Word *word, T x) {
    for (Word old = *static_cast<volatile Word *>(word);;) {
        T value;
        memcpy(&value, &old, sizeof old);
        value = Combiner::of(value, x);
        Word wanted;
        memcpy(&wanted, &value, sizeof old);
        const Word found = wanted == old ? old : atomicCAS(word, old, wanted);
        if (found == old)
            return;
        old = found;
    }
}

// Most of the values that meet in a maximum change nothing, and those need no atomic access.
template <class Combiner, class T>
DEVICE void combine_atomically(T &place, T x) {
    if constexpr (sizeof(T) == 4)
        combine_in_word<Combiner>(reinterpret_cast<unsigned *>(&place), x);
    else
        combine_in_word<Combiner>(reinterpret_cast<unsigned long long *>(&place), x);
}

// Into the second-level cache.
DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

DEVICE void barrier() {
    __syncthreads();
}

// A kernel that calls these may be launched while the one before it is still running. Until every
// thread has waited, it writes nothing, and reads nothing that an earlier kernel writes.

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// As in eager, this surfaces as a device-side assertion.
DEVICE void fail_index() {
    __assertfail("index out of bounds", "gcd", 0, "a gcd kernel", 1);
}
