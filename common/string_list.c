#include "common/string_list.h"

#include <string.h>

bool string_list_append(struct string_list *list, const char *item, struct arena *arena,
                        struct error *error)
{
    if (!item)
        return error_no_memory(error);
    if (list->count >= list->capacity) {
        size_t capacity = 2 * list->count + 1;
        const char **items = arena_alloc(arena, capacity + 1, sizeof *items);
        if (!items)
            return error_no_memory(error);
        if (list->count > 0)
            memcpy(items, list->items, list->count * sizeof *items);
        *list = (struct string_list){items, list->count, capacity};
    }
    list->items[list->count++] = item;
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
