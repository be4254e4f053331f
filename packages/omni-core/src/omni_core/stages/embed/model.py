"""Loads an embedding model onto its device, and computes the vectors of one step's texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omni_core.api import InputError
from omni_core.config.settings import Settings
from omni_core.kernels.selection import Selector
from omni_core.stages.embed.checkpoint import EmbeddingCheckpoint
from omni_core.stages.embed.encoders import TextGroup, encoder_for
from omni_core.stages.embed.tokens import TokenizedText
from omni_core.weights.quantized.conversion import quantize_model
from omni_core.weights.quantized.layers import repack_layers

_PADDING_SHARE = 1 / 8
"""Padding may add this share of a step's limit to a group, which saves a call of the model."""
_UNSTATED_LIMIT = 2**30
"""A tokenizer with no limit states a number above this."""
_USUAL_LIMIT = 512


class EmbeddingModel:
    """An EmbeddingModel is a loaded encoder with its pooling. One thread at a time may use it."""

    def __init__(
        self,
        checkpoint: EmbeddingCheckpoint,
        settings: Settings,
        selector: Selector,
        step_tokens: int,
    ) -> None:
        self.platform = selector.platform
        self.head = checkpoint.load_head().to(self.platform.device())
        self.stock = checkpoint.load_encoder()
        if settings.quantization:
            dtype = getattr(torch, settings.dtype)
            quantize_model(self.stock, settings.quantization, self.platform, dtype)
        self.stock.to(self.platform.device())
        repack_layers(self.stock, self.platform)
        self.encoder = encoder_for(self.stock, selector, settings)
        self._max_padding = step_tokens * _PADDING_SHARE if self.encoder.takes_padding else 0
        self._padding_id = getattr(self.stock.config, "pad_token_id", None) or 0

    @torch.inference_mode()
    def __call__(self, texts: Sequence[TokenizedText]) -> NDArray[np.float32]:
        """Returns the texts' vectors, as [texts, dimensions]."""
        order = sorted(range(len(texts)), key=lambda index: len(texts[index].ids))
        members = _by_length([texts[index] for index in order], self._max_padding)
        groups, kept = zip(*map(self._upload, members), strict=True)
        states = self.encoder(groups)
        pooled = torch.cat(list(map(self.head.pool, states, kept)))
        vectors: NDArray[np.float32] = self.head.layers(pooled).cpu().numpy()
        return vectors[np.argsort(order)]

    def _upload(self, texts: Sequence[TokenizedText]) -> tuple[TextGroup, torch.Tensor]:
        """Returns a group on the device, and which of its tokens are pooled."""
        table = np.zeros((4, len(texts), len(texts[-1].ids)), np.int64)
        ids, type_ids, mask, keep = table
        ids[:] = self._padding_id
        for row, text in enumerate(texts):
            length = len(text.ids)
            ids[row, :length] = text.ids
            type_ids[row, :length] = text.type_ids or 0
            mask[row, :length] = 1
            keep[row, text.pooled_from : length] = 1
        uploaded = self.platform.upload(torch.from_numpy(table))
        types = None if texts[0].type_ids is None else uploaded[1]
        return TextGroup(uploaded[0], types, uploaded[2]), uploaded[3].bool()


def token_limit(
    checkpoint: EmbeddingCheckpoint, model: Any, tokenizer: Any, requested: int | None
) -> int:
    """Returns the most tokens in a text: `max_model_len`, or else sentence-transformers' limit."""
    positions = getattr(model.config, "max_position_embeddings", -1)
    positions = positions if positions > 0 else _UNSTATED_LIMIT
    limit = checkpoint.steps.transformer.max_seq_length or min(
        tokenizer.model_max_length, positions
    )
    if limit >= _UNSTATED_LIMIT:
        limit = _USUAL_LIMIT
    most = max(limit, positions)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding):  # RoBERTa's positions start after its padding's.
        most = table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
    least = tokenizer.num_special_tokens_to_add() + 1
    if requested is not None and not least <= requested <= most:
        raise InputError(
            f"`max_model_len` is {requested}, and {checkpoint.name!r} reads from {least} to {most} "
            "tokens. Change it, or leave it out."
        )
    return int(requested or min(limit, most))


def _by_length(texts: Sequence[TokenizedText], max_padding: float) -> list[list[TokenizedText]]:
    """Splits texts of rising length into groups, each with at most so many tokens of padding."""
    groups = [[texts[0]]]
    padding = 0
    for text in texts[1:]:
        group = groups[-1]
        padding += len(group) * (len(text.ids) - len(group[-1].ids))
        if padding > max_padding:
            groups.append([text])
            padding = 0
        else:
            group.append(text)
    return groups
