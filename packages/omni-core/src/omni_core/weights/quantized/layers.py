"""The layers that take the place of a model's own where their matrix is quantized.

Their tensors are ordinary parameters, so whatever moves, counts or shares a model's weights does
the same for these. They are kept as integers, so that `model.to(dtype)` cannot round them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import InputError, Platform, QuantizedWeight
from omni_core.weights.memory.pages import release

_PREFIX = "quantized_"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

QuantizedProduct = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
"""Multiplies an input by a quantized matrix, and adds a bias and a residual if they are given."""


class QuantizedLayer(nn.Module):
    """The base of the layers that hold a `QuantizedWeight`.

    Its `weight` has no elements. Models read its dtype and device, and any use of its values fails.
    """

    weight: Tensor

    def _hold(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        placeholder = torch.empty(weight.shape[0], 0, dtype=dtype, device=weight.device)
        self.weight = nn.Parameter(placeholder, requires_grad=False)
        self._dtypes: dict[str, torch.dtype] = {}
        self.format_name = weight.format.name
        """What users call its format, whichever layout a platform gives it later."""
        self.set_quantized(weight)

    @property
    def quantized(self) -> QuantizedWeight:
        """The matrix, wherever its parameters are now."""
        tensors = {
            name: getattr(self, _PREFIX + name).view(dtype) for name, dtype in self._dtypes.items()
        }
        return QuantizedWeight(self.format, self._shape, tensors)

    def set_quantized(self, weight: QuantizedWeight) -> None:
        """Replaces the matrix, without copying its tensors."""
        for name in self._dtypes:
            delattr(self, _PREFIX + name)
        self.format = weight.format
        self._shape = weight.shape
        self._dtypes = {name: tensor.dtype for name, tensor in weight.tensors.items()}
        for name, tensor in weight.tensors.items():
            stored = tensor.view(_INTEGERS[tensor.itemsize])
            self.register_parameter(_PREFIX + name, nn.Parameter(stored, requires_grad=False))

    def share_quantized(self, other: "QuantizedLayer") -> None:
        """Takes another layer's very parameters, as a head does that is tied to its embedding."""
        self.set_quantized(other.quantized)
        for name in self._dtypes:
            setattr(self, _PREFIX + name, getattr(other, _PREFIX + name))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Refuses to give tensors that could be saved, since no loader could read them back."""
        if not (kwargs.get("keep_vars") or self.weight.is_meta):
            raise InputError(
                "A quantized model has no state_dict, so it cannot be saved. Keep the checkpoint "
                "that it came from, and load that in the same way next time."
            )
        return super().state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self._shape[0]}x{self._shape[1]}, {self.format.name}"


class QuantizedLinear(QuantizedLayer, nn.Linear):
    """A linear layer with a quantized matrix. Its own forward is the reference product."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would allocate the whole matrix.
        self.out_features, self.in_features = weight.shape
        self._hold(weight, dtype)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        self.lora: Any = None
        """The `LoraEdit` that stays unmerged on this layer, if there is one."""

    def forward(self, input: Tensor) -> Tensor:
        return self.with_lora(input, self.bias, self._reference_product)

    def with_lora(self, input: Tensor, bias: Tensor | None, multiply: QuantizedProduct) -> Tensor:
        """Returns the layer's output, given a way to multiply by its quantized matrix."""
        if self.lora is None:
            return multiply(input, bias, None)
        edit = self.lora
        if edit.device != input.device:
            edit = self.lora = edit.to(input.device)
        added: Tensor = edit.added_output(input)
        if edit.column_gains is not None:
            input = (input * edit.column_gains).to(input.dtype)
        if edit.row_gains is None:
            return multiply(input, bias, added)
        # The gains stay in float32, since they are near 1, where 16 bits would lose most of them.
        output = torch.addcmul(added, multiply(input, None, None), edit.row_gains)
        return (output if bias is None else output + bias).to(added.dtype)

    def _reference_product(
        self, input: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        output = self.quantized.multiply(input, bias)
        return output if residual is None else output + residual


class QuantizedEmbedding(QuantizedLayer):
    """An embedding with a quantized matrix, of which it expands only the rows that it is asked."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = weight.shape
        self._hold(weight, dtype)

    def forward(self, input: Tensor) -> Tensor:
        rows = self.quantized.dequantize(input.flatten().long())
        return rows.to(self.weight.dtype).view(*input.shape, self.embedding_dim)


def repack_layers(
    model: nn.Module, platform: Platform, only: Callable[[QuantizedLayer], bool] | None = None
) -> None:
    """Lays out each quantized matrix as the platform's kernels read it fastest.

    It is for weights that stay on the platform's device, which `only` may pick out. Tied layers
    stay tied.
    """
    layers_by_matrix: dict[int, list[QuantizedLayer]] = {}
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer) and (only is None or only(layer)):
            address = next(iter(layer.quantized.tensors.values())).data_ptr()
            layers_by_matrix.setdefault(address, []).append(layer)
    for first, *tied in layers_by_matrix.values():
        weight = first.quantized
        repacked = platform.repack(weight)
        if repacked is not weight:
            first.set_quantized(repacked)
            for layer in tied:
                layer.share_quantized(first)
            for tensor in weight.tensors.values():
                if tensor.is_cpu:
                    release(tensor)  # Other tensors may keep its file mapped.
