#include "gateway/route/placement.h"

#include <xxhash.h>

/* Sharing a batch slows a reply a little; waiting for a place in it takes another whole reply. */
enum { BATCH_MATE_TOKENS = 256, QUEUE_PLACE_TOKENS = 8192 };

static uint64_t first_hash(const struct request *request)
{
    return XXH3_64bits(request->salt.bytes, request->salt.length);
}

static uint64_t next_hash(uint64_t hash, const struct request *request, size_t block)
{
    return XXH3_64bits_withSeed(request->prompt + block * TRAIL_BLOCK_TOKENS,
                                TRAIL_BLOCK_TOKENS * sizeof *request->prompt, hash);
}

static size_t count_blocks(const struct request *request)
{
    return request->skip_cache ? 0 : request->prompt_count / TRAIL_BLOCK_TOKENS;
}

void trail_add(struct trail *trail, const struct request *request)
{
    uint64_t hash = first_hash(request);
    for (size_t block = 0; block < count_blocks(request); block++) {
        hash = next_hash(hash, request, block);
        trail->slots[hash % TRAIL_SLOTS] = hash;
    }
}

uint32_t trail_match(const struct trail *trail, const struct request *request)
{
    uint64_t hash = first_hash(request);
    size_t matched_blocks = 0;
    /* A miss may only be an overwritten slot, so the search goes on past it. */
    for (size_t block = 0; block < count_blocks(request); block++) {
        hash = next_hash(hash, request, block);
        if (trail->slots[hash % TRAIL_SLOTS] == hash)
            matched_blocks = block + 1;
    }
    return (uint32_t)(matched_blocks * TRAIL_BLOCK_TOKENS);
}

uint64_t placement_cost(uint32_t unread_tokens, size_t open_requests, uint32_t parallel)
{
    uint64_t queue_places = open_requests < parallel ? 0 : open_requests - parallel + 1;
    return unread_tokens + open_requests * BATCH_MATE_TOKENS + queue_places * QUEUE_PLACE_TOKENS;
}
