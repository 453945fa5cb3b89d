// Causal attention over pooled 16-bit keys and values.
//
// A query's result is one fold over its keys, oldest first, in which nothing depends on where a block or a segment
// ends. Scores are in bits. For each key:
//
//     if nearest(score) > maximum + HEADROOM: move the maximum to nearest(score), and rescale total and output
//     weight = 2^(score - maximum);   total += weight;   output += weight * value
//
// The maximum is a whole number, so a rescale is by a power of two and rounds nothing, and a weight's fraction comes
// from its score alone. The headroom makes rescales rare, so that long runs of keys go through a matrix product.
// A key that a query does not see has the weight 0, which changes no sum. A sink is a first key, with the value 0.
//
// A task is one KV head for a band of rows. It has two ways through a block of keys, which give the same bits.
#include <float.h>

#include "functions.h"
#include "scratch.h"
#include "tile.h"

#ifndef HEADROOM
#define HEADROOM 32
#endif
#define BLOCK_KEYS 96
#define BAND_QUERIES 192 // With so many, converting the keys and values is a small part of a task.
#define FEW_QUERIES TILE
#define NARROW_TILE 8 // The rows of a tile that is one vector wide. It divides BLOCK_KEYS and PANEL.
#define PREFETCH_KEYS 8
#define LARGEST_HALF 65504

// The state of one task. A query is one head of one row, and the band's queries are numbered row by row.
typedef struct {
    int64_t size;             // Of a head.
    int64_t padded;           // The size, rounded up to whole panels.
    int64_t group;            // The queries of a row.
    int64_t window;
    const int64_t *positions; // Of the band's rows.
    const uint16_t *key_pool;
    const uint16_t *value_pool;
    float *queries, *outputs;         // [panels][padded][PANEL], with the queries along the lanes
    float *maxima, *totals;           // [queries]
    float *keys, *values;             // [BLOCK_KEYS][padded]
    float *few_queries, *few_outputs; // [FEW_QUERIES][padded]
} Band;

// Keys of consecutive positions.
typedef struct {
    const int64_t *slots;
    int64_t position;
    int count;
    int following;  // The keys that the next blocks have. They may be prefetched.
    int seen_whole; // Whether every row that attends to it sees all of its keys.
} Block;

typedef struct { int64_t start, stop; } Range;

// Where a query's first dimension is in `queries` and `outputs`. The others follow PANEL apart.
INLINE int64_t offset_of(const Band *band, int64_t query) {
    return query / PANEL * PANEL * band->padded + query % PANEL;
}

// Those of `count` keys from `position` on that a row sees.
INLINE Range visible(const Band *band, int64_t row, int64_t position, int64_t count) {
    const int64_t stop = band->positions[row] - position + 1;
    const int64_t start = band->window ? stop - band->window : 0;
    return (Range){MIN(count, MAX(0, start)), MIN(count, MAX(0, stop))};
}

// Dimensions d to d + LANES of a key or a value. Those beyond its size are 0.
INLINE floats load_dimensions(const uint16_t *source, int64_t d, int64_t size) {
    if (d + LANES <= size) return from_half(source + d);
    uint16_t rest[LANES] = {0};
    for (int lane = 0; d + lane < size; lane++) rest[lane] = source[d + lane];
    return from_half(rest);
}

INLINE void prefetch(const Band *band, const uint16_t *pool, const Block *block, int key) {
    if (key >= block->count + block->following) return;
    for (int64_t d = 0; d < band->size; d += 32) __builtin_prefetch(pool + block->slots[key] * band->size + d);
}

// target[count][padded] = the block's keys or values, as floats.
static void gather(const Band *band, const uint16_t *pool, const Block *block, float *target) {
    const int64_t size = band->size, padded = band->padded;
    for (int key = 0; key < block->count; key++, target += padded) {
        prefetch(band, pool, block, key + PREFETCH_KEYS);
        const uint16_t *source = pool + block->slots[key] * size;
        int64_t d = 0;
        for (; d + LANES <= size; d += LANES) AT(floats, target + d) = from_half(source + d);
        for (; d < padded; d += LANES) AT(floats, target + d) = load_dimensions(source, d, size);
    }
}

// The three steps of the fold, for each lane.

INLINE int exceeds(floats score, floats maximum) { return any_above(nearest(score) - maximum, HEADROOM); }

