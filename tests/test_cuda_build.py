"""What nvcc makes, and the bundle for a real card. None of it needs a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.devices import EMULATED
from support.servers import program

ROOT = Path(__file__).resolve().parent.parent
KERNELS = sorted(path.stem for path in ROOT.glob("worker/backend/cuda/*.cu"))
# Its sine and cosine keep a small table for huge angles in local memory.
MAY_USE_A_STACK = "append_rows"


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def nvcc():
    """The build's own command for a kernel, up to its architectures."""
    for entry in json.loads(program("compile_commands.json").read_text()):
        if "-DDOGEAR_CUDA" in entry["command"] and "emulator" not in entry["command"]:
            commands = output_of(
                "ninja", "-C", program(""), "-t", "commands", "worker/dogear-worker"
            )
            line = next(line for line in commands.splitlines() if "matmul.cu" in line)
            return line.partition(" -gencode")[0].split()
    pytest.skip("this build has no CUDA backend")


def local_memory(nvcc, stem, directory, *options):
    """By kernel: the bytes of stack, and of spills."""
    source = program(f"worker/backend/cuda/libcuda_backend.a.p/{stem}.compute_90.ptx")
    assert source.exists(), "this needs the default gpu_architectures"
    command = [*nvcc, "-arch=sm_90", "-cubin", "--resource-usage", *options, source]
    report = output_of(*command, "-o", directory / "kernel.cubin")
    found = re.findall(r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill", report)
    assert found, report
    return {name: (int(stack), int(spilled)) for name, stack, spilled in found}


@pytest.mark.slow
@pytest.mark.parametrize("stem", KERNELS)
def test_no_kernel_spills_registers_on_sm_90(nvcc, stem, tmp_path):
    for name, (stack, spilled) in local_memory(nvcc, stem, tmp_path).items():
        assert spilled == 0, name
        assert stack == 0 or MAY_USE_A_STACK in name, name


@pytest.mark.slow
def test_a_spill_would_be_seen(nvcc, tmp_path):
    cramped = local_memory(nvcc, "convolution", tmp_path, "--maxrregcount=24")
    assert any(spilled > 0 for _, spilled in cramped.values())


@pytest.mark.parametrize("name", ["gateway/dogear", "worker/dogear-worker"])
def test_no_program_needs_cuda_libraries_to_start(name):
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "-d", program(name)))
    assert "libc.so.6" in needed
    assert not [library for library in needed if re.match(r"lib(cud|cubl|nv)", library)]


def test_with_no_usable_gpu_the_cpu_is_offered(nvcc):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    said = output_of(program("worker/dogear-worker"), "--list-devices", env=environment)
    assert re.fullmatch(r"cpu\n.*using the CPU: (there is no NVIDIA|CUDA cannot start).*\n", said)


@pytest.mark.slow
@pytest.mark.skipif(not EMULATED, reason="the emulator needs x86-64")
def test_the_bundle_runs_on_its_own(tmp_path):
    """A rehearsal of the parts that the other tests do not already cover."""
    archive = tmp_path / "bundle.tar.gz"
    output_of(sys.executable, ROOT / "tests/gpu/pack", "--emulated", program(""), archive)
    with tarfile.open(archive) as bundle:
        assert "dogear-gpu/lib/libnng.so.1" in bundle.getnames()
    output_of("tar", "-xf", archive, "-C", tmp_path)

    run = [sys.executable, tmp_path / "dogear-gpu/tests/gpu/run", "--logs", tmp_path / "logs"]
    environment = {"PATH": os.defpath, "HOME": str(tmp_path)}
    table = output_of(*run, "--rehearse", "fragments", "benchmark", env=environment, cwd="/")
    assert re.search(r"^fragments +passed", table, re.MULTILINE), table
    assert re.search(r"^benchmark +passed", table, re.MULTILINE), table
    assert "32 streams" in table

    shutil.copy("/bin/false", tmp_path / "dogear-gpu/programs/tests/tools/fragments")
    failed = subprocess.run([*run, "fragments"], capture_output=True, text=True, check=False)
    assert failed.returncode == 1
    assert re.search(r"^fragments +FAILED", failed.stdout, re.MULTILINE), failed.stdout
