// The convolution, the gated delta rule and the selective scan, row by row.
//
// Channels don't depend on each other, and nor do a state's columns. So a task takes a strip of them through all of a
// step's stages, in their order, while the strip stays in the first-level cache. A row's arithmetic is the same
// whether or not a stage ends before it.
#include "functions.h"
#include "scratch.h"

#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * LANES)
#define LINE 16 // The floats in a cache line.
#define CHANNEL_STRIP 256
#define LEAST_DECAY -40.0f

// A stage's input at `row`, counted from its first. The rows before that are the end of its `tail`.
INLINE const float *input_at(int64_t row, const float *x, int64_t stride, const float *tail_end, int64_t channels) {
    return row < 0 ? tail_end + row * channels : x + row * stride;
}

void convolve(const Stage *stages, int64_t stage_count, const float *x, int64_t stride, int64_t channels,
              const float *weights, int64_t taps, float *tails, float *out, int threads) {
    const int64_t tail = taps - 1;
#pragma omp parallel for num_threads(threads)
    for (int64_t start = 0; start < channels; start += CHANNEL_STRIP) {
        const int64_t stop = MIN(channels, start + CHANNEL_STRIP);
        for (const Stage *stage = stages; stage < stages + stage_count; stage++) {
            const float *own = x + stage->first_row * stride;
            const float *tail_end = tails + (stage->source + 1) * tail * channels;
            for (int64_t row = 0; row < stage->rows; row++) for (int64_t c = start; c < stop; c += LANES) {
                floats sum = splat(0);
                for (int64_t tap = 0; tap < taps; tap++) {
                    const float *input = input_at(row - tail + tap, own, stride, tail_end, channels);
                    const floats weight = load_some(weights + tap * channels + c, stop - c, 0);
                    sum = multiply_add(load_some(input + c, stop - c, 0), weight, sum);
                }
                store_some(out + (stage->first_row + row) * channels + c, stop - c, sum);
            }
            // The target may be the source. Lines only move towards the start, so none is overwritten too early.
            for (int64_t line = 0; line < tail; line++) {
                const float *input = input_at(stage->rows - tail + line, own, stride, tail_end, channels);
                memcpy(tails + (stage->target * tail + line) * channels + start, input + start,
                       (stop - start) * sizeof(float));
            }
        }
    }
}

// A row's write to the state, state += key update, which is put off until the next row's pass.
typedef struct {
    const float *key;
    floats update[STRIP_VECTORS];
} Write;

INLINE floats written(const float *state, const Write *write, int64_t d, int v) {
    return multiply_add(write->update[v], splat(write->key[d]), AT(floats, state + d * STRIP + v * LANES));
}

// One pass over the state, [size][STRIP]: does the last row's write, decays, and reads with this row's key and query.
// If it `prefetches`, it also asks for as many floats from `upcoming` on.
INLINE void pass(float *state, int64_t size, const Write *write, floats kept, const float *key, const float *query,
                 floats *by_key, floats *by_query, const int prefetches, const float *upcoming) {
    EACH(v, STRIP_VECTORS) by_key[v] = by_query[v] = splat(0);
    for (int64_t d = 0; d < size; d++) {
        if (prefetches) EACH(line, STRIP / LINE) __builtin_prefetch(upcoming + d * STRIP + line * LINE, 0, 2);
        floats cells[STRIP_VECTORS]; // They are stored last, or the compiler would load the keys again after each.
        EACH(v, STRIP_VECTORS) cells[v] = written(state, write, d, v) * kept;
        EACH(v, STRIP_VECTORS) by_key[v] = multiply_add(cells[v], splat(key[d]), by_key[v]);
        EACH(v, STRIP_VECTORS) by_query[v] = multiply_add(cells[v], splat(query[d]), by_query[v]);
        EACH(v, STRIP_VECTORS) AT(floats, state + d * STRIP + v * LANES) = cells[v];
    }
}

// One head's part of the arguments of `delta_rule`. Each pointer is to the step's first row.
typedef struct {
    const float *queries;
    const float *keys;
    const float *values;
    const float *decay;
    const float *strength;
    float *out;
    int64_t query_stride;
    int64_t key_stride;
    int64_t value_stride;
    int64_t heads;
    int64_t key_size;
    int64_t value_size;
} Head;

