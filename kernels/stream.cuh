// How a block gets its work. It follows tile_hopper.cuh or tile_warps.cuh.
//
// An *item* is some rows of one head of a matrix of scores. Their operands, the *residents*, stay
// in shared memory. A *step* is some of the item's columns, whose operands pass through a ring of
// *stages*. One warp takes items until there are none left, finds the steps that are not hidden,
// and copies. The others work.

// What is known of each square of SPAN x SPAN scores.
enum { HIDDEN, PARTLY_SEEN, SEEN };
constexpr int SPAN = 128;

struct alignas(16) Step {
    int batch, head, first_row; // the item
    int column_head, first_column;
    bool is_partial, is_last;
    bool is_idle;  // all of the item is hidden, so its one step counts for nothing
    bool is_final; // there is no such item
};

// `Shape` has these constants:
//
//   GROUPS, ROWS, COLUMNS, STAGES, BYTES    of warpgroups that work; of a step; of shared memory
//   HEADS, COLUMN_HEADS                     an item has the columns of one head, or of several
//   SECTION                                 heads whose columns fit in the second-level cache
//   RISES                                   whether later rows are likely to have more work
template <class Shape, class Residents, class Stage>
struct Stream {
    struct Shared {
        Residents residents;
        Stage stages[Shape::STAGES];
        Step steps[Shape::STAGES];
        Barrier full[Shape::STAGES], empty[Shape::STAGES], residents_full, residents_empty;
    };

    Shared &shared = dynamic_shared<Shared, Shape::BYTES>();
    int slot = -1;                      // of the latest step
    unsigned round = 0, item_round = 0; // their parities

    DEVICE void start() {
        if (threadIdx.x <= Shape::STAGES) {
            const bool is_stage = threadIdx.x < Shape::STAGES;
            (is_stage ? shared.full[threadIdx.x] : shared.residents_full).start(33);
            (is_stage ? shared.empty[threadIdx.x] : shared.residents_empty)
                .start(128 * Shape::GROUPS);
        }
        barrier();
    }

    DEVICE void advance() {
        if (++slot == Shape::STAGES)
            slot = 0, round ^= 1;
    }

    // For the workers.

    DEVICE Step next() {
        advance();
        shared.full[slot].wait(round);
        return shared.steps[slot];
    }

    DEVICE Stage &stage(int which) { return shared.stages[which]; }

    // Every thread arrives: racecheck does not let one vouch for its warp's reads.
    DEVICE void release(int which) { shared.empty[which].arrive(); }
    DEVICE void release_residents() { shared.residents_empty.arrive(); }

    DEVICE Residents &wait_for_residents() {
        shared.residents_full.wait(item_round);
        item_round ^= 1;
        return shared.residents;
    }

    // For the warp that copies.

    // The longest items of a section come first.
    static DEVICE Step find_item(int number, int batches, int row_tiles) {
        const int first = number / row_tiles / Shape::SECTION * Shape::SECTION;
        const int heads = minimum<int>(batches * Shape::HEADS - first, Shape::SECTION);
        const int tile = quotient(number - first * row_tiles, heads);
        const int unit = first + rest(number - first * row_tiles, heads);
        return {unit / Shape::HEADS, unit % Shape::HEADS,
                (Shape::RISES ? row_tiles - 1 - tile : tile) * Shape::ROWS};
    }

    // The residents follow the item's first step, which need not wait for the item before to end.
    template <class CopyResidents, class CopyStage>
    DEVICE void send(const Step &step, bool is_first, const CopyResidents &copy_residents,
                     const CopyStage &copy_stage) {
        advance();
        shared.empty[slot].wait(round ^ 1);
        if (threadIdx.x % 32 == 0)
            shared.steps[slot] = step;
        if (!step.is_final)
            copy_stage(shared.stages[slot], step, shared.full[slot]);
        shared.full[slot].arrive_after_copies();
        arrive_as_warp(shared.full[slot]);
        if (!is_first || step.is_final)
            return;
        shared.residents_empty.wait(item_round ^= 1);
        copy_residents(shared.residents, step, shared.residents_full);
        shared.residents_full.arrive_after_copies();
        arrive_as_warp(shared.residents_full);
    }

    // A step is sent once the next has been found, so that the last is known as such.
    template <class Kind, class Send>
    static DEVICE void walk(Step step, int columns, const Kind &kind_of, const Send &send) {
        const int per_head = (columns + Shape::COLUMNS - 1) / Shape::COLUMNS;
        const int count = per_head * maximum<int>(Shape::COLUMN_HEADS / Shape::HEADS, 1);
        const int first_head = step.head * Shape::COLUMN_HEADS / Shape::HEADS;
        bool is_first = true;
        step.is_idle = true;
        step.column_head = first_head;
        for (int first = 0; first < count; first += 32) {
            const int own = minimum<int>(first + threadIdx.x % 32, count - 1);
            const int more = Shape::COLUMN_HEADS > Shape::HEADS ? quotient(own, per_head) : 0;
            const int column = (own - more * per_head) * Shape::COLUMNS;
            const int kind = kind_of(step, first_head + more, column);
            const unsigned partial = ballot(kind == PARTLY_SEEN);
            for (unsigned left = ballot(kind != HIDDEN && first + threadIdx.x % 32 < count); left;
                 left &= left - 1) {
                if (!step.is_idle)
                    send(step, is_first), is_first = false;
                const int lane = lowest_bit(left);
                step.column_head = first_head + shuffle(more, lane);
                step.first_column = shuffle(column, lane);
                step.is_partial = partial >> lane & 1;
                step.is_idle = false;
            }
        }
        step.is_last = true;
        send(step, is_first);
    }

    // `counter` starts at 0, and all blocks share it.
    template <class Kind, class... Copies>
    DEVICE void feed(int *counter, int batches, int rows, int columns, const Kind &kind_of,
                     const Copies &...copies) {
        const int row_tiles = (rows + Shape::ROWS - 1) / Shape::ROWS;
        const auto send_step = [&](const Step &step, bool is_first) {
            send(step, is_first, copies...);
        };
        for (;;) {
            const int number = shuffle(threadIdx.x % 32 ? 0 : count_up(counter), 0);
            if (number >= batches * Shape::HEADS * row_tiles)
                break;
            walk(find_item(number, batches, row_tiles), columns, kind_of, send_step);
        }
        Step end = {};
        end.is_final = true;
        send_step(end, false);
        shared.full[slot].wait(round); // its copies may not outlive it
    }
};
