"""Fuses the RMSNorm and SwiGLU layers of any diffusers model."""

from typing import Any

import torch
from torch import Tensor

from omni_core.api import RmsNormalization, SwiGlu
from omni_core.integrations.fusions.base import Fusion, bypass, require
from omni_core.integrations.fusions.rotary import PENDING_ROTATIONS, rms_norm_shape
from omni_core.integrations.operators import OperatorRunner
from omni_core.kernels.limits import autocast_dtype

_rms_norm_output_dtypes: dict[tuple[object, ...], torch.dtype] = {}


def rms_norm(layer: Any, x: Tensor, dtype: torch.dtype) -> RmsNormalization:
    """Returns the call that torch's RMSNorm, or diffusers', would make, with output in `dtype`."""
    fits = tuple(rms_norm_shape(layer)) == x.shape[-1:]
    require(fits and x.numel(), "its input does not fit its norm")
    return RmsNormalization(input=x, epsilon=layer.eps, weight=layer.weight, dtype=dtype)


class RmsNormLayer(Fusion):
    """Routes an RMSNorm. As a QK norm, it also applies the RoPE that `RotaryAttention` left it."""

    operator = "rms_norm"
    uses = ("rms_norm",)
    quiet = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rotation = PENDING_ROTATIONS.get().pop(self.module, None)
        if rotation is None:
            return super().forward(*args, **kwargs)
        (x,) = args
        if rotation.fuses_norm:
            return rotation.apply(x, norm=self.module)
        return rotation.apply(super().forward(x), norm=None)

    def fused(self, ops: OperatorRunner, x: Tensor) -> Tensor:
        call = rms_norm(self.module, x, x.dtype)
        # Autocast's rules differ by device and release, so the stock layer is asked for its dtype.
        weight_dtype = None if call.weight is None else call.weight.dtype
        autocast = autocast_dtype(x) if "autocast" in ops.input_problem.features else None
        key = (type(self.module), x.device.type, x.dtype, weight_dtype, autocast)
        if key not in _rms_norm_output_dtypes:
            _rms_norm_output_dtypes[key] = self.stock(x.new_ones(1, x.shape[-1])).dtype
        call.dtype = _rms_norm_output_dtypes[key]
        return ops.apply(call)


class SwiGluFusion(Fusion):
    """The base of the fusions whose only operator is SwiGLU."""

    operator = "swiglu"
    uses = ("swiglu",)
    quiet = True


class ProjectedSwiGlu(SwiGluFusion):
    """Fuses diffusers' SwiGLU, whose one projection makes the value and then the gate."""

    def fused(self, ops: OperatorRunner, x: Tensor) -> Tensor:
        bypass(self.module.activation, "SiLU")
        require(x.numel(), "its input is empty")
        value, gate = self.module.proj(x).chunk(2, dim=-1)
        return ops.apply(SwiGlu(input=value, gate=gate))


class GatedFeedForward(SwiGluFusion):
    """Fuses a feed-forward layer that computes w2(silu(w1(x)) * w3(x))."""

    def fused(self, ops: OperatorRunner, x: Tensor) -> Any:
        require(x.numel(), "its input is empty")
        block = self.module
        return block.w2(ops.apply(SwiGlu(gate=block.w1(x), input=block.w3(x))))
