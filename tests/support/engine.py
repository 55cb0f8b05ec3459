"""Runs a suite of tests/engine."""

import numpy as np

from support import models
from support.servers import Directories


def run_suite(device, zoo, tmp_path, suite, name, wanted="*", skipped="none", options=()):
    direction = np.random.default_rng(0).standard_normal(zoo.shapes[name].width)
    vector = models.write_control_vector(tmp_path / "vector.gguf", {0: direction})
    options = ["--control-vector", f"mood={vector}:0.25", "--threads", "1", *options]
    with Directories() as directories:
        options += directories.worker_places()
        output = device.run(f"engine_{suite}", zoo.folder(name), wanted, skipped, options=options)
    assert b"[       OK ]" in output
