"""Fusions for the RMSNorm and SwiGLU layers of any diffusers model."""

from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import RmsNormalization, SwiGlu
from omni_core.integrations.fusions.base import Fusion, bypass, require
from omni_core.integrations.fusions.rotary import ROTATIONS
from omni_core.integrations.operators import Operators
from omni_core.kernels.limits import autocast_dtype

_output_dtypes: dict[tuple[object, ...], torch.dtype] = {}


def rms_norm(layer: Any, x: Tensor, dtype: torch.dtype) -> RmsNormalization:
    """The call that torch's RMSNorm, or diffusers', would make."""
    width = layer.normalized_shape if isinstance(layer, nn.RMSNorm) else layer.dim
    require(x.numel() and tuple(width) == x.shape[-1:], "its input does not fit its norm")
    plain = layer.eps is not None and getattr(layer, "bias", None) is None
    require(plain, "its norm has a bias, or no epsilon")
    return RmsNormalization(input=x, epsilon=layer.eps, weight=layer.weight, dtype=dtype)


class RmsNormLayer(Fusion):
    operator, uses, quiet = "rms_norm", ("rms_norm",), True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rotation = ROTATIONS.get().pop(self.module, None)
        if rotation is None:
            return super().forward(*args, **kwargs)
        (x,) = args
        if not rotation.fuses_norm:
            return rotation.apply(super().forward(x), None)
        return rotation.apply(x, self.module)

    def fused(self, run: Operators, x: Tensor) -> Tensor:
        call = rms_norm(self.module, x, x.dtype)
        # Autocast's rules differ by device and release, so the stock layer is asked.
        weight = None if call.weight is None else call.weight.dtype
        autocast = "autocast" in run.block.features and autocast_dtype(x)
        key = (type(self.module), x.device.type, x.dtype, weight, autocast)
        if key not in _output_dtypes:
            _output_dtypes[key] = self.stock(x.new_ones(1, x.shape[-1])).dtype
        call.dtype = _output_dtypes[key]
        return run.apply(call)


class _SwiGluLayer(Fusion):
    operator, uses, quiet = "swiglu", ("swiglu",), True


class ProjectedSwiGlu(_SwiGluLayer):
    def fused(self, run: Operators, x: Tensor) -> Tensor:
        bypass(self.module.activation, "SiLU")
        require(x.numel(), "its input is empty")
        value, gate = self.module.proj(x).chunk(2, dim=-1)
        return run.apply(SwiGlu(input=value, gate=gate))


class SplitSwiGlu(_SwiGluLayer):
    def fused(self, run: Operators, x: Tensor) -> Tensor:
        bypass(self.module.gate_fn, "SiLU")
        require(x.numel() and x.shape[-1] % 2 == 0, "its input has no two halves")
        gate, value = x.chunk(2, dim=-1)
        return run.apply(SwiGlu(input=value, gate=gate))


class GatedFeedForward(_SwiGluLayer):
    def fused(self, run: Operators, x: Tensor) -> Any:
        require(x.numel(), "its input is empty")
        block = self.module
        return block.w2(run.apply(SwiGlu(gate=block.w1(x), input=block.w3(x))))
