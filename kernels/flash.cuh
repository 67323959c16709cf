// The main loops of attention that stores no scores: forward, the queries' gradient, a learned
// tensor's, and the keys' and values'. In the last one the rows are keys, and in the others they
// are queries.
//
// The generated code gives these:
//
//   int kind(batch, head, query / SPAN, key / SPAN)
//   seen(score, batch, head, query, key)       what the softmax gets, where all keys are SEEN
//   partial(score, batch, head, query, key)    the same elsewhere
//   float keep(score, batch, head, query, key) what dropout multiplies the weight by
//
// For backward `seen` and `partial` give a Chunk of that value and its slope. A *plain* one gives
// the score itself or minus infinity, so the scale can come after it.
//
// Forward leaves two *statistics* for each query: its greatest score, and the binary logarithm of
// the sum of its weights, in which that score has the weight 1. They are 0 and infinity for a query
// that sees nothing. Backward also gets `shift`, the weighted mean of the weights' gradients.
#include "fragments.cuh"
#include "stream.cuh"

constexpr float LOG2_E = 1.44269504f;

// The kernel fails at its end. With an assertion anywhere, its products would run one at a time.
DEVICE i64 check_index(i64 position, i64 size, bool &has_strayed) {
    has_strayed |= u64(position) >= u64(size);
    return u64(position) < u64(size) ? position : 0;
}

struct Statistics {
    float *top, *log_total, *shift; // each [batch, heads, queries]
};

// Besides a Stream's, `Shape` has T, KEY_SIZE, VALUE_SIZE, PLAIN_SEEN, PLAIN_PARTIAL, and:
//
//   WHOLE_ROWS, WHOLE_COLUMNS    no item or step reaches past the end
//   HAS_PARTIAL                  the two formulas differ
//   IS_UNSAFE                    a query that sees nothing gets NaN, and not 0
//   WANTS_KEYS, WANTS_VALUES     which of those gradients to work out
template <class Shape, class Kind, class Seen, class Partial, class Keep>
struct Flash {
    typedef typename Shape::T T;
    static constexpr int ROWS = Shape::ROWS, COLUMNS = Shape::COLUMNS;
    static constexpr int KEY_SIZE = Shape::KEY_SIZE, VALUE_SIZE = Shape::VALUE_SIZE;
    static constexpr bool BY_KEYS = !Shape::RISES;
    typedef Sums<COLUMNS> Scores;
    typedef Sums<ROUNDED_UP<KEY_SIZE, SUMS_UNIT>> KeySums;
    typedef Sums<ROUNDED_UP<VALUE_SIZE, SUMS_UNIT>> ValueSums;

    // Queries or keys, and the gradient or values.
    template <int COUNT>
    struct Operands {
        Tile<T, COUNT, KEY_SIZE> scored;
        Tile<T, COUNT, VALUE_SIZE> weighed;
    };

    Shape shape;
    int batches, rows, columns;
    float scale;
    int *counter;
    Kind kind;
    Seen seen;
    Partial partial;
    Keep keep;

    DEVICE int row_of(const Step &step, int half) const {
        const int row = step.first_row + Scores::row(half);
        return Shape::WHOLE_ROWS ? row : minimum(row, rows - 1);
    }

    DEVICE bool has_row(const Step &step, int half) const {
        return Shape::WHOLE_ROWS || step.first_row + Scores::row(half) < rows;
    }

    // Where a query's statistics are.
    DEVICE i64 place_of(const Step &step, int query) const {
        return BY_KEYS
                   ? (i64(step.batch) * Shape::COLUMN_HEADS + step.column_head) * columns + query
                   : (i64(step.batch) * Shape::HEADS + step.head) * rows + query;
    }

    template <bool PLAIN, class Formula>
    DEVICE auto evaluate(const Formula &formula, const Step &step, float product, int i) const {
        const int row = row_of(step, Scores::half(i)),
                  given = step.first_column + Scores::column(i);
        const int column = Shape::WHOLE_COLUMNS ? given : minimum(given, columns - 1);
        const float score = PLAIN ? product : product * scale;
        if constexpr (BY_KEYS)
            return formula(score, step.batch, step.column_head, column, row);
        else
            return formula(score, step.batch, step.head, row, column);
    }

