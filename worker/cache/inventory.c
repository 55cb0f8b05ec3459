#include "worker/cache/inventory.h"

#include <stdlib.h>

bool inventory_add(struct inventory *inventory, struct conversation part)
{
    struct arena *arena = &inventory->arena;
    if (part.bookmark_count > 0) {
        struct text *name = arena_copy(arena, part.bookmarks, sizeof *name);
        if (!name || !arena_keep(arena, name))
            return false;
        part.bookmarks = name;
    }
    if (!arena_keep(arena, &part.model_name) ||
        !ARRAY_RESERVE(inventory->items, inventory->capacity, inventory->count + 1))
        return false;
    inventory->items[inventory->count++] = part;
    return true;
}

static int compare_parts(const void *left, const void *right)
{
    const struct conversation *a = left;
    const struct conversation *b = right;
    return a->tier != b->tier ? COMPARE(a->tier, b->tier) : COMPARE(a->id, b->id);
}

/* `names` has room for one a part. */
static struct conversation fold(const struct conversation *parts, size_t count, struct text *names)
{
    struct conversation whole = {.id = parts->id, .tier = parts->tier, .bookmarks = names};
    for (const struct conversation *part = parts; part < parts + count; part++) {
        if (part->model_name.bytes)
            whole.model_name = part->model_name;
        whole.tokens = MAX(whole.tokens, part->tokens);
        whole.checkpoints += part->checkpoints;
        whole.bytes += part->bytes;
        whole.used_ms = MAX(whole.used_ms, part->used_ms);

        bool is_new = part->bookmark_count > 0;
        for (uint32_t i = 0; is_new && i < whole.bookmark_count; i++)
            is_new = !text_equals(names[i], part->bookmarks[0]);
        if (is_new)
            names[whole.bookmark_count++] = part->bookmarks[0];
    }
    return whole;
}

bool inventory_fold(struct inventory *inventory)
{
    struct conversation *items = inventory->items;
    size_t part_count = inventory->count;
    struct text *names = arena_alloc(&inventory->arena, part_count, sizeof *names);
    inventory->count = 0;
    if (!names || part_count == 0)
        return names != NULL;

    qsort(items, part_count, sizeof *items, compare_parts);
    for (size_t first = 0, end = 0; first < part_count; first = end) {
        while (end < part_count && compare_parts(&items[first], &items[end]) == 0)
            end++;
        struct conversation whole = fold(items + first, end - first, names + first);
        if (whole.checkpoints > 0)
            items[inventory->count++] = whole;
    }
    return true;
}

void inventory_free(struct inventory *inventory)
{
    free(inventory->items);
    arena_free(&inventory->arena);
}
