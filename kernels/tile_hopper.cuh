// The calls of tile.cuh, by bulk copies and warpgroups. The floats are short.
#include "hopper.cuh"
#include "tile.cuh"

// Sums come in multiples of this many columns.
constexpr int SUMS_UNIT = 64;

template <class T>
using Source = const TensorMap &;

template <class T, int ROWS, int COLUMNS>
DEVICE void start_copy(Tile<T, ROWS, COLUMNS> &tile, const TensorMap &source, int batch, int head,
                       int first_row, Barrier &barrier) {
    if (threadIdx.x % 32)
        return;
    expect_bytes(barrier, sizeof tile);
    UNROLLED for (int p = 0; p < tile.PANELS; p++) {
        copy_box(tile.panels[p], source, batch, head, first_row, p * tile.WIDTH, barrier);
    }
}

// A matrix's address, the distances between its panels and between its groups of 8 rows, each in
// units of 16 bytes, and the way in which its pieces are ordered.
template <class T, int ROWS, int COLUMNS>
DEVICE u64 describe(Tile<T, ROWS, COLUMNS> &tile, int row, int column) {
    const unsigned address =
        shared_address(&tile) % (1 << 18) / 16 + row * 8 + column / 64 * ROWS * 8 + column % 64 / 8;
    return u64(address + (ROWS * 8 << 16)) | u64(64) << 32 | u64(1) << 62;
}

template <class... Registers>
DEVICE void pin_all(Registers &...registers) {
    const auto pin_each = [](auto &some) {
        UNROLLED for (int i = 0; i < some.COUNT; i++) pin(some.at[i]);
    };
    (pin_each(registers), ...);
}

template <class T, int ROWS, int COLUMNS, int DEPTH>
DEVICE void start_scores(Sums<COLUMNS> &sums, Tile<T, ROWS, DEPTH> &a, Tile<T, COLUMNS, DEPTH> &b) {
    const int first_row = shuffle(threadIdx.x / 128, 0) * 64; // tells NVRTC that all lanes agree
    open_products();
    UNROLLED for (int k = 0; k < DEPTH; k += 16) {
        start_product<T, COLUMNS>(sums.at, describe(a, first_row, k), describe(b, 0, k), k > 0);
    }
    close_products();
}

template <class T, int WIDE, int DEPTH, int COLUMNS>
DEVICE void start_adding(Sums<WIDE> &sums, Factor<T, DEPTH> &factor, Tile<T, DEPTH, COLUMNS> &b) {
    constexpr int N = WIDE % 128 ? 64 : 128;
    pin_all(sums, factor);
    open_products();
    UNROLLED for (int i = 0; i < DEPTH / 16 * (WIDE / N); i++) {
        const int k = i / (WIDE / N) * 16, n = i % (WIDE / N) * N;
        start_product<T, N>(sums.at + n / 2, factor.at + k / 4, describe(b, k, n));
    }
    close_products();
}

template <int LEFT, class... Registers>
DEVICE void finish(Registers &...registers) {
    wait_for_products<LEFT>();
    pin_all(registers...);
}

// Two working warpgroups get nearly all the registers of a third, in which one warp copies.
template <int GROUPS, class Copier, class Worker>
DEVICE void take_role(const Copier &copier, const Worker &worker) {
    const int warp = shuffle(threadIdx.x / 32, 0);
    if (warp < 4 * GROUPS) {
        if constexpr (GROUPS > 1)
            claim_registers<240>();
        worker();
    } else {
        if constexpr (GROUPS > 1)
            shed_registers<24>();
        if (warp == 4 * GROUPS)
            copier();
    }
}
