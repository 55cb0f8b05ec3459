"""The families with latent attention and the delta rule by channel, as they are published."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from support.shapes import Shape, Sizes

# Within a layer. The `gguf` package does not know GLM-5.3-Flash.
GLM_GGUF_NAMES = {
    "self_attn.indexer.wq_b.weight": "indexer.attn_q_b.weight",
    "self_attn.indexer.wk.weight": "indexer.attn_k.weight",
    "self_attn.indexer.k_norm.weight": "indexer.k_norm.weight",
    "self_attn.indexer.k_norm.bias": "indexer.k_norm.bias",
    "self_attn.indexer.weights_proj.weight": "indexer.proj.weight",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
}


@dataclass(frozen=True)
class KimiLinear(Shape):
    """The first layer has the delta rule and no experts. `head_dim` is a key's own part, and the
    delta rule has `key_heads` heads of `key_dim`."""

    latent_dim: int = 40
    shared_dim: int = 6
    query_rank: int | None = None
    experts: int = 12
    chosen: int = 3
    groups: int = 3
    expert_inner: int = 24
    shared_experts: int = 2

    MIXTURE = "block_sparse_moe"
    EXPERT_PARTS = ("w1", "w3", "w2")
    SCALE = 2.446

    def is_attention(self, layer: int) -> bool:
        return layer > 0

    def delta_tensors(self) -> Sizes:
        channels = self.key_heads * self.key_dim
        return {
            **{f"{part}_proj.weight": (channels, self.width) for part in "qkv"},
            **{f"{part}_conv1d.weight": (channels, 1, 4) for part in "qkv"},
            **{f"{part}_a_proj.weight": (self.key_dim, self.width) for part in "fg"},
            **{f"{part}_b_proj.weight": (channels, self.key_dim) for part in "fg"},
            "b_proj.weight": (self.key_heads, self.width),
            "A_log": (1, 1, self.key_heads, 1),
            "dt_bias": (channels,),
            "o_norm.weight": (self.key_dim,),
            "o_proj.weight": (self.width, channels),
        }

    def latent_tensors(self, layer: int) -> Sizes:
        queries = self.heads * (self.head_dim + self.shared_dim)
        tensors: Sizes = {
            "kv_a_proj_with_mqa.weight": (self.latent_dim + self.shared_dim, self.width),
            "kv_a_layernorm.weight": (self.latent_dim,),
            "kv_b_proj.weight": (self.heads * (self.head_dim + self.value_dim), self.latent_dim),
            "o_proj.weight": (self.width, self.heads * self.value_dim),
        }
        if not self.query_rank:
            return tensors | {"q_proj.weight": (queries, self.width)}
        return tensors | {
            "q_a_proj.weight": (self.query_rank, self.width),
            "q_a_layernorm.weight": (self.query_rank,),
            "q_b_proj.weight": (queries, self.query_rank),
        }

    def mixer_tensors(self, layer: int) -> Sizes:
        own = self.latent_tensors(layer) if self.is_attention(layer) else self.delta_tensors()
        return {f"self_attn.{name}": size for name, size in own.items()}

    def mixture_tensors(self) -> Sizes:
        inner, shared = self.expert_inner, self.shared_experts * self.expert_inner
        gate, up, down = self.EXPERT_PARTS
        return {
            "gate.weight": (self.experts, self.width),
            "gate.e_score_correction_bias": (self.experts,),
            **{f"experts.{part}.weight": (self.experts, inner, self.width) for part in (gate, up)},
            f"experts.{down}.weight": (self.experts, self.width, inner),
            **{f"shared_experts.{p}_proj.weight": (shared, self.width) for p in ("gate", "up")},
            "shared_experts.down_proj.weight": (self.width, shared),
        }

    def tensors(self) -> Sizes:
        tensors = {n: s for n, s in super().tensors().items() if not re.search(r"[1-9]\.mlp\.", n)}
        for layer in range(1, self.layers):
            for name, size in self.mixture_tensors().items():
                tensors[f"model.layers.{layer}.{self.MIXTURE}.{name}"] = size
        return tensors

    def shared_config(self) -> dict[str, Any]:
        return {
            "num_key_value_heads": self.heads,
            "kv_lora_rank": self.latent_dim,
            "q_lora_rank": self.query_rank,
            "qk_nope_head_dim": self.head_dim,
            "qk_rope_head_dim": self.shared_dim,
            "v_head_dim": self.value_dim,
            "moe_intermediate_size": self.expert_inner,
            "routed_scaling_factor": self.SCALE,
            "topk_group": 2 if self.groups > 1 else 1,
            "pad_token_id": self.vocabulary - 1,
            "bos_token_id": 0,
        }

    def delta_config(self) -> dict[str, Any]:
        return {"num_heads": self.key_heads, "head_dim": self.key_dim, "short_conv_kernel_size": 4}

    def own_config(self) -> dict[str, Any]:
        layers = {"kda_layers": [1], "full_attn_layers": list(range(2, self.layers + 1))}
        return self.shared_config() | {
            "linear_attn_config": self.delta_config() | layers,
            "model_max_length": self.context,
            "first_k_dense_replace": 1,
            "num_experts": self.experts,
            "num_experts_per_token": self.chosen,
            "num_expert_group": self.groups,
            "num_shared_experts": self.shared_experts,
            "moe_renormalize": True,
        }

    def own_metadata(self) -> dict[str, Any]:
        rank = {"attention.q_lora_rank": self.query_rank} if self.query_rank else {}
        return rank | {
            "attention.head_count_kv": [int(self.is_attention(i)) for i in range(self.layers)],
            "attention.kv_lora_rank": self.latent_dim,
            "attention.key_length_mla": self.head_dim + self.shared_dim,
            "attention.value_length_mla": self.value_dim,
            "rope.dimension_count": self.shared_dim,
            "ssm.conv_kernel": 4,
            "expert_count": self.experts,
            "expert_used_count": self.chosen,
            "expert_group_count": self.groups,
            "expert_group_used_count": self.shared_config()["topk_group"],
            "expert_shared_count": self.shared_experts,
            "expert_feed_forward_length": self.expert_inner,
            "expert_weights_scale": self.SCALE,
        }

    def folder_parts(self, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
        if ".experts." not in name:
            return {name: values}
        return {name.replace(".experts.", f".experts.{i}."): each for i, each in enumerate(values)}

    def gguf_parts(self, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
        if "kv_b_proj" not in name:
            return {name.replace("correction_bias", "correction.bias"): values}
        by_head = values.reshape(self.heads, -1, self.latent_dim)
        return {
            name.replace("kv_b", "k_b"): by_head[:, : self.head_dim].swapaxes(1, 2).copy(),
            name.replace("kv_b", "v_b"): by_head[:, self.head_dim :].copy(),
        }

    def own_gguf_name(self, name: str) -> str | None:
        """Conversion names the stacks itself."""
        if not (match := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(\w+)\.weight", name)):
            return None
        part = ("gate", "up", "down")[self.EXPERT_PARTS.index(match[2])]
        return f"blk.{match[1]}.ffn_{part}_exps.weight"


@dataclass(frozen=True)
class Glm5Next(KimiLinear):
    """Only the first layer of attention has an index, which the later ones share. Its heads are
    many, so that scores seldom tie at 0."""

    shared_dim: int = 0
    query_rank: int | None = 28
    groups: int = 1
    shared_experts: int = 1
    streams: int = 4
    index_heads: int = 18
    index_dim: int = 12
    index_budget: int = 24
    pool_tokens: int = 4
    swiglu_limit: float = 1.0

    MIXTURE = "mlp"
    EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
    DECAY_FLOOR = -0.5  # so that the state remembers several tokens
    ROUNDS = 3  # few enough that one more would show

    def delta_tensors(self) -> Sizes:
        return super().delta_tensors() | {"A_log": (self.key_heads,)}

    def latent_tensors(self, layer: int) -> Sizes:
        assert self.query_rank
        index: Sizes = {
            "indexer.wq_b.weight": (self.index_heads * self.index_dim, self.query_rank),
            "indexer.wk.weight": (self.index_dim, self.width),
            "indexer.k_norm.weight": (self.index_dim,),
            "indexer.k_norm.bias": (self.index_dim,),
            "indexer.weights_proj.weight": (self.index_heads, self.width),
            "indexer.index_kpool_compress_ape": (self.pool_tokens, self.index_dim),
            "indexer.index_kpool_compress_gate": (self.index_dim, self.width),
        }
        return super().latent_tensors(layer) | (index if layer == 1 else {})

    def mixer_tensors(self, layer: int) -> Sizes:
        count = (2 + self.streams) * self.streams
        parts = {"fn": (count, self.streams * self.width), "base": (count,), "scale": (3,)}
        return super().mixer_tensors(layer) | {
            f"hc_{half}_{part}": size for half in ("attn", "ffn") for part, size in parts.items()
        }

    def own_config(self) -> dict[str, Any]:
        later = self.layers - 1
        return self.shared_config() | {
            "model_type": "glm5_next_text",
            "linear_attn_config": self.delta_config() | {"gate_lower_bound": self.DECAY_FLOOR},
            "layer_types": ["linear_attention"] + ["deepseek_sparse_attention"] * later,
            "mlp_layer_types": ["dense"] + ["sparse"] * later,
            "indexer_types": ["full", "full"] + ["shared"] * (later - 1),
            "n_routed_experts": self.experts,
            "num_experts_per_tok": self.chosen,
            "n_group": self.groups,
            "n_shared_experts": self.shared_experts,
            "swiglu_limit": self.swiglu_limit,
            "index_n_heads": self.index_heads,
            "index_head_dim": self.index_dim,
            "index_topk": self.index_budget,
            "index_kpool": self.pool_tokens,
            "hc_mult": self.streams,
            "hc_sinkhorn_iters": self.ROUNDS,
        }

    def own_metadata(self) -> dict[str, Any]:
        return super().own_metadata() | {
            "kda.gate_lower_bound": self.DECAY_FLOOR,
            "swiglu_clamp_exp": [self.swiglu_limit] * self.layers,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_dim,
            "attention.indexer.top_k": self.index_budget,
            "attention.indexer.kpool": self.pool_tokens,
            "attention.indexer.types": [layer < 2 for layer in range(self.layers)],
            "hyper_connection.count": self.streams,
            "hyper_connection.sinkhorn_iterations": self.ROUNDS,
        }

    def own_gguf_name(self, name: str) -> str | None:
        match = re.fullmatch(r"model\.layers\.(\d+)\.(hc_.*|.*indexer.*)", name)
        if not match:
            return super().own_gguf_name(name)
        return f"blk.{match[1]}.{GLM_GGUF_NAMES.get(match[2], f'{match[2]}.weight')}"
