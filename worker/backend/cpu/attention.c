/* Causal attention over pages. Each page gets a fresh softmax, and pages fold into the result from
 * left to right, so a query sees the same arithmetic in prefill and in decode.
 *
 * A query here is one head of one row. Four that share a KV head form a quad, which loads each key
 * and value once. A quad's scores lie as [key, query], so lane i belongs to query i % 4. */
#include <float.h>

#include "worker/backend/cpu/kernels.h"

enum {
    QUAD = 4,
    VECTOR_KEYS = LANES / QUAD,
    VALUE_VECTORS = LANES == 16 ? 4 : 2, /* as many as the registers allow */
    MAX_TASK_QUADS = 8,                  /* these share a page while it is in the cache */
};

static float *query_of(const struct attention_op *op, size_t row, size_t head)
{
    return op->queries + (row * op->query_heads + head) * (op->gated ? 2 : 1) * op->head_dim;
}

/* One KV head's first value for a token of a page. */
static uint16_t *paged(const struct attention_op *op, const struct batch *batch,
                       const struct span *span, size_t offset, size_t token, size_t kv_head)
{
    uint16_t *page = cpu_block(batch, span->first_page + token / PAGE_TOKENS, offset);
    return page + (token % PAGE_TOKENS * op->kv_heads + kv_head) * op->head_dim;
}

struct rotation {
    float cosines[MAX_HEAD_DIM / 2];
    float sines[MAX_HEAD_DIM / 2];
};

static void prepare_head(float *head, const struct attention_op *op, const float *norm,
                         const struct rotation *rotation)
{
    if (norm)
        floats_normalise(head, head, norm, op->head_dim, op->epsilon);
    size_t stride = op->rope.adjacent ? 2 : 1;
    size_t partner = op->rope.adjacent ? 1 : op->rope.pair_count;
    for (size_t i = 0; i < op->rope.pair_count; i++, head += stride) {
        float x = head[0];
        float y = head[partner];
        head[0] = x * rotation->cosines[i] - y * rotation->sines[i];
        head[partner] = y * rotation->cosines[i] + x * rotation->sines[i];
    }
}

static void store_halves(uint16_t *to, const float *from, ptrdiff_t count)
{
    for (ptrdiff_t i = 0; i < count; i += LANES)
        vfloat_store_halves(to + i, vfloat_load(from + i, count - i), count - i);
}

static void prepare_row(const void *context, const struct batch *batch, size_t row)
{
    const struct attention_op *op = context;
    struct rotation rotation;
    for (size_t i = 0; i < op->rope.pair_count; i++) {
        float angle = (float)batch->positions[row] * op->rope.frequencies[i];
        rotation.cosines[i] = cosf(angle) * op->rope.magnitude;
        rotation.sines[i] = sinf(angle) * op->rope.magnitude;
    }

    size_t width = (size_t)op->kv_heads * op->head_dim;
    float *keys = op->keys + row * width;
    for (size_t head = 0; head < op->query_heads; head++)
        prepare_head(query_of(op, row, head), op, op->query_norm, &rotation);
    for (size_t head = 0; head < op->kv_heads; head++)
        prepare_head(keys + head * op->head_dim, op, op->key_norm, &rotation);

    const struct span *span = &batch->spans[batch->row_spans[row]];
    size_t token = span->start_token + row - span->first_row;
    store_halves(paged(op, batch, span, op->keys_offset, token, 0), keys, (ptrdiff_t)width);
    store_halves(paged(op, batch, span, op->values_offset, token, 0), op->values + row * width,
                 (ptrdiff_t)width);
}

/* A short quad repeats its last query. */
struct quad {
    vint ends;      /* how many tokens each query sees */
    vfloat highest; /* score so far */
    vfloat total;   /* of the weights so far, relative to `highest` */
    _Alignas(VECTOR_BYTES) float queries[QUAD][MAX_HEAD_DIM]; /* padded with zeros */
    _Alignas(VECTOR_BYTES) float sums[QUAD][MAX_HEAD_DIM];
};

/* One KV head's part of a page. */
struct page {
    const uint16_t *keys;
    const uint16_t *values;
    size_t stride; /* from one token to the next */
    ptrdiff_t head_dim;
    int32_t first_token;
};

/* With `whole`, the head is a whole number of vectors, which spares the inner loops a test. A load
 * past its end then repeats its last vector, into sums that are never used. */
