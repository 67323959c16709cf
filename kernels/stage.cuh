// A row's first packs in shared memory. Any others stay where they are.
#include "async.cuh"
#include "fragments.cuh"

template <class T, int N, int COUNT>
DEVICE void stage_pack(Pack<T, N> (&row)[COUNT], int step, const T *from) {
    constexpr int BYTES = sizeof *row < 16 ? 4 : 16;
    if (step >= COUNT)
        return prefetch(from);
    UNROLLED for (int done = 0; done < sizeof *row; done += BYTES) {
        copy_async<BYTES>(reinterpret_cast<u8 *>(row + step) + done,
                          reinterpret_cast<const u8 *>(from) + done, true);
    }
}

template <class T, int N, int COUNT>
DEVICE Pack<T, N> staged_pack(const Pack<T, N> (&row)[COUNT], int step, const T *from) {
    if (step >= COUNT)
        return load_pack<N>(from, 0, true);
    return row[step];
}
