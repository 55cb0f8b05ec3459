/* Matrix products, a strip of weights against a tile of tokens at a time.
 *
 * Float weights meet f32 inputs in one chain of multiply-adds along the columns. Quantised weights
 * meet inputs rounded to bytes, token by token, with one scale for each of the format's blocks. The
 * sum over a block is an exact integer, and blocks add up in order as floats. Neither depends on
 * the tile that a token falls in. */
#include "worker/backend/cpu/simd_dot.h"
#include "worker/backend/cpu/strips.h"

enum {
    TILE_TOKENS = 4,
    PREFETCH_BYTES = 8 * KIB, /* one token's products outrun the processor's own prefetcher */
    TASKS_A_THREAD = 8,
};

/* A token's inputs for one block. They lie as [tile, block, token of the tile]. */
struct narrow_input {
    float scale;
    int32_t sum;
    int8_t values[RUN_COLUMNS];
};

struct wide_input {
    float scale;
    int16_t sums_of_16[QUANT_MAX_VALUES / 16];
    int16_t sums_of_32[QUANT_MAX_VALUES / 32];
    int8_t values[QUANT_MAX_VALUES];
};

struct job {
    const struct matmul_op *op;
    struct narrow_input *narrow; /* NULL if no product needs them */
    struct wide_input *wide;     /* likewise */
    size_t columns;
    size_t strip_count; /* of all the products, one after another */
    size_t task_count;
};

static size_t narrow_bytes(size_t rows, size_t columns)
{
    return round_up(rows, TILE_TOKENS) * (columns / RUN_COLUMNS) * sizeof(struct narrow_input);
}

size_t cpu_matmul_scratch_bytes(size_t rows, size_t columns)
{
    return narrow_bytes(rows, columns) +
           round_up(rows, TILE_TOKENS) * (columns / QUANT_MAX_VALUES) * sizeof(struct wide_input);
}

/* Returns the scale, which is NaN if any input is not finite. */
KERNEL float round_inputs(int8_t *values, const float *in, size_t count)
{
    vfloat largest = {0};
    vfloat taint = {0};
    for (size_t i = 0; i < count; i += LANES) {
        vfloat x = vfloat_load(in + i, LANES);
        largest = vfloat_max(largest, vfloat_max(x, -x));
        taint += x * 0.0F;
    }
    float range = vfloat_max_across(largest, 1)[0];
    float inverse = range > 1e-30F ? INT8_MAX / range : 0;
    for (size_t i = 0; i < count; i += LANES)
        vint_store_bytes(values + i, vint_from_floats(vfloat_load(in + i, LANES) * inverse));
    return range / INT8_MAX + vfloat_sum_across(taint, 1)[0];
}

PRIMITIVE int16_t sum_of_16(const int8_t *values)
{
    int16_t sum = 0;
    for (size_t i = 0; i < 16; i++)
        sum = (int16_t)(sum + values[i]);
    return sum;
}

static size_t input_index(size_t row, size_t block, size_t block_count)
{
    return (row / TILE_TOKENS * block_count + block) * TILE_TOKENS + row % TILE_TOKENS;
}

static void round_row(const void *context, UNUSED const struct batch *batch, size_t row)
{
    const struct job *job = context;
    const float *in = job->op->in + row * job->columns;
    size_t narrow_count = job->narrow ? job->columns / RUN_COLUMNS : 0;
    for (size_t b = 0; b < narrow_count; b++) {
        struct narrow_input *input = &job->narrow[input_index(row, b, narrow_count)];
        input->scale = round_inputs(input->values, in + b * RUN_COLUMNS, RUN_COLUMNS);
        input->sum = sum_of_16(input->values) + sum_of_16(input->values + 16);
    }
    size_t wide_count = job->wide ? job->columns / QUANT_MAX_VALUES : 0;
    for (size_t b = 0; b < wide_count; b++) {
        struct wide_input *input = &job->wide[input_index(row, b, wide_count)];
        input->scale = round_inputs(input->values, in + b * QUANT_MAX_VALUES, QUANT_MAX_VALUES);
        for (size_t g = 0; g < COUNT_OF(input->sums_of_16); g++)
            input->sums_of_16[g] = sum_of_16(input->values + 16 * g);
        for (size_t g = 0; g < COUNT_OF(input->sums_of_32); g++)
            input->sums_of_32[g] =
                (int16_t)(input->sums_of_16[2 * g] + input->sums_of_16[2 * g + 1]);
    }
}

