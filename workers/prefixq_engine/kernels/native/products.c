// Products of float rows with packed matrices. A row's result never depends on the other rows.
//
// For quantised weights, activations are rounded to bytes in blocks of 32, unless the processor cannot multiply those.
// Without VNNI, byte products are summed in 16 bits. Where that could overflow, a block's scale also keeps the sum of
// each two neighbours within 128. That costs a third of a bit, and halves the instructions that llama.cpp needs.
#include "panels.h"

#define BAND (12 * TILE) // The rows for which a chunk is unpacked once.

enum { PLAIN, SILU, GELU };
enum { ALONE, TIMES, PLUS };

// One block of a tile's rows. `sums` are of the rounded values: the whole block's, then each half's.
typedef struct { int8_t x[TILE][BLOCK]; float scales[TILE], sums[3][TILE]; } ByteBlock;

typedef struct {
    const float *x;
    int64_t stride, blocks, bounds_pairs;
    ByteBlock *bytes;
} Inputs;

INLINE int takes_bytes(const Matrix *m) { return m->low_bits <= 8 && LANES > 4; }

INLINE int may_overflow(const Matrix *m) {
#ifdef DOT_BYTES
    return 0;
#else
    return m->largest_code * 127 * m->group / 2 > INT16_MAX;
#endif
}

static void round_row(const Inputs *in, int64_t row) {
    const int r = row % TILE;
    const float *x = in->x + row * in->stride;
    for (ByteBlock *block = in->bytes + row / TILE * in->blocks, *last = block + in->blocks; block < last; block++) {
        floats own[BLOCK / LANES], most = splat(1e-30f), sums[2] = {{0}};
        ints whole[BLOCK / LANES];
        EACH(v, BLOCK / LANES) {
            own[v] = AT(floats, x + v * LANES);
            most = greater(most, magnitude(own[v]));
            if (in->bounds_pairs) most = greater(most, magnitude(own[v] + neighbours(own[v])));
        }
        const float scale = block->scales[r] = largest(most) * (1.0f / 127), inverse = 1 / scale;
        EACH(v, BLOCK / LANES) { // A value that is no number spoils the sums, and through them the row.
            const floats shifted = own[v] * inverse + ROUNDER;
            whole[v] = (ints)shifted - (ints)splat(ROUNDER), sums[v * LANES / 16] += shifted - ROUNDER;
        }
        to_bytes(block->x[r], whole);
        EACH(half, 2) block->sums[1 + half][r] = total(sums[half]) * scale;
        block->sums[0][r] = block->sums[1][r] + block->sums[2][r];
        x += BLOCK;
    }
}

// If `narrow`, a whole group's products are summed in 16 bits.
INLINE void byte_tile(const int rows, const int group, const int narrow, int blocks, const ByteBlock *a,
                      const Chunk *chunk, float *c) {
    for (int block = 0; block < blocks; block++, a++) EACH(part, BLOCK / group) {
        const uint8_t *codes = chunk->codes[block];
        ints sums[TILE][WIDE];
        EACH(step, group / 4) {
            const int quad = part * group / 4 + step;
            ints column[WIDE];
            EACH(v, WIDE) { column[v] = AT(ints, codes + 4 * (quad * PANEL + v * LANES)); PIN(column[v]); }
            EACH(r, rows) {
                const ints x = splat_bits(a->x[r] + 4 * quad);
                EACH(v, WIDE) {
                    if (narrow) sums[r][v] = step ? add_pairs(sums[r][v], column[v], x) : (ints)pair_bytes(column[v], x);
#ifndef DOT_BYTES
                    else if (!step) sums[r][v] = pair_words((ints)pair_bytes(column[v], x), ONE_WORDS);
#endif
                    else sums[r][v] = dot_bytes(step ? sums[r][v] : (ints){0}, column[v], x);
                    PIN(sums[r][v]);
                }
            }
        }
        floats scales[WIDE];
        EACH(v, WIDE) scales[v] = AT(floats, chunk->scales[block * (BLOCK / group) + part] + v * LANES);
        __asm__("" : "+r"(c)); // Or the compiler keeps a second copy of the tile, and stores everything twice.
        EACH(r, rows) {
            const float own = a->scales[r];
            EACH(v, WIDE) AT(floats, c + r * PANEL + v * LANES) +=
                AS(floats, narrow ? pair_words(sums[r][v], ONE_WORDS) : sums[r][v]) * (scales[v] * own);
        }
    }
}

