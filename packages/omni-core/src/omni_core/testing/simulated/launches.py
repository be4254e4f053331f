"""Runs a function of host tensors as one launch on the simulated device."""

import copy
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from omni_core.internals.python_device import below_autograd, without_function_modes
from omni_core.internals.torch_pytree import tree_leaves
from omni_core.testing.simulated.counts import count_launch
from omni_core.testing.simulated.graphs import SimulatedGraph, this_thread
from omni_core.testing.simulated.memory import (
    DEVICE_TYPE,
    HOST,
    adopt,
    host_alias,
    is_on_device,
    rebind,
)


class Launch:
    """A Launch turns one call's device tensors into host aliases, and its results back again."""

    __slots__ = ("aliases", "name", "takes_host_scalars", "tensors")

    def __init__(self, name: str, takes_host_scalars: bool) -> None:
        self.name = name
        self.takes_host_scalars = takes_host_scalars
        self.tensors: list[Tensor] = []
        self.aliases: list[Tensor] = []

    def to_host(self, value: Any) -> Any:
        """Returns an argument with a host alias for each device tensor. It refuses any other."""
        if isinstance(value, Tensor):
            if is_on_device(value):
                alias = host_alias(value)
                self.tensors.append(value)
                self.aliases.append(alias)
                return alias
            if self.takes_host_scalars and value.is_cpu and value.dim() == 0:
                return value if this_thread.capturing is None else value.clone()
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{DEVICE_TYPE}:0 and {value.device}, in {self.name}."
            )
        kind = type(value)
        if kind in (int, float, bool) or value is None:
            return value
        if kind in (list, tuple):
            return kind(map(self.to_host, value))
        if kind is dict:
            return {key: self.to_host(item) for key, item in value.items()}
        if kind is torch.device:
            return HOST
        if kind is torch.Generator:
            raise RuntimeError(f"Expected a '{DEVICE_TYPE}' generator for {self.name}, not 'cpu'.")
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self.to_host, value))
        if is_dataclass(value) and not isinstance(value, type):
            return self._record_to_host(value)
        return value

    def to_device(self, value: Any) -> Any:
        """Returns a result on the device. An argument that it returned stays the same tensor."""
        if isinstance(value, Tensor):
            for tensor, alias in zip(self.tensors, self.aliases, strict=True):
                if value is alias:
                    is_resized = (tensor.shape, tensor.stride()) != (alias.shape, alias.stride())
                    return rebind(tensor, alias) if is_resized else tensor
            return adopt(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.to_device, value))
        return value

    def run(self, work: Callable[[], Any]) -> Any:
        """Runs the work on the aliases now, and returns its result on the device."""
        count_launch(self.name)
        return self.to_device(work())

    def record(self, graph: SimulatedGraph, work: Callable[[], Any], sample: Any) -> Any:
        """Adds the work to a graph. `sample` is a result with the right shapes and dtypes."""
        result = self.to_device(sample)
        outputs = {
            position: leaf
            for position, leaf in enumerate(tree_leaves(result))
            if isinstance(leaf, Tensor) and not any(leaf is tensor for tensor in self.tensors)
        }
        aliases = [(position, host_alias(output)) for position, output in outputs.items()]
        graph.record(self.name, work, [*self.tensors, *outputs.values()], aliases)
        return result

    def _record_to_host(self, record: Any) -> Any:
        changed = copy.copy(record)
        for field in fields(record):
            object.__setattr__(changed, field.name, self.to_host(getattr(record, field.name)))
        return changed


def as_kernel(
    function: Callable[..., Any],
    name: str | None = None,
    *,
    host_arguments: Collection[str] = (),
    sample: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Returns a kernel for the simulated device, made from a function of host tensors.

    A call is one launch, which a graph can record. It refuses a host tensor, except in the
    arguments that `host_arguments` names, whose values a graph keeps from its capture.

    A capture must learn the result's shapes, and must change no argument. So it calls `sample`
    with the same arguments if there is one, and otherwise the function, whose writes it undoes.
    """
    kernel_name = name or function.__name__
    parameters = list(signature(function).parameters) if host_arguments else []
    host_positions = [i for i, parameter in enumerate(parameters) if parameter in host_arguments]

    @wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        launch = Launch(kernel_name, takes_host_scalars=False)
        with without_function_modes(), below_autograd():
            host_args = [
                _kept_on_host(value, kernel_name) if i in host_positions else launch.to_host(value)
                for i, value in enumerate(args)
            ]
            host_kwargs = {
                key: _kept_on_host(value, key) if key in host_arguments else launch.to_host(value)
                for key, value in kwargs.items()
            }
            work = partial(function, *host_args, **host_kwargs)
            graph = this_thread.capturing
            if graph is None:
                return launch.run(work)
            if sample is not None:
                return launch.record(graph, work, sample(*host_args, **host_kwargs))
            return launch.record(graph, work, _without_effects(work, launch.aliases))

    return kernel


def _kept_on_host(value: Any, name: str) -> Any:
    if is_on_device(value):
        raise RuntimeError(f"Expected a host tensor for {name}, but found one on {value.device}.")
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _without_effects(work: Callable[[], Any], arguments: list[Tensor]) -> Any:
    """Runs the work, and then puts back whatever it wrote to its arguments."""
    storages = {id(storage): storage for storage in map(Tensor.untyped_storage, arguments)}
    saved = [(storage, storage.clone()) for storage in storages.values()]
    try:
        return work()
    finally:
        for storage, contents in saved:
            storage.copy_(contents)
