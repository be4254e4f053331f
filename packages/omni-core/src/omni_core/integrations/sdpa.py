"""Catches a model's calls to scaled_dot_product_attention, and offers them to our kernels."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from omni_core.api import InputError
from omni_core.integrations.patch import Patch
from omni_core.kernels import custom_ops
from omni_core.kernels.attention import AttentionRequest


class AcrossRanks(Protocol):
    """Stands around the calls of a module that has only some of its keys."""

    def attend(self, number: int, local: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        """Takes the module's nth call. `local` takes the same arguments, and runs our kernels."""

    def finish(self, calls: int, arguments: Mapping[str, Any]) -> None:
        """After the module's forward."""


class AttentionScope(Patch):
    """The catch costs microseconds for every torch call, so it covers attention modules only."""

    operator = "attention"
    across_ranks: AcrossRanks | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.catching(self.stock, *args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        return self.rewriting(self.stock, *args, **kwargs)

    def rewriting(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.across_ranks is not None:
            raise InputError("A model that Ulysses divides cannot be compiled.")
        with _Rewriter(self):
            return function(*args, **kwargs)

    def catching(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _Catcher(self) as catcher:
            output = function(*args, **kwargs)
        if self.across_ranks is not None:
            self.across_ranks.finish(catcher.caught, kwargs)
        if not catcher.caught:
            self.cannot_route("it does not call scaled_dot_product_attention")
        return output

    def cannot_route(self, reason: str, count: bool = True) -> None:
        if self.routing.attention not in (None, "reference"):
            raise InputError(
                f"{type(self.module).__name__} cannot use the attention kernel "
                f"{self.routing.attention!r}: {reason}. Leave the kernel unnamed."
            )
        if count:
            self.not_routed(reason, "attention")


def routed_attention(patch: Patch, call: AttentionRequest) -> Tensor:
    routing = patch.routing
    if torch.compiler.is_compiling():
        return custom_ops.attention(call, routing.platform, routing.attention)
    output, choice = call.run(routing.selector(call.query), routing.attention)
    patch.count(choice.route)
    return output


class _Catcher(TorchFunctionMode):
    def __init__(self, scope: AttentionScope) -> None:
        super().__init__()
        self.scope = scope
        self.caught = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs) if kwargs else func(*args)
        self.caught += 1
        if (across := self.scope.across_ranks) is not None:
            return across.attend(self.caught - 1, self._attend, *args, **kwargs or {})
        return self._attend(*args, **kwargs or {})

    def _attend(self, *args: Any, **kwargs: Any) -> Tensor:
        routing, func = self.scope.routing, functional.scaled_dot_product_attention
        try:
            call = _translate(*args, **kwargs)
        except (InputError, TypeError) as reason:
            self.scope.cannot_route(str(reason))
            return func(*args, **kwargs)
        problem = call.problem()
        choice = routing.selector(call.query).choose(problem, routing.attention)
        if choice.is_reference:  # The model's own call is the same thing, at no further cost.
            self.scope.count(choice.route)
            return func(*args, **kwargs)
        return routed_attention(self.scope, call).transpose(1, 2)


class _Rewriter(TorchFunctionMode):
    """What torch.compile traces instead. It keeps no state, so it needs no graph break."""

    def __init__(self, scope: AttentionScope) -> None:
        super().__init__()
        self.scope = scope

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # Older compilers cannot trace the method from here.
            return torch.unflatten(*args, **kwargs)
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        routing = self.scope.routing
        try:
            call = _translate(*args, **kwargs)
        except InputError:
            self.scope.cannot_route("its call is not one that `attend` takes", count=False)
            return func(*args, **kwargs)
        if not custom_ops.applies(call.query, call.key, call.value, call.mask):
            self.scope.cannot_route("it is being exported or trained", count=False)
        elif routing.attention or routing.serves("attention", call.query):
            return routed_attention(self.scope, call).transpose(1, 2)
        return func(*args, **kwargs)


def _translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AttentionRequest:
    """Raises for a call that `attend` cannot express, and for one that torch should reject."""
    if dropout_p:
        raise InputError("it uses dropout")
    if any(x.is_nested or x.dim() != 4 or not x.numel() for x in (query, key, value)):
        raise InputError("its tensors are empty, nested or not 4-D")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise InputError("it broadcasts over heads")
    if attn_mask is not None:
        if is_causal or type(attn_mask) not in (Tensor, torch.nn.Parameter):
            raise InputError("its mask is combined with a causal flag, or is not a plain tensor")
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())]
    if is_causal and (queries := query.shape[2]) != key.shape[2]:
        if queries > key.shape[2]:
            raise InputError("it is causal from the top left, with more queries than keys")
        key, value = key[:, :, :queries], value[:, :, :queries]  # torch aligns to the top left.
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return AttentionRequest(query, key, value, causal=is_causal, mask=attn_mask, scale=scale)
