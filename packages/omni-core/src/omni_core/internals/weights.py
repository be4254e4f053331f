"""The private names of torch through which omni reads a model's weights."""

from torch import Tensor, nn


def parameters_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Returns every parameter, tied ones too, named as it was before any `torch.compile`."""
    named = model.named_parameters(remove_duplicate=False)
    return {uncompiled_name(name): parameter for name, parameter in named}


def uncompiled_name(name: str) -> str:
    """Returns a dotted or flattened name, less the levels that `torch.compile` adds to it."""
    return name.replace("_orig_mod.", "").replace("_orig_mod_", "")