INLINE void subtract_offsets(const int rows, int group, int blocks, const ByteBlock *a, const Chunk *chunk, float *c) {
    floats sums[TILE][WIDE];
    EACH(r, rows) EACH(v, WIDE) sums[r][v] = AT(floats, c + r * PANEL + v * LANES);
    for (int g = 0, halved = group < BLOCK; g < blocks << halved; g++) {
        const float *of_rows = a[g >> halved].sums[halved + (g & halved)];
        EACH(r, rows) EACH(v, WIDE) sums[r][v] -= AT(floats, chunk->offsets[g] + v * LANES) * of_rows[r];
    }
    EACH(r, rows) EACH(v, WIDE) AT(floats, c + r * PANEL + v * LANES) = sums[r][v];
}

static void multiply_bytes(const Matrix *m, int rows, int blocks, const ByteBlock *a, const Chunk *chunk, float *c) {
#ifdef DOT_BYTES
    const int narrow = 0;
#else
    const int narrow = 1;
#endif
    if (m->group == 16) WITH_HEIGHT(rows, byte_tile, 16, narrow, blocks, a, chunk, c)
    else if (narrow && m->largest_code < 32) WITH_HEIGHT(rows, byte_tile, 32, 1, blocks, a, chunk, c)
    else WITH_HEIGHT(rows, byte_tile, 32, 0, blocks, a, chunk, c)
    WITH_HEIGHT(rows, subtract_offsets, m->group, blocks, a, chunk, c)
}

// sums[rows][PANEL] = the rows from `first` on, times one panel.
static void multiply_panel(const Matrix *m, int64_t panel, const Inputs *in, int64_t first, int rows, float *sums) {
    Chunk chunk;
    ALIGNED float room[CHUNK * PANEL];
    const int bytewise = takes_bytes(m), chunk_bytes = bytes_before(m, CHUNK);
    const int fetched_a_tile = COVER(chunk_bytes, 64 * COVER(rows, TILE)) * 64;
    for (int at = 0; at < rows * PANEL; at += LANES)
        AT(floats, sums + at) = m->bias ? AT(floats, m->bias + panel * PANEL + at % PANEL) : splat(0);
    for (int64_t k = 0; k < m->inputs; k += CHUNK) {
        const int inputs = MIN(CHUNK, m->inputs - k), blocks = inputs / BLOCK;
        const uint8_t *source = m->data + panel * m->panel_bytes + k / CHUNK * chunk_bytes;
        const uint8_t *ahead = source + (inputs == CHUNK ? chunk_bytes : bytes_before(m, inputs));
        const float *weights = bytewise ? 0 : expand(m, source, inputs, &chunk, room);
        if (bytewise) unpack(m, source, inputs, &chunk);
        for (int row = 0; row < rows; row += TILE) {
            for (int at = 0; at < fetched_a_tile; at += 64, ahead += 64) __builtin_prefetch(ahead, 0, 2);
            const int height = MIN(TILE, rows - row);
            const int64_t block = (first + row) / TILE * in->blocks + k / BLOCK;
            const float *x = in->x + (first + row) * in->stride + k;
            float *c = sums + row * PANEL;
            if (bytewise) multiply_bytes(m, height, blocks, in->bytes + block, &chunk, c);
            else WITH_HEIGHT(height, float_tile, inputs, x, in->stride, 1, weights, PANEL, c, PANEL, ONES)
        }
    }
}

INLINE floats activated(floats x, int activation) {
    return activation == PLAIN ? x : times_sigmoid(x, activation == SILU ? x : x * (1.5957691f + 0.07135482f * x * x));
}

INLINE void copy_columns(float *target, const float *source, int count) {
    if (count == PANEL) memcpy(target, source, sizeof(float[PANEL]));
    else memcpy(target, source, count * sizeof(float));
}

