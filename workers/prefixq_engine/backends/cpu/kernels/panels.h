// Unpacks one chunk of one panel of a `Matrix` into the first-level cache.
//
// A panel is PANEL rows of the matrix, which are columns of the product.
#pragma once
#include "vectors.h"

#define BLOCK 32              // The inputs that a tile takes at a time. Most types have a scale for each block.
#define CHUNK 256             // The inputs that are unpacked together.
#define CODES (BLOCK * PANEL) // A block's codes are [8 quads][PANEL][4].

typedef struct {
    int streams;                         // Whether a single tile reads the codes, straight from the matrix.
    int keeps_nibbles;                   // Set before unpacking: whether codes of four bits stay in the matrix.
    const uint8_t *codes[CHUNK / BLOCK]; // For each block: in `unpacked`, or in the matrix if they are bytes there.
    ALIGNED float scales[CHUNK / 16][PANEL];
    ALIGNED float offsets[CHUNK / 16][PANEL];
    ALIGNED uint8_t unpacked[CHUNK / BLOCK][CODES];
} Chunk;

// The bytes of a panel that hold its first `inputs`.
INLINE int64_t bytes_for(const Matrix *m, int64_t inputs) {
    return m->low_bits > 8 ? inputs * PANEL * m->low_bits / 8 : inputs / m->span * m->span_bytes;
}

// The codes from `at` on. A plane of n bytes has code i in byte i % n, from bit i / n * width on.
INLINE bytes plane(const uint8_t *source, const int width, const int at) {
    const int size = CODES * width / 8;
    return (bytes)(AT(bits, source + at % size) >> at / size * width) & (uint8_t)((1 << width) - 1);
}

INLINE void unpack_planes(const Matrix *m, const uint8_t *source, uint8_t *codes, const int low, const int high) {
    const int has_table = low == 4 && !high && m->has_table;
#pragma GCC unroll 32
    for (int at = 0; at < CODES; at += 4 * LANES) {
        bytes code = plane(source, low, at);
        if (high) code |= (bytes)((bits)plane(source + CODES * low / 8, high, at) << low);
        if (has_table) code = look_up(m->table, code);
        AT(bytes, codes + at) = code;
    }
}

// A block of codes of three bits, through the table. If `shared` is not null, the block has no plane of high bits.
// Each row then has a word in `shared`, with a bit for each eight codes from bit `first` on.
INLINE void unpack_three_bits(const Matrix *m, const uint8_t *source, const uint32_t *shared, int first,
                              uint8_t *codes) {
#pragma GCC unroll 32
    for (int at = 0; at < CODES; at += 4 * LANES) {
        bits high;
        if (shared) high = -(AT(bits, shared + at / 4 % PANEL) >> (first + at / (8 * PANEL)) & 1) & 0x04040404;
        else high = (bits)plane(source + CODES / 4, 1, at) << 2;
        AT(bytes, codes + at) = look_up(m->table, plane(source, 2, at) | (bytes)high);
    }
}

// A span of a type with a codebook is a whole chunk: its factor, a nibble for each scale, any high bits that codes
// share, and the blocks. The nibbles and those bits are in words of 32 bits, one for each row.
static void unpack_codebook_span(const Matrix *m, const uint8_t *source, Chunk *chunk) {
    const int groups = CHUNK / m->group;
    const uint16_t *factors = (const uint16_t *)source;
    const uint32_t *nibbles = (const uint32_t *)(factors + PANEL);
    const uint32_t *shared = nibbles + groups / 8 * PANEL;
    EACH(v, WIDE) {
        const floats factor = from_half(factors + v * LANES) * m->unit;
        for (int g = 0; g < groups; g++) {
            const ints nibble = AT(ints, nibbles + g / 8 * PANEL + v * LANES) >> g % 8 * 4 & 15;
            const floats scale = factor * AS(floats, 2 * nibble + 1);
            AT(floats, chunk->scales[g] + v * LANES) = scale;
            AT(floats, chunk->offsets[g] + v * LANES) = scale * (float)m->zero;
        }
    }
    const int shares = m->high_run > 1;
    source = (const uint8_t *)(shared + shares * PANEL);
    for (int block = 0; block < CHUNK / BLOCK; block++) {
        uint8_t *codes = chunk->unpacked[block];
        chunk->codes[block] = codes;
        if (shares) unpack_three_bits(m, source, shared, block * BLOCK / 8, codes);
        else if (m->high_bits) unpack_three_bits(m, source, 0, 0, codes);
        else unpack_planes(m, source, codes, 4, 0);
        source += CODES * (m->low_bits + (shares ? 0 : m->high_bits)) / 8;
    }
}

// One block's codes, for a type without a codebook.
INLINE void unpack_codes(const Matrix *m, const uint8_t *source, int block, Chunk *chunk) {
    if (m->low_bits == 8 || chunk->keeps_nibbles) {
        chunk->codes[block] = source;
        return;
    }
    uint8_t *codes = chunk->unpacked[block];
    chunk->codes[block] = codes;
    switch (m->low_bits * 10 + m->high_bits) {
    case 20: unpack_planes(m, source, codes, 2, 0); break;
    case 21: unpack_planes(m, source, codes, 2, 1); break;
    case 40: unpack_planes(m, source, codes, 4, 0); break;
    case 41: unpack_planes(m, source, codes, 4, 1); break;
    case 42: unpack_planes(m, source, codes, 4, 2); break;
    }
}

