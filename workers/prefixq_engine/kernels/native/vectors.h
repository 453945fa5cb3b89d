// Vectors as wide as the instruction set has them. Only this file names an instruction.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

// LANES and DOT_BYTES may be given, which runs another processor's code path on plain definitions.
#ifndef LANES
#if defined(__AVX512BW__)
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i x86;
#elif defined(__AVX2__)
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i x86;
#else
#define LANES 4
#endif
#endif
#if !defined(DOT_BYTES) && (defined(__AVX512VNNI__) || defined(__AVXVNNI__))
#define DOT_BYTES 1
#endif

#define PANEL 16 // The columns of a tile.
#define WIDE (PANEL / LANES)
#if LANES == 16
#define TILE 8 // Its rows: as many as the registers hold.
#elif LANES == 8 || defined(__aarch64__)
#define TILE 6
#else
#define TILE 3
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH(index, count) UNROLLED for (int index = 0; index < (count); index++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COVER(count, size) (((count) + (size) - 1) / (size))

// Calls `function` with its first argument as a constant from 1 to TILE, so that each height is compiled by itself.
#define HEIGHT(n, function, ...) case n: if (n <= TILE) function(MIN(n, TILE), __VA_ARGS__); break;
#define WITH_HEIGHT(rows, ...) switch (rows) { HEIGHT(1, __VA_ARGS__) HEIGHT(2, __VA_ARGS__) HEIGHT(3, __VA_ARGS__) \
    HEIGHT(4, __VA_ARGS__) HEIGHT(5, __VA_ARGS__) HEIGHT(6, __VA_ARGS__) HEIGHT(7, __VA_ARGS__) HEIGHT(8, __VA_ARGS__) }

#define VECTOR(type, name, bytes) typedef type name __attribute__((vector_size(bytes)))
VECTOR(float, floats, 4 * LANES);
VECTOR(int32_t, ints, 4 * LANES);
VECTOR(uint32_t, bits, 4 * LANES);
VECTOR(int16_t, words, 4 * LANES);
VECTOR(uint8_t, bytes, 4 * LANES);
VECTOR(uint16_t, halves, 2 * LANES);
VECTOR(int8_t, quarters, LANES);
#define AT(type, address) (((struct __attribute__((packed, may_alias)) { type vector; } *)(address))->vector)
#define AS(type, vector) __builtin_convertvector(vector, type)

// Keeps a sum in its register. The compiler would otherwise reorder a tile's additions, and spill.
#ifdef X86
#define PIN(vector) __asm__("" : "+v"(vector))
#else
#define PIN(vector)
#endif

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }
INLINE floats from_bfloat16(const uint16_t *source) { return (floats)(AS(bits, AT(halves, source)) << 16); }

#ifdef X86
#if LANES == 16
#define NARROW __m256i
INLINE float total(floats x) { return _mm512_reduce_add_ps(x); }
INLINE float largest(floats x) { return _mm512_reduce_max_ps(x); }
INLINE void to_bytes(int8_t *target, const ints *block) { EACH(v, 2) AT(quarters, target + 16 * v) = AS(quarters, block[v]); }
INLINE bytes look_up(const uint8_t *table, bytes codes) {
    return (bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (x86)codes);
}
INLINE floats from_bytes(const int8_t *source) {
    return AS(floats, (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)source)));
}
#else
#define NARROW __m128i
#define REDUCE(operation, x) __m128 r = operation(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1)); \
    r = operation(r, _mm_movehl_ps(r, r)); return operation(r, _mm_movehdup_ps(r))[0]
