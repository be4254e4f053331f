"""Reads and sets which attention function a model of transformers or diffusers calls."""

import inspect
import re
import sys
from functools import cache
from typing import Any

from torch import Tensor, nn


def attention_implementation(config: object) -> str | None:
    """Returns the name of the attention function that a transformers config selects."""
    return getattr(config, "_attn_implementation", None)


def set_attention_implementation(config: Any, name: str) -> None:
    """Selects an attention function for this config alone.

    The public setter would also switch sub-configs, whose models may not be ready for it.
    """
    config._attn_implementation_internal = name


def swap_attention_implementation(config: Any, name: str | None) -> str | None:
    """Selects an attention function for a config and its sub-configs. Returns the previous one."""
    previous: str | None = config._attn_implementation
    config._attn_implementation = name
    return previous


@cache
def defers_to_attention_interface(module_class: type[nn.Module]) -> bool:
    """Returns whether the class would call an attention function registered under a new name.

    It is False for a model that tests the implementation's name: a new name could change its masks.
    """
    try:
        forward_source = inspect.getsource(module_class.forward)
        file_source = inspect.getsource(sys.modules[module_class.__module__])
    except (OSError, TypeError, KeyError):
        return False
    tests_the_name = re.search(r"""["']sdpa["']""", file_source)
    return "ALL_ATTENTION_FUNCTIONS" in forward_source and not tests_the_name


def dispatches_to_sdpa(processor: Any) -> bool:
    """Returns whether a processor of diffusers is set to call torch's attention, on one rank."""
    backend = processor._attention_backend or _backend_registry()._active_backend
    return bool(backend == "native") and processor._parallel_config is None


@cache
def _backend_registry() -> Any:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return _AttentionBackendRegistry


def dispatch_attention(processor: Any, query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Attends on the backend, and across the ranks, that a processor of diffusers is set to."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    return dispatch_attention_fn(
        query,
        key,
        value,
        backend=processor._attention_backend,
        parallel_config=processor._parallel_config,
    )
