// Causal attention over pooled 16-bit keys and values, [kv heads][slots][size], by the segments of `segments.py`.
//
// A task is one KV head for a band of rows. Its queries lie along the lanes, so keys are used as they are stored, all
// rows under a prefix read it once, and the softmax needs no sum across lanes.
#include "vectors.h"

#define KEYS 96 // So many at a time.
#define FEW_QUERIES 6
#define NOTHING -1e30f

typedef struct { int64_t first_row, rows, first_slot, keys, position; } Segment;

typedef struct {
    int64_t size, padded, group, window;
    const int64_t *positions;      // Of the band's rows.
    float *queries, *outputs;      // [panels][size][PANEL]
    float *highest, *totals;       // [panels][PANEL]
    float *keys, *values;          // [KEYS][padded]
    float *row_queries, *row_sums; // [FEW_QUERIES][padded]
} Band;

INLINE int64_t lane_of(const Band *b, int64_t query) { return query / PANEL * PANEL * b->size + query % PANEL; }

static void gather(const Band *b, const uint16_t *pool, const int64_t *slots, int count, int ahead, float *room) {
    const int64_t size = b->size, padded = b->padded;
    for (int key = 0; key < count; key++, room += padded) {
        const uint16_t *source = pool + slots[key] * size;
        if (key + 8 < count + ahead)
            for (int d = 0; d < size; d += 32) __builtin_prefetch(pool + slots[key + 8] * size + d);
        int d = 0;
        for (; d + LANES <= size; d += LANES) AT(floats, room + d) = from_half(source + d);
        for (; d < padded; d += LANES) {
            uint16_t rest[LANES] = {0};
            if (d < size) memcpy(rest, source + d, 2 * (size - d));
            AT(floats, room + d) = from_half(rest);
        }
    }
}

// The queries from `first` to `last` see those of `count` keys, from `position` on, that their rows' positions allow.
static void attend_panel(const Band *b, int64_t panel, int64_t first, int64_t last, int64_t position, int count) {
    ALIGNED float scores[KEYS * PANEL], keep[PANEL], oldest[PANEL], newest[PANEL];
    int start = count, stop = 0, masked = 0;
    for (int lane = 0; lane < PANEL; lane++) {
        const int64_t query = panel * PANEL + lane, member = query >= first && query < last;
        const int64_t own = member ? b->positions[query / b->group] - position : -1;
        const int low = b->window ? MIN(count, MAX(0, own - b->window + 1)) : 0, high = MAX(-1, MIN(own, count - 1));
        oldest[lane] = low, newest[lane] = high, masked |= low > 0 || high < count - 1;
        if (low <= high) start = MIN(start, low), stop = MAX(stop, high + 1);
    }
    if (start >= stop) return;
    const float *queries = b->queries + panel * PANEL * b->size;
    for (int key = start; key < stop; key += TILE)
        WITH_HEIGHT(MIN(TILE, stop - key), float_tile, b->size, b->keys + key * b->padded, b->padded, 1, queries, PANEL,
                    scores + key * PANEL, PANEL, 0)

    floats most[WIDE], sums[WIDE];
    EACH(v, WIDE) most[v] = AT(floats, b->highest + panel * PANEL + v * LANES), sums[v] = splat(0);
    for (int key = start; key < stop; key++) EACH(v, WIDE) {
        floats score = AT(floats, scores + key * PANEL + v * LANES);
        if (masked) {
            ints seen = (AT(floats, oldest + v * LANES) <= (float)key) & (AT(floats, newest + v * LANES) >= (float)key);
            score = AT(floats, scores + key * PANEL + v * LANES) = choose(seen, score, splat(-INFINITY));
        }
        most[v] = greater(score, most[v]);
    }
    for (int key = start; key < stop; key++) EACH(v, WIDE) {
        float *score = scores + key * PANEL + v * LANES;
        sums[v] += AT(floats, score) = exp2_of(AT(floats, score) - most[v]);
    }
    EACH(v, WIDE) {
        const int64_t at = panel * PANEL + v * LANES;
        floats kept = AT(floats, keep + v * LANES) = exp2_of(AT(floats, b->highest + at) - most[v]);
        AT(floats, b->totals + at) = AT(floats, b->totals + at) * kept + sums[v];
        AT(floats, b->highest + at) = most[v];
    }
    for (int64_t d = 0; d < b->size; d += TILE)
        WITH_HEIGHT(MIN(TILE, b->size - d), float_tile, stop - start, b->values + start * b->padded + d, 1, b->padded,
                    scores + start * PANEL, PANEL, b->outputs + (panel * b->size + d) * PANEL, PANEL, keep)
}

