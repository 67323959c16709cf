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

// A kernel may declare 48 KiB of shared memory in all, so its reductions take turns with one area
// of each size. The sizes are powers of two up to 16 KiB. Every use must end with a barrier.
template <int BYTES>
DEVICE void *shared_area() {
    alignas(16) __shared__ u8 area[BYTES];
    return area;
}

template <class T>
DEVICE T &shared() {
    return *static_cast<T *>(shared_area<sizeof(T)>());
}

template <class Combiner, int STRIDE, int SPAN, int N, class T>
DEVICE void reduce_in_warp(T *values) {
    UNROLLED for (int distance = STRIDE; distance < SPAN && distance < 32; distance *= 2) {
        UNROLLED for (int i = 0; i < N; i++) {
            values[i] = Combiner::of(values[i], shuffle(values[i], threadIdx.x % 32 ^ distance));
        }
    }
}

// Combines what each of a team's WARPS neighbouring warps has.
template <class Combiner, int WARPS, int THREADS, class T>
DEVICE T reduce_warps(T value) {
    auto &teams = shared<Pack<T, WARPS>[THREADS / 32 / WARPS]>();
    Pack<T, WARPS> &team = teams[threadIdx.x / 32 / WARPS];
    if (threadIdx.x % 32 == 0)
        team.at[threadIdx.x / 32 % WARPS] = value;
    barrier();
    if constexpr (WARPS == 32) {
        value = team.at[threadIdx.x % 32];
        reduce_in_warp<Combiner, 1, 32, 1>(&value);
    } else {
        const Pack<T, WARPS> all = team;
        value = all.at[0];
        UNROLLED for (int i = 1; i < WARPS; i++) value = Combiner::of(value, all.at[i]);
    }
    barrier();
    return value;
}

// Combines each of N values over each team of COUNT threads that lie STRIDE apart, and gives all of
// them the same bits. The counts are powers of two, and every thread of the block must call it.
template <class Combiner, int STRIDE, int COUNT, int THREADS, int N, class T>
DEVICE void reduce_threads(T *values) {
    constexpr int SPAN = STRIDE * COUNT, APART = STRIDE > 32 ? STRIDE : 32;
    reduce_in_warp<Combiner, STRIDE, SPAN, N>(values);
    if constexpr (SPAN > APART && STRIDE == 1 && N == 1) {
        *values = reduce_warps<Combiner, COUNT / 32, THREADS>(*values);
    } else if constexpr (SPAN > APART) {
        auto &partial = shared<T[N][THREADS]>();
        const int thread = threadIdx.x, first = thread / SPAN * SPAN + thread % APART;
        UNROLLED for (int i = 0; i < N; i++) partial[i][thread] = values[i];
        barrier();
        UNROLLED for (int i = 0; i < N; i++) values[i] = partial[i][first];
        UNROLLED_BY(N > 1 ? 1 : 32) for (int other = APART; other < SPAN; other += APART) {
            UNROLLED for (int i = 0; i < N; i++) {
                values[i] = Combiner::of(values[i], partial[i][first + other]);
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

// What the thread whose number differs in the bit `distance` passes.
template <int THREADS>
DEVICE i64 exchange(i64 key, int distance) {
    if (distance < 32)
        return shuffle(key, threadIdx.x % 32 ^ distance);
    auto &keys = shared<i64[THREADS]>();
    keys[threadIdx.x] = key;
    barrier();
    key = keys[threadIdx.x ^ distance];
    barrier();
    return key;
}

// Gives the nth thread of each team of COUNT the team's nth least key. It is a bitonic network,
// from the level that makes runs of FIRST keys. Every thread of the block must call it.
template <int FIRST, int COUNT, int THREADS>
DEVICE i64 sort_team(i64 key) {
    const int t = threadIdx.x % COUNT;
    UNROLLED for (int run = FIRST; run <= COUNT; run *= 2) {
        UNROLLED for (int distance = run / 2; distance > 0; distance /= 2) {
            const i64 other = exchange<THREADS>(key, distance);
            const bool wants_less = !(t & distance) == !(t & run);
            key = (other < key) == wants_less ? other : key;
        }
    }
    return key;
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
