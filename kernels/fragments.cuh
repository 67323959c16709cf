// A thread's part of a tensor core's operand, on its way from memory.
//
// The order of a sum's terms is free, so long as both operands agree on it. So a thread simply
// takes neighbouring elements, which it can load 16 bytes at a time with no shared memory in
// between.
#include "mma.cuh"

// N neighbouring elements as they lie in memory. Unlike a Pack's, they stay together in registers.
template <class T, int N>
struct Chunk {
    static constexpr int WORDS = sizeof(T) * N / 4;
    unsigned words[WORDS];
};

template <int N, bool ONCE, class T>
DEVICE Chunk<T, N> load_chunk(const T *first, bool wanted) {
    Chunk<T, N> chunk = {};
    if (!wanted)
        return chunk;
    if constexpr (ONCE && chunk.WORDS == 4) {
        load_once(chunk.words, first);
    } else {
        const auto pack = *reinterpret_cast<const Pack<unsigned, chunk.WORDS> *>(first);
        UNROLLED for (int i = 0; i < chunk.WORDS; i++) chunk.words[i] = pack.at[i];
    }
    return chunk;
}

template <class T>
DEVICE T load_element(const T *element, bool wanted) {
    return wanted ? *element : T{};
}

template <class T, int N>
DEVICE auto unpack(const Chunk<T, N> &chunk, int lane) {
    constexpr int PER_WORD = 4 / sizeof(T);
    const unsigned bits = chunk.words[lane / PER_WORD] >> lane % PER_WORD * 8 * sizeof(T);
    if constexpr (IS_SAME<T, float>)
        return float_from_bits(bits);
    else if constexpr (IS_SAME<T, bf16> || IS_SAME<T, f16>)
        return unpack(T{(unsigned short)bits});
    else if constexpr (IS_SAME<T, e4m3> || IS_SAME<T, e5m2>)
        return unpack(T{u8(bits)});
    else
        return T(IS_SAME<T, bool> ? bits & 0xff : bits);
}

// A processor converts 16 integers in a cycle, which is too few for weights of a byte or less.
// These put the integer in the low bits of a large float, and subtract that.

DEVICE float float_of_small(int x) {
    return float_from_bits(0x4b400000u + x) - 12582912.0f;
}

template <class T, int N>
DEVICE float float_of_byte(const Chunk<T, N> &chunk, int lane) {
    constexpr unsigned BIAS = IS_SAME<T, i8> ? 128 : 0;
    const unsigned word = chunk.words[lane / 4] ^ BIAS * 0x01010101u;
    return float_from_bits(choose_bytes(word, 0x4b000000u, 0x7650 + lane % 4)) -
           (8388608.0f + BIAS);
}
