"""Launches of compiled kernels, on a driver that runs nothing. No GPU has seen them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton


def test_a_prepared_launch_repeats_what_triton_would_launch():
    command = [sys.executable, Path(__file__).with_name("prepared_launches.py")]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["bound"] == [0, 1, 2, 3, 4], "Triton sees each kind of call once"
    by_triton, prepared = report["launches"][:5], report["launches"][5:]
    assert prepared == by_triton
    # A large storage changes the kernel only for AMD.
    assert len({kernel for kernel, _, _ in prepared}) == 4