    DEVICE float kept(const Step &step, int i) const { return evaluate<true>(keep, step, 0, i); }

    // Calls `drop(i)` for each element past the last column.
    template <class Drop>
    DEVICE void past_the_end(const Step &step, const Drop &drop) const {
        if (Shape::WHOLE_COLUMNS || step.first_column + COLUMNS <= columns)
            return;
        UNROLLED for (int i = 0; i < Scores::COUNT; i++) {
            if (Scores::column(i) >= columns - step.first_column)
                drop(i);
        }
    }

    // An idle step may leave NaNs.
    template <int SIZE, class Result>
    DEVICE void store(const Rows<T> &out, const Step &step, const Result &sums, int half,
                      float factor) const {
        if (!has_row(step, half))
            return;
        T *row = out.at(step.batch, step.head, row_of(step, half));
        UNROLLED for (int i = 2 * half; i < SIZE / 2; i += 4) {
            Factor<T, 4> pair;
            pair.set(0, (step.is_idle ? 0 : sums.at[i]) * factor,
                     (step.is_idle ? 0 : sums.at[i + 1]) * factor);
            *reinterpret_cast<Pack<unsigned, pair.COUNT> *>(row + Scores::column(i)) =
                *reinterpret_cast<Pack<unsigned, pair.COUNT> *>(pair.at);
        }
    }

    template <class Stream, class Worker, class... Copies>
    DEVICE void run(const Worker &worker, const Copies &...copies) const {
        const auto kind_of = [&](const Step &item, int column_head, int column) {
            return BY_KEYS ? kind(item.batch, column_head, column / SPAN, item.first_row / SPAN)
                           : kind(item.batch, item.head, item.first_row / SPAN, column / SPAN);
        };
        Stream stream;
        stream.start();
        take_role<Shape::GROUPS>(
            [&] { stream.feed(counter, batches, rows, columns, kind_of, copies...); },
            [&] {
                for (Step step; !(step = stream.next()).is_final;)
                    worker(stream, step);
            });
    }

    static DEVICE auto copier_of_rows(Source<T> &scored, Source<T> &weighed) {
        return [&](Operands<ROWS> &to, const Step &step, Barrier &barrier) {
            start_copy(to.scored, scored, step.batch, step.head, step.first_row, barrier);
            start_copy(to.weighed, weighed, step.batch, step.head, step.first_row, barrier);
        };
    }

    static DEVICE auto copier_of_columns(Source<T> &scored, Source<T> &weighed) {
        return [&](Operands<COLUMNS> &to, const Step &step, Barrier &barrier) {
            start_copy(to.scored, scored, step.batch, step.column_head, step.first_column, barrier);
            start_copy(to.weighed, weighed, step.batch, step.column_head, step.first_column,
                       barrier);
        };
    }

    // Forward

    struct Softmax {
        float top[2] = {-INFINITE, -INFINITE}, total[2] = {};
        float decay[2]; // of the earlier weights, by the latest step
    };

