"""Measures how far quantised weights take dogear and llama.cpp from a model's float weights.

The reference is llama.cpp on the float file. The text is English prose that comes with Python, in
chunks of which the second halves count. Exits with 1 if our divergence is over 1.1 times theirs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from harness import Device

CHUNK_TOKENS = 512
COUNTED = slice(CHUNK_TOKENS // 2, CHUNK_TOKENS - 1)
LOGIT_RANGE = 16  # llama.cpp saves no logit as further below the highest, so nor do we
MARGIN = 1.1


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    logits = np.maximum(logits - logits.max(axis=1, keepdims=True), -LOGIT_RANGE)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def run_peer(options: argparse.Namespace, model: Path) -> tuple[np.ndarray, np.ndarray]:
    """The tokens as [chunk, position], and log probabilities as [counted position, token]."""
    with tempfile.TemporaryDirectory() as directory:
        text, saved = Path(directory, "text"), Path(directory, "logits")
        text.write_text("".join(topics[name] for name in ("execmodel", "objects", "types")))
        command = [options.llama_cpp / "llama-perplexity", "-m", model, "-f", text]
        command += ["-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--chunks", options.chunks]
        command += ["-t", options.threads, "--kl-divergence-base", saved]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        with saved.open("rb") as file:
            _, vocabulary, chunks = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
            tokens = np.fromfile(file, np.int32, chunks * CHUNK_TOKENS).reshape(chunks, -1)
            steps = ("steps", "u2", (vocabulary + vocabulary % 2,))
            rows = np.fromfile(file, np.dtype([("step", "f4"), ("least", "f4"), steps]))
    return tokens, log_probabilities(rows["steps"][:, :vocabulary] * rows["step"][:, None])


def run_dogear(options: argparse.Namespace, model: Path, tokens: np.ndarray) -> np.ndarray:
    device = Device(options.device, options.device)
    threads = ("--threads", options.threads)
    logits = [device.logits(model, chunk, options=threads)[COUNTED] for chunk in tokens]
    return log_probabilities(np.concatenate(logits))


def divergences(reference: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (np.exp(reference) * (reference - other)).sum(axis=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="meson's build directory")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="has llama-perplexity")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("floats", type=Path, help="a GGUF file of float weights")
    parser.add_argument("quantised", type=Path, nargs="+", help="the same model, quantised")
    options = parser.parse_args()
    os.environ["DOGEAR_BUILD"] = str(options.build)

    tokens, reference = run_peer(options, options.floats)
    met = True
    for model in options.quantised:
        ours = divergences(reference, run_dogear(options, model, tokens))
        theirs = divergences(reference, run_peer(options, model)[1])
        ratio = ours.mean() / theirs.mean()
        error = (ours - theirs).std() / np.sqrt(len(ours)) / theirs.mean()
        print(
            f"{model.name}, mean KL divergence at {len(ours)} positions: dogear {ours.mean():.5f}, "
            f"llama.cpp {theirs.mean():.5f}, ratio {ratio:.3f} with a standard error of {error:.3f}"
        )
        met &= ratio <= MARGIN
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
