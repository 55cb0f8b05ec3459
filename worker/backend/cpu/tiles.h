/* The innermost product: one strip of weights against one tile of tokens. */
#pragma once

#include "worker/backend/cpu/inputs.h"

#define tile_functions SIMD_NAME(tile_functions)

/* Runs the statement that follows for each accumulator of a tile. */
#define FOR_TILE(t, v, tokens)                                                                     \
    UNROLL                                                                                         \
    for (size_t t = 0; (t) < (tokens); (t)++)                                                      \
        UNROLL                                                                                     \
    for (size_t v = 0; (v) < STRIP_VECTORS; (v)++)

typedef vint int_tile[TILE_TOKENS][STRIP_VECTORS];
typedef vfloat float_tile[TILE_TOKENS][STRIP_VECTORS];

/* One token's products outrun the processor's own prefetcher. Under 8 KiB ahead, they get little
 * over half of memory's speed. */
PRIMITIVE void tile_prefetch(const uint8_t *weights, size_t bytes)
{
    enum { AHEAD_BYTES = 12 * KIB };
    UNROLL
    for (size_t i = 0; i < bytes; i += CACHE_LINE_BYTES)
        __builtin_prefetch(weights + AHEAD_BYTES + i, 0, SECOND_LEVEL_CACHE);
}

/* A short tile has loads to spare, with which it also brings weights on to the first level. */
PRIMITIVE void tile_prefetch_for(size_t tokens, const uint8_t *weights, size_t bytes)
{
    enum { AHEAD_BYTES = 512 };
    tile_prefetch(weights, bytes);
    if (tokens >= TILE_TOKENS)
        return;
    UNROLL
    for (size_t i = 0; i < bytes; i += CACHE_LINE_BYTES)
        __builtin_prefetch(weights + AHEAD_BYTES + i);
}

/* The tile starts at `row`, and has as many `tokens` as tile_tokens gives it. */
typedef void tile_function(float_tile result, const uint8_t *strip, const struct inputs *inputs,
                           size_t row, size_t tokens);

extern tile_function *const tile_functions[TENSOR_TYPE_COUNT];
