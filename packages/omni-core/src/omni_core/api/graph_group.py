"""Captures graphs with torch's module for a device, in groups that share their memory."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

_STREAMS_IN_TORCHS_POOL = 32

# A capture begins by synchronizing the device, which would break one that another stage has begun.
_capture_lock = threading.RLock()
_live_groups: "weakref.WeakSet[GraphGroup]" = weakref.WeakSet()
_joined_group: "ContextVar[GraphGroup | None]" = ContextVar("graph_group", default=None)


class GraphGroup:
    """A GraphGroup holds graphs that never run at the same time, and that can so share memory.

    A replay may overwrite the output of any graph in the group.

    The graphs are freed together, and no other group captures on their stream. cuBLAS keeps one
    workspace for each stream, and newer versions of torch free it with any graph that was captured
    there, although the others still use it (pytorch#193402).
    """

    def __init__(self) -> None:
        self._graphs: list[Any] = []
        self._streams: list[Any] = []
        self._shared_options: dict[str, Any] = {}
        """The stream and the memory pool of the last capture, unless it failed."""

    @property
    def has_graphs(self) -> bool:
        """Says whether any graph has been captured in it."""
        return bool(self._graphs)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Puts in this group the graphs that `Platform.capture` makes inside the block."""
        token = _joined_group.set(self)
        try:
            yield
        finally:
            _joined_group.reset(token)

    def _capture(
        self, module: Any, graph: Any, options: Mapping[str, object], work: Callable[[], Any]
    ) -> Any:
        shared, self._shared_options = self._shared_options, {}
        shared = shared or {"stream": self._take_stream(module)}
        with module.graph(graph, **shared, **options):
            output = work()
        self._graphs.append(graph)
        self._shared_options = {**shared, "pool": graph.pool()}
        return output

    def _take_stream(self, module: Any) -> Any:
        taken = [stream for group in _live_groups for stream in group._streams]
        for _ in range(_STREAMS_IN_TORCHS_POOL):
            stream = module.Stream()
            if stream not in taken:
                break
        self._streams.append(stream)
        _live_groups.add(self)
        return stream

    def _replay(self, graph: Any) -> None:
        graph.replay()


@contextmanager
def between_captures() -> Iterator[None]:
    """Holds every capture off, for work that would break one, such as synchronizing the device."""
    with _capture_lock:
        yield


def capture_graph(
    device: torch.device,
    module: Any,
    graph_class: Any,
    options: Mapping[str, object],
    work: Callable[[], Any],
) -> tuple[Callable[[], None], Any]:
    """Does the work of `Platform.capture`, in the group that was joined, or else in a new one."""
    group = _joined_group.get() or GraphGroup()
    graph = graph_class()
    with _capture_lock:
        earlier_stream = module.current_stream()
        try:
            output = group._capture(module, graph, options, work)
        except RuntimeError:
            # After a capture that the device rejects, torch 2.11 raises on every use of the
            # device's random generator until some capture has ended well (pytorch#171263).
            with suppress(RuntimeError):
                trivial_work = partial(torch.zeros, 1, device=device)
                GraphGroup()._capture(module, graph_class(), options, trivial_work)
            raise
        finally:
            module.set_stream(earlier_stream)  # torch stays on the capture's stream if it fails.
    return partial(group._replay, graph), output  # This keeps the whole group alive.