    // A score may be so large that only an exact difference with the top is right.
    template <bool PLAIN, class Formula>
    DEVICE void weigh(Scores &scores, Softmax &s, const Formula &formula, const Step &step) const {
        UNROLLED for (int i = 0; i < scores.COUNT; i++) {
            scores.at[i] = evaluate<PLAIN>(formula, step, scores.at[i], i);
        }
        past_the_end(step, [&](int i) { scores.at[i] = -INFINITE; });
        float top[2] = {scores.at[0], scores.at[2]}, base[2];
        UNROLLED for (int i = 1; i < scores.COUNT; i++) {
            top[scores.half(i)] = maximum(top[scores.half(i)], scores.at[i]);
        }
        reduce_in_warp<Maximum, 1, 4, 2>(top);
        UNROLLED for (int half = 0; half < 2; half++) {
            top[half] = maximum(s.top[half], PLAIN ? top[half] * scale : top[half]);
            base[half] = top[half] == -INFINITE ? 0 : top[half];
            s.decay[half] = quick_exp2((s.top[half] - base[half]) * LOG2_E);
            s.top[half] = top[half];
            s.total[half] *= s.decay[half];
        }
        UNROLLED for (int i = 0; i < scores.COUNT; i++) {
            float &x = scores.at[i];
            const float own = base[scores.half(i)];
            x = quick_exp2(PLAIN ? fmaf(x, scale * LOG2_E, own * -LOG2_E) : (x - own) * LOG2_E);
            s.total[scores.half(i)] += x;
            x *= kept(step, i);
        }
    }

    DEVICE void weigh(Scores &scores, Softmax &softmax, const Step &step) const {
        if (Shape::HAS_PARTIAL && step.is_partial)
            weigh<Shape::PLAIN_PARTIAL>(scores, softmax, partial, step);
        else
            weigh<Shape::PLAIN_SEEN>(scores, softmax, seen, step);
    }

    DEVICE void store_forward(const Rows<T> &out, const Statistics &statistics, const Step &step,
                              const ValueSums &sums, Softmax &s) const {
        reduce_in_warp<Sum, 1, 4, 2>(s.total);
        UNROLLED for (int half = 0; half < 2; half++) {
            const bool is_blind = step.is_idle || s.total[half] == 0;
            if (out.data)
                store<VALUE_SIZE>(out, step, sums, half,
                                  is_blind ? (Shape::IS_UNSAFE ? NOT_A_NUMBER : 0)
                                           : quick_quotient(1, s.total[half]));
            if (threadIdx.x % 4 || !has_row(step, half))
                continue;
            const i64 place = place_of(step, row_of(step, half));
            if (statistics.top)
                statistics.top[place] = is_blind ? 0 : s.top[half];
            if (statistics.log_total)
                statistics.log_total[place] = is_blind ? INFINITE : log2f(s.total[half]);
        }
    }

    // One step's softmax runs beside the product of the weights before it.
    DEVICE void forward(Source<T> query, Source<T> key, Source<T> value, Statistics statistics,
                        Rows<T> out) const {
        typedef Tile<T, ROWS, KEY_SIZE> Queries;
        const auto worker = [&](auto &stream, Step step) {
            Queries &queries = stream.wait_for_residents();
            Scores scores;
            Factor<T, COLUMNS> weights;
            ValueSums sums = {};
            Softmax softmax;
            start_scores(scores, queries, stream.stage(stream.slot).scored);
            finish<0>(scores);
            if (step.is_last)
                stream.release_residents();
            weigh(scores, softmax, step);
            weights.set(scores);
            while (!step.is_last) {
                const int before = stream.slot;
                step = stream.next();
                start_scores(scores, queries, stream.stage(stream.slot).scored);
                start_adding(sums, weights, stream.stage(before).weighed);
                finish<1>(scores);
                if (step.is_last)
                    stream.release_residents();
                weigh(scores, softmax, step);
                finish<0>(sums, weights);
                stream.release(before);
                UNROLLED for (int i = 0; i < sums.COUNT; i++) sums.at[i] *=
                    softmax.decay[sums.half(i)];
                weights.set(scores);
            }
            start_adding(sums, weights, stream.stage(stream.slot).weighed);
            finish<0>(sums, weights);
            stream.release(stream.slot);
            store_forward(out, statistics, step, sums, softmax);
        };
        const auto copy_queries = [&](Queries &to, const Step &step, Barrier &barrier) {
            start_copy(to, query, step.batch, step.head, step.first_row, barrier);
        };
        run<Stream<Shape, Queries, Operands<COLUMNS>>>(worker, copy_queries,
                                                       copier_of_columns(key, value));
    }

    // Backward

    struct Query {
        float top, log_total;
    };

