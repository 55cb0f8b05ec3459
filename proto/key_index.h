/* A hash table from keys to nodes that live inside what they find. A key may find several. */
#pragma once

#include <sys/queue.h>

#include "proto/key.h"

struct index_node {
    LIST_ENTRY(index_node) link;
    struct key key;
};

LIST_HEAD(index_bucket, index_node);

/* Starts zeroed. */
struct index {
    struct index_bucket *buckets;
    size_t bucket_count; /* a power of two */
    size_t count;
};

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Makes room for `more` nodes. False when memory ran out. */
bool index_reserve(struct index *index, size_t more);
void index_insert(struct index *index, struct index_node *node, struct key key);
void index_remove(struct index *index, struct index_node *node);
void index_free(struct index *index);

/* Both are NULL when there is no more with that key. */
struct index_node *index_first(const struct index *index, struct key key);
struct index_node *index_next(const struct index_node *node);
