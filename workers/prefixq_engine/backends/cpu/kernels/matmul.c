// Products of float rows with packed matrices.
//
// For quantised weights, the rows are rounded to bytes, unless the processor cannot multiply those.
#include "matmul.h"

#include "functions.h"

#if !defined(DOT_BYTES) && MULTIPLIES_BYTES
#define HAS_UNITS 1
#include "sums16.h"
#else
#define HAS_UNITS 0
#include "sums32.h"
#endif

int take_same_inputs(const Matrix *a, const Matrix *b) {
    return takes_bytes(a) == takes_bytes(b) && (!takes_bytes(a) || round_alike(a, b));
}

int reserve_rounded(const Matrix *m, int64_t rows, Scratch *room, Inputs *in) {
    if (!takes_bytes(m)) return 0;
    const int64_t tiles = CEIL_DIV(rows, TILE);
    const int64_t blocks = tiles * (m->inputs / BLOCK);
    in->rounded = reserve(room, blocks * sizeof(ByteBlock) + tiles * sizeof(float[TILE]));
    if (!in->rounded) return 1;
    in->units = (float *)(in->rounded + blocks);
    return 0;
}

void round_row(const Matrix *m, const Inputs *in, int64_t row, const float *x) {
    round_into(m, x, in->rounded + row / TILE * (m->inputs / BLOCK), row % TILE, in->units + row);
}

// Whether its codes are plain nibbles, which a tile can read from the matrix as they are.
INLINE int has_nibbles(const Matrix *m) {
    return m->low_bits == 4 && !m->high_bits && !m->has_table && !m->has_codebook && m->group == BLOCK;
}

// Whether its codes are bytes that a tile can read from the matrix as they are.
INLINE int has_bytes(const Matrix *m) { return m->low_bits == 8 && m->group == BLOCK && !SIGNED_CODES; }

// sums[rows][PANEL] += the rounded rows from `first` on, times a panel.
static void add_byte_products(const Matrix *m, const uint8_t *panel, const Inputs *in, int64_t first, int rows,
                              float *sums) {
    Chunk chunk;
    // Unpacking pays only if several tiles read the codes. A single tile streams them.
    chunk.streams = rows <= TILE && (has_nibbles(m) || has_bytes(m));
    chunk.keeps_nibbles = chunk.streams && has_nibbles(m);
    const int chunk_bytes = bytes_for(m, CHUNK);
    const int bytes_per_block = CEIL_DIV(chunk_bytes, CEIL_DIV(rows, TILE) * CHUNK / BLOCK);
    const ByteBlock *a = in->rounded + first / TILE * (m->inputs / BLOCK);
    for (int64_t k = 0; k < m->inputs; k += CHUNK) {
        const int inputs = MIN(CHUNK, m->inputs - k);
        const uint8_t *source = panel + k / CHUNK * chunk_bytes;
        unpack_for_bytes(m, source, inputs, &chunk);
        const Prefetch prefetch = {source + chunk_bytes, bytes_per_block};
        multiply_bytes(m, rows, inputs / BLOCK, a + k / BLOCK, &chunk, prefetch, sums);
    }
}

// The same for rows of floats.
static void add_float_products(const Matrix *m, const uint8_t *panel, const Inputs *in, int64_t first, int rows,
                               float *sums) {
    Chunk chunk;
    ALIGNED float room[CHUNK * PANEL];
    const int chunk_bytes = bytes_for(m, CHUNK);
    const int tile_lines = CEIL_DIV(chunk_bytes, 64 * CEIL_DIV(rows, TILE)); // Each tile's part of a chunk.
    for (int64_t k = 0; k < m->inputs; k += CHUNK) {
        const int inputs = MIN(CHUNK, m->inputs - k);
        const uint8_t *source = panel + k / CHUNK * chunk_bytes;
        const uint8_t *next = source + (inputs == CHUNK ? chunk_bytes : bytes_for(m, inputs));
        const float *weights = dequantise(m, source, inputs, &chunk, room);
        for (int row = 0; row < rows; row += TILE) {
            for (int line = 0; line < tile_lines; line++, next += 64) __builtin_prefetch(next, 0, 2);
            const int height = MIN(TILE, rows - row);
            const float *a = in->x + (first + row) * in->stride + k;
            float *c = sums + row * PANEL;
            WITH_HEIGHT(height, float_tile, inputs, a, in->stride, 1, weights, PANEL, c, PANEL, ACCUMULATE)
        }
    }
}

