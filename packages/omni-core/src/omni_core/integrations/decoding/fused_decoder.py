"""The fusion for Llama's kind of decoder: each step is nothing but our operators."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import Linear, Problem, RmsNormalization, Rope, SwiGlu
from omni_core.integrations.decoding.decoder import BLOCK, Decoder, Step
from omni_core.kernels.selection import Route, Selector
from omni_core.plugin.errors import summarize

log = logging.getLogger("omni_core")

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_MAX_REPLAYED_ROWS = 32


def is_fusable(config: Any) -> bool:
    stock = type(config).__module__.startswith("transformers.")
    plain = not getattr(config, "quantization_config", None)
    return stock and plain and config.model_type in _MODEL_TYPES and config.hidden_act == "silu"


def reads_bfloat16(selector: Selector) -> bool:
    """Whether a float32 model can leave its matrices in bfloat16, and so read half as much."""
    features = frozenset({"bfloat16_weight"})
    problem = Problem("linear", selector.backend.device_type, torch.float32, features, None)
    return not selector.choose(problem, None).is_reference


class _Graph(NamedTuple):
    step: Step
    inputs: list[Tensor]
    replay: Callable[[], None]
    logits: Tensor
    hidden: Tensor | None
    routes: Counter[Route]


class FusedDecoder(Decoder):
    def __init__(self, model: Any, selector: Selector, dtype: torch.dtype, replays: bool) -> None:
        self._is_dense = [hasattr(layer.mlp, "gate_proj") for layer in model.model.layers]
        self.replays = replays and all(self._is_dense)  # Experts are chosen in Python.
        self._embed = model.get_input_embeddings()
        self._graphs: dict[int, _Graph] = {}
        super().__init__(model, selector, dtype)

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        self._graphs.clear()

    def __call__(self, step: Step) -> Tensor:
        """The result lasts until the next call."""
        body, rows = self.model.model, len(step.tokens)
        if (x := step.embeddings) is None:
            x = self._embed(step.tokens).to(self.dtype)
        inputs = [x, *body.rotary_emb(x, step.positions[None] if step.rope is None else step.rope)]
        decodes = len(step.wanted) == rows and not step.deepstack
        if decodes and (graph := self._graphs.get(rows)):
            buffers = (
                *graph.inputs,
                graph.step.positions,
                graph.step.blocks[:, : step.blocks.size(1)],
            )
            for buffer, value in zip(buffers, (*inputs, step.positions, step.blocks), strict=True):
                buffer.copy_(value)
            graph.replay()
            self.patch.routes.update(graph.routes)
            self.hidden = graph.hidden
            return graph.logits
        before = self.patch.routes.copy()
        x = self._layers(step, *inputs)
        logits = self._head(x[step.wanted]) if len(step.wanted) else x[:0]
        if decodes and self.replays and rows <= _MAX_REPLAYED_ROWS:
            self._capture(step, inputs, self.patch.routes - before)
        return logits

    def _capture(self, step: Step, inputs: list[Tensor], routes: Counter[Route]) -> None:
        if any(route.kernel == "reference" for route in routes):
            return  # Those may wait for the device.
        longest = min(
            self.model.config.max_position_embeddings // BLOCK + 1, len(self.caches[0][0])
        )
        blocks = step.blocks.new_zeros(len(step.blocks), longest)
        step = replace(step, positions=step.positions.clone(), blocks=blocks)  # Replays write them.
        inputs, hidden = [x.clone() for x in inputs], self.hidden
        try:
            replay, logits = self.selector.platform.capture(
                lambda: self._head(self._layers(step, *inputs))
            )
        except RuntimeError as error:
            self.replays = False
            log.warning("Graph capture failed, so this runs eagerly: %s", summarize(error))
            return
        finally:
            hidden, self.hidden = self.hidden, hidden  # The graph's are not computed yet.
        self.patch.routes -= routes
        counted = routes + Counter([Route("graph", "replayed", ())])
        self._graphs[len(step.tokens)] = _Graph(step, inputs, replay, logits, hidden, counted)

    def _layers(self, step: Step, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        caches, rows = iter(self.caches), len(x)

        def rotated(y: Tensor, dim: int, norm: Any) -> Tensor:
            call = Rope(input=y.view(1, rows, -1, dim), cos=cos, sin=sin)
            if norm is not None:
                call.epsilon, call.weight = norm.variance_epsilon, norm.weight
            return self.apply(call)[0]

        body, (mask, added) = self.model.model, step.deepstack or (None, ())
        if self.hidden_layer == 0:
            self.hidden = x
        for index, (layer, (_, dim, window)) in enumerate(
            zip(body.layers, self.layers, strict=True)
        ):
            own, mlp, y = layer.self_attn, layer.mlp, self._norm(layer.input_layernorm, x)
            query = rotated(self._linear(own.q_proj, y), dim, own._modules.get("q_norm"))
            key = rotated(self._linear(own.k_proj, y), dim, own._modules.get("k_norm"))
            value = self._linear(own.v_proj, y).view(rows, -1, dim)
            y = self.attend(step, caches, query, key, value, scale=own.scaling, window=window)
            x = self._linear(own.o_proj, y.flatten(1), x)
            y = self._norm(layer.post_attention_layernorm, x)
            if self._is_dense[index]:
                gate, up = self._linear(mlp.gate_proj, y), self._linear(mlp.up_proj, y)
                x = self._linear(mlp.down_proj, self.apply(SwiGlu(input=up, gate=gate)), x)
            else:
                x = x + mlp(y[None])[0]
            if index + 1 == self.hidden_layer:
                self.hidden = x
            if mask is not None and index < len(added):
                x = x.index_put((mask,), x[mask] + added[index])
        if self.hidden_layer == len(self.layers):
            self.hidden = self._norm(body.norm, x)
        return x

    def _head(self, x: Tensor) -> Tensor:
        return self._linear(self.model.lm_head, self._norm(self.model.model.norm, x))

    def _linear(self, layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
        call = Linear(input=x, weight=weight, bias=bias, residual=residual)
        return self.apply(call, layer.out_features)

    def _norm(self, layer: Any, x: Tensor) -> Tensor:
        epsilon = layer.variance_epsilon
        return self.apply(
            RmsNormalization(input=x, epsilon=epsilon, weight=layer.weight, dtype=x.dtype)
        )

    def _measure(self) -> list[tuple[int, int, int | None]]:
        config = self.model.config
        window = config.sliding_window if config.model_type == "mistral" else None
        return [
            (config.num_key_value_heads, own.head_dim, getattr(own, "sliding_window", window))
            for own in (layer.self_attn for layer in self.model.model.layers)
        ]
