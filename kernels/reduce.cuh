// Combining values across the threads of a block.

struct Sum {
    template <class T>
    static DEVICE T of(T a, T b) {
        return T(u64(a) + u64(b));
    }
    static DEVICE float of(float a, float b) { return a + b; }
    static DEVICE double of(double a, double b) { return a + b; }
};

struct Product {
    template <class T>
    static DEVICE T of(T a, T b) {
        return T(u64(a) * u64(b));
    }
    static DEVICE float of(float a, float b) { return a * b; }
    static DEVICE double of(double a, double b) { return a * b; }
};

struct Maximum {
    template <class T>
    static DEVICE T of(T a, T b) {
        return maximum(a, b);
    }
};

struct Minimum {
    template <class T>
    static DEVICE T of(T a, T b) {
        return minimum(a, b);
    }
};

template <class Combiner, int STRIDE, int SPAN, int N, class T>
DEVICE void reduce_in_warp(T *values) {
    UNROLLED for (int distance = STRIDE; distance < SPAN && distance < 32; distance *= 2) {
        UNROLLED for (int i = 0; i < N; i++) {
            values[i] = Combiner::of(values[i], shuffle(values[i], threadIdx.x % 32 ^ distance));
        }
    }
}

// Combines each of N values over each team of COUNT threads that lie STRIDE apart, and gives all of
// them the same bits. The counts are powers of two, and every thread of the block must call it.
template <class Combiner, int STRIDE, int COUNT, int THREADS, int N, class T>
DEVICE void reduce_threads(T *values) {
    constexpr int SPAN = STRIDE * COUNT, APART = STRIDE > 32 ? STRIDE : 32;
    const int thread = threadIdx.x;
    reduce_in_warp<Combiner, STRIDE, SPAN, N>(values);
    if constexpr (SPAN > APART) {
        __shared__ T partial[N][THREADS];
        UNROLLED for (int i = 0; i < N; i++) partial[i][thread] = values[i];
        barrier();
        if constexpr (COUNT == 32 * 32) { // each lane fetches one warp's, from a bank of its own
            UNROLLED for (int i = 0; i < N; i++) values[i] = partial[i][thread % 32 * 33];
            reduce_in_warp<Combiner, 1, 32, N>(values);
        } else {
            const int first = thread / SPAN * SPAN + thread % APART;
            UNROLLED for (int i = 0; i < N; i++) values[i] = partial[i][first];
            UNROLLED_BY(N > 1 ? 1 : 32) for (int other = APART; other < SPAN; other += APART) {
                UNROLLED for (int i = 0; i < N; i++) {
                    values[i] = Combiner::of(values[i], partial[i][first + other]);
                }
            }
        }
        barrier();
    }
}

// The running result over a warp's values, after `carry`, which then takes in all of them.
template <class Combiner, class T>
DEVICE T scan_warp(T value, T &carry) {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
        const T earlier = shuffle(value, (lane + 32 - distance) % 32);
        value = lane >= distance ? Combiner::of(earlier, value) : value;
    }
    value = Combiner::of(carry, value);
    carry = shuffle(value, 31);
    return value;
}

// Adds up what each team of ALONG threads has summed for the columns of its rows, and stores that.
template <int ALONG, int TEAMS, int CHUNKS, int LANES>
DEVICE void store_columns(float *out, int steps, float (&sums)[CHUNKS][LANES]) {
    UNROLLED for (int c = 0; c < CHUNKS; c++) {
        reduce_threads<Sum, ALONG, TEAMS, ALONG * TEAMS, LANES>(sums[c]);
        const int step = c * ALONG + threadIdx.x;
        if (threadIdx.x < ALONG && step < steps) {
            UNROLLED for (int l = 0; l < LANES; l++) out[step * LANES + l] = sums[c][l];
        }
    }
}