    // Each product becomes its weight times its slope. A hidden one's slope may be no number.
    template <bool PLAIN, class Formula, class QueryOf>
    DEVICE void weigh_again(Scores &scores, Factor<T, COLUMNS> &weights, const Formula &formula,
                            const QueryOf &query_of, const Step &step) const {
        Scores own;
        UNROLLED for (int i = 0; i < scores.COUNT; i++) {
            const auto both = evaluate<PLAIN>(formula, step, scores.at[i], i);
            const float x = unpack(both, 0);
            const Query query = query_of(i);
            own.at[i] = quick_exp2(
                PLAIN ? fmaf(x, scale * LOG2_E, fmaf(query.top, -LOG2_E, -query.log_total))
                      : fmaf(x - query.top, LOG2_E, -query.log_total));
            const bool is_hidden = IS_SAME<Formula, Partial> && x == -INFINITE;
            scores.at[i] = PLAIN ? own.at[i] : is_hidden ? 0 : own.at[i] * unpack(both, 1);
            own.at[i] *= kept(step, i);
        }
        past_the_end(step, [&](int i) { scores.at[i] = own.at[i] = 0; });
        weights.set(own);
    }

    // Gives the scores' gradients, and leaves the weights.
    template <class QueryOf, class ShiftOf, class Stream>
    DEVICE Scores differentiate(Factor<T, COLUMNS> &weights, const QueryOf &query_of,
                                const ShiftOf &shift_of, Stream &stream, const Step &step) const {
        Operands<ROWS> &residents = stream.shared.residents;
        Scores scores, pulls;
        start_scores(scores, residents.scored, stream.stage(stream.slot).scored);
        start_scores(pulls, residents.weighed, stream.stage(stream.slot).weighed);
        finish<1>(scores);
        if (Shape::HAS_PARTIAL && step.is_partial)
            weigh_again<Shape::PLAIN_PARTIAL>(scores, weights, partial, query_of, step);
        else
            weigh_again<Shape::PLAIN_SEEN>(scores, weights, seen, query_of, step);
        finish<0>(pulls);
        if (step.is_last)
            stream.release_residents();
        UNROLLED for (int i = 0; i < scores.COUNT; i++) scores.at[i] *=
            fmaf(pulls.at[i], kept(step, i), -shift_of(i));
        return scores;
    }

    // Hands `take` the gradients of each step of an item whose rows are queries.
    template <class Stream, class Take>
    DEVICE void walk_keys(Stream &stream, Step step, const Statistics &statistics,
                          const Take &take) const {
        Query queries[2];
        float shifts[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            const i64 place = place_of(step, row_of(step, half));
            queries[half] = {statistics.top[place], statistics.log_total[place]};
            shifts[half] = statistics.shift[place];
        }
        stream.wait_for_residents();
        for (;; step = stream.next()) {
            Factor<T, COLUMNS> weights;
            take(differentiate(
                     weights, [&](int i) { return queries[Scores::half(i)]; },
                     [&](int i) { return shifts[Scores::half(i)]; }, stream, step),
                 step);
            stream.release(stream.slot);
            if (step.is_last)
                break;
        }
    }

    DEVICE void by_queries(Source<T> query, Source<T> key, Source<T> value, Source<T> gradient,
                           Statistics statistics, Rows<T> out) const {
        const auto worker = [&](auto &stream, Step item) {
            KeySums sums = {};
            walk_keys(stream, item, statistics, [&](const Scores &scores, const Step &) {
                Factor<T, COLUMNS> gradients;
                gradients.set(scores);
                start_adding(sums, gradients, stream.stage(stream.slot).scored);
                finish<0>(sums, gradients);
            });
            UNROLLED for (int half = 0; half < 2; half++)
                store<KEY_SIZE>(out, item, sums, half, scale);
        };
        run<Stream<Shape, Operands<ROWS>, Operands<COLUMNS>>>(
            worker, copier_of_rows(query, gradient), copier_of_columns(key, value));
    }

