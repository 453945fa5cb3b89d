// Products of float rows with packed matrices.
//
// For quantised weights, activations are rounded to bytes in blocks of 32, unless the processor cannot multiply those.
// On x86 without VNNI, byte products are summed in 16 bits. Where that could overflow, a block's scale also keeps the
// sum of each two neighbours within 128. That costs a third of a bit, and halves the instructions that llama.cpp needs.
#include "functions.h"
#include "matmul.h"
#include "scratch.h"

#define PAGE 4096
#define STREAMS 4 // The pages that a tile prefetches side by side.

// A value that is not a number spoils the sums, and through them the row.
void quantise_row(const Inputs *in, int64_t row, const float *x) {
    const int r = row % TILE;
    ByteBlock *block = in->quantised + row / TILE * in->blocks;
    for (int64_t left = in->blocks; left > 0; left--, block++, x += BLOCK) {
        floats own[BLOCK / LANES], most = splat(1e-30f);
        EACH(v, BLOCK / LANES) {
            own[v] = AT(floats, x + v * LANES);
            most = greater(most, magnitude(own[v]));
            if (in->bounds_pairs) most = greater(most, magnitude(own[v] + swap_pairs(own[v])));
        }
        const float scale = largest(most) * (1.0f / 127);
        const floats inverse = splat(1 / scale);
        floats sums[2] = {{0}};
        ints whole[BLOCK / LANES];
        EACH(v, BLOCK / LANES) {
            const floats shifted = multiply_add(own[v], inverse, splat(ROUNDER));
            whole[v] = (ints)shifted - (ints)splat(ROUNDER);
            sums[v * LANES / 16] += shifted - ROUNDER;
        }
        to_bytes(block->x[r], whole);
        block->scales[r] = scale;
        EACH(half, 2) block->sums[1 + half][r] = sum_of_integers(sums[half]) * scale;
        block->sums[0][r] = block->sums[1][r] + block->sums[2][r];
    }
}

// Adds four byte products to each lane's sum, or starts the sum with them. If `narrow`, a lane is two 16-bit sums.
INLINE ints add_quads(const int narrow, const int first, const ints *sum, ints codes, ints x) {
    if (narrow) return first ? (ints)pair_bytes(codes, x) : add_pairs(*sum, codes, x);
    if (first && NARROW_SUMS) return pair_words((ints)pair_bytes(codes, x), ONE_WORDS);
    return dot_bytes(first ? (ints){0} : *sum, codes, x);
}

// Whether its codes are plain nibbles, which a tile can read from the matrix as they are.
INLINE int has_nibbles(const Matrix *m) {
    return m->low_bits == 4 && !m->high_bits && !m->has_table && !m->has_codebook && m->group == BLOCK;
}

// Whether its codes are bytes that a tile can read from the matrix as they are.
INLINE int has_bytes(const Matrix *m) { return m->low_bits == 8 && m->group == BLOCK && !SIGNED_CODES; }

// Call for each block of `size` bytes. Memory is faster when several pages are read side by side. So while the blocks
// pass through one group of pages, this moves through all pages of a later group at once, at a fraction of their pace.
INLINE void prefetch_pages(const uint8_t *block, const int size) {
    const uintptr_t ahead = (uintptr_t)block + (STREAMS + 1) * PAGE;
    const uintptr_t within_group = ahead % (STREAMS * PAGE);
    const uint8_t *in_first_page = (const uint8_t *)(ahead - within_group + within_group / STREAMS);
    EACH(line, CEIL_DIV(size, 64 * STREAMS)) EACH(page, STREAMS)
        __builtin_prefetch(in_first_page + page * PAGE + 64 * line, 0, 2);
}

