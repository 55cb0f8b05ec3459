#include "worker/cache/survey.h"

void survey_restart_news(struct cache *cache)
{
    struct tree *tree = &cache->tree;
    tree->news.count = 0;
    for (const struct node *node = &tree->root; node; node = tree_next(node, true)) {
        if (node->checkpoint)
            holdings_add(&tree->news, node->checkpoint->place);
    }
}

static bool list(const struct cache *cache, struct text model_name, struct inventory *inventory)
{
    for (const struct node *node = &cache->tree.root; (node = tree_next(node, true));) {
        const struct checkpoint *checkpoint = node->checkpoint;
        size_t blocks = pages_for(node->end) - pages_for(node->start) +
                        (checkpoint ? checkpoint->block_count : 0);
        struct conversation part = {
            .id = node->provenance.conversation,
            .tier = TIER_DEVICE,
            .model_name = model_name,
            .tokens = checkpoint ? node->end : 0,
            .checkpoints = checkpoint != NULL,
            .bytes = blocks * cache->storage.block_bytes,
            .used_ms = checkpoint ? checkpoint->used_ms : 0,
        };
        if (!inventory_add(inventory, part))
            return false;
    }
    return true;
}

void survey_obey(struct cache *cache, struct text model_name, struct errand *errand)
{
    const struct order *order = &errand->order;
    if (order->action == ORDER_LIST && !list(cache, model_name, &errand->inventory))
        error_no_memory(&errand->error);
    if (order->action == ORDER_DROP || order->action == ORDER_PURGE)
        errand->report.removed_checkpoints +=
            cache_drop(cache, order->action == ORDER_DROP ? &order->conversation : NULL);
}
