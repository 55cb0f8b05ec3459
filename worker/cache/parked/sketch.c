/* The engine needs the store's mutex too, so this holds it for one path at a time. */
#include "worker/cache/parked/sketch.h"

#include <stdlib.h>

enum { MAX_WALKED_PAGES = 65536 }; /* each checkpoint's path counts from its start */

static int compare_recency(const void *left, const void *right)
{
    const struct shelf_item *a = left;
    const struct shelf_item *b = right;
    return COMPARE(b->used_ms, a->used_ms);
}

static bool list_checkpoints(struct buffer *items, struct store *store)
{
    const struct listed *listed;
    pthread_mutex_lock(&store->changing);
    LIST_FOREACH (listed, &store->catalog.entries, link) {
        struct shelf_item item = {.id = listed->item.id, .used_ms = listed->used_ms};
        if (listed->entry.kind == ENTRY_CHECKPOINT)
            buffer_append(items, &item, sizeof item);
    }
    pthread_mutex_unlock(&store->changing);
    return !items->failed;
}

static void add_parcel(struct outline *outline, const struct parcel *parcel)
{
    const struct entry *end = &parcel->end;
    uint32_t place = outline_start(outline, parcel->pages[0].anchor);
    for (uint32_t i = 0; i <= end->pages_before; i++)
        place =
            outline_extend(outline, place, parcel->pages[i].tokens, parcel->pages[i].token_count);
    struct waypoint checkpoint = {
        .key = key_extend(end->pages->anchor, end->pages->tokens, end->pages->token_count),
        .checkpoint = end->checkpoint_kind,
        .conversation = end->conversation,
        .used_ms = parcel->used_ms,
    };
    outline_mark(outline, place, checkpoint);
}

/* One that has gone meanwhile, or lacks a page, is skipped. */
static void add_latest(struct outline *outline, struct store *store, struct shelf_item *items,
                       size_t count)
{
    qsort(items, count, sizeof *items, compare_recency);
    size_t added = 0;
    for (size_t pages = 0; added < MIN(count, OUTLINE_CHECKPOINTS) && pages < MAX_WALKED_PAGES;) {
        struct parcel parcel;
        if (store_make_parcel(store, items[added++].id, &parcel))
            add_parcel(outline, &parcel);
        pages += parcel.end.pages_before;
        arena_free(&parcel.arena);
    }
    outline->partial |= added < count;
}

bool sketch_store(struct outline *outline, struct store *store)
{
    struct buffer items = {0};
    store_refresh(store);
    bool listed = list_checkpoints(&items, store);
    if (listed && items.length > 0)
        add_latest(outline, store, (struct shelf_item *)items.bytes,
                   items.length / sizeof(struct shelf_item));
    buffer_free(&items);
    return listed;
}
