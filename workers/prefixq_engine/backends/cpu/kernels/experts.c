// A layer's experts: sorts the rows by expert, takes them through their experts' matrices, and mixes the results.
//
// A row has a *place* in that order for each of its experts. A task is some panels of one expert for a band of its
// places. Threads take the tasks one by one, so they stay busy however unevenly the rows choose.
#include "functions.h"
#include "matmul.h"

#define TASKS_PER_THREAD 16 // Bands are cut into parts until there are so many, so that the threads end together.

// Neighbouring places of one expert, at most BAND.
typedef struct {
    int64_t expert;
    int64_t first;
    int64_t height;
} Band;

// One call's rows in the order of their experts, and what has been computed of them.
typedef struct {
    Band *bands;
    int64_t band_count;
    int64_t *places; // [rows][used]
    int64_t *rows;   // Of each place.
    float *inner;    // [places][the inputs of `downs`]
    float *results;  // [places][width]
} Sorted;

// Cuts an expert's places into as few bands as there can be, of about equal numbers of whole tiles.
static void add_bands(Sorted *sorted, int64_t expert, int64_t first, int64_t count) {
    if (count == 0) return;
    const int64_t height = CEIL_DIV(CEIL_DIV(count, CEIL_DIV(count, BAND)), TILE) * TILE;
    for (int64_t done = 0; done < count; done += height)
        sorted->bands[sorted->band_count++] = (Band){expert, first + done, MIN(height, count - done)};
}

// Fills the bands, the places and their rows, and finds room for the rest. Returns nonzero if memory ran out.
static int sort_by_expert(const Experts *experts, const Mix *mix, Sorted *sorted) {
    static _Thread_local Scratch bands, places, rows, inner, results;
    const int64_t place_count = mix->rows * mix->used;
    *sorted = (Sorted){
        .bands = reserve(&bands, (experts->count + place_count / BAND) * sizeof(Band)),
        .places = reserve(&places, place_count * sizeof(int64_t)),
        .rows = reserve(&rows, place_count * sizeof(int64_t)),
        .inner = reserve(&inner, place_count * experts->downs.inputs * sizeof(float)),
        .results = reserve(&results, place_count * experts->width * sizeof(float)),
    };
    if (!(sorted->bands && sorted->places && sorted->rows && sorted->inner && sorted->results)) return 1;

    int64_t counts[experts->count];
    memset(counts, 0, sizeof counts);
    for (int64_t i = 0; i < place_count; i++) counts[mix->chosen[i]]++;

    int64_t next_places[experts->count];
    for (int64_t expert = 0, first = 0; expert < experts->count; expert++) {
        next_places[expert] = first;
        add_bands(sorted, expert, first, counts[expert]);
        first += counts[expert];
    }

    for (int64_t i = 0; i < place_count; i++) {
        const int64_t place = next_places[mix->chosen[i]]++;
        sorted->places[i] = place;
        sorted->rows[place] = i / mix->used;
    }
    return 0;
}

// Copies rows of x to `room`, in the form in which the matrix multiplies them. Returns nonzero if memory ran out.
// `rows` has their numbers. If it is null, they are the first of x.
static int gather(const Matrix *m, const float *x, int64_t stride, const int64_t *rows, int height, Scratch *room,
                  Inputs *in) {
    *in = (Inputs){x, stride};
    if (takes_bytes(m)) {
        if (reserve_rounded(m, BAND, room, in)) return 1;
        for (int row = 0; row < height; row++) round_row(m, in, row, x + (rows ? rows[row] : row) * stride);
    } else if (rows) {
        float *copy = reserve(room, BAND * m->inputs * sizeof(float));
        if (!copy) return 1;
        for (int row = 0; row < height; row++)
            memcpy(copy + row * m->inputs, x + rows[row] * stride, m->inputs * sizeof(float));
        in->x = copy;
        in->stride = m->inputs;
    }
    return 0;
}

INLINE floats clamped_swiglu(const Experts *experts, floats gate, floats up) {
    const floats limit = splat(experts->limit);
    const floats clamped_gate = lesser(limit, gate);
    const floats clamped_up = lesser(limit, greater(-limit, up));
    return apply(SIGMOID, clamped_gate * experts->slope) * clamped_gate * (clamped_up + 1);
}

// One vector of an expert's inner row. `gate` is read only if the experts have gates.
INLINE floats inner_of(const Experts *experts, const float *gate, floats up) {
    if (experts->inner == GATED) return apply(experts->function, AT(floats, gate)) * up;
    if (experts->inner == CLAMPED_SWIGLU) return clamped_swiglu(experts, AT(floats, gate), up);
    const floats positive = greater(splat(0), up);
    return positive * positive;
}

