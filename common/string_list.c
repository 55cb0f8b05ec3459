#include "common/string_list.h"

#include <string.h>

bool string_list_append(struct string_list *list, const char *item, struct arena *arena,
                        struct error *error)
{
    const char **items = item ? arena_alloc(arena, list->count + 2, sizeof *items) : NULL;
    if (!items)
        return error_no_memory(error);
    if (list->count > 0)
        memcpy(items, list->items, list->count * sizeof *items);
    items[list->count++] = item;
    list->items = items;
    return true;
}

bool string_list_split(struct string_list *list, const char *string, const char *separators,
                       struct arena *arena, struct error *error)
{
    while (*(string += strspn(string, separators))) {
        size_t length = strcspn(string, separators);
        if (!string_list_append(list, arena_copy(arena, string, length), arena, error))
            return false;
        string += length;
    }
    return true;
}

bool string_list_contains(const struct string_list *list, const char *string)
{
    for (size_t i = 0; i < list->count; i++) {
        if (strcmp(list->items[i], string) == 0)
            return true;
    }
    return false;
}
