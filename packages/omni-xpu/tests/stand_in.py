"""Stands in for an Intel GPU: vllm-xpu-kernels, SDPA, the int8 and FP8 products, and IPEX."""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from support import stand_ins
from support.stand_ins import modelled, require

PAGED_HEAD_DIMS = {
    (8, False): {64, 96, 128, 192, 256, 512},
    (8, True): {64, 96, 128, 256},
    (16, False): {64, 128, 256},
    (16, True): {128},
}
"""What Xe2 has for blocks of 64, by the tile of grouped heads and by whether there is a window."""


# fmt: off
def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=None, softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False, block_table=None,
    return_softmax_lse=False, out=None, scheduler_metadata=None, q_descale=None, k_descale=None,
    v_descale=None, num_splits=0, fa_version=2, s_aux=None, num_splits_kv=None, is_mix_batch=True,
    host_kv_lens=None,
):
    if block_table is not None:
        paged_names = ("seqused_k", "block_table", "window_size", "softmax_scale", "causal")
        modelled(flash_attn_varlen_func, locals(), *paged_names)
        require(causal, "the stand-in models only causal paged attention")
        lengths = cu_seqlens_q, seqused_k, max_seqlen_q, max_seqlen_k
        return paged_attention(q, k, v, block_table, *lengths, softmax_scale, window_size)
    modelled(flash_attn_varlen_func, locals(), "cu_seqlens_k", "softmax_scale", "causal")
    compiled = (64, 128, 192, 256) if causal else (64, 80, 96, 128, 256)
    require(q.shape[-1] in compiled, "the wheel would fall back to a square mask")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return stand_ins.flash_varlen(q, k, v, *lengths, softmax_scale, causal, max_head_dim=576)


def varlen_attention(
    query, key, value, out, seqlen_q, seqlen_k, alibi_slopes, max_seqlen_q, max_seqlen_k, pdropout,
    softmax_scale, zero_tensors, is_causal, return_softmax, gen_, window_size_left=-1,
    window_size_right=-1, softcap=-1.0,
):
    """As the CPU wheel behaves: it ignores the scale, and is causal from the top left."""
    modelled(varlen_attention, locals())
    require(not (zero_tensors or return_softmax or gen_ or alibi_slopes), "not supported")
    lengths = seqlen_q, seqlen_k, max_seqlen_q, max_seqlen_k
    result = stand_ins.flash_varlen(query, key, value, *lengths, None, is_causal, top_left=True)
    return out.copy_(result)
# fmt: on


def paged_attention(q, k, v, table, offsets, lengths, max_queries, max_keys, scale, window_size):
    """The wheel's paged kernels, which do not mask the values past a sequence's end."""
    require(q.dtype in stand_ins.HALF, "it supports only fp16 and bf16")
    for x in (q, k, v):
        is_aligned = x.data_ptr() % 64 == 0 and not any(stride % 8 for stride in x.stride()[:-1])
        require(x.stride(-1) == 1 and is_aligned, "misaligned address")
    require(offsets.dtype == lengths.dtype == torch.int32, "the lengths must be int32")
    require(max_queries >= offsets.diff().max() and max_keys >= lengths.max(), "a maximum is short")
    require(k.ndim == 4 and k.shape[1] == 64, "the stand-in models only blocks of 64")
    window = window_size and window_size[0] + 1  # Zero for the wheel's (-1, -1).
    group_tile = 8 if q.shape[1] <= 8 * k.shape[2] else 16
    require(q.shape[2] in PAGED_HEAD_DIMS[group_tile, bool(window)], "it is not compiled")
    sizes = offsets.tolist(), lengths.tolist()
    return stand_ins.paged(q, k, v, table, *sizes, scale, window, whole=True)


def scaled_mm(a, b, scale_a, scale_b, *, out_dtype):
    """With the limits of torch's XPU operator, for a scale in each row."""
    require(a.dtype == b.dtype == torch.float8_e4m3fn, "it multiplies FP8 by FP8")
    require(a.is_contiguous() and b.t().is_contiguous(), "a is row-major, and b column-major")
    require(b.shape[0] % 16 == b.shape[1] % 16 == 0, "b's sizes must be divisible by 16")
    for scale, shape in ((scale_a, (len(a), 1)), (scale_b, (1, b.shape[1]))):
        is_valid = (scale.dtype, scale.shape) == (torch.float32, shape) and scale.is_contiguous()
        require(is_valid, "invalid scaling configuration")
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


def int_mm(a, b):
    """Sums exactly, which torch's own product may not do on a processor without VNNI."""
    require(a.dtype == b.dtype == torch.int8, "it multiplies int8 by int8")
    require(a.stride() == (a.shape[1], 1), "a is row-major, even if it has one row")
    return a.int() @ b.int()


@contextmanager
def stand_in(architecture="Intel(R) Arc(TM) B580 Graphics", flash=True, ipex=True, xmx=True):
    from omni_xpu.kernels import sdpa
    from omni_xpu.platform import XpuPlatform

    interface = SimpleNamespace(
        flash_attn_varlen_func=flash_attn_varlen_func,
        FA2_AVAILABLE=flash,
        FA2_UNAVAILABLE_REASON=None if flash else "libsycl.so.8 is missing",
    )
    properties = SimpleNamespace(
        has_bfloat16_conversions=False, has_subgroup_matrix_multiply_accumulate=xmx
    )
    modules = {"vllm_xpu_kernels": {"flash_attn_interface": interface}}
    if ipex:
        functional = SimpleNamespace(varlen_attention=varlen_attention)
        modules["intel_extension_for_pytorch"] = {"llm": SimpleNamespace(functional=functional)}
    with (
        stand_ins.installed(**modules),
        stand_ins.strict_sdpa(sdpa),
        mock.patch.object(torch.xpu, "get_device_properties", return_value=properties),
        mock.patch.object(torch, "_int_mm", stand_ins.kernel(int_mm)),
        mock.patch.object(torch, "_scaled_mm", stand_ins.kernel(scaled_mm)),
    ):
        yield stand_ins.platform(XpuPlatform, architecture)