// Moves the maximum in the lanes where the score exceeds it. Returns the factor for totals and outputs.
INLINE floats raise_maximum(floats score, floats *maximum) {
    const floats before = *maximum;
    *maximum = choose(nearest(score) - before > HEADROOM, nearest(score), before);
    return exp2_parts(before - *maximum, splat(0));
}

INLINE floats weight_of(floats score, floats maximum) {
    return exp2_parts(nearest(score) - maximum, score - nearest(score));
}

// Starts a query's fold with its sink.
static void fold_sink(const Band *band, int64_t query, float score) {
    floats maximum = splat(band->maxima[query]);
    raise_maximum(splat(score), &maximum);
    band->maxima[query] = maximum[0];
    band->totals[query] = weight_of(splat(score), maximum)[0];
}

// The way for many queries. They lie along the lanes, so keys are used as they are stored, and all rows under a
// prefix read it once.

// As `float_tile`, for NARROW_TILE rows and one vector of a panel.
INLINE void narrow_tile(int64_t depth, const float *a, int64_t a_row, int64_t a_step, const float *b, float *c,
                        const int mode) {
    floats sums[NARROW_TILE];
    EACH(r, NARROW_TILE) sums[r] = mode == ACCUMULATE ? AT(floats, c + r * PANEL) : splat(0);
    for (int64_t k = 0; k < depth; k++, a += a_step, b += PANEL)
        EACH(r, NARROW_TILE) sums[r] = multiply_add(splat(a[r * a_row]), AT(floats, b), sums[r]);
    EACH(r, NARROW_TILE) AT(floats, c + r * PANEL) = sums[r];
}

// The functions below work on `vectors` vectors of queries from `first` on: a whole panel, or one vector of it.
// Their scores and weights are [BLOCK_KEYS][PANEL].

// Writes the scores of some of the block's keys.
INLINE void score_lanes(const int vectors, const Band *band, int64_t first, Range keys, float *scores) {
    const float *queries = band->queries + offset_of(band, first);
    const int64_t size = band->size, padded = band->padded;
    if (vectors == WIDE) {
        for (int key = keys.start; key < keys.stop; key += TILE)
            WITH_HEIGHT(MIN(TILE, keys.stop - key), float_tile, size, band->keys + key * padded, padded, 1, queries,
                        PANEL, scores + key * PANEL, PANEL, OVERWRITE)
    } else {
        // The last tile may take leftovers of another block for keys. Their scores are never read.
        for (int key = keys.start / NARROW_TILE * NARROW_TILE; key < keys.stop; key += NARROW_TILE)
            narrow_tile(size, band->keys + key * padded, padded, 1, queries, scores + key * PANEL, OVERWRITE);
    }
}

// outputs += the weights times the values, over some of the block's keys.
INLINE void add_values(const int vectors, const Band *band, int64_t first, const float *weights, int start, int stop) {
    if (start == stop) return;
    const float *values = band->values + start * band->padded;
    float *outputs = band->outputs + offset_of(band, first);
    weights += start * PANEL;
    if (vectors == WIDE) {
        for (int64_t d = 0; d < band->size; d += TILE)
            WITH_HEIGHT(MIN(TILE, band->size - d), float_tile, stop - start, values + d, 1, band->padded, weights,
                        PANEL, outputs + d * PANEL, PANEL, ACCUMULATE)
    } else {
        for (int64_t d = 0; d < band->size; d += NARROW_TILE)
            narrow_tile(stop - start, values + d, 1, band->padded, weights, outputs + d * PANEL, ACCUMULATE);
    }
}

// Folds in the keys from `start` on, up to the first that exceeds a maximum, and returns that one or `stop`.
// Their scores become weights.
INLINE int fold_lanes_run(const int vectors, const Band *band, int64_t first, float *scores, int start, int stop) {
    floats maxima[WIDE], totals[WIDE];
    EACH(v, vectors) maxima[v] = AT(floats, band->maxima + first + v * LANES);
    EACH(v, vectors) totals[v] = AT(floats, band->totals + first + v * LANES);
    int key = start;
    for (; key < stop; key++) {
        floats score[WIDE];
        int exceeded = 0;
        EACH(v, vectors) score[v] = AT(floats, scores + key * PANEL + v * LANES);
        EACH(v, vectors) exceeded |= exceeds(score[v], maxima[v]);
        if (exceeded) break;
        EACH(v, vectors) {
            const floats weight = weight_of(score[v], maxima[v]);
            AT(floats, scores + key * PANEL + v * LANES) = weight;
            totals[v] += weight;
        }
    }
    EACH(v, vectors) AT(floats, band->totals + first + v * LANES) = totals[v];
    add_values(vectors, band, first, scores, start, key);
    return key;
}

