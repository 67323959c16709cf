// The main loop of attention for a few queries. A block takes up to ROWS queries that share their
// keys, and the warps of SPLITS such blocks take turns at the keys, a tile at a time. So a cache
// that is filled from its start keeps them all equally busy. A tile that the bias wholly hides is
// not read.
//
// The generated code gives these, where a chunk is 8 neighbouring elements of a head:
//
//   Chunk query(row, chunk)    Chunk key(position, chunk)    Chunk value(position, chunk)
//   float bias(row, position)
//   void store(row, element, weighted sum, greatest score, sum of the weights)
#include "fragments.cuh"

struct Either {
    static DEVICE unsigned of(unsigned a, unsigned b) { return a | b; }
};

template <class T, int WARPS, int SPLITS, int ROWS, int TILE, int KEY_SIZE, int VALUE_SIZE>
struct FewQueries {
    // A thread has rows g and g + 8, and these of each 16 keys' scores: 2t, 2t + 1, 2t + 8, 2t + 9.
    static constexpr int HALVES = (ROWS + 7) / 8, OCTETS = TILE / 8;
    static constexpr int KEY_CHUNKS = (KEY_SIZE + 31) / 32, VALUE_CHUNKS = (VALUE_SIZE + 63) / 64;
    typedef float Scores[OCTETS][4];

    int split, rows, length;
    float hiding = -INFINITE; // a bias up to this hides its key
    float greatest[2] = {-INFINITE, -INFINITE}, total[2] = {};
    float sums[VALUE_CHUNKS][8][4] = {};

    static DEVICE int quad() { return threadIdx.x % 32 / 4; }
    static DEVICE int lane() { return threadIdx.x % 4; }
    static DEVICE float weight(float score, float top) {
        return quick_exp2((score - (top == -INFINITE ? 0 : top)) * 1.44269504f);
    }

    DEVICE int row_of(int half) const { return minimum<int>(quad() + 8 * half, rows - 1); }

    // Masks are often finite: PyTorch gives cuDNN -65504 for false. Such a key has no weight,
    // unless its row has no other kind.
    template <class Bias>
    DEVICE void find_what_hides(const Bias &bias) {
        constexpr float FAINT = -60000;
        unsigned has_key = 0; // a bit for each row
        for (int first = 0; first < length && has_key + 1 != 1u << rows; first += 32 * WARPS) {
            const int position = minimum<int>(first + threadIdx.x, length - 1);
            for (int row = 0; row < rows; row++)
                has_key |= unsigned(bias(row, position) > FAINT / 2) << row;
            reduce_threads<Either, 1, 32 * WARPS, 32 * WARPS, 1>(&has_key);
        }
        hiding = has_key + 1 == 1u << rows ? FAINT : -INFINITE;
    }

    // Whether any of them is not hidden.
    template <class Bias>
    DEVICE bool read_bias(Scores &scores, int tile, const Bias &bias) const {
        bool is_seen = false;
        UNROLLED for (int i = 0; i < OCTETS * 2 * HALVES; i++) {
            const int octet = i / 2 / HALVES, half = i / 2 % HALVES;
            const int position = tile + 8 * octet + 2 * lane() + i % 2;
            const float given = bias(row_of(half), minimum(position, length - 1));
            scores[octet][2 * half + i % 2] = position < length ? given : -INFINITE;
            is_seen |= position < length && !(given <= hiding);
        }
        return any_in_warp(is_seen);
    }

    template <class Query, class Key, class Value, class Bias>
    DEVICE void attend(float scale, const Query &query, const Key &key, const Value &value,
                       const Bias &bias) {
        Chunk<T, 8> queries[2][KEY_CHUNKS] = {};
        UNROLLED for (int i = 0; i < HALVES * KEY_CHUNKS; i++) {
            const int chunk = i / HALVES * 4 + lane();
            if (KEY_SIZE % 32 == 0 || chunk < KEY_SIZE / 8)
                queries[i % HALVES][i / HALVES] = query(row_of(i % HALVES), chunk);
        }
        const int first = (threadIdx.x / 32 * SPLITS + split) * TILE;
        UNROLLED_BY(1) for (int tile = first; tile < length; tile += WARPS * SPLITS * TILE) {
            Scores scores;
            if (!read_bias(scores, tile, bias))
                continue;
            Chunk<T, 8> keys[OCTETS][KEY_CHUNKS] = {}, values[OCTETS][2][VALUE_CHUNKS] = {};
            UNROLLED for (int i = 0; i < OCTETS * KEY_CHUNKS; i++) {
                const int octet = i / KEY_CHUNKS, chunk = i % KEY_CHUNKS * 4 + lane();
                if (KEY_SIZE % 32 == 0 || chunk < KEY_SIZE / 8)
                    keys[octet][i % KEY_CHUNKS] =
                        key(minimum(tile + 8 * octet + quad(), length - 1), chunk);
            }
            UNROLLED for (int i = 0; i < OCTETS * 2 * VALUE_CHUNKS; i++) {
                const int octet = i / VALUE_CHUNKS / 2, odd = i / VALUE_CHUNKS % 2;
                const int position = tile + 8 * octet + 2 * lane() + odd;
                const int chunk = i % VALUE_CHUNKS * 8 + quad();
                if (position < length && (VALUE_SIZE % 64 == 0 || chunk < VALUE_SIZE / 8))
                    values[octet][odd][i % VALUE_CHUNKS] = value(position, chunk);
            }
            meet_in_warp(); // or NVRTC puts each load off until it is needed
            add_products(scores, scale, queries, keys, tile);
            weigh(scores);
            add_values(scores, values);
        }
    }

