// Vectors as wide as the instruction set has them. Only this file names an instruction.
//
// Each operation is defined twice: with x86's instructions, and in plain C. No result depends on the vectors' width.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "kernels.h"

// LANES and DOT_BYTES may be given, which runs another processor's code path on the plain definitions.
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

#define PANEL 16             // The columns of a tile.
#define WIDE (PANEL / LANES) // The vectors that they take.

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(count, size) (((count) + (size) - 1) / (size))
#define WORTH_THREADS 32768 // A pass over fewer numbers is faster in one thread.

#define VECTOR(type, name, bytes) typedef type name __attribute__((vector_size(bytes)))
VECTOR(float, floats, 4 * LANES);
VECTOR(int32_t, ints, 4 * LANES);
VECTOR(uint32_t, bits, 4 * LANES);
VECTOR(int16_t, words, 4 * LANES);
VECTOR(uint8_t, bytes, 4 * LANES);
VECTOR(uint16_t, halves, 2 * LANES);
VECTOR(int8_t, quarters, LANES);

// The vector at any address, to read or to assign.
#define AT(type, address) (((struct __attribute__((packed, may_alias)) { type vector; } *)(address))->vector)
// Converts each lane's value. A cast keeps the bits instead.
#define AS(type, vector) __builtin_convertvector(vector, type)

#define ROUNDER 0x1.8p23f // Adding it to a small number leaves the nearest integer in the float's low bits.
#define ONE_WORDS (0x10001 + (ints){0})

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }
INLINE floats with_sign_of(floats sign, floats size) { return (floats)((bits)size | ((bits)sign & 0x80000000)); }
INLINE floats from_bfloat16(const uint16_t *source) { return (floats)(AS(bits, AT(halves, source)) << 16); }

// Up to `count` floats, for the end of a row. The other lanes get `fill`.
INLINE floats load_some(const float *source, int64_t count, float fill) {
    if (count >= LANES) return AT(floats, source);
    floats x = splat(fill);
    for (int lane = 0; lane < count; lane++) x[lane] = source[lane];
    return x;
}

INLINE void store_some(float *target, int64_t count, floats x) {
    if (count >= LANES) AT(floats, target) = x;
    else for (int lane = 0; lane < count; lane++) target[lane] = x[lane];
}

#ifndef X86 // The plain definitions, which say what each operation does.

// Keeps a vector in its register. The compiler would otherwise reorder a tile's loads and additions, and spill.
#define PIN(vector)

// a * b + c. It is rounded once, except on an x86 processor that is too old for that.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if LANES > 4 || defined(__FMA__) || defined(__aarch64__)
    EACH(lane, LANES) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

