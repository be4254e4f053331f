"""Offers the product of each linear layer, quantized or not, to the `linear` operator."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import Linear, Projection
from omni_core.integrations.cast_weights import cast_once, wants_cast
from omni_core.integrations.patch import Patch, Routing
from omni_core.internals.torch_modules import weight_and_bias
from omni_core.kernels.limits import autocast_dtype
from omni_core.kernels.linear import linear_problem
from omni_core.kernels.selection import Route
from omni_core.weights.quantized.layers import QuantizedLinear

_MAX_REMEMBERED_CALLS = 256
_CAST_ONCE = Route("weight_cast", "cast once", ())
_UNUSUAL = Route(
    "linear", None, (("", "its input is empty, or unlike its weights in type or size"),)
)


class LinearLayer(Patch):
    """Routes an `nn.Linear`. Under autocast, it runs on weights that an earlier call has cast."""

    operator = "linear"
    quiet = True

    def __init__(self, module: nn.Module, role: str, routing: Routing) -> None:
        super().__init__(module, role, routing)
        self._left_to_torch: dict[object, Route] = {}
        """The kinds of call that no kernel took. Asking again would hold up an accelerator."""

    def refresh(self, routing: Routing) -> None:
        super().refresh(routing)
        self._left_to_torch.clear()

    def forward(self, input: Tensor) -> Any:
        if type(input) is not Tensor or input.is_nested:
            self.not_routed("its input is not a plain tensor")
            return self.stock(input)
        weight, bias = weight_and_bias(self.module)
        dtype = autocast_dtype(input)
        if dtype is not weight.dtype:
            weight, bias = self._cast(weight, bias)
        needs_gradients = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        kind = (input.shape, input.device, dtype, weight.dtype, needs_gradients)
        route = self._left_to_torch.get(kind)
        if route is not None:
            self.count(route)
        elif (output := self._offer(input, Projection(weight, bias), kind)) is not None:
            return output
        return functional.linear(input, weight, bias)

    def projection(self, dtype: torch.dtype) -> Projection:
        """Returns the weight and the bias, for a product in this dtype."""
        weight, bias = weight_and_bias(self.module)
        if dtype is not weight.dtype:
            weight, bias = self._cast(weight, bias)
        return Projection(weight, bias)

    def _cast(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns them as autocast would cast them, or unchanged if no copies can be kept."""
        if not wants_cast(weight):
            return weight, bias
        platform = self.routing.selector(weight).platform
        cast = cast_once(weight, platform)
        if cast is weight:
            self.not_routed("memory is short, or the weights are mapped from a file", "weight_cast")
        else:
            self.count(_CAST_ONCE)
        return cast, None if bias is None else cast_once(bias, platform)

    def _offer(self, input: Tensor, layer: Projection, kind: object) -> Tensor | None:
        """Returns the output of the best kernel, or None if torch is to run."""
        if not fits(input, layer):
            self._leave_to_torch(kind, _UNUSUAL)
            return None
        call = Linear(input=as_rows(input), weight=layer.weight, bias=layer.bias)
        selector = self.routing.selector(input)
        problem = linear_problem(call)
        choice = selector.choose(problem, None)
        if not choice.is_reference:
            output, choice = selector.run(problem, None, lambda kernel: call)
            self.count(choice.route)
            return output.view(*input.shape[:-1], -1)
        if "tracing" in problem.features:  # Once the tracer has gone, a kernel may take the call.
            self.count(choice.route)
        else:
            self._leave_to_torch(kind, choice.route)
        return None

    def _leave_to_torch(self, kind: object, route: Route) -> None:
        if len(self._left_to_torch) >= _MAX_REMEMBERED_CALLS:
            self._left_to_torch.clear()
        self._left_to_torch[kind] = route
        self.count(route)


class QuantizedLinearLayer(LinearLayer):
    """Routes a `QuantizedLinear`. What its unmerged LoRAs add goes in as the residual."""

    def forward(self, input: Tensor) -> Any:
        layer = self.projection(autocast_dtype(input))
        if not fits(input, layer):
            self.count(_UNUSUAL)
            return self.stock(input)
        rows = as_rows(input)
        update = self.module.lora_update(rows)
        call = Linear(input=rows, weight=layer.weight, bias=layer.bias, residual=update)
        output = self.routing.selector(input).run_linear(call, self.count)
        return output.view(*input.shape[:-1], -1)

    def projection(self, dtype: torch.dtype) -> Projection:
        bias = weight_and_bias(self.module)[1]
        if bias is not None and autocast_dtype(bias) is dtype:
            bias = bias.to(dtype)
        return Projection(self.module.quantized, bias)


def linear_patch(module: nn.Module) -> type[LinearLayer] | None:
    """Returns the patch for a linear layer. A subclass with a forward of its own has none."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return LinearLayer
    return QuantizedLinearLayer if forward is QuantizedLinear.forward else None


def fits(input: Tensor, layer: Projection) -> bool:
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
    has_rows = input.shape[-1:] == (inputs,) and input.numel() > 0
    return has_rows and outputs > 0 and weight.device == device


def as_rows(input: Tensor) -> Tensor:
    """Returns a layer's input as [rows, features], in the dtype that autocast would give it."""
    rows = input.reshape(-1, input.shape[-1])
    dtype = autocast_dtype(input)
    return rows if rows.dtype is dtype else rows.to(dtype)
