// From logits to probabilities and rankings, for logprobs, sampling and the routing of experts.
#include "functions.h"

void sum_rows(const float *x, int64_t rows, int64_t size, float *out) {
    for (int64_t row = 0; row < rows; row++) out[row] = sum_of(x + row * size, size);
}

void log_softmax(const float *x, int64_t rows, int64_t size, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * size > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * size;
        float *to = out + row * size;
        floats maxima = splat(-INFINITY);
        for (int64_t d = 0; d < size; d += LANES) maxima = greater(load_some(from + d, size - d, -INFINITY), maxima);
        const float maximum = largest(maxima);

        // Each part's sum is added in a double, so that a large vocabulary loses no precision.
        double total = 0;
        for (int64_t start = 0; start < size; start += 1024) {
            const int64_t stop = MIN(size, start + 1024);
            for (int64_t d = start; d < stop; d += LANES)
                store_some(to + d, stop - d, exp_of(load_some(from + d, stop - d, maximum) - maximum));
            total += sum_of(to + start, stop - start);
        }
        const float log_total = log_of(total);
        for (int64_t d = 0; d < size; d++) to[d] = from[d] - maximum - log_total;
    }
}

void top_k(const float *x, int64_t rows, int64_t size, int64_t k, float *values, int64_t *indices, int threads) {
    if (k == 0) return;
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * size > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        float *best = values + row * k;
        int64_t *best_at = indices + row * k;
        for (int64_t index = 0; index < size; index++) {
            const float value = x[row * size + index];
            if (index >= k && !(value > best[k - 1])) continue;
            int64_t rank = MIN(index, k - 1);
            for (; rank > 0 && value > best[rank - 1]; rank--) {
                best[rank] = best[rank - 1];
                best_at[rank] = best_at[rank - 1];
            }
            best[rank] = value;
            best_at[rank] = index;
        }
    }
}