void multiply_panel(const Matrix *m, int64_t panel, const Inputs *in, int64_t first, int rows, float *sums) {
    const int in_units = HAS_UNITS && takes_bytes(m); // Then the bias comes last.
    floats bias[WIDE];
    EACH(v, WIDE) bias[v] = m->bias ? AT(floats, m->bias + panel * PANEL + v * LANES) : splat(0);
    for (int row = 0; row < rows; row++) EACH(v, WIDE)
        AT(floats, sums + row * PANEL + v * LANES) = in_units ? splat(0) : bias[v];
    const uint8_t *weights = m->data + panel * m->panel_bytes;
    if (takes_bytes(m)) add_byte_products(m, weights, in, first, rows, sums);
    else add_float_products(m, weights, in, first, rows, sums);
    for (int row = 0; in_units && row < rows; row++) EACH(v, WIDE) {
        float *cell = sums + row * PANEL + v * LANES;
        AT(floats, cell) = multiply_add(AT(floats, cell), splat(in->units[first + row]), bias[v]);
    }
}

// The arguments of `matmul`, for neighbouring parts that take the same inputs.
typedef struct {
    const Matrix *parts;
    const Matrix *up;
    int64_t part_count;
    Inputs in;
    Inputs up_in;
    int64_t rows;
    int function;
    int combine;
    const float *other; // This and `out` start at the first part's columns.
    float *out;
    int64_t width;      // Of their rows.
} Product;

// Rounds one row, for the parts and for `up`.
static void round_inputs(const Product *product, int64_t row) {
    const Inputs *in = &product->in, *up_in = &product->up_in;
    const float *x = in->x + row * in->stride;
    if (in->rounded) round_row(product->parts, in, row, x);
    if (up_in->rounded && up_in->rounded != in->rounded) round_row(product->up, up_in, row, x);
}

// Writes the results of one panel, counted through all parts, for `height` rows from `first` on.
static void finish_panel(const Product *product, int64_t panel, int64_t first, int height) {
    const Matrix *parts = product->parts, *up = product->up;
    const int function = product->function, combine = product->combine;
    const float *other = product->other;
    float *out = product->out;
    const int64_t width = product->width;
    int64_t p = 0, part_start = 0;
    for (; panel * PANEL >= parts[p].outputs; p++) {
        panel -= CEIL_DIV(parts[p].outputs, PANEL);
        part_start += parts[p].outputs;
    }
    const int64_t corner = first * width + part_start + panel * PANEL;
    const int64_t columns = parts[p].outputs - panel * PANEL; // Those from this panel's first on.
    for (int row = 0; row < height; row++) { // Rows lie too far apart for the processor to guess them.
        __builtin_prefetch(out + corner + row * width, 1, 2);
        if (combine != ALONE) __builtin_prefetch(other + corner + row * width, 0, 2);
    }

    ALIGNED float sums[BAND * PANEL], factors[BAND * PANEL];
    multiply_panel(parts + p, panel, &product->in, first, height, sums);
    if (up) multiply_panel(up + p, panel, &product->up_in, first, height, factors);
    for (int row = 0; row < height; row++) EACH(v, WIDE) {
        const int64_t at = corner + row * width + v * LANES, left = columns - v * LANES;
        floats y = AT(floats, sums + row * PANEL + v * LANES);
        if (function != IDENTITY) y = apply(function, y);
        if (up) y *= AT(floats, factors + row * PANEL + v * LANES);
        if (combine == TIMES) y *= load_some(other + at, left, 0);
        if (combine == PLUS) y += load_some(other + at, left, 0);
        store_some(out + at, left, y);
    }
}

