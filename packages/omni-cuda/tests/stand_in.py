"""Stands in for an NVIDIA GPU: fa3-fwd, torch's CUDA attention operators, and Triton."""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from support import stand_ins
from support.stand_ins import modelled, require

BF16 = (torch.bfloat16,)


# fmt: off
def flash_attn_func(
    q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None,
    v_descale=None, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1,
    pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False,
):
    modelled(flash_attn_func, locals(), "softmax_scale", "causal")
    return stand_ins.flash(q, k, v, softmax_scale, causal, BF16)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
    deterministic=False, sm_margin=0, return_attn_probs=False,
):
    modelled(flash_attn_varlen_func, locals(), "softmax_scale", "causal")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return stand_ins.flash_varlen(q, k, v, *lengths, softmax_scale, causal, dtypes=BF16)
# fmt: on


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    return _as_aten(q, k, v, scale, is_causal)


def _cudnn(q, k, v, bias, logsumexp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    require(bias is None and k.shape[2] > 1, "cuDNN needs more than one key")
    return _as_aten(q, k, v, scale, is_causal, max_head_dim=128, top_left=True)


def _as_aten(q, k, v, *options, **limits):
    output = stand_ins.flash(*(x.transpose(1, 2) for x in (q, k, v)), *options, **limits)
    unused = [torch.empty(0) for _ in range(6)]
    return output.transpose(1, 2), *unused[:3], q.shape[2], k.shape[2], *unused[3:]


FA3 = {"flash_attn_func": flash_attn_func, "flash_attn_varlen_func": flash_attn_varlen_func}


@contextmanager
def stand_in(architecture="sm_90", fa3=True):
    from omni_cuda.kernels import efficient
    from omni_cuda.platform import CudaPlatform

    def fused_sdpa(q, k, v, mask, **options):
        """It refuses the calls that torch's memory-efficient kernel leaves to the math."""
        require(q.shape[1] == k.shape[1], "it has no grouped heads")
        require(q.shape[3] % 8 == v.shape[3] % 8 == 0, "head sizes must be multiples of 8")
        require(q.dtype != torch.bfloat16 or int(architecture[3:]) >= 80, "bfloat16 needs Ampere")
        require(mask is None or mask.stride(3) == 1, "a mask's rows must be dense")
        return functional.scaled_dot_product_attention(q, k, v, mask, **options)

    fused = SimpleNamespace(scaled_dot_product_attention=fused_sdpa, pad=functional.pad)

    stand_ins.interpret_triton()
    with (
        stand_ins.installed(**({"fa3_fwd_interface": FA3} if fa3 else {})),
        mock.patch.object(efficient, "functional", fused),
        mock.patch("torch.backends.cudnn.version", return_value=91_900),
        torch.library._scoped_library("aten", "IMPL") as aten,  # torch enforces the real schemas.
    ):
        stand_ins.implement(aten, "_scaled_dot_product_flash_attention", _flash)
        stand_ins.implement(aten, "_scaled_dot_product_cudnn_attention", _cudnn)
        yield stand_ins.platform(CudaPlatform, architecture)
