// The gated delta rule of `delta_rule.py`, row by row. A state's columns don't depend on each other, so a task takes a
// strip of them through all of a step's stages, in their order, while the strip stays in the first-level cache.
#include "vectors.h"

#define STRIP (4 * LANES)
#define FAINTEST -40.0f

typedef struct { int64_t first_row, rows, source, target; } Stage;

// One pass writes the row before, decays, and reads with this row's key and query.
INLINE void pass(float *state, int64_t size, const float *last_key, const floats *update, float kept, const float *key,
                 const float *query, floats *recalled, floats *read) {
    EACH(v, 4) recalled[v] = read[v] = splat(0);
    for (int64_t d = 0; d < size; d++) EACH(v, 4) {
        float *at = state + d * STRIP + v * LANES;
        floats cell = AT(floats, at) = (AT(floats, at) + update[v] * last_key[d]) * kept;
        recalled[v] += cell * key[d], read[v] += cell * query[d];
    }
}

INLINE void copy_strip(float *target, const float *source, int64_t columns) {
    if (columns == STRIP) memcpy(target, source, sizeof(float[STRIP]));
    else memcpy(target, source, columns * sizeof(float));
}

// Queries and keys are [rows][heads][key size], and values [rows][heads][value size], each with its own row stride.
// `states` is the pool, [slots][heads][key size][value size]. Returns nonzero if memory ran out.
EXPORT int delta_rule(const float *queries, int64_t query_stride, const float *keys, int64_t key_stride,
                      const float *values, int64_t value_stride, const float *decay, const float *strength,
                      int64_t heads, int64_t key_size, int64_t value_size, float *states, const Stage *stages,
                      int64_t count, float *out, int64_t threads) {
    const int64_t strips = COVER(value_size, STRIP);
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic, heads >= 4 * threads ? strips : 1)
    for (int64_t task = 0; task < heads * strips; task++) {
        static _Thread_local Scratch scratch;
        float *state = reserve(&scratch, sizeof(float) * key_size * STRIP);
        if (!state) { failed = 1; continue; }
#ifdef __SSE2__
        const unsigned control = _mm_getcsr();
        _mm_setcsr(control | 0x8040); // A state that has faded must not be slow.
#endif
        const int64_t head = task / strips, column = task % strips * STRIP, columns = MIN(STRIP, value_size - column);
        memset(state, 0, sizeof(float) * key_size * STRIP);
        for (const Stage *stage = stages; stage < stages + count; stage++) {
            const float *source = states + (stage->source * heads + head) * key_size * value_size + column;
            float *target = states + (stage->target * heads + head) * key_size * value_size + column;
            for (int64_t d = 0; d < key_size; d++) {
                if (columns < STRIP) memset(state + d * STRIP, 0, sizeof(float[STRIP]));
                copy_strip(state + d * STRIP, source + d * value_size, columns);
            }
            floats update[4] = {{0}}, recalled[4], read[4];
            const float *last_key = keys + stage->first_row * key_stride + head * key_size;
            for (int64_t row = stage->first_row; row < stage->first_row + stage->rows; row++) {
                const float *key = keys + row * key_stride + head * key_size;
                const float *query = queries + row * query_stride + head * key_size;
                float value[STRIP] = {0}, overlap = 0;
                copy_strip(value, values + row * value_stride + head * value_size + column, columns);
                _Pragma("omp simd reduction(+ : overlap)") for (int64_t d = 0; d < key_size; d++) overlap += key[d] * query[d];
                const float kept = expf(MAX(FAINTEST, decay[row * heads + head]));
                pass(state, key_size, last_key, update, kept, key, query, recalled, read);
                EACH(v, 4) {
                    update[v] = (AT(floats, value + v * LANES) - recalled[v]) * strength[row * heads + head];
                    AT(floats, value + v * LANES) = read[v] + update[v] * overlap;
                }
                copy_strip(out + (row * heads + head) * value_size + column, value, columns);
                last_key = key;
            }
            for (int64_t d = 0; d < key_size; d++) {
                EACH(v, 4) AT(floats, state + d * STRIP + v * LANES) += update[v] * last_key[d];
                copy_strip(target + d * value_size, state + d * STRIP, columns);
            }
        }
#ifdef __SSE2__
        _mm_setcsr(control);
#endif
    }
    return failed;
}
