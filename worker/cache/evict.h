/* Making room, by the worth that the policy gives each checkpoint in the tree. */
#pragma once

#include "worker/cache/cache.h"

/* Evicts until `count` blocks are free, but nothing that is worth `limit` or more. */
bool evict_for(struct cache *cache, uint32_t count, double limit);

/* What a checkpoint would be worth if the lease made it. */
double evict_weigh_candidate(const struct cache *cache, const struct lease *lease,
                             struct placement placement, uint32_t after);
