"""Turns stacks that hold a DoRA into ordinary edits, by measuring the model's base weights.

DoRA gives each row or column of an adapted weight a trained norm. The gains that do so are worked
out here, once, so that offload, sharding and quantized layers need not compute any norm.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from omni_core.internals.torch_modules import parameters_by_name
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.lora.edit import LoraEdit
from omni_core.weights.lora.terms import Magnitude, Term
from omni_core.weights.offload.strategies import changing_weights
from omni_core.weights.offload.weight import is_elsewhere, ordinary_tensors, tracked, weight_of
from omni_core.weights.parts import Part, parts_of
from omni_core.weights.quantized.layers import QuantizedLinear
from omni_core.weights.sharded import ShardedGroup


class StackStep(NamedTuple):
    """A StackStep is what one adapter of a stack does to one parameter."""

    position: int
    """The adapter's place in the stack."""
    layer: str
    """Its file's name for the layer, which the parameters of a fused layer share."""
    term: Term
    magnitude: Magnitude | None
    blend: float = 1.0
    """How far the weight moves to the one that has the magnitude."""


class PendingEdit(NamedTuple):
    """A PendingEdit holds the steps of a parameter that a DoRA adapts, until it is measured."""

    steps: Sequence[StackStep]

    @property
    def nbytes(self) -> int:
        """About the size of the edit that it will become."""
        return LoraEdit.stack([step.term for step in self.steps]).nbytes


StackEdits = Mapping[str, Mapping[str, LoraEdit | PendingEdit]]
"""By component, and then by parameter."""


def is_pending(edits: StackEdits) -> bool:
    """Returns whether any of these edits needs the weights to be measured."""
    return any(isinstance(x, PendingEdit) for by_name in edits.values() for x in by_name.values())


def measured(
    edits: StackEdits, components: Mapping[str, nn.Module], tensor_ranks: RankGroup
) -> dict[str, dict[str, LoraEdit]]:
    """Returns the edits, with none pending. It changes no weight.

    If any is pending, every rank must call it, since a norm may cover several ranks' weights.
    """
    ready: dict[str, dict[str, LoraEdit]] = {}
    with ExitStack() as stack:
        if is_pending(edits):
            stack.enter_context(changing_weights(components))
            stack.enter_context(ordinary_tensors())
        for component, by_name in edits.items():
            ready[component] = {name: x for name, x in by_name.items() if isinstance(x, LoraEdit)}
            pending = {name: x for name, x in by_name.items() if isinstance(x, PendingEdit)}
            if pending:
                with _BaseWeights(components[component]) as weights:
                    ready[component] |= _measure(pending, weights, tensor_ranks)
    return ready


class _BaseWeights(ExitStack):
    """Reads a model's weights without their LoRAs, however they are stored."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.parameters = parameters_by_name(model)
        self.parts = parts_of(model)
        self._layers: dict[Tensor, nn.Module] = {
            parameter: layer
            for layer in model.modules()
            for parameter in layer.parameters(recurse=False)
        }
        self._gathered: ShardedGroup | None = None

    def copy_of(self, name: str) -> Tensor:
        """Returns a weight as a float32 matrix, which the caller may change."""
        parameter = self.parameters[name]
        layer = self._layers[parameter]
        group = self._gather(layer)
        if isinstance(layer, QuantizedLinear):
            return layer.quantized.dequantize().to(torch.float32, copy=True)
        weight = weight_of(parameter)
        base = weight.base if group is None else parameter.data
        device = weight.group.device if weight.group else parameter.device
        # The model computes with the base rounded to its own dtype.
        values = base.to(device, parameter.dtype).to(torch.float32, copy=True)
        weight.release()
        return values.reshape(len(values), -1)

    def _gather(self, layer: nn.Module) -> ShardedGroup | None:
        """Gathers a layer's block, if it is sharded, and keeps it until another is needed."""
        groups = (weight.group for weight in tracked(layer))
        group = next((group for group in groups if isinstance(group, ShardedGroup)), None)
        if group is not None and group is not self._gathered:
            self.close()
            self.enter_context(group.loaded_without_edits())
            self._gathered = group
        return group


def _measure(
    pending: Mapping[str, PendingEdit], weights: _BaseWeights, tensor_ranks: RankGroup
) -> dict[str, LoraEdit]:
    """Applies a model's steps in the stack's order, each to the result of those before it."""
    steps_by_layer: dict[tuple[int, str], list[tuple[str, StackStep]]] = defaultdict(list)
    edits = {}
    for name, edit in pending.items():
        if is_elsewhere(weights.parameters[name]):
            continue
        edits[name] = LoraEdit.stack([])
        for step in edit.steps:
            steps_by_layer[step.position, step.layer].append((name, step))
    for key in sorted(steps_by_layer):
        doras = []
        for name, step in steps_by_layer[key]:
            if step.magnitude is None:
                edits[name] = edits[name].plus([step.term])
                continue
            matrix = weights.copy_of(name)
            edits[name].plus([step.term]).apply(matrix)
            dim, norms = step.magnitude.dim, step.magnitude.norms
            squares = matrix.square_().sum(dim=1 - dim).cpu()
            squares = squares.view(len(norms), -1).sum(dim=1)  # A kernel has several columns.
            squares = _over_ranks(squares, weights.parts.get(name), dim, tensor_ranks)
            doras.append(_MeasuredStep(name, step, step.magnitude, squares))
        for name, step, magnitude, squares in doras:
            if magnitude.dim == 1:  # An input's norm covers every parameter of a fused layer.
                squares = torch.stack([dora.squares for dora in doras]).sum(dim=0)
            edits[name] = _with_magnitude(edits[name], step, magnitude, squares)
    return edits


class _MeasuredStep(NamedTuple):
    parameter: str
    step: StackStep
    magnitude: Magnitude
    squares: Tensor
    """The squared norms of the parameter, once the step's term is added."""


def _over_ranks(squares: Tensor, part: Part | None, dim: int, ranks: RankGroup) -> Tensor:
    """Returns the sums of squares of a whole parameter, given those of this rank's part."""
    if part is None or part.dim == dim:
        return squares
    gathered = ranks.all_gather_values([part.shape[part.dim], squares.tolist()])
    # Ranks hold copies of a head where there are fewer heads than ranks.
    copies = torch.tensor([size for size, _ in gathered]).sum() / part.whole_shape[part.dim]
    return torch.tensor([values for _, values in gathered], dtype=squares.dtype).sum(dim=0) / copies


def _with_magnitude(
    edit: LoraEdit, step: StackStep, magnitude: Magnitude, squares: Tensor
) -> LoraEdit:
    """Returns the edit that makes `(1 - blend) * W + gains * (W + term)` of the edit's result W."""
    # A row of zeros has no direction, and stays as it is.
    gains = torch.where(squares > 0, step.blend * magnitude.norms / squares.sqrt(), step.blend)
    gains = gains.repeat_interleave(step.term.shape[magnitude.dim] // len(gains))
    rescaled = edit.times(1 - step.blend + gains, magnitude.dim)
    return rescaled.plus([step.term.times(gains, magnitude.dim)])
