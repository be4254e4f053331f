"""Runs models with Llama's architecture entirely on our operators, without their stock forward."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from omni_core.api import Problem, Rope
from omni_core.integrations.decoding.decoder import KV_BLOCK_TOKENS, Decoder, DecoderStep, KvLayer
from omni_core.integrations.decoding.products import Product
from omni_core.integrations.decoding.rope_tables import RopeTables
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


class _Layer(NamedTuple):
    """Holds the matrix products of one transformer layer, and what is needed between them."""

    qkv: Product
    query_norm: Any
    key_norm: Any
    attention_scale: float
    attention_output: Product
    gate_and_up: Product | None
    """None for a mixture of experts, as is `down`. Its stock forward runs instead."""
    down: Product | None
    stock: Any

    @classmethod
    def of(cls, layer: Any) -> Self:
        attention, mlp = layer.self_attn, layer.mlp
        gate_and_up = down = None
        if hasattr(mlp, "gate_proj"):
            norm = layer.post_attention_layernorm
            gate_and_up = Product([mlp.gate_proj, mlp.up_proj], norm, is_swiglu=True)
            down = Product([mlp.down_proj])
        return cls(
            Product([attention.q_proj, attention.k_proj, attention.v_proj], layer.input_layernorm),
            getattr(attention, "q_norm", None),
            getattr(attention, "k_norm", None),
            attention.scaling,
            Product([attention.o_proj]),
            gate_and_up,
            down,
            layer,
        )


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
        self._transformer_layers = [_Layer.of(layer) for layer in model.model.layers]
        is_dense = all(layer.down is not None for layer in self._transformer_layers)
        self.replays = replays and is_dense  # Experts are chosen in Python.
        self._lm_head = Product([model.lm_head], model.model.norm)
        self._rope_tables = RopeTables(model.model.rotary_emb)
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
        inputs = [x, *self._rope_tables(x, step)]
        is_decode = len(step.logit_indices) == rows and not step.deepstack
        if is_decode and rows in self._graphs:
            return self._replay(self._graphs[rows], step, inputs)

        routes_before = self.patch.routes.copy()
        x = self._layers(step, *inputs)
        logits = self._lm_head(self, x) if len(x) else x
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
                lambda: self._lm_head(self, self._layers(step, *inputs))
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
        """Runs every layer on [tokens, width], and returns the rows whose logits are wanted.

        It also keeps the hidden states that are wanted.
        """
        caches = iter(self.caches)
        rows = len(x)
        deepstack_mask, deepstack_additions = step.deepstack or (None, ())
        depth = len(self.layers)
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
            _, head_dim, window = self.layers[index]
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
            x = layer.attention_output(self, attended.flatten(1), residual=x)
            x = self._feed_forward(layer, x)
            if index + 1 == self.hidden_layer:
                self.hidden = x
            if deepstack_mask is not None and index < len(deepstack_additions):
                x = x.index_put((deepstack_mask,), x[deepstack_mask] + deepstack_additions[index])
        if self.hidden_layer == depth:
            self.hidden = self.normalize(self.model.model.norm, x)
        return x[step.logit_indices] if has_unwanted_rows and not drops_early else x

    def _feed_forward(self, layer: _Layer, x: Tensor) -> Tensor:
        if layer.gate_and_up is not None and layer.down is not None:
            return layer.down(self, layer.gate_and_up(self, x), residual=x)
        normed = self.normalize(layer.stock.post_attention_layernorm, x)
        update: Tensor = layer.stock.mlp(normed[None])[0]
        return x + update

    def _measure_layers(self) -> list[KvLayer]:
        config = self.model.config
        default_window = config.sliding_window if config.model_type == "mistral" else None
        layers = []
        for layer in self.model.model.layers:
            window = getattr(layer.self_attn, "sliding_window", default_window)
            layers.append(KvLayer(config.num_key_value_heads, layer.self_attn.head_dim, window))
        return layers
