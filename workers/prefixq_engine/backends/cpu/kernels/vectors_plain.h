// The operations of `vectors.h` in plain C. These definitions say what each one does.
#pragma once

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

// Four bytes, as `dot_bytes` takes them: in every lane.
INLINE ints splat_bytes(const void *source) {
    int32_t four;
    memcpy(&four, source, 4);
    return four + (ints){0};
}

// Adds four products of unsigned codes and signed bytes to each 32-bit sum.
INLINE ints dot_bytes(ints sum, ints codes, ints x) {
    EACH(byte, 4) sum += (codes >> 8 * byte & 255) * ((ints)((bits)x << (24 - 8 * byte)) >> 24);
    return sum;
}
