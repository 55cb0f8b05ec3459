"""A model or a size that cannot work gives one line that names the cause."""

import json
import shutil

import gguf
import numpy as np
import pytest

from support import models
from support.servers import refusal, serve
from support.shapes import SHAPES


@pytest.fixture
def folder(zoo, tmp_path):
    return shutil.copytree(zoo.folder("hybrid"), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "the architecture mamba is not supported; these are: llama"),
        ({"hidden_size": None}, "the setting hidden_size is missing"),
        ({"num_attention_heads": -4}, "num_attention_heads is not a whole number"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3 key heads"),
        ({"head_dim": 512}, "heads of size 512 are not supported"),
        (
            {"num_hidden_layers": 5},
            "layers.4.input_layernorm.weight is missing",
        ),
        ({"tie_word_embeddings": False}, "tensor lm_head.weight is missing"),
        ({"intermediate_size": 96}, "has the shape [128, 64], but the settings call for [96, 64]"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer 0 has the type sliding_attention"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE scaling of type longrope"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps is not a positive number"),
    ],
)
def test_a_bad_setting_is_named(folder, change, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in refusal(folder)


def test_a_bias_is_not_ignored(folder):
    bias = {"model.layers.1.self_attn.q_proj.bias": np.ones(128, np.float32)}
    tensors = models.random_tensors(SHAPES["hybrid"]) | bias
    models.write_safetensors(folder / "model.safetensors", tensors)
    assert "q_proj.bias is a bias" in refusal(folder)


def test_an_unknown_type_is_named(zoo, folder, tmp_path):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b'"F32"', b'"I32"', 1))
    assert "embed_tokens.weight has the type I32, which is not supported" in refusal(folder)

    path = shutil.copy(zoo.quantised(), tmp_path / "model.gguf")
    reader = gguf.GGUFReader(path, "r+")
    reader.tensors[0].field.parts[4][0] = gguf.GGMLQuantizationType.TQ2_0
    reader.data.flush()
    assert "token_embd.weight has the type TQ2_0" in refusal(path)


@pytest.mark.parametrize("kept_bytes", [6, 30, 700, 9000, -1000])
def test_a_truncated_file_is_named(zoo, folder, tmp_path, kept_bytes):
    single = shutil.copy(zoo.gguf("hybrid"), tmp_path / "model.gguf")
    for model, path in [(folder, folder / "model.safetensors"), (single, single)]:
        path.write_bytes(path.read_bytes()[:kept_bytes])
        assert f"{path}: the file is truncated" in refusal(model)


def test_a_missing_file_is_named(tmp_path):
    assert "cannot open" in refusal(tmp_path / "absent.gguf")
    assert "config.json" in refusal(tmp_path)
    (tmp_path / "notes.txt").write_text("Not a model at all.")
    assert "neither a GGUF file nor a model's folder" in refusal(tmp_path / "notes.txt")

    first = models.write_gguf(tmp_path / "split.gguf", SHAPES["hybrid"], tensors_a_file=30)
    (tmp_path / "split-00002-of-00002.gguf").unlink()
    assert "split-00002-of-00002.gguf: No such file" in refusal(first)

    sharded = models.write_folder(tmp_path / "sharded", SHAPES["hybrid"], shards=2)
    (sharded / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors: No such file" in refusal(sharded)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device-cache", "1000000G"], "MiB more than is free"),
        (["--device-cache", "1K"], "must hold at least one page of 16 KiB"),
        (["--device-cache", "1M", "--max-context", "8192"], "needs a cache of 2 MiB"),
    ],
)
def test_a_size_that_cannot_work_is_named(zoo, options, cause):
    assert cause in refusal(zoo.folder("hybrid"), *options)


def test_a_cache_of_size_zero_keeps_nothing(zoo):
    with serve(zoo.folder("hybrid"), "--device-cache", "0") as gateway:
        for _ in range(2):
            reply = gateway.complete(prompt=[1] * 100, max_tokens=2, ignore_eos=True)
            assert (reply["cache"]["read"], reply["usage"]["completion_tokens"]) == (100, 2)
        assert gateway.metric("checkpoints") == 0


def test_the_context_is_lowered_to_what_fits(zoo):
    with serve(zoo.folder("hybrid"), "--device-cache", "1M") as gateway:
        assert gateway.http.get("/v1/models").json()["data"][0]["max_model_len"] == 4096