/* Runs the statement that follows for each accumulator of a tile. */
#define FOR_TILE(t, v, tokens)                                                                     \
    UNROLL                                                                                         \
    for (size_t t = 0; (t) < (tokens); (t)++)                                                      \
        UNROLL                                                                                     \
    for (size_t v = 0; (v) < STRIP_VECTORS; (v)++)

typedef vint int_tile[TILE_TOKENS][STRIP_VECTORS];
typedef vfloat float_tile[TILE_TOKENS][STRIP_VECTORS];

PRIMITIVE void prefetch(const uint8_t *weights, size_t bytes)
{
    UNROLL
    for (size_t i = 0; i < bytes; i += CACHE_LINE_BYTES)
        __builtin_prefetch(weights + PREFETCH_BYTES + i, 0, SECOND_LEVEL_CACHE);
}

PRIMITIVE vint group_factors(const uint8_t *factors, size_t group, size_t vector)
{
    return vint_load_bytes((const int8_t *)factors + group * STRIP_ROWS + vector * LANES);
}

PRIMITIVE vfloat block_factors(const uint8_t *factors, size_t vector)
{
    return vfloat_load_halves((const uint16_t *)factors + vector * LANES, LANES);
}

/* Adds one run's products to `dots`, each times its group's scale if the format has those. */
KERNEL void dot_run(int_tile dots, const struct tensor_format *format, size_t tokens,
                    const uint8_t *run, const uint8_t *scales, const int8_t *inputs,
                    size_t input_stride)
{
    size_t group_steps = format->group_values / STEP_COLUMNS;
    size_t part_steps = MIN(group_steps, dot_max_steps(format->bits));
    prefetch(run, block_layout_of(format).run_bytes);
    UNROLL
    for (size_t first = 0; first < RUN_STEPS; first += part_steps) {
        int_tile partial;
        FOR_TILE (t, v, tokens)
            partial[t][v] = vint_of(0);
        UNROLL
        for (size_t step = first; step < first + part_steps; step++) {
            vint quants[] = {run_load(run, format->bits, step, 0),
                             run_load(run, format->bits, step, 1)};
            FOR_TILE (t, v, tokens) {
                vint input = vint_load_repeated(inputs + t * input_stride + step * STEP_COLUMNS);
                partial[t][v] = dot_step(partial[t][v], quants[v], input, format->bits);
            }
        }
        size_t group = first * STEP_COLUMNS / format->group_values;
        bool scaled = format->block_values > RUN_COLUMNS;
        vint factors[] = {scaled ? group_factors(scales, group, 0) : vint_of(1),
                          scaled ? group_factors(scales, group, 1) : vint_of(1)};
        FOR_TILE (t, v, tokens)
            dots[t][v] += dot_finish(partial[t][v], factors[v]);
    }
}

KERNEL void add_narrow_block(float_tile sums, const struct tensor_format *format, size_t tokens,
                             const uint8_t *block, const struct narrow_input *inputs)
{
    struct block_layout layout = block_layout_of(format);
    int32_t zero = dot_removes_zero(format->bits) ? 0 : (int32_t)format->zero;
    int_tile dots;
    FOR_TILE (t, v, tokens)
        dots[t][v] = vint_of(inputs[t].sum) * -zero;
    prefetch(block, layout.runs);
    dot_run(dots, format, tokens, block + layout.runs, block + layout.group_scales, inputs->values,
            sizeof *inputs);

    FOR_TILE (t, v, tokens) {
        vfloat value = vfloat_from_ints(dots[t][v]) * block_factors(block, v);
        if (format->has_minimum)
            value = vfloat_fma(vfloat_from_ints(vint_of(inputs[t].sum)),
                               -block_factors(block + layout.minimum, v), value);
        sums[t][v] = vfloat_fma(value, vfloat_of(inputs[t].scale), sums[t][v]);
    }
}

