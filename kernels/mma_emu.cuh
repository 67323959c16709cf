// The twin of mma_cuda.cuh, which says what these do.

template <class T>
unsigned round_pair(float first, float second) {
    T halves[2];
    put(halves[0], IS_SAME<T, bf16> ? round_to_bf16(first) : first);
    put(halves[1], IS_SAME<T, bf16> ? round_to_bf16(second) : second);
    return halves[0].bits | unsigned(halves[1].bits) << 16;
}

inline unsigned choose_bytes(unsigned low, unsigned high, unsigned selector) {
    unsigned chosen = 0;
    for (int i = 0; i < 4; i++)
        chosen |= unsigned((low | u64(high) << 32) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return chosen;
}

inline void load_once(unsigned (&words)[4], const void *address) {
    const auto &pack = *static_cast<const Pack<unsigned, 4> *>(address);
    for (int i = 0; i < 4; i++)
        words[i] = pack.at[i];
}

inline void meet_in_warp() {
    shuffle(0, 0);
}

inline bool any_in_warp(bool holds) {
    static thread_local bool offered[1024];
    offered[threadIdx.x] = holds;
    meet_in_warp();
    for (unsigned lane = 0; lane < 32; lane++)
        holds |= offered[threadIdx.x / 32 * 32 + lane];
    meet_in_warp();
    return holds;
}

template <class T>
void multiply_add(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    static thread_local float rows[32][16][16], columns[32][8][16]; // by warp
    const unsigned warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto spread = [](float *to, unsigned pair) {
        to[0] = unpack(T{(unsigned short)pair});
        to[1] = unpack(T{(unsigned short)(pair >> 16)});
    };
    for (int i = 0; i < 4; i++)
        spread(&rows[warp][g + i % 2 * 8][2 * t + i / 2 * 8], a[i]);
    for (int i = 0; i < 2; i++)
        spread(&columns[warp][g][2 * t + i * 8], b[i]);
    meet_in_warp();
    for (int i = 0; i < 4; i++) {
        const float *row = rows[warp][g + i / 2 * 8], *column = columns[warp][2 * t + i % 2];
        double sum = c[i];
        for (int k = 0; k < 16; k++)
            sum += double(row[k]) * column[k];
        c[i] = float(sum);
    }
    meet_in_warp();
}
