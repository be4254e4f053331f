"""Runs models with Llama's architecture entirely on our operators, without their stock forward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from omni_core.api import Problem, Rope
from omni_core.integrations.decoding.decoder import Decoder, KvLayer
from omni_core.integrations.decoding.division import Segments
from omni_core.integrations.decoding.experts import Mixture
from omni_core.integrations.decoding.products import Product
from omni_core.integrations.decoding.rope_tables import RopeTables
from omni_core.integrations.decoding.steps import DecoderStep
from omni_core.kernels.linear import NARROW_WEIGHT_FEATURES
from omni_core.kernels.selection import Selector

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def is_fusable(config: Any) -> bool:
    """Returns whether `FusedDecoder` can run the model that has this transformers config."""
    return (
        type(config).__module__.startswith("transformers.")
        and not getattr(config, "quantization_config", None)
        and config.model_type in _MODEL_TYPES
        and config.hidden_act == "silu"
    )


def reads_narrow_weights(selector: Selector, dtype: torch.dtype) -> bool:
    """Returns whether a kernel multiplies float32 inputs by weights in bfloat16 or float16.

    A float32 model can then leave its matrices in that dtype, and read half as many bytes.
    """
    features = frozenset({NARROW_WEIGHT_FEATURES[dtype]})
    problem = Problem("linear", selector.backend.device_type, torch.float32, features, None)
    return not selector.choose(problem, None).is_reference


class _DenseFeedForward:
    """A feed-forward layer without experts."""

    def __init__(self, mlp: Any, norm: Any) -> None:
        self._gate_and_up = Product([mlp.gate_proj, mlp.up_proj], norm, "swiglu")
        self._down = Product([mlp.down_proj])

    def __call__(self, decoder: Decoder, x: Tensor) -> Tensor:
        inner = self._gate_and_up(decoder, x)
        return self._down(decoder, inner, residual=decoder.division.on_first_rank(x))


class _Layer(NamedTuple):
    """Holds the matrix products of one transformer layer, and what is needed between them."""

    qkv: Product
    query_norm: Any
    key_norm: Any
    attention_scale: float
    attention_output: Product
    feed_forward: Callable[[Decoder, Tensor], Tensor]
    """It includes the norm before it, and the residual around it."""

    @classmethod
    def of(cls, layer: Any) -> Self:
        attention, mlp = layer.self_attn, layer.mlp
        feed_forward = Mixture if hasattr(mlp, "experts") else _DenseFeedForward
        return cls(
            Product([attention.q_proj, attention.k_proj, attention.v_proj], layer.input_layernorm),
            getattr(attention, "q_norm", None),
            getattr(attention, "k_norm", None),
            attention.scaling,
            Product([attention.o_proj]),
            feed_forward(mlp, layer.post_attention_layernorm),
        )


class FusedDecoder(Decoder):
    """Runs the model's layers as our operators. Even a CPU can then replay its decode steps."""

    def __init__(self, model: Any, selector: Selector, dtype: torch.dtype, replays: bool) -> None:
        self._transformer_layers = [_Layer.of(layer) for layer in model.model.layers]
        self._lm_head = Product([model.lm_head], model.model.norm)
        self._rope_tables = RopeTables(model.model.rotary_emb)
        self._embed = model.get_input_embeddings()
        super().__init__(model, selector, dtype, replays)

    def inputs_of(self, step: DecoderStep) -> Sequence[Tensor]:
        """Returns the embeddings, and RoPE's cosines and sines."""
        x = step.embeddings
        if x is None:
            x = self._embed(step.tokens).to(self.dtype)
        return x, *self._rope_tables(x, step)

    def segments(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Segments:
        x, cos, sin = inputs
        x = yield from self._layers(step, x, cos[None], sin[None])
        return self._lm_head(self, x) if len(x) else x

    def _whole_logits(self, logits: Tensor) -> Tensor:
        return self.division.whole_logits(logits)

    def _can_capture(self, step: DecoderStep) -> bool:
        return True

    def _layers(self, step: DecoderStep, x: Tensor, cos: Tensor, sin: Tensor) -> Segments:
        """Runs every layer on [tokens, width], and returns the rows whose logits are wanted.

        It also keeps the hidden states that are wanted.
        """
        caches = iter(self.caches)
        rows = len(x)
        deepstack_mask, deepstack_additions = step.deepstack or (None, ())
        depth = len(self.layers)
        is_divided = self.division.is_divided
        has_unwanted_rows = len(step.logit_indices) < rows
        # The last layer must write every token's key and value. The rest of it matters only to the
        # logits, unless its states are kept or added to.
        drops_early = has_unwanted_rows and self.hidden_layer != depth and not step.deepstack

        def rotated(projected: Tensor, head_dim: int, norm: Any) -> Tensor:
            call = Rope(input=projected.view(1, rows, -1, head_dim), cos=cos, sin=sin)
            if norm is not None:
                call.epsilon, call.weight = norm.variance_epsilon, norm.weight
            return self.apply(call)[0]

        if self.hidden_layer == 0:
            self.hidden = x
        for index, layer in enumerate(self._transformer_layers):
            head_dim, window = self.layers[index].head_dim, self.layers[index].window
            query, key, value = layer.qkv.each(self, x)
            attended = self.attend(
                step,
                caches,
                rotated(query, head_dim, layer.query_norm),
                rotated(key, head_dim, layer.key_norm),
                value.view(rows, -1, head_dim),
                scale=layer.attention_scale,
                window=window,
            )
            if drops_early and index + 1 == depth:
                x, attended = x[step.logit_indices], attended[step.logit_indices]
                if not len(x):
                    return x
            residual = self.division.on_first_rank(x)
            x = layer.attention_output(self, attended.flatten(1), residual=residual)
            if is_divided:
                x = yield x
            x = layer.feed_forward(self, x)
            if is_divided:
                x = yield x
            if index + 1 == self.hidden_layer:
                self.hidden = x
            if deepstack_mask is not None and index < len(deepstack_additions):
                x = x.index_put((deepstack_mask,), x[deepstack_mask] + deepstack_additions[index])
        if self.hidden_layer == depth:
            self.hidden = self.normalize(self.model.model.norm, x)
        return x[step.logit_indices] if has_unwanted_rows and not drops_early else x

    def _measure_layers(self) -> list[KvLayer]:
        config = self.model.config
        default_window = config.sliding_window if config.model_type == "mistral" else None
        layers = []
        for layer in self.model.model.layers:
            attention = layer.self_attn
            window = getattr(attention, "sliding_window", default_window)
            heads = attention.q_proj.out_features // attention.head_dim
            key_heads = attention.k_proj.out_features // attention.head_dim
            layers.append(KvLayer(heads, key_heads, attention.head_dim, window))
        return layers
