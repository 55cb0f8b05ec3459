"""What transformers says, and how results are held against it."""

import functools

import numpy as np


def reference_model(path, f16_products=False):
    """The same object however the arguments are spelled, so that a hook on it takes effect."""
    return load_model(path, f16_products)


@functools.cache
def load_model(path, f16_products):
    # Imported late, since that takes seconds.
    import torch
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    if f16_products:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
                layer.weight.data = layer.weight.data.half().float()
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
    return model.eval().requires_grad_(False)


def reference_logits(path, tokens, f16_products=False):
    """With `f16_products`, weights and their inputs are rounded as on a GPU. Random hybrid models
    magnify that rounding a hundredfold at a few tokens, which would drown any real fault."""
    import torch

    model = reference_model(path, f16_products)
    return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def assert_close(logits, expected, tolerance):
    """The tolerance is a share of the logits' standard deviation. NaN fails."""
    assert logits.shape == expected.shape
    error = np.abs(logits - expected).max() / expected.std()
    assert error <= tolerance


def assert_identical(logits, expected):
    assert np.isfinite(expected).all()
    assert logits.shape == expected.shape
    differing = np.flatnonzero((logits.view(np.uint32) != expected.view(np.uint32)).any(axis=1))
    assert differing.size == 0, f"the logits differ after tokens {differing}"
