"""Random-weight models that take images, pictures for them, and what transformers makes of both."""

import base64
import functools
import io
import json
import re
from dataclasses import dataclass
from unittest import mock

import gguf
import numpy as np
from PIL import Image

from support import models
from support.shapes import Shape

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
IMAGE_TOKEN = max(models.TOKEN.values()) + 2
PATCH, PLACES = 16, 5
MEANS, DEVIATIONS = [0.4, 0.5, 0.6], [0.3, 0.25, 0.2]
# RoPE turns 32 pairs, as in published models, and fast enough that each shows in the logits.
TEXT = Shape("qwen3_5", heads=2, head_dim=64, rope={"partial_rotary_factor": 1, "rope_theta": 30})


@dataclass(frozen=True)
class Tower:
    width: int = 32
    heads: int = 2
    inner: int = 40
    depth: int = 2
    min_pixels: int = 64 * 64

    def tensors(self):
        width, merged = self.width, 4 * self.width
        weights = {
            "patch_embed.proj": (width, 3, 2, PATCH, PATCH),
            "merger.norm": (width,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (TEXT.width, merged),
        }
        block = {
            "norm1": (width,),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "norm2": (width,),
            "mlp.linear_fc1": (self.inner, width),
            "mlp.linear_fc2": (width, self.inner),
        }
        for index in range(self.depth):
            weights |= {f"blocks.{index}.{name}": size for name, size in block.items()}
        tensors = {"pos_embed.weight": noise("places", (PLACES**2, width), 1)}
        for name, size in weights.items():
            spread = np.prod(size[1:]) ** -0.5 if size[1:] else 0.2
            tensors[f"{name}.weight"] = noise(name, size, spread) + (len(size) == 1)
            tensors[f"{name}.bias"] = noise(f"{name}.bias", size[:1], 0.2)
        return tensors


def noise(name, size, spread):
    return (models.generator(name).standard_normal(size) * spread).astype(np.float32)


def with_marks():
    """While it lasts, models are written with the tokens that mark an image."""
    marks = {text: IMAGE_TOKEN - 1 + index for index, text in enumerate(MARKS)}
    return mock.patch.multiple(
        models,
        CONTROL=models.CONTROL + MARKS,
        ADDED=models.ADDED + MARKS,
        TOKEN=models.TOKEN | marks,
    )


def write_folder(path, tower, shape=TEXT):
    with with_marks():
        models.write_folder(path, shape)
    tensors = {
        re.sub(r"^model", "model.language_model", name): values
        for name, values in models.random_tensors(shape).items()
    }
    tensors |= {f"model.visual.{name}": values for name, values in tower.tensors().items()}
    models.write_safetensors(path / "model.safetensors", tensors)
    config = {
        "model_type": shape.family,
        "image_token_id": IMAGE_TOKEN,
        "tie_word_embeddings": True,
        "text_config": models.config_of(shape),
        "vision_config": {
            "depth": tower.depth,
            "hidden_size": tower.width,
            "intermediate_size": tower.inner,
            "num_heads": tower.heads,
            "patch_size": PATCH,
            "out_hidden_size": shape.width,
            "num_position_embeddings": PLACES**2,
        },
    }
    processor = {
        "size": {"shortest_edge": tower.min_pixels, "longest_edge": 4096**2},
        "patch_size": PATCH,
        "image_mean": MEANS,
        "image_std": DEVIATIONS,
    }
    (path / "config.json").write_text(json.dumps(config))
    (path / "preprocessor_config.json").write_text(json.dumps(processor))
    return path


def write_gguf(path):
    with with_marks():
        return models.write_gguf(path, TEXT)


def write_mmproj(path, tower, made_width=TEXT.width):
    """As llama.cpp's converter lays one out."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(gguf.VisionProjectorType.QWEN3VL)
    writer.add_vision_projection_dim(made_width)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(tower.width)
    writer.add_vision_feed_forward_length(tower.inner)
    writer.add_vision_block_count(tower.depth)
    writer.add_vision_head_count(tower.heads)
    writer.add_vision_spatial_merge_size(2)
    writer.add_vision_image_mean(MEANS)
    writer.add_vision_image_std(DEVIATIONS)
    writer.add_vision_is_deepstack_layers([False] * tower.depth)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, tower.depth)
    merger = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for name, values in tower.tensors().items():
        stem, suffix = name.rsplit(".", 1)
        new_name = f"{merger.get(stem) or names.get_name(f'visual.{stem}')}.{suffix}"
        if values.ndim == 5:
            writer.add_tensor(f"{new_name}.1", values[:, :, 1].copy())
            values = values[:, :, 0].copy()
        writer.add_tensor(new_name, values)
    return models.finish_gguf(writer)


def picture(seed, width=96, height=64):
    """Blots of colour under some grain."""
    random = models.generator(str(seed))
    blots = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((width, height))
    grain = random.integers(0, 64, (height, width, 3), np.uint8)
    return Image.fromarray(np.asarray(blots) ^ grain)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def text_part(text):
    return {"type": "text", "text": text}


@functools.cache
def load_reference(path):
    import torch
    from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

    model, loading = AutoModelForImageTextToText.from_pretrained(
        path,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(loading.values()), loading
    return model.eval().requires_grad_(False), Qwen2VLImageProcessorPil.from_pretrained(path)


def reference_logprobs(path, tokens, images, max_pixels):
    """[token, vocabulary]. It fails unless `tokens` has as many for the images as it would."""
    import torch

    model, processor = load_reference(path)
    size = {"shortest_edge": processor.size["shortest_edge"], "longest_edge": max_pixels}
    ids = torch.tensor([tokens])
    inputs = processor(images, size=size, return_tensors="pt")
    kinds = (ids == IMAGE_TOKEN).int()
    logits = model(ids, **inputs, mm_token_type_ids=kinds, use_cache=False).logits[0]
    return logits.log_softmax(-1).numpy()
