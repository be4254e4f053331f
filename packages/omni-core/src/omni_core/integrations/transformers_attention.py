"""Routes transformers models through their attention interface.

That is cheaper than an `AttentionScope`, which watches a module's whole forward. Our entry wraps
the stock "sdpa" one, so masks, position bias and sliding windows still apply.
"""

from functools import cache
from typing import Any

import torch
from torch import nn

from omni_core.integrations.patch import Routing, patch_of
from omni_core.integrations.sdpa import AttentionScope
from omni_core.internals.attention_interface import (
    attention_implementation,
    defers_to_attention_interface,
    set_attention_implementation,
)

ROUTED_SDPA = "omni_sdpa"
"""The name of our entry in transformers' attention interface."""


class InterfaceAttention(AttentionScope):
    """Routes a module's attention by selecting our entry in its config. Its forward stays stock."""

    def install(self) -> None:
        _register_with_transformers()
        self.attach()
        set_attention_implementation(self.module.config, ROUTED_SDPA)

    def refresh(self, routing: Routing) -> None:
        super().refresh(routing)
        if uses_interface(self.module):
            self.install()
        else:
            self.cannot_route("its attention implementation was changed after optimize()")

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register_with_transformers()  # An unpickled model names our entry.
        vars(self).update(state)


def uses_interface(module: Any) -> bool:
    """Returns whether an attention module can be routed through transformers' interface."""
    if attention_implementation(getattr(module, "config", None)) not in ("sdpa", ROUTED_SDPA):
        return False
    module_class: Any = type(module)
    return defers_to_attention_interface(module_class)


@cache
def _register_with_transformers() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    stock = AttentionInterface()["sdpa"]

    def attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = patch_of(module)
        if not isinstance(patch, InterfaceAttention):  # It only shares an optimized one's config.
            return stock(module, *args, **kwargs)
        if torch.compiler.is_compiling():
            return patch.trace_routed(stock, module, *args, **kwargs)
        return patch.run_routed(stock, module, *args, **kwargs)

    AttentionInterface.register(ROUTED_SDPA, attention)
    # Without this, transformers builds no mask for the name, and padding is silently lost.
    AttentionMaskInterface.register(ROUTED_SDPA, AttentionMaskInterface()["sdpa"])
