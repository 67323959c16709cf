// A sum of matrix products, whose results go on through generated code, the *epilogue*. It follows
// tile_hopper.cuh.
//
// A block takes one tile of the result after another. One warp *copies* the operands into a ring of
// stages. Two warpgroups *multiply*, round their sums, and leave them in shared memory. Other warps
// *finish* that tile, while the next is being multiplied. So an epilogue costs little, and its
// threads take neighbouring elements, as those of any other kernel do.
#include "fragments.cuh"

// A *grouped* product has one term, whose rows or whose sum are cut into groups. With ROW_GROUPS
// each has a right operand of its own, and rows after the last are zeros. With SUM_GROUPS each has
// a result of its own, and the sum runs down both operands.
enum { NO_GROUPS, ROW_GROUPS, SUM_GROUPS };

struct Term {
    const TensorMap &a, &b;
    int depth;
};

// `Shape` has T, and these constants:
//
//   COLUMNS, STAGES, BYTES    of a tile; in the ring; of shared memory
//   PARTS                     of a row of the result: a tile has the same columns of each
//   FINISHERS                 warps: 3 or 7
//   A_DOWN, B_DOWN            whether the sum runs down the columns of the operand, as it lies
//   HAS_BIAS, GROUPING
//   AHEAD                     packs whose loads a thread starts before it finishes the first
template <class Shape>
struct Gemm {
    typedef typename Shape::T T;
    static constexpr int ROWS = 128, COLUMNS = Shape::COLUMNS, DEPTH = 64, STAGES = Shape::STAGES;
    static constexpr int PARTS = Shape::PARTS, WIDTH = COLUMNS / PARTS; // of a part, in a tile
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
        Barrier full[STAGES], empty[STAGES], result_full, result_empty, cleared;
    };

    struct Job {
        int row, column; // of the tile's corner
        int group, start, end;
    };

    struct Ring {
        int slot = 0;
        unsigned round = 0; // its parity
        unsigned clearings = 0;

        DEVICE void advance() {
            if (++slot == STAGES)
                slot = 0, round ^= 1;
        }
    };

    int rows, columns, blocks; // the columns are those of one part
    int groups, extent;        // what they cut up
    const int *ends;
    Shared &shared = dynamic_shared<Shared, Shape::BYTES>();

    // It gives each tile's job and parity. Tiles that run together make up a square, more or less,
    // so that they find their operands in the second-level cache.
    template <class Visit>
    DEVICE void for_each_tile(const Visit &visit) const {
        constexpr bool BY_ROWS = Shape::GROUPING == ROW_GROUPS;
        const unsigned wide = (columns + WIDTH - 1) / WIDTH;
        unsigned i = blockIdx.x, parity = 0;
        for (int group = 0, start = 0; group < (Shape::GROUPING ? groups + BY_ROWS : 1); group++) {
            const int end = group < groups && Shape::GROUPING
                                ? minimum(maximum(ends[group], start), extent)
                                : extent;
            const unsigned high = ((BY_ROWS ? end - start : rows) + ROWS - 1) / ROWS;
            for (; i < high * wide; i += blocks, parity ^= 1) {
                const unsigned top = i / (BAND * wide) * BAND, within = i - top * wide;
                const unsigned height = minimum<unsigned>(high - top, BAND);
                const int row = (BY_ROWS ? start : 0) + (top + within % height) * ROWS;
                visit(Job{row, int(within / height) * WIDTH, group, start, end}, parity);
            }
            i -= high * wide;
            start = end;
        }
    }

    DEVICE int depth_of(const Term &term, const Job &job) const {
        return Shape::GROUPING == SUM_GROUPS                          ? job.end - job.start
               : Shape::GROUPING == ROW_GROUPS && job.group == groups ? 0
                                                                      : term.depth;
    }

    // So many rows of the left operand or columns of the right, which land one after another.
    template <bool DOWN, int LINES>
    static DEVICE void copy(T *to, const TensorMap &source, int matrix, int line, int k,
                            Barrier &full) {
        UNROLLED for (int i = 0; i < LINES; i += DOWN ? 64 : LINES) {
            copy_box(to + i * DEPTH, source, 0, matrix, DOWN ? k : line, DOWN ? line + i : k, full);
        }
    }

    DEVICE void copy(const Term &term, const Job &job, Ring &ring) const {
        const int first = Shape::GROUPING == SUM_GROUPS ? job.start : 0,
                  end = first + depth_of(term, job);
        UNROLLED_BY(1) for (int k = first; k < end; k += DEPTH, ring.advance()) {
            Stage &stage = shared.stages[ring.slot];
            Barrier &full = shared.full[ring.slot];
            shared.empty[ring.slot].wait(ring.round ^ 1);
            expect_bytes(full, sizeof stage);
            copy<Shape::A_DOWN, ROWS>(stage.a.at(0, 0), term.a, 0, job.row, k, full);
            UNROLLED for (int part = 0; part < PARTS; part++) {
                copy<Shape::B_DOWN, WIDTH>(stage.b.at(0, 0) + part * WIDTH * DEPTH, term.b,
                                           Shape::GROUPING == ROW_GROUPS ? job.group : 0,
                                           part * columns + job.column, k, full);
            }
            full.arrive();
        }
    }

    // A group's last step has the start of the next one's sum. Each panel has a row for each term.
    DEVICE void clear(Stage &stage, int first, unsigned parity) const {
        const auto pieces = reinterpret_cast<Pack<unsigned, 4> *>(&stage);
        for (unsigned i = threadIdx.x; i < sizeof stage / 16; i += 32 * MULTIPLIERS) {
            if (i / 8 % DEPTH >= first)
                pieces[i] = {};
        }
        show_stores_to_products();
        shared.cleared.arrive();
        shared.cleared.wait(parity);
    }

    template <bool DOWN, class Operand>
    static DEVICE u64 describe_from(Operand &tile, int line, int k) {
        return DOWN ? describe(tile, k, line) : describe(tile, line, k);
    }

    DEVICE void add_up(Sums<COLUMNS> &sums, int steps, int last_depth, Ring &ring) const {
        constexpr int N = IS_CROWDED && COLUMNS == 256 ? 128 : COLUMNS;
        const int first_row = shuffle(threadIdx.x / 128, 0) * 64;
        int before = 0;
        UNROLLED_BY(1)
        for (int step = 0; step < steps; step++, before = ring.slot, ring.advance()) {
            Stage &stage = shared.stages[ring.slot];
            shared.full[ring.slot].wait(ring.round);
            if (Shape::GROUPING == SUM_GROUPS && step == steps - 1)
                clear(stage, last_depth, ring.clearings++ % 2);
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
        if (steps)
            arrive_as_warp(shared.empty[before]);
    }

    // The threads of a warp hold a tile's bias between them.
    template <int COUNT>
    DEVICE void multiply(const Term (&terms)[COUNT], const T *bias) const {
        Ring ring;
        Sums<COLUMNS> sums = {};
        for_each_tile([&](const Job &job, unsigned parity) {
            Chunk<T, 2> biases[COLUMNS / 64];
            UNROLLED for (int i = 0; Shape::HAS_BIAS && i < COLUMNS / 64; i++) {
                const int column =
                    minimum<int>(job.column + i * 64 % WIDTH + threadIdx.x % 32 * 2, columns - 2);
                biases[i] = load_chunk<2, false>(bias + i * 64 / WIDTH * columns + column, true);
            }
            int steps = 0;
            UNROLLED for (int t = 0; t < COUNT; t++) steps +=
                (depth_of(terms[t], job) + DEPTH - 1) / DEPTH;
            if constexpr (Shape::GROUPING != NO_GROUPS)
                steps = shuffle(steps, 0); // tells NVRTC that all lanes agree
            add_up(sums, steps, job.end - job.start - (steps - 1) * DEPTH, ring);
            shared.result_empty.wait(parity ^ 1);
            UNROLLED for (int i = 0; i < sums.COUNT; i += 2) {
                float first = sums.at[i], second = sums.at[i + 1];
                if constexpr (Shape::HAS_BIAS) {
                    const Chunk<T, 2> pair = {
                        shuffle(biases[i / 32].words[0], sums.column(i) % 64 / 2)};
                    first += unpack(pair, 0), second += unpack(pair, 1);
                }
                const unsigned both = Shape::GROUPING && !steps ? 0 : round_pair<T>(first, second);
                *reinterpret_cast<unsigned *>(
                    shared.result.at(sums.row(sums.half(i)), sums.column(i))) = both;
            }
            shared.result_full.arrive();
        });
    }

    template <int AHEAD, class Epilogue>
    DEVICE void finish_packs(const Job &job, int pack, const Epilogue &epilogue) const {
        const int row = minimum(quotient(pack, WIDTH / 8), ROWS - 1), x = rest(pack, WIDTH / 8);
        const int end = Shape::GROUPING == ROW_GROUPS ? job.end : rows;
        const int above = Shape::GROUPING == SUM_GROUPS ? job.group * rows : 0;
        const bool is_live =
            pack < ROWS * WIDTH / 8 && job.row + row < end && job.column + 8 * x < columns;
        const auto finish_pack = epilogue(above + minimum(job.row + row, end - 1),
                                          minimum(job.column / 8 + x, columns / 8 - 1), is_live);
        if constexpr (AHEAD > 1)
            finish_packs<AHEAD - 1>(job, pack + 32 * FINISHERS, epilogue);
        Pack<T, 8> products[PARTS];
        UNROLLED for (int part = 0; part < PARTS; part++) {
            products[part] =
                *reinterpret_cast<Pack<T, 8> *>(shared.result.at(row, part * WIDTH + 8 * x));
        }
        finish_pack(products);
    }

    template <class Epilogue>
    DEVICE void finish_tiles(const Epilogue &epilogue) const {
        for_each_tile([&](const Job &job, unsigned parity) {
            shared.result_full.wait(parity);
            UNROLLED_BY(1)
            for (int pack = threadIdx.x - 32 * MULTIPLIERS; pack < ROWS * WIDTH / 8;
                 pack += Shape::AHEAD * 32 * FINISHERS)
                finish_packs<Shape::AHEAD>(job, pack, epilogue);
            shared.result_empty.arrive();
        });
    }

    // `epilogue(row, x, is_live)` starts its loads for pack x of that row, and gives a function
    // that takes that pack of each part. It stores nothing unless they are live.
    template <int COUNT, class Epilogue>
    DEVICE void run(const Term (&terms)[COUNT], const T *bias, const Epilogue &epilogue) const {
        if (threadIdx.x <= STAGES) {
            const bool is_stage = threadIdx.x < STAGES;
            (is_stage ? shared.full[threadIdx.x] : shared.result_full)
                .start(is_stage ? 1 : 32 * MULTIPLIERS);
            (is_stage ? shared.empty[threadIdx.x] : shared.result_empty)
                .start(is_stage ? MULTIPLIERS : 32 * FINISHERS);
        }
        if (threadIdx.x == 0)
            shared.cleared.start(32 * MULTIPLIERS);
        barrier();
        const int warp = shuffle(threadIdx.x / 32, 0);
        if (warp < MULTIPLIERS) {
            if constexpr (IS_CROWDED)
                claim_registers<160>();
            multiply(terms, bias);
            return;
        }
        if constexpr (IS_CROWDED)
            shed_registers<96>();
        if (warp < MULTIPLIERS + FINISHERS) {
            finish_tiles(epilogue);
        } else if (threadIdx.x % 32 == 0) {
            Ring ring;
            for_each_tile([&](const Job &job, unsigned) {
                UNROLLED for (int t = 0; t < COUNT; t++) copy(terms[t], job, ring);
            });
        }
    }
};
