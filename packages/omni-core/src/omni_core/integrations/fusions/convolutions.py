"""Routes the convolution layers that no fused block has taken over."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import Convolution
from omni_core.integrations.fusions.base import Fusion, conv2d, require, require_batch
from omni_core.integrations.operators import OperatorRunner
from omni_core.internals.torch_modules import has_custom_convolution
from omni_core.internals.torch_tensors import suggest_memory_format

HISTORY_FRAMES = 2
"""How many earlier frames a causal convolution reads, with a kernel of 3 in time."""


class LoneConvolution(Fusion):
    """Routes a convolution outside any fused block, or inside one that had to run unfused."""

    def describe(self, x: Tensor) -> Convolution:
        """Returns the call that the layer would make. It takes the stock forward's arguments."""
        return conv2d(self.module, x)

    def fused(self, ops: OperatorRunner, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        call = self.describe(x, *args, **kwargs)
        if ops.leaves_to_torch(call):
            if self.role == "conv_in" and x.ndim == 4:
                # The fused blocks want channels-last, and the input is smaller than the output.
                x = x.contiguous(memory_format=torch.channels_last)
            output: Tensor = self.stock(x, *args, **kwargs)
            return output.contiguous() if self.role == "conv_out" else output
        output = ops.convolve(call)
        # Fused blocks pass channels-last tensors along. Any other caller gets torch's layout.
        if self.role in ("conv_in", "time_conv"):
            return output
        layouts = {suggest_memory_format(x), suggest_memory_format(call.weight)}
        if self.role == "conv_out" or layouts == {torch.contiguous_format}:
            return output.contiguous()
        return output


class PrepaddedConvolution(LoneConvolution):
    """Routes a 3x3x3 Conv3d whose caller pads it in time, so that its first frames are history."""

    @staticmethod
    def fits(layer: nn.Conv3d) -> bool:
        """Returns whether a Conv3d is a plain 3x3x3 one, with no padding of its own in time."""
        return (
            layer.kernel_size == (3, 3, 3)
            and layer.stride == (1, 1, 1)
            and layer.dilation == (1, 1, 1)
            and layer.groups == 1
            and layer.padding[0] == 0
        )

    def describe(self, x: Tensor) -> Convolution:
        layer = self.module
        require_batch(x, layer.weight)
        require(
            self.fits(layer) and not has_custom_convolution(layer) and x.shape[2] > HISTORY_FRAMES,
            "its convolution or its input is unusual",
        )
        _, rows, columns = layer.padding
        padding = (columns, columns, rows, rows)
        if layer.padding_mode != "zeros":
            x = functional.pad(x, (*padding, 0, 0), layer.padding_mode)
            padding = (0, 0, 0, 0)
        return Convolution(
            input=x[:, :, HISTORY_FRAMES:],
            history=x[:, :, :HISTORY_FRAMES],
            weight=layer.weight,
            bias=layer.bias,
            padding=padding,
        )