// Raises the maxima for one key's scores.
static void rescale_lanes(int vectors, const Band *band, int64_t first, const float *scores) {
    for (int v = 0; v < vectors; v++) {
        const int64_t query = first + v * LANES;
        floats maximum = AT(floats, band->maxima + query);
        const floats factor = raise_maximum(AT(floats, scores + v * LANES), &maximum);
        AT(floats, band->maxima + query) = maximum;
        AT(floats, band->totals + query) *= factor;
        float *outputs = band->outputs + offset_of(band, query);
        for (int64_t d = 0; d < band->size; d++) AT(floats, outputs + d * PANEL) *= factor;
    }
}

// Writes the first key of the block that each lane sees, and the one behind its last. Lanes that are not among
// `queries` see none. Returns the keys that any lane sees.
static Range find_seen(int vectors, const Band *band, int64_t first, Range queries, const Block *block, float *starts,
                       float *stops) {
    Range any = {block->count, 0};
    for (int lane = 0; lane < vectors * LANES; lane++) {
        const int64_t query = first + lane;
        const int member = query >= queries.start && query < queries.stop;
        const Range seen = member ? visible(band, query / band->group, block->position, block->count) : (Range){0, 0};
        starts[lane] = seen.start;
        stops[lane] = seen.stop;
        if (seen.start < seen.stop) any = (Range){MIN(any.start, seen.start), MAX(any.stop, seen.stop)};
    }
    return any;
}

// For the lanes that are among `queries`. The block's keys and values have been gathered.
INLINE void attend_lanes(const int vectors, const Band *band, int64_t first, Range queries, const Block *block) {
    ALIGNED float scores[BLOCK_KEYS * PANEL], starts[PANEL], stops[PANEL];
    const int masked = !block->seen_whole || first < queries.start || first + vectors * LANES > queries.stop;
    Range keys = {0, block->count};
    if (masked) keys = find_seen(vectors, band, first, queries, block, starts, stops);
    score_lanes(vectors, band, first, keys, scores);
    for (int key = keys.start; masked && key < keys.stop; key++) EACH(v, vectors) {
        float *score = scores + key * PANEL + v * LANES;
        const ints seen = (AT(floats, starts + v * LANES) <= (float)key) & (AT(floats, stops + v * LANES) > (float)key);
        AT(floats, score) = choose(seen, AT(floats, score), splat(-INFINITY));
    }

    for (int key = keys.start; key < keys.stop;) {
        key = fold_lanes_run(vectors, band, first, scores, key, keys.stop);
        if (key < keys.stop) rescale_lanes(vectors, band, first, scores + key * PANEL);
    }
}

static void attend_many(const Band *band, Range queries, const Block *block) {
    gather(band, band->key_pool, block, band->keys);
    gather(band, band->value_pool, block, band->values);
    for (int64_t panel = queries.start / PANEL * PANEL; panel < queries.stop; panel += PANEL) {
        const int64_t first = MAX(panel, queries.start / LANES * LANES);
        const int64_t stop = MIN(panel + PANEL, queries.stop);
        if (WIDE > 1 && stop - first <= LANES) attend_lanes(1, band, first, queries, block);
        else attend_lanes(WIDE, band, panel, queries, block);
    }
}

// The way for too few queries to fill the lanes, as for an answer's own tail. Keys lie along the lanes instead.

