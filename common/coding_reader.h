/* Decodes the runs of coding.h. It is written once for the host, for vectors with a row in each
 * lane, and for a GPU's threads. So whoever includes it first defines
 *
 *     CODING_FUNCTION   what precedes a function
 *     code_word         uint32_t, or a vector of them
 *     code_word codebook_entry(const uint32_t *codebook, code_word index) */
#pragma once

#include "common/coding.h"

struct run_reader {
    code_word codes[RUN_OCTETS];
    code_word signs;
    code_word tail;
};

CODING_FUNCTION code_word run_field(const struct run_reader *run, uint32_t first_bit, uint32_t bits)
{
    return run->tail >> first_bit & ((1U << bits) - 1);
}

/* Call once, when the stored words are in place and the others are zero. */
CODING_FUNCTION void run_open(struct run_reader *run, const struct coding *coding)
{
    uint32_t shared_signs =
        coding->factor_count * coding->factor_bits + RUN_OCTETS * coding->high_bits;
    if (coding->signs == SIGNS_EVEN) {
        code_word parities = run->signs ^ run->signs << 16;
        parities ^= parities << 8;
        parities ^= parities << 4;
        run->signs ^= parities & 0xf0000000;
        run->tail = run->tail << 4 | parities >> 28;
    } else if (coding->signs == SIGNS_OF_OCTETS) {
        run->signs = run_field(run, shared_signs, RUN_OCTETS) * 0x11111111;
    } else if (coding->signs == SIGNS_OF_RUN) {
        run->signs = 0 - run_field(run, shared_signs, 1);
    }
}

CODING_FUNCTION code_word run_entry(const struct run_reader *run, const struct coding *coding,
                                    const uint32_t *codebooks, uint32_t i)
{
    uint32_t first_bit = coding->factor_count * coding->factor_bits + i * coding->high_bits;
    code_word low = run->codes[i / 4] >> i % 4 * 8 & 0xff;
    return codebook_entry(codebooks + coding->codebook,
                          low | run_field(run, first_bit, coding->high_bits) << 8);
}

CODING_FUNCTION code_word run_digits(const struct run_reader *run, const struct coding *coding,
                                     const uint32_t *codebooks, uint32_t octet)
{
    if (coding->codes == CODES_NIBBLES)
        return run->codes[octet];
    code_word signs = run->signs << (3 - octet) & 0x88888888;
    if (coding->codes == CODES_PAIRS)
        return signs | (run->codes[octet / 2] >> octet % 2 * 2 & 0x33333333);
    if (coding->codes == CODES_OCTETS)
        return signs | run_entry(run, coding, codebooks, octet);
    return signs | run_entry(run, coding, codebooks, 2 * octet) |
           run_entry(run, coding, codebooks, 2 * octet + 1) << 4;
}

/* For a half of the run, with its step and base applied. It is signed. */
CODING_FUNCTION code_word run_factor(const struct run_reader *run, const struct coding *coding,
                                     uint32_t half)
{
    uint32_t first_bit = coding->factor_count > 1 ? half * coding->factor_bits : 0;
    return run_field(run, first_bit, coding->factor_bits) * (uint32_t)coding->factor_step +
           (uint32_t)coding->factor_base;
}

/* It is 0 in a type that has no minimum. */
CODING_FUNCTION code_word run_minimum_factor(const struct run_reader *run,
                                             const struct coding *coding, uint32_t half)
{
    return run_field(run, (2 + half) * coding->factor_bits,
                     coding_has_minimum(coding) ? coding->factor_bits : 0);
}
