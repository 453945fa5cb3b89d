// Products of float rows with packed matrices. A row's result never depends on the other rows.
//
// Activations are rounded to integers in blocks of 32: to 8 bits where a byte product cannot overflow, and otherwise
// to 16, which costs no more than llama.cpp's way around the overflow. Without either instruction they stay floats.
#include "panels.h"

#define BAND (24 * TILE) // The rows for which a chunk is unpacked once.

enum { AS_FLOATS, AS_BYTES, AS_WORDS };
enum { PLAIN, SILU, GELU };
enum { ALONE, TIMES, PLUS };

// One block of a tile's rows. `sums` are of the rounded values: the whole block's, then each half's.
typedef struct { int8_t x[TILE][BLOCK]; float scales[TILE], sums[3][TILE]; } ByteBlock;
// Each four are in the order 0, 2, 1, 3, as masking and shifting part a quad of codes.
typedef struct { int16_t x[TILE][BLOCK]; float scales[TILE]; } WordBlock;

typedef struct {
    const float *x;
    int64_t stride, blocks;
    ByteBlock *bytes;
    WordBlock *words;
} Inputs;

static int way_of(const Matrix *m) {
    if (m->low_bits > 8 || LANES == 4) return AS_FLOATS;
#ifndef DOT_BYTES
    if (m->largest_code > 63) return AS_WORDS;
#endif
    return AS_BYTES;
}

INLINE float block_scale(const float *x, float limit) {
    floats most = splat(0), zeros = splat(0); // `zeros` lets a value that is no number spoil the scale.
    EACH(v, BLOCK / LANES) {
        most = greater(most, magnitude(AT(floats, x + v * LANES)));
        zeros += AT(floats, x + v * LANES) * 0;
    }
    return MAX(largest(most), 1e-30f) * (1 / limit) + total(zeros);
}

static void round_row(const Inputs *in, int64_t row) {
    const int r = row % TILE;
    const float *x = in->x + row * in->stride;
    for (int64_t at = row / TILE * in->blocks, last = at + in->blocks; at < last; at++, x += BLOCK) {
        ALIGNED int32_t whole[BLOCK];
        if (in->bytes) {
            ByteBlock *block = in->bytes + at;
            const float scale = block->scales[r] = block_scale(x, 127), inverse = 1 / scale;
            floats sums[2] = {{0}};
            EACH(v, BLOCK / LANES) {
                ints value = AT(ints, whole + v * LANES) = rounded(AT(floats, x + v * LANES) * inverse);
                sums[v * LANES / 16] += AS(floats, value);
            }
            for (int k = 0; k < BLOCK; k++) block->x[r][k] = whole[k];
            EACH(half, 2) block->sums[1 + half][r] = total(sums[half]) * scale;
            block->sums[0][r] = block->sums[1][r] + block->sums[2][r];
        }
        if (in->words) {
            WordBlock *block = in->words + at;
            const float inverse = 1 / (block->scales[r] = block_scale(x, 32767));
            EACH(v, BLOCK / LANES) AT(ints, whole + v * LANES) = rounded(AT(floats, x + v * LANES) * inverse);
            for (int k = 0; k < BLOCK; k += 4) EACH(j, 4) block->x[r][k + j] = whole[k + (j >> 1 | (j & 1) << 1)];
        }
    }
}