    // The slopes are by an element that the formulas read. `place` says where its gradient is. A
    // thread adds up the shares of one place for as long as it stays the same.
    template <class Place>
    DEVICE void by_learned(Source<T> query, Source<T> key, Source<T> value, Source<T> gradient,
                           Statistics statistics, float *sums, const Place &place) const {
        const auto worker = [&](auto &stream, Step item) {
            i64 places[2] = {};
            float shares[2] = {};
            const auto hand_in = [&](int half) {
                if (shares[half] != 0 && has_row(item, half) && !item.is_idle)
                    add_atomically(sums[places[half]], shares[half]);
                shares[half] = 0;
            };
            walk_keys(stream, item, statistics, [&](const Scores &scores, const Step &step) {
                UNROLLED for (int i = 0; i < scores.COUNT; i++) {
                    const i64 own = evaluate<true>(place, step, 0, i);
                    if (own != places[scores.half(i)])
                        hand_in(scores.half(i));
                    places[scores.half(i)] = own;
                    shares[scores.half(i)] += scores.at[i];
                }
            });
            hand_in(0), hand_in(1);
        };
        run<Stream<Shape, Operands<ROWS>, Operands<COLUMNS>>>(
            worker, copier_of_rows(query, gradient), copier_of_columns(key, value));
    }

    struct QueryStage : Operands<COLUMNS> {
        float top[COLUMNS], log_total[COLUMNS], shift[COLUMNS];
    };

    // It has registers for both results only up to a size of 128.
    DEVICE void by_keys(Source<T> query, Source<T> key, Source<T> value, Source<T> gradient,
                        Statistics statistics, Rows<T> keys_out, Rows<T> values_out) const {
        const auto worker = [&](auto &stream, Step step) {
            KeySums key_sums = {};
            ValueSums value_sums = {};
            stream.wait_for_residents();
            for (;; step = stream.next()) {
                QueryStage &stage = stream.stage(stream.slot);
                Factor<T, COLUMNS> weights, gradients;
                gradients.set(differentiate(
                    weights,
                    [&](int i) {
                        return Query{stage.top[Scores::column(i)],
                                     stage.log_total[Scores::column(i)]};
                    },
                    [&](int i) { return stage.shift[Scores::column(i)]; }, stream, step));
                if constexpr (Shape::WANTS_VALUES)
                    start_adding(value_sums, weights, stage.weighed);
                if constexpr (Shape::WANTS_KEYS)
                    start_adding(key_sums, gradients, stage.scored);
                if constexpr (Shape::WANTS_VALUES)
                    finish<0>(value_sums, weights);
                if constexpr (Shape::WANTS_KEYS)
                    finish<0>(key_sums, gradients);
                stream.release(stream.slot);
                if (step.is_last)
                    break;
            }
            UNROLLED for (int half = 0; half < 2; half++) {
                if constexpr (Shape::WANTS_KEYS)
                    store<KEY_SIZE>(keys_out, step, key_sums, half, scale);
                if constexpr (Shape::WANTS_VALUES)
                    store<VALUE_SIZE>(values_out, step, value_sums, half, 1);
            }
        };
        const auto copy_queries = [&](QueryStage &to, const Step &step, Barrier &barrier) {
            copier_of_columns(query, gradient)(to, step, barrier);
            for (int i = threadIdx.x % 32; i < COLUMNS; i += 32) {
                const i64 place = place_of(step, minimum(step.first_column + i, columns - 1));
                copy_async<4>(to.top + i, statistics.top + place, true);
                copy_async<4>(to.log_total + i, statistics.log_total + place, true);
                copy_async<4>(to.shift + i, statistics.shift + place, true);
            }
        };
        run<Stream<Shape, Operands<ROWS>, QueryStage>>(worker, copier_of_rows(key, value),
                                                       copy_queries);
    }
};

template <class Shape, class Kind, class Seen, class Partial, class Keep>
Flash(Shape, int, int, int, float, int *, Kind, Seen, Partial, Keep)
    -> Flash<Shape, Kind, Seen, Partial, Keep>;
