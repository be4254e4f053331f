"""Describes what a call needs, and words why a kernel's declared limits do not cover it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from omni_core.api import AttentionShape, Kernel, Problem

_PLAIN = {Tensor, nn.Parameter}
_MASKS = {"bool_mask", "additive_mask"}
_INTERVALS = {"causal", "intervals"}
_EXPLANATIONS = {
    "gradients": "gradients (call the model under torch.no_grad())",
    "tracing": "tracing or tensor subclasses",
}


def outline(operator: str, first: Tensor, *others: Tensor | None) -> Problem:
    """A problem with no shape, and only the features that any operator can have."""
    found = tensor_features(first.dtype, (first, *others))
    device_type = "cpu" if first.is_cpu else first.device.type
    if forward_ad._current_level >= 0:
        found.add("gradients")
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        found.add("autocast")
    if (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or any(x is not None and x.is_neg() for x in (first, *others))  # Negated lazily.
    ):
        found.add("tracing")
    return Problem(operator, device_type, first.dtype, frozenset(found), None)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take this tensor."""
    kind = "cpu" if x.is_cpu else x.device.type
    casts = kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else x.dtype


def tensor_features(dtype: torch.dtype, tensors: Iterable[Tensor | None]) -> set[str]:
    found = set()
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if recording and tensor.requires_grad:
            found.add("gradients")
        if tensor.dtype is not dtype:
            found.add("mixed_dtypes")
        if type(tensor) not in _PLAIN:
            found.add("tracing")
    return found


def refusal(kernel: Kernel, problem: Problem, architecture: str) -> str | None:
    """A problem with no shape is judged on everything else."""
    limits = kernel.limits
    if reason := wrong_architecture(kernel, architecture):
        return reason
    if problem.dtype not in limits.dtypes:
        return f"the dtype is {_list([problem.dtype])}; it supports {_list(limits.dtypes)}"
    missing = problem.features.difference(limits.features)
    if "intervals" in limits.features:
        missing -= {"causal"}
    if missing:
        return f"it does not support {_list(_EXPLANATIONS.get(name, name) for name in missing)}"
    if limits.segments and all(problem.features & kind for kind in (_MASKS, _INTERVALS)):
        return "it takes a mask, or causal attention, but not both"
    if isinstance(problem.shape, AttentionShape):
        for size in (problem.shape.head_dim, problem.shape.value_dim):
            if size > limits.max_head_dim:
                return f"the head size is {size}; it supports up to {limits.max_head_dim}"
            if size % limits.head_dim_multiple:
                return f"the head size is {size}; it needs a multiple of {limits.head_dim_multiple}"
    return kernel.declines(problem) if kernel.declines and problem.shape else None


def wrong_architecture(kernel: Kernel, architecture: str) -> str | None:
    supported = kernel.limits.architectures
    if supported is None or architecture in supported:
        return None
    return f"the architecture is {architecture}; it supports {_list(supported)}"


def _list(values: Iterable[object]) -> str:
    return ", ".join(sorted(str(value).removeprefix("torch.") for value in values)) or "none"
