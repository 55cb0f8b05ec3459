/* A list of conversations for an operator, gathered from their parts. */
#pragma once

#include "common/buffer.h"
#include "proto/message.h"

/* Starts zeroed. Each call is false when memory ran out. */
struct inventory {
    struct conversation *items;
    size_t count;
    size_t capacity;
    struct arena arena;
};

/* Copies the part, which has at most one bookmark. */
bool inventory_add(struct inventory *inventory, struct conversation part);
/* Leaves one item for each conversation in each tier. */
bool inventory_fold(struct inventory *inventory);
void inventory_free(struct inventory *inventory);
