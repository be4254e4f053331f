"""When the wheel's paged kernel runs, on a stand-in, and that the stand-in is like the wheel."""

import importlib.util
import re

import pytest
import torch

from omni_core.api import CacheLayout
from omni_core.testing.paged_steps import PagedChunk, paged_call
from omni_xpu import BACKEND
from support import error, vendors

LAYOUT = CacheLayout(64, tokens_first=True)
WHEEL = "vllm-xpu-kernels==0.1.16.2"


@pytest.mark.parametrize(
    ("machine", "call", "reason"),
    [
        ({}, {}, None),
        ({}, {"heads": (12, 1, 64)}, None),
        ({}, {"heads": (12, 1, 256)}, None),
        ({}, {"heads": (12, 1, 128), "window": 5}, None),
        ({}, {"heads": (12, 1, 64), "window": 5}, "with a window, it is built for 128"),
        ({}, {"heads": (12, 1, 96)}, "the head size is 96"),
        ({}, {"softcap": 2.0}, "does not support softcap"),
        ({"flash": False}, {}, "libsycl.so.8 is missing"),
    ],
)
def test_selection(machine, call, reason):
    with vendors.standing_in(BACKEND, __file__, **machine) as selector:
        kernel, refusals = vendors.route_paged(selector, LAYOUT, **call)
    assert kernel == ("reference" if reason else "xpu.paged_attention")
    assert reason is None or reason in refusals["xpu.paged_attention"]


@pytest.mark.lane
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("window", [(-1, -1), (4, 0)])
def test_the_stand_in_agrees_with_the_wheels_own_fallback(window, tmp_path):
    path = vendors.wheel(WHEEL).extract("vllm_xpu_kernels/flash_attn_interface.py", tmp_path)
    spec = importlib.util.spec_from_file_location("interface", path)
    spec.loader.exec_module(real := importlib.util.module_from_spec(spec))
    call = paged_call([PagedChunk(70, 1), PagedChunk(3, 9)], LAYOUT, (4, 2, 128), torch.float16)
    q, batch = call.input, call.batch
    k, v = torch.randn(2, *call.key_cache.shape).half()
    tables = batch.offsets, None, batch.lengths, batch.blocks
    theirs, _ = real._fallback_varlen_attn(q, k, v, *tables, 0.1, True, window, 0.0)
    sizes = batch.offsets, batch.lengths, 9, 71
    stand_in = vendors.stand_in_of(__file__)["paged_attention"]
    assert error(stand_in(q, k, v, batch.blocks, *sizes, 0.1, window), theirs) < 5e-3


@pytest.mark.lane
def test_the_stand_in_has_the_wheels_head_sizes():
    # Each kernel is an instance of a template, whose arguments are in its symbol.
    library = vendors.wheel(WHEEL).read("vllm_xpu_kernels/libattn_kernels_xe_2.so")
    decode = rb"dispatch_implI26decode_policy_qpacked_head(\w+?)Lb0ELb([01])ELb0EEEv"
    prefill = rb"dispatch_implI\d+chunk_policy_head(\d+)Lb1ELb(1ELb0|0ELb1)ELb0ELb0EEEv"
    prefills = {(int(dim), mask == b"0ELb1") for dim, mask in re.findall(prefill, library)}
    built = {}
    for sizes, local in re.findall(decode, library):
        # A size that came before is a back-reference, and "S6_" is the first.
        group_tile, dim, *others = map(int, re.findall(rb"Li(\d+)E", sizes))
        is_repeat_of_tile = not others and sizes.endswith(b"S6_E")
        block_tokens = group_tile if is_repeat_of_tile else [dim, *others][-1]
        if block_tokens == 64 and (dim, local == b"1") in prefills:
            built.setdefault((group_tile, local == b"1"), set()).add(dim)
    assert built == vendors.stand_in_of(__file__)["PAGED_HEAD_DIMS"]
