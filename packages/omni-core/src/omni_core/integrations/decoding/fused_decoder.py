"""Runs models with Llama's architecture entirely on our operators, without their stock forward."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import Linear, Problem, RmsNormalization, Rope, SwiGlu
from omni_core.integrations.decoding.decoder import KV_BLOCK_TOKENS, Decoder, DecoderStep, KvLayer
from omni_core.internals.torch_modules import children_of, weight_and_bias
from omni_core.kernels.selection import Route, Selector
from omni_core.plugin.errors import summarize

log = logging.getLogger("omni_core")

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_MAX_REPLAYED_ROWS = 32
_REPLAYED = Route("graph", "replayed", ())


def is_fusable(config: Any) -> bool:
    """Returns whether `FusedDecoder` can run the model that has this transformers config."""
    return (
        type(config).__module__.startswith("transformers.")
        and not getattr(config, "quantization_config", None)
        and config.model_type in _MODEL_TYPES
        and config.hidden_act == "silu"
    )


def reads_bfloat16(selector: Selector) -> bool:
    """Returns whether a kernel multiplies float32 inputs by bfloat16 weights.

    A float32 model can then leave its matrices in bfloat16, and read half as many bytes.
    """
    features = frozenset({"bfloat16_weight"})
    problem = Problem("linear", selector.backend.device_type, torch.float32, features, None)
    return not selector.choose(problem, None).is_reference


class _DecodeGraph(NamedTuple):
    """A captured decode step for one batch size, with the buffers that it reads and writes."""

    step: DecoderStep
    inputs: list[Tensor]
    """The embeddings, and RoPE's cosines and sines."""
    replay: Callable[[], None]
    logits: Tensor
    hidden: Tensor | None
    routes: Counter[Route]
    """The kernel calls that one replay stands for."""


