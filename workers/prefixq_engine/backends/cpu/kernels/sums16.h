// Products of bytes, for x86 without VNNI, which is fastest while it adds them in 16 bits.
//
// One instruction multiplies four inputs by four codes, and gives two 16-bit sums: one of each pair. Each sum grows
// over a *run* of 16 or 32 inputs, and so takes every other pair of them: a *strand*. It is then widened to 32 bits.
//
// - A sum may wrap around as it grows, but it must fit at the end. So it starts from minus the codes' centre times the
//   strand's inputs, which centres the codes on 0. If the codes are large, the strand is also rounded coarsely enough
//   for the worst weights. No input can overflow a sum.
// - The instruction that widens also multiplies. So each strand has a scale of its own for nothing: a whole number of
//   the row's *units*. An outlier then coarsens 7 or 15 of its neighbours, and not all of a block. Only one that is
//   thousands of times as large as other strands coarsens them too, since no scale is below one unit.
#pragma once
#include "byte_tiles.h"

// The scale, in units, at which the row's largest value becomes 127. With it, a block's four widened sums fit 32 bits.
// For large codes it is lower, because a strand's scale may be 4.1 times as much.
#define UNITS_FOR_SMALL_CODES 16384
#define UNITS_FOR_LARGE_CODES 3968
// For large codes, the most that a strand's 8 magnitudes add up to. Rounding adds at most 4, and 252 * 128 fits 16
// bits. It is a multiple of 8, so that equal magnitudes need no rounding.
#define MOST_MAGNITUDE 248.f

// One block of a tile's rows. A start and a scale have 16 bits for each of a run's two strands.
typedef struct ByteBlock {
    struct {
        int32_t quads[BLOCK / 4];
        int32_t starts[2]; // Of each run.
        int32_t scales[2];
    } rows[TILE];
    float sums[2][TILE]; // Of each run's rounded values, in units. Only types with offsets have them.
} ByteBlock;

// Types with offsets have no zero. Their codes of up to four bits are small enough as they are.
INLINE int centre_of(const Matrix *m) {
    if (!m->has_offsets) return m->zero;
    return m->largest_code < 16 ? 0 : (m->largest_code + 1) / 2;
}

// Whether a run's strands fit 16 bits whatever their inputs are.
INLINE int always_fits(const Matrix *m, int run) {
    const int largest_centred = MAX(centre_of(m), m->largest_code - centre_of(m));
    return run / 2 * 127 * largest_centred <= INT16_MAX;
}

INLINE int run_of(const Matrix *m) { return m->group == 32 && always_fits(m, 32) ? 32 : 16; }
INLINE int has_large_codes(const Matrix *m) { return !always_fits(m, 16); }
INLINE float units_for(int large_codes) { return large_codes ? UNITS_FOR_LARGE_CODES : UNITS_FOR_SMALL_CODES; }

INLINE int round_alike(const Matrix *a, const Matrix *b) {
    const int same_values = run_of(a) == run_of(b) && has_large_codes(a) == has_large_codes(b);
    return same_values && centre_of(a) == centre_of(b) && a->has_offsets == b->has_offsets;
}

// Rounding. Each lane takes one of a row's runs.

typedef struct {
    ints quads[BLOCK / 4];
    ints starts;
    ints scales;
    floats sums;
} RoundedRuns;

INLINE int strand_of(int input) { return input / 2 % 2; }
INLINE floats rounded_up(floats x) { return nearest(x) + choose(nearest(x) < x, splat(1), splat(0)); }
INLINE ints two_words(ints low, ints high) { return (low & 0xffff) | (ints)((bits)high << 16); }

// At least 1e-30. It is not a number if any of the values is not finite.
INLINE float largest_magnitude(const float *x, int64_t size) {
    floats most = splat(1e-30f), zero = splat(0);
    for (int64_t d = 0; d < size; d += BLOCK) {
        floats own_most = splat(0), own_zero = splat(0);
        EACH(v, BLOCK / LANES) {
            const floats own = AT(floats, x + d + v * LANES);
            own_most = greater(own_most, magnitude(own));
            own_zero = multiply_add(own, splat(0), own_zero);
        }
        most = greater(most, own_most);
        zero += own_zero;
    }
    return largest(most) + sum_of_integers(zero);
}