// c[rows][PANEL] += the blocks of `a` times the chunk's scaled codes.
// If the tile streams the codes from the matrix, `streamed_bits` is their width. Otherwise it is 0.
INLINE void byte_tile(const int rows, const int group, const int narrow, const int streamed_bits, int blocks,
                      const ByteBlock *a, const Chunk *chunk, float *restrict c) {
    const int nibbles = streamed_bits == 4;
    for (int block = 0; block < blocks; block++, a++) EACH(part, BLOCK / group) {
        const uint8_t *codes = chunk->codes[block];
        if (streamed_bits) prefetch_pages(codes, CODES * streamed_bits / 8 + PANEL * sizeof(uint16_t));
        ints sums[TILE][WIDE];
        EACH(step, group / 4) {
            const int quad = part * group / 4 + step;
            ints column[WIDE];
            EACH(v, WIDE) {
                const int at = 4 * (quad * PANEL + v * LANES);
                column[v] = nibbles ? (ints)plane(codes, 4, at) : AT(ints, codes + at);
                PIN(column[v]);
            }
            EACH(r, rows) {
                const ints x = splat_bytes(a->x[r] + 4 * quad);
                EACH(v, WIDE) {
                    sums[r][v] = add_quads(narrow, step == 0, &sums[r][v], column[v], x);
                    PIN(sums[r][v]);
                }
            }
        }
        floats scales[WIDE];
        EACH(v, WIDE) scales[v] = AT(floats, chunk->scales[block * (BLOCK / group) + part] + v * LANES);
#if LANES < 16
        __asm__("" : "+r"(c)); // The registers cannot hold c. The compiler would try, and store everything twice.
#endif
        EACH(r, rows) {
            const float row_scale = a->scales[r];
            EACH(v, WIDE) {
                const floats sum = AS(floats, narrow ? pair_words(sums[r][v], ONE_WORDS) : sums[r][v]);
                float *cell = c + r * PANEL + v * LANES;
                AT(floats, cell) = multiply_add(sum, scales[v] * row_scale, AT(floats, cell));
            }
        }
    }
}

// c[rows][PANEL] -= each group's offsets times the sum of its inputs.
INLINE void subtract_offsets(const int rows, int group, int blocks, const ByteBlock *a, const Chunk *chunk, float *c) {
    floats sums[TILE][WIDE];
    EACH(r, rows) EACH(v, WIDE) sums[r][v] = AT(floats, c + r * PANEL + v * LANES);
    const int halved = group < BLOCK;
    for (int g = 0; g < blocks << halved; g++) {
        const float *input_sums = a[g >> halved].sums[halved + (g & halved)];
        EACH(r, rows) EACH(v, WIDE)
            sums[r][v] = multiply_add(-AT(floats, chunk->offsets[g] + v * LANES), splat(input_sums[r]), sums[r][v]);
    }
    EACH(r, rows) EACH(v, WIDE) AT(floats, c + r * PANEL + v * LANES) = sums[r][v];
}

static void multiply_bytes(const Matrix *m, int rows, int blocks, const ByteBlock *a, const Chunk *chunk, float *c) {
    // A narrow sum takes group / 4 pairs of inputs, and each pair adds at most 128 times the largest code.
    const int narrow = NARROW_SUMS && m->group / 4 * 128 * m->largest_code <= INT16_MAX;
    if (chunk->keeps_nibbles) WITH_HEIGHT(rows, byte_tile, 32, NARROW_SUMS, 4, blocks, a, chunk, c)
    else if (chunk->streams) WITH_HEIGHT(rows, byte_tile, 32, 0, 8, blocks, a, chunk, c)
    else if (m->group == 16 && narrow) WITH_HEIGHT(rows, byte_tile, 16, 1, 0, blocks, a, chunk, c)
    else if (m->group == 16) WITH_HEIGHT(rows, byte_tile, 16, 0, 0, blocks, a, chunk, c)
    else if (narrow) WITH_HEIGHT(rows, byte_tile, 32, 1, 0, blocks, a, chunk, c)
    else WITH_HEIGHT(rows, byte_tile, 32, 0, 0, blocks, a, chunk, c)
    WITH_HEIGHT(rows, subtract_offsets, m->group, blocks, a, chunk, c)
}

