/* Which worker a request should go to. Pure, and only ever a guess: the worker's cache decides what
 * is reused, so a wrong guess costs time and nothing else. */
#pragma once

#include "proto/message.h"

enum { TRAIL_BLOCK_TOKENS = 16, TRAIL_SLOTS = 1 << 16 };

/* Hashes of the prompt prefixes lately sent to one worker. Newer ones overwrite older ones. */
struct trail {
    uint64_t slots[TRAIL_SLOTS];
};

void trail_add(struct trail *trail, const struct request *request);
/* How many of the prompt's first tokens the worker has probably read. */
uint32_t trail_match(const struct trail *trail, const struct request *request);

/* The wait to expect, counted in tokens read. The lowest wins. */
uint64_t placement_cost(uint32_t unread_tokens, size_t open_requests, uint32_t parallel);
