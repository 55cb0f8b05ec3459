"""Runs clang-tidy once over each of the project's sources that a build compiles for the host."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def host_commands(build: Path) -> dict[Path, dict[str, str]]:
    """One compile command a source. clang cannot follow nvcc's options or its headers."""
    commands: dict[Path, dict[str, str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = (Path(entry["directory"]) / entry["file"]).resolve()
        by_nvcc = any(Path(word).name == "nvcc" for word in shlex.split(entry["command"])[:2])
        if not by_nvcc and not source.is_relative_to(build):
            commands.setdefault(source, entry)
    return commands


def is_clean(command: list[str], source: Path) -> bool:
    result = subprocess.run([*command, source], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the clang-tidy to run")
    parser.add_argument("build", type=Path)
    parser.add_argument("--steps", type=int, required=True, help="the analyser's, for a function")
    arguments = parser.parse_args()

    commands = host_commands(arguments.build.resolve())
    cores = len(os.sched_getaffinity(0))
    # The compiler's own warnings are the build's job.
    for_clang = ["-w", "-Xclang", "-analyzer-config", "-Xclang", f"max-nodes={arguments.steps}"]
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(cores) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        command = [arguments.program, "-p", database, "--quiet"]
        command += [f"--extra-arg={word}" for word in for_clang]
        clean = sum(pool.map(lambda path: is_clean(command, path), commands))
    print(f"clang-tidy: {clean} of {len(commands)} files are clean")
    return 0 if 0 < clean == len(commands) else 1


if __name__ == "__main__":
    sys.exit(main())
