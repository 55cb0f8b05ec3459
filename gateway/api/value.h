/* Typed reading of a request's JSON. Each value knows its path, so every refusal names its field.
 *
 * Null reads as absent. A reader of an absent value succeeds and leaves its result alone, so
 * callers set defaults first. What is read borrows from the document or the arena. */
#pragma once

#include "gateway/api/document.h"
#include "gateway/route/served_model.h"

/* What all the values of one request share. */
struct reading {
    const struct served_model *model;
    struct arena *arena;
    json_t *documents; /* an array that owns the body, and whatever is made from it */
    size_t document_bytes;
    struct failure *failure;
};

struct value {
    json_t *json; /* NULL if absent */
    struct reading *reading;
    const struct value *parent; /* borrowed; NULL for the body */
    const char *key;            /* in the parent; NULL for an item of an array */
    size_t index;
};

struct value value_member(const struct value *object, const char *key);
struct value value_item(const struct value *array, size_t index);

void value_blame(struct value value, const char *format, ...) PRINTF_LIKE(2);
#define value_refuse(...) (value_blame(__VA_ARGS__), error_false())

bool value_require(struct value value);
bool value_object(struct value value);
bool value_array(struct value value, size_t max_count);
bool value_bool(struct value value, bool *result);
bool value_text(struct value value, struct text *result);
bool value_count(struct value value, uint32_t lowest, uint32_t highest, uint32_t *result);
bool value_float(struct value value, double lowest, double highest, float *result);
/* An array of ids from the model's vocabulary. */
bool value_tokens(struct value value, const uint32_t **tokens, uint32_t *count);
/* Whether it is this string. */
bool value_is(struct value value, const char *string);

/* These three set the failure when they fail. */
void *value_alloc(struct value value, size_t count, size_t item_bytes);
/* Moves the text into the arena. */
bool value_copy(struct value value, struct text *text);
/* Takes `json`, which is NULL if memory ran out, and keeps it as long as the body. */
bool value_keep(struct value value, json_t *json);
