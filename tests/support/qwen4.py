"""The shape of Qwen3.8-Flash-Next. The `gguf` package does not know it, so its names are here."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from support.qwen_experts import QwenExperts
from support.shapes import Sizes

TABLE = "ple.ple_embedding.ngram_embedding"
# An ordinary token, so that random text has it.
END_TOKEN = 32
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
GGUF_NAMES = {
    r"mtp\.layers\.0\.": "blk.MTP.",
    r"mtp\.hyper_connection_mixer\.": "blk.MTP.nextn.hc_head_",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"model\.layers\.": "blk.",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"(?<=_)hc_norm": "norm",
    r"input_mix_weight_": "",
    r"block_inject_weight": "inject",
    r"self_attn\.(indexer\.[qk]_)(layer)?": r"\1",
    rf".*{TABLE}": "per_layer_token_embd",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.": "ple_",
}


@dataclass(frozen=True)
class Qwen4(QwenExperts):
    streams: int = 4
    rank: int = 10
    index_heads: int = 3
    index_dim: int = 12
    group_tokens: int = 4
    budget_tokens: int = 24
    ngram_layer: int = 2
    ngram_heads: int = 2  # for each length
    ngram_dim: int = 6
    least_head_rows: int = 100
    shards: int = 3

    @property
    def head_rows(self) -> list[int]:
        numbers = itertools.count(self.least_head_rows)
        primes = (n for n in numbers if all(n % divisor for divisor in range(2, int(n**0.5) + 1)))
        return list(itertools.islice(primes, 2 * self.ngram_heads))

    @property
    def head_offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.head_rows[:-1])]

    def connection_tensors(self, stem: str, writes_back: bool = True) -> Sizes:
        wide = self.streams * self.width
        return {
            f"{stem}.hc_norm.weight": (wide,),
            f"{stem}.input_mix_weight_down.weight": (self.rank, wide),
            f"{stem}.input_mix_weight_up.weight": (wide, self.rank),
        } | ({f"{stem}.block_inject_weight.weight": (self.streams, wide)} if writes_back else {})

    def mixer_tensors(self, layer: int) -> Sizes:
        tensors = super().mixer_tensors(layer) | self.connection_tensors("attn_hyper_connection")
        tensors |= self.connection_tensors("mlp_hyper_connection")
        wide, columns = self.streams * self.width, 2 * self.ngram_heads * self.ngram_dim
        if self.is_attention(layer):
            rows = (self.index_heads + 1) * self.index_dim
            tensors["self_attn.indexer.index_qk_proj.weight"] = (rows, self.width)
            tensors |= {f"self_attn.indexer.{n}_layernorm.weight": (self.index_dim,) for n in "qk"}
        if layer == self.ngram_layer:
            tensors |= {
                f"{TABLE}.weight": (-(-sum(self.head_rows) // 128) * 128, self.ngram_dim),
                "ple.key_proj.weight": (wide, columns),
                "ple.value_proj.weight": (self.width, columns),
                **{f"ple.norm_{name}.weight": (wide,) for name in ("key", "query", "conv")},
                "ple.conv1d.weight": (wide, 1, 4),
            }
        return tensors

    def tensors(self) -> Sizes:
        absent = r"(input_layernorm|attention_layernorm|(model|mtp)\.norm)\.weight"
        tensors = {n: size for n, size in super().tensors().items() if not re.search(absent, n)}
        for stem in ["model", "mtp"][: 1 + self.mtp]:
            tensors |= self.connection_tensors(f"{stem}.hyper_connection_mixer", writes_back=False)
        if self.mtp:
            tensors["mtp.pre_fc_norm_hidden.weight"] = (self.streams * self.width,)
        return tensors

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {
            "model_type": "qwen4_exp_text",
            "eos_token_id": END_TOKEN,
            "output_gate_type": "sigmoid",
            "hc_count": self.streams,
            "hc_lowrank": self.rank,
            "indexer_n_heads": self.index_heads,
            "indexer_kv_heads": 1,
            "indexer_head_dim": self.index_dim,
            "indexer_budget": self.budget_tokens,
            "indexer_compress_ratio": self.group_tokens,
            "ple_layer_ids": [self.ngram_layer + 1],
            "ple_embed_dim": 2 * self.ngram_heads * self.ngram_dim,
            "heads_per_ngram": self.ngram_heads,
            "ngram_vocab_size_base": self.least_head_rows,
            "split_ngram_parts": self.shards,
        }

    def own_metadata(self) -> dict[str, Any]:
        ratios = [self.group_tokens * self.is_attention(layer) for layer in range(self.layers)]
        return super().own_metadata() | {
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_dim,
            "attention.indexer.top_k": self.budget_tokens,
            "attention.compress_ratios": ratios,
            "embedding_length_per_layer_input": self.ngram_dim,
            "ple.layers": [self.ngram_layer],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": self.ngram_heads,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": END_TOKEN,
            "ple.layer_multipliers": MULTIPLIERS,
            "ple.head_offsets": self.head_offsets,
            "ple.head_vocab_sizes": self.head_rows,
        }

    def folder_parts(self, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
        if name == "mtp.fc.weight":
            names = ["mtp.fc_embedding.weight", "mtp.fc_hidden.weight"]
            return dict(zip(names, np.split(values, 2, axis=1), strict=True))
        if TABLE not in name:
            return {name: values}
        stem, rows = name.removesuffix(".ngram_embedding.weight"), -(-len(values) // self.shards)
        return {
            f"{stem}.layer_multipliers": np.array(MULTIPLIERS),
            f"{stem}.ngram_heads_vocab_sizes": np.array(self.head_rows),
            f"{stem}.ngram_heads_offsets": np.array(self.head_offsets),
        } | {
            f"{stem}.ngram_embedding.shard_{index}.weight": values[index * rows :][:rows]
            for index in range(self.shards)
        }

    def gguf_parts(self, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
        if "index_qk" not in name:
            return super().gguf_parts(name, values)
        names = [name.replace("index_qk", part) for part in "qk"]
        return dict(zip(names, np.split(values, [-self.index_dim]), strict=True))

    def own_gguf_name(self, name: str) -> str | None:
        if not re.search(r"hyper_connection|indexer|\.ple\.", name):
            return None
        for pattern, own in GGUF_NAMES.items():
            name = re.sub(pattern, own, name)
        return name.replace("MTP", str(self.layers))
