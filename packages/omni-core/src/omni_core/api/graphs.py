"""Wrappers that replay a function's device work, and whose outputs outlive the next call."""

import copy
import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omni_core.api.graph_group import GraphGroup
from omni_core.api.platform import Platform
from omni_core.internals.torch_pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from omni_core.plugin.errors import OmniError, summarize

log = logging.getLogger("omni_core")

_MAX_GRAPHS = 4  # Each holds its inputs and its output.
_MAX_SIGNATURES = 256
_TOLERANCE = 1e-2
_COMPARABLE = Tensor | int | float | str | None


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles with `torch.compile`, so that an output stays valid after the next call.

    A mode, a backend or options may make torch reuse its output buffers, so then they are copied.
    """
    inner: Callable[..., Any] = torch.compile(function, **options)
    if not options.keys() & {"mode", "backend", "options"}:
        return inner

    def call(*args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        return output if torch.compiler.is_compiling() else _copy(output)

    return call


def is_capturing(device_type: str) -> bool:
    """Returns whether this thread's work on such a device is being captured as a graph."""
    ask = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


@dataclass(frozen=True)
class _Graph:
    inputs: list[Any]
    replay: Callable[[], None]
    output: Any

    def run(self, leaves: list[Any]) -> Any:
        """Replays the graph on these arguments, and returns a copy of its output."""
        for buffer, leaf in zip(self.inputs, leaves, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(leaf)
        self.replay()
        return _copy(self.output)


class Captured:
    """Calls `function`, and from the second call with the same shapes replays it as a graph.

    The function must be pure, and its arguments tensors or hashable. Other tensors that it reads
    must stay where they are; make a new wrapper if they move. It runs eagerly while gradients are
    on, beyond four graphs, and for good once a capture fails or gives another result.
    """

    def __init__(
        self, function: Callable[..., Any], platform: Platform, group: GraphGroup | None = None
    ) -> None:
        """Wrappers that are never called at the same time may share a `group`, and its memory."""
        self._group = group or GraphGroup()
        self.replays = 0
        self.failure: str | None = None
        """Why it no longer captures."""
        self._function = function
        self._platform = platform
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._must_run_eagerly():
            return self._function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        signature = (repr(structure), *map(_describe, leaves), *self._modes())
        devices = (x.device for x in leaves if isinstance(x, Tensor))
        index = next((device.index for device in devices if device.index is not None), None)
        on_device = nullcontext() if index is None else torch.accelerator.device_index(index)
        with self._lock, on_device:  # A graph has one set of buffers.
            graph = self._graphs.get(signature)
            if graph is not None:
                self.replays += 1
                return graph.run(leaves)
            output = self._function(*args, **kwargs)
            if signature not in self._seen:
                if len(self._seen) >= _MAX_SIGNATURES:
                    self._seen.clear()
                self._seen.add(signature)
            elif len(self._graphs) < _MAX_GRAPHS:
                try:
                    self._graphs[signature] = self._capture(leaves, structure, output)
                except RuntimeError as error:
                    self._stop_capturing(error)
            return output

    def _stop_capturing(self, error: RuntimeError) -> None:
        self.failure = summarize(error)
        self._graphs.clear()
        self._group = GraphGroup()  # The old one holds their memory.
        log.warning("Graph capture failed, so this runs eagerly: %s", self.failure)

    def _must_run_eagerly(self) -> bool:
        if torch.is_grad_enabled() or self.failure:
            return True
        return is_capturing(self._platform.device_type)

    def _modes(self) -> tuple[object, ...]:
        """Returns torch's modes that change what a graph records."""
        device_type = self._platform.device_type
        autocast_dtype = None
        if torch.is_autocast_enabled(device_type):
            autocast_dtype = torch.get_autocast_dtype(device_type)
        return autocast_dtype, torch.is_inference_mode_enabled()

    def _capture(self, leaves: list[Any], structure: Any, expected: Any) -> _Graph:
        for leaf in tree_leaves(expected):
            if not isinstance(leaf, _COMPARABLE):
                raise OmniError(f"it returns a {type(leaf).__name__}; return tuples or dicts")
        # Zeros, so that the comparison fails if the graph has kept a value of its first input.
        inputs = [torch.zeros_like(x) if isinstance(x, Tensor) else x for x in leaves]
        args, kwargs = tree_unflatten(inputs, structure)
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # The graph would outlive the cached weights.
        try:
            with self._group.joined():
                replay, output = self._platform.capture(lambda: self._function(*args, **kwargs))
        finally:
            torch.set_autocast_cache_enabled(was_caching)
        graph = _Graph(inputs, replay, output)
        replayed_leaves = tree_leaves(graph.run(leaves))
        for replayed, eager in zip(replayed_leaves, tree_leaves(expected), strict=True):
            if isinstance(eager, Tensor) and not _close(replayed, eager):
                raise OmniError("its replay differed from an eager call")
        return graph


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return type(leaf), leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    return type(leaf), leaf


def _close(replayed: Tensor, eager: Tensor) -> bool:
    return bool((replayed.float() - eager.float()).norm() <= _TOLERANCE * eager.float().norm())


def _copy(output: Any) -> Any:
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x), output)
