"""Fuses the residual branches of a transformer block, each into the products that it holds.

A block's fusion describes each `Branch`, and gives it to `attend` or to `feed_forward`. A branch
that cannot be fused calls its modules instead, and `explain` gives the reason.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import InputNorm, OmniError, Projection, SwiGlu
from omni_core.api.linear import Activation
from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions.base import UnfusableError, bypass, bypass_dropout, require
from omni_core.integrations.fusions.products import (
    by_sample,
    children_named,
    last_layer_of,
    product,
    project_together,
    projection_of,
    run_with,
    takes,
)
from omni_core.integrations.fusions.rotary import rms_norm_shape
from omni_core.integrations.fusions.transformer_blocks import add_scaled
from omni_core.integrations.linear_layers import StandIn
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.patch import is_patch_entry
from omni_core.internals.diffusers_models import gates_with_silu
from omni_core.internals.torch_modules import children_of, is_compiled, is_hooked

_QKV = ("to_q", "to_k", "to_v")
_TEXT_QKV = ("add_q_proj", "add_k_proj", "add_v_proj")
_OTHER_NORMS = ("spatial_norm", "group_norm", "norm_cross")
_GATED_ACTIVATIONS: dict[str, Activation] = {"GEGLU": "gelu", "SwiGLU": "silu"}


@dataclass(slots=True)
class Branch:
    """A Branch computes x + gate * f(norm(x) * scale + shift), for some module f.

    `x` is [batch, tokens, width], and the other tensors broadcast to that.
    """

    x: Tensor
    norm: Any = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    gate: Tensor | None = None
    adds_residual: bool = True
    """If False, its output is only that of f."""
    in_float32: bool = False
    """Whether the block does the work around f in float32, and rounds to the dtype of `x`."""

    def input(self, ops: OperatorRunner) -> Tensor:
        """Returns the input of f, without fusing."""
        x = self.x.float() if self.in_float32 else self.x
        if self.norm is not None:
            x = self.norm(x)
        if self.scale is not None and self.shift is not None:
            return add_scaled(ops, self.shift, x, self.scale, self._dtype)
        if self.scale is not None:
            x = x * self.scale
        return x.type_as(self.x) if self.in_float32 else x

    def output(self, ops: OperatorRunner, update: Tensor) -> Tensor:
        """Returns the branch's output, given that of f, without fusing."""
        if not self.adds_residual:
            return update
        if self.gate is None:
            return self.x + update
        return add_scaled(ops, self.x, update, self.gate, self._dtype)

    def input_norm(self) -> InputNorm | None:
        """Returns the norm and the modulation, as work for the first product to do."""
        layer, x = self.norm, self.x
        for values in (self.scale, self.shift, self.gate):
            fits = values is None or _broadcasts_to(values, x)
            require(fits, "its modulation has more samples or tokens than its input")
        if layer is not None:
            bypass(layer, "LayerNorm", "FP32LayerNorm", "RMSNorm", "Identity")
        if layer is None or isinstance(layer, nn.Identity):
            require(self.scale is None and self.shift is None, "it modulates without a norm")
            return None
        centered = isinstance(layer, nn.LayerNorm)
        normalized_shape = layer.normalized_shape if centered else rms_norm_shape(layer)
        require(tuple(normalized_shape) == x.shape[-1:], "its input does not fit its norm")
        weight, bias = layer.weight, layer.bias if centered else None
        tensors = (weight, bias, self.scale, self.shift, self.gate)
        dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
        require(self.in_float32 or dtypes <= {x.dtype}, "its norms differ from it in dtype")

        scale, shift = weight, bias
        if self.scale is not None:
            scale = self.scale if weight is None else weight.float() * self.scale
            shift = None if bias is None else bias.float() * self.scale
        if self.shift is not None:
            shift = self.shift if shift is None else shift + self.shift
        return InputNorm(
            epsilon=layer.eps,
            centered=centered,
            scale=None if scale is None else by_sample(scale, x.shape),
            shift=None if shift is None else by_sample(shift, x.shape),
        )

    def last_product(
        self, ops: OperatorRunner, layer: Projection | nn.Module, hidden: Tensor
    ) -> Tensor:
        """Returns the branch's output, given the input of the layer that ends f."""
        if isinstance(layer, nn.Module):
            return self.output(ops, layer(hidden))
        if not self.adds_residual:
            return product(ops, hidden, [layer])
        return product(ops, hidden, [layer], gate=self.gate, residual=self.x)

    @property
    def _dtype(self) -> torch.dtype | None:
        return self.x.dtype if self.in_float32 else None


