// The two halves of a product, for the kernels that multiply: rounding the rows, and taking them through one panel.
#pragma once
#include "panels.h"
#include "tile.h"

#define INTERNAL __attribute__((visibility("hidden")))
#define BAND (12 * TILE) // The rows for which a chunk is unpacked once.

#ifdef DOT_BYTES
#define NARROW_SUMS 0
#else
#define NARROW_SUMS 1
#endif

// One block of a tile's rows, rounded to bytes.
typedef struct {
    int8_t x[TILE][BLOCK];
    float scales[TILE];
    float sums[3][TILE]; // Of the rounded values: the whole block's, then each half's.
} ByteBlock;

typedef struct {
    const float *x;
    int64_t stride;
    int64_t blocks;       // Of a row.
    int bounds_pairs;     // Whether a block's scale also bounds the sums of neighbours.
    ByteBlock *quantised; // [tiles][blocks], or null if no matrix takes bytes.
} Inputs;

INLINE int takes_bytes(const Matrix *m) { return m->low_bits <= 8 && MULTIPLIES_BYTES; }
INLINE int may_overflow(const Matrix *m) { return NARROW_SUMS && m->largest_code * 127 * m->group / 2 > INT16_MAX; }

// Rounds x, one row of the inputs, into its place in `in->quantised`.
INTERNAL void quantise_row(const Inputs *in, int64_t row, const float *x);

// sums[rows][PANEL] = the rows from `first` on, times one panel, plus its bias. `first` is the start of a tile.
INTERNAL void multiply_panel(const Matrix *m, int64_t panel, const Inputs *in, int64_t first, int rows, float *sums);