// A span of one block is its scales, any offsets, and its codes.
static void unpack_single_blocks(const Matrix *m, const uint8_t *source, int blocks, Chunk *chunk) {
    const int64_t span_bytes = m->span_bytes;
    const int has_offsets = m->has_offsets;
    const int bfloat16 = m->bfloat16;
    const float zero = m->zero;
    for (int block = 0; block < blocks; block++) EACH(v, WIDE) {
        const uint16_t *factors = (const uint16_t *)(source + block * span_bytes) + v * LANES;
        const floats scale = bfloat16 ? from_bfloat16(factors) : from_half(factors);
        AT(floats, chunk->scales[block] + v * LANES) = scale;
        AT(floats, chunk->offsets[block] + v * LANES) = has_offsets ? from_half(factors + PANEL) : scale * zero;
    }
    const uint8_t *codes = source + PANEL * sizeof(uint16_t) * (1 + has_offsets);
    for (int block = 0; block < blocks; block++) unpack_codes(m, codes + block * span_bytes, block, chunk);
}

// Any other span is: its factor for scales, that for offsets, a byte for each scale, one for each offset, and the
// blocks.
static void unpack(const Matrix *m, const uint8_t *source, int64_t inputs, Chunk *chunk) {
    if (m->has_codebook) {
        unpack_codebook_span(m, source, chunk);
        return;
    }
    if (m->span == BLOCK) {
        unpack_single_blocks(m, source, inputs / BLOCK, chunk);
        return;
    }
    const int groups = m->span / m->group;
    const int has_offsets = m->has_offsets;
    const float zero = m->zero;
    for (int block = 0, group = 0; block * BLOCK < inputs; group += groups) {
        const uint16_t *factors = (const uint16_t *)source;
        const int8_t *scale_bytes = (const int8_t *)(factors + PANEL * (1 + has_offsets));
        const int8_t *offset_bytes = scale_bytes + groups * PANEL;
        EACH(v, WIDE) {
            const floats factor = m->bfloat16 ? from_bfloat16(factors + v * LANES) : from_half(factors + v * LANES);
            const floats offset_factor = has_offsets ? from_half(factors + PANEL + v * LANES) : splat(0);
            for (int g = 0; g < groups; g++) {
                const floats scale = factor * from_bytes(scale_bytes + g * PANEL + v * LANES);
                floats offset = scale * zero;
                if (has_offsets) offset = offset_factor * from_bytes(offset_bytes + g * PANEL + v * LANES);
                AT(floats, chunk->scales[group + g] + v * LANES) = scale;
                AT(floats, chunk->offsets[group + g] + v * LANES) = offset;
            }
        }
        source = (const uint8_t *)scale_bytes + groups * PANEL * (1 + has_offsets);
        for (const int stop = block + m->span / BLOCK; block < stop; block++) {
            unpack_codes(m, source, block, chunk);
            source += CODES * (m->low_bits + m->high_bits) / 8;
        }
    }
}

// Changes the offsets to suit codes that are lower by so much.
INLINE void lower_offsets(const Matrix *m, int64_t inputs, float by, Chunk *chunk) {
    for (int g = 0; g < inputs / m->group; g++) EACH(v, WIDE)
        AT(floats, chunk->offsets[g] + v * LANES) -= AT(floats, chunk->scales[g] + v * LANES) * by;
}

// Returns the chunk's weights as [inputs][PANEL] floats: in `room`, unless they are floats already.
static const float *dequantise(const Matrix *m, const uint8_t *source, int64_t inputs, Chunk *chunk, float *room) {
    if (m->low_bits == 32) return (const float *)source;
    if (m->low_bits == 16) {
        const uint16_t *half = (const uint16_t *)source;
        for (int at = 0; at < inputs * PANEL; at += LANES)
            AT(floats, room + at) = m->bfloat16 ? from_bfloat16(half + at) : from_half(half + at);
        return room;
    }
    chunk->keeps_nibbles = 0;
    unpack(m, source, inputs, chunk);
    for (int k = 0; k < inputs; k += 4) EACH(v, WIDE) {
        const int group = m->group == 16 ? k / 16 : k / 32;
        const ints quads = AT(ints, chunk->codes[k / BLOCK] + k % BLOCK * PANEL + 4 * v * LANES);
        const floats scale = AT(floats, chunk->scales[group] + v * LANES);
        const floats offset = AT(floats, chunk->offsets[group] + v * LANES);
        EACH(j, 4) {
            const floats code = AS(floats, quads >> 8 * j & 255);
            AT(floats, room + (k + j) * PANEL + v * LANES) = multiply_add(code, scale, -offset);
        }
    }
    return room;
}
