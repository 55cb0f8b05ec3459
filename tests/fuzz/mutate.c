/* Most changes to the bytes of JSON only break its syntax, which is a library's to check. So where
 * a part of an input is JSON, this mostly changes one of its values instead.
 *
 * Keys are looked up by hash, so libFuzzer never sees them compared. New members get the keys that
 * the product was seen to ask for. */
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

enum { KEY_SLOTS = 1024, MAX_KEY_BYTES = 48, MAX_STRING_BYTES = 512, MAX_PARTS = 8 };

/* The linker puts the first in the place of jansson's, which is the second. */
json_t *__wrap_json_object_get(const json_t *object, const char *key);
json_t *__real_json_object_get(const json_t *object, const char *key);

/* libFuzzer calls the first, and has the second. A replay uses neither. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t capacity, unsigned seed);
__attribute__((weak)) size_t LLVMFuzzerMutate(uint8_t *bytes, size_t length, size_t capacity);

static const char *const VALUES[] = {
    "null", "true",  "false",       "0",     "1",     "2",     "3",          "8",
    "-1",   "0.5",   "65",          "1e-40", "1e300", "65536", "4294967296", "9223372036854775807",
    "\"\"", "\"a\"", "\"\\u0000\"", "\"#\"", "[]",    "[{}]",  "{}",
};

static char asked_keys[KEY_SLOTS][MAX_KEY_BYTES];
static unsigned random_state;

json_t *__wrap_json_object_get(const json_t *object, const char *key)
{
    size_t length = key ? strlen(key) : 0;
    if (length > 0 && length < MAX_KEY_BYTES) {
        size_t slot = length * 131 + (uint8_t)key[0] * 31 + (uint8_t)key[length / 2] * 7 +
                      (uint8_t)key[length - 1];
        memcpy(asked_keys[slot % KEY_SLOTS], key, length + 1);
    }
    return __real_json_object_get(object, key);
}

static size_t random_below(size_t limit)
{
    return limit > 0 ? (size_t)rand_r(&random_state) % limit : 0;
}

static const char *random_key(void)
{
    const char *key = "";
    for (int i = 0; i < KEY_SLOTS && !*key; i++)
        key = asked_keys[random_below(KEY_SLOTS)];
    return key;
}

static void *random_member(json_t *object)
{
    void *member = json_object_iter(object);
    for (size_t left = random_below(json_object_size(object)); left > 0; left--)
        member = json_object_iter_next(object, member);
    return member;
}

/* NULL for a scalar and for an empty container. */
static json_t *random_child(json_t *value)
{
    return json_is_array(value) ? json_array_get(value, random_below(json_array_size(value)))
                                : json_object_iter_value(random_member(value));
}

static json_t *random_container(json_t *value)
{
    json_t *child = random_child(value);
    for (int i = 0; i < 2 && !json_is_object(child) && !json_is_array(child); i++)
        child = random_child(value);
    bool descends = (json_is_object(child) || json_is_array(child)) && random_below(4) > 0;
    return descends ? random_container(child) : value;
}

static json_t *mutate_string(const json_t *string)
{
    char bytes[MAX_STRING_BYTES];
    size_t length = MIN(json_string_length(string), sizeof bytes);
    memcpy(bytes, json_string_value(string), length);
    return json_stringn(bytes, LLVMFuzzerMutate((uint8_t *)bytes, length, sizeof bytes));
}

/* May be NULL, which jansson then refuses to store. */
static json_t *new_value(json_t *root, const json_t *old)
{
    size_t choice = random_below(4);
    if (choice < 2 && json_is_string(old))
        return mutate_string(old);
    if (choice < 2 && json_is_number(old))
        return json_integer((json_int_t)random_below(10));
    if (choice % 2 == 0)
        return json_deep_copy(random_child(random_container(root)));
    return json_loads(VALUES[random_below(COUNT_OF(VALUES))], JSON_DECODE_ANY | JSON_ALLOW_NUL,
                      NULL);
}

/* Removes, replaces or adds one value. */
static void mutate_tree(json_t *root)
{
    json_t *parent = random_container(root);
    void *member = random_member(parent);
    size_t index = random_below(json_array_size(parent));
    size_t choice = random_below(6);
    if (json_is_array(parent) && choice == 0)
        json_array_remove(parent, index);
    else if (json_is_array(parent) && choice < 4)
        json_array_set_new(parent, index, new_value(root, json_array_get(parent, index)));
    else if (json_is_array(parent))
        json_array_insert_new(parent, index, new_value(root, NULL));
    else if (member && choice == 0)
        json_object_del(parent, json_object_iter_key(member));
    else if (member && choice < 4)
        json_object_iter_set_new(parent, member, new_value(root, json_object_iter_value(member)));
    else
        json_object_set_new(parent, random_key(), new_value(root, NULL));
}

/* From its first brace on, since digits may open it. */
static struct text random_part(struct text input)
{
    struct text parts[MAX_PARTS] = {input};
    size_t count = 0;
    while (input.length > 0 && count < MAX_PARTS)
        parts[count++] = fuzz_take_part(&input);
    struct text part = parts[random_below(2) * random_below(count)];
    for (int i = 0; i < 2 && part.length > 0 && part.bytes[0] != '{'; i++)
        fuzz_take_byte(&part);
    return part;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t capacity, unsigned seed)
{
    random_state = seed;
    struct text part = random_part((struct text){(const char *)bytes, length});
    json_t *root =
        random_below(8) > 0 ? json_loadb(part.bytes, part.length, JSON_ALLOW_NUL, NULL) : NULL;
    if (root)
        mutate_tree(root);
    char *text = json_dumps(root, JSON_COMPACT);
    json_decref(root);
    size_t text_length = text ? strlen(text) : 0;
    if (!text || length - part.length + text_length > capacity) {
        free(text);
        return LLVMFuzzerMutate(bytes, length, capacity);
    }
    size_t start = (size_t)((const uint8_t *)part.bytes - bytes);
    memmove(bytes + start + text_length, bytes + start + part.length, length - start - part.length);
    memcpy(bytes + start, text, text_length); /* NOLINT(bugprone-not-null-terminated-result) */
    free(text);
    return length - part.length + text_length;
}
