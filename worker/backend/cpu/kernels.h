/* The operations of the table, under names that differ for each instruction set. */
#pragma once

#include "worker/backend/cpu/device.h"
#include "worker/backend/cpu/simd.h"

/* The locality to prefetch with. The first level can await too few lines at once. */
enum { SECOND_LEVEL_CACHE = 2 };

/* A head product takes this many rows at a time. */
enum { HEAD_PRODUCT_ROWS = 64 };

#define cpu_load_matrix SIMD_NAME(cpu_load_matrix)
#define cpu_matrix_bytes SIMD_NAME(cpu_matrix_bytes)
#define cpu_embed SIMD_NAME(cpu_embed)
#define cpu_norm SIMD_NAME(cpu_norm)
#define cpu_matmul SIMD_NAME(cpu_matmul)
#define cpu_matmul_several SIMD_NAME(cpu_matmul_several)
#define cpu_matmul_scratch_bytes SIMD_NAME(cpu_matmul_scratch_bytes)
#define cpu_swiglu SIMD_NAME(cpu_swiglu)
#define cpu_multiply SIMD_NAME(cpu_multiply)
#define cpu_route SIMD_NAME(cpu_route)
#define cpu_experts SIMD_NAME(cpu_experts)
#define cpu_prepare_experts SIMD_NAME(cpu_prepare_experts)
#define cpu_head_product SIMD_NAME(cpu_head_product)
#define cpu_attention SIMD_NAME(cpu_attention)
#define cpu_attention_scratch_bytes SIMD_NAME(cpu_attention_scratch_bytes)
#define cpu_convolution SIMD_NAME(cpu_convolution)
#define cpu_delta SIMD_NAME(cpu_delta)
#define cpu_steer SIMD_NAME(cpu_steer)
#define cpu_pair SIMD_NAME(cpu_pair)
#define cpu_collect SIMD_NAME(cpu_collect)
#define cpu_index SIMD_NAME(cpu_index)
#define cpu_prepare_index SIMD_NAME(cpu_prepare_index)
#define cpu_stream_norm SIMD_NAME(cpu_stream_norm)
#define cpu_merge SIMD_NAME(cpu_merge)
#define cpu_spread SIMD_NAME(cpu_spread)
#define cpu_balance SIMD_NAME(cpu_balance)
#define cpu_recall SIMD_NAME(cpu_recall)
#define cpu_sample SIMD_NAME(cpu_sample)
#define cpu_sample_scratch_bytes SIMD_NAME(cpu_sample_scratch_bytes)

size_t cpu_matrix_bytes(struct backend *backend, enum tensor_type type, size_t rows,
                        size_t columns);
bool cpu_load_matrix(struct backend *backend, struct matrix *matrix, const struct tensor *tensor,
                     struct error *error);
void cpu_embed(struct backend *backend, const struct batch *batch, float *out,
               const struct matrix *table);
void cpu_norm(struct backend *backend, const struct norm_op *op);
void cpu_matmul(struct backend *backend, const struct matmul_op *op);
void cpu_swiglu(struct backend *backend, const struct batch *batch, const struct swiglu_op *op);
void cpu_multiply(struct backend *backend, const struct batch *batch, const struct multiply_op *op);
void cpu_route(struct backend *backend, const struct route_op *op);
void cpu_experts(struct backend *backend, const struct experts_op *op);
bool cpu_prepare_experts(struct backend *backend, const struct backend_limits *limits,
                         struct error *error);
void cpu_head_product(struct backend *backend, const struct head_product_op *op);
void cpu_attention(struct backend *backend, const struct batch *batch,
                   const struct attention_op *op);
void cpu_convolution(struct backend *backend, const struct batch *batch,
                     const struct convolution_op *op);
void cpu_delta(struct backend *backend, const struct batch *batch, const struct delta_op *op);
void cpu_steer(struct backend *backend, const struct batch *batch, const struct steer_op *op);
void cpu_pair(struct backend *backend, const struct batch *batch, const struct pair_op *op);
void cpu_collect(struct backend *backend, const struct batch *batch, const struct collect_op *op);
void cpu_index(struct backend *backend, const struct batch *batch, const struct index_op *op);
bool cpu_prepare_index(struct backend *backend, const struct backend_limits *limits,
                       struct error *error);
void cpu_stream_norm(struct backend *backend, const struct stream_norm_op *op);
void cpu_merge(struct backend *backend, const struct merge_op *op);
void cpu_spread(struct backend *backend, const struct spread_op *op);
void cpu_balance(struct backend *backend, const struct balance_op *op);
void cpu_recall(struct backend *backend, const struct recall_op *op);
void cpu_sample(struct backend *backend, const struct sample_op *op);

/* Independent products over as many columns, as one job. The scratch must hold all their rows. */
void cpu_matmul_several(struct backend *backend, const struct matmul_op *ops, size_t count);

size_t cpu_matmul_scratch_bytes(size_t rows, size_t columns);
size_t cpu_attention_scratch_bytes(size_t thread_count, size_t query_count);
/* For one thread. */
size_t cpu_sample_scratch_bytes(size_t logits);
