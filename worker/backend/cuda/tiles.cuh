/* Dequantises a group of a tile in registers. tiles.h has the format. */
#pragma once

#include "worker/backend/cuda/kernel.cuh"

/* A group is read in four parts of eight columns, each of them four pairs. */
constexpr uint32_t GROUP_PARTS = 4;

DEVICE constexpr uint32_t twice(uint32_t half)
{
    return half * 0x10001;
}

/* An integer set into the mantissa of one of these f16 adds itself to the number: from bit 0 in
 * the first, and from bit 4 in the second. That converts two at once, with no shift for a nibble.
 */
constexpr uint32_t HALF_1024 = 0x6400;
constexpr uint32_t HALF_64 = 0x5400;

template <uint32_t BITS>
struct Group {
    static constexpr uint32_t LOW_PLANES = BITS == 8 ? 2 : 1;
    static constexpr uint32_t HIGH_PLANES = BITS == 8 ? 0 : BITS - 4;

    uint32_t low[LOW_PLANES * 4];
    uint32_t high[2];
    uint32_t scale[2]; /* for each half of the group */
    uint32_t offset;
    uint32_t zero;

    DEVICE void load(const tiles &tiles, const uint8_t *tile, uint32_t group)
    {
        UNROLL
        for (uint32_t plane = 0; plane < LOW_PLANES; plane++) {
            uint4 words = reinterpret_cast<const uint4 *>(tile + plane * LOW_PLANE_BYTES)[group];
            low[plane * 4] = words.x;
            low[plane * 4 + 1] = words.y;
            low[plane * 4 + 2] = words.z;
            low[plane * 4 + 3] = words.w;
        }
        const auto *high_planes = reinterpret_cast<const uint32_t *>(tile + LOW_PLANE_BYTES);
        high[0] = HIGH_PLANES > 0 ? high_planes[group] : 0;
        high[1] = HIGH_PLANES > 1 ? high_planes[TILE_GROUPS + group] : 0;

        uint32_t pair = read_scales(tiles, tile + BITS * TILE_ROWS * TILE_COLUMNS / 8, group);
        scale[0] = twice(pair & 0xffff);
        scale[1] = BITS == 6 ? twice(pair >> 16) : scale[0];
        offset = BITS == 6 ? 0 : twice(pair >> 16);
        zero = tiles.zero;
    }

    DEVICE void read(uint32_t (&pairs)[4], uint32_t part) const
    {
        UNROLL
        for (uint32_t i = 0; i < 4; i++)
            pairs[i] =
                halves_multiply_add(centred(part * 2 + i / 2, i % 2), scale[part / 2], offset);
    }

    static DEVICE uint32_t read_scales(const tiles &tiles, const uint8_t *plane, uint32_t group)
    {
        if (tiles.scales == SCALES_PAIR)
            return reinterpret_cast<const uint32_t *>(plane)[group];
        uint32_t own = reinterpret_cast<const uint16_t *>(plane)[group];
        if (tiles.scales == SCALES_SINGLE)
            return own;
        uint32_t biased = mask_and_merge(own | own << 8, twice(0xff), twice(HALF_1024));
        const auto *of_rows = reinterpret_cast<const uint32_t *>(plane + TILE_GROUPS * 2);
        return halves_multiply(halves_subtract(biased, twice(HALF_1024 + FACTOR_BIAS)),
                               of_rows[group / ROW_GROUPS]);
    }

    /* quant - zero, exactly, for the first or second pair of a quad. */
    DEVICE uint32_t centred(uint32_t quad, uint32_t second) const
    {
        uint32_t place = BITS == 8 ? 0 : quad % 2 * 4;
        uint32_t base = place == 0 ? HALF_1024 : HALF_64;
        uint32_t word = low[BITS == 8 ? quad : quad / 2] >> second * 8;
        uint32_t biased = mask_and_merge(word, twice(BITS == 8 ? 0xff : 0xf << place), twice(base));
        if constexpr (HIGH_PLANES > 0) {
            uint32_t from = second * 8 + quad * HIGH_PLANES % 8;
            uint32_t to = place + 4;
            uint32_t plane = high[quad * HIGH_PLANES / 8];
            biased = mask_and_merge(from > to ? plane >> (from - to) : plane << (to - from),
                                    twice(((1 << HIGH_PLANES) - 1) << to), biased);
        }
        return halves_subtract(biased, twice(base + (zero << place)));
    }
};

template <uint32_t VALUE>
struct Bits {
    static constexpr uint32_t value = VALUE;
};

/* Calls function(Bits<tiles.bits>()), so that it is compiled for each width. */
template <typename Function>
DEVICE void with_bits(const tiles &tiles, Function function)
{
    if (tiles.bits == 4)
        function(Bits<4>());
    else if (tiles.bits == 5)
        function(Bits<5>());
    else if (tiles.bits == 6)
        function(Bits<6>());
    else if (tiles.bits == 8)
        function(Bits<8>());
    else
        function(Bits<FLOAT_BITS>());
}