// `run` quads of byte products are summed in 16 bits before they are widened.
INLINE void byte_tile(const int rows, const int group, const int run, int blocks, const ByteBlock *a,
                      const Chunk *chunk, float *c) {
    for (int block = 0; block < blocks; block++, a++) EACH(part, BLOCK / group) {
        const int g = block * (BLOCK / group) + part;
        const uint8_t *codes = chunk->codes[block];
        for (int first = part * group / 4; first < (part + 1) * group / 4; first += run) {
            ints sums[TILE][WIDE];
            EACH(step, run) {
                const int quad = first + step;
                ints column[WIDE];
                EACH(v, WIDE) { column[v] = AT(ints, codes + 4 * (quad * PANEL + v * LANES)); PIN(column[v]); }
                EACH(r, rows) {
                    ints x = splat_bits(a->x[r] + 4 * quad);
                    EACH(v, WIDE) {
#ifdef DOT_BYTES
                        sums[r][v] = dot_bytes(step ? sums[r][v] : (ints){0}, column[v], x);
#else
                        words pairs = pair_bytes(column[v], x);
                        sums[r][v] = (ints)(step ? (words)sums[r][v] + pairs : pairs);
#endif
                        PIN(sums[r][v]);
                    }
                }
            }
            EACH(r, rows) EACH(v, WIDE) {
#ifndef DOT_BYTES
                sums[r][v] = pair_words(sums[r][v], 0x10001 + (ints){0});
#endif
                floats scale = AT(floats, chunk->scales[g] + v * LANES) * a->scales[r];
                AT(floats, c + r * PANEL + v * LANES) += AS(floats, sums[r][v]) * scale;
            }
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
    const int largest_code = 0;
#else
    const int largest_code = m->largest_code;
#endif
    if (m->group == 16 && largest_code > 31) WITH_HEIGHT(rows, byte_tile, 16, 2, blocks, a, chunk, c)
    else if (m->group == 16) WITH_HEIGHT(rows, byte_tile, 16, 4, blocks, a, chunk, c)
    else if (largest_code > 15) WITH_HEIGHT(rows, byte_tile, 32, 4, blocks, a, chunk, c)
    else WITH_HEIGHT(rows, byte_tile, 32, 8, blocks, a, chunk, c)
    WITH_HEIGHT(rows, subtract_offsets, m->group, blocks, a, chunk, c)
}

// The codes, less their zero, as [16 pairs][PANEL][2] words for each block.
static void widen(const Matrix *m, const Chunk *chunk, int blocks, int16_t *room) {
    const int16_t zero = m->zero;
    for (int block = 0; block < blocks; block++) EACH(quad, 8) EACH(v, WIDE) {
        words codes = AT(words, chunk->codes[block] + 4 * (quad * PANEL + v * LANES));
        int16_t *even = room + block * CODES + 4 * quad * PANEL + 2 * v * LANES;
        AT(words, even) = (codes & 255) - zero;
        AT(words, even + 2 * PANEL) = ((words)((bits)codes >> 8) & 255) - zero;
    }
}

INLINE void word_tile(const int rows, int blocks, const WordBlock *a, const int16_t *w, const Chunk *chunk, float *c) {
    for (int block = 0; block < blocks; block++, a++, w += CODES) {
        ints sums[TILE][WIDE];
        EACH(pair, BLOCK / 2) {
            ints column[WIDE];
            EACH(v, WIDE) { column[v] = AT(ints, w + 2 * (pair * PANEL + v * LANES)); PIN(column[v]); }
            EACH(r, rows) {
                ints x = splat_bits(a->x[r] + 2 * pair);
                EACH(v, WIDE) {
                    sums[r][v] = pair ? sums[r][v] + pair_words(column[v], x) : pair_words(column[v], x);
                    PIN(sums[r][v]);
                }
            }
        }
        EACH(r, rows) EACH(v, WIDE) {
            floats scale = AT(floats, chunk->scales[block] + v * LANES) * a->scales[r];
            AT(floats, c + r * PANEL + v * LANES) += AS(floats, sums[r][v]) * scale;
        }
    }
}

static void multiply_words(int rows, int blocks, const WordBlock *a, const int16_t *w, const Chunk *chunk, float *c) {
    WITH_HEIGHT(rows, word_tile, blocks, a, w, chunk, c)
}

// sums[rows][PANEL] = the rows from `first` on, times one panel.
static void multiply_panel(const Matrix *m, int64_t panel, const Inputs *in, int64_t first, int rows, float *sums) {
    Chunk chunk;
    ALIGNED union { float floats[CHUNK * PANEL]; int16_t words[CHUNK * PANEL]; } room;
    const int way = way_of(m), chunk_bytes = bytes_before(m, CHUNK);
    const int fetched_a_tile = COVER(chunk_bytes, 64 * COVER(rows, TILE)) * 64;
    for (int at = 0; at < rows * PANEL; at += LANES)
        AT(floats, sums + at) = m->bias ? AT(floats, m->bias + panel * PANEL + at % PANEL) : splat(0);
    for (int64_t k = 0; k < m->inputs; k += CHUNK) {
        const int inputs = MIN(CHUNK, m->inputs - k), blocks = inputs / BLOCK;
        const uint8_t *source = m->data + panel * m->panel_bytes + k / CHUNK * chunk_bytes;
        const uint8_t *ahead = source + (inputs == CHUNK ? chunk_bytes : bytes_before(m, inputs));
        const float *weights = way == AS_FLOATS ? expand(m, source, inputs, &chunk, room.floats) : 0;
        if (way != AS_FLOATS) unpack(m, source, inputs, &chunk);
        if (way == AS_WORDS) widen(m, &chunk, blocks, room.words);
        for (int row = 0; row < rows; row += TILE) {
            for (int at = 0; at < fetched_a_tile; at += 64, ahead += 64) __builtin_prefetch(ahead, 0, 2);
            const int height = MIN(TILE, rows - row);
            const int64_t block = (first + row) / TILE * in->blocks + k / BLOCK;
            const float *x = in->x + (first + row) * in->stride + k;
            float *c = sums + row * PANEL;
            if (way == AS_BYTES) multiply_bytes(m, height, blocks, in->bytes + block, &chunk, c);
            else if (way == AS_WORDS) multiply_words(height, blocks, in->words + block, room.words, &chunk, c);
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
    int64_t panels = 0, width = 0, ways = 0;
    for (int p = 0; p < count; p++) {
        panels += COVER(parts[p].outputs, PANEL), width += parts[p].outputs;
        ways |= 1 << way_of(parts + p) | (gated ? 1 << way_of(gated + p) : 0);
    }
    Inputs in = {x, stride, parts->inputs / BLOCK, 0, 0};
    const int64_t blocks = COVER(rows, TILE) * in.blocks, in_words = ways & 1 << AS_WORDS ? blocks : 0;
    WordBlock *room = reserve(&scratch, in_words * sizeof(WordBlock) + blocks * sizeof(ByteBlock));
    if (!room) return 1;
    if (ways & 1 << AS_WORDS) in.words = room;
    if (ways & 1 << AS_BYTES) in.bytes = (ByteBlock *)(room + in_words);
    const int64_t bands = COVER(rows, BAND), band = bands ? COVER(COVER(rows, bands), TILE) * TILE : 0;
    const int64_t turn = MAX(1, MIN(16, panels * bands / (12 * threads))); // Neighbours keep the prefetch useful.

#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic, 2 * TILE)
        for (int64_t row = 0; row < (in.bytes || in.words ? rows : 0); row++) round_row(&in, row);
#pragma omp for schedule(dynamic, turn) nowait
        for (int64_t task = 0; task < bands * panels; task++) {
            ALIGNED float sums[BAND * PANEL], factors[BAND * PANEL], beside[PANEL] = {0};
            int64_t panel = task % panels, column = 0, first = task / panels * band, p = 0;
            for (; panel * PANEL >= parts[p].outputs; p++)
                panel -= COVER(parts[p].outputs, PANEL), column += parts[p].outputs;
            const int height = MIN(band, rows - first), columns = MIN(PANEL, parts[p].outputs - panel * PANEL);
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
