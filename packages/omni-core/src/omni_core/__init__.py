"""omni runs stock diffusers and transformers models, faster, on whatever hardware is present."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omni_core.checkpoints.load import load_quantized
    from omni_core.integrations.explain import explain
    from omni_core.integrations.optimize import optimize
    from omni_core.kernels.attend import attend
    from omni_core.runtime.async_omni import AsyncOmni
    from omni_core.runtime.executors.base import StageAsleepError, StillBusyError, WakeError
    from omni_core.runtime.omni import Omni
    from omni_core.server.embedded import serve

__all__ = [
    "AsyncOmni",
    "Omni",
    "StageAsleepError",
    "StillBusyError",
    "WakeError",
    "attend",
    "explain",
    "load_quantized",
    "optimize",
    "serve",
]

# Loaded on first use, so that the command line and backend records start without torch.
_MODULE_OF_NAME = {
    "AsyncOmni": "runtime.async_omni",
    "Omni": "runtime.omni",
    "StageAsleepError": "runtime.executors.base",
    "StillBusyError": "runtime.executors.base",
    "WakeError": "runtime.executors.base",
    "attend": "kernels.attend",
    "explain": "integrations.explain",
    "load_quantized": "checkpoints.load",
    "optimize": "integrations.optimize",
    "serve": "server.embedded",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF_NAME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