// Both give `b` if either is not a number.
INLINE floats greater(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats lesser(floats a, floats b) { return choose(a < b, a, b); }

INLINE int any_above(floats x, float limit) {
    const ints above = x > limit;
    int any = 0;
    EACH(lane, LANES) any |= above[lane];
    return any;
}

// The nearest whole number, with ties to even.
INLINE floats nearest(floats x) {
    const floats size = magnitude(x);
    return choose(size < 0x1p23f, with_sign_of(x, size + 0x1p23f - 0x1p23f), x);
}

INLINE floats swap_pairs(floats x) {
    floats swapped;
    EACH(lane, LANES) swapped[lane] = x[lane ^ 1];
    return swapped;
}

INLINE void transpose(floats square[LANES]) {
    EACH(row, LANES) for (int column = 0; column < row; column++) {
        const float other = square[column][row];
        square[column][row] = square[row][column];
        square[row][column] = other;
    }
}

// The order differs between instruction sets, so this is only for whole numbers, whose sum is exact.
INLINE float sum_of_integers(floats x) {
    float sum = 0;
    EACH(lane, LANES) sum += x[lane];
    return sum;
}

INLINE float largest(floats x) {
    float most = x[0];
    EACH(lane, LANES) most = MAX(most, x[lane]);
    return most;
}

// Narrows 32 integers to bytes.
INLINE void to_bytes(int8_t *target, const ints *block) { EACH(k, 32) target[k] = block[k / LANES][k % LANES]; }
INLINE floats from_bytes(const int8_t *source) { return AS(floats, AS(ints, AT(quarters, source))); }

INLINE bytes look_up(const uint8_t table[16], bytes codes) {
    for (int lane = 0; lane < 4 * LANES; lane++) codes[lane] = table[codes[lane]];
    return codes;
}

INLINE floats from_half(const uint16_t *source) {
    const ints half = AS(ints, AT(halves, source));
    const ints size = half & 0x7fff;
    const ints infinite = (size >= 0x7c00) & 0x7f800000;
    const floats normal = (floats)(((size << 13) + (112 << 23)) | infinite);
    const floats denormal = AS(floats, size) * 0x1p-24f;
    return with_sign_of((floats)((bits)half << 16), choose(size < 0x400, denormal, normal));
}

// Of a number within the range of float16, or of a NaN.
INLINE halves to_half(floats x) {
    const ints size = (ints)magnitude(x);
    const ints normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const ints denormal = (ints)(magnitude(x) + 0.5f) - (ints)splat(0.5f);
    const ints half = (ints)choose(size < (113 << 23), (floats)denormal, (floats)normal);
    return AS(halves, (half & (x == x)) | (0x7e00 & (x != x)) | ((ints)x >> 16 & 0x8000));
}

// Four bytes, in every lane.
INLINE ints splat_bytes(const void *source) {
    int32_t four;
    memcpy(&four, source, 4);
    return four + (ints){0};
}

// Each lane of the result is the sum of two neighbouring products: of words, or of unsigned codes and signed bytes.
INLINE ints pair_words(ints a, ints b) {
    return ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}

INLINE words pair_bytes(ints codes, ints x) {
    const words even = ((words)codes & 255) * ((words)((bits)x << 8 & 0xff00ff00) >> 8);
    const words odd = ((words)codes >> 8 & 255) * ((words)x >> 8);
    return even + odd;
}

// Adds two byte products to each 16-bit sum, or four to each 32-bit sum.
INLINE ints add_pairs(ints sum, ints codes, ints x) { return (ints)((words)sum + pair_bytes(codes, x)); }

INLINE ints dot_bytes(ints sum, ints codes, ints x) {
    EACH(byte, 4) sum += (codes >> 8 * byte & 255) * ((ints)((bits)x << (24 - 8 * byte)) >> 24);
    return sum;
}

#else // The same operations with x86's instructions.

#define PIN(vector) __asm__("" : "+v"(vector))

// Transposes each square of four rows and four lanes.
INLINE void transpose_fours(floats square[LANES]) {
    EACH(four, LANES / 4) {
        floats *row = square + 4 * four;
        const floats low_first = X86(unpacklo_ps)(row[0], row[1]);
        const floats low_second = X86(unpacklo_ps)(row[2], row[3]);
        const floats high_first = X86(unpackhi_ps)(row[0], row[1]);
        const floats high_second = X86(unpackhi_ps)(row[2], row[3]);
        row[0] = X86(shuffle_ps)(low_first, low_second, 0x44);
        row[1] = X86(shuffle_ps)(low_first, low_second, 0xee);
        row[2] = X86(shuffle_ps)(high_first, high_second, 0x44);
        row[3] = X86(shuffle_ps)(high_first, high_second, 0xee);
    }
}

#if LANES == 16
typedef __m256i x86_halves;

INLINE int any_above(floats x, float limit) { return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ); }
INLINE floats nearest(floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE float sum_of_integers(floats x) { return _mm512_reduce_add_ps(x); }
INLINE float largest(floats x) { return _mm512_reduce_max_ps(x); }

INLINE void transpose(floats square[LANES]) {
    transpose_fours(square);
    EACH(row, 4) {
        const floats even_first = _mm512_shuffle_f32x4(square[row], square[row + 4], 0x88);
        const floats even_second = _mm512_shuffle_f32x4(square[row + 8], square[row + 12], 0x88);
        const floats odd_first = _mm512_shuffle_f32x4(square[row], square[row + 4], 0xdd);
        const floats odd_second = _mm512_shuffle_f32x4(square[row + 8], square[row + 12], 0xdd);
        square[row] = _mm512_shuffle_f32x4(even_first, even_second, 0x88);
        square[row + 4] = _mm512_shuffle_f32x4(odd_first, odd_second, 0x88);
        square[row + 8] = _mm512_shuffle_f32x4(even_first, even_second, 0xdd);
        square[row + 12] = _mm512_shuffle_f32x4(odd_first, odd_second, 0xdd);
    }
}

INLINE void to_bytes(int8_t *target, const ints *block) {
    EACH(v, 2) AT(quarters, target + 16 * v) = AS(quarters, block[v]);
}

INLINE floats from_bytes(const int8_t *source) {
    return AS(floats, (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)source)));
}

