"""Fuses the projections and the MLPs of transformers' T5, CLIP, SigLIP and Whisper."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from omni_core.api.linear import Activation
from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions.base import Fusion, UnfusableError, bypass, bypass_dropout
from omni_core.integrations.fusions.branches import Branch
from omni_core.integrations.fusions.products import (
    product,
    project_together,
    projection_of,
    run_with,
    takes,
)
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.patch import Patch, parameter_names
from omni_core.integrations.transformers_attention import InterfaceAttention
from omni_core.internals.torch_modules import children_of

_ACTIVATIONS: dict[str, Activation] = {
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.GELUTanh": "gelu_tanh",
}
_CONTEXT_ARGUMENTS = ("key_value_states", "encoder_hidden_states")


class StackedAttention(InterfaceAttention):
    """Routes an attention module, and makes self-attention's Q, K and V in one product."""

    projections: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")

    def install(self) -> None:
        super().install()
        if "forward" not in vars(self.module):
            self.module.forward = self.entry

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(self.stock, *args, **kwargs)
        arguments = dict(zip(parameter_names(self.stock_forward), args, strict=False)) | kwargs
        x = arguments.get("hidden_states")
        if not isinstance(x, Tensor) or x.ndim != 3:
            return run()
        layers = [children_of(self.module)[name] for name in self.projections]
        is_self_attention = all(arguments.get(name) is None for name in _CONTEXT_ARGUMENTS)
        if not (is_self_attention and takes(layers[0], x, "stacked")):
            return run()
        try:
            stand_ins = project_together(OperatorRunner(self, x), layers, x)
        except UnfusableError as reason:
            self.not_routed(str(reason), "linear_fusion")
            return run()
        return run_with(stand_ins, run)


class _T5Attention(StackedAttention):
    projections = ("q", "k", "v")


class _MlpFusion(Fusion):
    operator = "linear_fusion"
    uses = ("linear_fusion",)
    quiet = True
    first_layer: ClassVar[str]
    activation_layer: ClassVar[str]

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        children = children_of(self.module)
        activation = _ACTIVATIONS.get(table_name(type(children.get(self.activation_layer))))
        if activation is None or x.ndim != 3:
            return False
        return takes(children[self.first_layer], x, activation)

    def activation(self) -> Activation:
        layer = bypass(children_of(self.module)[self.activation_layer], *_ACTIVATIONS)
        return _ACTIVATIONS[table_name(type(layer))]


class _ClipMlp(_MlpFusion):
    first_layer = "fc1"
    activation_layer = "activation_fn"

    def fused(self, ops: OperatorRunner, x: Tensor) -> Any:
        first = projection_of(ops, self.module.fc1, x)
        return self.module.fc2(product(ops, x, [first], activation=self.activation()))


class _T5GatedMlp(_MlpFusion):
    first_layer = "wi_0"
    activation_layer = "act"

    def fused(self, ops: OperatorRunner, x: Tensor) -> Any:
        block = self.module
        bypass_dropout(block.dropout)
        to_gate, activation = projection_of(ops, block.wi_0, x), self.activation()
        hidden = product(ops, x, [to_gate], activation=activation, gate=block.wi_1(x))
        last_dtype = block.wo.weight.dtype  # A float16 model keeps this layer in float32.
        return block.wo(hidden.to(last_dtype) if last_dtype.is_floating_point else hidden)


class _WhisperEncoderLayer(_MlpFusion):
    first_layer = "fc1"
    activation_layer = "activation_fn"

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        # The stock layer drops values while it trains, and clamps float16.
        is_plain = not self.module.training and x.dtype is not torch.float16
        return is_plain and super().is_served(ops, x)

    def fused(self, ops: OperatorRunner, x: Tensor, attention_mask: Any, **kwargs: Any) -> Tensor:
        layer = self.module
        first, last = projection_of(ops, layer.fc1, x), projection_of(ops, layer.fc2, x)
        norm, activation = Branch(x, layer.final_layer_norm).input_norm(), self.activation()
        normed = layer.self_attn_layer_norm(x)
        x = x + layer.self_attn(hidden_states=normed, attention_mask=attention_mask, **kwargs)[0]
        hidden = product(ops, x, [first], norm=norm, activation=activation)
        return product(ops, hidden, [last], residual=x)


_MODELS = "transformers.models"

ENCODER_PATCHES: dict[str, type[Patch]] = {
    f"{_MODELS}.clip.modeling_clip.CLIPAttention": StackedAttention,
    f"{_MODELS}.clip.modeling_clip.CLIPMLP": _ClipMlp,
    f"{_MODELS}.idefics3.modeling_idefics3.Idefics3VisionAttention": StackedAttention,
    f"{_MODELS}.idefics3.modeling_idefics3.Idefics3VisionMLP": _ClipMlp,
    f"{_MODELS}.siglip.modeling_siglip.SiglipAttention": StackedAttention,
    f"{_MODELS}.siglip.modeling_siglip.SiglipMLP": _ClipMlp,
    f"{_MODELS}.smolvlm.modeling_smolvlm.SmolVLMVisionAttention": StackedAttention,
    f"{_MODELS}.smolvlm.modeling_smolvlm.SmolVLMVisionMLP": _ClipMlp,
    f"{_MODELS}.t5.modeling_t5.T5Attention": _T5Attention,
    f"{_MODELS}.t5.modeling_t5.T5DenseGatedActDense": _T5GatedMlp,
    f"{_MODELS}.umt5.modeling_umt5.UMT5Attention": _T5Attention,
    f"{_MODELS}.umt5.modeling_umt5.UMT5DenseGatedActDense": _T5GatedMlp,
    f"{_MODELS}.whisper.modeling_whisper.WhisperAttention": StackedAttention,
    f"{_MODELS}.whisper.modeling_whisper.WhisperEncoderLayer": _WhisperEncoderLayer,
}
"""By the exact name of a class, its patch."""
