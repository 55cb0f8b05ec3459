/* Transposes a square of vectors in registers. */
#pragma once

#include "worker/backend/cpu/simd.h"

/* The lanes of `a` whose numbers have `bit` trade places with those of `b` that lack it. */
PRIMITIVE void vfloat_trade(vfloat *a, vfloat *b, int bit)
{
    vfloat x = *a;
    vfloat y = *b;
#if defined(SIMD_AVX512)
    vint lanes = vint_lane_numbers();
    vint from_first = lanes + (((lanes & bit) != 0) & (LANES - bit));
    *a = _mm512_permutex2var_ps(x, (__m512i)from_first, y);
    *b = _mm512_permutex2var_ps(x, (__m512i)(from_first + bit), y);
#elif defined(SIMD_AVX2)
    if (bit == 4) {
        *a = _mm256_permute2f128_ps(x, y, 0x20);
        *b = _mm256_permute2f128_ps(x, y, 0x31);
    } else if (bit == 2) {
        *a = _mm256_shuffle_ps(x, y, 0x44);
        *b = _mm256_shuffle_ps(x, y, 0xee);
    } else {
        *a = _mm256_blend_ps(x, _mm256_moveldup_ps(y), 0xaa);
        *b = _mm256_blend_ps(_mm256_movehdup_ps(x), y, 0xaa);
    }
#else
    *a = bit == 2 ? (vfloat){x[0], x[1], y[0], y[1]} : (vfloat){x[0], y[0], x[2], y[2]};
    *b = bit == 2 ? (vfloat){x[2], x[3], y[2], y[3]} : (vfloat){x[1], y[1], x[3], y[3]};
#endif
}

PRIMITIVE void vfloat_transpose(vfloat square[LANES])
{
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        int bit = 1 << round;
        UNROLL
        for (int i = 0; i < LANES; i++) {
            if ((i & bit) == 0)
                vfloat_trade(&square[i], &square[i + bit], bit);
        }
    }
}
