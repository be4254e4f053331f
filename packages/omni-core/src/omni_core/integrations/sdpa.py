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
from omni_core.kernels.padding import PaddingOrigin


class AttentionAcrossRanks(Protocol):
    """Wraps the attention calls of a module whose keys are spread over several ranks."""

    def attend(
        self, index: int, attend_locally: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """Runs one of the module's calls, which `index` counts from 0.

        `attend_locally` takes the same arguments, and runs our kernels on this rank.
        """

    def finish(self, calls: int, arguments: Mapping[str, Any]) -> None:
        """Checks a forward that has ended, given its number of calls and its keyword arguments."""


class AttentionScope(Patch):
    """Runs a module's stock forward, and routes the attention calls that it makes.

    Catching them costs microseconds for every torch call, so only attention modules get this patch,
    and its subclasses restate the commonest processors.
    """

    operator = "attention"
    across_ranks: AttentionAcrossRanks | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_routed(self.stock, *args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        return self.trace_routed(self.stock, *args, **kwargs)

    def run_routed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function, and offers each attention call that it makes to our kernels."""
        with _EagerRouter(self, kwargs) as router:
            output = function(*args, **kwargs)
        if self.across_ranks is not None:
            self.across_ranks.finish(router.calls, kwargs)
        if not router.calls:
            self.cannot_route("it does not call scaled_dot_product_attention")
        return output

    def trace_routed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Does what `run_routed` does, while torch.compile traces the function."""
        if self.across_ranks is not None:
            raise InputError("A model that Ulysses divides cannot be compiled.")
        with _TracedRouter(self):
            return function(*args, **kwargs)

    def padding_source(self, arguments: Mapping[str, Any]) -> Tensor | None:
        """Returns the argument from which the module builds its key padding, if that is known."""
        return None

    def attend_on_kernel(self, call: AttentionRequest) -> Tensor | None:
        """Counts a call and runs it, or returns None if only the reference would take it.

        The model's own call of torch's attention is then the same thing, at no further cost.
        """
        selector, problem = self.routing.selector(call.query), call.problem()
        choice = selector.choose(problem, self.routing.attention)
        output = None
        if not choice.is_reference:
            output, choice = call.run(selector, self.routing.attention, problem)
        self.count(choice.route)
        return output

    def cannot_route(self, reason: str, count: bool = True) -> None:
        """Records why a call reaches no kernel. If the user named a kernel, that is an error.

        While torch.compile traces, pass `count=False`: counting would break its graph.
        """
        if self.routing.attention not in (None, "reference"):
            raise InputError(
                f"{type(self.module).__name__} cannot use the attention kernel "
                f"{self.routing.attention!r}: {reason}. Leave the kernel unnamed."
            )
        if count:
            self.not_routed(reason, "attention")


def routed_attention(patch: Patch, call: AttentionRequest) -> Tensor:
    """Runs attention on the kernel that the patch's routing chooses, and counts the call."""
    routing = patch.routing
    if torch.compiler.is_compiling():
        return custom_ops.attention(call, routing.platform, routing.attention)
    output, choice = call.run(routing.selector(call.query), routing.attention)
    patch.count(choice.route)
    return output


class _EagerRouter(TorchFunctionMode):
    """Sees every torch call in its scope, and routes and counts those that are attention."""

    def __init__(self, scope: AttentionScope, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.scope = scope
        self.arguments = arguments
        self.calls = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        self.calls += 1
        if self.scope.across_ranks is not None:
            return self.scope.across_ranks.attend(self.calls - 1, self._attend, *args, **kwargs)
        return self._attend(*args, **kwargs)

    def _attend(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            call = _request_from_sdpa(*args, **kwargs)
        except (InputError, TypeError) as reason:
            self.scope.cannot_route(str(reason))
            return functional.scaled_dot_product_attention(*args, **kwargs)
        if call.padding is not None:
            call.padding_origin = PaddingOrigin(
                self.scope, self.scope.padding_source(self.arguments)
            )
        output = self.scope.attend_on_kernel(call)
        if output is None:
            return functional.scaled_dot_product_attention(*args, **kwargs)
        return output.transpose(1, 2)


class _TracedRouter(TorchFunctionMode):
    """Routes attention under torch.compile. It keeps no state, so it needs no graph break."""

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
            call = _request_from_sdpa(*args, **kwargs)
        except InputError:
            self.scope.cannot_route("its call is not one that `attend` takes", count=False)
            return func(*args, **kwargs)
        if not custom_ops.applies(call.query, call.key, call.value, call.mask):
            self.scope.cannot_route("it is being exported or trained", count=False)
        elif routing.attention or routing.serves("attention", call.query):
            return routed_attention(self.scope, call).transpose(1, 2)
        return func(*args, **kwargs)


def with_four_dimensions(mask: Tensor) -> Tensor:
    """Returns an attention mask as [batch, heads, queries, keys], as torch would broadcast it."""
    return mask[(None,) * (4 - mask.dim())]


def _request_from_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AttentionRequest:
    """Translates the arguments of scaled_dot_product_attention.

    It raises for a call that `attend` cannot express, and for one that torch should reject.
    """
    if dropout_p:
        raise InputError("it uses dropout")
    if any(x.is_nested or x.dim() != 4 or not x.numel() for x in (query, key, value)):
        raise InputError("its tensors are empty, nested or not 4-D")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise InputError("it broadcasts over heads")
    if attn_mask is not None:
        if is_causal or type(attn_mask) not in (Tensor, torch.nn.Parameter):
            raise InputError("its mask is combined with a causal flag, or is not a plain tensor")
        attn_mask = with_four_dimensions(attn_mask)
    if is_causal and query.shape[2] != key.shape[2]:
        queries = query.shape[2]
        if queries > key.shape[2]:
            raise InputError("it is causal from the top left, with more queries than keys")
        key, value = key[:, :, :queries], value[:, :, :queries]  # torch aligns to the top left.
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return AttentionRequest(query, key, value, causal=is_causal, mask=attn_mask, scale=scale)
