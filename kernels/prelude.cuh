// Types, memory accesses and arithmetic for generated kernels. It follows cuda.cuh or emu.cuh.

typedef unsigned char u8;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned long long u64;

#define INFINITE float_from_bits(0x7f800000u)
#define NOT_A_NUMBER float_from_bits(0x7fc00000u)

// The narrow floats exist only in memory. In registers they are floats that were rounded to them.
struct f16 {
    unsigned short bits;
};

struct bf16 {
    unsigned short bits;
};

struct e4m3 {
    u8 bits;
};

struct e5m2 {
    u8 bits;
};

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

DEVICE float round_to_f16(float x) {
    return f16_value(f16_bits(x));
}

// To `unit` times x's power of two, or times the least normal one. Adding a number whose last place
// is worth that much does the rounding.
DEVICE float round_magnitude(float x, float unit, float least_normal) {
    const float power = float_from_bits(bits_of_float(x) & 0x7f800000u);
    const float large = max_or_nan(power, least_normal) * (unit * 0x1p23f);
    return (fabsf(x) + large) - large;
}

DEVICE float round_to_e4m3(float x) {
    return copysignf(fabsf(x) > 464 ? NOT_A_NUMBER : round_magnitude(x, 0x1p-3f, 0x1p-6f), x);
}

DEVICE float clamp_to_e4m3(float x) {
    return copysignf(min_or_nan(fabsf(x), 448), x);
}

DEVICE float round_to_e5m2(float x) {
    return copysignf(fabsf(x) >= 61440 ? INFINITE : round_magnitude(x, 0x1p-2f, 0x1p-14f), x);
}

// An integer of x's width, which orders floats as a sort does: zeros are equal, and NaN is
// greatest.
DEVICE i64 ordinal(float x) {
    const int size = int(bits_of_float(fabsf(x)));
    return x != x ? 0x7fffffff : x < 0 ? -size : size;
}

DEVICE i64 ordinal(double x) {
    const i64 size = bits_of_double(fabs(x));
    return x != x ? 0x7fffffffffffffff : x < 0 ? -size : size;
}

template <class T>
DEVICE T unpack(T x) {
    return x;
}

DEVICE float unpack(f16 x) {
    return f16_value(x.bits);
}

DEVICE float unpack(bf16 x) {
    return float_from_bits(unsigned(x.bits) << 16);
}

// An e5m2 is the upper byte of an f16. An e4m3 is one too, with the top bit of the exponent left
// out, which scales it by 256.
DEVICE float unpack(e5m2 x) {
    return f16_value((unsigned short)(x.bits << 8));
}

DEVICE float unpack(e4m3 x) {
    const float value = f16_value((unsigned short)(i8(x.bits) * 128 & 0xbf80)) * 256;
    return fabsf(value) > 448 ? NOT_A_NUMBER : value;
}

template <class T>
DEVICE void put(T &place, T x) {
    place = x;
}

DEVICE void put(f16 &place, float x) {
    place.bits = f16_bits(x);
}

DEVICE void put(bf16 &place, float x) {
    place.bits = (unsigned short)(bits_of_float(x) >> 16);
}

// These two round. After the greatest finite number comes an infinity, or in an e4m3 NaN.
#if __CUDA_ARCH__ >= 890
DEVICE void put(e5m2 &place, float x) {
    place.bits = saturated_e5m2_bits(x) + (fabsf(x) >= 61440);
}

DEVICE void put(e4m3 &place, float x) {
    place.bits = saturated_e4m3_bits(x) + (fabsf(x) > 464);
}
#else
DEVICE void put(e5m2 &place, float x) {
    place.bits = u8(f16_bits(round_to_e5m2(x)) >> 8);
}

DEVICE void put(e4m3 &place, float x) {
    const unsigned half = f16_bits(round_to_e4m3(x) * 0x1p-8f);
    place.bits = u8((half >> 8 & 0x80) | (half >> 7 & 0x7f));
}
#endif

// Neighbouring elements that move in as few accesses as 16 bytes at a time allow.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

template <class T, int N>
DEVICE auto unpack(const Pack<T, N> &pack, int lane) {
    return unpack(pack.at[lane]);
}

template <class T, int N, class Value>
DEVICE void put(Pack<T, N> &pack, int lane, Value x) {
    put(pack.at[lane], x);
}

// NVRTC would give each bf16 a register of its own, and spend an instruction to move it there.
template <int N>
struct alignas(2 * N) Pack<bf16, N> {
    unsigned pairs[N / 2];
};

template <int N>
DEVICE float unpack(const Pack<bf16, N> &pack, int lane) {
    const unsigned pair = pack.pairs[lane / 2];
    return float_from_bits(lane % 2 ? pair & 0xffff0000u : pair << 16);
}

