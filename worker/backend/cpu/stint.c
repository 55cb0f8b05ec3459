/* A running softmax over one segment of keys, page by page.
 *
 * Keys and values are unpacked to f32 one tile at a time, which all the stint's queries then use
 * while it is in the nearest cache. Keys are transposed on the way, so a lane is a key in the
 * scores and a place in the head in the sums. Each is one chain of multiply-adds, whichever queries
 * share the stint. A key that a query may not see weighs exactly 0. */
#include "worker/backend/cpu/stint.h"

#include <float.h>

#include "worker/backend/cpu/transpose.h"

enum {
    TILE = PAGE_TOKENS,                  /* a tile's rows, and its columns */
    QUAD = 4,                            /* queries that share each load from a tile */
    PANEL_VECTORS = LANES == 16 ? 4 : 2, /* of a tile's row, as many as the registers allow */
    PANEL = PANEL_VECTORS * LANES,
};

/* One KV head's keys or values in a page. */
struct slice {
    const uint8_t *bytes;
    const float *scales; /* NULL for f16 */
    size_t token_bytes;  /* from one token to the next */
    size_t token_scales; /* likewise */
    size_t token_count;  /* what lies past them is not ours to read */
};

struct work {
    const struct attention_op *op;
    struct stint *stint;
    size_t query_count;                  /* in whole quads: a short one repeats its last query */
    const float *queries[STINT_QUERIES]; /* [head_dim] each */
    int32_t key_counts[STINT_QUERIES];
    vfloat totals[STINT_QUERIES]; /* a lane has the weights of every LANES-th key */
    _Alignas(CACHE_LINE_BYTES) float weights[STINT_QUERIES][TILE]; /* a page's; first its scores */
    float tile[TILE][TILE];

    /* The slice that comes next, which is fetched a little at a time during this one's products. */
    struct slice ahead;
    size_t head_bytes;
    size_t fetched_tokens;
};

static struct slice find_slice(const struct work *work, const struct batch *batch, size_t first_key,
                               bool of_values)
{
    const struct attention_op *op = work->op;
    const struct stint *stint = work->stint;
    size_t end =
        MIN((size_t)work->key_counts[work->query_count - 1], stint->first_key + SEGMENT_KEYS);
    if (first_key >= end)
        return (struct slice){0};
    const uint8_t *page = cpu_block(batch, stint->span->first_page + first_key / PAGE_TOKENS, 0);
    struct slice slice = {
        .bytes = page + (of_values ? op->values_offset : op->keys_offset) +
                 stint->kv_head * work->head_bytes,
        .token_bytes = op->kv_heads * work->head_bytes,
        .token_scales = (size_t)2 * op->kv_heads,
        .token_count = MIN(end - first_key, PAGE_TOKENS),
    };
    if (op->kv_type == KV_INT8)
        slice.scales =
            (const float *)(page + op->scales_offset) + (size_t)2 * stint->kv_head + of_values;
    return slice;
}

PRIMITIVE void fetch_ahead(struct work *work, size_t token_count)
{
    size_t end = MIN(work->fetched_tokens + token_count, work->ahead.token_count);
    for (size_t token = work->fetched_tokens; token < end; token++) {
        const uint8_t *head = work->ahead.bytes + token * work->ahead.token_bytes;
        for (size_t at = 0; at < work->head_bytes; at += CACHE_LINE_BYTES)
            __builtin_prefetch(head + at, 0, SECOND_LEVEL_CACHE);
    }
    work->fetched_tokens = end;
}

/* Values of a token's head from `at` on, of which `count` are left. */
PRIMITIVE vfloat load_stored(const struct slice *slice, size_t token, size_t at, ptrdiff_t count,
                             enum kv_type type)
{
    const void *head = slice->bytes + token * slice->token_bytes;
    if (type == KV_F16)
        return vfloat_load_halves((const uint16_t *)head + at, count);
    const int8_t *from = (const int8_t *)head + at;
    int8_t padded[LANES];
    if (count < LANES)
        from = memcpy(memset(padded, 0, sizeof padded), from, (size_t)count);
    return vfloat_from_ints(vint_load_bytes(from)) * slice->scales[token * slice->token_scales];
}

