// The innermost product: a few rows by PANEL columns, whose sums stay in registers.
#pragma once
#include "vectors.h"

#if LANES == 16
#define TILE 8 // The rows of a tile: as many as the registers hold.
#elif LANES == 8 || defined(__aarch64__)
#define TILE 6
#else
#define TILE 3
#endif

// Calls function(rows, ...) with `rows` as a constant from 1 to TILE, so that each height is compiled by itself.
#define HEIGHT(n, function, ...) case n: if (n <= TILE) function(MIN(n, TILE), __VA_ARGS__); break;
#define WITH_HEIGHT(rows, ...)                                                                      \
    switch (rows) {                                                                                 \
        HEIGHT(1, __VA_ARGS__) HEIGHT(2, __VA_ARGS__) HEIGHT(3, __VA_ARGS__) HEIGHT(4, __VA_ARGS__) \
        HEIGHT(5, __VA_ARGS__) HEIGHT(6, __VA_ARGS__) HEIGHT(7, __VA_ARGS__) HEIGHT(8, __VA_ARGS__) \
    }

enum { OVERWRITE, ACCUMULATE };

// C[rows][PANEL] = A[rows][depth] B[depth][PANEL], or C += the same. Each sum takes its terms in order, one at a time.
// The `_row` and `_step` arguments are the distances from one row to the next, and from one depth to the next.
INLINE void float_tile(const int rows, int64_t depth, const float *a, int64_t a_row, int64_t a_step, const float *b,
                       int64_t b_step, float *c, int64_t c_row, const int mode) {
    floats sums[TILE][WIDE];
    EACH(r, rows) EACH(v, WIDE) sums[r][v] = mode == ACCUMULATE ? AT(floats, c + r * c_row + v * LANES) : splat(0);
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++, a += a_step, b += b_step) {
        floats column[WIDE];
        EACH(v, WIDE) {
            column[v] = AT(floats, b + v * LANES);
            PIN(column[v]);
        }
        EACH(r, rows) EACH(v, WIDE) sums[r][v] = multiply_add(splat(a[r * a_row]), column[v], sums[r][v]);
    }
    EACH(r, rows) EACH(v, WIDE) AT(floats, c + r * c_row + v * LANES) = sums[r][v];
}