class FusedDecoder(Decoder):
    """Runs the model's layers as our operators. If `replays` is set, decode steps become graphs."""

    def __init__(self, model: Any, selector: Selector, dtype: torch.dtype, replays: bool) -> None:
        self._is_dense = [hasattr(layer.mlp, "gate_proj") for layer in model.model.layers]
        self.replays = replays and all(self._is_dense)  # Experts are chosen in Python.
        self._embed = model.get_input_embeddings()
        self._graphs: dict[int, _DecodeGraph] = {}
        super().__init__(model, selector, dtype)

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        self._graphs.clear()

    def __call__(self, step: DecoderStep) -> Tensor:
        """Runs a step, and returns logits that are valid until the next call."""
        rows = len(step.tokens)
        x = step.embeddings
        if x is None:
            x = self._embed(step.tokens).to(self.dtype)
        positions = step.positions[None] if step.rope is None else step.rope
        inputs = [x, *self.model.model.rotary_emb(x, positions)]
        is_decode = len(step.logit_indices) == rows and not step.deepstack
        if is_decode and rows in self._graphs:
            return self._replay(self._graphs[rows], step, inputs)

        routes_before = self.patch.routes.copy()
        x = self._layers(step, *inputs)
        logits = self._head(x[step.logit_indices]) if len(step.logit_indices) else x[:0]
        if is_decode and self.replays and rows <= _MAX_REPLAYED_ROWS:
            self._capture(step, inputs, self.patch.routes - routes_before)
        return logits

    def _replay(self, graph: _DecodeGraph, step: DecoderStep, inputs: list[Tensor]) -> Tensor:
        for buffer, value in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(value)
        graph.step.positions.copy_(step.positions)
        graph.step.blocks[:, : step.blocks.size(1)].copy_(step.blocks)
        graph.replay()
        self.patch.routes.update(graph.routes)
        self.hidden = graph.hidden
        return graph.logits

    def _capture(self, step: DecoderStep, inputs: list[Tensor], routes: Counter[Route]) -> None:
        """Captures a graph for decode steps of this size, given the routes of an eager one."""
        if any(route.kernel == "reference" for route in routes):
            return  # A reference kernel may wait for the device, which no graph can.
        blocks_in_cache = len(self.caches[0][0])
        max_blocks = min(
            self.model.config.max_position_embeddings // KV_BLOCK_TOKENS + 1, blocks_in_cache
        )
        # The graph gets buffers of its own, since each replay writes to them.
        blocks = step.blocks.new_zeros(len(step.blocks), max_blocks)
        step = replace(step, positions=step.positions.clone(), blocks=blocks)
        inputs = [x.clone() for x in inputs]
        eager_hidden = self.hidden
        try:
            replay, logits = self.selector.platform.capture(
                lambda: self._head(self._layers(step, *inputs))
            )
            graph_hidden = self.hidden
        except RuntimeError as error:
            self.replays = False
            log.warning("Graph capture failed, so this runs eagerly: %s", summarize(error))
            return
        finally:
            self.hidden = eager_hidden  # The graph's own are computed only by a replay.
        self.patch.routes -= routes  # The capture counted them a second time.
        self._graphs[len(step.tokens)] = _DecodeGraph(
            step, inputs, replay, logits, graph_hidden, routes + Counter([_REPLAYED])
        )

    def _layers(self, step: DecoderStep, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Runs every layer on [tokens, width], and keeps the hidden states that are wanted."""
        body = self.model.model
        caches = iter(self.caches)
        rows = len(x)
        deepstack_mask, deepstack_additions = step.deepstack or (None, ())

        def rotated(projected: Tensor, head_dim: int, norm: Any) -> Tensor:
            call = Rope(input=projected.view(1, rows, -1, head_dim), cos=cos, sin=sin)
            if norm is not None:
                call.epsilon, call.weight = norm.variance_epsilon, norm.weight
            return self.apply(call)[0]

        if self.hidden_layer == 0:
            self.hidden = x
        for index, layer in enumerate(body.layers):
            _, head_dim, window = self.layers[index]
            sublayers = children_of(layer)
            attention = children_of(sublayers["self_attn"])
            normed = self._norm(sublayers["input_layernorm"], x)
            query = self._linear(attention["q_proj"], normed)
            query = rotated(query, head_dim, attention.get("q_norm"))
            key = self._linear(attention["k_proj"], normed)
            key = rotated(key, head_dim, attention.get("k_norm"))
            value = self._linear(attention["v_proj"], normed).view(rows, -1, head_dim)
            scale = sublayers["self_attn"].scaling
            attended = self.attend(step, caches, query, key, value, scale=scale, window=window)
            x = self._linear(attention["o_proj"], attended.flatten(1), residual=x)

            normed = self._norm(sublayers["post_attention_layernorm"], x)
            if self._is_dense[index]:
                mlp = children_of(sublayers["mlp"])
                gate = self._linear(mlp["gate_proj"], normed)
                gated = self.apply(SwiGlu(input=self._linear(mlp["up_proj"], normed), gate=gate))
                x = self._linear(mlp["down_proj"], gated, residual=x)
            else:
                x = x + sublayers["mlp"](normed[None])[0]

            if index + 1 == self.hidden_layer:
                self.hidden = x
            if deepstack_mask is not None and index < len(deepstack_additions):
                x = x.index_put((deepstack_mask,), x[deepstack_mask] + deepstack_additions[index])
        if self.hidden_layer == len(self.layers):
            self.hidden = self._norm(body.norm, x)
        return x

    def _head(self, x: Tensor) -> Tensor:
        return self._linear(self.model.lm_head, self._norm(self.model.model.norm, x))

    def _linear(self, layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias = weight_and_bias(layer)
        call = Linear(input=x, weight=weight, bias=bias, residual=residual)
        return self.apply(call, layer.out_features)

    def _norm(self, layer: Any, x: Tensor) -> Tensor:
        epsilon = layer.variance_epsilon
        return self.apply(
            RmsNormalization(input=x, epsilon=epsilon, weight=layer.weight, dtype=x.dtype)
        )

    def _measure_layers(self) -> list[KvLayer]:
        config = self.model.config
        default_window = config.sliding_window if config.model_type == "mistral" else None
        layers = []
        for layer in self.model.model.layers:
            window = getattr(layer.self_attn, "sliding_window", default_window)
            layers.append(KvLayer(config.num_key_value_heads, layer.self_attn.head_dim, window))
        return layers
