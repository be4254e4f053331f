"""Describes what a call needs, and words why a kernel's declared limits do not cover it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from omni_core.api import AttentionShape, Kernel, Limits, Problem
from omni_core.internals.kernel_modes import in_forward_autodiff, operations_are_recorded

_PLAIN_CLASSES = {Tensor, nn.Parameter}
_MASKS = {"bool_mask", "additive_mask"}
_INTERVALS = {"causal", "intervals"}
_EXPLANATIONS = {
    "gradients": "gradients (call the model under torch.no_grad())",
    "tracing": "tracing or tensor subclasses",
}


def general_problem(operator: str, first: Tensor, *others: Tensor | None) -> Problem:
    """Returns a problem with no shape, and only the features that any operator can have."""
    tensors = (first, *others)
    features = tensor_features(first.dtype, tensors)
    device_type = "cpu" if first.is_cpu else first.device.type
    if in_forward_autodiff():
        features.add("gradients")
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        features.add("autocast")
    if operations_are_recorded():
        features.add("tracing")
    for tensor in tensors:
        if tensor is not None and tensor.is_neg():  # Its memory still holds the other sign.
            features.add("tracing")
    return Problem(operator, device_type, first.dtype, frozenset(features), None)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype in which a matrix product would take this tensor."""
    device_type = "cpu" if x.is_cpu else x.device.type
    can_be_cast = device_type != "meta" and x.dtype != torch.float64
    if can_be_cast and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def tensor_features(dtype: torch.dtype, tensors: Iterable[Tensor | None]) -> set[str]:
    """Returns the features that a call in this dtype needs because of its tensors."""
    features = set()
    records_gradients = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if records_gradients and tensor.requires_grad:
            features.add("gradients")
        if tensor.dtype is not dtype:
            features.add("mixed_dtypes")
        if type(tensor) not in _PLAIN_CLASSES:
            features.add("tracing")
    return features


def refusal(kernel: Kernel, problem: Problem, architecture: str) -> str | None:
    """Returns why a kernel cannot take a problem, or None if it can.

    A problem with no shape is judged on everything else.
    """
    reason = wrong_architecture(kernel, architecture) or _beyond_limits(kernel.limits, problem)
    if reason is None and kernel.declines and problem.shape:
        return kernel.declines(problem)
    return reason


def wrong_architecture(kernel: Kernel, architecture: str) -> str | None:
    """Returns why a kernel does not run on this architecture, or None if it does."""
    supported = kernel.limits.architectures
    if supported is None or architecture in supported:
        return None
    return f"the architecture is {architecture}; it supports {_list(supported)}"


def _beyond_limits(limits: Limits, problem: Problem) -> str | None:
    if problem.dtype not in limits.dtypes:
        return f"the dtype is {_list([problem.dtype])}; it supports {_list(limits.dtypes)}"
    missing = problem.features.difference(limits.features)
    if "intervals" in limits.features:
        missing -= {"causal"}
    if missing:
        return f"it does not support {_list(_EXPLANATIONS.get(name, name) for name in missing)}"
    if problem.cache_layout not in (None, limits.cache_layout):
        return f"the KV cache is a {problem.cache_layout}; it takes a {limits.cache_layout}"
    if limits.segments and problem.features & _MASKS and problem.features & _INTERVALS:
        return "it takes a mask, or causal attention, but not both"
    if isinstance(problem.shape, AttentionShape):
        for size in (problem.shape.head_dim, problem.shape.value_dim):
            if size > limits.max_head_dim:
                return f"the head size is {size}; it supports up to {limits.max_head_dim}"
            if size % limits.head_dim_multiple:
                return f"the head size is {size}; it needs a multiple of {limits.head_dim_multiple}"
    return None


def _list(values: Iterable[object]) -> str:
    return ", ".join(sorted(str(value).removeprefix("torch.") for value in values)) or "none"