// The scores of LANES keys from `first` on. They are transposed, so that each dot product has the panels' order.
INLINE void score_few(const int queries, const Band *band, const Block *block, int first, float scores[][BLOCK_KEYS]) {
    const int64_t size = band->size, padded = band->padded;
    const uint16_t *keys[LANES];
    EACH(lane, LANES) keys[lane] = band->key_pool + block->slots[MIN(first + lane, block->count - 1)] * size;
    floats sums[FEW_QUERIES];
    EACH(q, queries) sums[q] = splat(0);
    for (int64_t d = 0; d < size; d += LANES) {
        floats square[LANES];
        if (d + LANES <= size) {
            EACH(lane, LANES) square[lane] = from_half(keys[lane] + d);
        } else {
            floats rest[LANES];
            for (int lane = 0; lane < LANES; lane++) rest[lane] = load_dimensions(keys[lane], d, size);
            EACH(lane, LANES) square[lane] = rest[lane];
        }
        transpose(square);
        EACH(i, LANES) EACH(q, queries)
            sums[q] = multiply_add(splat(band->few_queries[q * padded + d + i]), square[i], sums[q]);
    }
    EACH(q, queries) AT(floats, scores[q] + first) = sums[q];
}

// The first key from `start` on whose score exceeds the maximum, or `stop`.
static int first_exceeding(const float *scores, float maximum, int start, int stop) {
    int key = start;
    while (key + LANES <= BLOCK_KEYS && key < stop && !exceeds(AT(floats, scores + key), splat(maximum))) key += LANES;
    while (key < stop && !exceeds(splat(scores[key]), splat(maximum))) key++;
    return MIN(key, stop);
}

INLINE void add_to_totals(const int queries, float *totals, float weights[][BLOCK_KEYS], int start, int stop) {
    float sums[FEW_QUERIES];
    EACH(q, queries) sums[q] = totals[q];
    for (int key = start; key < stop; key++) EACH(q, queries) sums[q] += weights[q][key];
    EACH(q, queries) totals[q] = sums[q];
}

// As `fold_lanes_run`.
static int fold_few_run(const Band *band, Range queries, float scores[][BLOCK_KEYS], int start, int stop) {
    ALIGNED float weights[FEW_QUERIES][BLOCK_KEYS];
    const int count = queries.stop - queries.start;
    const float *maxima = band->maxima + queries.start;
    for (int q = 0; q < count; q++) stop = first_exceeding(scores[q], maxima[q], start, stop);
    if (start == stop) return stop;
    for (int q = 0; q < count; q++) for (int key = start / LANES * LANES; key < stop; key += LANES)
        AT(floats, weights[q] + key) = weight_of(AT(floats, scores[q] + key), splat(maxima[q]));
    WITH_HEIGHT(count, add_to_totals, band->totals + queries.start, weights, start, stop)
    const float *values = band->values + start * band->padded;
    for (int64_t d = 0; d < band->padded; d += PANEL)
        WITH_HEIGHT(count, float_tile, stop - start, weights[0] + start, BLOCK_KEYS, 1, values + d, band->padded,
                    band->few_outputs + d, band->padded, ACCUMULATE)
    return stop;
}

static void rescale_few(const Band *band, Range queries, float scores[][BLOCK_KEYS], int key) {
    for (int64_t query = queries.start, q = 0; query < queries.stop; query++, q++) {
        floats maximum = splat(band->maxima[query]);
        const floats factor = raise_maximum(splat(scores[q][key]), &maximum);
        band->maxima[query] = maximum[0];
        band->totals[query] *= factor[0];
        float *outputs = band->few_outputs + q * band->padded;
        for (int64_t d = 0; d < band->padded; d += LANES) AT(floats, outputs + d) *= factor;
    }
}

// The queries are in `few_queries` and `few_outputs`. With so few, the time goes to waiting for memory, so the values
// and the next keys are fetched while scores are computed.
static void attend_few(const Band *band, Range queries, const Block *block) {
    ALIGNED float scores[FEW_QUERIES][BLOCK_KEYS];
    for (int key = 0; key < block->count; key += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            prefetch(band, band->key_pool, block, key + lane + 2 * PREFETCH_KEYS);
            prefetch(band, band->value_pool, block, key + lane);
        }
        WITH_HEIGHT(queries.stop - queries.start, score_few, band, block, key, scores)
    }
    gather(band, band->value_pool, block, band->values);
    for (int64_t query = queries.start, q = 0; query < queries.stop; query++, q++) {
        const Range seen = visible(band, query / band->group, block->position, block->count);
        for (int key = 0; key < seen.start; key++) scores[q][key] = -INFINITY;
        for (int key = seen.stop; key < BLOCK_KEYS; key++) scores[q][key] = -INFINITY;
    }

    for (int key = 0; key < block->count;) {
        key = fold_few_run(band, queries, scores, key, block->count);
        if (key < block->count) rescale_few(band, queries, scores, key);
    }
}

