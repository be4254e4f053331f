"""Changes the adapters in a model's weights, wherever those live."""

from collections.abc import Mapping

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.weights.offload.group import ordinary_tensors
from omni_core.weights.offload.structure import unwrapped
from omni_core.weights.offload.weight import Edit, Weight, tracked, weight_of


def set_edits(
    components: Mapping[str, nn.Module], edits: Mapping[str, Mapping[str, Edit]], apply: bool = True
) -> None:
    """All or nothing. Unless `apply` is set, they take effect when a strategy is next installed."""
    wanted: dict[Weight, Edit | None] = {}
    for home, own in edits.items():
        named = unwrapped(components[home]).named_parameters(remove_duplicate=False)
        parameters = {name.replace("_orig_mod.", ""): parameter for name, parameter in named}
        for name, edit in own.items():
            if wanted.setdefault(weight_of(parameters[name]), edit) is not edit:
                raise InputError(f"The LoRA edits the tied weight {name} twice. Keep one edit.")
    wanted = {weight: edit for weight, edit in wanted.items() if not weight.is_elsewhere}
    for component in components.values():
        wanted |= {w: None for w in tracked(component) if w.edit and w not in wanted}
    for weight in wanted:
        weight.check_unchanged()
    earlier = {weight: weight.edit for weight in wanted}
    try:
        _set(wanted, apply)
    except BaseException:
        _set(earlier, apply)
        raise


def _set(edits: Mapping[Weight, Edit | None], apply: bool) -> None:
    for group in {weight.group for weight in edits if weight.group}:
        group.evict()
    with ordinary_tensors():
        for weight, edit in edits.items():
            weight.edit = edit.to(weight.group.device) if edit and weight.group else edit
            if weight.group:
                weight.rest()
            elif apply:
                weight.settle(weight.parameter.device)
    torch.clear_autocast_cache()  # It would keep the earlier weights.
