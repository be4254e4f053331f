"""Tells whether a pipeline runs code that is neither its libraries' nor omni's."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from omni_core.internals.torch_modules import forward_hooks

_KNOWN_PACKAGES = {
    *("omni_core", "diffusers", "transformers", "torch", "peft", "accelerate"),
    *("bitsandbytes", "torchao", "builtins"),
}


def runs_foreign_code(pipeline: Any) -> bool:
    """Returns whether a class, a hook or a replaced method in it comes from anywhere else."""
    return any(
        _is_foreign(code) for part in _parts_of(pipeline) for code in (type(part), *_code_on(part))
    )


def _parts_of(pipeline: Any) -> Iterator[Any]:
    from diffusers import ConfigMixin

    yield pipeline
    for value in vars(pipeline).values():
        if isinstance(value, nn.Module):
            yield from value.modules()
            yield from getattr(value, "attn_processors", {}).values()
        elif isinstance(value, ConfigMixin):
            yield value


def _code_on(part: Any) -> list[Any]:
    """Returns the functions that were set on an object, and a module's hooks and `forward`."""
    values = vars(part).values()
    code: list[Any] = [x for x in values if inspect.isroutine(x) or isinstance(x, partial)]
    if isinstance(part, nn.Module):
        code += [*forward_hooks(part), type(part).forward]
    return code


def _is_foreign(code: Any) -> bool:
    if isinstance(code, partial):
        return _is_foreign(code.func)
    if hasattr(code, "__wrapped__") and _is_foreign(code.__wrapped__):
        return True
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None)
    return (module or "builtins").partition(".")[0] not in _KNOWN_PACKAGES
