// Matrices in shared memory and in registers. tile_hopper.cuh and tile_warps.cuh each give the same
// calls on them:
//
//   Source                          a tensor [batch, heads, rows, columns] to copy from
//   start_copy(tile, source, ...)   by one warp; it lands at a barrier
//   start_scores(sums, a, b)        sums = a x b transposed, for this warp's 16 rows of a
//   start_adding(sums, factor, b)   sums += factor x b
//   finish<LEFT>(registers...)      waits for all but the last LEFT of those
//   take_role<GROUPS>(copier, worker)
#include "async.cuh"

template <int N, int UNIT>
constexpr int ROUNDED_UP = (N + UNIT - 1) / UNIT *UNIT;

DEVICE void arrive_as_warp(Barrier &barrier) {
    meet_in_warp();
    if (threadIdx.x % 32 == 0)
        barrier.arrive();
}

// It is cut into *panels* that are 128 bytes wide. Each row of one has its eight pieces in another
// order, so that a column lies in all the banks.
template <class T, int ROWS, int COLUMNS>
struct alignas(1024) Tile {
    static constexpr int WIDTH = 128 / sizeof(T), PIECE = WIDTH / 8;
    static constexpr int PANELS = (COLUMNS + WIDTH - 1) / WIDTH;
    T panels[PANELS][ROWS][WIDTH];

    DEVICE T *at(unsigned row, unsigned column) {
        return &panels[column / WIDTH][row][column % WIDTH ^ row % 8 * PIECE];
    }
};

// A thread's part of its warp's 16 rows. Element i lies at row(half(i)) and column(i).
template <int COLUMNS>
struct Sums {
    static constexpr int COUNT = COLUMNS / 2;
    float at[COUNT];

    static DEVICE int half(int i) { return i / 2 % 2; }
    static DEVICE int row(int half) {
        return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    }
    static DEVICE int column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

// The same, rounded to be the left operand of a product.
template <class T, int COLUMNS>
struct Factor {
    static constexpr int COUNT = COLUMNS * sizeof(T) / 8;
    unsigned at[COUNT];

    // Elements i and i + 1.
    DEVICE void set(int i, float first, float second) {
        if constexpr (IS_SAME<T, float>)
            at[i] = bits_of_float(first), at[i + 1] = bits_of_float(second);
        else
            at[i / 2] = round_pair<T>(first, second);
    }

    DEVICE void set(const Sums<COLUMNS> &sums) {
        UNROLLED for (int i = 0; i < sums.COUNT; i += 2) set(i, sums.at[i], sums.at[i + 1]);
    }
};

// A tensor [batch, heads, rows, columns] whose rows are contiguous and aligned.
template <class T>
struct Rows {
    T *data;
    i64 batch_stride, head_stride, row_stride;

    DEVICE T *at(int batch, int head, int row) const {
        return data + (batch * batch_stride + head * head_stride + row * row_stride);
    }
};
