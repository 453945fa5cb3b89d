// Vectors as wide as the instruction set has them. Only this file and the three that it chooses from name an
// instruction.
//
// Each operation is defined in plain C, for x86 and for Arm. No result depends on the vectors' width.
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
#ifdef NEON // The build defines it. Apple's compiler has the dot product on by default, also for the portable kernels.
#define DOT_BYTES 1
#define SIGNED_CODES 1 // Whether `dot_bytes` takes codes from -128 to 127, and not from 0 to 255.
#else
#define SIGNED_CODES 0
#endif
#define MULTIPLIES_BYTES (LANES > 4 || SIGNED_CODES) // Whether products of bytes are faster than those of floats.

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
VECTOR(uint16_t, word_bits, 4 * LANES);
VECTOR(uint8_t, bytes, 4 * LANES);
VECTOR(uint16_t, halves, 2 * LANES);
VECTOR(int8_t, quarters, LANES);

// The vector at any address, to read or to assign.
#define AT(type, address) (((struct __attribute__((packed, may_alias)) { type vector; } *)(address))->vector)
// Converts each lane's value. A cast keeps the bits instead.
#define AS(type, vector) __builtin_convertvector(vector, type)

#define ROUNDER 0x1.8p23f // Adding it to a small number leaves the nearest integer in the float's low bits.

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

#if defined(X86)
#include "vectors_x86.h"
#elif defined(NEON)
#include "vectors_neon.h"
#else
#include "vectors_plain.h"
#endif

#ifndef X86 // Only x86 has instructions for these.
// Each lane of the result is the sum of two neighbouring products: of words, or of unsigned codes and signed bytes.
INLINE ints pair_words(ints a, ints b) {
    return ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}

INLINE words pair_bytes(ints codes, ints x) {
    const words even = ((words)codes & 255) * ((words)((bits)x << 8 & 0xff00ff00) >> 8);
    const words odd = ((words)codes >> 8 & 255) * ((words)x >> 8);
    return even + odd;
}

INLINE words add_words(words sum, words more) { return (words)((word_bits)sum + (word_bits)more); } // It may wrap.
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
