"""Times a GPU worker on random weights, against the card's own ceilings and beside transformers.

dogear is timed as a client sees it, through HTTP. Results are the lines that start with "| ". A
missed target is reported, and only an error or a wrong reply makes the exit status 1.
"""

import argparse
import functools
import math
import os
import struct
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

# It puts tests/ on the path, so it comes first.
from harness import Gateway, q4_k_m_type, serve

# isort: split
from support import blocks, models
from support.shapes import QUANTISABLE, QWEN3_5_08B, TINY, Shape

STREAMS = 32
DISTINCT_ROWS = 256  # of a matrix; the rest repeat them
LARGE = replace(QWEN3_5_08B, kv_heads=4, tied=False)
QWEN3_5_9B = replace(LARGE, width=4096, inner=12288, layers=32, heads=16, value_heads=32)
QWEN3_5_27B = replace(LARGE, width=5120, inner=17408, layers=64, heads=24, value_heads=48)


@dataclass(frozen=True)
class Scale:
    bf16: Shape = QWEN3_5_9B
    q4: Shape = QWEN3_5_27B
    depth_tokens: int = 512
    reply_tokens: int = 128
    prefill_tokens: int = 8192
    rounds: int = 3
    copy_bytes: int = 1 << 30
    product_side: int = 8192


REHEARSAL = Scale(TINY, QUANTISABLE, 4, 4, 100, 1, 1 << 20, 64)


def stored_bytes(size: tuple[int, ...], kind: Type) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(size) // block_values * block_bytes


def write_tensor(
    file: BinaryIO, shape: Shape, name: str, size: tuple[int, ...], kind: Type
) -> None:
    few = (min(size[0], DISTINCT_ROWS), size[1]) if len(size) == 2 else size
    if gguf.GGML_QUANT_SIZES[kind][0] > 1:
        stored = blocks.random_blocks(models.generator(name), few, kind).tobytes()
    else:
        values = models.random_tensor(shape, name, few)
        stored = gguf.quantize(-np.exp(values) if "A_log" in name else values, kind).tobytes()
    whole, rest = divmod(stored_bytes(size, kind), len(stored))
    file.writelines([stored] * whole + [stored[:rest]])
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def write_model(path: Path, shape: Shape, type_of: Callable[[str], Type]) -> int:
    """Returns the bytes of weights that a decode step reads. Tensors that are alike share their
    bytes in the file, which keeps it small. Each has its own on the device."""
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.QWEN35, shape.layers)
    writer = gguf.GGUFWriter(path, "qwen35")
    models.describe_model(writer, shape)
    models.describe_tokenizer(writer, shape, words=["user"])  # so that no row is padding
    table, offsets, sources, end, read_bytes = b"", {}, [], 0, 0
    for name, size in shape.tensors().items():
        new_name = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        kind = type_of(new_name) if len(size) == 2 else Type.F32
        likeness = (size, kind, "" if len(size) == 2 else name)
        if likeness not in offsets:
            offsets[likeness] = end
            sources.append((name, size, kind))
            end += writer.ggml_pad(stored_bytes(size, kind), gguf.GGUF_DEFAULT_ALIGNMENT)
        extents = [extent for extent in reversed(size) if extent > 1]
        layout = f"<Q{len(new_name)}sI{len(extents)}QIQ"
        fields = [len(new_name), new_name.encode(), len(extents), *extents, kind, offsets[likeness]]
        table += struct.pack(layout, *fields)
        writer.add_tensor_info(new_name, size, np.dtype(np.float32), 0)  # only to be counted
        read_bytes += stored_bytes(size, kind) if shape.tied or "embed" not in name else 0
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.write(table)
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        for source in sources:
            write_tensor(file, shape, *source)
    return read_bytes


def layer_flops(shape: Shape) -> int:
    """Of a token's products with the layers' matrices. Attention and the recurrence come on top."""
    sizes = shape.tensors().items()
    return sum(2 * math.prod(size) for name, size in sizes if "layers" in name and len(size) == 2)


