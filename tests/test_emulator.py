"""The CUDA emulator catches each bug of tests/emulator/planted.cu, and only the bug."""

import os
import subprocess

import pytest

from support.devices import EMULATED
from support.servers import program

pytestmark = pytest.mark.skipif(not EMULATED, reason="the emulator needs x86-64")

CAPTURE = "not permitted when stream is capturing"
COMPLAINTS = {
    "missed_barrier": ["some threads missed the barrier"],
    "split_barrier": ["at different lines"],
    "missed_shuffle": ["some lanes missed"],
    "missing_barrier": ["wrong result"],
    "block_order": ["wrong result"],
    "fresh_shared_memory": ["wrong result"],
    "fresh_device_memory": ["wrong result"],
    "shared_overflow": ["past the end of shared memory", "use-after-poison"],
    "device_overflow": ["just outside an allocation", "use-after-poison"],
    "misaligned_vector": ["misaligned"],
    "misaligned_copy": ["misaligned"],
    "unawaited_copy": ["wrong result"],
    "unawaited_kernel": ["never waited for the previous kernel"],
    "too_many_threads": ["invalid configuration"],
    "too_much_shared_memory": ["invalid argument"],
    "host_uses_device_pointer": ["used by the host"],
    "other_device_uses_pointer": ["used by another device"],
    "copy_between_devices": ["invalid argument"],
    "pinned_memory_reused_early": ["wrong result"],
    "copy_across_pinned_edge": ["invalid argument"],
    "unawaited_stream": ["wrong result"],
    "wait_in_capture": [CAPTURE],
    "allocation_in_capture": [CAPTURE],
    "pageable_copy_in_capture": [CAPTURE],
    "device_fault": ["failed at or before a copy: unspecified launch failure"],
}
# Turing neither copies asynchronously nor overlaps kernels.
HARMLESS_ON_SM75 = {"unawaited_copy", "unawaited_kernel"}


def plant(*arguments):
    # These failures are wanted, so they stay out of the files where sanitizers' reports are kept.
    environment = os.environ | {"ASAN_OPTIONS": "", "UBSAN_OPTIONS": ""}
    command = [program("tests/emulator/planted"), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("index", ["0", "1"], ids=["sm90", "sm75"])
@pytest.mark.parametrize("bug", COMPLAINTS)
def test_planted_bug_is_caught(bug, index):
    fixed = plant(bug, index, "fixed")
    assert (fixed.returncode, fixed.stderr) == (0, "")

    broken = plant(bug, index)
    if index == "1" and bug in HARMLESS_ON_SM75:
        assert broken.returncode == 0
    else:
        assert broken.returncode != 0
        assert any(complaint in broken.stderr for complaint in COMPLAINTS[bug]), broken.stderr
