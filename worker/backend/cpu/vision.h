/* The vision tower's operations, under names that differ for each instruction set. */
#pragma once

#include "worker/backend/cpu/kernels.h"

#define cpu_layer_norm SIMD_NAME(cpu_layer_norm)
#define cpu_bias SIMD_NAME(cpu_bias)
#define cpu_patch_turn SIMD_NAME(cpu_patch_turn)
#define cpu_patch_attention SIMD_NAME(cpu_patch_attention)

void cpu_layer_norm(struct backend *backend, const struct layer_norm_op *op);
void cpu_bias(struct backend *backend, const struct bias_op *op);
void cpu_patch_turn(struct backend *backend, const struct patch_turn_op *op);
void cpu_patch_attention(struct backend *backend, const struct patch_attention_op *op);
