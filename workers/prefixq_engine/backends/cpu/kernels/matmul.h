// The two halves of a product, for the kernels that multiply: preparing the rows, and taking them through one panel.
#pragma once
#include "scratch.h"
#include "tile.h"

#define INTERNAL __attribute__((visibility("hidden")))
#define BAND (12 * TILE) // The rows for which a chunk is unpacked once.

// Rows in the form in which a matrix multiplies them.
typedef struct {
    const float *x;
    int64_t stride;
    struct ByteBlock *rounded; // [tiles][blocks]. These two are null unless the matrix takes bytes.
    float *units;              // [tiles][TILE], for the 16-bit sums alone.
} Inputs;

INLINE int takes_bytes(const Matrix *m) { return m->low_bits <= 8 && MULTIPLIES_BYTES; }

// Whether inputs that were prepared for one of the matrices serve the other too.
INTERNAL int take_same_inputs(const Matrix *a, const Matrix *b);

// Gives `in` room for so many rounded rows, if the matrix takes bytes. Returns nonzero if memory ran out.
INTERNAL int reserve_rounded(const Matrix *m, int64_t rows, Scratch *room, Inputs *in);

// Rounds x, one row of the inputs, into its place in `in`.
INTERNAL void round_row(const Matrix *m, const Inputs *in, int64_t row, const float *x);

// sums[rows][PANEL] = the rows from `first` on, times one panel, plus its bias. `first` is the start of a tile.
INTERNAL void multiply_panel(const Matrix *m, int64_t panel, const Inputs *in, int64_t first, int rows, float *sums);