def attend(
    ops: OperatorRunner,
    attention: Any,
    processors: Collection[str],
    branches: Sequence[Branch],
    run: Callable[..., Any],
    context: Tensor | None = None,
) -> list[Any]:
    """Returns the output of each branch that goes through one of diffusers' attention modules.

    Args:
        processors: The processors that are known to give their input only to the projections, and
            to return what the output projections give.
        branches: The main tokens' branch, and then any for the text tokens of joint attention.
        run: Calls the module, given an input for each branch.
        context: What the keys and values are made from, in cross-attention.
    """
    stand_ins = None
    outputs: Any
    if _has_kernel(children_of(attention).get("to_q"), branches[0].x, "stacked"):
        try:
            _require_plain_attention(attention, processors)
            stand_ins = _attention_stand_ins(ops, attention, branches, context)
        except UnfusableError as reason:
            _report(ops, reason)
    if stand_ins is None:
        outputs = run(*(branch.input(ops) for branch in branches))
    else:
        outputs = _run_with_all(stand_ins, partial(run, *(branch.x for branch in branches)))
    outputs = [*outputs] if len(branches) > 1 else [outputs]
    for index, branch in enumerate(branches):
        if stand_ins is None or _last_layers(attention)[index] not in stand_ins:
            outputs[index] = branch.output(ops, outputs[index])
    return list(outputs)


def _last_layers(attention: Any) -> tuple[Any, Any]:
    """Returns the output projections of the main tokens and of the text's. Either may be None."""
    children = children_of(attention)
    to_out, *_ = children.get("to_out") or [None]
    return to_out, children.get("to_add_out")


def _run_with_all(stand_ins: dict[nn.Module, StandIn], run: Callable[[], Any]) -> Any:
    """Runs attention, and refuses its output if some of the fused work was never done."""
    unused = set(stand_ins)

    def use(layer: nn.Module, input: Tensor) -> Tensor:
        unused.discard(layer)
        return stand_ins[layer](input)

    outputs = run_with({layer: partial(use, layer) for layer in stand_ins}, run)
    if unused:
        raise OmniError("An attention module skipped a projection that held fused work.")
    return outputs


def _require_plain_attention(attention: Any, processors: Collection[str]) -> None:
    processor_class = type(attention.processor)
    if table_name(processor_class) not in processors:
        raise UnfusableError(f"its attention processor is {processor_class.__name__}")
    require(type(attention).__module__.startswith("diffusers."), "its attention is not stock")
    require(not is_hooked(attention, ignoring=is_patch_entry), "its attention has a hook")
    require(not is_compiled(attention), "its attention is compiled")
    settings, children = vars(attention), children_of(attention)
    require(not settings.get("fused_projections"), "diffusers has joined its projections")
    is_plain = (
        not any(children.get(name) for name in _OTHER_NORMS)
        and not settings.get("residual_connection")
        and settings.get("rescale_output_factor", 1) == 1
    )
    require(is_plain, "its attention has norms or a residual of its own")


def _attention_stand_ins(
    ops: OperatorRunner, attention: Any, branches: Sequence[Branch], context: Tensor | None
) -> dict[nn.Module, StandIn]:
    children = children_of(attention)
    to_out, *dropouts = children.get("to_out") or [None]
    for dropout in dropouts:
        bypass_dropout(dropout)
    streams = zip(branches, (_QKV, _TEXT_QKV), _last_layers(attention), strict=False)

    stand_ins: dict[nn.Module, StandIn] = {}
    inputs: list[tuple[list[nn.Module], Tensor, InputNorm | None]] = []
    for branch, names, last_layer in streams:
        layers = children_named(children, names)
        inputs.append((layers if context is None else layers[:1], branch.x, branch.input_norm()))
        # With projections for a picture's tokens too, the processor first divides the context.
        if context is not None and children.get("add_k_proj") is None:
            inputs.append((layers[1:], context, None))
        if branch.adds_residual:
            if last_layer is None:
                raise UnfusableError("its projections are not the usual ones")
            last = last_layer_of(ops, last_layer, branch.x)
            if isinstance(last, Projection):
                stand_ins[last_layer] = partial(branch.last_product, ops, last)
    present = [layer for layers, _, _ in inputs for layer in layers]
    present += [layer for layer in (to_out, children.get("to_add_out")) if layer is not None]
    require(len(set(present)) == len(present), "it uses one layer for two projections")
    for layers, x, _ in inputs:  # Every reason to give up is found before any product is made.
        require(x.ndim == 3, "its input is not a batch of tokens")
        for layer in layers:
            projection_of(ops, layer, x)
    for layers, x, norm in inputs:
        stand_ins |= project_together(ops, layers, x, norm)
    return stand_ins


