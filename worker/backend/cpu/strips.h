/* How the CPU arranges a matrix: one output row in each SIMD lane. No sum then crosses lanes, so a
 * result has the same order of additions however many tokens share the loop.
 *
 * A strip is the rows of two vectors, padded with zeros at the end of the matrix. It holds one
 * block of columns after another. A block of floats is one column. A quantised block holds, each
 * for all of the strip's rows: its scale, its minimum, its groups' scales and minimums (each only
 * where the format has them), and then runs of 32 columns.
 *
 * A run is read in eight steps, and a step gives each row's lane four columns as bytes. The run has
 * one plane for each bit of the format, where a plane is four bytes for each row:
 *
 *     8 bits    plane s is step s
 *     fewer     plane s / 2 has the low four bits of step s, in its nibble s % 2
 *     5 bits    plane 4 has the fifth bit of step s, at bit s
 *     6 bits    plane 4 + s / 4 has the top two bits of step s, at bit 2 * (s % 4) */
#pragma once

#include "worker/backend/cpu/kernels.h"

enum {
    STRIP_VECTORS = 2,
    STRIP_ROWS = STRIP_VECTORS * LANES,
    STEP_COLUMNS = 4,
    RUN_STEPS = 8,
    RUN_COLUMNS = RUN_STEPS * STEP_COLUMNS,
    PLANE_BYTES = STEP_COLUMNS * STRIP_ROWS,
};

/* Offsets and sizes in bytes. The scale comes first. */
struct block_layout {
    size_t groups; /* 0 where the block is a single group, which needs no scale of its own */
    size_t minimum;
    size_t group_scales;
    size_t group_minimums;
    size_t runs;
    size_t run_bytes;
    size_t bytes;
};

PRIMITIVE struct block_layout block_layout_of(const struct tensor_format *format)
{
    struct block_layout layout = {.bytes = (size_t)format->block_bytes * STRIP_ROWS};
    if (format->bits == 0)
        return layout;
    if (format->block_values > format->group_values)
        layout.groups = format->block_values / format->group_values;
    layout.minimum = sizeof(uint16_t) * STRIP_ROWS;
    layout.group_scales = layout.minimum * (1 + format->has_minimum);
    layout.group_minimums = layout.group_scales + layout.groups * STRIP_ROWS;
    layout.runs = layout.group_minimums + layout.groups * STRIP_ROWS * format->has_minimum;
    layout.run_bytes = (size_t)format->bits * PLANE_BYTES;
    layout.bytes = layout.runs + format->block_values / RUN_COLUMNS * layout.run_bytes;
    return layout;
}

/* Where the bits above the low four of a step lie, for a format of 5 or 6 bits. */
struct high_bits {
    size_t plane;
    unsigned shift;
};

PRIMITIVE struct high_bits high_bits_of(uint32_t bits, size_t step)
{
    size_t first_bit = step * (bits - 4);
    return (struct high_bits){4 + first_bit / 8, first_bit % 8};
}

/* One step of a run, for one of the strip's vectors. */
PRIMITIVE vint run_load(const uint8_t *run, uint32_t bits, size_t step, size_t vector)
{
    const uint8_t *planes = run + vector * VECTOR_BYTES;
    if (bits == 8)
        return vint_load(planes + step * PLANE_BYTES);
    vuint low = (vuint)vint_load(planes + step / 2 * PLANE_BYTES) >> step % 2 * 4 & 0x0f0f0f0f;
    if (bits == 4)
        return (vint)low;

    struct high_bits at = high_bits_of(bits, step);
    vuint high = (vuint)vint_load(planes + at.plane * PLANE_BYTES);
    high = at.shift < 4 ? high << (4 - at.shift) : high >> (at.shift - 4);
    return (vint)(low | (high & (bits == 5 ? 0x10101010 : 0x30303030)));
}
