"""Lets `omni bench host-time` launch the kernels with no GPU, to time the host's share.

The wrappers and all of Triton's Python run as they would for an H100, and each kernel is compiled
for one. Only the launcher's last call, into C and the GPU's driver, does nothing.
"""

from types import SimpleNamespace
from typing import Any

import omni_triton
from omni_core.api import Kernel, OmniError

_SHARED_BYTES = 227 * 1024
_MAX_THREADS = 1024


def kernels() -> list[Kernel]:
    """Returns kernels that leave their outputs unwritten, or raises ImportError without Triton.

    It replaces Triton's driver for good, so it needs a process of its own.
    """
    import triton

    if triton.knobs.runtime.interpret:
        raise OmniError("Triton's interpreter has no launcher. Unset TRITON_INTERPRET.")
    triton.runtime.driver.set_active(_driver())
    return omni_triton.kernels(["sm_90"], stages=lambda: 3)


def _driver() -> SimpleNamespace:
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaLauncher

    class Launcher(CudaLauncher):  # type: ignore[misc]
        """Is called as Triton's own is, but builds no C extension."""

        def __init__(self, source: Any, metadata: Any) -> None:
            self.__dict__.update(metadata._asdict())
            self.gsan_enabled = False
            self.arg_annotations = self.kernel_signature = None
            self.launch = lambda *arguments: None

    target, handle = GPUTarget("cuda", 90, 32), object()
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        launcher_cls=Launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": _SHARED_BYTES},
            # The module and the function, then registers, spills and the most threads.
            load_binary=lambda *arguments: (handle, handle, 0, 0, _MAX_THREADS),
            unload_module=lambda module: None,
        ),
    )
