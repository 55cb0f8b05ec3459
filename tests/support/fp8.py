"""Folders with block-scaled FP8 tensors."""

import numpy as np

from support import models
from support.shapes import QUANTISABLE


def fp8_tensors(name, size, sharing=(128, 128), suffix="_scale_inv", scale_type="float32"):
    """Random bytes with their scales, and the values that torch gives them."""
    import torch

    generator = models.generator(name)
    bits = generator.integers(0, 127, size, "u1") | generator.integers(0, 2, size, "u1") << 7
    weight = torch.from_numpy(bits).view(torch.float8_e4m3fn)
    counts = [*size[:-2], *(-(-n // each) for n, each in zip(size[-2:], sharing, strict=True))]
    scales = generator.uniform(0.5, 1.5, counts) / 100 / np.sqrt(size[-1])
    scales = torch.from_numpy(scales).to(getattr(torch, scale_type))
    spread = scales.float().repeat_interleave(sharing[0], -2).repeat_interleave(sharing[1], -1)
    values = weight.float() * spread[..., : size[-2], : size[-1]]
    return {name: weight, name + suffix: scales}, values


def save(folder, tensors):
    from safetensors.torch import save_file

    save_file(tensors, folder / "model.safetensors")
    return folder


def write_fp8_model(path, dequantised=False, shape=QUANTISABLE, part="proj", **arguments):
    """As in published ones, the embedding and the head stay floats."""
    import torch

    tensors = {}
    for name, floats in models.random_tensors(shape).items():
        tensors[name] = torch.from_numpy(floats)
        if part in name:
            stored, values = fp8_tensors(name, floats.shape, **arguments)
            tensors |= {name: values} if dequantised else stored
    return save(models.write_folder(path, shape), tensors)
