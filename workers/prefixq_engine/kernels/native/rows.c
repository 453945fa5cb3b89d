// Small operations on each row, which torch would make several passes and calls of.
#include "vectors.h"

#define WORTH_THREADS 32768

// x is [rows][heads][size], with rows `stride` apart. `weight` has `weights` lines, which the heads take in turn.
EXPORT int rms_norm(const float *x, int64_t rows, int64_t stride, int64_t heads, int64_t size, const float *weight,
                    int64_t weights, float epsilon, float *out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * heads * size > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) for (int64_t head = 0; head < heads; head++) {
        const float *restrict from = x + row * stride + head * size, *restrict gain = weight + head % weights * size;
        float *restrict to = out + (row * heads + head) * size, squares = 0;
        _Pragma("omp simd reduction(+ : squares)") for (int64_t d = 0; d < size; d++) squares += from[d] * from[d];
        const float scale = 1 / sqrtf(squares / size + epsilon);
        for (int64_t d = 0; d < size; d++) to[d] = from[d] * scale * gain[d];
    }
    return 0;
}

// Turns the first `pairs` neighbouring pairs of each head, in place. `turns` is [rows][pairs][cosine, sine].
EXPORT int rotate(float *x, int64_t rows, int64_t stride, int64_t heads, int64_t size, const float *turns,
                  int64_t pairs, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * heads * size > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) for (int64_t head = 0; head < heads; head++) {
        float *restrict own = x + row * stride + head * size;
        const float *restrict turn = turns + 2 * row * pairs;
        for (int64_t d = 0; d < 2 * pairs; d += 2) {
            const float a = own[d], b = own[d + 1];
            own[d] = a * turn[d] - b * turn[d + 1], own[d + 1] = a * turn[d + 1] + b * turn[d];
        }
    }
    return 0;
}
