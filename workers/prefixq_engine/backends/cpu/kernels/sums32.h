// Products of bytes, for processors that add them in 32 bits: x86 with VNNI, and Arm with the dot product.
//
// Each block of a row is rounded with a scale of its own.
#pragma once
#include "byte_tiles.h"

// One block of a tile's rows.
typedef struct ByteBlock {
    int8_t x[TILE][BLOCK];
    float scales[TILE];
    float sums[3][TILE]; // Of the rounded values: the whole block's, then each half's.
} ByteBlock;

INLINE int round_alike(const Matrix *a, const Matrix *b) { return 1; }

// A value that is not a number spoils the sums, and through them the row.
INLINE void round_block(const float *x, ByteBlock *block, int r) {
    floats own[BLOCK / LANES], most = splat(1e-30f);
    EACH(v, BLOCK / LANES) {
        own[v] = AT(floats, x + v * LANES);
        most = greater(most, magnitude(own[v]));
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

// Rounds x into row `r` of a tile's blocks. It has no unit.
INLINE void round_into(const Matrix *m, const float *x, ByteBlock *blocks, int r, float *unit) {
    for (int64_t block = 0; block < m->inputs / BLOCK; block++) round_block(x + block * BLOCK, blocks + block, r);
}

// Unpacks codes that `dot_bytes` takes. If it takes signed ones and the type's are too large for that, each code loses
// 128 and each offset 128 scales, which leaves every weight as it was.
INLINE void unpack_for_bytes(const Matrix *m, const uint8_t *source, int64_t inputs, Chunk *chunk) {
    unpack(m, source, inputs, chunk);
    if (!SIGNED_CODES || m->largest_code <= INT8_MAX) return;
    for (int block = 0; block < inputs / BLOCK; block++) {
        const uint8_t *codes = chunk->codes[block];
        uint8_t *lowered = chunk->unpacked[block];
#pragma GCC unroll 8
        for (int at = 0; at < CODES; at += 4 * LANES) AT(bytes, lowered + at) = AT(bytes, codes + at) ^ (uint8_t)0x80;
        chunk->codes[block] = lowered;
    }
    lower_offsets(m, inputs, 128, chunk);
}

// c[rows][PANEL] += the blocks of `a` times the chunk's scaled codes.
INLINE void byte_tile(const int rows, const int group, const int streamed_bits, int blocks, const ByteBlock *a,
                      const Chunk *chunk, Prefetch *prefetch, float *restrict c) {
    for (int block = 0; block < blocks; block++, a++) EACH(part, BLOCK / group) {
        if (part == 0) prefetch_weights(chunk->codes[block], streamed_bits, prefetch);
        ints sums[TILE][WIDE];
        EACH(step, group / 4) {
            const int quad = part * group / 4 + step;
            ints column[WIDE];
            read_quad(chunk->codes[block], streamed_bits, quad, column);
            EACH(r, rows) {
                const ints x = splat_bytes(a->x[r] + 4 * quad);
                EACH(v, WIDE) {
                    sums[r][v] = dot_bytes(step == 0 ? (ints){0} : sums[r][v], column[v], x);
                    PIN(sums[r][v]);
                }
            }
        }
        floats scales[WIDE];
        EACH(v, WIDE) scales[v] = AT(floats, chunk->scales[block * (BLOCK / group) + part] + v * LANES);
        KEEP_IN_MEMORY(c);
        EACH(r, rows) {
            const float row_scale = a->scales[r];
            EACH(v, WIDE) {
                float *cell = c + r * PANEL + v * LANES;
                AT(floats, cell) = multiply_add(AS(floats, sums[r][v]), scales[v] * row_scale, AT(floats, cell));
            }
        }
    }
}

// c[rows][PANEL] += the blocks of `a` times the chunk's weights. It may have many tiles.
static void multiply_bytes(const Matrix *m, int rows, int blocks, const ByteBlock *a, const Chunk *chunk,
                           Prefetch prefetch, float *c) {
    for (; rows > 0; rows -= TILE, a += m->inputs / BLOCK, c += TILE * PANEL) {
        const int height = MIN(TILE, rows);
        if (chunk->keeps_nibbles) WITH_HEIGHT(height, byte_tile, 32, 4, blocks, a, chunk, &prefetch, c)
        else if (chunk->streams) WITH_HEIGHT(height, byte_tile, 32, 8, blocks, a, chunk, &prefetch, c)
        else if (m->group == 16) WITH_HEIGHT(height, byte_tile, 16, 0, blocks, a, chunk, &prefetch, c)
        else WITH_HEIGHT(height, byte_tile, 32, 0, blocks, a, chunk, &prefetch, c)
        const float *input_sums = a->sums[m->group < BLOCK];
        WITH_HEIGHT(height, subtract_offsets, m->group, blocks, input_sums, sizeof *a / sizeof(float), chunk, c)
    }
}