void multiply_panel(const Matrix *m, int64_t panel, const Inputs *in, int64_t first, int rows, float *sums) {
    Chunk chunk;
    ALIGNED float room[CHUNK * PANEL];
    const int in_bytes = takes_bytes(m);
    const int chunk_bytes = bytes_for(m, CHUNK);
    // Unpacking pays only if several tiles read the codes. A single tile streams them, and does its own prefetching.
    chunk.streams = in_bytes && rows <= TILE && (has_nibbles(m) || has_bytes(m));
    chunk.keeps_nibbles = chunk.streams && has_nibbles(m);
    const int tile_lines = CEIL_DIV(chunk_bytes, 64 * CEIL_DIV(rows, TILE)); // Each tile's part of a chunk.
    const int prefetch_bytes = chunk.streams ? 0 : 64 * tile_lines;
    for (int at = 0; at < rows * PANEL; at += LANES)
        AT(floats, sums + at) = m->bias ? AT(floats, m->bias + panel * PANEL + at % PANEL) : splat(0);

    for (int64_t k = 0; k < m->inputs; k += CHUNK) {
        const int inputs = MIN(CHUNK, m->inputs - k);
        const uint8_t *source = m->data + panel * m->panel_bytes + k / CHUNK * chunk_bytes;
        const uint8_t *next = source + (inputs == CHUNK ? chunk_bytes : bytes_for(m, inputs));
        const float *weights = 0;
        if (in_bytes) unpack_for_dot(m, source, inputs, &chunk);
        else weights = dequantise(m, source, inputs, &chunk, room);

        for (int row = 0; row < rows; row += TILE) {
            for (int at = 0; at < prefetch_bytes; at += 64, next += 64) __builtin_prefetch(next, 0, 2);
            const int height = MIN(TILE, rows - row);
            float *c = sums + row * PANEL;
            if (in_bytes) {
                const ByteBlock *a = in->quantised + (first + row) / TILE * in->blocks + k / BLOCK;
                multiply_bytes(m, height, inputs / BLOCK, a, &chunk, c);
            } else {
                const float *a = in->x + (first + row) * in->stride + k;
                WITH_HEIGHT(height, float_tile, inputs, a, in->stride, 1, weights, PANEL, c, PANEL, ACCUMULATE)
            }
        }
    }
}

int matmul(const Matrix *parts, const Matrix *up, int64_t part_count, const float *x, int64_t rows, int64_t stride,
           int function, int combine, const float *other, float *out, int threads) {
    static _Thread_local Scratch scratch;
    if (rows == 0) return 0;
    Inputs in = {.x = x, .stride = stride, .blocks = parts->inputs / BLOCK};
    int64_t panels = 0, width = 0;
    int in_bytes = 0;
    for (int p = 0; p < part_count; p++) {
        panels += CEIL_DIV(parts[p].outputs, PANEL);
        width += parts[p].outputs;
        in_bytes |= takes_bytes(parts + p) || (up && takes_bytes(up + p));
        in.bounds_pairs |= may_overflow(parts + p) || (up && may_overflow(up + p));
    }
    if (in_bytes) {
        in.quantised = reserve(&scratch, CEIL_DIV(rows, TILE) * in.blocks * sizeof(ByteBlock));
        if (!in.quantised) return 1;
    }
    // A task is one panel for a band of rows. A thread takes neighbouring tasks, which keeps the prefetch useful.
    const int64_t bands = CEIL_DIV(rows, BAND);
    const int64_t band = CEIL_DIV(CEIL_DIV(rows, bands), TILE) * TILE;
    int64_t tasks_together = MAX(1, MIN(16, panels * bands / (12 * threads)));
    // With one tile of rows, the time goes to reading the weights, so each thread reads one unbroken run of them.
    const int one_tile = rows <= TILE;
    if (one_tile) tasks_together = CEIL_DIV(panels, threads);
    if (in_bytes && one_tile) { // So few rows are not worth a wait for the other threads.
        for (int64_t row = 0; row < rows; row++) quantise_row(&in, row, x + row * stride);
    }

#pragma omp parallel num_threads(threads)
    {
        if (in_bytes && !one_tile) {
#pragma omp for schedule(dynamic, 2 * TILE)
            for (int64_t row = 0; row < rows; row++) quantise_row(&in, row, x + row * stride);
        }
#pragma omp for schedule(dynamic, tasks_together) nowait
        for (int64_t task = 0; task < bands * panels; task++) {
            const int64_t first = task / panels * band;
            const int height = MIN(band, rows - first);
            int64_t p = 0, panel = task % panels, part_start = 0;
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
            multiply_panel(parts + p, panel, &in, first, height, sums);
            if (up) multiply_panel(up + p, panel, &in, first, height, factors);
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