/* For each row and token, the sum over the groups of a factor times the group's inputs. */
KERNEL void weigh_group_sums(int_tile totals, const struct tensor_format *format, size_t tokens,
                             const uint8_t *factors, const struct wide_input *inputs)
{
    FOR_TILE (t, v, tokens)
        totals[t][v] = vint_of(0);
    for (size_t g = 0; g < block_layout_of(format).groups; g += 2) {
        FOR_TILE (t, v, tokens) {
            vuint pair = ((vuint)group_factors(factors, g, v) & 0xffff) |
                         (vuint)group_factors(factors, g + 1, v) << 16;
            const int16_t *sums =
                format->group_values == 16 ? inputs[t].sums_of_16 : inputs[t].sums_of_32;
            totals[t][v] += dot_shorts((vint)pair, vint_load_repeated(sums + g));
        }
    }
}

KERNEL void add_wide_block(float_tile sums, const struct tensor_format *format, size_t tokens,
                           const uint8_t *block, const struct wide_input *inputs)
{
    struct block_layout layout = block_layout_of(format);
    size_t run_scale_bytes = (size_t)RUN_COLUMNS / format->group_values * STRIP_ROWS;
    int_tile dots;
    FOR_TILE (t, v, tokens)
        dots[t][v] = vint_of(0);
    prefetch(block, layout.runs);
    for (size_t run = 0; run < QUANT_MAX_VALUES / RUN_COLUMNS; run++)
        dot_run(dots, format, tokens, block + layout.runs + run * layout.run_bytes,
                block + layout.group_scales + run * run_scale_bytes,
                inputs->values + run * RUN_COLUMNS, sizeof *inputs);

    /* A wide format has either minimums or a zero. */
    int_tile offsets;
    weigh_group_sums(offsets, format, tokens,
                     block + (format->has_minimum ? layout.group_minimums : layout.group_scales),
                     inputs);
    FOR_TILE (t, v, tokens) {
        vint dot = dots[t][v] - offsets[t][v] * (int32_t)format->zero;
        vfloat value = vfloat_from_ints(dot) * block_factors(block, v);
        if (format->has_minimum)
            value = vfloat_fma(vfloat_from_ints(offsets[t][v]),
                               -block_factors(block + layout.minimum, v), value);
        sums[t][v] = vfloat_fma(value, vfloat_of(inputs[t].scale), sums[t][v]);
    }
}

KERNEL void add_column(float_tile sums, enum tensor_type type, size_t tokens, const uint8_t *column,
                       const float *in, size_t in_stride)
{
    prefetch(column, block_layout_of(&tensor_formats[type]).bytes);
    FOR_TILE (t, v, tokens) {
        vfloat weights;
        if (type == TENSOR_F32)
            weights = vfloat_load((const float *)column + v * LANES, LANES);
        else if (type == TENSOR_F16)
            weights = vfloat_load_halves((const uint16_t *)column + v * LANES, LANES);
        else
            weights = vfloat_load_bfloats((const uint16_t *)column + v * LANES);
        sums[t][v] = vfloat_fma(weights, vfloat_of(in[t * in_stride]), sums[t][v]);
    }
}

KERNEL void multiply_tile(float_tile result, enum tensor_type type, size_t tokens,
                          const struct job *job, const uint8_t *strip, size_t row)
{
    const struct tensor_format *format = &tensor_formats[type];
    size_t block_count = job->columns / format->block_values;
    size_t first_input = input_index(row, 0, block_count);
    float_tile sums;
    FOR_TILE (t, v, tokens)
        sums[t][v] = vfloat_of(0);
    for (size_t b = 0; b < block_count; b++) {
        const uint8_t *block = strip + b * block_layout_of(format).bytes;
        size_t input = first_input + b * TILE_TOKENS;
        if (format->block_values == QUANT_MAX_VALUES)
            add_wide_block(sums, format, tokens, block, job->wide + input);
        else if (format->block_values == RUN_COLUMNS)
            add_narrow_block(sums, format, tokens, block, job->narrow + input);
        else
            add_column(sums, type, tokens, block, job->op->in + row * job->columns + b,
                       job->columns);
    }
    FOR_TILE (t, v, tokens)
        result[t][v] = sums[t][v];
}