// The lanes must come in order.
template <int N>
DEVICE void put(Pack<bf16, N> &pack, int lane, float x) {
    unsigned &pair = pack.pairs[lane / 2];
    pair = lane % 2 ? upper_halves(pair, bits_of_float(x)) : bits_of_float(x);
}

template <int N, class T, class Index>
DEVICE Pack<T, N> load_pack(const T *tensor, Index first, bool wanted) {
    Pack<T, N> pack = {};
    if (wanted)
        pack = *reinterpret_cast<const Pack<T, N> *>(tensor + first);
    return pack;
}

template <int N, class T, class Index>
DEVICE void store_pack(T *tensor, Index first, const Pack<T, N> &pack) {
    *reinterpret_cast<Pack<T, N> *>(tensor + first) = pack;
}

template <class Index>
DEVICE void add_pack(float *tensor, Index first, const Pack<float, 4> &pack) {
    add_atomically(tensor + first, pack.at);
}

// A NaN wins.
template <class T>
DEVICE T maximum(T a, T b) {
    return a != a || a > b ? a : b;
}

template <class T>
DEVICE T minimum(T a, T b) {
    return a != a || a < b ? a : b;
}

template <>
DEVICE float maximum(float a, float b) {
    return max_or_nan(a, b);
}

template <>
DEVICE float minimum(float a, float b) {
    return min_or_nan(a, b);
}

// These are for values that end in 16 bits, or in a sum with 1. They take a third of the
// instructions of expf and erff, which bound a kernel that moves two bytes for each element.

// Its relative error is under 5e-7 + 1e-7 |x|. Squaring reaches the subnormals.
DEVICE float quick_exp(float x) {
    const float root = quick_exp2(x * 0.721347520f);
    return root * root;
}

// Likewise, but that it gives 0 in place of a subnormal.
DEVICE float quick_logistic(float x) {
    return quick_reciprocal(1 + quick_exp2(x * -1.44269504f));
}

// Its absolute error is under 3e-6. The polynomial is a minimax fit to log2(erfc).
DEVICE float quick_erf(float x) {
    const float a = fabsf(x);
    float p = fmaf(-0.00276206341f, a, 0.0288829375f);
    p = fmaf(fmaf(fmaf(p, a, -0.14776969f), a, -0.91893065f), a, -1.62783134f);
    return copysignf(1 - quick_exp2(p * a), x);
}

// Integer arithmetic that never traps. Division by zero gives 0.

template <class T>
DEVICE T divide(T a, T b) {
    return b == 0 ? T(0) : i64(b) == -1 ? T(0 - u64(a)) : T(a / b);
}

template <class T>
DEVICE T modulo(T a, T b) {
    return b == 0 || i64(b) == -1 ? T(0) : T(a % b);
}

template <class T>
DEVICE T power(T base, T exponent) {
    if (i64(exponent) < 0)
        return base == 1 || i64(base) == -1 ? (exponent & 1 ? base : T(1)) : T(0);
    u64 result = 1;
    for (u64 square = u64(base), left = u64(exponent); left; left >>= 1, square *= square)
        result *= left & 1 ? square : 1;
    return T(result);
}

template <class T>
DEVICE T shift_left(T a, T count) {
    return u64(count) < 8 * sizeof(T) ? T(u64(a) << count) : T(0);
}

template <class T>
DEVICE T shift_right(T a, T count) {
    return T(i64(a) >> (u64(count) < 8 * sizeof(T) ? int(count) : 63));
}

// Index arithmetic. The first two need a >= 0 and b > 0, and are cheaper for it.

template <class T>
DEVICE T quotient(T a, T b) {
    return sizeof(T) == 4 ? T(unsigned(a) / unsigned(b)) : T(u64(a) / u64(b));
}

template <class T>
DEVICE T rest(T a, T b) {
    return sizeof(T) == 4 ? T(unsigned(a) % unsigned(b)) : T(u64(a) % u64(b));
}

template <class T>
DEVICE T floor_rest(T a, T b) {
    const T r = modulo(a, b);
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

template <class T>
DEVICE T floor_quotient(T a, T b) {
    return divide(a, b) - (floor_rest(a, b) != modulo(a, b));
}

DEVICE i64 check_index(i64 position, i64 size) {
    if (u64(position) < u64(size))
        return position;
    fail_index();
    return 0;
}

// The parameters of a launch with several parts. Each row begins with its part's first block.
template <int CAPACITY, int WORDS>
struct Table {
    u64 rows[CAPACITY][WORDS];

    DEVICE int find(unsigned block) const {
        int row = 0;
        UNROLLED for (int left = CAPACITY; left > 1; left -= left / 2) {
            row += rows[row + left / 2][0] <= block ? left / 2 : 0;
        }
        return row;
    }
};