PRIMITIVE vfloat load_head(const uint16_t *head, const struct page *page, ptrdiff_t at, bool whole)
{
    if (whole)
        return vfloat_load_halves(head + MIN(at, page->head_dim - LANES), LANES);
    return vfloat_load_halves(head + at, page->head_dim - at);
}

KERNEL vfloat score_keys(const struct quad *quad, const struct page *page, size_t first_key,
                         size_t key_count, bool whole)
{
    vfloat dots[LANES];
    UNROLL
    for (size_t i = 0; i < LANES; i++)
        dots[i] = vfloat_of(0);
    for (ptrdiff_t at = 0; at < page->head_dim; at += LANES) {
        UNROLL
        for (size_t k = 0; k < VECTOR_KEYS; k++) {
            /* What lies past the last key is not ours to read. */
            size_t token = MIN(first_key + k, key_count - 1);
            vfloat key = load_head(page->keys + token * page->stride, page, at, whole);
            UNROLL
            for (size_t q = 0; q < QUAD; q++)
                dots[k * QUAD + q] =
                    vfloat_fma(vfloat_load(quad->queries[q] + at, LANES), key, dots[k * QUAD + q]);
        }
    }
    return vfloat_sum_each(dots);
}

/* sums = sums * kept + (the page's weighted values) * added */
KERNEL void fold_values(struct quad *quad, const struct page *page, const float *weights,
                        size_t key_count, vfloat kept, vfloat added, bool whole)
{
    for (ptrdiff_t at = 0; at < page->head_dim; at += (ptrdiff_t)VALUE_VECTORS * LANES) {
        vfloat sums[VALUE_VECTORS * QUAD];
        UNROLL
        for (size_t i = 0; i < COUNT_OF(sums); i++)
            sums[i] = vfloat_of(0);
        for (size_t k = 0; k < key_count; k++) {
            UNROLL
            for (ptrdiff_t v = 0; v < VALUE_VECTORS; v++) {
                vfloat value =
                    load_head(page->values + k * page->stride, page, at + v * LANES, whole);
                UNROLL
                for (ptrdiff_t q = 0; q < QUAD; q++)
                    sums[v * QUAD + q] =
                        vfloat_fma(vfloat_of(weights[k * QUAD + q]), value, sums[v * QUAD + q]);
            }
        }
        UNROLL
        for (size_t i = 0; i < COUNT_OF(sums); i++) {
            size_t q = i % QUAD;
            float *folded = quad->sums[q] + at + i / QUAD * LANES;
            vfloat before = vfloat_load(folded, LANES) * kept[q];
            vfloat_store(folded, vfloat_fma(sums[i], vfloat_of(added[q]), before), LANES);
        }
    }
}

/* A key that a query may not see weighs exactly 0, and so changes none of its bits. */
KERNEL void attend_page(struct quad *quad, const struct page *page, float scale, bool whole)
{
    size_t key_count = (size_t)MIN(quad->ends[QUAD - 1] - page->first_token, PAGE_TOKENS);
    size_t vector_count = divide_up(key_count, VECTOR_KEYS);
    vfloat scores[PAGE_TOKENS / VECTOR_KEYS];
    vfloat highest = vfloat_of(-FLT_MAX);
    vint tokens = vint_lane_numbers() / QUAD + page->first_token;
    for (size_t i = 0; i < vector_count; i++, tokens += VECTOR_KEYS) {
        vfloat score = score_keys(quad, page, i * VECTOR_KEYS, key_count, whole) * scale;
        scores[i] = vfloat_select(tokens < quad->ends, score, vfloat_of(-INFINITY));
        highest = vfloat_max(highest, scores[i]);
    }
    highest = vfloat_max_across(highest, QUAD);

    vfloat total = {0};
    for (size_t i = 0; i < vector_count; i++) {
        scores[i] = vfloat_exp(scores[i] - highest);
        total += scores[i];
    }

    vfloat overall = vfloat_max(quad->highest, highest);
    vfloat kept = vfloat_exp(quad->highest - overall);
    vfloat added = vfloat_exp(highest - overall);
    quad->highest = overall;
    quad->total = vfloat_fma(vfloat_sum_across(total, QUAD), added, quad->total * kept);
    fold_values(quad, page, (const float *)scores, key_count, kept, added, whole);
}

struct job {
    const struct attention_op *op;
    const struct batch *batch;
    size_t group; /* query heads for each KV head */
    size_t task_queries;
};

