// Philox4x32-10 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011).

struct Philox {
    unsigned a, b, c, d;
};

DEVICE Philox philox(u64 seed, u64 stream, u64 block) {
    Philox x = {unsigned(block), unsigned(block >> 32), unsigned(stream), unsigned(stream >> 32)};
    UNROLLED for (unsigned round = 0; round < 10; round++) {
        const u64 first = u64(0xD2511F53u) * x.a, second = u64(0xCD9E8D57u) * x.c;
        const unsigned low_key = unsigned(seed) + round * 0x9E3779B9u;
        const unsigned high_key = unsigned(seed >> 32) + round * 0xBB67AE85u;
        x = {unsigned(second >> 32) ^ x.b ^ low_key, unsigned(second),
             unsigned(first >> 32) ^ x.d ^ high_key, unsigned(first)};
    }
    return x;
}

// Part number `part` of the 128 bits, cut into parts of 16 or 32.
template <int WIDTH>
DEVICE unsigned bits_of(const Philox &x, int part) {
    const int word = part * WIDTH / 32;
    const unsigned bits = word & 2 ? (word & 1 ? x.d : x.c) : (word & 1 ? x.b : x.a);
    return WIDTH == 32 ? bits : part & 1 ? bits >> 16 : bits & 0xffff;
}
