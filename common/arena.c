#include "common/arena.h"

#include <sanitizer/asan_interface.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Chunks start small, since a process may have thousands of arenas that hold next to nothing. */
enum { FIRST_CHUNK_BYTES = KIB, CHUNK_BYTES = 16 * KIB };

struct arena_chunk {
    struct arena_chunk *next;
    size_t used_bytes;
    size_t capacity_bytes;
    _Alignas(max_align_t) char bytes[];
};

static struct arena_chunk *add_chunk(struct arena *arena, size_t bytes)
{
    /* A large item gets a chunk of its own, behind the one that is being filled. */
    size_t usual_bytes = MIN(MAX(arena->used_bytes, FIRST_CHUNK_BYTES), CHUNK_BYTES);
    bool large = bytes > usual_bytes / 4;
    size_t capacity_bytes = large ? bytes : usual_bytes;
    struct arena_chunk *chunk = calloc(1, sizeof *chunk + capacity_bytes);
    if (!chunk)
        return NULL;

    struct arena_chunk **link = large && arena->chunks ? &arena->chunks->next : &arena->chunks;
    chunk->capacity_bytes = capacity_bytes;
    chunk->next = *link;
    *link = chunk;
    ASAN_POISON_MEMORY_REGION(chunk->bytes, capacity_bytes);
    return chunk;
}

void *arena_alloc(struct arena *arena, size_t count, size_t item_bytes)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, item_bytes, &bytes) || bytes > PTRDIFF_MAX / 2)
        return NULL;
    size_t padded_bytes = round_up(bytes, _Alignof(max_align_t));
    if (arena->limit_bytes > 0 && arena->used_bytes + padded_bytes > arena->limit_bytes)
        return NULL;

    struct arena_chunk *chunk = arena->chunks;
    if (!chunk || padded_bytes > chunk->capacity_bytes - chunk->used_bytes)
        chunk = add_chunk(arena, padded_bytes);
    if (!chunk)
        return NULL;

    void *item = chunk->bytes + chunk->used_bytes;
    chunk->used_bytes += padded_bytes;
    arena->used_bytes += padded_bytes;
    ASAN_UNPOISON_MEMORY_REGION(item, bytes);
    return item;
}

void *arena_copy(struct arena *arena, const void *bytes, size_t length)
{
    void *copy = arena_alloc(arena, length + 1, 1);
    if (copy && length > 0)
        memcpy(copy, bytes, length);
    return copy;
}

bool arena_keep(struct arena *arena, struct text *text)
{
    return !text->bytes || (text->bytes = arena_copy(arena, text->bytes, text->length));
}

char *arena_format(struct arena *arena, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);

    char *string = arena_alloc(arena, bytes, 1);
    if (string) {
        va_start(arguments, format);
        vsnprintf(string, bytes, format, arguments);
        va_end(arguments);
    }
    return string;
}

void arena_free(struct arena *arena)
{
    while (arena->chunks) {
        struct arena_chunk *chunk = arena->chunks;
        arena->chunks = chunk->next;
        free(chunk);
    }
    arena->used_bytes = 0;
}
