"""The platform contract: one kind of device, and the kernels for it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import metadata
from types import MappingProxyType
from typing import Any

import torch

from omni_core.api.decoding import DecodingSizes
from omni_core.api.graph_group import capture_graph
from omni_core.api.kernel import Kernel
from omni_core.api.weights import QuantizedWeight
from omni_core.plugin import Default, Host, OmniError
from omni_core.plugin.container import within_limits
from omni_core.plugin.errors import summarize

log = logging.getLogger("omni_core")

OFFLOAD_GROUP = "omni.offload"

# A step of 256 tokens takes under a second on a CPU, which is how long a cancellation waits. Each
# row of padding would cost as much as a real one there, so every batch size has its own graph.
_ON_A_CPU = DecodingSizes(
    max_num_seqs=16, max_num_batched_tokens=256, cache_bytes=2**30, graph_batch_sizes=range(1, 33)
)
# An accelerator's decode step is bound by reading the weights, so rows of padding are nearly free.
_ON_AN_ACCELERATOR = DecodingSizes(
    max_num_seqs=64,
    max_num_batched_tokens=2048,
    cache_bytes=None,
    graph_batch_sizes=(1, 2, 4, 8, 16, 32, 48, 64, 96, 128),
)


class Platform:
    """A Platform gives the core one kind of device, with its kernels and offload strategies.

    Each method has a default, built on torch's module for `device_type`.
    """

    device_type: str
    graph_class: str | None = None
    """The name of that module's graph class, if it has one."""
    graph_options: Mapping[str, object] = MappingProxyType({})
    """Keywords for that module's `graph` context."""

    def confirm(self) -> None:
        """Raises, with the remedy, unless this process can use the device that the probe saw."""
        if self.device_count() == 0:
            raise OmniError(f"torch sees no {self.device_type} device; check the driver")

    def device_count(self) -> int:
        """Returns how many devices this process can use."""
        return int(self._module.device_count()) if self._module.is_available() else 0

    def device(self) -> torch.device:
        """Returns the device on which models are placed."""
        return torch.device(self.device_type)

    def architecture(self) -> str:
        """Returns the name that `Limits.architectures` is matched against, such as "sm_90"."""
        return "generic"

    def default_dtype(self) -> Default | None:
        """Returns the dtype for this device, if the one in the backend's `defaults` does not suit.

        It is asked in the process that runs a stage, so each worker follows its own device.
        """
        return None

    def check_dtype(self, dtype: torch.dtype) -> str | None:
        """Returns a warning for whoever runs a model in this dtype here, if one is due.

        Raises:
            InputError: The device cannot compute in it.
        """
        return None

    def memory(self) -> tuple[int, int]:
        """Returns the device's free and total bytes. On a CPU, a container's limit counts."""
        if self.device_type == "cpu":
            import psutil

            host = psutil.virtual_memory()
            return within_limits(Host(), host.available, host.total)
        free, total = self._module.mem_get_info()
        return free, total

    def synchronize(self) -> None:
        """Waits for the work queued on the current device."""
        self._module.synchronize()

    def stream(self) -> AbstractContextManager[Any]:
        """Returns a new stream. Work is queued on it inside `with`, which may be entered again."""
        return _ReusableStream(self._module)

    def event(self) -> Any:
        """Returns an event that marks the work queued so far on the current stream.

        Its `wait()` makes the then current stream wait for that work, and its `synchronize()`
        makes the host wait.
        """
        event = self._module.Event()
        event.record()
        return event

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the host tensor, in memory from which the device can copy without blocking."""
        return tensor if self.device_type == "cpu" else tensor.pin_memory()

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a small host tensor on the device, without waiting for the device's queue."""
        return self.pin(tensor).to(self.device(), non_blocking=True)

    def decoding_sizes(self) -> DecodingSizes:
        """Returns the sizes that suit the embedded text engine. It must not need the device."""
        return _ON_A_CPU if self.device_type == "cpu" else _ON_AN_ACCELERATOR

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Records the work. Returns what replays it, and the output that each replay overwrites."""
        module = self._module
        graph_class = getattr(module, self.graph_class or "", None)
        if graph_class is None:
            raise OmniError(f"torch {torch.__version__} has no graphs for {self.device_type}")
        return capture_graph(self.device(), module, graph_class, self.graph_options, work)

    def kernels(self) -> Sequence[Kernel]:
        """Returns the backend's kernels, best first unless its defaults give an order.

        The core puts its reference kernels after them. Listing them must not need the device.
        """
        return ()

    def repack(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Returns the same matrix in the layout that this platform's kernels read fastest.

        That may be a `WeightFormat` of the backend's own, which must dequantize to the same values.
        The core calls this once for a weight that stays on the device, and drops the original.
        Offloaded weights reach the kernels as they were stored.
        """
        return weight

    def read_through(self, tensor: torch.Tensor) -> None:
        """Reads a contiguous tensor as fast as the device can, and returns when it has.

        Benchmarks time this, since no decode step can be faster than reading its weights.
        """
        tensor.sum()
        self.synchronize()

    def kernel_memory(self) -> tuple[int, int]:
        """Returns the bytes of packed weights and scratch that kernels keep, and their cap."""
        return 0, 0

    def offload_strategies(self) -> Mapping[str, type[Any]]:
        """Returns the `OffloadStrategy` classes that `offload` can name on this platform.

        The default has omni's "module" and "layer". To add one, or to replace one of those, return
        `{**super().offload_strategies(), "mine": Mine}`. Listing them must not need the device.
        """
        return _installed_offload_strategies()

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device_type)


@cache
def _installed_offload_strategies() -> Mapping[str, type[Any]]:
    """Loads the entry points of `OFFLOAD_GROUP`. A broken one is left out, with a warning."""

    def is_omnis(entry: metadata.EntryPoint) -> bool:
        return entry.dist is not None and entry.dist.name == "omni-core"

    strategies = {}
    # omni's come last, so that only a platform can replace one of them.
    for entry in sorted(metadata.entry_points(group=OFFLOAD_GROUP), key=is_omnis):
        try:
            strategies[entry.name] = entry.load()
        except (Exception, SystemExit) as error:
            log.warning("The offload strategy %r is not usable: %s.", entry.name, summarize(error))
    return MappingProxyType(dict(sorted(strategies.items())))


class _ReusableStream(AbstractContextManager[Any]):
    """Makes one stream the current one, each time that it is entered."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._stream = module.Stream()
        self._entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> Any:
        self._entered.append(self._module.stream(self._stream))
        self._entered[-1].__enter__()
        return self._stream

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)
