/* The gated delta rule, token by token. The columns of a head's state never meet, so a band of them
 * stays in the first-level cache while all of a span's tokens pass over it. */
#include "worker/backend/cpu/kernels.h"

enum { BAND_COLUMNS = 32, BAND_VECTORS = BAND_COLUMNS / LANES };

#define FOR_BAND(v)                                                                                \
    UNROLL                                                                                         \
    for (ptrdiff_t v = 0; (v) < BAND_VECTORS; (v)++)

struct job {
    const struct delta_op *op;
    const struct batch *batch;
};

/* One value head of one span. */
struct head {
    const struct delta_op *op;
    const struct span *span;
    size_t index;
    size_t key_head;
    size_t state_offset;
};

typedef vfloat band_row[BAND_VECTORS];

static size_t qkv_width(const struct delta_op *op)
{
    return (size_t)2 * op->key_heads * op->key_dim + (size_t)op->value_heads * op->value_dim;
}

static void normalise_row(const void *context, UNUSED const struct batch *batch, size_t row)
{
    const struct delta_op *op = context;
    ptrdiff_t dim = op->key_dim;
    float *head = op->qkv + row * qkv_width(op);
    for (size_t h = 0; h < (size_t)2 * op->key_heads; h++, head += dim) {
        float scale = 1 / sqrtf(floats_dot(head, head, dim) + 1e-6F);
        if (h < op->key_heads)
            scale /= sqrtf((float)dim);
        for (ptrdiff_t i = 0; i < dim; i += LANES)
            vfloat_store(head + i, vfloat_load(head + i, dim - i) * scale, dim - i);
    }
}

static const float *query_of(const struct head *head, size_t row)
{
    return head->op->qkv + row * qkv_width(head->op) + head->key_head * head->op->key_dim;
}

static const float *key_of(const struct head *head, size_t row)
{
    return query_of(head, row) + (size_t)head->op->key_heads * head->op->key_dim;
}

static const float *value_of(const struct head *head, size_t row)
{
    const struct delta_op *op = head->op;
    return op->qkv + (row + 1) * qkv_width(op) - (op->value_heads - head->index) * op->value_dim;
}

static float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

static float decay_of(const struct head *head, size_t row)
{
    const struct delta_op *op = head->op;
    float x = op->decay[row * op->value_heads + head->index] + op->decay_bias[head->index];
    return expf(op->decay_rate[head->index] * softplus(x));
}

static float strength_of(const struct head *head, size_t row)
{
    const struct delta_op *op = head->op;
    float x = op->strength[row * op->value_heads + head->index];
    return op->skip ? softplus(x + op->decay_bias[head->index]) : 1 / (1 + expf(-x));
}

/* `recalled` holds S^T k for this row, and then for the next: the update has each new row of the
 * state in registers, and takes it in the order that load_band does. */
KERNEL void advance(band_row *band, band_row recalled, const struct head *head, size_t row,
                    size_t column)
{
    const struct delta_op *op = head->op;
    ptrdiff_t width = (ptrdiff_t)(op->value_dim - column);
    size_t last_row = head->span->first_row + head->span->row_count - 1;
    const float *query = query_of(head, row);
    const float *key = key_of(head, row);
    const float *next_key = key_of(head, MIN(row + 1, last_row));
    float decay = decay_of(head, row);
    float strength = strength_of(head, row);

    band_row change;
    band_row answer;
    FOR_BAND (v) {
        vfloat value = vfloat_load(value_of(head, row) + column + v * LANES, width - v * LANES);
        change[v] = (op->skip ? value : value - recalled[v] * decay) * strength;
        answer[v] = vfloat_of(0);
        recalled[v] = vfloat_of(0);
    }
    for (size_t i = 0, key_dim = op->key_dim; i < key_dim; i++) {
        vfloat k = vfloat_of(key[i]);
        vfloat q = vfloat_of(query[i]);
        vfloat next = vfloat_of(next_key[i]);
        FOR_BAND (v) {
            vfloat state = vfloat_fma(change[v], k, band[i][v] * decay);
            band[i][v] = state;
            answer[v] = vfloat_fma(state, q, answer[v]);
            recalled[v] = vfloat_fma(state, next, recalled[v]);
        }
    }
    float *out = op->out + (row * op->value_heads + head->index) * op->value_dim + column;
    FOR_BAND (v)
        vfloat_store(out + v * LANES, answer[v], width - v * LANES);
}

