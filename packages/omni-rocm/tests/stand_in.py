"""Stands in for an AMD GPU: AITER, flash-attn, fused SDPA, and Triton."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from support import stand_ins
from support.stand_ins import modelled, require


# fmt: off
def aiter_dense(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1, 0), bias=None,
    alibi_slopes=None, deterministic=True, return_lse=False, return_attn_probs=False,
    how_v3_bf16_cvt=1, cu_seqlens_q=None, cu_seqlens_kv=None, sink_ptr=None, num_splits=0,
):
    modelled(aiter_dense, locals(), "softmax_scale", "causal")
    require(not any(x.requires_grad for x in (q, k, v)), "gradients need return_lse")
    return stand_ins.flash(q, k, v, softmax_scale, causal)


def aiter_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
    softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None,
    alibi_slopes=None, deterministic=False, return_lse=False, return_attn_probs=False,
    how_v3_bf16_cvt=1, block_table=None, out=None, cu_seqlens_q_padded=None,
    cu_seqlens_k_padded=None, sink_ptr=None,
):
    modelled(aiter_varlen, locals(), "softmax_scale", "causal")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return stand_ins.flash_varlen(q, k, v, *lengths, softmax_scale, causal)


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):
    modelled(flash_attn_func, locals(), "softmax_scale", "causal")
    return stand_ins.flash(q, k, v, softmax_scale, causal)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):
    modelled(flash_attn_varlen_func, locals(), "softmax_scale", "causal")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return stand_ins.flash_varlen(q, k, v, *lengths, softmax_scale, causal)
# fmt: on


# The GPUs on which AOTriton has torch ask for this variable.
EXPERIMENTAL = {"gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153", "gfx1200"}
ENABLE_EXPERIMENTAL = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
LIBRARIES = {
    "aiter": {"flash_attn_func": aiter_dense, "flash_attn_varlen_func": aiter_varlen},
    "flash_attn": {f.__name__: f for f in (flash_attn_func, flash_attn_varlen_func)},
}


@contextmanager
def stand_in(architecture="gfx942", libraries=LIBRARIES):
    from omni_rocm.kernels import sdpa
    from omni_rocm.platform import RocmPlatform

    def corrupts(query):
        return architecture == "gfx1100" and query.shape[-1] > 256

    def is_fused(call):
        return architecture not in EXPERIMENTAL or os.environ.get(ENABLE_EXPERIMENTAL) == "1"

    stand_ins.interpret_triton()
    with (
        stand_ins.installed(**libraries),
        stand_ins.strict_sdpa(sdpa, corrupts),
        mock.patch("torch.backends.cuda.can_use_efficient_attention", is_fused),
    ):
        yield stand_ins.platform(RocmPlatform, architecture)
