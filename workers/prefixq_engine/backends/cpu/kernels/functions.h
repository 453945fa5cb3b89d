// Elementary functions and sums. They are written here because those of torch and of the C library round differently
// from one version or processor to the next, and even from the middle of a tensor to its end.
#pragma once
#include "vectors.h"

#define LOG2_E 1.44269504f
#define LN_2 0.693147181f
#define LEAST_EXPONENT -100 // Smaller powers of two count as 0, which keeps slow denormal numbers out of what follows.

// coefficients[0] * x^(count - 1) + ... + coefficients[count - 1]
INLINE floats polynomial(floats x, const int count, const float *coefficients) {
    floats sum = splat(coefficients[0]);
    EACH(i, count - 1) sum = multiply_add(sum, x, splat(coefficients[i + 1]));
    return sum;
}

// 2^(whole + fraction), for a whole number up to 127 and a fraction from -1/2 to 1/2. Only the fraction is rounded.
INLINE floats exp2_parts(floats whole, floats fraction) {
    static const float SERIES[] = {1.3264727e-3f, 9.6715127e-3f, 5.5507337e-2f, 0.24022242f, 0.69314698f, 1};
    const floats bounded = greater(splat(LEAST_EXPONENT), whole);
    const floats power = (floats)((bits)(bounded + (ROUNDER + 127)) << 23);
    return choose(whole < LEAST_EXPONENT, splat(0), polynomial(fraction, 6, SERIES) * power);
}

// e^x, for x up to 88.
INLINE floats exp_of(floats x) {
    const floats exponent = x * LOG2_E;
    const floats whole = nearest(exponent);
    return exp2_parts(whole, exponent - whole);
}

// log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
INLINE floats log1p_of(floats x) {
    static const float SERIES[] = {2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2};
    const floats ratio = x / (2 + x);
    return ratio * polynomial(ratio * ratio, 8, SERIES);
}

// log(x), for x from 1 on.
INLINE float log_of(float x) {
    int exponent;
    const float mantissa = 2 * frexpf(x, &exponent);
    return (exponent - 1) * LN_2 + log1p_of(splat(mantissa - 1))[0];
}

// x * sigmoid(gate)
INLINE floats times_sigmoid(floats x, floats gate) { return x / (1 + exp_of(lesser(splat(69), -gate))); }

INLINE floats tanh_of(floats x) {
    const floats small = exp_of(-2 * magnitude(x));
    return with_sign_of(x, (1 - small) / (1 + small));
}

INLINE floats apply(int function, floats x) {
    switch (function) {
    case SILU: return times_sigmoid(x, x);
    case GELU: return times_sigmoid(x, x * multiply_add(0.07135482f * x, x, splat(1.5957691f))); // By tanh.
    case SIGMOID: return times_sigmoid(splat(1), x);
    case SOFTPLUS: return greater(splat(0), x) + log1p_of(exp_of(-magnitude(x)));
    case TANH: return tanh_of(x);
    case EXP: return exp_of(x);
    default: return x;
    }
}

// A sum over a row has PANEL partial sums on every instruction set, with number i in partial sum i % PANEL.
// This adds them up, by halves.
INLINE float add_partials(const floats partials[WIDE]) {
    float sums[PANEL];
    memcpy(sums, partials, sizeof sums);
    EACH(round, 4) EACH(i, 8 >> round) sums[i] += sums[i + (8 >> round)];
    return sums[0];
}

INLINE float sum_of(const float *x, int64_t size) {
    floats partials[WIDE] = {{0}};
    for (int64_t d = 0; d < size; d += PANEL) EACH(v, WIDE) {
        const int64_t at = d + v * LANES;
        partials[v] += load_some(x + at, size - at, 0);
    }
    return add_partials(partials);
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    floats partials[WIDE] = {{0}};
    for (int64_t d = 0; d < size; d += PANEL) EACH(v, WIDE) {
        const int64_t at = d + v * LANES;
        partials[v] = multiply_add(load_some(a + at, size - at, 0), load_some(b + at, size - at, 0), partials[v]);
    }
    return add_partials(partials);
}