KERNEL void load_band(band_row *band, band_row recalled, const struct head *head,
                      const float *state, ptrdiff_t width)
{
    const float *key = key_of(head, head->span->first_row);
    FOR_BAND (v)
        recalled[v] = vfloat_of(0);
    for (size_t i = 0; i < head->op->key_dim; i++, state += head->op->value_dim) {
        FOR_BAND (v) {
            band[i][v] = vfloat_load(state + v * LANES, width - v * LANES);
            recalled[v] = vfloat_fma(band[i][v], vfloat_of(key[i]), recalled[v]);
        }
    }
}

static void run_band(const struct head *head, const struct batch *batch, size_t column)
{
    const struct delta_op *op = head->op;
    const struct span *span = head->span;
    ptrdiff_t width = (ptrdiff_t)MIN(BAND_COLUMNS, op->value_dim - column);
    size_t offset = head->state_offset + column * sizeof(float);
    size_t stride = op->value_dim * sizeof(float);
    band_row band[MAX_HEAD_DIM];
    band_row recalled;
    load_band(band, recalled, head, cpu_slot(batch, span->slot_in, offset), width);

    size_t snapshot = span->first_snapshot;
    for (size_t row = span->first_row; row < span->first_row + span->row_count; row++) {
        advance(band, recalled, head, row, column);
        for (; snapshot < span->first_snapshot + span->snapshot_count &&
               batch->snapshots[snapshot].row == row;
             snapshot++) {
            for (size_t i = 0; i < op->key_dim; i++)
                cpu_write_snapshot(batch, &batch->snapshots[snapshot], offset + i * stride, band[i],
                                   (size_t)width * sizeof(float));
        }
    }

    float *state = cpu_slot(batch, span->slot_out, offset);
    for (size_t i = 0; i < op->key_dim; i++, state += op->value_dim) {
        FOR_BAND (v)
            vfloat_store(state + v * LANES, band[i][v], width - v * LANES);
    }
}

static void finish_row(const struct head *head, size_t row)
{
    const struct delta_op *op = head->op;
    ptrdiff_t dim = op->value_dim;
    size_t start = (row * op->value_heads + head->index) * dim;
    float *out = op->out + start;
    if (!op->skip)
        floats_normalise(out, out, op->norm, dim, op->epsilon);
    for (ptrdiff_t i = 0; i < dim; i += LANES) {
        vfloat gate = vfloat_silu(vfloat_load(op->gate + start + i, dim - i));
        vfloat answer = vfloat_load(out + i, dim - i);
        if (op->skip)
            answer += vfloat_load(value_of(head, row) + i, dim - i) * op->skip[head->index];
        vfloat_store(out + i, answer * gate, dim - i);
    }
}

/* Memory delivers the state faster in a few orderly streams than band by band. These are loads,
 * because the processor drops most of so many prefetches. */
static void fetch_state(const volatile uint8_t *state, size_t bytes)
{
    enum { STREAMS = 4 };
    size_t stream_bytes = bytes / STREAMS;
    for (size_t i = 0; i < stream_bytes; i += CACHE_LINE_BYTES) {
        for (size_t stream = 0; stream < STREAMS; stream++)
            (void)state[stream * stream_bytes + i];
    }
}

static void run_head(const void *context, uint32_t task, UNUSED uint32_t thread)
{
    const struct job *job = context;
    const struct delta_op *op = job->op;
    size_t index = task % op->value_heads;
    size_t state_bytes = (size_t)op->key_dim * op->value_dim * sizeof(float);
    struct head head = {
        .op = op,
        .span = &job->batch->spans[task / op->value_heads],
        .index = index,
        .key_head =
            op->heads_cycle ? index % op->key_heads : index / (op->value_heads / op->key_heads),
        .state_offset = op->state_offset + index * state_bytes,
    };
    if (head.span->row_count == 0)
        return;

    fetch_state(cpu_slot(job->batch, head.span->slot_in, head.state_offset), state_bytes);
    for (size_t column = 0; column < op->value_dim; column += BAND_COLUMNS)
        run_band(&head, job->batch, column);
    for (size_t i = 0; i < head.span->row_count; i++)
        finish_row(&head, head.span->first_row + i);
}

void cpu_delta(struct backend *backend, const struct batch *batch, const struct delta_op *op)
{
    struct job job = {op, batch};
    if (!op->skip)
        cpu_for_rows(backend, normalise_row, op, batch, batch->row_count, qkv_width(op));
    threads_run(cpu_of(backend)->threads, (size_t)batch->span_count * op->value_heads, run_head,
                &job);
}