INLINE bytes look_up(const uint8_t table[16], bytes codes) {
    return (bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (x86)codes);
}

#else
typedef __m128i x86_halves;

INLINE int any_above(floats x, float limit) { return _mm256_movemask_ps((floats)(x > limit)); }
INLINE floats nearest(floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

INLINE float sum_of_integers(floats x) {
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_add_ps(two, _mm_movehdup_ps(two))[0];
}

INLINE float largest(floats x) {
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ps(two, _mm_movehdup_ps(two))[0];
}

INLINE void transpose(floats square[LANES]) {
    transpose_fours(square);
    EACH(row, 4) {
        const floats first = square[row];
        square[row] = _mm256_permute2f128_ps(first, square[row + 4], 0x20);
        square[row + 4] = _mm256_permute2f128_ps(first, square[row + 4], 0x31);
    }
}

INLINE void to_bytes(int8_t *target, const ints *block) {
    const x86 low = _mm256_packs_epi32((x86)block[0], (x86)block[1]);
    const x86 high = _mm256_packs_epi32((x86)block[2], (x86)block[3]);
    const x86 order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    AT(ints, target) = (ints)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order);
}

INLINE floats from_bytes(const int8_t *source) {
    return AS(floats, (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source)));
}

INLINE bytes look_up(const uint8_t table[16], bytes codes) {
    return (bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), (x86)codes);
}
#endif

INLINE floats multiply_add(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE floats greater(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats lesser(floats a, floats b) { return X86(min_ps)(a, b); }
INLINE floats swap_pairs(floats x) { return X86(permute_ps)(x, 0xb1); }
INLINE floats from_half(const uint16_t *source) { return X86(cvtph_ps)((x86_halves)AT(halves, source)); }
INLINE halves to_half(floats x) { return (halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE ints pair_words(ints a, ints b) { return (ints)X86(madd_epi16)((x86)a, (x86)b); }
INLINE words pair_bytes(ints codes, ints x) { return (words)X86(maddubs_epi16)((x86)codes, (x86)x); }

INLINE ints splat_bytes(const void *source) { // As a float, which loads without an arithmetic port.
    float four;
    memcpy(&four, source, 4);
    return (ints)X86(set1_ps)(four);
}

// In assembly these add in place, where compilers would copy each sum.
INLINE ints add_pairs(ints sum, ints codes, ints x) {
    ints pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n"
                     "vpaddw %1, %0, %0"
                     : "+v"(sum), "=&v"(pairs) : "v"(codes), "v"(x));
    return sum;
}

INLINE ints dot_bytes(ints sum, ints codes, ints x) {
#if defined(__AVX512VNNI__)
    return (ints)X86(dpbusd_epi32)((x86)sum, (x86)codes, (x86)x);
#elif defined(__AVXVNNI__)
    return (ints)X86(dpbusd_avx_epi32)((x86)sum, (x86)codes, (x86)x);
#else
    static const ALIGNED int32_t ones[LANES] = {[0 ... LANES - 1] = 0x10001};
    ints pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n"
                     "vpmaddwd %4, %1, %1\n"
                     "vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(pairs) : "v"(codes), "v"(x), "m"(ones));
    return sum;
#endif
}

#endif

// Makes this thread take denormal numbers for zero, where they are slow. Returns the mode for `restore_denormals`.
INLINE unsigned flush_denormals(void) {
#ifdef __SSE2__
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
#else
    return 0;
#endif
}

INLINE void restore_denormals(unsigned mode) {
#ifdef __SSE2__
    _mm_setcsr(mode);
#endif
}
