#include "gateway/prompt/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_CHARACTER_BYTES = 4, MAX_DECOMPOSITION = 4 };

int32_t unicode_next(struct text text, size_t *at)
{
    const uint8_t *bytes = (const uint8_t *)text.bytes + *at;
    int32_t character = bytes[0];
    ssize_t width = 1;
    if (character >= 0x80)
        width = utf8proc_iterate(bytes, (ssize_t)(text.length - *at), &character);
    *at += width > 0 ? (size_t)width : 1;
    return width > 0 ? character : -1;
}

int32_t unicode_previous(struct text text, size_t *at)
{
    size_t start = *at - 1;
    while (start > 0 && *at - start < MAX_CHARACTER_BYTES && (text.bytes[start] & 0xC0) == 0x80)
        start--;
    size_t end = start;
    int32_t character = unicode_next(text, &end);
    bool whole = end == *at;
    *at = whole ? start : *at - 1;
    return whole ? character : -1;
}

size_t unicode_count(struct text text)
{
    size_t count = 0;
    for (size_t at = 0; at < text.length; count++)
        unicode_next(text, &at);
    return count;
}

bool unicode_is_valid(struct text text)
{
    for (size_t at = 0; at < text.length;) {
        if (unicode_next(text, &at) < 0)
            return false;
    }
    return true;
}

bool unicode_is_space(int32_t character)
{
    if (character <= 0x85)
        return (character >= '\t' && character <= '\r') ||
               (character >= 0x1C && character <= ' ') || character == 0x85;
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

size_t unicode_skip_space(struct text text, size_t at)
{
    size_t next = at;
    while (at < text.length && unicode_is_space(unicode_next(text, &next)))
        at = next;
    return at;
}

size_t unicode_skip_space_back(struct text text, size_t at)
{
    size_t previous = at;
    while (at > 0 && unicode_is_space(unicode_previous(text, &previous)))
        at = previous;
    return at;
}

static uint64_t combining_class(int32_t character)
{
    return (uint64_t)utf8proc_get_property(character)->combining_class;
}

static int compare_keys(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a;
    uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* A stable sort by combining class. utf8proc's own is quadratic in the length of the run. */
static bool sort_marks(int32_t *marks, size_t count)
{
    enum { CHARACTER_BITS = 21, CLASS_SHIFT = 56 };
    uint64_t *keys = calloc(count, sizeof *keys);
    if (!keys)
        return false;
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << CLASS_SHIFT | (uint64_t)i << CHARACTER_BITS |
                  (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1U << CHARACTER_BITS) - 1));
    free(keys);
    return true;
}

static bool order_marks(int32_t *characters, size_t count)
{
    for (size_t start = 0; start < count;) {
        size_t end = start;
        while (end < count && combining_class(characters[end]) > 0)
            end++;
        if (end - start > 1 && !sort_marks(characters + start, end - start))
            return false;
        start = end + 1;
    }
    return true;
}

static void append_composed(struct buffer *normal, int32_t *characters, size_t count)
{
    /* Some releases of utf8proc swallow this vowel after a Hangul syllable. It composes with
     * nothing, so each stretch that is composed starts at one. */
    enum { HANGUL_O_YAE = 0x11A7 };
    for (size_t start = 0, end; start < count; start = end) {
        end = start + 1;
        while (end < count && characters[end] != HANGUL_O_YAE)
            end++;
        ssize_t kept = utf8proc_normalize_utf32(characters + start, (ssize_t)(end - start),
                                                UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        for (ssize_t i = 0; i < kept; i++) {
            uint8_t bytes[MAX_CHARACTER_BYTES];
            ssize_t width = utf8proc_encode_char(characters[start + (size_t)i], bytes);
            buffer_append(normal, bytes, (size_t)width);
        }
    }
}

void unicode_append_nfc(struct buffer *normal, struct text text)
{
    int32_t *characters = NULL;
    size_t capacity = 0;
    size_t count = 0;
    size_t at = 0;
    while (at < text.length && ARRAY_RESERVE(characters, capacity, count + MAX_DECOMPOSITION))
        count += (size_t)utf8proc_decompose_char(unicode_next(text, &at), characters + count,
                                                 MAX_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
    if (at == text.length && order_marks(characters, count))
        append_composed(normal, characters, count);
    else
        normal->failed = true;
    free(characters);
}
