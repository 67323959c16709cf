// What prelude.cuh needs from a GPU, given by the host's C++ compiler. It follows emu_abi.h, and
// includes nothing, since parsing <cmath> would take longer than the rest of a build.

static thread_local EmuBlock *emu;

#define blockIdx (emu->block)
#define threadIdx (emu->thread)
#define __shared__ static thread_local
#define KERNEL(...) static void
#define DEVICE inline
#define IN_PLACE(T) const T &
#define UNROLLED
#define UNROLLED_BY(turns)

#define EXPORT(kernel)                                                                             \
    extern "C" __attribute__((visibility("default"))) void gcd_emu_thread(EmuBlock *block) {       \
        emu = block;                                                                               \
        call_kernel(kernel, block->parameters);                                                    \
    }

// Each element of `parameters` points to one argument, as for cuLaunchKernel. A braced list is
// evaluated in order, which a plain call's arguments are not.
template <class... Parameter>
void call_kernel(void (*kernel)(Parameter...), void **parameters) {
    struct Call {
        Call(void (*function)(Parameter...), Parameter... arguments) { function(arguments...); }
    };
    Call{kernel, reinterpret_cast<Parameter &>(*static_cast<char *>(*parameters++))...};
}

#define MATH(name, ...)                                                                            \
    extern "C" float name##f(__VA_ARGS__(float));                                                  \
    extern "C" double name(__VA_ARGS__(double));
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
// clang-format off
MATH(fabs, ONE) MATH(floor, ONE) MATH(ceil, ONE) MATH(trunc, ONE) MATH(rint, ONE) MATH(sqrt, ONE)
MATH(exp, ONE) MATH(exp2, ONE) MATH(expm1, ONE) MATH(log, ONE) MATH(log2, ONE) MATH(log10, ONE)
MATH(log1p, ONE) MATH(sin, ONE) MATH(cos, ONE) MATH(tan, ONE) MATH(asin, ONE) MATH(acos, ONE)
MATH(atan, ONE) MATH(sinh, ONE) MATH(cosh, ONE) MATH(tanh, ONE) MATH(asinh, ONE) MATH(acosh, ONE)
MATH(atanh, ONE) MATH(erf, ONE) MATH(erfc, ONE) MATH(fmod, TWO) MATH(pow, TWO) MATH(atan2, TWO)
MATH(copysign, TWO) MATH(fma, THREE)
// clang-format on

#define quick_exp2 exp2f
#define quick_reciprocal(x) (1 / (x))
#define rsqrtf(x) float(1 / sqrt(double(x)))
#define rsqrt(x) (1 / sqrt(x))

inline float float_from_bits(unsigned bits) {
    return __builtin_bit_cast(float, bits);
}

inline double double_from_bits(long long bits) {
    return __builtin_bit_cast(double, bits);
}

inline unsigned bits_of_float(float x) {
    return __builtin_bit_cast(unsigned, x);
}

inline long long bits_of_double(double x) {
    return __builtin_bit_cast(long long, x);
}

inline unsigned upper_halves(unsigned first, unsigned second) {
    return first >> 16 | (second & 0xffff0000u);
}

inline float round_to_bf16(float x) {
    unsigned bits = bits_of_float(x);
    return float_from_bits((x != x ? 0x7fffffffu : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u);
}

inline float f16_value(unsigned short bits) {
    unsigned magnitude = (bits & 0x7fffu) << 13;
    float x = magnitude >> 23 == 31 ? float_from_bits(magnitude | 0x7f800000u)
                                    : float_from_bits(magnitude) * 0x1p112f;
    return bits >> 15 ? -x : x;
}

inline unsigned short f16_bits(float x) {
    unsigned sign = bits_of_float(x) >> 16 & 0x8000;
    float size = fabsf(x);
    if (!(size < 65520.0f))
        return sign | (x != x ? 0x7fff : 0x7c00);
    if (size < 0x1p-14f)
        return sign | unsigned(rintf(size * 0x1p24f));
    unsigned bits = bits_of_float(size) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline float max_or_nan(float a, float b) {
    return a != a || a > b ? a : b;
}

inline float min_or_nan(float a, float b) {
    return a != a || a < b ? a : b;
}

template <class T>
T shuffle(T value, int source) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emu->shuffle(emu, bits, source);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

// Blocks run one after another.
template <class T>
void add_atomically(T &place, T x) {
    if constexpr (T(0.5) != 0)
        place += x;
    else
        __builtin_add_overflow(place, x, &place);
}

inline void add_atomically(float *first, const float (&x)[4]) {
    for (int i = 0; i < 4; i++)
        first[i] += x[i];
}

template <class Combiner, class T>
void combine_atomically(T &place, T x) {
    place = Combiner::of(place, x);
}

inline void prefetch(const void *) {}

inline void let_next_kernel_start() {}

inline void wait_for_earlier_kernels() {}

inline void barrier() {
    emu->barrier(emu);
}

inline void fail_index() {
    emu->failure = "index out of bounds";
}
