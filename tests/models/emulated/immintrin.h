/* Stands in for the compiler's header, so that the AVX-512 builds run on any processor. */
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

/* SIMDe 0.7 lacks these. */
#define EACH_LANE(type, result, expression)                                  \
    ({                                                                       \
        type lanes[16];                                                      \
        for (int lane = 0; lane < 16; lane++) lanes[lane] = (expression);    \
        *(result *)lanes;                                                    \
    })
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtps_epi32(x) EACH_LANE(int32_t, __m512i, lrintf(x[lane]))
#define _mm512_cvtph_ps(x) \
    ({ __m256i all = x; EACH_LANE(float, __m512, simde_float16_to_float32(((simde_float16 *)&all)[lane])); })
#define _mm512_cvtepi8_epi32(x) ({ __m128i all = x; EACH_LANE(int32_t, __m512i, ((int8_t *)&all)[lane]); })
