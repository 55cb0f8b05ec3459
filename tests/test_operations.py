"""Runs the suite of tests/operations on every device."""

import subprocess

import pytest

from support.servers import program


@pytest.mark.parametrize(
    "group",
    [
        "memory",
        "rows",
        "streams",
        "matmul",
        "experts",
        "attention",
        "index",
        "recurrence",
        "sample",
    ],
)
def test_operations(device, group):
    command = [program(device.tools) / "operations", device.name, group]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