    DEVICE void add_products(Scores &scores, float scale,
                             const Chunk<T, 8> (&queries)[2][KEY_CHUNKS],
                             const Chunk<T, 8> (&keys)[OCTETS][KEY_CHUNKS], int tile) const {
        UNROLLED for (int octet = 0; octet < OCTETS; octet++) {
            float products[4] = {};
            UNROLLED for (int i = 0; i < 2 * KEY_CHUNKS; i++) {
                const unsigned *upper = queries[0][i / 2].words + i % 2 * 2;
                const unsigned *lower = queries[1][i / 2].words + i % 2 * 2;
                const unsigned *key = keys[octet][i / 2].words + i % 2 * 2;
                multiply_add<T>(products, {upper[0], lower[0], upper[1], lower[1]},
                                {key[0], key[1]});
            }
            UNROLLED for (int i = 0; i < 2 * HALVES; i++) {
                if (tile + 8 * octet + 2 * lane() + i % 2 < length)
                    scores[octet][i] += products[i] * scale;
            }
        }
    }

    // Turns the scores into weights, and scales what came before to match.
    DEVICE void weigh(Scores &scores) {
        UNROLLED for (int half = 0; half < HALVES; half++) {
            float top = greatest[half];
            UNROLLED for (int i = 0; i < 2 * OCTETS; i++) {
                top = maximum(top, scores[i / 2][2 * half + i % 2]);
            }
            reduce_in_warp<Maximum, 1, 4, 1>(&top);
            const float factor = weight(greatest[half], top);
            greatest[half] = top;
            total[half] *= factor;
            UNROLLED for (int i = 0; i < 2 * OCTETS; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                total[half] += score = weight(score, top);
            }
            UNROLLED for (int i = 0; i < 16 * VALUE_CHUNKS; i++) {
                sums[i / 16][i / 2 % 8][2 * half + i % 2] *= factor;
            }
        }
    }

    // Product j takes element j of each chunk, so its column g is element 8g + j of 64.
    DEVICE void add_values(const Scores &weights,
                           const Chunk<T, 8> (&values)[OCTETS][2][VALUE_CHUNKS]) {
        UNROLLED for (int octet = 0; octet < OCTETS; octet += 2) {
            unsigned a[4] = {};
            UNROLLED for (int i = 0; i < 2 * HALVES; i++) {
                const float *pair = weights[octet + i / HALVES] + i % HALVES * 2;
                a[i / HALVES * 2 + i % HALVES] = round_pair<T>(pair[0], pair[1]);
            }
            UNROLLED for (int i = 0; i < 8 * VALUE_CHUNKS; i++) {
                unsigned b[2];
                UNROLLED for (int k = 0; k < 2; k++) {
                    const auto &keys = values[octet + k];
                    b[k] = choose_bytes(keys[0][i / 8].words[i % 8 / 2],
                                        keys[1][i / 8].words[i % 8 / 2], i % 2 ? 0x7632 : 0x5410);
                }
                float(&sum)[4] = sums[i / 8][i % 8];
                if constexpr (HALVES == 1)
                    sum[2] = sum[3] = 0; // so that they need no registers in between
                multiply_add<T>(sum, a, b);
            }
        }
    }

    // Joins the warps' results.
    template <class Store>
    DEVICE void finish(const Store &store) {
        struct Part {
            float sums[VALUE_SIZE], greatest, total;
        };
        __shared__ Part parts[WARPS][ROWS];
        reduce_in_warp<Sum, 1, 4, HALVES>(total);
        UNROLLED for (int half = 0; half < HALVES; half++) {
            if (quad() + 8 * half >= rows)
                continue;
            Part &part = parts[threadIdx.x / 32][quad() + 8 * half];
            UNROLLED for (int i = 0; i < 16 * VALUE_CHUNKS; i++) {
                const int element = i / 16 * 64 + 16 * lane() + i % 16;
                if (VALUE_SIZE % 64 == 0 || element < VALUE_SIZE)
                    part.sums[element] = sums[i / 16][i % 8][2 * half + i / 8 % 2];
            }
            if (lane() == 0)
                part.greatest = greatest[half], part.total = total[half];
        }
        barrier();
        for (int i = threadIdx.x; i < rows * VALUE_SIZE; i += 32 * WARPS) {
            const int row = i / VALUE_SIZE, element = i % VALUE_SIZE;
            float top = -INFINITE, sum = 0, all = 0;
            UNROLLED for (int w = 0; w < WARPS; w++) top = maximum(top, parts[w][row].greatest);
            UNROLLED for (int w = 0; w < WARPS; w++) {
                const float factor = weight(parts[w][row].greatest, top);
                sum += factor * parts[w][row].sums[element];
                all += factor * parts[w][row].total;
            }
            store(row, element, sum, top, all);
        }
    }
};