// What may become 127 in each of a run's two strands.
INLINE void find_ranges(const int run, const int large_codes, const floats *x, floats ranges[2]) {
    floats magnitudes[2] = {{0}};
    ranges[0] = ranges[1] = splat(0);
    EACH(pair, run / 2) {
        const int strand = strand_of(2 * pair);
        const floats first = magnitude(x[2 * pair]), second = magnitude(x[2 * pair + 1]);
        floats most = greater(first, second);
        if (large_codes) { // A pair's own sum does not wrap, and its codes go up to 255. So it must fit too.
            most = greater(most, magnitude(x[2 * pair] + x[2 * pair + 1]));
            magnitudes[strand] += first + second;
        }
        ranges[strand] = greater(ranges[strand], most);
    }
    if (!large_codes) return;
    EACH(strand, 2) ranges[strand] = greater(ranges[strand], magnitudes[strand] * (127 / MOST_MAGNITUDE));
}

// Rounds runs whose inputs are x[run]. `most` is the row's largest magnitude.
INLINE void round_runs(const int run, const int large_codes, int centre, const floats *x, float most,
                       RoundedRuns *out) {
    floats ranges[2], inverses[2];
    ints scales[2];
    find_ranges(run, large_codes, x, ranges);
    EACH(strand, 2) {
        const floats scale = greater(rounded_up(ranges[strand] / most * units_for(large_codes)), splat(1));
        scales[strand] = AS(ints, scale);
        inverses[strand] = 127 * units_for(large_codes) / most / scale;
    }

    bits sums[2] = {{0}};
    EACH(quad, run / 4) {
        bits four = {0};
        EACH(i, 4) { // Each rounded value is in the low 16 bits of a float, and only those of a sum count.
            const bits whole = (bits)multiply_add(x[4 * quad + i], inverses[strand_of(i)], splat(ROUNDER));
            sums[strand_of(i)] += whole;
            four |= (whole & 255) << 8 * i;
        }
        out->quads[quad] = (ints)four;
    }
    out->starts = two_words((ints)(-sums[0] * centre), (ints)(-sums[1] * centre));
    out->scales = two_words(scales[0], scales[1]);
    out->sums = AS(floats, pair_words(two_words((ints)sums[0], (ints)sums[1]), out->scales));
}

// Rounds a whole row into row `r` of a tile's blocks.
INLINE void round_all_runs(const int run, const int large_codes, const Matrix *m, const float *row, float most,
                           ByteBlock *blocks, int r) {
    const int centre = centre_of(m);
    const int has_offsets = m->has_offsets;
    const uint64_t runs = m->inputs / run;
    for (uint64_t first = 0; first < runs; first += LANES) {
        floats x[BLOCK];
        EACH(v, run / LANES) {
            floats *square = x + v * LANES;
            EACH(lane, LANES) square[lane] = AT(floats, row + MIN(first + lane, runs - 1) * run + v * LANES);
            transpose(square);
        }
        RoundedRuns rounded;
        round_runs(run, large_codes, centre, x, most, &rounded);

        for (uint64_t lane = 0; lane < MIN(LANES, runs - first); lane++) {
            ByteBlock *block = blocks + (first + lane) / (BLOCK / run);
            const int index = lane % (BLOCK / run);
            EACH(quad, run / 4) block->rows[r].quads[index * run / 4 + quad] = rounded.quads[quad][lane];
            block->rows[r].starts[index] = rounded.starts[lane];
            block->rows[r].scales[index] = rounded.scales[lane];
            if (has_offsets) block->sums[index][r] = rounded.sums[lane];
        }
    }
}

// Rounds x into row `r` of a tile's blocks. A value that is not finite spoils the row's unit, and through that the row.
INLINE void round_into(const Matrix *m, const float *x, ByteBlock *blocks, int r, float *unit) {
    const float most = largest_magnitude(x, m->inputs);
    *unit = most / (127 * units_for(has_large_codes(m)));
    if (has_large_codes(m)) round_all_runs(16, 1, m, x, most, blocks, r);
    else if (run_of(m) == 16) round_all_runs(16, 0, m, x, most, blocks, r);
    else round_all_runs(32, 0, m, x, most, blocks, r);
}

// Multiplying.

// As `unpack`, but any offsets suit the centred codes.
INLINE void unpack_for_bytes(const Matrix *m, const uint8_t *source, int64_t inputs, Chunk *chunk) {
    unpack(m, source, inputs, chunk);
    if (m->has_offsets && centre_of(m)) lower_offsets(m, inputs, centre_of(m), chunk);
}

