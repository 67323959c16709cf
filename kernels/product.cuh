// The main loop of a thin product: a few tokens times a matrix of weights, which is read once.
//
// A block makes 8 pairs of the result's columns. Quad g of each warp reads the weights of pair g,
// and the warps share out the length of the sum. That is cut into STEPS steps of LANES elements, of
// which a thread has DEPTH on their way from memory.
//
// The generated code gives these, for the thread's pair:
//
//   Held fetch(step)               starts the loads of a step's weights
//   Chunk weights(held, step)      makes LANES of them for one column, and then for the other
//   Chunk activations(token, step)
#include "fragments.cuh"

struct alignas(8) Sums {
    float of[2]; // by the side of the pair
};

// A warp's sums on the tensor cores. Quad g reads the activations of tokens g and g + 8.
template <class T, int LANES, int TOKENS>
struct WarpSums {
    static constexpr int OCTETS = (TOKENS + 7) / 8;
    float sums[OCTETS][4] = {};

    template <class Read>
    DEVICE void add(const Chunk<T, 2 * LANES> &w, const Read &activations) {
        const unsigned *other = w.words + LANES / 2;
        UNROLLED for (int octet = 0; octet < OCTETS; octet++) {
            const auto x = activations(8 * octet + threadIdx.x % 32 / 4);
            UNROLLED for (int i = 0; i < LANES / 2; i += 2) {
                multiply_add<T>(sums[octet], {w.words[i], other[i], w.words[i + 1], other[i + 1]},
                                {x.words[i], x.words[i + 1]});
            }
        }
    }

    // At 8 * token + pair.
    DEVICE void store(Sums *out) {
        UNROLLED for (int i = 0; i < 2 * OCTETS; i++) {
            const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (token < TOKENS)
                out[token * 8 + threadIdx.x % 32 / 4] = {sums[i / 2][i % 2],
                                                         sums[i / 2][i % 2 + 2]};
        }
    }
};

// The tensor cores have no float32, so here each thread reads every token.
template <int LANES, int TOKENS>
struct WarpSums<float, LANES, TOKENS> {
    Sums sums[TOKENS] = {};

    template <class Read>
    DEVICE void add(const Chunk<float, 2 * LANES> &w, const Read &activations) {
        UNROLLED for (int token = 0; token < TOKENS; token++) {
            const auto x = activations(token);
            UNROLLED for (int i = 0; i < 2 * LANES; i++) {
                float &sum = sums[token].of[i / LANES];
                sum = fmaf(unpack(w, i), unpack(x, i % LANES), sum);
            }
        }
    }

    DEVICE void store(Sums *out) {
        UNROLLED for (int token = 0; token < TOKENS; token++) {
            reduce_in_warp<Sum, 1, 4, 2>(sums[token].of);
            if (threadIdx.x % 4 == 0)
                out[token * 8 + threadIdx.x % 32 / 4] = sums[token];
        }
    }
};

template <class T, int WARPS, int DEPTH, int LANES, int STEPS, int TOKENS, class Held>
struct ThinProduct {
    static constexpr int PER_TURN = WARPS * DEPTH * 4;
    Held held[DEPTH];
    WarpSums<T, LANES, TOKENS> sums;

    static DEVICE int step_at(int first, int depth) {
        return first + (threadIdx.x / 32 * DEPTH + depth) * 4 + threadIdx.x % 4;
    }

    static DEVICE bool exists(int step) { return STEPS % PER_TURN == 0 || step < STEPS; }

    template <class Fetch>
    DEVICE void start(const Fetch &fetch, int first, int depth) {
        const int step = step_at(first, depth);
        held[depth] = exists(step) ? fetch(step) : Held{};
    }

    template <class Fetch>
    DEVICE void start(const Fetch &fetch) {
        UNROLLED for (int depth = 0; depth < DEPTH; depth++) start(fetch, 0, depth);
    }

    template <class Weights, class Activations>
    DEVICE void add_step(const Held &loaded, int step, int tokens, const Weights &weights,
                         const Activations &activations) {
        sums.add(exists(step) ? weights(loaded, step) : Chunk<T, 2 * LANES>{}, [&](int token) {
            return exists(step) ? activations(minimum(token, tokens - 1), step) : Chunk<T, LANES>{};
        });
    }

    // Thread 8 * token + pair gets the results, if there is such a token.
    template <class Fetch, class Weights, class Activations>
    DEVICE Sums finish(int tokens, const Fetch &fetch, const Weights &weights,
                       const Activations &activations) {
        constexpr int LAST = (STEPS - 1) / PER_TURN * PER_TURN;
        UNROLLED_BY(1) for (int first = 0; first < LAST; first += PER_TURN) {
            UNROLLED for (int depth = 0; depth < DEPTH; depth++) {
                add_step(held[depth], step_at(first, depth), tokens, weights, activations);
                start(fetch, first + PER_TURN, depth);
            }
        }
        UNROLLED for (int depth = 0; depth < DEPTH; depth++) {
            add_step(held[depth], step_at(LAST, depth), tokens, weights, activations);
        }
        return add_warps();
    }

    DEVICE Sums add_warps() {
        auto &parts = shared<Sums[WARPS][(TOKENS + 7) / 8 * 64]>();
        sums.store(parts[threadIdx.x / 32]);
        barrier();
        Sums total = {};
        UNROLLED for (int warp = 0; warp < WARPS && threadIdx.x < 8 * TOKENS; warp++) {
            const Sums part = parts[warp][threadIdx.x];
            total = {total.of[0] + part.of[0], total.of[1] + part.of[1]};
        }
        return total;
    }
};

// Has the second-level cache fetch a small tensor.
template <class T>
DEVICE void prefetch_tensor(const T *tensor, int elements) {
    constexpr int PER_LINE = 128 / sizeof(T);
    if (int(threadIdx.x) * PER_LINE < elements)
        prefetch(tensor + threadIdx.x * PER_LINE);
}
