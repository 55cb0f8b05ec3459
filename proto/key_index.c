#include "proto/key_index.h"

#include <stdlib.h>

static struct index_bucket *bucket_of(const struct index *index, struct key key)
{
    return &index->buckets[key_hash(key) & (index->bucket_count - 1)];
}

bool index_reserve(struct index *index, size_t more)
{
    if (index->count + more <= index->bucket_count)
        return true;
    struct index larger = {.bucket_count = 64};
    while (larger.bucket_count < index->count + more)
        larger.bucket_count *= 2;
    larger.buckets = calloc(larger.bucket_count, sizeof *larger.buckets);
    if (!larger.buckets)
        return false;

    for (size_t i = 0; i < index->bucket_count; i++) {
        for (struct index_node *node; (node = LIST_FIRST(&index->buckets[i]));) {
            index_remove(index, node);
            index_insert(&larger, node, node->key);
        }
    }
    index_free(index);
    *index = larger;
    return true;
}

void index_insert(struct index *index, struct index_node *node, struct key key)
{
    node->key = key;
    LIST_INSERT_HEAD(bucket_of(index, key), node, link);
    index->count++;
}

void index_remove(struct index *index, struct index_node *node)
{
    LIST_REMOVE(node, link);
    index->count--;
}

void index_free(struct index *index)
{
    free(index->buckets);
    *index = (struct index){0};
}

static struct index_node *seek(struct index_node *node, struct key key)
{
    while (node && !key_equals(node->key, key))
        node = LIST_NEXT(node, link);
    return node;
}

struct index_node *index_first(const struct index *index, struct key key)
{
    return index->count > 0 ? seek(LIST_FIRST(bucket_of(index, key)), key) : NULL;
}

struct index_node *index_next(const struct index_node *node)
{
    return seek(LIST_NEXT(node, link), node->key);
}
