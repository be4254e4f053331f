"""Changes the LoRAs that are fused into a model's weights, wherever those live."""

from collections.abc import Mapping

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.internals.torch_modules import parameters_by_name
from omni_core.weights.offload.strategies import changing_weights
from omni_core.weights.offload.weight import (
    Weight,
    WeightEdit,
    ordinary_tensors,
    tracked,
    weight_of,
)


def set_edits(
    components: Mapping[str, nn.Module],
    edits: Mapping[str, Mapping[str, WeightEdit]],
    apply: bool = True,
) -> None:
    """Replaces all of a model's LoRA edits by these, or fails and changes nothing.

    Args:
        edits: By component, and then by the name of a parameter.
        apply: If False, they take effect only when a strategy is next installed.
    """
    changes = _changes(components, edits)
    if not changes:
        return
    for weight in changes:
        weight.check_unchanged()
    earlier = {weight: weight.edit for weight in changes}
    with changing_weights(components):
        try:
            _assign(changes, apply)
        except BaseException:
            _assign(earlier, apply)
            raise


def _changes(
    components: Mapping[str, nn.Module], edits: Mapping[str, Mapping[str, WeightEdit]]
) -> dict[Weight, WeightEdit | None]:
    """Returns the new edit of each of this rank's weights that gets one, or loses one."""
    changes: dict[Weight, WeightEdit | None] = {}
    for component_name, component_edits in edits.items():
        parameters = parameters_by_name(components[component_name])
        for name, edit in component_edits.items():
            if changes.setdefault(weight_of(parameters[name]), edit) is not edit:
                raise InputError(f"The LoRA edits the tied weight {name} twice. Keep one edit.")
    changes = {weight: edit for weight, edit in changes.items() if not weight.is_elsewhere}
    for component in components.values():
        for weight in tracked(component):
            if weight.edit is not None:
                changes.setdefault(weight, None)
    return changes


def _assign(edits: Mapping[Weight, WeightEdit | None], apply: bool) -> None:
    for group in {weight.group for weight in edits if weight.group}:
        group.evict()
    with ordinary_tensors():
        for weight, edit in edits.items():
            if weight.group:
                weight.edit = None if edit is None else edit.to(weight.group.device)
                weight.rest()
            else:
                weight.edit = edit
                if apply:
                    weight.settle(weight.parameter.device)
    torch.clear_autocast_cache()  # It would keep the earlier weights.