// Returns nonzero if memory ran out.
static int run_product(Product *product, int threads) {
    static _Thread_local Scratch room, up_room;
    const int64_t rows = product->rows;
    if (reserve_rounded(product->parts, rows, &room, &product->in)) return 1;
    if (product->up && take_same_inputs(product->parts, product->up)) product->up_in = product->in;
    else if (product->up && reserve_rounded(product->up, rows, &up_room, &product->up_in)) return 1;
    const int rounds = product->in.rounded || product->up_in.rounded;

    // A task is one panel for a band of rows. A thread takes neighbouring tasks, which keeps the prefetch useful.
    int64_t panels = 0;
    for (int64_t p = 0; p < product->part_count; p++) panels += CEIL_DIV(product->parts[p].outputs, PANEL);
    const int64_t bands = CEIL_DIV(rows, BAND);
    const int64_t band = CEIL_DIV(CEIL_DIV(rows, bands), TILE) * TILE;
    int64_t tasks_together = MAX(1, MIN(16, panels * bands / (12 * threads)));
    // With one tile of rows, the time goes to reading the weights, so each thread reads one unbroken run of them.
    const int one_tile = rows <= TILE;
    if (one_tile) tasks_together = CEIL_DIV(panels, threads);
    if (rounds && one_tile) { // So few rows are not worth a wait for the other threads.
        for (int64_t row = 0; row < rows; row++) round_inputs(product, row);
    }

#pragma omp parallel num_threads(threads)
    {
        if (rounds && !one_tile) {
#pragma omp for schedule(dynamic, TILE)
            for (int64_t row = 0; row < rows; row++) round_inputs(product, row);
        }
#pragma omp for schedule(dynamic, tasks_together) nowait
        for (int64_t task = 0; task < bands * panels; task++) {
            const int64_t first = task / panels * band;
            finish_panel(product, task % panels, first, MIN(band, rows - first));
        }
    }
    return 0;
}

// How many of the parts take the same inputs as the first, and so do their `up` parts.
static int64_t count_alike(const Matrix *parts, const Matrix *up, int64_t part_count) {
    int64_t count = 1;
    while (count < part_count && take_same_inputs(parts, parts + count) && (!up || take_same_inputs(up, up + count)))
        count++;
    return count;
}

int matmul(const Matrix *parts, const Matrix *up, int64_t part_count, const float *x, int64_t rows, int64_t stride,
           int function, int combine, const float *other, float *out, int threads) {
    if (rows == 0) return 0;
    int64_t width = 0;
    for (int64_t p = 0; p < part_count; p++) width += parts[p].outputs;
    for (int64_t p = 0, column = 0; p < part_count;) {
        const Matrix *own_up = up ? up + p : 0;
        Product product = {
            .parts = parts + p,
            .up = own_up,
            .part_count = count_alike(parts + p, own_up, part_count - p),
            .in = {x, stride},
            .up_in = {x, stride},
            .rows = rows,
            .function = function,
            .combine = combine,
            .other = other ? other + column : 0,
            .out = out + column,
            .width = width,
        };
        if (run_product(&product, threads)) return 1;
        for (const int64_t stop = p + product.part_count; p < stop; p++) column += parts[p].outputs;
    }
    return 0;
}

void read_rows(const Matrix *m, const int64_t *rows, int64_t count, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (count > 8)
    for (int64_t at = 0; at < count; at++) {
        Chunk chunk;
        ALIGNED float room[CHUNK * PANEL];
        const uint8_t *panel = m->data + rows[at] / PANEL * m->panel_bytes;
        for (int64_t k = 0; k < m->inputs; k += CHUNK) {
            const int inputs = MIN(CHUNK, m->inputs - k);
            const float *weights = dequantise(m, panel + bytes_for(m, k), inputs, &chunk, room);
            for (int j = 0; j < inputs; j++) out[at * m->inputs + k + j] = weights[j * PANEL + rows[at] % PANEL];
        }
    }
}