// Copies queries or outputs from along the lanes to a line each, and back.
static void to_lines(const Band *band, Range queries, const float *panels, float *lines) {
    for (int64_t query = queries.start; query < queries.stop; query++, lines += band->padded) {
        const float *source = panels + offset_of(band, query);
        for (int64_t d = 0; d < band->padded; d++) lines[d] = d < band->size ? source[d * PANEL] : 0;
    }
}

static void from_lines(const Band *band, Range queries, const float *lines, float *panels) {
    for (int64_t query = queries.start; query < queries.stop; query++, lines += band->padded) {
        float *target = panels + offset_of(band, query);
        for (int64_t d = 0; d < band->size; d++) target[d * PANEL] = lines[d];
    }
}

// Folds a segment's keys into some rows of the band.
static void attend_segment(const Band *band, Range rows, const Segment *segment, const int64_t *slots) {
    const Range queries = {rows.start * band->group, rows.stop * band->group};
    const int few = queries.stop - queries.start <= FEW_QUERIES;
    Range keys = {segment->keys, 0};   // That any row sees.
    Range common = {0, segment->keys}; // That all rows see.
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const Range seen = visible(band, row, segment->position, segment->keys);
        keys = (Range){MIN(keys.start, seen.start), MAX(keys.stop, seen.stop)};
        common = (Range){MAX(common.start, seen.start), MIN(common.stop, seen.stop)};
    }
    if (few) {
        to_lines(band, queries, band->queries, band->few_queries);
        to_lines(band, queries, band->outputs, band->few_outputs);
    }
    for (int64_t key = keys.start; key < keys.stop; key += BLOCK_KEYS) {
        const int count = MIN(BLOCK_KEYS, keys.stop - key);
        const int following = keys.stop - key - count;
        const int seen_whole = key >= common.start && key + count <= common.stop;
        const Block block = {slots + segment->first_slot + key, segment->position + key, count, following, seen_whole};
        if (few) attend_few(band, queries, &block);
        else attend_many(band, queries, &block);
    }
    if (few) from_lines(band, queries, band->few_outputs, band->outputs);
}

// Gives the band this thread's memory, for so many queries that have seen no key. Returns 0 if there is none.
static int allocate(Band *band, int64_t queries) {
    static _Thread_local Scratch scratch;
    const int64_t padded = band->padded;
    const int64_t count = 2 * (queries * padded + queries + BLOCK_KEYS * padded + FEW_QUERIES * padded);
    band->queries = reserve(&scratch, count * sizeof(float));
    if (!band->queries) return 0;
    band->outputs = band->queries + queries * padded;
    band->totals = band->outputs + queries * padded;
    band->maxima = band->totals + queries;
    band->keys = band->maxima + queries;
    band->values = band->keys + BLOCK_KEYS * padded;
    band->few_queries = band->values + BLOCK_KEYS * padded;
    band->few_outputs = band->few_queries + FEW_QUERIES * padded;
    memset(band->queries, 0, (band->maxima - band->queries) * sizeof(float));
    for (int64_t query = 0; query < queries; query++) band->maxima[query] = -FLT_MAX;
    return 1;
}

// Where a query's numbers start in an array whose rows are `stride` apart.
INLINE int64_t line_of(const Band *band, int64_t query, int64_t stride) {
    return query / band->group * stride + query % band->group * band->size;
}

// Lays the band's `count` queries along the lanes, multiplied by `scale`.
static void read_queries(const Band *band, int64_t count, const float *source, int64_t stride, float scale) {
    for (int64_t first = 0; first < count; first += LANES) {
        const float *lines[LANES];
        for (int lane = 0; lane < LANES; lane++)
            lines[lane] = source + line_of(band, MIN(first + lane, count - 1), stride);
        float *target = band->queries + offset_of(band, first);
        for (int64_t d = 0; d < band->size; d += LANES) {
            floats square[LANES];
            EACH(lane, LANES) square[lane] = load_some(lines[lane] + d, band->size - d, 0);
            transpose(square);
            EACH(i, LANES) AT(floats, target + (d + i) * PANEL) = square[i] * scale;
        }
    }
}