// The 16-bit sums of a block's run with this `index`.
INLINE void sum_run(const int rows, const int run, const int has_starts, const int streamed_bits, int index,
                    const ByteBlock *a, const uint8_t *codes, words sums[TILE][WIDE]) {
    EACH(step, run / 4) {
        const int quad = index * run / 4 + step;
        ints column[WIDE];
        read_quad(codes, streamed_bits, quad, column);
        EACH(r, rows) {
            const ints x = splat_bytes(&a->rows[r].quads[quad]);
            words pairs[WIDE];
            EACH(v, WIDE) pairs[v] = pair_bytes(column[v], x);
            EACH(v, WIDE) PIN(pairs[v]);
            if (step == 0 && !has_starts) {
                EACH(v, WIDE) sums[r][v] = pairs[v];
            } else if (step == 0) {
                const words start = (words)splat_bytes(&a->rows[r].starts[index]);
                EACH(v, WIDE) sums[r][v] = add_words(pairs[v], start);
            } else {
                EACH(v, WIDE) sums[r][v] = add_words(sums[r][v], pairs[v]);
            }
        }
    }
}

// c[rows][PANEL] += the blocks of `a` times the chunk's scaled and centred codes.
// If their centre is 0, so are the starts, and `has_starts` may leave them out.
INLINE void byte_tile(const int rows, const int group, const int run, const int has_starts, const int streamed_bits,
                      int blocks, const ByteBlock *a, const Chunk *chunk, Prefetch *prefetch, float *restrict c) {
    ALIGNED ints room[TILE * WIDE];
    ints *earlier = room; // The first run of a group that has two.
    for (int block = 0; block < blocks; block++, a++) EACH(index, BLOCK / run) {
        const int starts_group = index * run % group == 0;
        const int ends_group = (index + 1) * run % group == 0;
        if (index == 0) prefetch_weights(chunk->codes[block], streamed_bits, prefetch);
        words sums[TILE][WIDE];
        sum_run(rows, run, has_starts, streamed_bits, index, a, chunk->codes[block], sums);

        floats scales[WIDE];
        EACH(v, WIDE) scales[v] = AT(floats, chunk->scales[block * (BLOCK / group) + index * run / group] + v * LANES);
        KEEP_IN_MEMORY(c);
        KEEP_IN_MEMORY(earlier);
        EACH(r, rows) {
            const ints strand_scales = splat_bytes(&a->rows[r].scales[index]);
            ints widened[WIDE];
            EACH(v, WIDE) widened[v] = pair_words((ints)sums[r][v], strand_scales);
            if (!starts_group) EACH(v, WIDE) widened[v] += earlier[r * WIDE + v];
            if (!ends_group) {
                EACH(v, WIDE) earlier[r * WIDE + v] = widened[v];
                continue;
            }
            floats cells[WIDE];
            EACH(v, WIDE) cells[v] = AT(floats, c + r * PANEL + v * LANES);
            EACH(v, WIDE) cells[v] = multiply_add(AS(floats, widened[v]), scales[v], cells[v]);
            EACH(v, WIDE) AT(floats, c + r * PANEL + v * LANES) = cells[v];
        }
    }
}

// c[rows][PANEL] += the blocks of `a` times the chunk's weights, in each row's units. It may have many tiles.
static void multiply_bytes(const Matrix *m, int rows, int blocks, const ByteBlock *a, const Chunk *chunk,
                           Prefetch prefetch, float *c) {
    const int run = run_of(m);
    const int has_starts = centre_of(m) != 0;
    // The constants are group, run, has_starts and streamed_bits. Nibbles have runs of 32, and bytes are large codes.
    for (; rows > 0; rows -= TILE, a += m->inputs / BLOCK, c += TILE * PANEL) {
        const int height = MIN(TILE, rows);
        if (chunk->keeps_nibbles) WITH_HEIGHT(height, byte_tile, 32, 32, 1, 4, blocks, a, chunk, &prefetch, c)
        else if (chunk->streams) WITH_HEIGHT(height, byte_tile, 32, 16, 1, 8, blocks, a, chunk, &prefetch, c)
        else if (m->group == 16) WITH_HEIGHT(height, byte_tile, 16, 16, 1, 0, blocks, a, chunk, &prefetch, c)
        else if (run == 16) WITH_HEIGHT(height, byte_tile, 32, 16, 1, 0, blocks, a, chunk, &prefetch, c)
        else if (has_starts) WITH_HEIGHT(height, byte_tile, 32, 32, 1, 0, blocks, a, chunk, &prefetch, c)
        else WITH_HEIGHT(height, byte_tile, 32, 32, 0, 0, blocks, a, chunk, &prefetch, c)
        if (m->has_offsets) // Such types have at most five bits, so their runs are their groups.
            WITH_HEIGHT(height, subtract_offsets, m->group, blocks, a->sums[0], sizeof *a / sizeof(float), chunk, c)
    }
}