// Too few queries to fill the lanes, as for an answer's own tail: each head's dimensions lie along them instead.
static void attend_few(const Band *b, int64_t first, int queries, int64_t position, int count) {
    ALIGNED float scores[FEW_QUERIES][KEYS];
    const int64_t padded = b->padded;
    for (int q = 0; q < queries; q++) {
        const int64_t query = first + q, own = b->positions[query / b->group] - position;
        const int low = b->window ? MIN(count, MAX(0, own - b->window + 1)) : 0, high = MAX(-1, MIN(own, count - 1));
        float most = b->highest[query];
        for (int key = 0; key < KEYS; key += LANES) AT(floats, scores[q] + key) = splat(-INFINITY);
        for (int key = low; key <= high; key++) {
            floats sums[WIDE] = {{0}};
            for (int64_t d = 0; d < padded; d += PANEL) EACH(v, WIDE)
                sums[v] += AT(floats, b->keys + key * padded + d + v * LANES) * AT(floats, b->row_queries + q * padded + d + v * LANES);
            EACH(v, WIDE - 1) sums[0] += sums[v + 1];
            const float score = scores[q][key] = total(sums[0]);
            most = MAX(score, most);
        }
        floats sum = splat(0);
        for (int key = 0; key < count; key += LANES)
            sum += AT(floats, scores[q] + key) = exp2_of(AT(floats, scores[q] + key) - most);
        const float kept = exp2_of(splat(b->highest[query] - most))[0];
        b->totals[query] = b->totals[query] * kept + total(sum), b->highest[query] = most;
        for (int64_t d = 0; d < padded; d += LANES) AT(floats, b->row_sums + q * padded + d) *= kept;
    }
    for (int q = 0; q < queries; q += TILE) for (int64_t d = 0; d < padded; d += PANEL)
        WITH_HEIGHT(MIN(TILE, queries - q), float_tile, count, scores[q], KEYS, 1, b->values + d, padded,
                    b->row_sums + q * padded + d, padded, ONES)
}

static void attend_segment(const Band *b, const Segment *segment, int64_t first_row, int64_t last_row,
                           const uint16_t *keys, const uint16_t *values, const int64_t *slots) {
    const int64_t first = first_row * b->group, last = last_row * b->group, few = last - first <= FEW_QUERIES;
    int64_t start = segment->keys, stop = 0;
    for (int64_t row = first_row; row < last_row; row++) {
        const int64_t own = b->positions[row] - segment->position;
        start = MIN(start, b->window ? MAX(0, own - b->window + 1) : 0), stop = MAX(stop, MIN(own + 1, segment->keys));
    }
    for (int64_t q = 0; few && q < last - first; q++) for (int64_t d = 0, lane = lane_of(b, first + q); d < b->padded; d++) {
        b->row_queries[q * b->padded + d] = d < b->size ? b->queries[lane + d * PANEL] : 0;
        b->row_sums[q * b->padded + d] = d < b->size ? b->outputs[lane + d * PANEL] : 0;
    }
    for (int64_t key = start; key < stop; key += KEYS) {
        const int count = MIN(KEYS, stop - key), ahead = MIN(8, stop - key - count);
        gather(b, keys, slots + segment->first_slot + key, count, ahead, b->keys);
        gather(b, values, slots + segment->first_slot + key, count, ahead, b->values);
        if (few) attend_few(b, first, last - first, segment->position + key, count);
        else for (int64_t panel = first / PANEL; panel * PANEL < last; panel++)
            attend_panel(b, panel, first, last, segment->position + key, count);
    }
    for (int64_t q = 0; few && q < last - first; q++) for (int64_t d = 0, lane = lane_of(b, first + q); d < b->size; d++)
        b->outputs[lane + d * PANEL] = b->row_sums[q * b->padded + d];
}

