// The calls of tile.cuh on any GPU. Each warp multiplies by itself, and has finished when the call
// returns. Short floats use the tensor cores, and float32 does not.
#include "tile.cuh"

// Sums come in multiples of this many columns.
constexpr int SUMS_UNIT = 16;

template <class T>
struct Source {
    Rows<const T> rows;
    int length;
};

template <class T, int ROWS, int COLUMNS>
DEVICE void start_copy(Tile<T, ROWS, COLUMNS> &tile, const Source<T> &source, int batch, int head,
                       int first_row, Barrier &) {
    constexpr int PIECES = ROUNDED_UP<COLUMNS, SUMS_UNIT> / (16 / sizeof(T));
    UNROLLED_BY(4) for (unsigned i = threadIdx.x % 32; i < ROWS * PIECES; i += 32) {
        const int row = i / PIECES, column = i % PIECES * tile.PIECE;
        const bool is_inside = first_row + row < source.length && column < COLUMNS;
        const T *from = source.rows.at(batch, head, is_inside ? first_row + row : 0);
        copy_async<16>(tile.at(row, column), from + (is_inside ? column : 0), is_inside);
    }
}

// Adds a[16, 16] x b[16, 16] to 16 columns.
template <class T>
DEVICE void add_square(float *sums, const unsigned *a, const unsigned (&b)[4]) {
    UNROLLED for (int i = 0; i < 2; i++) {
        multiply_add<T>(*reinterpret_cast<float(*)[4]>(sums + 4 * i), {a[0], a[1], a[2], a[3]},
                        {b[2 * i], b[2 * i + 1]});
    }
}

template <class T, int ROWS, int COLUMNS, int DEPTH>
DEVICE void start_scores(Sums<COLUMNS> &sums, Tile<T, ROWS, DEPTH> &a, Tile<T, COLUMNS, DEPTH> &b) {
    const int lane = threadIdx.x % 32;
    sums = {};
    UNROLLED for (int k = 0; k < DEPTH; k += 16) {
        unsigned left[4], right[4];
        load_matrices<false>(left, a.at(threadIdx.x / 32 * 16 + lane % 16, k + lane / 16 * 8));
        UNROLLED for (int n = 0; n < COLUMNS; n += 16) {
            load_matrices<false>(right, b.at(n + lane / 16 * 8 + lane % 8, k + (lane & 8)));
            add_square<T>(sums.at + n / 2, left, right);
        }
    }
}

template <class T, int WIDE, int DEPTH, int COLUMNS>
DEVICE void start_adding(Sums<WIDE> &sums, Factor<T, DEPTH> &factor, Tile<T, DEPTH, COLUMNS> &b) {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int i = 0; i < DEPTH / 16 * (WIDE / 16); i++) {
        const int k = i / (WIDE / 16) * 16, n = i % (WIDE / 16) * 16;
        unsigned right[4];
        load_matrices<true>(right, b.at(k + lane % 16, n + lane / 16 * 8));
        add_square<T>(sums.at + n / 2, factor.at + k / 4, right);
    }
}

template <int ROWS, int COLUMNS, int DEPTH>
DEVICE void start_scores(Sums<COLUMNS> &sums, Tile<float, ROWS, DEPTH> &a,
                         Tile<float, COLUMNS, DEPTH> &b) {
    sums = {};
    UNROLLED_BY(1) for (int k = 0; k < DEPTH; k += 4) {
        UNROLLED for (int i = 0; i < sums.COUNT; i++) {
            const auto left = load_pack<4>(a.at(sums.row(sums.half(i)), k), 0, true);
            const auto right = load_pack<4>(b.at(sums.column(i), k), 0, true);
            UNROLLED for (int j = 0; j < 4; j++) sums.at[i] =
                fmaf(left.at[j], right.at[j], sums.at[i]);
        }
    }
}

// Each thread of a quad has its turn to offer its part of the factor.
template <int WIDE, int DEPTH, int COLUMNS>
DEVICE void start_adding(Sums<WIDE> &sums, Factor<float, DEPTH> &factor,
                         Tile<float, DEPTH, COLUMNS> &b) {
    UNROLLED_BY(1) for (int turn = 0; turn < 4; turn++) {
        UNROLLED for (int j = 0; j < factor.COUNT; j++) {
            const float left = float_from_bits(shuffle(factor.at[j], (threadIdx.x & 28) + turn));
            UNROLLED for (int i = sums.half(j) * 2; i < sums.COUNT; i += 4) {
                const auto right =
                    load_pack<2>(b.at(j / 4 * 8 + 2 * turn + j % 2, sums.column(i)), 0, true);
                sums.at[i] = fmaf(left, right.at[0], sums.at[i]);
                sums.at[i + 1] = fmaf(left, right.at[1], sums.at[i + 1]);
            }
        }
    }
}

template <int LEFT, class... Registers>
DEVICE void finish(Registers &...) {}

template <int GROUPS, class Copier, class Worker>
DEVICE void take_role(const Copier &copier, const Worker &worker) {
    if (threadIdx.x < 128 * GROUPS)
        worker();
    else
        copier();
}
