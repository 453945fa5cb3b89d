// Memory that a thread keeps from call to call, so that no call pays for fresh pages.
#pragma once
#include <stdlib.h>

typedef struct {
    void *start;
    size_t size;
} Scratch;

// At least `size` bytes with any contents, or null if memory ran out.
static inline void *reserve(Scratch *scratch, size_t size) {
    if (size > scratch->size || !scratch->start) {
        free(scratch->start);
        scratch->size = (size + 64) / 64 * 64;
        scratch->start = aligned_alloc(64, scratch->size);
    }
    return scratch->start;
}