// Writes the outputs of the band's `count` queries, divided by their totals.
static void write_results(const Band *band, int64_t count, float *target, int64_t stride) {
    for (int64_t first = 0; first < count; first += LANES) {
        float *lines[LANES];
        const int lanes = MIN(LANES, count - first);
        for (int lane = 0; lane < lanes; lane++) lines[lane] = target + line_of(band, first + lane, stride);
        const float *source = band->outputs + offset_of(band, first);
        const floats inverse = 1 / AT(floats, band->totals + first);
        for (int64_t d = 0; d < band->size; d += LANES) {
            floats square[LANES];
            // Adding 0 turns -0 into 0. A key with the weight 0 can change that sign, and nothing else.
            EACH(i, LANES) square[i] = AT(floats, source + (d + i) * PANEL) * inverse + 0.0f;
            transpose(square);
            for (int lane = 0; lane < lanes; lane++) store_some(lines[lane] + d, band->size - d, square[lane]);
        }
    }
}

// The rows of a band: enough for whole panels, and more for as long as each thread still gets several tasks.
static int64_t band_height(int64_t rows, int64_t group, int64_t kv_heads, int threads) {
    int64_t height = PANEL / MIN(PANEL, group & -group);
    while (height * group < BAND_QUERIES && CEIL_DIV(rows, 2 * height) * kv_heads >= 4 * threads) height *= 2;
    return height;
}

int attend(const AttentionPlan *plan, const float *queries, int64_t stride, int64_t heads, int64_t size, float scale,
           const float *sinks, const uint16_t *keys, const uint16_t *values, int64_t kv_heads, int64_t pool_slots,
           float *out, int threads) {
    const int64_t group = heads / kv_heads;
    const int64_t height = band_height(plan->rows, group, kv_heads, threads);
    const int64_t bands = CEIL_DIV(plan->rows, height);
    const float to_bits = scale * LOG2_E;
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < bands * kv_heads; task++) {
        const int64_t kv_head = task % kv_heads;
        const int64_t first_row = (bands - 1 - task / kv_heads) * height; // Last rows have the most keys, and go first.
        const int64_t rows = MIN(height, plan->rows - first_row);
        Band band = {
            .size = size,
            .padded = CEIL_DIV(size, PANEL) * PANEL,
            .group = group,
            .window = plan->window,
            .positions = plan->positions + first_row,
            .key_pool = keys + kv_head * pool_slots * size,
            .value_pool = values + kv_head * pool_slots * size,
        };
        if (!allocate(&band, height * group)) {
            failed = 1;
            continue;
        }

        const int64_t first_head = kv_head * group;
        read_queries(&band, rows * group, queries + first_row * stride + first_head * size, stride, to_bits);
        for (int64_t query = 0; sinks && query < rows * group; query++)
            fold_sink(&band, query, sinks[first_head + query % group] * LOG2_E);
        for (const Segment *segment = plan->segments; segment < plan->segments + plan->segment_count; segment++) {
            const int64_t start = segment->first_row - first_row;
            const Range own = {MAX(0, start), MIN(rows, start + segment->rows)};
            if (own.start < own.stop) attend_segment(&band, own, segment, plan->slots);
        }
        write_results(&band, rows * group, out + (first_row * heads + first_head) * size, heads * size);
    }
    return failed;
}

// Values are stored with `nan_to_zero`: other sequences' lanes multiply them by 0, and must not be spoiled. A key that
// is not a number still spoils its own sequence.
void store(const float *source, int64_t rows, int64_t stride, int64_t kv_heads, int64_t size, uint16_t *pool,
           int64_t pool_slots, const int64_t *targets, int nan_to_zero, int threads) {
#pragma omp parallel for collapse(2) num_threads(threads) if (rows > 64) // Its cost is that of fresh pages.
    for (int64_t head = 0; head < kv_heads; head++) for (int64_t row = 0; row < rows; row++) {
        const float *from = source + row * stride + head * size;
        uint16_t *to = pool + (head * pool_slots + targets[row]) * size;
        for (int64_t d = 0; d < size; d += LANES) {
            floats x = load_some(from + d, size - d, 0);
            x = lesser(splat(LARGEST_HALF), greater(splat(-LARGEST_HALF), x));
            const halves half = to_half(nan_to_zero ? choose(x == x, x, splat(0)) : x);
            if (d + LANES <= size) AT(halves, to + d) = half;
            else memcpy(to + d, &half, (size - d) * sizeof(uint16_t));
        }
    }
}