/* Fills LANES rows of the tile, from `rows` on, with one place of every key each. */
KERNEL void unpack_keys(struct work *work, float (*rows)[TILE], struct slice keys, size_t at,
                        ptrdiff_t count, enum kv_type type)
{
    for (size_t first = 0; first < TILE; first += LANES) {
        vfloat square[LANES];
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            square[i] = load_stored(&keys, MIN(first + i, keys.token_count - 1), at, count, type);
        vfloat_transpose(square);
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            vfloat_store(&rows[i][first], square[i], LANES);
        fetch_ahead(work, 1);
    }
}

/* Fills LANES columns of the tile, with a row for each token. */
KERNEL void unpack_values(struct work *work, size_t column, struct slice values, size_t at,
                          ptrdiff_t count, enum kv_type type)
{
    for (size_t token = 0; token < values.token_count; token++)
        vfloat_store(&work->tile[token][column], load_stored(&values, token, at, count, type),
                     LANES);
    fetch_ahead(work, TILE / LANES);
}

KERNEL void unpack_vector(struct work *work, const struct slice *slice, bool of_values, size_t at,
                          ptrdiff_t count, enum kv_type type)
{
    if (of_values)
        unpack_values(work, at % TILE, *slice, at, count, type);
    else
        unpack_keys(work, &work->tile[at % TILE], *slice, at, count, type);
}

/* Unpacks the places of the head from `first` on, and returns how many the tile took. */
static size_t unpack(struct work *work, const struct slice *slice, bool of_values, size_t first)
{
    size_t end = MIN(first + TILE, work->op->head_dim);
    for (size_t at = first; at < end; at += LANES) {
        if (end - at < LANES)
            unpack_vector(work, slice, of_values, at, (ptrdiff_t)(end - at), work->op->kv_type);
        else if (work->op->kv_type == KV_F16)
            unpack_vector(work, slice, of_values, at, LANES, KV_F16);
        else
            unpack_vector(work, slice, of_values, at, LANES, KV_INT8);
    }
    return end - first;
}

/* out[q] += factors[q] times the first `depth` rows of the tile, for each query q of a quad. */
struct product_of_quad {
    float *out;
    size_t out_stride;
    const float *factors[QUAD];
    size_t depth;
    bool fresh; /* `out` counts as zeros */
};

KERNEL void multiply_panel(const struct work *work, const struct product_of_quad *product,
                           size_t column, size_t vector_count)
{
    vfloat sums[QUAD * PANEL_VECTORS];
    UNROLL
    for (size_t i = 0; i < QUAD * vector_count; i++) {
        const float *out = product->out + i % QUAD * product->out_stride + column;
        sums[i] = product->fresh ? vfloat_of(0) : vfloat_load(out + i / QUAD * LANES, LANES);
    }
    for (size_t row = 0; row < product->depth; row++) {
        UNROLL
        for (size_t i = 0; i < QUAD * vector_count; i++) {
            vfloat part = vfloat_load(&work->tile[row][column + i / QUAD * LANES], LANES);
            sums[i] = vfloat_fma(vfloat_of(product->factors[i % QUAD][row]), part, sums[i]);
        }
    }
    UNROLL
    for (size_t i = 0; i < QUAD * vector_count; i++) {
        float *out = product->out + i % QUAD * product->out_stride + column;
        vfloat_store(out + i / QUAD * LANES, sums[i], LANES);
    }
}

KERNEL void multiply(const struct work *work, struct product_of_quad product, size_t column_count)
{
    size_t column = 0;
    for (; column + PANEL <= column_count; column += PANEL)
        multiply_panel(work, &product, column, PANEL_VECTORS);
    for (; column < column_count; column += LANES)
        multiply_panel(work, &product, column, 1);
}

static void score(struct work *work, const struct slice *keys)
{
    for (size_t at = 0; at < work->op->head_dim; at += TILE) {
        struct product_of_quad product = {
            .out_stride = TILE, .depth = unpack(work, keys, false, at), .fresh = at == 0};
        for (size_t first = 0; first < work->query_count; first += QUAD) {
            product.out = work->weights[first];
            for (size_t q = 0; q < QUAD; q++)
                product.factors[q] = work->queries[first + q] + at;
            multiply(work, product, TILE);
        }
    }
}

