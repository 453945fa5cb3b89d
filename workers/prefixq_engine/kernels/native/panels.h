// A matrix as `packing.py` lays it out, and the unpacking of one chunk of one panel into the first-level cache.
//
// A panel is PANEL rows of the matrix, which are columns of the product. A weight is scale * code - offset.
#pragma once
#include "vectors.h"

#define BLOCK 32 // Inputs that share an activation's scale.
#define CHUNK 256
#define CODES (BLOCK * PANEL) // A block's codes are [8 quads][PANEL][4].

typedef struct {
    const uint8_t *data;
    const float *bias; // Padded to whole panels, or null.
    int64_t outputs, inputs, panel_bytes;
    int64_t low_bits, high_bits; // The codes' two planes. With 16 or 32 low bits, the weights are [inputs][PANEL] floats.
    int64_t group, span;         // The inputs that share a scale, and those that share its 16-bit factor.
    int64_t span_bytes, zero, has_offsets, bfloat16, has_table, largest_code;
    uint8_t table[16];
} Matrix;

typedef struct {
    const uint8_t *codes[CHUNK / BLOCK];
    ALIGNED float scales[CHUNK / 16][PANEL], offsets[CHUNK / 16][PANEL];
    ALIGNED uint8_t unpacked[CHUNK / BLOCK][CODES];
} Chunk;

INLINE int64_t bytes_before(const Matrix *m, int64_t input) {
    return m->low_bits > 8 ? input * PANEL * m->low_bits / 8 : input / m->span * m->span_bytes;
}

// A plane of n bytes has code i in byte i % n, from bit i / n * width on.
INLINE bytes plane(const uint8_t *source, const int width, const int at) {
    const int size = CODES * width / 8;
    return (bytes)(AT(bits, source + at % size) >> at / size * width) & (uint8_t)((1 << width) - 1);
}

INLINE void unpack_planes(const Matrix *m, const uint8_t *source, uint8_t *codes, const int low, const int high) {
    _Pragma("GCC unroll 32") for (int at = 0; at < CODES; at += 4 * LANES) {
        bytes code = plane(source, low, at);
        if (high) code |= (bytes)((bits)plane(source + CODES * low / 8, high, at) << low);
        AT(bytes, codes + at) = low == 4 && !high && m->has_table ? look_up(m->table, code) : code;
    }
}

// A span is: its factor for scales, that for offsets, a byte for each scale, one for each offset, and the blocks.
static void unpack(const Matrix *m, const uint8_t *source, int64_t inputs, Chunk *chunk) {
    const int groups = m->span / m->group, bytewise = groups > 1;
    for (int block = 0, group = 0; block * BLOCK < inputs; group += groups) {
        const uint16_t *factors = (const uint16_t *)source;
        const int8_t *steps = (const int8_t *)(factors + PANEL * (1 + m->has_offsets));
        EACH(v, WIDE) {
            floats factor = m->bfloat16 ? from_bfloat16(factors + v * LANES) : from_half(factors + v * LANES);
            floats shift = m->has_offsets ? from_half(factors + PANEL + v * LANES) : splat(0);
            for (int g = 0; g < groups; g++) {
                floats scale = bytewise ? factor * from_bytes(steps + g * PANEL + v * LANES) : factor;
                AT(floats, chunk->scales[group + g] + v * LANES) = scale;
                AT(floats, chunk->offsets[group + g] + v * LANES) = !m->has_offsets ? scale * (float)m->zero
                    : bytewise ? shift * from_bytes(steps + (groups + g) * PANEL + v * LANES) : shift;
            }
        }
        source = (const uint8_t *)steps + bytewise * groups * PANEL * (1 + m->has_offsets);
        for (int last = block + m->span / BLOCK; block < last; block++) {
            uint8_t *codes = chunk->unpacked[block];
            chunk->codes[block] = m->low_bits == 8 ? source : codes;
            switch (m->low_bits * 10 + m->high_bits) {
            case 20: unpack_planes(m, source, codes, 2, 0); break;
            case 21: unpack_planes(m, source, codes, 2, 1); break;
            case 40: unpack_planes(m, source, codes, 4, 0); break;
            case 41: unpack_planes(m, source, codes, 4, 1); break;
            case 42: unpack_planes(m, source, codes, 4, 2); break;
            }
            source += CODES * (m->low_bits + m->high_bits) / 8;
        }
    }
}

// The chunk's weights as [inputs][PANEL] floats: in `room`, unless they are floats already.
static const float *expand(const Matrix *m, const uint8_t *source, int64_t inputs, Chunk *chunk, float *room) {
    if (m->low_bits == 32) return (const float *)source;
    if (m->low_bits == 16) {
        const uint16_t *half = (const uint16_t *)source;
        for (int at = 0; at < inputs * PANEL; at += LANES)
            AT(floats, room + at) = m->bfloat16 ? from_bfloat16(half + at) : from_half(half + at);
        return room;
    }
    unpack(m, source, inputs, chunk);
    for (int k = 0, shift = m->group == 16 ? 4 : 5; k < inputs; k += 4) EACH(v, WIDE) {
        ints codes = AT(ints, chunk->codes[k / BLOCK] + k % BLOCK * PANEL + 4 * v * LANES);
        floats scale = AT(floats, chunk->scales[k >> shift] + v * LANES);
        floats offset = AT(floats, chunk->offsets[k >> shift] + v * LANES);
        EACH(j, 4) AT(floats, room + (k + j) * PANEL + v * LANES) = AS(floats, codes >> 8 * j & 255) * scale - offset;
    }
    return room;
}