// One of so many parts of a band's inner rows. Returns nonzero if memory ran out.
static int project_up(const Experts *experts, const Sorted *sorted, Band band, int64_t part, int64_t parts,
                      const float *x, int64_t stride) {
    static _Thread_local Scratch up_room, gate_room;
    const Matrix *gates = &experts->gates;
    const Matrix *ups = &experts->ups;
    const int64_t *rows = sorted->rows + band.first;
    const int has_gates = experts->inner != SQUARED_RELU;

    Inputs up_in;
    if (gather(ups, x, stride, rows, band.height, &up_room, &up_in)) return 1;
    Inputs gate_in = up_in;
    const int gates_differ = has_gates && !take_same_inputs(gates, ups);
    if (gates_differ && gather(gates, x, stride, rows, band.height, &gate_room, &gate_in)) return 1;

    const int64_t size = experts->downs.inputs;
    const int64_t panels = CEIL_DIV(size, PANEL);
    float *inner = sorted->inner + band.first * size;
    for (int64_t panel = panels * part / parts; panel < panels * (part + 1) / parts; panel++) {
        ALIGNED float gate_sums[BAND * PANEL], up_sums[BAND * PANEL];
        for (int row = 0; row < band.height; row++) __builtin_prefetch(inner + row * size + panel * PANEL, 1, 2);
        if (has_gates) multiply_panel(gates, band.expert * panels + panel, &gate_in, 0, band.height, gate_sums);
        multiply_panel(ups, band.expert * panels + panel, &up_in, 0, band.height, up_sums);
        for (int row = 0; row < band.height; row++) EACH(v, WIDE) {
            const int at = row * PANEL + v * LANES;
            const int64_t column = panel * PANEL + v * LANES;
            const floats y = inner_of(experts, gate_sums + at, AT(floats, up_sums + at));
            store_some(inner + row * size + column, size - column, y);
        }
    }
    return 0;
}

// One of so many parts of a band's results. Returns nonzero if memory ran out.
static int project_down(const Experts *experts, const Sorted *sorted, Band band, int64_t part, int64_t parts) {
    static _Thread_local Scratch room;
    const Matrix *downs = &experts->downs;
    const float *inner = sorted->inner + band.first * downs->inputs;
    Inputs in;
    if (gather(downs, inner, downs->inputs, 0, band.height, &room, &in)) return 1;

    const int64_t width = experts->width;
    const int64_t panels = CEIL_DIV(width, PANEL);
    float *results = sorted->results + band.first * width;
    for (int64_t panel = panels * part / parts; panel < panels * (part + 1) / parts; panel++) {
        ALIGNED float sums[BAND * PANEL];
        for (int row = 0; row < band.height; row++) __builtin_prefetch(results + row * width + panel * PANEL, 1, 2);
        multiply_panel(downs, band.expert * panels + panel, &in, 0, band.height, sums);
        for (int row = 0; row < band.height; row++) EACH(v, WIDE) {
            const int64_t column = panel * PANEL + v * LANES;
            store_some(results + row * width + column, width - column, AT(floats, sums + row * PANEL + v * LANES));
        }
    }
    return 0;
}

void mix_experts(const Mix *mix, const float *results, const int64_t *places, int64_t width, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (mix->rows * mix->used * width > WORTH_THREADS)
    for (int64_t row = 0; row < mix->rows; row++) {
        const floats shared_share = apply(SIGMOID, splat(mix->shared ? mix->shared_gates[row] : 0));
        for (int64_t d = 0; d < width; d += LANES) {
            const int64_t at = row * width + d;
            const int64_t left = width - d;
            floats sum = splat(0);
            for (int64_t i = row * mix->used; i < (row + 1) * mix->used; i++)
                sum = multiply_add(load_some(results + places[i] * width + d, left, 0), splat(mix->shares[i]), sum);
            if (mix->shared) sum += load_some(mix->shared + at, left, 0) * shared_share;
            if (mix->residual) sum += load_some(mix->residual + at, left, 0);
            store_some(out + at, left, sum);
        }
    }
}

int run_experts(const Experts *experts, const Routing *routing, const float *scores, const Mix *mix, const float *x,
                int64_t stride, float *out, int threads) {
    if (mix->rows == 0) return 0;
    if (routing && route_rows(routing, scores, mix->rows, mix->chosen, mix->shares, threads)) return 1;
    Sorted sorted;
    if (sort_by_expert(experts, mix, &sorted)) return 1;

    const int64_t most_parts = CEIL_DIV(MIN(experts->downs.inputs, experts->width), PANEL);
    const int64_t parts = MIN(most_parts, CEIL_DIV(TASKS_PER_THREAD * threads, sorted.band_count));
    const int64_t tasks = sorted.band_count * parts;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < tasks; task++)
            failed |= project_up(experts, &sorted, sorted.bands[task / parts], task % parts, parts, x, stride);
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < tasks; task++)
            failed |= project_down(experts, &sorted, sorted.bands[task / parts], task % parts, parts);
    }
    if (failed) return 1;
    mix_experts(mix, sorted.results, sorted.places, experts->width, out, threads);
    return 0;
}
