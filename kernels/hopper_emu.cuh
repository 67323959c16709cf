// The twin of hopper_cuda.cuh, which says what these do. A product is worked out only when its
// thread waits for it.
#include "async.cuh"

typedef EmuTensorMap TensorMap;

inline void expect_bytes(Barrier &barrier, int bytes) {
    barrier.bytes_due += bytes;
}

// Bits 7 to 9 of a shared address flip bits 4 to 6.
inline unsigned swizzled(unsigned address) {
    return address ^ (address >> 3 & 0x70);
}

inline void copy_box(void *to, const TensorMap &map, int batch, int head, int row, int column,
                     Barrier &barrier) {
    const int bytes = int(map.box_rows) * 128;
    const unsigned start = shared_address(to);
    u8 *box = Copy::start(barrier.coming, to, bytes);
    barrier.bytes_due -= bytes;
    for (int i = 0; i < bytes; i += 2) {
        const i64 at[4] = {batch, head, row + i / 128, column + i % 128 / 2};
        bool is_inside = true;
        i64 offset = 0;
        for (int d = 0; d < 4; d++)
            is_inside &= at[d] < map.sizes[d], offset += at[d] * map.strides[d];
        *reinterpret_cast<short *>(box + (swizzled(start + i) - start)) =
            is_inside ? static_cast<const short *>(map.data)[offset] : 0;
    }
}

inline void show_stores_to_products() {}

template <int COUNT>
void shed_registers() {}

template <int COUNT>
void claim_registers() {}

inline void pin(float &) {}

inline void pin(unsigned &) {}

struct StartedProduct {
    void (*finish)(const StartedProduct &);
    float *c;
    u64 a, b;
    unsigned rows[2][8]; // of A, if it is not in shared memory
    bool adds;
    int batch;
};

constexpr int MOST_STARTED = 64;

struct StartedProducts {
    StartedProduct *at;
    int count, batches;
    bool is_open;
};

static thread_local StartedProducts started[1024]; // by thread

// Element k of line `line` of a matrix in shared memory. The lines are rows of a Tile, or else its
// columns.
template <class T, bool IS_ROW>
float element_of(u64 description, unsigned line, unsigned k) {
    const auto field = [&](int bit) { return unsigned(description >> bit & 0x3fff) << 4; };
    const unsigned row = IS_ROW ? line : k, column = IS_ROW ? k : line;
    const unsigned address =
        field(0) + column / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 + column % 64 * 2;
    return unpack(*reinterpret_cast<const T *>(dynamic + swizzled(address)));
}

template <class T, int N, bool IS_SHARED, bool A_DOWN, bool B_DOWN>
void finish_product(const StartedProduct &p) {
    const unsigned first_row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    float a[2][16];
    for (unsigned i = 0; i < 32; i++)
        a[i / 16][i % 16] =
            IS_SHARED ? element_of<T, !A_DOWN>(p.a, first_row + i / 16 * 8, i % 16)
                      : unpack(T{(unsigned short)(p.rows[i / 16][i % 16 / 2] >> i % 2 * 16)});
    for (unsigned j = 0; j < N / 4; j++) {
        float *c = p.c + j / 2 * 4 + j % 2;
        double upper = p.adds ? c[0] : 0, lower = p.adds ? c[2] : 0;
        for (unsigned k = 0; k < 16; k++) {
            const double b =
                element_of<T, !B_DOWN>(p.b, j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2, k);
            upper += a[0][k] * b, lower += a[1][k] * b;
        }
        c[0] = float(upper), c[2] = float(lower);
    }
}

inline StartedProduct &add_started(StartedProduct product) {
    StartedProducts &own = started[threadIdx.x];
    if (!own.is_open)
        emu->failure = "a product starts outside a batch";
    if (!own.count)
        own.at = static_cast<StartedProduct *>(malloc(MOST_STARTED * sizeof product));
    if (own.count == MOST_STARTED)
        emu->failure = "a thread never waits for its products", own.count--;
    product.batch = own.batches;
    return own.at[own.count++] = product;
}

inline void open_products() {
    started[threadIdx.x].is_open = true;
}

inline void close_products() {
    started[threadIdx.x].is_open = false;
    started[threadIdx.x].batches++;
}

template <int LEFT>
void wait_for_products() {
    StartedProducts &own = started[threadIdx.x];
    int left = 0;
    for (int i = 0; i < own.count; i++) {
        if (own.at[i].batch < own.batches - LEFT)
            own.at[i].finish(own.at[i]);
        else
            own.at[left++] = own.at[i];
    }
    if (own.count && !left)
        free(own.at);
    own.count = left;
}

template <class T, int N, bool A_DOWN = false, bool B_DOWN = false>
void start_product(float *c, u64 a, u64 b, bool adds) {
    add_started({finish_product<T, N, true, A_DOWN, B_DOWN>, c, a, b, {}, adds});
}

template <class T, int N>
void start_product(float *c, const unsigned *a, u64 b) {
    Pack<unsigned, 4> all[32];
    share_in_warp(all, {a[0], a[1], a[2], a[3]});
    StartedProduct &product =
        add_started({finish_product<T, N, false, false, true>, c, 0, b, {}, true});
    for (unsigned i = 0; i < 16; i++)
        product.rows[i % 2][i / 2] =
            all[threadIdx.x % 32 / 4 * 4 + i / 2 % 4].at[i % 2 + i / 8 * 2];
}
