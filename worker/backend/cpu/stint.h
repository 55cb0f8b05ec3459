/* The unit of attention's work: some queries that share a KV head, against one segment of their
 * keys. A query here is one head of one row. */
#pragma once

#include "worker/backend/cpu/kernels.h"

enum { SEGMENT_KEYS = 8 * PAGE_TOKENS, STINT_QUERIES = 64 };

struct stint {
    const struct span *span;
    uint32_t kv_head;
    uint32_t first_query; /* of the span's for this KV head, numbered as [row, head of the group] */
    uint32_t query_count;
    uint32_t first_key; /* a multiple of SEGMENT_KEYS */

    /* Each query's softmax over the segment, not yet normalised. */
    _Alignas(CACHE_LINE_BYTES) float highest[STINT_QUERIES]; /* score */
    float totals[STINT_QUERIES];              /* of the weights, relative to the highest */
    float sums[STINT_QUERIES * MAX_HEAD_DIM]; /* [query, stint_stride]: the weighted values */
};

struct query {
    size_t number;      /* among the batch's, as [row, head] */
    uint32_t key_count; /* that it sees, from the start of its sequence */
};

static inline struct query stint_query(const struct stint *stint, const struct attention_op *op,
                                       uint32_t index)
{
    uint32_t group = op->query_heads / op->kv_heads;
    uint32_t row = (stint->first_query + index) / group;
    uint32_t head = stint->kv_head * group + (stint->first_query + index) % group;
    return (struct query){(size_t)(stint->span->first_row + row) * op->query_heads + head,
                          stint->span->start_token + row + 1};
}

static inline size_t stint_stride(const struct attention_op *op)
{
    return round_up(op->head_dim, LANES);
}

static inline float *query_values(const struct attention_op *op, size_t number)
{
    return op->queries + number * (op->gated ? 2 : 1) * op->head_dim;
}

/* The queries are already turned and scaled, and their rows' keys and values are in the pages. */
#define stint_attend SIMD_NAME(stint_attend)
void stint_attend(struct stint *stint, const struct attention_op *op, const struct batch *batch);
