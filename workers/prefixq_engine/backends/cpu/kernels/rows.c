// Small operations on each row: activations, norms and RoPE.
#include "functions.h"

void activate(const float *x, int64_t rows, int64_t stride, int64_t size, int function, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * size > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) for (int64_t d = 0; d < size; d += LANES) {
        const floats own = load_some(x + row * stride + d, size - d, 0);
        store_some(out + row * size + d, size - d, apply(function, own));
    }
}

void norm(const float *x, int64_t rows, int64_t stride, int64_t heads, int64_t size, const float *weight,
          int64_t lines, float epsilon, int centred, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * heads * size > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) for (int64_t head = 0; head < heads; head++) {
        const float *from = x + row * stride + head * size;
        const float *gain = weight + head % lines * size;
        float *to = out + (row * heads + head) * size;
        if (centred) {
            const float mean = sum_of(from, size) / size;
            for (int64_t d = 0; d < size; d++) to[d] = from[d] - mean;
            from = to;
        }
        const float scale = 1 / sqrtf(dot(from, from, size) / size + epsilon);
        for (int64_t d = 0; d < size; d += LANES)
            store_some(to + d, size - d, load_some(from + d, size - d, 0) * scale * load_some(gain + d, size - d, 0));
    }
}

// Taylor series in doubles, around the nearest multiple of pi.
void cos_sin(const float *angles, int64_t count, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS / 16)
    for (int64_t i = 0; i < count; i++) {
        const int32_t half_turns = angles[i] * M_1_PI + (angles[i] < 0 ? -0.5 : 0.5);
        const double angle = angles[i] - half_turns * M_PI;
        double cosine = 1, sine = 1;
        EACH(step, 7) {
            const int n = 14 - 2 * step;
            cosine = 1 - cosine * (angle * angle * (1.0 / (n * (n - 1))));
            sine = 1 - sine * (angle * angle * (1.0 / (n * (n + 1))));
        }
        const double sign = 1 - 2 * (half_turns & 1);
        out[2 * i] = sign * cosine;
        out[2 * i + 1] = sign * sine * angle;
    }
}

void rotate(float *x, int64_t rows, int64_t stride, int64_t heads, int64_t size, const float *rotations,
            int64_t pairs, int threads) {
    ints even;
    EACH(lane, LANES) even[lane] = lane % 2 ? 0 : -1;
#pragma omp parallel for num_threads(threads) if (rows * heads * size > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) for (int64_t d = 0; d < 2 * pairs; d += LANES) {
        const int64_t left = 2 * pairs - d;
        const floats rotation = load_some(rotations + row * 2 * pairs + d, left, 0);
        const floats cosines = choose(even, rotation, swap_pairs(rotation));
        const floats sines = choose(even, -swap_pairs(rotation), rotation);
        for (int64_t head = 0; head < heads; head++) {
            float *own = x + row * stride + head * size + d;
            const floats before = load_some(own, left, 0);
            store_some(own, left, multiply_add(before, cosines, swap_pairs(before) * sines));
        }
    }
}