INLINE float total(floats x) { REDUCE(_mm_add_ps, x); }
INLINE float largest(floats x) { REDUCE(_mm_max_ps, x); }
INLINE void to_bytes(int8_t *target, const ints *block) {
    x86 low = _mm256_packs_epi32((x86)block[0], (x86)block[1]), high = _mm256_packs_epi32((x86)block[2], (x86)block[3]);
    x86 order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    AT(ints, target) = (ints)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order);
}
INLINE bytes look_up(const uint8_t *table, bytes codes) {
    return (bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), (x86)codes);
}
INLINE floats from_bytes(const int8_t *source) {
    return AS(floats, (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source)));
}
#endif
INLINE floats neighbours(floats x) { return X86(permute_ps)(x, 0xb1); }
// Both give `b` if either is not a number.
INLINE floats greater(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats lesser(floats a, floats b) { return X86(min_ps)(a, b); }
INLINE floats from_half(const uint16_t *source) { return X86(cvtph_ps)((NARROW)AT(halves, source)); }
INLINE halves to_half(floats x) { return (halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }
// Each lane of the result is the sum of two neighbouring products. In `dot_bytes`, it is of four.
INLINE ints pair_words(ints a, ints b) { return (ints)X86(madd_epi16)((x86)a, (x86)b); }
INLINE words pair_bytes(ints codes, ints x) { return (words)X86(maddubs_epi16)((x86)codes, (x86)x); }
#ifdef __AVX512VNNI__
INLINE ints dot_bytes(ints sum, ints codes, ints x) { return (ints)X86(dpbusd_epi32)((x86)sum, (x86)codes, (x86)x); }
#elif defined(__AVXVNNI__)
INLINE ints dot_bytes(ints sum, ints codes, ints x) { return (ints)X86(dpbusd_avx_epi32)((x86)sum, (x86)codes, (x86)x); }
#endif

#else
INLINE floats greater(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats lesser(floats a, floats b) { return choose(a < b, a, b); }
INLINE floats neighbours(floats x) {
    floats swapped;
    EACH(lane, LANES) swapped[lane] = x[lane ^ 1];
    return swapped;
}
INLINE void to_bytes(int8_t *target, const ints *block) { EACH(k, 32) target[k] = block[k / LANES][k % LANES]; }
INLINE float total(floats x) {
    float sum = 0;
    EACH(lane, LANES) sum += x[lane];
    return sum;
}
INLINE float largest(floats x) {
    float most = x[0];
    EACH(lane, LANES) most = MAX(most, x[lane]);
    return most;
}
INLINE bytes look_up(const uint8_t *table, bytes codes) {
    for (int lane = 0; lane < 4 * LANES; lane++) codes[lane] = table[codes[lane]];
    return codes;
}
INLINE floats from_bytes(const int8_t *source) { return AS(floats, AS(ints, AT(quarters, source))); }
INLINE floats from_half(const uint16_t *source) {
    ints half = AS(ints, AT(halves, source)), size = half & 0x7fff;
    floats normal = (floats)(((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000));
    return (floats)((bits)choose(size < 0x400, AS(floats, size) * 0x1p-24f, normal) | (bits)(half >> 15) << 31);
}
INLINE halves to_half(floats x) { // Of a number within the type's range, or of none.
    ints size = (ints)magnitude(x), normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    ints small = (ints)(magnitude(x) + 0.5f) - (ints)splat(0.5f);
    ints half = (ints)choose(size < (113 << 23), (floats)small, (floats)normal);
    return AS(halves, (half & (x == x)) | (0x7e00 & (x != x)) | ((ints)x >> 16 & 0x8000));
}
INLINE ints pair_words(ints a, ints b) {
    return ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
INLINE words pair_bytes(ints codes, ints x) {
    return ((words)codes & 255) * ((words)((bits)x << 8 & 0xff00ff00) >> 8) + ((words)codes >> 8 & 255) * ((words)x >> 8);
}
INLINE ints dot_bytes(ints sum, ints codes, ints x) {
    EACH(byte, 4) sum += (codes >> 8 * byte & 255) * ((ints)((bits)x << (24 - 8 * byte)) >> 24);
    return sum;
}
#endif

// Adds byte products to 16-bit sums, or to 32-bit ones. Written out, they add in place, where compilers copy each sum.
#define ONE_WORDS (0x10001 + (ints){0})
#if defined(X86) && !defined(DOT_BYTES)
INLINE ints add_pairs(ints sum, ints codes, ints x) {
    ints pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1\nvpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(codes), "v"(x));
    return sum;
}
INLINE ints dot_bytes(ints sum, ints codes, ints x) {
    static const ALIGNED int32_t ones[LANES] = {[0 ... LANES - 1] = 0x10001};
    ints pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1\nvpmaddwd %4, %1, %1\nvpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(pairs) : "v"(codes), "v"(x), "m"(ones));
    return sum;
}
#else
INLINE ints add_pairs(ints sum, ints codes, ints x) { return (ints)((words)sum + pair_bytes(codes, x)); }
#endif

INLINE ints splat_bits(const void *source) { // As a float, which loads without an arithmetic port.
    float value;
    memcpy(&value, source, 4);
#ifdef X86
    return (ints)X86(set1_ps)(value);
#else
    int32_t same;
    memcpy(&same, source, 4);
    return same + (ints){0};
#endif
}

#define ROUNDER 0x1.8p23f // Adding it leaves the nearest integer in a float's low bits.

// 2 to the power x, for x up to 127. Below -100 it is 0, which keeps slow denormal numbers out of what follows.
INLINE floats exp2_of(floats x) {
    floats bounded = greater(splat(-100), x), shifted = bounded + ROUNDER, f = bounded - (shifted - ROUNDER);
    floats p = ((((1.3264727e-3f * f + 9.6715127e-3f) * f + 5.5507337e-2f) * f + 0.24022242f) * f + 0.69314698f) * f + 1;
    return (floats)((ints)(p * (floats)(((bits)shifted + 127) << 23)) & ~(x < -100));
}
#define LOG2_E 1.44269504f
INLINE floats times_sigmoid(floats x, floats of) { return x / (1 + exp2_of(lesser(splat(100), of * -LOG2_E))); }

// C[rows, PANEL] = C * keep + A[rows, depth] B[depth, PANEL]. Without `keep`, C is not read.
INLINE void float_tile(const int rows, int64_t depth, const float *a, int64_t a_row, int64_t a_step, const float *b,
                       int64_t b_step, float *c, int64_t c_row, const float *keep) {
    floats sums[TILE][WIDE];
    EACH(r, rows) EACH(v, WIDE)
        sums[r][v] = keep ? AT(floats, c + r * c_row + v * LANES) * AT(floats, keep + v * LANES) : splat(0);
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, a += a_step, b += b_step) {
        floats column[WIDE];
        EACH(v, WIDE) { column[v] = AT(floats, b + v * LANES); PIN(column[v]); }
        EACH(r, rows) EACH(v, WIDE) sums[r][v] += splat(a[r * a_row]) * column[v];
    }
    EACH(r, rows) EACH(v, WIDE) AT(floats, c + r * c_row + v * LANES) = sums[r][v];
}
static const float ONES[PANEL] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

// Memory that a thread keeps from call to call, so that no call pays for fresh pages. Null if there is none.
typedef struct { void *start; size_t size; } Scratch;
INLINE void *reserve(Scratch *scratch, size_t size) {
    if (size > scratch->size || !scratch->start) {
        free(scratch->start);
        scratch->start = aligned_alloc(64, scratch->size = (size + 64) / 64 * 64);
    }
    return scratch->start;
}
