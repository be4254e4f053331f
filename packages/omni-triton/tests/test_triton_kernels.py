"""What conformance does not reach. Numbers come from Triton's interpreter, not from a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omni_core.api import Attention, GroupNorm, GroupNormSilu, KeyIntervals, Rope
from omni_core.kernels import reference
from support import error


def attend(q, k, v, start, stop):
    from omni_triton.attention import attention

    intervals = KeyIntervals(start.int()[None], stop.int()[None])
    call = Attention(query=q, key=k, value=v, scale=0.3, intervals=intervals)
    return attention(call, stages=1), call


def test_intervals_may_start_anywhere():
    q, k, v = torch.randn(3, 1, 300, 1, 16).half()
    rows = torch.arange(300)
    sequences = (rows // 150 * 150, rows // 150 * 150 + 150)
    window, scattered = ((rows - 200).clamp(min=0), rows + 1), torch.randint(301, (2, 300))
    for start, stop in (sequences, window, scattered):
        output, call = attend(q, k, v, start, stop)
        assert error(output, reference.math_attention(call)) < 2e-3


def test_hidden_blocks_are_never_loaded():
    q, (k, v) = torch.randn(1, 20, 1, 16).half(), torch.randn(2, 1, 500, 1, 16).half()
    start, stop = torch.full((20,), 130), torch.arange(280, 300)
    expected, _ = attend(q, k, v, start, stop)
    v[:, :128] = v[:, 299:] = torch.nan  # A weight of zero would not cancel these.
    assert torch.equal(attend(q, k, v, start, stop)[0], expected)


def test_rope_prepares_a_launch_for_each_layout_of_one_shape():
    from omni_triton.rope import rope

    dense, shared, own = torch.randn(2, 3, 2, 8), torch.randn(1, 3, 8), torch.randn(2, 3, 16)
    for x in (dense, torch.randn(2, 2, 3, 8).transpose(1, 2), torch.randn(2, 3, 2, 16)[..., ::2]):
        for cos, sin in ((shared, shared), (shared, own[..., :8]), (own[..., ::2], shared)):
            call = Rope(input=x, cos=cos, sin=sin, epsilon=0.1)
            assert error(rope(call), reference.rope(call)) < 1e-5


def test_group_norm_prepares_launches_for_each_layout_of_one_shape():
    from omni_triton.group_norm import group_norm_silu

    dense, values = torch.randn(2, 4, 3, 3), torch.randn(2, 8)
    for x in (dense, dense.contiguous(memory_format=torch.channels_last), dense.mT):
        for weight, bias in ((values[0, :4], None), (values[:1, 4:], values[:, ::2])):
            norm = GroupNorm(groups=2, epsilon=1e-5, weight=weight, bias=bias)
            call = GroupNormSilu(input=x, norm=norm, dtype=x.dtype)
            assert error(group_norm_silu(call), reference.group_norm_silu(call)) < 1e-5


@pytest.mark.triton
@pytest.mark.parametrize(
    ("architecture", "instruction", "shared_kib"),
    [
        ("sm_80", "mma.sync", 163),
        ("sm_89", "mma.sync", 99),
        ("sm_90", "wgmma", 227),
        ("gfx942", "v_mfma", 64),
        ("gfx950", "v_mfma", 160),
    ],
)
def test_every_kernel_compiles(architecture, instruction, shared_kib, record_property):
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), architecture]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = json.loads(done.stdout)
    assert len(binaries) == (11 if architecture in ("sm_80", "gfx942") else 12)  # Those lack E4M3.
    for kernel, launches in binaries.items():
        for launch in launches:
            assert launch["bytes"] > 0
            assert launch["shared"] <= shared_kib * 1024
        multiplies = any(instruction in launch["assembly"] for launch in launches)
        if kernel != "triton.weight_only_linear":  # Its tiles are too small for Hopper's wgmma.
            assert multiplies == kernel.endswith(("attention", "experts", "linear"))
        # Without 16-byte loads a kernel cannot approach the memory's bandwidth.
        wide = ("dwordx4",) if architecture.startswith("gfx") else (".v4.", "cp.async")
        assert any(load in launch["assembly"] for launch in launches for load in wide)
        record_property("kernel", kernel)
    paged = binaries["triton.paged_attention"]
    assert len({launch["hash"] for launch in paged}) == 8  # Four for each model, at any length.
    assert max(launch["spilled"] for launch in paged) <= (64 if architecture == "sm_80" else 0)
    short, long, *_ = binaries["triton.block_sparse_attention"]
    assert short["hash"] == long["hash"]
    assert short["spilled"] == 0
    record_property("evidence", "compiled")
    record_property("architecture", architecture)