class Bench:
    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.device = options.device
        self.scale = REHEARSAL if options.rehearse else Scale()
        self.torch_device = "cpu" if options.rehearse else options.device
        self.directory = directory
        self.random = np.random.default_rng(0)
        self.bandwidth = self.flops = math.nan

    def best_seconds(self, work: Callable[[], object]) -> float:
        """After one run to warm up."""
        seconds = []
        for _ in range(1 + self.scale.rounds):
            start = time.perf_counter()
            work()
            if self.torch_device != "cpu":
                torch.cuda.synchronize(self.torch_device)
            seconds.append(time.perf_counter() - start)
        return min(seconds[1:])

    def measure_ceilings(self) -> None:
        def rate(amount: int, work: Callable[[], object]) -> float:
            return 20 * amount / self.best_seconds(lambda: [work() is None for _ in range(20)])

        size, side = self.scale.copy_bytes, self.scale.product_side
        source, target = torch.rand(2, size // 4, device=self.torch_device)
        self.bandwidth = max(rate(2 * size, lambda: target.copy_(source)), rate(size, source.sum))
        left, right = torch.randn(2, side, side, device=self.torch_device, dtype=torch.float16)
        self.flops = rate(2 * side**3, lambda: left @ right.T)
        card = "no GPU" if self.torch_device == "cpu" else torch.cuda.get_device_name(self.device)
        print(f"| {card}: {self.bandwidth / 1e9:.0f} GB/s, cuBLAS {self.flops / 1e12:.0f} TFLOP/s")

    def tokens(self, count: int) -> list[int]:
        return self.random.integers(0, 256, count).tolist()

    def complete(self, gateway: Gateway, prompts: list[list[int]], **fields: object) -> list[Any]:
        def one(prompt: list[int]) -> Any:
            return gateway.complete(prompt=prompt, temperature=0, ignore_eos=True, **fields)

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(one, prompts))

    def decode_rate(self, gateway: Gateway, streams: int) -> float:
        """The prompts are cached, and the time of a reply of one token is taken off."""
        prompts = [self.tokens(self.scale.depth_tokens) for _ in range(streams)]
        short, long = (
            self.best_seconds(functools.partial(self.complete, gateway, prompts, max_tokens=count))
            for count in (1, 1 + self.scale.reply_tokens)
        )
        return streams * self.scale.reply_tokens / (long - short)

    def prefill_rate(self, gateway: Gateway) -> float:
        count = self.scale.prefill_tokens
        return count / self.best_seconds(
            lambda: self.complete(gateway, [self.tokens(count)], max_tokens=1)
        )

    def check_exact(self, gateway: Gateway) -> None:
        """Races show only at a real size, so bits are compared here too."""
        prompts = [self.tokens(self.scale.depth_tokens + i) for i in range(12)]
        fields = {"max_tokens": 4, "logprobs": 3, "cache_prompt": False}
        alone = self.complete(gateway, prompts[:1], **fields)[0]["choices"]
        if alone != self.complete(gateway, prompts, **fields)[0]["choices"]:
            raise AssertionError("under exact numerics, a reply changed with its batch")

    def serve(self, path: Path, numerics: str) -> Any:
        options = ["--device", self.device, "--numerics", numerics, "--parallel", str(STREAMS)]
        return serve(path, *options, "--max-context", str(2 * self.scale.prefill_tokens))

    def report(self, what: str, rate: float, ratio: float, of: str, target: float = 0) -> None:
        verdict = f"target {target:g}: {'met' if ratio >= target else 'MISSED'}" if target else ""
        print(f"| {what:<32}{rate:8.0f} tokens/s {ratio:6.2f} {of:<15}{verdict}".rstrip())

    def time_bf16(self) -> None:
        shape, path = self.scale.bf16, self.directory / "bf16.gguf"
        read_bytes = write_model(path, shape, lambda name: Type.BF16)
        with self.serve(path, "fast") as gateway:
            print(gateway.cluster.workers[0].log())
            one = self.decode_rate(gateway, 1)
            self.report(
                "9B BF16, 1 stream", one, one * read_bytes / self.bandwidth, "of bandwidth", 0.75
            )
            many = self.decode_rate(gateway, STREAMS)
            self.report(f"9B BF16, {STREAMS} streams", many, many / one, "of 1 stream", 15)
            fast = self.prefill_rate(gateway)
            self.report(
                "9B BF16, 8K prefill",
                fast,
                fast * layer_flops(shape) / self.flops,
                "of cuBLAS",
                0.6,
            )
        with self.serve(path, "exact") as gateway:
            exact = self.prefill_rate(gateway)
            self.report("9B BF16, 8K prefill, exact", exact, exact / fast, "of fast")
            self.check_exact(gateway)

    def time_q4(self) -> None:
        shape, path = self.scale.q4, self.directory / "q4.gguf"
        read_bytes = write_model(path, shape, lambda name: q4_k_m_type(name, shape))
        with self.serve(path, "fast") as gateway:
            print(gateway.cluster.workers[0].log())
            one = self.decode_rate(gateway, 1)
            self.report(
                "27B Q4_K_M, 1 stream", one, one * read_bytes / self.bandwidth, "of bandwidth", 0.6
            )
            fast = self.prefill_rate(gateway)
            self.report(
                "27B Q4_K_M, 8K prefill", fast, fast * layer_flops(shape) / self.flops, "of cuBLAS"
            )

    @torch.inference_mode()
    def time_transformers(self) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        with torch.device(self.torch_device):
            config = AutoConfig.for_model(**models.config_of(self.scale.bf16))
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

        def read(streams: int, count: int, cache: Any = None) -> Any:
            tokens = torch.randint(256, (streams, count), device=self.torch_device)
            return model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)

        for streams in (1, STREAMS):
            cache = read(streams, self.scale.depth_tokens).past_key_values
            rate = streams / self.best_seconds(functools.partial(read, streams, 1, cache))
            print(f"| {f'transformers 9B, batch of {streams}':<32}{rate:8.0f} tokens/s")
        count = self.scale.prefill_tokens
        rate = count / self.best_seconds(lambda: read(1, count))
        print(f"| {'transformers 9B, 8K prefill':<32}{rate:8.0f} tokens/s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny models, and torch on the CPU")
    parser.add_argument("build", help="meson's build directory")
    parser.add_argument("device", help="cuda:N")
    options = parser.parse_args()
    os.environ["DOGEAR_BUILD"] = options.build

    failures = 0
    with tempfile.TemporaryDirectory() as directory:
        bench = Bench(options, Path(directory))
        for step in (
            bench.measure_ceilings,
            bench.time_bf16,
            bench.time_q4,
            bench.time_transformers,
        ):
            try:
                step()
            except Exception:  # a small card fits only some of the models
                traceback.print_exc()
                print(f"| {step.__name__} failed")
                failures += 1
            torch.cuda.empty_cache()
    print("a rehearsal: its figures mean nothing" if options.rehearse else "on random weights")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
