"""Presents the language model inside a larger one as a causal language model."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn


class Backbone(nn.Module):
    """A Backbone joins a stock text model, which may be given embeddings, to its logits' head."""

    has_multimodal_rope = True
    """Whether its positions have three axes: time, height and width."""

    def __init__(self, body: Any, head: nn.Module, hidden_layer: int | None = None) -> None:
        """Joins them, and chooses whose hidden states, if any, are kept beside the KV cache.

        `hidden_layer` indexes transformers' `hidden_states`, so -1 is after the last norm.
        """
        super().__init__()
        self.model = body
        self.lm_head = head
        self.config = body.config
        indices = range(len(body.layers) + 1)  # The embeddings come first.
        self.hidden_layer = None if hidden_layer is None else indices[hidden_layer]

    def get_input_embeddings(self) -> Any:
        """Returns the table of token embeddings, as a model of transformers does."""
        return self.model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        """Returns the head, as a model of transformers does."""
        return self.lm_head

    def get_decoder(self) -> Any:
        """Returns the model without its head, as a model of transformers does."""
        return self.model

    def forward(
        self,
        input_ids: Tensor | None = None,
        logits_to_keep: Tensor | slice = slice(None),
        **inputs: Any,
    ) -> SimpleNamespace:
        """Returns the `logits` of the chosen tokens, and the `hidden` states of all of them."""
        if input_ids is not None:
            inputs["inputs_embeds"] = self.get_input_embeddings()(input_ids)
        layer = self.hidden_layer
        output = self.model(**inputs, output_hidden_states=layer is not None)
        logits = self.lm_head(output.last_hidden_state[:, logits_to_keep])
        hidden = None if layer is None else output.hidden_states[layer][0]
        return SimpleNamespace(logits=logits, hidden=hidden)
