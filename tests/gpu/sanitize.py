"""Runs small models and the sampler under compute-sanitizer. A part of tests/gpu/run."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from support import blocks, models
from support.shapes import QUANTISABLE, SHAPES

SKIPPED_STATUS = 77
TOOLS = ["memcheck", "racecheck", "synccheck"]


def workloads(programs: Path, device: str, directory: Path) -> dict[str, list[object]]:
    """Between them they launch every kernel, with products of each size and decode steps."""
    turns = itertools.cycle(Type[name] for name in blocks.INTEGERS + blocks.CODED)
    wide = replace(QUANTISABLE, inner=1024, head_dim=256, key_dim=128, value_dim=128)
    quantised = models.write_gguf(directory / "quantised.gguf", wide, lambda name: next(turns))
    odd = models.write_folder(directory / "odd", SHAPES["hybrid-odd"])

    def logits(model: Path, count: int, chunks: str, companions: int) -> list[object]:
        tokens = ",".join(str(token % 256) for token in range(count))
        own = [tokens, chunks, companions, count - 3, "--"]
        return [programs / "logits", *own, "--model", model, "--device", device, "--numerics=exact"]

    return {
        "quantised": logits(quantised, 155, "130,20,1,1,1,1,1", 0),
        "odd and long": logits(odd, 520, "500,14,1,1,4", 1),
        "sampler": [programs / "operations", device, "sample"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the workloads bare")
    parser.add_argument("build", type=Path)
    parser.add_argument("device")
    options = parser.parse_args()
    sanitizer = shutil.which("compute-sanitizer", path=os.environ["PATH"] + ":/usr/local/cuda/bin")
    if not sanitizer and not options.rehearse:
        print("compute-sanitizer was not found")
        return 1

    # It is given the programs themselves, not the scripts that find their libraries.
    bundle = options.build.parent
    libraries = ":".join(filter(None, [str(bundle / "lib"), os.environ.get("LD_LIBRARY_PATH")]))

    def is_clean(run: tuple[str, str]) -> bool:
        tool, name = run
        command = commands[name]
        prefix = [
            sanitizer,
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--log-file",
            f"{directory}/%p.log",
        ]
        done = subprocess.run(
            [str(word) for word in (command if options.rehearse else prefix + command)],
            env=os.environ | {"LD_LIBRARY_PATH": libraries},
            stdout=subprocess.DEVNULL,
            check=False,
        )
        print(f"{tool}, {name}: exit status {done.returncode}")
        return done.returncode == 0

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(TOOLS)) as pool:
        commands = workloads(bundle / "programs/tests/tools", options.device, Path(directory))
        runs = itertools.product(["bare"] if options.rehearse else TOOLS, commands)
        clean = list(pool.map(is_clean, runs))
        for log in Path(directory).glob("*.log"):
            print(log.read_text(errors="replace")[:20000])
    how = "without compute-sanitizer" if options.rehearse else "under compute-sanitizer"
    print(f"{sum(clean)} of {len(clean)} runs were clean {how}")
    return 1 if not all(clean) else SKIPPED_STATUS if options.rehearse else 0


if __name__ == "__main__":
    sys.exit(main())