/* Takes at most a tile of the tokens from `row` on, and returns how many. */
typedef size_t tile_function(float_tile result, const struct job *job, const uint8_t *strip,
                             size_t row);

KERNEL size_t multiply_some(float_tile result, enum tensor_type type, const struct job *job,
                            const uint8_t *strip, size_t row)
{
    size_t left = job->op->row_count - row;
    if (left >= TILE_TOKENS) {
        multiply_tile(result, type, TILE_TOKENS, job, strip, row);
        return TILE_TOKENS;
    }
    if (left >= 2) {
        multiply_tile(result, type, 2, job, strip, row);
        return 2;
    }
    multiply_tile(result, type, 1, job, strip, row);
    return 1;
}

#define EACH_TYPE(X)                                                                               \
    X(F32) X(F16) X(BF16) X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q4_K) X(Q5_K) X(Q6_K)
#define DEFINE_TILE_FUNCTION(type)                                                                 \
    static size_t multiply_##type(float_tile result, const struct job *job, const uint8_t *strip,  \
                                  size_t row)                                                      \
    {                                                                                              \
        return multiply_some(result, TENSOR_##type, job, strip, row);                              \
    }
#define NAME_TILE_FUNCTION(type) [TENSOR_##type] = multiply_##type,

EACH_TYPE(DEFINE_TILE_FUNCTION)

static tile_function *const tile_functions[TENSOR_TYPE_COUNT] = {EACH_TYPE(NAME_TILE_FUNCTION)};

static void multiply_strip(const struct job *job, const struct product *product, size_t strip)
{
    const struct matrix *matrix = product->matrix;
    const uint8_t *weights = (const uint8_t *)matrix->data + strip * strip_bytes(matrix);
    for (size_t row = 0; row < job->op->row_count;) {
        float_tile sums;
        size_t tokens = tile_functions[matrix->type](sums, job, weights, row);
        for (size_t t = 0; t < tokens; t++, row++) {
            for (size_t v = 0; v < STRIP_VECTORS; v++) {
                size_t output = strip * STRIP_ROWS + v * LANES;
                ptrdiff_t left = (ptrdiff_t)matrix->rows - (ptrdiff_t)output;
                float *out = product->out + row * matrix->rows + output;
                if (job->op->accumulate)
                    sums[t][v] += vfloat_load(out, left);
                vfloat_store(out, sums[t][v], left);
            }
        }
    }
}

static void multiply_task(const void *context, uint32_t task, UNUSED uint32_t thread)
{
    const struct job *job = context;
    size_t end = job->strip_count * (task + 1) / job->task_count;
    for (size_t index = job->strip_count * task / job->task_count; index < end; index++) {
        const struct product *product = job->op->products;
        size_t strip = index;
        for (; strip >= divide_up(product->matrix->rows, STRIP_ROWS); product++)
            strip -= divide_up(product->matrix->rows, STRIP_ROWS);
        multiply_strip(job, product, strip);
    }
}

void cpu_matmul(struct backend *backend, const struct matmul_op *op)
{
    struct cpu *cpu = cpu_of(backend);
    struct job job = {.op = op, .columns = op->products[0].matrix->columns};
    for (uint32_t i = 0; i < op->product_count; i++) {
        const struct matrix *matrix = op->products[i].matrix;
        uint32_t block_values = tensor_formats[matrix->type].block_values;
        if (block_values == RUN_COLUMNS)
            job.narrow = (void *)cpu->matmul_scratch;
        if (block_values == QUANT_MAX_VALUES)
            job.wide = (void *)(cpu->matmul_scratch + narrow_bytes(op->row_count, job.columns));
        job.strip_count += divide_up(matrix->rows, STRIP_ROWS);
    }
    if (job.narrow || job.wide)
        cpu_for_rows(backend, round_row, &job, NULL, op->row_count, job.columns);

    job.task_count = MIN(job.strip_count, (size_t)cpu->thread_count * TASKS_A_THREAD);
    threads_run(cpu->threads, job.task_count, multiply_task, &job);
}
