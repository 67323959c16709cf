// The twin of async_cuda.cuh, which says what these do. A copy fills its target with NaNs, and
// lands only when a thread has waited for it. So a missing wait, on either side, spoils the result.
#include "mma.cuh"

extern "C" void *malloc(unsigned long);
extern "C" void free(void *);

alignas(1024) static thread_local u8 dynamic[227 << 10];

inline unsigned shared_address(const void *pointer) {
    return unsigned(static_cast<const u8 *>(pointer) - dynamic);
}

template <class T, int BYTES>
T &dynamic_shared() {
    static_assert(sizeof(T) + 1024 <= BYTES && BYTES <= sizeof dynamic);
    return *reinterpret_cast<T *>(dynamic);
}

struct Copy {
    Copy *next;
    void *to;
    int bytes;
    u8 data[];

    // Returns where to put what will land.
    static u8 *start(Copy *&list, void *to, int bytes) {
        Copy *copy = static_cast<Copy *>(malloc(sizeof(Copy) + bytes));
        copy->next = list, copy->to = to, copy->bytes = bytes;
        __builtin_memset(to, 0xff, bytes);
        return (list = copy)->data;
    }

    static void move(Copy *&from, Copy *&to) {
        while (Copy *copy = from)
            from = copy->next, copy->next = to, to = copy;
    }

    static void land(Copy *&list) {
        for (Copy *copy; (copy = list); free(copy)) {
            __builtin_memcpy(copy->to, copy->data, copy->bytes);
            list = copy->next;
        }
    }
};

static thread_local Copy *own_copies[1024]; // by thread

struct Barrier {
    unsigned phase;
    int count, arrived, bytes_due;
    Copy *coming, *come;

    void start(int arrivals) { *this = {0, arrivals}; }

    void arrive() {
        if (++arrived < count)
            return;
        if (bytes_due)
            emu->failure = "a barrier expects other bytes than were copied";
        Copy::move(coming, come);
        arrived = 0;
        phase++;
    }

    void arrive_after_copies() {
        Copy::move(own_copies[threadIdx.x], coming);
        arrive();
    }

    void wait(unsigned parity) {
        while (phase % 2 == parity)
            emu->await_change(emu, &phase);
        Copy::land(come);
    }
};

template <int BYTES>
void copy_async(void *to, const void *from, bool wanted) {
    typedef Pack<unsigned, BYTES / 4> Piece;
    const Piece piece = wanted ? *static_cast<const Piece *>(from) : Piece{};
    __builtin_memcpy(Copy::start(own_copies[threadIdx.x], to, BYTES), &piece, BYTES);
}

inline void wait_for_own_copies() {
    Copy::land(own_copies[threadIdx.x]);
}

inline int count_up(int *counter) {
    return (*counter)++;
}

#define stop_kernel fail_index
#define quick_tanh tanhf

inline float quick_quotient(float a, float b) {
    return a / b;
}

// Gives each thread of the warp all their values.
template <class T>
void share_in_warp(T (&all)[32], T own) {
    static thread_local T offered[1024];
    offered[threadIdx.x] = own;
    meet_in_warp();
    for (unsigned lane = 0; lane < 32; lane++)
        all[lane] = offered[threadIdx.x / 32 * 32 + lane];
    meet_in_warp();
}

inline unsigned ballot(bool holds) {
    bool all[32];
    share_in_warp(all, holds);
    unsigned bits = 0;
    for (unsigned lane = 0; lane < 32; lane++)
        bits |= unsigned(all[lane]) << lane;
    return bits;
}

inline int lowest_bit(unsigned bits) {
    return __builtin_ctz(bits);
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&pairs)[4], const void *row) {
    const unsigned short *rows[32];
    share_in_warp(rows, static_cast<const unsigned short *>(row));
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (unsigned m = 0; m < 4; m++) {
        const auto at = [&](unsigned i) {
            return TRANSPOSED ? rows[8 * m + i][g] : rows[8 * m + g][i];
        };
        pairs[m] = at(2 * t) | unsigned(at(2 * t + 1)) << 16;
    }
}
