"""Restates diffusers' commonest attention processor, so that no function mode need watch it.

Under a mode, every torch call of an attention module passes through Python once more, which nearly
doubles the host's time for a UNet. Any call that is not restated still runs under one.
"""

from functools import cache
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from omni_core.integrations.fusions import base
from omni_core.integrations.patch import is_patch_entry
from omni_core.integrations.sdpa import AttentionScope
from omni_core.internals.torch_modules import children_of, is_hooked
from omni_core.kernels.attention import AttentionRequest

_NORMS = frozenset({"spatial_norm", "group_norm", "norm_cross", "norm_q", "norm_k"})


def may_restate(scope: AttentionScope, processor_name: str) -> bool:
    """Returns whether a module would run the very code that our tests compare with, on one rank."""
    processor_class = type(scope.module.processor)
    return (
        base.DIFFUSERS_IS_TESTED
        and scope.across_ranks is None
        and processor_class.__name__ == processor_name
        and _are_from_diffusers(scope.stock_forward, processor_class.__call__)
        # Some programs put another library's attention in the place of torch's.
        and type(functional.scaled_dot_product_attention) is BuiltinFunctionType
    )


@cache
def _are_from_diffusers(*functions: Any) -> bool:
    """A wrapper may have copied a function's `__module__`, but not its globals."""
    modules = (getattr(function, "__globals__", {}).get("__name__", "") for function in functions)
    return all(module.startswith("diffusers.") for module in modules)


def is_token_batch(x: object) -> bool:
    """Returns whether something is a plain tensor of [batch, tokens, width], and not empty."""
    return type(x) is Tensor and x.ndim == 3 and not x.is_nested and x.numel() > 0


def attend_unmasked(scope: AttentionScope, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attends over [batch, tokens, heads, dim], and returns [batch, tokens, heads * dim]."""
    output = scope.attend_on_kernel(AttentionRequest(query, key, value))
    if output is None:
        by_head = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        output = functional.scaled_dot_product_attention(*by_head).transpose(1, 2)
    output = output.flatten(2)
    return output if output.dtype is query.dtype else output.to(query.dtype)


def project_output(to_out: nn.ModuleList, attended: Tensor) -> Any:
    """Runs an attention module's last projection, and its dropout unless that would do nothing."""
    layers = children_of(to_out)
    output, dropout = layers["0"](attended), layers["1"]
    is_idle = type(dropout) is nn.Dropout and not dropout.training
    return output if is_idle and not is_hooked(dropout, is_patch_entry) else dropout(output)


class TokenAttention(AttentionScope):
    """Runs diffusers' `Attention` as `AttnProcessor2_0` does, where it has no mask and no norm.

    It calls each layer as the processor would, so their hooks and LoRAs apply.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._restated(*args, **kwargs)
        return super().forward(*args, **kwargs) if output is None else output

    def _restated(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Returns None, having done nothing, for a call that it does not cover."""
        block, x = self.module, hidden_states
        context = x if encoder_hidden_states is None else encoder_hidden_states
        layers = children_of(block)
        if not (
            attention_mask is None
            and not options
            and may_restate(self, "AttnProcessor2_0")
            and _NORMS.isdisjoint(layers)
            and is_token_batch(x)
            and (context is x or is_token_batch(context))
        ):
            return None
        query, key, value = layers["to_q"](x), layers["to_k"](context), layers["to_v"](context)
        shape = (context.shape[0], -1, block.heads, key.shape[-1] // block.heads)
        attended = attend_unmasked(self, query.view(shape), key.view(shape), value.view(shape))
        output = project_output(layers["to_out"], attended)
        if block.residual_connection:
            output = output + x
        return output if block.rescale_output_factor == 1 else output / block.rescale_output_factor
