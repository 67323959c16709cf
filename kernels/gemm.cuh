// A sum of matrix products, whose results go on through generated code, the *epilogue*. It follows
// tile_hopper.cuh.
//
// A block takes one tile of the result after another. One warp *copies* the operands into a ring of
// stages. Two warpgroups *multiply*, round their sums, and leave them in shared memory. Other warps
// *finish* that tile, while the next is being multiplied. So an epilogue costs little, and its
// threads take neighbouring elements, as those of any other kernel do.
#include "fragments.cuh"

struct Term {
    const TensorMap &a, &b;
    int depth;
};

// `Shape` has T, and these constants:
//
//   COLUMNS, STAGES, BYTES    of a tile; in the ring; of shared memory
//   FINISHERS                 warps: 3 or 7
//   A_DOWN, B_DOWN            whether the sum runs down the columns of the operand, as it lies
//   HAS_BIAS
//   AHEAD                     packs whose loads a thread starts before it finishes the first
template <class Shape>
struct Gemm {
    typedef typename Shape::T T;
    static constexpr int ROWS = 128, COLUMNS = Shape::COLUMNS, DEPTH = 64, STAGES = Shape::STAGES;
    static constexpr int MULTIPLIERS = 8, FINISHERS = Shape::FINISHERS; // warps
    static constexpr int BAND = 16; // the height in tiles of what runs together
    // Such a block starts with too few registers for sums of 256 columns.
    static constexpr bool IS_CROWDED = FINISHERS > 3;

    template <int LINES, bool DOWN>
    using Operand = Tile<T, DOWN ? DEPTH : LINES, DOWN ? LINES : DEPTH>;

    struct Stage {
        Operand<ROWS, Shape::A_DOWN> a;
        Operand<COLUMNS, Shape::B_DOWN> b;
    };

    struct Shared {
        Stage stages[STAGES];
        Tile<T, ROWS, COLUMNS> result;
        Barrier full[STAGES], empty[STAGES], result_full, result_empty;
    };

    struct Corner {
        int row, column;
    };

    struct Ring {
        int slot = 0;
        unsigned round = 0; // its parity

        DEVICE void advance() {
            if (++slot == STAGES)
                slot = 0, round ^= 1;
        }
    };

    int rows, columns, blocks;
    Shared &shared = dynamic_shared<Shared, Shape::BYTES>();

    // It gives each tile's corner and parity. Tiles that run together make up a square, more or
    // less, so that they find their operands in the second-level cache.
    template <class Visit>
    DEVICE void for_each_tile(const Visit &visit) const {
        const unsigned high = (rows + ROWS - 1) / ROWS, wide = (columns + COLUMNS - 1) / COLUMNS;
        for (unsigned i = blockIdx.x, parity = 0; i < high * wide; i += blocks, parity ^= 1) {
            const unsigned top = i / (BAND * wide) * BAND, within = i - top * wide;
            const unsigned height = minimum<unsigned>(high - top, BAND);
            visit(Corner{int(top + within % height) * ROWS, int(within / height) * COLUMNS},
                  parity);
        }
    }

    template <bool DOWN, class Operand>
    static DEVICE void copy(Operand &tile, const TensorMap &source, int line, int k,
                            Barrier &full) {
        UNROLLED for (int p = 0; p < tile.PANELS; p++) {
            copy_box(tile.panels[p], source, 0, 0, DOWN ? k : line,
                     (DOWN ? line : k) + p * tile.WIDTH, full);
        }
    }

    DEVICE void copy(const Term &term, Corner corner, Ring &ring) const {
        UNROLLED_BY(1) for (int k = 0; k < term.depth; k += DEPTH, ring.advance()) {
            Stage &stage = shared.stages[ring.slot];
            Barrier &full = shared.full[ring.slot];
            shared.empty[ring.slot].wait(ring.round ^ 1);
            expect_bytes(full, sizeof stage);
            copy<Shape::A_DOWN>(stage.a, term.a, corner.row, k, full);
            copy<Shape::B_DOWN>(stage.b, term.b, corner.column, k, full);
            full.arrive();
        }
    }

    template <bool DOWN, class Operand>
    static DEVICE u64 describe_from(Operand &tile, int line, int k) {
        return DOWN ? describe(tile, k, line) : describe(tile, line, k);
    }

    DEVICE void add_up(Sums<COLUMNS> &sums, int steps, Ring &ring) const {
        constexpr int N = IS_CROWDED && COLUMNS == 256 ? 128 : COLUMNS;
        const int first_row = shuffle(threadIdx.x / 128, 0) * 64;
        int before = 0;
        UNROLLED_BY(1)
        for (int step = 0; step < steps; step++, before = ring.slot, ring.advance()) {
            Stage &stage = shared.stages[ring.slot];
            shared.full[ring.slot].wait(ring.round);
            open_products();
            UNROLLED for (int i = 0; i < DEPTH / 16 * (COLUMNS / N); i++) {
                const int k = i / (COLUMNS / N) * 16, n = i % (COLUMNS / N) * N;
                start_product<T, N, Shape::A_DOWN, Shape::B_DOWN>(
                    sums.at + n / 2, describe_from<Shape::A_DOWN>(stage.a, first_row, k),
                    describe_from<Shape::B_DOWN>(stage.b, n, k), step + k > 0);
            }
            close_products();
            wait_for_products<1>();
            if (step)
                arrive_as_warp(shared.empty[before]);
        }
        finish<0>(sums);
        arrive_as_warp(shared.empty[before]);
    }

