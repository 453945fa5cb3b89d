// What the tiles of `sums16.h` and `sums32.h` share: reading a chunk's codes, and subtracting its offsets.
#pragma once
#include "panels.h"
#include "tile.h"

#define PAGE 4096
#define STREAMS 4 // The pages that a tile prefetches side by side.

// The weights that follow a chunk. Its tiles prefetch them at an even pace, which leaves room for their own loads.
typedef struct {
    const uint8_t *next;
    int64_t bytes_per_block; // For each block of each tile.
} Prefetch;

// For a pointer to a tile's numbers that the registers cannot hold. The compiler would try, and store everything twice.
#if LANES < 16
#define KEEP_IN_MEMORY(pointer) __asm__("" : "+r"(pointer))
#else
#define KEEP_IN_MEMORY(pointer)
#endif

// Call for each block of `size` bytes. Memory is faster when several pages are read side by side. So while the blocks
// pass through one group of pages, this moves through all pages of a later group at once, at a fraction of their pace.
INLINE void prefetch_pages(const uint8_t *block, const int size) {
    const uintptr_t ahead = (uintptr_t)block + (STREAMS + 1) * PAGE;
    const uintptr_t within_group = ahead % (STREAMS * PAGE);
    const uint8_t *in_first_page = (const uint8_t *)(ahead - within_group + within_group / STREAMS);
    EACH(line, CEIL_DIV(size, 64 * STREAMS)) EACH(page, STREAMS)
        __builtin_prefetch(in_first_page + page * PAGE + 64 * line, 0, 2);
}

// Call for each block of each tile.
// If the tile streams the codes from the matrix, `streamed_bits` is their width. Otherwise it is 0.
INLINE void prefetch_weights(const uint8_t *codes, const int streamed_bits, Prefetch *prefetch) {
    if (streamed_bits) {
        prefetch_pages(codes, CODES * streamed_bits / 8 + PANEL * sizeof(uint16_t));
        return;
    }
    EACH(line, 2) __builtin_prefetch(prefetch->next + 64 * line, 0, 2);
    if (__builtin_expect(prefetch->bytes_per_block > 128, 0)) // Only a chunk with few tiles needs more.
        for (int64_t at = 128; at < prefetch->bytes_per_block; at += 64) __builtin_prefetch(prefetch->next + at, 0, 2);
    prefetch->next += prefetch->bytes_per_block;
}

// The codes of four of a block's inputs, for the whole panel.
INLINE void read_quad(const uint8_t *codes, const int streamed_bits, const int quad, ints column[WIDE]) {
    EACH(v, WIDE) {
        const int at = 4 * (quad * PANEL + v * LANES);
        column[v] = streamed_bits == 4 ? (ints)plane(codes, 4, at) : AT(ints, codes + at);
        PIN(column[v]);
    }
}

// c[rows][PANEL] -= each group's offsets times the sum of its inputs.
// A block's `input_sums` are [groups][TILE], and those of the next block follow `stride` later.
INLINE void subtract_offsets(const int rows, int group, int blocks, const float *input_sums, int64_t stride,
                             const Chunk *chunk, float *c) {
    floats sums[TILE][WIDE];
    EACH(r, rows) EACH(v, WIDE) sums[r][v] = AT(floats, c + r * PANEL + v * LANES);
    const int halved = group < BLOCK;
    for (int g = 0; g < blocks << halved; g++) {
        const float *own = input_sums + (g >> halved) * stride + (g & halved) * TILE;
        EACH(r, rows) EACH(v, WIDE)
            sums[r][v] = multiply_add(-AT(floats, chunk->offsets[g] + v * LANES), splat(own[r]), sums[r][v]);
    }
    EACH(r, rows) EACH(v, WIDE) AT(floats, c + r * PANEL + v * LANES) = sums[r][v];
}
