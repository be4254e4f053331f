"""Gives a stock model that has no weights the tensors of a file, with quantized layers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from omni_core.api import InputError, QuantizedWeight
from omni_core.checkpoints.quantized.stored import StoredTensor
from omni_core.internals.tensor_plans import copy_packing
from omni_core.weights.quantized.layers import QuantizedEmbedding, QuantizedLayer, QuantizedLinear


class ScaledQuantizedEmbedding(QuantizedEmbedding):
    """A quantized embedding that multiplies its rows by a constant, as Gemma's does."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, embed_scale: Tensor) -> None:
        super().__init__(weight, dtype)
        self.embed_scale: Tensor
        self.register_buffer("embed_scale", embed_scale, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale.to(self.weight.dtype)


def check_fit(model: nn.Module, tensors: Mapping[str, StoredTensor], problem: str) -> None:
    """Refuses tensors that are not exactly the model's. `problem` has a `{}` for the cause."""
    targets = model.state_dict(keep_vars=True)
    missing = [names[0] for names in _tied_names(model) if tensors.keys().isdisjoint(names)]
    surplus = sorted(tensors.keys() - targets.keys())
    cause = None
    if missing:
        cause = f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}"
    elif surplus:
        cause = f"the model has no place for {len(surplus)} of its tensors, such as {surplus[0]}"
    else:
        for name, stored in tensors.items():
            if stored.shape != targets[name].shape:
                needed = list(targets[name].shape)
                cause = f"its {name} has the shape {list(stored.shape)}, and must have {needed}"
                break
    if cause:
        raise InputError(problem.replace("{}", cause))


def fill(model: nn.Module, tensors: Mapping[str, StoredTensor], on_meta: bool = False) -> None:
    """Gives a model the tensors that `check_fit` has accepted, each in the dtype that it has there.

    With `on_meta` nothing is read, and the model gets only the layers, for planning.
    """
    targets = model.state_dict(keep_vars=True)
    for names in _sharing_names(model, tensors, on_meta):
        stored = next(tensors[name] for name in names if name in tensors)
        target = targets[names[0]]
        makers = [_quantized_layer_maker(model, name) for name in names]
        if stored.format is not None and all(makers):
            weight = _meta_weight(stored) if on_meta else stored.read()
            assert isinstance(weight, QuantizedWeight)
            first, *tied = layers = [make(weight) for make in makers if make]
            for layer in tied:
                layer.share_quantized(first)
            for name, layer in zip(names, layers, strict=True):
                model.set_submodule(name.removesuffix(".weight"), layer)
        elif not on_meta:
            values = stored.values().to(target.dtype).contiguous()
            if isinstance(target, nn.Parameter):
                values = nn.Parameter(values, requires_grad=False)
            for name in names:
                module_name, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(module_name), attribute, values)


def _tied_names(model: nn.Module) -> list[list[str]]:
    """Returns all the names of each of the model's tensors. A tied one has several."""
    names: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def _sharing_names(
    model: nn.Module, tensors: Mapping[str, StoredTensor], on_meta: bool
) -> Iterator[list[str]]:
    """Yields the names that get one tensor. A tied head that the file stores apart is untied."""
    for names in _tied_names(model):
        first, *others = [name for name in names if name in tensors]
        apart = [name for name in others if not _is_copy(tensors[name], tensors[first], on_meta)]
        yield [name for name in names if name not in apart]
        yield from ([name] for name in apart)


def _is_copy(one: StoredTensor, other: StoredTensor, on_meta: bool) -> bool:
    if (one.format, one.dtype) != (other.format, other.dtype):
        return False
    return on_meta or all(map(torch.equal, _bytes_of(one), _bytes_of(other)))


def _bytes_of(stored: StoredTensor) -> list[Tensor]:
    read = stored.read()
    tensors = [read] if isinstance(read, Tensor) else read.tensors.values()
    return [tensor.flatten().view(torch.uint8) for tensor in tensors]


def _quantized_layer_maker(
    model: nn.Module, name: str
) -> Callable[[QuantizedWeight], QuantizedLayer] | None:
    """Returns what makes the layer for a tensor, or None if the model needs its plain values."""
    module_name, _, attribute = name.rpartition(".")
    layer = model.get_submodule(module_name)
    if attribute != "weight":
        return None
    if isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward:
        return partial(_quantized_linear, layer)
    if type(layer) is nn.Embedding and layer.max_norm is None:
        return lambda weight: QuantizedEmbedding(weight, layer.weight.dtype)
    scale = getattr(layer, "embed_scale", None)
    is_scaled = type(layer).__name__.endswith("ScaledWordEmbedding")
    if isinstance(layer, nn.Embedding) and is_scaled and isinstance(scale, Tensor):
        return partial(ScaledQuantizedEmbedding, dtype=layer.weight.dtype, embed_scale=scale)
    return None


def _quantized_linear(original: nn.Linear, weight: QuantizedWeight) -> QuantizedLinear:
    layer = QuantizedLinear(weight, original.bias, original.weight.dtype)
    copy_packing(original, layer)  # Tensor parallelism cuts the layer after this.
    return layer


def _meta_weight(stored: StoredTensor) -> QuantizedWeight:
    assert stored.format is not None
    outputs, inputs = stored.shape
    tensors = {
        name: torch.empty(shape, dtype=dtype, device="meta")
        for name, (dtype, shape) in stored.format.layout(outputs, inputs).items()
    }
    return QuantizedWeight(stored.format, (outputs, inputs), tensors)