INLINE void prefetch_floats(const float *x, int64_t count) {
    for (int64_t at = 0; at < count; at += LINE) __builtin_prefetch(x + at);
}

// A head's rows lie too far apart for the processor to guess them.
INLINE void prefetch_row(const Head *head, int64_t row, int64_t column) {
    prefetch_floats(head->keys + row * head->key_stride, head->key_size);
    prefetch_floats(head->queries + row * head->query_stride, head->key_size);
    prefetch_floats(head->values + row * head->value_stride + column, STRIP);
    prefetch_floats(head->out + row * head->heads * head->value_size + column, STRIP);
    prefetch_floats(head->decay + row * head->heads, 1);
    prefetch_floats(head->strength + row * head->heads, 1);
}

// Takes the strip from `column` on through a stage, from the head's state `source` to `target`. `state` is room for
// the strip. `columns` are those from its first on. As many floats as a strip has are prefetched from `upcoming`.
INLINE void delta_strip(const Head *head, const Stage *stage, int64_t column, int64_t columns, const float *source,
                        float *target, const float *upcoming, float *state) {
    const int64_t key_size = head->key_size;
    const int64_t value_size = head->value_size;
    for (int64_t d = 0; d < key_size; d++) EACH(v, STRIP_VECTORS)
        AT(floats, state + d * STRIP + v * LANES) =
            load_some(source + d * value_size + column + v * LANES, columns - v * LANES, 0);

    const int64_t last_row = stage->first_row + stage->rows - 1;
    Write write = {.key = head->keys + stage->first_row * head->key_stride}; // It adds nothing.
    for (int64_t row = stage->first_row; row <= last_row; row++) {
        prefetch_row(head, row + 1, column);
        const float *key = head->keys + row * head->key_stride;
        const float *query = head->queries + row * head->query_stride;
        const float *value = head->values + row * head->value_stride + column;
        float *result = head->out + row * head->heads * value_size + column;
        const floats kept = exp_of(greater(splat(LEAST_DECAY), splat(head->decay[row * head->heads])));
        floats by_key[STRIP_VECTORS], by_query[STRIP_VECTORS];
        if (row == last_row) pass(state, key_size, &write, kept, key, query, by_key, by_query, 1, upcoming);
        else pass(state, key_size, &write, kept, key, query, by_key, by_query, 0, 0);
        const floats overlap = splat(dot(key, query, key_size));
        write.key = key;
        EACH(v, STRIP_VECTORS) {
            const floats wanted = load_some(value + v * LANES, columns - v * LANES, 0);
            write.update[v] = (wanted - by_key[v]) * head->strength[row * head->heads];
            const floats read = multiply_add(write.update[v], overlap, by_query[v]);
            store_some(result + v * LANES, columns - v * LANES, read);
        }
    }

    for (int64_t d = 0; d < key_size; d++) EACH(v, STRIP_VECTORS)
        store_some(target + d * value_size + column + v * LANES, columns - v * LANES, written(state, &write, d, v));
}

int delta_rule(const Stage *stages, int64_t stage_count, const float *queries, int64_t query_stride,
               const float *keys, int64_t key_stride, const float *values, int64_t value_stride, const float *decay,
               const float *strength, int64_t heads, int64_t key_size, int64_t value_size, float *states, float *out,
               int threads) {
    // A task is a whole head if there are enough of them, since its state is then read from memory in one run.
    const int64_t task_columns = heads >= 4 * threads ? value_size : STRIP;
    const int64_t tasks_of_head = CEIL_DIV(value_size, task_columns);
    const int64_t head_size = key_size * value_size;
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < heads * tasks_of_head; task++) {
        static _Thread_local Scratch scratch;
        float *state = reserve(&scratch, key_size * sizeof(float[STRIP]));
        if (!state) {
            failed = 1;
            continue;
        }
        const int64_t h = task / tasks_of_head;
        const int64_t start = task % tasks_of_head * task_columns;
        const Head head = {
            .queries = queries + h * key_size,
            .keys = keys + h * key_size,
            .values = values + h * value_size,
            .decay = decay + h,
            .strength = strength + h,
            .out = out + h * value_size,
            .query_stride = query_stride,
            .key_stride = key_stride,
            .value_stride = value_stride,
            .heads = heads,
            .key_size = key_size,
            .value_size = value_size,
        };
        const unsigned mode = flush_denormals(); // A state that has faded must not be slow.

        for (int64_t s = 0; s < stage_count; s++) {
            const float *source = states + (stages[s].source * heads + h) * head_size;
            float *target = states + (stages[s].target * heads + h) * head_size;
            const float *next_source = states + (stages[MIN(s + 1, stage_count - 1)].source * heads + h) * head_size;
            for (int64_t column = start; column < start + task_columns; column += STRIP) {
                const int64_t columns = value_size - column;
                const float *upcoming = next_source + column * key_size;
                if (columns >= STRIP) // With a constant, the compiler leaves out the checks for the strip's end.
                    delta_strip(&head, stages + s, column, STRIP, source, target, upcoming, state);
                else
                    delta_strip(&head, stages + s, column, columns, source, target, upcoming, state);
            }
        }
        restore_denormals(mode);
    }
    return failed;
}