def feed_forward(ops: OperatorRunner, module: Any, branch: Branch) -> Tensor:
    """Returns the output of a branch that goes through one of diffusers' `FeedForward`s."""
    if fuses_feed_forward(module, branch.x):
        try:
            return fused_feed_forward(ops, bypass(module, "FeedForward"), branch)
        except UnfusableError as reason:
            _report(ops, reason)
    return branch.output(ops, module(branch.input(ops)))


def fuses_feed_forward(module: Any, x: Tensor) -> bool:
    """Returns whether a kernel would take an activation along with the module's first product."""
    children = children_of(module)
    if "net" in children:
        children = children_of(children_of(children["net"])["0"])
    return _has_kernel(children.get("proj", children.get("w1")), x, "silu")


def fused_feed_forward(ops: OperatorRunner, module: Any, branch: Branch) -> Tensor:
    """Does a `FeedForward`'s work without calling it, or gives up before it has done any."""
    x, norm = branch.x, branch.input_norm()
    if gates_with_silu(module):
        gate, value = projection_of(ops, module.w1, x), projection_of(ops, module.w3, x)
        last = last_layer_of(ops, module.w2, x)
        hidden = product(ops, x, [gate, value], norm=norm, activation="swiglu")
        return branch.last_product(ops, last, hidden)

    require(len(module.net) in (3, 4), "its feed-forward layers are not the usual ones")
    first, dropout, last_layer, *final_dropout = module.net
    for layer in (dropout, *final_dropout):
        bypass_dropout(layer)
    kind = type(bypass(first, "GELU", *_GATED_ACTIVATIONS)).__name__
    if kind == "SwiGLU":
        bypass(first.activation, "SiLU")
    widening, last = projection_of(ops, first.proj, x), last_layer_of(ops, last_layer, x)
    if kind == "GELU":
        hidden = product(ops, x, [widening], norm=norm, activation=gelu_named(first.approximate))
    else:
        hidden = _gated_product(ops, x, widening, norm, _GATED_ACTIVATIONS[kind])
    return branch.last_product(ops, last, hidden)


def gelu_named(approximate: str) -> Activation:
    """Returns the activation that torch's GELU is with this value of `approximate`."""
    require(approximate in ("none", "tanh"), "its GELU is unusual")
    return "gelu" if approximate == "none" else "gelu_tanh"


def _gated_product(
    ops: OperatorRunner,
    x: Tensor,
    layer: Projection,
    norm: InputNorm | None,
    activation: Activation,
) -> Tensor:
    """Returns value * activation(gate), for a layer whose outputs are the value and the gate."""
    if not isinstance(layer.weight, Tensor):  # A format need not keep its rows apart.
        value, gate = product(ops, x, [layer], norm=norm).chunk(2, dim=-1)
        if activation == "silu":
            return ops.apply(SwiGlu(input=value, gate=gate))
        return functional.gelu(gate).mul_(value)
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    to_value, to_gate = map(Projection, layer.weight.chunk(2), biases)
    if activation == "silu":
        return product(ops, x, [to_gate, to_value], norm=norm, activation="swiglu")
    value = product(ops, x, [to_value], norm=norm)
    return product(ops, x, [to_gate], norm=norm, activation=activation, gate=value)


def _broadcasts_to(values: Tensor, x: Tensor) -> bool:
    sizes = zip(reversed(values.shape), reversed(x.shape), strict=False)
    return values.ndim <= x.ndim and all(size in (1, wanted) for size, wanted in sizes)


def _has_kernel(layer: Any, x: Tensor, feature: str) -> bool:
    """Returns whether a branch's first product has a kernel that it pays to fuse work into."""
    if layer is None or x.ndim != 3:
        return False
    # PEFT's wrapper is looked through, so that `explain` can name it as the obstacle.
    return takes(children_of(layer).get("base_layer", layer), x, feature)


def _report(ops: OperatorRunner, reason: UnfusableError) -> None:
    ops.patch.not_routed(str(reason), "linear_fusion")
