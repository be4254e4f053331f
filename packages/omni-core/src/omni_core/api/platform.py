"""The platform contract: one kind of device, and the kernels for it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

import torch

from omni_core.api.kernel import Kernel
from omni_core.plugin import Host, OmniError
from omni_core.plugin.container import within_limits


class Platform:
    """Each method has a default built on torch's module for `device_type`."""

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
        return int(self._module.device_count()) if self._module.is_available() else 0

    def device(self) -> torch.device:
        """Where models are placed."""
        return torch.device(self.device_type)

    def architecture(self) -> str:
        """The name that `Limits.architectures` is matched against, such as "sm_90"."""
        return "generic"

    def memory(self) -> tuple[int, int]:
        """Free and total bytes on the current device. On a CPU, a container's limit counts."""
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
        """A new stream. Work is queued on it inside `with`, which may be entered again."""
        return _Stream(self._module)

    def event(self) -> Any:
        """Marks the work queued so far on the current stream. The event's `wait()` makes the then
        current stream wait for that work, and its `synchronize()` makes the host wait."""
        event = self._module.Event()
        event.record()
        return event

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """The host tensor, in memory from which the device can copy without blocking."""
        return tensor if self.device_type == "cpu" else tensor.pin_memory()

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Records the work. Returns what replays it, and the output that each replay overwrites."""
        if not hasattr(self._module, self.graph_class or ""):
            raise OmniError(f"torch {torch.__version__} has no graphs for {self.device_type}")
        module = self._module
        graph, current = getattr(module, self.graph_class or "")(), module.current_stream()
        try:
            with module.graph(graph, stream=module.Stream(), **self.graph_options):
                output = work()
        finally:
            module.set_stream(current)  # torch stays on the capture's stream if it fails.
        return graph.replay, output

    def kernels(self) -> Sequence[Kernel]:
        """Best first, unless the backend's defaults give an order. The core puts its reference
        kernels after them. Listing them must not need the device."""
        return ()

    def kernel_memory(self) -> tuple[int, int]:
        """Bytes that kernels keep between calls (packed weights and scratch), and their cap."""
        return 0, 0

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device_type)


class _Stream(AbstractContextManager[Any]):
    def __init__(self, module: Any) -> None:
        self._module, self._stream = module, module.Stream()
        self._entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> Any:
        self._entered.append(self._module.stream(self._stream))
        self._entered[-1].__enter__()
        return self._stream

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)
