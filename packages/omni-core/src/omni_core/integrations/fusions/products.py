"""Lets a fusion put the work around a linear layer into the call that does its product.

Attention modules differ too much to restate. So their stock forward runs, while each projection
is stood in for: Q, K and V hand back parts of one product, and the output adds the residual.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from omni_core.api import InputNorm, Linear, OmniError, Projection
from omni_core.integrations.fusions.base import UnfusableError, require, require_plain
from omni_core.integrations.linear_layers import STAND_INS, LinearLayer, StandIn, fits
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.patch import is_patch_entry, patch_of
from omni_core.internals.torch_modules import is_compiled, is_hooked, weight_and_bias

_Output = TypeVar("_Output")

_IS_SUMMED = "_omni_is_summed"
_OBSTACLES = {
    "gradients": "gradients are on",
    "tracing": "it is being traced",
    "autocast": "under autocast, its products and the work around them differ in dtype",
}


def takes(layer: nn.Module, x: Tensor, feature: str) -> bool:
    """Returns whether a kernel would take this layer's product along with a fused feature.

    If none would, the block's own steps are faster than those that the core would take for it.
    """
    patch = patch_of(layer)
    return isinstance(patch, LinearLayer) and patch.kernel_takes(x, feature)


def projection_of(ops: OperatorRunner, layer: Any, x: Tensor) -> Projection:
    """Returns the weights of a layer whose product the fusion is about to do, in the dtype of `x`.

    It gives up on fusing unless calling the layer would do that product and nothing else.
    """
    for feature in ops.input_problem.features & _OBSTACLES.keys():
        raise UnfusableError(_OBSTACLES[feature])
    patch = patch_of(layer)
    if not isinstance(patch, LinearLayer) or patch.module is not layer:
        raise UnfusableError(f"it holds a {type(layer).__module__}.{type(layer).__name__}")
    is_ours = is_patch_entry(layer.forward) and not is_hooked(layer, ignoring=is_patch_entry)
    require(is_ours and patch.has_stock_class, "one of its layers has a hook")
    require(not is_compiled(layer), "one of its layers is compiled")
    require_plain(*weight_and_bias(layer))
    require(not patch.has_unmerged_lora, "one of its layers has an unmerged LoRA")
    projection = patch.projection(x.dtype)
    require(fits(x, projection, any_width=True), "its input is unlike its weights")
    return projection


def mark_summed(layer: nn.Module) -> None:
    """Notes that a layer's hook sums its output over ranks, which need not unfuse its block."""
    vars(layer)[_IS_SUMMED] = True


def last_layer_of(ops: OperatorRunner, layer: nn.Module, x: Tensor) -> Projection | nn.Module:
    """Returns the weights of the layer that ends a branch, or the layer if it must be called.

    A gate and a residual apply to the sum over ranks, so they cannot go into one rank's product.
    """
    return layer if _IS_SUMMED in vars(layer) else projection_of(ops, layer, x)


def product(
    ops: OperatorRunner,
    x: Tensor,
    layers: Sequence[Projection],
    *,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    **fused: Any,
) -> Tensor:
    """Runs stacked layers on [batch, tokens, width], with further `Linear` fields from `fused`.

    `gate` and `residual` broadcast to the output.
    """
    (weight, bias), *stacked = layers
    rows = x.reshape(-1, x.shape[-1])
    call = Linear(input=rows, weight=weight, bias=bias, stacked=stacked, **fused)
    # Kernels trust these sizes.
    if any(layer.weight.shape[1] != rows.shape[1] for layer in layers):
        raise OmniError(f"A linear layer of {weight.shape[1]} inputs was given {rows.shape[1]}.")
    shape = (*x.shape[:-1], call.output_features)
    if gate is not None:
        call.gate = by_sample(gate, shape)
    if residual is not None:
        call.residual = residual.expand(shape).reshape(len(rows), -1)
    return ops.linear(call).view(shape)


def by_sample(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns values that broadcast to [batch, tokens, width] as the fewest rows that can."""
    batch, tokens, width = shape
    expanded = values.expand(batch, tokens, width)
    if tokens == 1 or expanded.stride(1) == 0:
        return expanded[:, 0]
    return expanded.reshape(batch * tokens, width)


def project_together(
    ops: OperatorRunner, layers: Sequence[nn.Module], x: Tensor, norm: InputNorm | None = None
) -> dict[nn.Module, StandIn]:
    """Runs layers that read the same input in one call, and returns a stand-in for each."""
    projections = [projection_of(ops, layer, x) for layer in layers]
    widths = [projection.weight.shape[0] for projection in projections]
    parts = product(ops, x, projections, norm=norm).split(widths, dim=-1)

    def hand_back(part: Tensor, projection: Projection, input: Tensor) -> Tensor:
        if input is x:
            return part
        if norm is not None:
            raise OmniError("An attention module changed its input before projecting it.")
        return product(ops, input, [projection])

    return {
        layer: partial(hand_back, part, projection)
        for layer, part, projection in zip(layers, parts, projections, strict=True)
    }


def run_with(stand_ins: dict[nn.Module, StandIn], run: Callable[[], _Output]) -> _Output:
    """Calls a function in which these layers are stood in for."""
    token = STAND_INS.set(stand_ins)
    try:
        return run()
    finally:
        STAND_INS.reset(token)


def children_named(children: Mapping[str, Any], names: Sequence[str]) -> list[nn.Module]:
    """Returns these children of a module, and gives up on fusing if it lacks one."""
    layers = [children.get(name) for name in names]
    require(all(layer is not None for layer in layers), "its projections are not the usual ones")
    return [children[name] for name in names]
