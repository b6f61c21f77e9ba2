/* One vector type over AVX2 and AVX-512, and the arithmetic that the kernels build on. */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __AVX512BW__
#define LANES 16
#define TILE 12 /* rows multiplied at once: two sums each, and the weights, fill the registers */
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#define X86(name) _mm512_##name
typedef __m512i wide;
typedef __m256i narrow;
#define load_narrow _mm256_loadu_si256
#else
#define LANES 8
#define TILE 6
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#define X86(name) _mm256_##name
typedef __m256i wide;
typedef __m128i narrow;
#define load_narrow _mm_loadu_si128
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef int16_t svec __attribute__((vector_size(2 * LANES)));

INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
INLINE vec splat(float x) { return X86(set1_ps)(x); }
INLINE vec load(const void *from) { return X86(loadu_ps)(from); }
INLINE void store(void *to, vec x) { X86(storeu_ps)(to, x); }
INLINE vec fused(vec a, vec b, vec c) { return X86(fmadd_ps)(a, b, c); }
INLINE vec greater(vec a, vec b) { return X86(max_ps)(a, b); }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & 0x7fffffff); }

/* The end of a row that does not fill a vector. Missing lanes read as zero. */
INLINE vec load_some(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store_some(float *to, vec x, int64_t count) {
    if (count >= LANES) store(to, x);
    else memcpy(to, &x, count * sizeof(float));
}

/* The sums of neighbouring lanes: those of `a`, then those of `b`. */
INLINE vec pair_sums(vec a, vec b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, EVEN) + __builtin_shufflevector(a, b, ODD);
#else
    return __builtin_shuffle(a, b, (ivec){EVEN}) + __builtin_shuffle(a, b, (ivec){ODD});
#endif
}

INLINE float sum_of(vec x) {
    UNROLLED for (int n = LANES; n > 1; n /= 2) x = pair_sums(x, x);
    return x[0];
}

INLINE float greatest_of(vec x) {
    float best = x[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) best = x[lane] > best ? x[lane] : best;
    return best;
}

/* Multiply pairs of 16-bit integers, and add each pair's products to a 32-bit sum. */
INLINE ivec add_pair_products(ivec sums, ivec a, ivec b) {
#ifdef __AVX512VNNI__
    return (ivec)_mm512_dpwssd_epi32((wide)sums, (wide)a, (wide)b);
#else
    return sums + (ivec)X86(madd_epi16)((wide)a, (wide)b);
#endif
}

/* e^x to within a rounding error or two. Below -60 it is zero, which keeps slow denormals out of later sums. */
INLINE vec exponential(vec x) {
    ivec alive = x > -60.0f;
    x = X86(min_ps)(greater(x, splat(-60)), splat(80));
    ivec twos = (ivec)X86(cvtps_epi32)(x * 1.44269504f);
    vec n = __builtin_convertvector(twos, vec);
    vec rest = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x)); /* x - n ln 2, in two parts */
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    vec series = splat(1.0f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) series = fused(series, rest, splat(taylor[i]));
    return (vec)(((ivec)series + twos * (1 << 23)) & alive);
}

/* 1 - erf(x) for x >= 0, to within 1.5e-7 (Abramowitz and Stegun, 7.1.26). */
INLINE vec erf_tail(vec x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec t = 1.0f / fused(x, splat(0.3275911f), splat(1)), series = splat(1.061405429f);
    UNROLLED for (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
    return series * t * exponential(-x * x);
}
