// Chooses each row's experts, and their shares of its result.
#include "functions.h"
#include "scratch.h"

// `best` is room for [rows][used].
static void route_by_softmax(const Routing *routing, const float *scores, int64_t rows, float *best, int64_t *chosen,
                             float *shares, int threads) {
    const int64_t used = routing->used;
    top_k(scores, rows, routing->count, used, best, chosen, threads);
    log_softmax(best, rows, used, shares, threads);
    activate(shares, rows, used, used, EXP, shares, threads);
}

// `ranks` is room for [rows][count].
static void route_by_sigmoid(const Routing *routing, const float *scores, int64_t rows, float *ranks, int64_t *chosen,
                             float *shares, int threads) {
    const int64_t count = routing->count;
    const int64_t used = routing->used;
    activate(scores, rows, count, count, SIGMOID, ranks, threads);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t expert = 0; expert < count; expert++) ranks[row * count + expert] += routing->biases[expert];
    top_k(ranks, rows, count, used, shares, chosen, threads);

    // The biases count only for the ranking.
    for (int64_t i = 0; i < rows * used; i++) shares[i] = scores[i / used * count + chosen[i]];
    activate(shares, rows, used, used, SIGMOID, shares, threads);
    if (!routing->normalises) return;
    for (float *own = shares; own < shares + rows * used; own += used) {
        const float total = sum_of(own, used) + routing->epsilon;
        for (int64_t i = 0; i < used; i++) own[i] /= total;
    }
}

int route_rows(const Routing *routing, const float *scores, int64_t rows, int64_t *chosen, float *shares, int threads) {
    static _Thread_local Scratch scratch;
    float *room = reserve(&scratch, rows * routing->count * sizeof(float));
    if (!room) return 1;
    if (routing->biases) route_by_sigmoid(routing, scores, rows, room, chosen, shares, threads);
    else route_by_softmax(routing, scores, rows, room, chosen, shares, threads);
    if (routing->scales)
        for (int64_t i = 0; i < rows * routing->used; i++) shares[i] *= routing->scales[chosen[i]];
    return 0;
}
