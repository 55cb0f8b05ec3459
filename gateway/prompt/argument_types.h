/* What a tool's schema says that an argument may be. Where a call spells strings bare, only this
 * tells the string "5" from the number. */
#pragma once

#include "gateway/prompt/chat.h"

enum argument_type {
    ARGUMENT_STRING = 1 << 0,
    ARGUMENT_NUMBER = 1 << 1,
    ARGUMENT_BOOLEAN = 1 << 2,
    ARGUMENT_NULL = 1 << 3,
    ARGUMENT_ARRAY = 1 << 4,
    ARGUMENT_OBJECT = 1 << 5,
    ARGUMENT_ANY = (1 << 6) - 1,
};

/* A set of types, never empty: all of them where the schema is silent. `tool` may be NULL.
 * Sets `*failed` when memory ran out. */
unsigned argument_types(const struct tool *tool, struct text key, bool *failed);
