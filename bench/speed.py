"""Times dogear beside llama.cpp on one file, in alternating rounds, and checks its memory.

dogear is timed as a client sees it, through HTTP, with sampling and checkpoints. llama-bench times
its forward passes alone. Exits with 1 if dogear is the slower, or takes more memory than it states.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Gateway, fresh_tokens, parser_for, prepare, serve, spread

PREFILL_TOKENS = 512
DECODE_TOKENS = 128
STREAMS = 8
MEMORY_MARGIN = 1.15


def time_prefill(gateway: Gateway) -> float:
    start = time.perf_counter()
    with gateway.stream(
        "/v1/completions", prompt=fresh_tokens(PREFILL_TOKENS), max_tokens=1
    ) as events:
        list(events)
    return PREFILL_TOKENS / (time.perf_counter() - start)


def time_decode(gateway: Gateway, streams: int = 1) -> float:
    def decode(_: int) -> int:
        reply = gateway.complete(
            prompt=fresh_tokens(1), max_tokens=DECODE_TOKENS, temperature=0, ignore_eos=True
        )
        return reply["usage"]["completion_tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        tokens = sum(pool.map(decode, range(streams)))
    return tokens / (time.perf_counter() - start)


def time_peer(options: argparse.Namespace, prompt_tokens: int, reply_tokens: int) -> float:
    command = [options.llama_bench, "-m", options.model, "-t", options.threads, "-o", "json"]
    command += ["-p", prompt_tokens, "-n", reply_tokens, "-r", 1]
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    return json.loads(output)[0]["avg_ts"]


def compare(name: str, pairs: list[tuple[float, float]]) -> bool:
    ours, theirs = zip(*pairs, strict=True)
    ratios = [a / b for a, b in pairs]
    print(f"{name}, tokens/s: dogear {spread(ours)}, llama.cpp {spread(theirs)}")
    print(f"{name}, ratio: {spread(ratios, 2)}")
    return statistics.median(ratios) >= 1


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def check_memory(gateway: Gateway) -> bool:
    worker = gateway.cluster.workers[0]
    stated = sum(map(int, re.findall(r"(\d+) MiB", worker.wait_for_log("memory: .*")[0])))
    peak = peak_mib(worker.process.pid) + peak_mib(gateway.process.pid)
    print(
        f"peak resident memory of worker and gateway: {peak:.0f} MiB, {peak / stated:.2f} of the "
        f"{stated} MiB stated, after {gateway.metric('evictions_total')} evictions"
    )
    return peak <= MEMORY_MARGIN * stated


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--llama-bench", type=Path, required=True, help="llama.cpp's program")
    options = parser.parse_args()
    prefill, decode = [], []
    with serve(options.model, *prepare(options), "--device-cache", "256M") as gateway:
        time_prefill(gateway)  # llama-bench warms up too
        for _ in range(options.rounds):
            prefill.append((time_prefill(gateway), time_peer(options, PREFILL_TOKENS, 0)))
            decode.append((time_decode(gateway), time_peer(options, 0, DECODE_TOKENS)))
        met = [compare("prefill", prefill), compare("decode", decode)]
        print(f"decode of {STREAMS} streams, tokens/s: dogear {time_decode(gateway, STREAMS):.1f}")
        met.append(check_memory(gateway))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