/* Some of the queries of one span and one KV head, numbered as [row, head of the group]. */
struct task {
    const struct span *span;
    size_t kv_head;
    size_t first_query;
    size_t query_count;
};

static size_t count_span_tasks(const struct job *job, const struct span *span)
{
    return job->op->kv_heads * divide_up(span->row_count * job->group, job->task_queries);
}

static struct task find_task(const struct job *job, size_t number)
{
    const struct span *span = job->batch->spans;
    for (; number >= count_span_tasks(job, span); span++)
        number -= count_span_tasks(job, span);
    size_t first = number / job->op->kv_heads * job->task_queries;
    return (struct task){span, number % job->op->kv_heads, first,
                         MIN(job->task_queries, span->row_count * job->group - first)};
}

static void start_quad(struct quad *quad, const struct job *job, const struct task *task,
                       size_t first)
{
    const struct attention_op *op = job->op;
    memset(quad, 0, sizeof *quad);
    quad->highest = vfloat_of(-INFINITY);
    for (size_t q = 0; q < QUAD; q++) {
        size_t query = task->first_query + MIN(first + q, task->query_count - 1);
        size_t row = query / job->group;
        size_t head = task->kv_head * job->group + query % job->group;
        memcpy(quad->queries[q], query_of(op, task->span->first_row + row, head),
               op->head_dim * sizeof(float));
        for (size_t lane = q; lane < LANES; lane += QUAD)
            quad->ends[lane] = (int32_t)(task->span->start_token + row + 1);
    }
}

static void finish_query(const struct attention_op *op, size_t row, size_t head, const float *sums,
                         float total)
{
    ptrdiff_t dim = op->head_dim;
    float *out = op->out + (row * op->query_heads + head) * dim;
    const float *gate = query_of(op, row, head) + dim;
    for (ptrdiff_t i = 0; i < dim; i += LANES) {
        vfloat value = vfloat_load(sums + i, LANES) / total;
        if (op->gated)
            value *= vfloat_sigmoid(vfloat_load(gate + i, dim - i));
        vfloat_store(out + i, value, dim - i);
    }
}

static void attend(const void *context, uint32_t number, UNUSED uint32_t thread)
{
    const struct job *job = context;
    const struct attention_op *op = job->op;
    struct task task = find_task(job, number);
    struct quad quads[MAX_TASK_QUADS];
    size_t quad_count = divide_up(task.query_count, QUAD);
    for (size_t i = 0; i < quad_count; i++)
        start_quad(&quads[i], job, &task, i * QUAD);

    size_t last_row = (task.first_query + task.query_count - 1) / job->group;
    for (size_t token = 0; token <= task.span->start_token + last_row; token += PAGE_TOKENS) {
        struct page page = {
            .keys = paged(op, job->batch, task.span, op->keys_offset, token, task.kv_head),
            .values = paged(op, job->batch, task.span, op->values_offset, token, task.kv_head),
            .stride = (size_t)op->kv_heads * op->head_dim,
            .head_dim = op->head_dim,
            .first_token = (int32_t)token,
        };
        for (size_t i = 0; i < quad_count; i++) {
            if (quads[i].ends[QUAD - 1] <= page.first_token)
                continue;
            if (op->head_dim % LANES == 0)
                attend_page(&quads[i], &page, op->scale, true);
            else
                attend_page(&quads[i], &page, op->scale, false);
        }
    }

    for (size_t i = 0; i < task.query_count; i++) {
        size_t query = task.first_query + i;
        const struct quad *quad = &quads[i / QUAD];
        finish_query(op, task.span->first_row + query / job->group,
                     task.kv_head * job->group + query % job->group, quad->sums[i % QUAD],
                     quad->total[i % QUAD]);
    }
}

void cpu_attention(struct backend *backend, const struct batch *batch,
                   const struct attention_op *op)
{
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(backend, prepare_row, op, batch, batch->row_count,
                 (size_t)op->query_heads * op->head_dim);

    size_t thread_quads = (size_t)batch->row_count * op->query_heads / QUAD / cpu->thread_count;
    struct job job = {
        .op = op,
        .batch = batch,
        .group = op->query_heads / op->kv_heads,
        .task_queries = QUAD * MAX(1, MIN(thread_quads, MAX_TASK_QUADS)),
    };
    size_t task_count = 0;
    for (size_t i = 0; i < batch->span_count; i++)
        task_count += count_span_tasks(&job, &batch->spans[i]);
    threads_run(cpu->threads, task_count, attend, &job);
}
