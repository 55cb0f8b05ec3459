"""Long contexts through the whole server. Each command exits with 1 if its claim does not hold.

tiers   a slim model's reply is the same live, from the pool and from disk, out to a million tokens
codes   a real model repeats three codes from the start, middle and end of a prompt, from each tier
int8    --kv int8 changes a real model's predictions little
memory  a worker's memory does not depend on --max-context
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from harness import cpu_seconds, peak_mib, serve
from support.chats import DEFAULTS, content_of
from support.devices import Device
from support.models import write_folder
from support.parked import Host, host_for, question, tier_of
from support.scripted import assistant, user
from support.shapes import HYBRID

Json = dict[str, Any]

# A recurrent layer and an attention layer with one small head, made for Qwen3.5's context.
SLIM = replace(
    HYBRID, width=32, inner=32, layers=2, heads=1, kv_heads=1, head_dim=16, context=1 << 18
)
REAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FIRST_STAGE_TOKENS = 60_000
OPENING_TOKENS = 32  # a reply's opening may be read again, from the end of the last message
CODES = {"garage": "48213", "office": "90577", "cellar": "13684"}
STREAMS = 64
MEMORY_MARGIN = 1.1
MOST_DIVERGENCE = 0.01
# English that every machine with Python has.
PROSE = " ".join(" ".join(topics.values()).split())


@contextmanager
def slim_model() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield write_folder(Path(directory, "slim"), SLIM)


def real_model(options: argparse.Namespace) -> Path:
    files = ["*.json", "*.safetensors"]
    return options.model or Path(snapshot_download(REAL_MODEL, allow_patterns=files))


def ask_each_tier(host: Host, messages: list[Json], **fields: Any) -> tuple[bool, str]:
    """Asks as the prompt is first read, and then of each tier. Returns whether the replies are the
    same, down to their logprobs, and the first one's text."""
    host.gateway.http.timeout = None
    first, same = None, True
    for tier, event in [("", ""), ("device", ""), ("pool", "kill"), ("disk", "reboot")]:
        if event:
            host.restart(event)
        pid = host.worker.process.pid
        start, worked = time.perf_counter(), cpu_seconds(pid)
        reply = host.gateway.chat(messages, logprobs=True, top_logprobs=20, **fields)
        first = first or reply
        agrees = reply["choices"] == first["choices"] and reply["cache"]["exact"]
        agrees &= not tier or (tier_of(reply) == tier and reply["cache"]["read"] <= OPENING_TOKENS)
        same &= agrees
        print(
            f"{reply['usage']['prompt_tokens']} tokens, {tier or 'live'}: "
            f"reused {reply['cache']['reused']} from {tier_of(reply)} and "
            f"read {reply['cache']['read']} in {time.perf_counter() - start:.2f} s "
            f"(the worker's time: {cpu_seconds(pid) - worked:.2f} s); "
            f"{'the same' if agrees else 'NOT AS EXPECTED'}",
            flush=True,
        )
    assert first
    return same, content_of(first)


