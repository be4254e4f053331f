"""The linear operator: a matrix product, and the work around it that a kernel can fuse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from omni_core.api.weights import QuantizedWeight

Activation = Literal["gelu", "gelu_tanh", "silu", "swiglu"]


class Projection(NamedTuple):
    """The weight and bias of one linear layer."""

    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None


@dataclass(slots=True, kw_only=True)
class InputNorm:
    """An InputNorm replaces each row x of a `Linear`'s input by norm(x) * scale + shift.

    That covers a norm's own weight and bias, and a diffusion transformer's modulation.
    """

    epsilon: float
    centered: bool = False
    """Whether the mean is subtracted first, as in LayerNorm. Otherwise it is RMSNorm."""
    scale: Tensor | None = None
    """[samples, input features], as is `shift`."""
    shift: Tensor | None = None


@dataclass(slots=True, kw_only=True)
class Linear:
    """A Linear computes activation(norm(input) @ weight.T + bias) * gate + residual.

    The output has the input's dtype, and autocast has no effect. A problem's shape is (rows, input
    features, output features of all the weights). Any kernel takes `bias` and `residual`.

    The features of the fused work are "rms_norm", "layer_norm", "stacked", "gate" and the name of
    each activation. If the kernel for the bare product lacks one, the core does that part itself.

    A quantized weight has its format's feature, such as "int8_weight". With "bfloat16_weight" or
    "float16_weight" the input is float32, and the weight is widened exactly as it is read. With
    "mixed_formats" the stacked weights are not all stored alike, and with "mixed_with_plain" some
    of those are tensors.

    A tensor with a row for each sample is in float32 or the input's dtype. Its number of rows
    divides the input's, and each applies to that many neighbouring rows.
    """

    operator: ClassVar[str] = "linear"
    input: Tensor
    """[rows, input features]"""
    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None
    residual: Tensor | None = None
    norm: InputNorm | None = None
    stacked: Sequence[Projection] = ()
    """More layers that read the same input, such as K and V after Q. Their outputs follow."""
    activation: Activation | None = None
    """With "swiglu" there is one stacked layer, and the result is silu(first) * second."""
    gate: Tensor | None = None
    """[samples, output features]"""

    @property
    def projections(self) -> tuple[Projection, ...]:
        """Its own weight and bias, and then the stacked ones."""
        return (Projection(self.weight, self.bias), *self.stacked)

    @property
    def output_features(self) -> int:
        """The width of the output."""
        if self.activation == "swiglu":
            return self.weight.shape[0]
        return self.weight.shape[0] + sum(layer.weight.shape[0] for layer in self.stacked)
