/* Vector operations that decode weights: look-ups in tables, and small floats. */
#pragma once

#include "worker/backend/cpu/simd.h"

typedef uint8_t byte_table __attribute__((vector_size(16)));

/* Each byte of `digits`, which is below 16, becomes that byte of the table. */
PRIMITIVE vint vint_look_up_bytes(byte_table table, vuint digits)
{
#if defined(SIMD_AVX512)
    return (vint)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)digits);
#elif defined(SIMD_AVX2)
    return (vint)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)digits);
#elif defined(SIMD_NEON)
    return (vint)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)digits);
#else
    byte_table found = {0};
    for (size_t i = 0; i < VECTOR_BYTES; i++)
        found[i] = table[((byte_table)digits)[i]];
    return (vint)found;
#endif
}

#if defined(SIMD_AVX512)

/* By the low six bits of each index. */
PRIMITIVE __m512i look_up_among_64(const uint16_t *table, __m512i indices)
{
    return _mm512_permutex2var_epi16(_mm512_loadu_si512(table), indices,
                                     _mm512_loadu_si512(table + 32));
}

PRIMITIVE __m512i look_up_among_256(const uint16_t *table, __m512i indices)
{
    __mmask32 odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(128)),
                                   _mm512_mask_blend_epi16(odd, look_up_among_64(table, indices),
                                                           look_up_among_64(table + 64, indices)),
                                   _mm512_mask_blend_epi16(odd,
                                                           look_up_among_64(table + 128, indices),
                                                           look_up_among_64(table + 192, indices)));
}

#endif

/* Looks up both halves of each lane in a table of 256 << high_bits entries, and one to spare. */
PRIMITIVE vuint vuint_look_up_shorts(const uint16_t *table, vuint indices,
                                     UNUSED uint32_t high_bits)
{
#if defined(SIMD_AVX512)
    /* Permuting the whole of a small table is faster than gathering from it. */
    __m512i all = (__m512i)indices;
    if (high_bits == 0)
        return (vuint)look_up_among_256(table, all);
    if (high_bits == 1)
        return (vuint)_mm512_mask_blend_epi16(_mm512_test_epi16_mask(all, _mm512_set1_epi16(256)),
                                              look_up_among_256(table, all),
                                              look_up_among_256(table + 256, all));
    vuint low = (vuint)_mm512_i32gather_epi32((__m512i)(indices & 0xffff), table, sizeof *table);
    vuint high = (vuint)_mm512_i32gather_epi32((__m512i)(indices >> 16), table, sizeof *table);
    return (low & 0xffff) | high << 16;
#elif defined(SIMD_AVX2)
    const int *words = (const int *)table;
    vuint low = (vuint)_mm256_i32gather_epi32(words, (__m256i)(indices & 0xffff), sizeof *table);
    vuint high = (vuint)_mm256_i32gather_epi32(words, (__m256i)(indices >> 16), sizeof *table);
    return (low & 0xffff) | high << 16;
#else
    vshort found = {0};
    UNROLL
    for (size_t i = 0; i < VECTOR_BYTES / sizeof *table; i++)
        found[i] = (int16_t)table[((vshort)indices)[i]];
    return (vuint)found;
#endif
}

/* Each lane's low 16 bits are an f16. */
PRIMITIVE vfloat vfloat_from_halves(vint halves)
{
    typedef uint16_t vhalves __attribute__((vector_size(VECTOR_BYTES / 2)));
    vhalves narrowed = __builtin_convertvector(halves, vhalves);
    uint16_t stored[LANES];
    memcpy(stored, &narrowed, sizeof stored);
    return vfloat_load_halves(stored, LANES);
}

/* E4M3 numbers, each FP8_HALF_RATIO times too small. */
PRIMITIVE vfloat vfloat_load_fp8(const int8_t *from)
{
    /* Widening copies the sign to where an f16 has it, and also to the top of its exponent. */
    const int16_t kept = ~0x4000;
#if defined(SIMD_AVX512)
    __m256i widened = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
    return _mm512_cvtph_ps(_mm256_slli_epi16(widened, 7) & _mm256_set1_epi16(kept));
#elif defined(SIMD_AVX2)
    __m128i widened = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from));
    return _mm256_cvtph_ps(_mm_slli_epi16(widened, 7) & _mm_set1_epi16(kept));
#else
    return vfloat_from_halves(vint_load_bytes(from) * 128 & kept);
#endif
}
