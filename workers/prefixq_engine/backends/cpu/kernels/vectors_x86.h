// The operations of `vectors.h` with AVX2 or AVX-512. `vectors_plain.h` says what each one does.
#pragma once

#ifdef NO_ASSEMBLY // For a library that emulates the intrinsics, on a processor that lacks their registers.
#define PIN(vector)
#else
#define PIN(vector) __asm__("" : "+v"(vector))
#endif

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

// In assembly this adds in place and in order, where compilers would copy each sum, or regroup the terms and spill.
INLINE words add_words(words sum, words more) {
#ifdef NO_ASSEMBLY
    return (words)X86(add_epi16)((x86)sum, (x86)more);
#else
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(more));
    return sum;
#endif
}

#if defined(__AVX512VNNI__)
INLINE ints dot_bytes(ints sum, ints codes, ints x) { return (ints)X86(dpbusd_epi32)((x86)sum, (x86)codes, (x86)x); }
#elif defined(__AVXVNNI__)
INLINE ints dot_bytes(ints sum, ints codes, ints x) {
    return (ints)X86(dpbusd_avx_epi32)((x86)sum, (x86)codes, (x86)x);
}
#endif