static void add_values(struct work *work, const struct slice *values)
{
    struct product_of_quad product = {.out_stride = stint_stride(work->op),
                                      .depth = values->token_count};
    for (size_t at = 0; at < work->op->head_dim; at += TILE) {
        size_t column_count = unpack(work, values, true, at);
        for (size_t first = 0; first < work->query_count; first += QUAD) {
            product.out = work->stint->sums + first * product.out_stride + at;
            for (size_t q = 0; q < QUAD; q++)
                product.factors[q] = work->weights[first + q];
            multiply(work, product, column_count);
        }
    }
}

/* Moves what a query has so far to the scale of a higher score. */
static void raise_highest(struct work *work, size_t query, float highest)
{
    size_t stride = stint_stride(work->op);
    float *sums = work->stint->sums + query * stride;
    vfloat kept = vfloat_exp(vfloat_of(work->stint->highest[query] - highest));
    work->stint->highest[query] = highest;
    work->totals[query] *= kept;
    for (size_t at = 0; at < stride; at += LANES)
        vfloat_store(sums + at, vfloat_load(sums + at, LANES) * kept, LANES);
}

/* Turns a page's scores into weights. */
static void weigh(struct work *work, size_t first_key)
{
    for (size_t query = 0; query < work->query_count; query++) {
        float *scores = work->weights[query];
        for (ptrdiff_t key = MAX(work->key_counts[query] - (ptrdiff_t)first_key, 0); key < TILE;
             key++)
            scores[key] = -INFINITY;
        vfloat highest = vfloat_load(scores, LANES);
        UNROLL
        for (size_t key = LANES; key < TILE; key += LANES)
            highest = vfloat_max(highest, vfloat_load(scores + key, LANES));
        highest = vfloat_max_across(highest, 1);
        if (highest[0] > work->stint->highest[query])
            raise_highest(work, query, highest[0]);
    }
    for (size_t query = 0; query < work->query_count; query++) {
        float *scores = work->weights[query];
        float highest = work->stint->highest[query];
        vfloat total = work->totals[query];
        UNROLL
        for (size_t key = 0; key < TILE; key += LANES) {
            vfloat weights = vfloat_exp(vfloat_load(scores + key, LANES) - highest);
            vfloat_store(scores + key, weights, LANES);
            total += weights;
        }
        work->totals[query] = total;
    }
}

static void start(struct work *work, struct stint *stint, const struct attention_op *op)
{
    work->op = op;
    work->stint = stint;
    work->query_count = round_up(stint->query_count, QUAD);
    work->head_bytes = op->head_dim * kv_value_bytes(op->kv_type);
    for (uint32_t i = 0; i < work->query_count; i++) {
        struct query query = stint_query(stint, op, MIN(i, stint->query_count - 1));
        work->queries[i] = query_values(op, query.number);
        work->key_counts[i] = (int32_t)query.key_count;
        work->totals[i] = vfloat_of(0);
        stint->highest[i] = -FLT_MAX;
    }
    memset(stint->sums, 0, work->query_count * stint_stride(op) * sizeof(float));
}

/* Returns the slice that was next until now. */
static struct slice advance(struct work *work, struct slice next)
{
    fetch_ahead(work, PAGE_TOKENS);
    struct slice current = work->ahead;
    work->ahead = next;
    work->fetched_tokens = 0;
    return current;
}

void stint_attend(struct stint *stint, const struct attention_op *op, const struct batch *batch)
{
    struct work work;
    start(&work, stint, op);
    work.ahead = find_slice(&work, batch, stint->first_key, false);
    work.fetched_tokens = 0;
    for (size_t key = stint->first_key; work.ahead.token_count > 0; key += PAGE_TOKENS) {
        struct slice keys = advance(&work, find_slice(&work, batch, key, true));
        score(&work, &keys);
        weigh(&work, key);
        struct slice values = advance(&work, find_slice(&work, batch, key + PAGE_TOKENS, false));
        add_values(&work, &values);
    }
    for (size_t i = 0; i < stint->query_count; i++)
        stint->totals[i] = vfloat_sum_across(work.totals[i], 1)[0];
}