def check_tiers(options: argparse.Namespace, worker_options: list[str]) -> bool:
    """One conversation doubles at each turn, so the costs at each length come at no extra cost."""
    lengths = [options.tokens or 1_000_000]
    while lengths[0] >= 2 * FIRST_STAGE_TOKENS:
        lengths.insert(0, lengths[0] // 2)
    sizes = ["--device-cache", "256M", "--pool-size", "256M", "--disk-size", "1G"]
    messages: list[Json] = []
    same = True
    with (
        slim_model() as model,
        host_for(model, "--rope-scale", "4", *sizes, *worker_options) as host,
    ):
        for length in lengths:
            # The model has a token for each letter.
            messages.append(question(length, length - host.count([*messages, user("")])))
            agrees, text = ask_each_tier(host, messages, **DEFAULTS)
            messages.append(assistant(text))
            same &= agrees
        print(f"the gateway peaked at {peak_mib(host.gateway.process.pid):.0f} MiB")
    return same


def plant_codes(characters: int) -> list[Json]:
    halves = PROSE[: characters // 2], PROSE[characters // 2 : characters]
    start, middle, end = (f"The door code of the {name} is {code}." for name, code in CODES.items())
    request = f"From the text above, give the door code of each of these: {', '.join(CODES)}."
    return [user("\n\n".join([start, halves[0], middle, halves[1], end, request]))]


def check_codes(options: argparse.Namespace, worker_options: list[str]) -> bool:
    tokens = options.tokens or 8000
    sizes = ["--device-cache", "2G", "--pool-size", "2G", "--disk-size", "4G"]
    with host_for(real_model(options), *sizes, *worker_options) as host:
        characters = 8 * tokens
        while (count := host.count(plant_codes(characters))) > tokens:
            characters = characters * tokens // count
        same, text = ask_each_tier(host, plant_codes(characters), temperature=0, max_tokens=64)
    found = [name for name, code in CODES.items() if code in text]
    print(f"{text!r} has {len(found)} of the {len(CODES)} codes: {', '.join(found)}")
    return same and len(found) == len(CODES)


def check_int8(options: argparse.Namespace, worker_options: list[str]) -> bool:
    model = real_model(options)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokens = tokenizer.encode(PROSE).ids[: options.tokens or 2048]

    def log_probabilities(kv: str) -> np.ndarray:
        chosen = (*worker_options, "--kv", kv)
        logits = Device("cpu", "cpu").logits(model, tokens, chunks="128", options=chosen)
        logits = logits - logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    wide, narrow = log_probabilities("f16"), log_probabilities("int8")
    divergences = (np.exp(wide) * (wide - narrow)).sum(axis=1)
    print(
        f"KL divergence from f16 at {len(tokens)} positions: mean {divergences.mean():.5f}, "
        f"99th percentile {np.percentile(divergences, 99):.4f}; the top token is the same at "
        f"{np.mean(wide.argmax(axis=1) == narrow.argmax(axis=1)):.1%}"
    )
    return bool(divergences.mean() <= MOST_DIVERGENCE)


def measure_memory(model: Path, context: int, worker_options: list[str]) -> float:
    """Replies have no limit but the context, and end at a stop string."""
    sizes = ["--max-context", str(context), "--device-cache", "1G", "--parallel", str(STREAMS)]
    with serve(model, *sizes, *worker_options) as gateway, ThreadPoolExecutor(STREAMS) as pool:

        def ask(seed: int) -> None:
            fields = {"max_tokens": None, "seed": seed, "stop": "77", "presence_penalty": 0.1}
            gateway.chat([question(seed, 1000)], **DEFAULTS | fields)

        list(pool.map(ask, range(4 * STREAMS)))
        peaks = [peak_mib(each.process.pid) for each in (gateway.cluster.workers[0], gateway)]
    print(f"--max-context {context}, peak MiB: worker {peaks[0]:.1f}, gateway {peaks[1]:.1f}")
    return sum(peaks)


def check_memory(options: argparse.Namespace, worker_options: list[str]) -> bool:
    with slim_model() as model:
        short = measure_memory(model, 4096, worker_options)
        long = measure_memory(model, options.tokens or 1 << 20, worker_options)
    return long <= MEMORY_MARGIN * short


def main() -> int:
    checks = {
        "tiers": check_tiers,
        "codes": check_codes,
        "int8": check_int8,
        "memory": check_memory,
    }
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options, such as --kv int8 or --threads 8, go to the worker.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=checks)
    parser.add_argument("--build", type=Path, required=True, help="meson's build directory")
    parser.add_argument("--tokens", type=int, help="in place of the command's own length")
    parser.add_argument("--model", type=Path, help=f"a folder, in place of {REAL_MODEL}")
    options, worker_options = parser.parse_known_args()
    os.environ["DOGEAR_BUILD"] = str(options.build)
    threads = ["--threads", str(len(os.sched_getaffinity(0)))]
    return 0 if checks[options.command](options, threads + worker_options) else 1


if __name__ == "__main__":
    sys.exit(main())
