"""Presents the language model inside a larger one as a causal language model."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn


class Backbone(nn.Module):
    def __init__(self, body: Any, head: nn.Module, hidden_layer: int | None = None) -> None:
        """`body` is a stock text model with multimodal rope, and `head` makes its logits.

        `hidden_layer` indexes transformers' `hidden_states`, so -1 is after the last norm. Those
        states are kept beside the KV cache.
        """
        super().__init__()
        self.model, self.lm_head, self.config = body, head, body.config
        count = len(body.layers) + 1
        self.hidden_layer = None if hidden_layer is None else range(count)[hidden_layer]

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()

    def forward(
        self,
        input_ids: Tensor | None = None,
        logits_to_keep: Tensor | slice = slice(None),
        **inputs: Any,
    ) -> SimpleNamespace:
        if input_ids is not None:
            inputs["inputs_embeds"] = self.get_input_embeddings()(input_ids)
        layer = self.hidden_layer
        output = self.model(**inputs, output_hidden_states=layer is not None)
        logits = self.lm_head(output.last_hidden_state[:, logits_to_keep])
        hidden = None if layer is None else output.hidden_states[layer][0]
        return SimpleNamespace(logits=logits, hidden=hidden)
