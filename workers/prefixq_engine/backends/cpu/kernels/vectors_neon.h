// The operations of `vectors.h` with Arm's NEON and its dot product. `vectors_plain.h` says what each one does.
#pragma once
#include <arm_neon.h>

#define PIN(vector) __asm__("" : "+w"(vector))

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }

// NEON's own maximum and minimum treat a NaN in another way.
INLINE floats greater(floats a, floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE floats lesser(floats a, floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

INLINE int any_above(floats x, float limit) { return vmaxvq_u32(vcgtq_f32(x, splat(limit))) != 0; }
INLINE floats nearest(floats x) { return vrndnq_f32(x); }
INLINE floats swap_pairs(floats x) { return vrev64q_f32(x); }
INLINE float sum_of_integers(floats x) { return vaddvq_f32(x); }
INLINE float largest(floats x) { return vmaxvq_f32(x); }

INLINE void transpose(floats square[LANES]) {
    const floats low_even = vzip1q_f32(square[0], square[2]);
    const floats low_odd = vzip1q_f32(square[1], square[3]);
    const floats high_even = vzip2q_f32(square[0], square[2]);
    const floats high_odd = vzip2q_f32(square[1], square[3]);
    square[0] = vzip1q_f32(low_even, low_odd);
    square[1] = vzip2q_f32(low_even, low_odd);
    square[2] = vzip1q_f32(high_even, high_odd);
    square[3] = vzip2q_f32(high_even, high_odd);
}

INLINE void to_bytes(int8_t *target, const ints *block) {
    EACH(half, 2) {
        const ints *own = block + 4 * half;
        const int16x8_t first = vuzp1q_s16((int16x8_t)own[0], (int16x8_t)own[1]);
        const int16x8_t second = vuzp1q_s16((int16x8_t)own[2], (int16x8_t)own[3]);
        vst1q_s8(target + 16 * half, vuzp1q_s8((int8x16_t)first, (int8x16_t)second));
    }
}

// Four bytes in the first lane, which is the only one that `dot_bytes` reads. Filling the others would take a slot
// from the dot products, and so would the zeros that GCC writes there without assembly.
INLINE ints splat_bytes(const void *source) {
    ints four;
    __asm__("ldr %s0, %1" : "=w"(four) : "m"(AT(int32_t, source)));
    return four;
}

INLINE floats from_bytes(const int8_t *source) {
    const int16x8_t widened = vmovl_s8(vget_low_s8((int8x16_t)splat_bytes(source)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(widened)));
}

INLINE bytes look_up(const uint8_t table[16], bytes codes) { return vqtbl1q_u8(vld1q_u8(table), codes); }
INLINE floats from_half(const uint16_t *source) { return vcvt_f32_f16((float16x4_t)vld1_u16(source)); }
INLINE halves to_half(floats x) { return (halves)vcvt_f16_f32(x); }

// The codes are signed here. In assembly this adds in place and in order, where GCC would copy sums and spill them.
INLINE ints dot_bytes(ints sum, ints codes, ints x) {
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(codes), "w"(x));
    return sum;
}
