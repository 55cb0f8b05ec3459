/* The codebooks of the IQ types, one after another. An entry holds the digits of an octet, or of
 * its first four columns, placed as coding.h says. */
#pragma once

#include "common/base.h"

/* Where each starts. */
enum {
    CODEBOOK_IQ1_S = 0,
    CODEBOOK_IQ2_XXS = CODEBOOK_IQ1_S + 2048,
    CODEBOOK_IQ2_XS = CODEBOOK_IQ2_XXS + 256,
    CODEBOOK_IQ2_S = CODEBOOK_IQ2_XS + 512,
    CODEBOOK_IQ3_XXS = CODEBOOK_IQ2_S + 1024,
    CODEBOOK_IQ3_S = CODEBOOK_IQ3_XXS + 256,
    CODEBOOK_ENTRIES = CODEBOOK_IQ3_S + 512,
};

extern const uint32_t tensor_codebooks[CODEBOOK_ENTRIES];