// out = activation(x parts), then `joining` `other`, which has its shape. The parts' outputs lie side by side.
// With `gated`, which has as many parts, they are multiplied by x gated. Returns nonzero if memory ran out.
EXPORT int multiply(const Matrix *parts, const Matrix *gated, int64_t count, const float *x, int64_t rows,
                    int64_t stride, float *out, int64_t activation, int64_t joining, const float *other,
                    int64_t threads) {
    static _Thread_local Scratch scratch;
    Inputs in = {.x = x, .stride = stride, .blocks = parts->inputs / BLOCK};
    int64_t panels = 0, width = 0, bytewise = 0;
    for (int p = 0; p < count; p++) {
        panels += COVER(parts[p].outputs, PANEL), width += parts[p].outputs;
        bytewise |= takes_bytes(parts + p) || (gated && takes_bytes(gated + p));
        in.bounds_pairs |= may_overflow(parts + p) || (gated && may_overflow(gated + p));
    }
    if (bytewise && !(in.bytes = reserve(&scratch, COVER(rows, TILE) * in.blocks * sizeof(ByteBlock)))) return 1;
    const int64_t bands = COVER(rows, BAND), band = bands ? COVER(COVER(rows, bands), TILE) * TILE : 0;
    const int64_t turn = MAX(1, MIN(16, panels * bands / (12 * threads))); // Neighbours keep the prefetch useful.

#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic, 2 * TILE)
        for (int64_t row = 0; row < (in.bytes ? rows : 0); row++) round_row(&in, row);
#pragma omp for schedule(dynamic, turn) nowait
        for (int64_t task = 0; task < bands * panels; task++) {
            ALIGNED float sums[BAND * PANEL], factors[BAND * PANEL], beside[PANEL] = {0};
            int64_t panel = task % panels, column = 0, first = task / panels * band, p = 0;
            for (; panel * PANEL >= parts[p].outputs; p++)
                panel -= COVER(parts[p].outputs, PANEL), column += parts[p].outputs;
            const int height = MIN(band, rows - first), columns = MIN(PANEL, parts[p].outputs - panel * PANEL);
            for (int row = 0; row < height; row++) { // Rows lie too far apart for the processor to guess them.
                const int64_t place = (first + row) * width + column + panel * PANEL;
                __builtin_prefetch(out + place, 1, 2);
                if (joining) __builtin_prefetch(other + place, 0, 2);
            }
            multiply_panel(parts + p, panel, &in, first, height, sums);
            if (gated) multiply_panel(gated + p, panel, &in, first, height, factors);
            for (int row = 0; row < height; row++) {
                const int64_t place = (first + row) * width + column + panel * PANEL;
                if (joining) copy_columns(beside, other + place, columns);
                EACH(v, WIDE) {
                    floats y = activated(AT(floats, sums + row * PANEL + v * LANES), activation);
                    if (gated) y *= AT(floats, factors + row * PANEL + v * LANES);
                    if (joining) y = joining == PLUS ? y + AT(floats, beside + v * LANES) : y * AT(floats, beside + v * LANES);
                    AT(floats, sums + row * PANEL + v * LANES) = y;
                }
                copy_columns(out + place, sums + row * PANEL, columns);
            }
        }
    }
    return 0;
}

// The matrix's own rows, as for an embedding.
EXPORT int read_rows(const Matrix *m, const int64_t *rows, int64_t count, float *out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > 8)
    for (int64_t at = 0; at < count; at++) {
        Chunk chunk;
        ALIGNED float room[CHUNK * PANEL];
        for (int64_t k = 0; k < m->inputs; k += CHUNK) {
            const int inputs = MIN(CHUNK, m->inputs - k);
            const uint8_t *source = m->data + rows[at] / PANEL * m->panel_bytes + bytes_before(m, k);
            const float *weights = expand(m, source, inputs, &chunk, room);
            for (int j = 0; j < inputs; j++) out[at * m->inputs + k + j] = weights[j * PANEL + rows[at] % PANEL];
        }
    }
    return 0;
}