// One row's pass over a strip of a state, whose lines lie `stride` apart: decays, writes, and reads with the query.
// `columns` are those from the strip's first on. `target` may be `source`.
INLINE void scan_row(const float *source, float *target, int64_t size, int64_t stride, int64_t columns, floats kept,
                     const float *key, const float *query, const float *value, float strength, float *result) {
    floats update[STRIP_VECTORS], read[STRIP_VECTORS];
    EACH(v, STRIP_VECTORS) {
        update[v] = load_some(value + v * LANES, columns - v * LANES, 0) * strength;
        read[v] = splat(0);
    }
    for (int64_t d = 0; d < size; d++) EACH(v, STRIP_VECTORS) {
        const int64_t at = d * stride + v * LANES;
        const floats decayed = load_some(source + at, columns - v * LANES, 0) * kept;
        const floats cell = multiply_add(update[v], splat(key[d]), decayed);
        store_some(target + at, columns - v * LANES, cell);
        read[v] = multiply_add(cell, splat(query[d]), read[v]);
    }
    EACH(v, STRIP_VECTORS) store_some(result + v * LANES, columns - v * LANES, read[v]);
}

void selective_scan(const Stage *stages, int64_t stage_count, const float *queries, int64_t query_stride,
                    const float *keys, int64_t key_stride, const float *values, int64_t value_stride,
                    const float *decay, const float *strength, int64_t groups, int64_t heads, int64_t key_size,
                    int64_t value_size, float *states, float *out, int threads) {
    const int64_t strips = CEIL_DIV(value_size, STRIP);
    const int64_t slot_size = heads * key_size * value_size;
#pragma omp parallel for num_threads(threads) schedule(dynamic, heads >= 4 * threads ? strips : 1)
    for (int64_t task = 0; task < heads * strips; task++) {
        const int64_t head = task / strips;
        const int64_t group = head / (heads / groups);
        const int64_t column = task % strips * STRIP;
        const int64_t columns = value_size - column;
        float *strip = states + head * key_size * value_size + column; // In the first slot.
        const unsigned mode = flush_denormals();

        for (const Stage *stage = stages; stage < stages + stage_count; stage++) {
            const float *source = strip + stage->source * slot_size;
            float *target = strip + stage->target * slot_size;
            for (int64_t row = stage->first_row; row < stage->first_row + stage->rows; row++) {
                const float *key = keys + row * key_stride + group * key_size;
                const float *query = queries + row * query_stride + group * key_size;
                const float *value = values + row * value_stride + head * value_size + column;
                float *result = out + (row * heads + head) * value_size + column;
                const floats kept = exp_of(greater(splat(LEAST_DECAY), splat(decay[row * heads + head])));
                const float own = strength[row * heads + head];
                if (columns >= STRIP) // With a constant, the compiler leaves out the checks for the strip's end.
                    scan_row(source, target, key_size, value_size, STRIP, kept, key, query, value, own, result);
                else
                    scan_row(source, target, key_size, value_size, columns, kept, key, query, value, own, result);
                source = target;
            }
        }
        restore_denormals(mode);
    }
}
