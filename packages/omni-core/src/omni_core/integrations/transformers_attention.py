"""Routes transformers models through their attention interface, which is cheaper than a scope.

Our entry wraps the stock "sdpa" one, so masks, position bias and sliding windows still apply.
"""

import inspect
import re
import sys
from functools import cache
from typing import Any

import torch
from torch import nn

from omni_core.integrations.patch import ATTRIBUTE, Routing, patch_of
from omni_core.integrations.sdpa import AttentionScope

IMPLEMENTATION = "omni_sdpa"


class InterfaceAttention(AttentionScope):
    """Leaves the module's forward alone."""

    def install(self) -> None:
        _register()
        vars(self.module)[ATTRIBUTE] = self
        # The public setter would also switch sub-configs, whose models may not be ready for it.
        self.module.config._attn_implementation_internal = IMPLEMENTATION

    def refresh(self, routing: Routing) -> None:
        super().refresh(routing)
        if uses_interface(self.module):
            self.install()
        else:
            self.cannot_route("its attention implementation was changed after optimize()")

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register()  # An unpickled model names our entry.
        vars(self).update(state)


def uses_interface(module: nn.Module) -> bool:
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
    kind: Any = type(module)
    return implementation in ("sdpa", IMPLEMENTATION) and _defers_to_interface(kind)


@cache
def _defers_to_interface(kind: type[nn.Module]) -> bool:
    """False for a model that tests the implementation's name: a new name could change its masks."""
    try:
        looks_up = "ALL_ATTENTION_FUNCTIONS" in inspect.getsource(kind.forward)
        source = inspect.getsource(sys.modules[kind.__module__])
    except (OSError, TypeError, KeyError):
        return False
    return looks_up and not re.search(r"""["']sdpa["']""", source)


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    stock = AttentionInterface()["sdpa"]

    def attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = patch_of(module)
        if not isinstance(patch, InterfaceAttention):  # It only shares an optimized one's config.
            return stock(module, *args, **kwargs)
        if torch.compiler.is_compiling():
            return patch.rewriting(stock, module, *args, **kwargs)
        return patch.catching(stock, module, *args, **kwargs)

    AttentionInterface.register(IMPLEMENTATION, attention)
    # Without this, transformers builds no mask for the name, and padding is silently lost.
    AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
