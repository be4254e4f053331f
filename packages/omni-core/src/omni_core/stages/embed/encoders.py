"""Runs the model on the texts of one step, which come in groups of about one length."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import Linear, Projection
from omni_core.config.settings import Settings
from omni_core.integrations import routing
from omni_core.integrations.class_names import table_name
from omni_core.integrations.patch import Patch, Routing
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.linear import linear_problem
from omni_core.kernels.selection import Choice, Selector
from omni_core.weights.quantized.layers import QuantizedLinear

_BERT_CLASSES = (
    "transformers.models.bert.modeling_bert.BertModel",
    "transformers.models.camembert.modeling_camembert.CamembertModel",
    "transformers.models.roberta.modeling_roberta.RobertaModel",
    "transformers.models.xlm_roberta.modeling_xlm_roberta.XLMRobertaModel",
)
_MOST_REMEMBERED_ROWS = 128
"""With few rows, choosing a product's kernel takes a good part of the time that running it does."""


class TextGroup(NamedTuple):
    """A TextGroup is some texts' tokens as [texts, tokens], with any padding on the right."""

    ids: Tensor
    type_ids: Tensor | None
    mask: Tensor
    """It is 1 for a token and 0 for padding."""


class TextEncoder(ABC):
    """A TextEncoder makes the state of each token."""

    takes_padding: bool
    """If it does not, all the texts in a group have one length."""
    description: str
    """How it runs, for `explain`."""

    @abstractmethod
    def __call__(self, groups: Sequence[TextGroup]) -> list[Tensor]:
        """Returns each group's states, as [texts, tokens, width]."""


def encoder_for(model: Any, selector: Selector, settings: Settings) -> TextEncoder:
    """Returns the fastest way to run a model that is on its device."""
    config = model.config
    is_bert = table_name(type(model)) in _BERT_CLASSES and not config.is_decoder
    # On an accelerator, an attention call for each length would cost more than a little padding.
    if is_bert and config.hidden_act == "gelu" and selector.platform.device_type == "cpu":
        return PackedBert(model, selector, settings.attention)
    return StockEncoder(model, replace(settings, platform=selector.backend.name))


class StockEncoder(TextEncoder):
    """A StockEncoder runs any model's own forward on each group, with omni's kernels inside it."""

    takes_padding = True
    description = "The model's own forward runs on groups of texts that have about one length."

    def __init__(self, model: Any, settings: Settings) -> None:
        routing.route(model, settings)
        self._model = model

    def __call__(self, groups: Sequence[TextGroup]) -> list[Tensor]:
        states = []
        for group in groups:
            inputs = {"input_ids": group.ids, "attention_mask": group.mask}
            if group.type_ids is not None:
                inputs["token_type_ids"] = group.type_ids
            states.append(self._model(**inputs, return_dict=True).last_hidden_state)
        return states


class PackedBert(TextEncoder):
    """A PackedBert lays all the tokens end to end, so that no product works on padding."""

    takes_padding = False
    description = "The texts of a step are packed end to end, with no padding."

    def __init__(self, model: Any, selector: Selector, attention: str | None) -> None:
        """`attention` names the attention kernel, or is None for the best one."""
        self._model = model
        self._heads = model.config.num_attention_heads
        self._selector = selector
        self._attention_kernel = attention
        self._counts = _PackedCounts(model, "", Routing(selector.backend.name))
        self._counts.attach()
        self._choices: dict[tuple[Any, int], Choice] = {}
        """By first layer and number of rows, a kernel that has passed its check on that product."""
        self._retired = selector.retired()

    def __call__(self, groups: Sequence[TextGroup]) -> list[Tensor]:
        if (retired := self._selector.retired()) != self._retired:
            self._retired = retired
            self._choices.clear()
        shapes = [group.ids.shape for group in groups]
        embed = self._model.embeddings
        rows = [embed(input_ids=group.ids, token_type_ids=group.type_ids) for group in groups]
        x = _packed(rows)
        for layer in self._model.encoder.layer:
            attention, after_attention = layer.attention.self, layer.attention.output
            projected = self._product(x, attention.query, attention.key, attention.value)
            attended = _packed([self._attend(part) for part in _unpacked(projected, shapes)])
            x = self._product(attended, after_attention.dense, residual=x)
            x = after_attention.LayerNorm(x)
            hidden = self._product(x, layer.intermediate.dense, activation="gelu")
            x = layer.output.LayerNorm(self._product(hidden, layer.output.dense, residual=x))
        return _unpacked(x, shapes)

    def _product(self, x: Tensor, *layers: Any, **fused: Any) -> Tensor:
        (weight, bias), *stacked = map(_projection, layers)
        call = Linear(input=x, weight=weight, bias=bias, stacked=stacked, **fused)
        key = layers[0], len(x)
        if (choice := self._choices.get(key)) is not None:
            self._counts.count(choice.route)
            return choice.function(call)
        output = self._selector.run_linear(call, self._counts.count)
        if len(x) <= _MOST_REMEMBERED_ROWS:
            choice = self._selector.choose(linear_problem(call), None)
            if not choice.is_reference and choice.check.has_passed:
                self._choices[key] = choice
        return output

    def _attend(self, projected: Tensor) -> Tensor:
        query, key, value = projected.unflatten(2, (3, self._heads, -1)).unbind(2)
        request = AttentionRequest(query, key, value)
        output, choice = request.run(self._selector, self._attention_kernel)
        self._counts.count(choice.route)
        return output.flatten(2)


class _PackedCounts(Patch):
    """Holds the kernels' counts where `explain` looks for them. It replaces no forward."""

    operator = "attention"


def _packed(groups: Sequence[Tensor]) -> Tensor:
    rows = [group.flatten(0, 1) for group in groups]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def _unpacked(rows: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = rows.split_with_sizes([shape.numel() for shape in shapes])
    return [part.view(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]


def _projection(layer: Any) -> Projection:
    weight = layer.quantized if isinstance(layer, QuantizedLinear) else layer.weight
    return Projection(weight, layer.bias)