    // The threads of a warp hold a tile's bias between them.
    DEVICE void multiply(int steps, const T *bias) const {
        Ring ring;
        Sums<COLUMNS> sums = {};
        for_each_tile([&](Corner corner, unsigned parity) {
            Chunk<T, 2> biases[COLUMNS / 64];
            UNROLLED for (int i = 0; Shape::HAS_BIAS && i < COLUMNS / 64; i++) {
                const int column = corner.column + i * 64 + threadIdx.x % 32 * 2;
                biases[i] = load_chunk<2, false>(bias + minimum(column, columns - 2), true);
            }
            add_up(sums, steps, ring);
            shared.result_empty.wait(parity ^ 1);
            UNROLLED for (int i = 0; i < sums.COUNT; i += 2) {
                float first = sums.at[i], second = sums.at[i + 1];
                if constexpr (Shape::HAS_BIAS) {
                    const Chunk<T, 2> pair = {
                        shuffle(biases[i / 32].words[0], sums.column(i) % 64 / 2)};
                    first += unpack(pair, 0), second += unpack(pair, 1);
                }
                const unsigned both = round_pair<T>(first, second);
                *reinterpret_cast<unsigned *>(
                    shared.result.at(sums.row(sums.half(i)), sums.column(i))) = both;
            }
            arrive_as_warp(shared.result_full);
        });
    }

    template <int AHEAD, class Epilogue>
    DEVICE void finish_packs(Corner corner, int pack, const Epilogue &epilogue) const {
        const int row = minimum(quotient(pack, COLUMNS / 8), ROWS - 1), x = rest(pack, COLUMNS / 8);
        const bool is_live =
            pack < ROWS * COLUMNS / 8 && corner.row + row < rows && corner.column + 8 * x < columns;
        const auto finish_pack = epilogue(minimum(corner.row + row, rows - 1),
                                          minimum(corner.column / 8 + x, columns / 8 - 1), is_live);
        if constexpr (AHEAD > 1)
            finish_packs<AHEAD - 1>(corner, pack + 32 * FINISHERS, epilogue);
        const Pack<T, 8> products = *reinterpret_cast<Pack<T, 8> *>(shared.result.at(row, 8 * x));
        finish_pack(products);
    }

    template <class Epilogue>
    DEVICE void finish_tiles(const Epilogue &epilogue) const {
        for_each_tile([&](Corner corner, unsigned parity) {
            shared.result_full.wait(parity);
            UNROLLED_BY(1)
            for (int pack = threadIdx.x - 32 * MULTIPLIERS; pack < ROWS * COLUMNS / 8;
                 pack += Shape::AHEAD * 32 * FINISHERS)
                finish_packs<Shape::AHEAD>(corner, pack, epilogue);
            arrive_as_warp(shared.result_empty);
        });
    }

    // `epilogue(row, x, is_live)` starts its loads for pack x of that row, and gives a function
    // that takes the pack's eight products. It stores nothing unless they are live.
    template <int COUNT, class Epilogue>
    DEVICE void run(const Term (&terms)[COUNT], const T *bias, const Epilogue &epilogue) const {
        if (threadIdx.x <= STAGES) {
            const bool is_stage = threadIdx.x < STAGES;
            (is_stage ? shared.full[threadIdx.x] : shared.result_full)
                .start(is_stage ? 1 : MULTIPLIERS);
            (is_stage ? shared.empty[threadIdx.x] : shared.result_empty)
                .start(is_stage ? MULTIPLIERS : FINISHERS);
        }
        barrier();
        const int warp = shuffle(threadIdx.x / 32, 0);
        if (warp < MULTIPLIERS) {
            if constexpr (IS_CROWDED)
                claim_registers<160>();
            int steps = 0;
            UNROLLED for (int t = 0; t < COUNT; t++) steps += (terms[t].depth + DEPTH - 1) / DEPTH;
            multiply(steps, bias);
            return;
        }
        if constexpr (IS_CROWDED)
            shed_registers<96>();
        if (warp < MULTIPLIERS + FINISHERS) {
            finish_tiles(epilogue);
        } else if (threadIdx.x % 32 == 0) {
            Ring ring;
            for_each_tile([&](Corner corner, unsigned) {
                UNROLLED for (int t = 0; t < COUNT; t++) copy(terms[t], corner, ring);
            });
        }
    }
};
