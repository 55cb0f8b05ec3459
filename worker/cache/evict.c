#include "worker/cache/evict.h"

#include <math.h>

static double state_tokens(const struct cache *cache)
{
    return (double)cache->state_blocks * PAGE_TOKENS;
}

/* The node's parent has been visited. */
static void visit(struct node *node)
{
    const struct node *parent = node->parent;
    node->anchor = parent->checkpoint ? parent->end : parent->anchor;
    /* At a fork, the tokens before it count for the branch that was used last. */
    node->branch_start = node->stamp == parent->stamp ? parent->branch_start : node->start;
}

static double weigh(const struct cache *cache, const struct node *node)
{
    /* The latest prompt may come again, and would then leave the tree at its own end. */
    bool leaf = (LIST_EMPTY(&node->children) && node->holds == 0) ||
                (node->checkpoint->kind == CHECKPOINT_PROMPT &&
                 node->checkpoint->last_request == cache->requests);
    struct standing standing = {
        .kind = node->checkpoint->kind,
        .position = node->end,
        .rounds = node->checkpoint->rounds,
        .hits = node->checkpoint->hits,
        .age = cache->requests - node->last_request,
        .idle = cache->requests - node->checkpoint->last_request,
        .leaf = leaf,
        .saved_tokens = node->end - (leaf ? node->branch_start : node->anchor),
        .state_tokens = state_tokens(cache),
    };
    /* With no recurrent layer, the pages are all that a branch inside them needs. */
    if (!leaf && !cache->layout->recurrent)
        standing.saved_tokens = 1;
    return cache->worth(&standing);
}

static struct node *find_victim(struct cache *cache, double limit)
{
    struct node *victim = NULL;
    for (struct node *node = &cache->tree.root; (node = tree_next(node, true));) {
        visit(node);
        double worth = node->checkpoint ? weigh(cache, node) : INFINITY;
        if (worth < limit) {
            limit = worth;
            victim = node;
        }
    }
    return victim;
}

bool evict_for(struct cache *cache, uint32_t count, double limit)
{
    if (count > cache->blocks.count - cache->blocks.pinned_count)
        return false;
    while (cache->blocks.free_count < count) {
        struct node *victim = find_victim(cache, limit);
        if (!victim)
            return false;
        tree_drop_checkpoint(&cache->tree, victim);
        cache->evictions++;
    }
    return true;
}

double evict_weigh_candidate(const struct cache *cache, const struct lease *lease,
                             struct placement placement, uint32_t after)
{
    /* One that may be the lease's last is all that would keep its pages. */
    bool leaf = placement.kind == CHECKPOINT_REPLY || placement.kind == CHECKPOINT_CANCEL ||
                placement.position == lease->claim.prefix->count;
    struct standing standing = {
        .kind = placement.kind,
        .position = placement.position,
        .rounds = lease->claim.rounds,
        .hits = placement.kind == CHECKPOINT_FORK, /* two requests have come this far */
        .age = cache->requests - claim_last_request(cache, &lease->claim),
        .leaf = leaf,
        .saved_tokens = placement.position - (leaf ? 0 : after),
        .state_tokens = state_tokens(cache),
    };
    return cache->worth(&standing);
}
