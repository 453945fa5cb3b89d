// Included before the kernels, this runs their AVX-512 or VNNI source on AVX2, with SIMDe for the missing intrinsics.
// WITH_AVX512 and WITH_VNNI say which.
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE // It compiles several times as fast.
#include <simde/x86/avx512/dpbusd.h>

#ifndef WITH_AVX512
#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32 // The same instruction, in another encoding.
#else
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/roundscale.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

#define NO_ASSEMBLY
#define __AVX512BW__ 1
#ifdef WITH_VNNI
#define __AVX512VNNI__ 1
#endif

#undef _mm512_madd_epi16 // SIMDe 0.7.4 gives this name too many arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7.4 lacks the intrinsics below.

typedef union {
    __m512 whole;
    __m256 halves[2];
    __m128 quarters[4];
} Parts;

static inline __m512 emulated_cvtph_ps(__m256i x) {
    const __m256 low = _mm256_cvtph_ps(_mm256_extracti128_si256(x, 0));
    const __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1));
    return (Parts){.halves = {low, high}}.whole;
}

static inline __m512i emulated_cvtepi8_epi32(__m128i x) {
    const __m256 low = (__m256)_mm256_cvtepi8_epi32(x);
    const __m256 high = (__m256)_mm256_cvtepi8_epi32(_mm_srli_si128(x, 8));
    return (__m512i)(Parts){.halves = {low, high}}.whole;
}

static inline __m512 emulated_shuffle_f32x4(__m512 a, __m512 b, int order) {
    Parts out;
    for (int i = 0; i < 4; i++) out.quarters[i] = (Parts){i < 2 ? a : b}.quarters[order >> 2 * i & 3];
    return out.whole;
}

static inline float emulated_reduce_add_ps(__m512 x) {
    float sum = 0;
    for (int lane = 0; lane < 16; lane++) sum += x[lane];
    return sum;
}

static inline float emulated_reduce_max_ps(__m512 x) {
    float most = x[0];
    for (int lane = 1; lane < 16; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtepi8_epi32
#undef _mm512_shuffle_f32x4
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#undef _mm512_cvtps_ph
#undef _mm512_permute_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_shuffle_f32x4 emulated_shuffle_f32x4
#define _mm512_reduce_add_ps emulated_reduce_add_ps
#define _mm512_reduce_max_ps emulated_reduce_max_ps
#define _mm512_permute_ps(x, order) _mm512_shuffle_ps(x, x, order)
#define _mm512_cvtps_ph(x, rounding) \
    _mm256_set_m128i(_mm256_cvtps_ph((Parts){x}.halves[1], rounding), _mm256_cvtps_ph((Parts){x}.halves[0], rounding))
#endif
