"""Offers the product of each linear layer, quantized or not, to the `linear` operator."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from omni_core.api import Linear, Problem, Projection
from omni_core.integrations.cast_weights import cast_once, wants_cast
from omni_core.integrations.patch import Patch, Routing, patch_of
from omni_core.internals.kernel_modes import is_any_autocast_enabled, without_function_modes
from omni_core.internals.torch_modules import weight_and_bias
from omni_core.kernels import custom_ops
from omni_core.kernels.limits import autocast_dtype
from omni_core.kernels.linear import linear_problem
from omni_core.kernels.selection import Route
from omni_core.weights.quantized.layers import QuantizedLinear

StandIn = Callable[[Tensor], Tensor]

STAND_INS: ContextVar[dict[nn.Module, StandIn]] = ContextVar("stand_ins", default={})  # noqa: B039
"""What a fusion wants each of some layers to do in place of its own product."""

_MAX_REMEMBERED_CALLS = 256
_CAST_ONCE = Route("weight_cast", "cast once", ())
_UNUSUAL = Route("linear", None, (("", "its input is empty, or unlike its weights"),))
_NO_CALL = (None, _UNUSUAL)


class LinearLayer(Patch):
    """Routes an `nn.Linear`. Under autocast, it runs on weights that an earlier call has cast."""

    operator = "linear"
    quiet = True

    def __init__(self, module: nn.Module, role: str, routing: Routing) -> None:
        super().__init__(module, role, routing)
        # Describing each call anew would keep an accelerator waiting. Neither record can make a
        # result wrong, since every call that does reach a kernel is described in full.
        self._left_to_torch: dict[object, Route] = {}
        self._fused_by_kernel: dict[object, bool] = {}
        self.last_left_to_torch: tuple[object, Route] = _NO_CALL
        """The shape, dtype and device of the latest input that no kernel took, and its route."""

    @property
    def entry(self) -> MethodType:
        return MethodType(_linear_entry, self)

    def refresh(self, routing: Routing) -> None:
        super().refresh(routing)
        self._left_to_torch.clear()
        self._fused_by_kernel.clear()
        self.last_left_to_torch = _NO_CALL

    def forward(self, input: Tensor) -> Any:
        with without_function_modes():  # An attention module runs under one of ours.
            stand_in = STAND_INS.get().get(self.module)
            if stand_in is not None:
                return stand_in(input)
            if type(input) is not Tensor or input.is_nested:
                self.not_routed("its input is not a plain tensor")
                outcome = None
            else:
                outcome = self._route(input)
        if outcome is None:
            return self.stock(input)
        return functional.linear(input, *outcome) if type(outcome) is tuple else outcome

    @property
    def has_unmerged_lora(self) -> bool:
        """Whether the layer adds anything to the product of its `projection`."""
        return False

    def projection(self, dtype: torch.dtype) -> Projection:
        """Returns the weight and the bias, for a product in this dtype."""
        return Projection(*weight_and_bias(self.module))

    def kernel_takes(self, x: Tensor, feature: str) -> bool:
        """Returns whether a kernel would take the product of this input, with a fused feature."""
        weight = weight_and_bias(self.module)[0]
        kind = (feature, x.shape, x.device, x.dtype, weight.dtype, vars(self.module).get("format"))
        is_taken = self._fused_by_kernel.get(kind)
        if is_taken is None:
            layer = self.projection(x.dtype)
            if not fits(x, layer):
                return False
            stored = layer.weight
            features = {feature} if isinstance(stored, Tensor) else {feature, stored.format.feature}
            shape = (x.numel() // x.shape[-1], x.shape[-1], stored.shape[0])
            problem = Problem("linear", x.device.type, x.dtype, frozenset(features), shape)
            is_taken = not self.routing.selector(x).choose(problem, None).is_reference
            _remember(self._fused_by_kernel, kind, is_taken)
        return is_taken

    def _route(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor | None] | None:
        """Returns a kernel's output, or else the weights for torch, or None for the stock ones."""
        weight, bias = weight_and_bias(self.module)
        dtype = autocast_dtype(input)
        if dtype is not weight.dtype and wants_cast(weight):
            weight, bias = self._cast(weight, bias)
        needs_gradients = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        kind = (input.shape, input.device, dtype, weight.dtype, needs_gradients)
        route = self._left_to_torch.get(kind)
        if route is not None:
            self.count(route)
            if not needs_gradients and input.dtype is dtype and route in self.routes:
                self.last_left_to_torch = (input.shape, dtype, input.device), route
            return weight, bias

        route, is_traced = _UNUSUAL, False
        if fits(input, Projection(weight, bias)):
            call = Linear(input=as_rows(input), weight=weight, bias=bias)
            selector, problem = self.routing.selector(input), linear_problem(call)
            choice = selector.choose(problem, None)
            if not choice.is_reference:
                output, choice = selector.run(problem, None, lambda kernel: call)
                self.count(choice.route)
                return output.view(*input.shape[:-1], -1)
            route, is_traced = choice.route, "tracing" in problem.features
        if not is_traced:  # Once a tracer has gone, a kernel may take the same call.
            _remember(self._left_to_torch, kind, route)
        self.count(route)
        return weight, bias

    def _cast(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns them as autocast would cast them, or unchanged if no copies can be kept."""
        platform = self.routing.selector(weight).platform
        cast = cast_once(weight, platform)
        if cast is weight:
            self.not_routed("memory is short, or the weights are mapped from a file", "weight_cast")
        else:
            self.count(_CAST_ONCE)
        return cast, None if bias is None else cast_once(bias, platform)


def _linear_entry(owner: Any, /, input: Tensor) -> Any:
    """Goes straight to torch's product, if the layer's last call of this kind went there.

    On a GPU that is true of every layer that is not quantized. A model has hundreds of them, so
    this is written to cost no more than the stock forward.
    """
    # `owner` is the module where accelerate has taken this function and bound it anew.
    patch = owner if isinstance(owner, Patch) else patch_of(owner)
    assert isinstance(patch, LinearLayer)
    module = patch.module
    if type(module).forward is not patch.stock_forward:
        return type(module).forward(module, input)
    if is_compiling():
        return patch.compiled(input)
    kind, route = patch.last_left_to_torch
    if (
        kind is not None
        and type(input) is Tensor
        and not (is_any_autocast_enabled() or STAND_INS.get() or input.is_nested)
        and (input.shape, input.dtype, input.device) == kind
    ):
        patch.routes[route] += 1
        return functional.linear(input, *weight_and_bias(module))
    return patch.forward(input)


_linear_entry.__name__ = "entry"  # pickle finds a bound method by its function's name.


class QuantizedLinearLayer(LinearLayer):
    """Routes a `QuantizedLinear`. What its unmerged LoRAs add goes in as the residual."""

    def __init__(self, module: nn.Module, role: str, routing: Routing) -> None:
        super().__init__(module, role, routing)
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        # A graph gets this as a tensor, so that blocks which are alike share their compiled code.
        self._handle = torch.tensor(id(self), device="cpu")
        _quantized_layers[id(self)] = self

    def compiled(self, input: Tensor) -> Any:
        """Puts the layer in the graph as one operator. The compiler would expand its weights."""
        if not custom_ops.applies(input, self.module.bias):
            return self.stock(input)
        is_autocast = torch.is_autocast_enabled(input.device.type)
        x = input.to(autocast_dtype(input))
        return _quantized_linear(x, self._handle, self.module.out_features, is_autocast)

    @property
    def has_unmerged_lora(self) -> bool:
        return self.module.lora is not None

    def projection(self, dtype: torch.dtype) -> Projection:
        bias = weight_and_bias(self.module)[1]
        if bias is not None and bias.dtype is not dtype and autocast_dtype(bias) is dtype:
            bias = bias.to(dtype)
        return Projection(self.module.quantized, bias)

    def _route(self, input: Tensor) -> Tensor | None:
        layer = self.projection(autocast_dtype(input))
        if not fits(input, layer):
            self.count(_UNUSUAL)
            return None

        def multiply(rows: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
            call = Linear(input=rows, weight=layer.weight, bias=bias, residual=residual)
            return self.routing.selector(input).run_linear(call, self.count)

        output: Tensor = self.module.with_lora(as_rows(input), layer.bias, multiply)
        return output.view(*input.shape[:-1], -1)


_quantized_layers: WeakValueDictionary[int, QuantizedLinearLayer] = WeakValueDictionary()


@torch.library.custom_op(
    "omni::quantized_linear", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _quantized_linear(x: Tensor, handle: Tensor, outputs: int, is_autocast: bool) -> Tensor:
    autocast = torch.autocast(x.device.type, x.dtype) if is_autocast else nullcontext()
    with torch.no_grad(), autocast:
        output: Tensor = _quantized_layers[int(handle)].forward(x)
    return output.contiguous()


@_quantized_linear.register_fake
def _(x: Tensor, handle: Tensor, outputs: int, is_autocast: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


def _remember(record: dict[object, Any], kind: object, decision: object) -> None:
    if len(record) >= _MAX_REMEMBERED_CALLS:
        record.clear()
    record[kind] = decision


def linear_patch(module: nn.Module) -> type[LinearLayer] | None:
    """Returns the patch for a linear layer. A subclass with a forward of its own has none."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return LinearLayer
    return QuantizedLinearLayer if forward is QuantizedLinear.forward else None


def fits(input: Tensor, layer: Projection, any_width: bool = False) -> bool:
    """Returns whether a kernel may trust this input and layer. torch handles or reports others."""
    weight, bias = layer
    if input.is_nested or input.layout is not torch.strided or not input.is_floating_point():
        return False
    dtype, device = autocast_dtype(input), input.device
    if isinstance(weight, Tensor) and (
        weight.dtype is not dtype or weight.layout is not torch.strided or weight.ndim != 2
    ):
        return False
    outputs, inputs = weight.shape
    if bias is not None and (bias.dtype, bias.shape, bias.device) != (dtype, (outputs,), device):
        return False
    has_rows = (any_width or input.shape[-1:] == (inputs,)) and input.numel() > 0
    return has_rows and outputs > 0 and weight.device == device


def as_rows(input: Tensor) -> Tensor:
    """Returns a layer's input as [rows, features], in the dtype that autocast would give it."""
    rows = input.reshape(-1, input.shape[-1])
    dtype = autocast_dtype(input)
    return rows if rows.dtype is dtype else rows.to(dtype)