// `queries` are [rows][heads][size] with rows `stride` apart. Returns nonzero if memory ran out.
EXPORT int attend(const float *queries, int64_t rows, int64_t stride, int64_t heads, int64_t size, float scale,
                  const uint16_t *keys, const uint16_t *values, int64_t kv_heads, int64_t pool_slots,
                  const Segment *segments, int64_t count, const int64_t *slots, const int64_t *positions,
                  int64_t window, float *out, int64_t threads) {
    const int64_t group = heads / kv_heads, padded = COVER(size, PANEL) * PANEL;
    int64_t band = PANEL / MIN(PANEL, group & -group); // The fewest rows that fill whole panels.
    while (band * group < 96 && COVER(rows, 2 * band) * kv_heads >= 4 * threads) band *= 2;
    const int64_t bands = COVER(rows, band), lanes = band * group;
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < bands * kv_heads; task++) {
        static _Thread_local Scratch scratch;
        float *room = reserve(&scratch, sizeof(float) * 2 * (lanes * (size + 1) + (KEYS + FEW_QUERIES) * padded));
        if (!room) { failed = 1; continue; }
        // The last rows of a prompt have the most keys, and go first.
        const int64_t head = task % kv_heads, first = (bands - 1 - task / kv_heads) * band;
        const int64_t height = MIN(band, rows - first), pool = head * pool_slots * size;
        Band b = {.size = size, .padded = padded, .group = group, .window = window, .positions = positions + first};
        b.queries = room, b.outputs = b.queries + lanes * size, b.totals = b.outputs + lanes * size;
        b.highest = b.totals + lanes, b.keys = b.highest + lanes, b.values = b.keys + KEYS * padded;
        b.row_queries = b.values + KEYS * padded, b.row_sums = b.row_queries + FEW_QUERIES * padded;
        memset(room, 0, sizeof(float) * lanes * (2 * size + 1));
        for (int64_t q = 0; q < lanes; q++) b.highest[q] = NOTHING;
        for (int64_t q = 0; q < height * group; q++) {
            const float *source = queries + (first + q / group) * stride + (head * group + q % group) * size;
            for (int64_t d = 0, lane = lane_of(&b, q); d < size; d++) b.queries[lane + d * PANEL] = source[d] * (scale * LOG2_E);
        }
        for (const Segment *segment = segments; segment < segments + count; segment++) {
            const int64_t low = MAX(0, segment->first_row - first);
            const int64_t high = MIN(height, segment->first_row + segment->rows - first);
            if (low < high) attend_segment(&b, segment, low, high, keys + pool, values + pool, slots);
        }
        for (int64_t q = 0; q < height * group; q++) {
            float *target = out + ((first + q / group) * heads + head * group + q % group) * size;
            const float inverse = 1 / b.totals[q];
            for (int64_t d = 0, lane = lane_of(&b, q); d < size; d++) target[d] = b.outputs[lane + d * PANEL] * inverse;
        }
    }
    return failed;
}

// Rounds [rows][kv heads][size] into the pool. With `numbers`, what is no number becomes 0: a value is multiplied by
// the zero weights of its neighbours' lanes, and must not spoil them. Its key still spoils its own sequence.
EXPORT int store(const float *source, int64_t rows, int64_t stride, int64_t kv_heads, int64_t size, uint16_t *pool,
                 int64_t pool_slots, const int64_t *targets, int64_t numbers, int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads) if (rows > 64) // Its cost is that of fresh pages.
    for (int64_t head = 0; head < kv_heads; head++) for (int64_t row = 0; row < rows; row++) {
        const float *from = source + row * stride + head * size;
        uint16_t *to = pool + (head * pool_slots + targets[row]) * size;
        for (int64_t d = 0; d < size; d += LANES) {
            floats x = splat(0);
            if (d + LANES <= size) x = AT(floats, from + d);
            else memcpy(&x, from + d, 4 * (size - d));
            x = lesser(splat(65504), greater(splat(-65504), x));
            const halves half = to_half(numbers ? choose(x == x, x, splat(0)) : x);
            if (d + LANES <= size) AT(halves, to + d) = half;
            else memcpy(to + d, &half, 2 * (size - d));
        }
    }
    return 0;
}
