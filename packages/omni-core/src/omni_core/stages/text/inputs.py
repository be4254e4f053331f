"""Gives a step the embeddings and rope positions of its multimodal and fed sequences."""

from bisect import bisect_left
from collections import abc, defaultdict
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_core.integrations.decoding.decoder import Decoder
from omni_core.integrations.decoding.steps import DecoderStep, SequenceChunk
from omni_core.stages.text.engine import Prompt
from omni_core.stages.text.scheduler import Sequence, StepBatch

_ROPE_AXES = 3  # Multimodal rope has a position in time, in height and in width.


class StepInputs(NamedTuple):
    """StepInputs holds what a `Backbone` reads in one step, beside the tokens."""

    rope: NDArray[np.float32]
    """[3, tokens]: every token's position."""
    embedded_rows: NDArray[np.int64]
    """The tokens that `embeddings` are for."""
    embeddings: Tensor | None
    """[rows, width], on the device."""
    deepstack_rows: NDArray[np.int64]
    deepstack: Tensor | None
    """[rows, layers, width], on the device."""


def mm_hashes_of(prompt: Prompt, block_tokens: int) -> dict[int, bytes]:
    """Returns, by block, a digest of the prompt's embeddings and rope positions in that block."""
    hashes: dict[int, blake2b] = defaultdict(blake2b)

    def add(name: str, rows: abc.Sequence[int], values: Tensor) -> None:
        data = values.contiguous().cpu().view(torch.uint8).numpy()
        for row, row_bytes in zip(rows, data, strict=True):
            block_hash = hashes[row // block_tokens]
            block_hash.update(f"{name} {row}".encode())
            block_hash.update(row_bytes)

    if prompt.embeddings is not None:
        add("embeddings", _embedded_rows(prompt), prompt.embeddings)
    if prompt.deepstack is not None:
        add("deepstack", _embedded_rows(prompt), prompt.deepstack)
    if prompt.positions is not None:
        # Text counts up by one on every axis, so only the positions that do not are hashed.
        positions = prompt.positions.T.cpu().double()
        before_first = positions.new_full((1, _ROPE_AXES), -1)
        jumps = (positions.diff(dim=0, prepend=before_first) != 1).any(1)
        add("positions", jumps.nonzero()[:, 0].tolist(), positions[jumps])
    return {block: block_hash.digest() for block, block_hash in hashes.items()}


def inputs_of(batch: StepBatch, decoder: Decoder) -> StepInputs | None:
    """Collects a step's rope positions, and the embeddings that its sequences were given.

    Returns None for a step that its tokens describe in full.
    """
    given_rows: list[int] = []
    given: list[Tensor] = []
    deepstack_rows: list[int] = []
    deepstack: list[Tensor] = []
    first_row = 0
    for sequence, piece in batch.items():
        prompt = sequence.prompt
        if sequence.fed_embedding is not None:
            given_rows.append(first_row)
            given.append(sequence.fed_embedding[None])
        elif prompt.embeddings is not None:
            in_piece = _embeddings_within(prompt, piece)
            rows = [row + first_row - piece.position for row in _embedded_rows(prompt)[in_piece]]
            if rows:
                given_rows += rows
                given.append(prompt.embeddings[in_piece])
            if rows and prompt.deepstack is not None:
                deepstack_rows += rows
                deepstack.append(prompt.deepstack[in_piece])
        first_row += len(piece.tokens)
    if not given and not decoder.model.has_multimodal_rope:
        return None
    return StepInputs(
        rope=np.concatenate([_rope_positions(*entry) for entry in batch.items()], axis=1),
        embedded_rows=np.array(given_rows, np.int64),
        embeddings=_joined(given, decoder),
        deepstack_rows=np.array(deepstack_rows, np.int64),
        deepstack=_joined(deepstack, decoder),
    )


def with_inputs(step: DecoderStep, decoder: Decoder, inputs: StepInputs) -> DecoderStep:
    """Returns the step with an embedding, and any multimodal rope position, for each token."""
    upload = decoder.selector.platform.upload
    step = replace(step)
    if decoder.model.has_multimodal_rope:
        step.rope = upload(torch.from_numpy(inputs.rope))[:, None]
    if len(inputs.embedded_rows) == len(step.tokens):
        step.embeddings = inputs.embeddings
    else:
        embed = decoder.model.get_input_embeddings()
        embeddings = embed(step.tokens.clamp(min=0)).to(decoder.dtype)
        if inputs.embeddings is not None:
            embeddings[upload(torch.from_numpy(inputs.embedded_rows))] = inputs.embeddings
        step.embeddings = embeddings
    if inputs.deepstack is not None:
        mask = np.zeros(len(step.tokens), bool)
        mask[inputs.deepstack_rows] = True
        step.deepstack = upload(torch.from_numpy(mask)), inputs.deepstack.unbind(1)
    return step


def _joined(rows: abc.Sequence[Tensor], decoder: Decoder) -> Tensor | None:
    return torch.cat([part.to(decoder.device, decoder.dtype) for part in rows]) if rows else None


def _rope_positions(sequence: Sequence, piece: SequenceChunk) -> NDArray[np.float32]:
    """Returns a piece's positions, as [3, tokens]. Past the prompt, they count on from its last."""
    indices = np.arange(piece.position, piece.position + len(piece.tokens))
    if sequence.prompt.positions is None:
        return np.tile(indices, (_ROPE_AXES, 1)).astype(np.float32)
    in_prompt = indices.clip(max=sequence.prompt_length - 1)
    last_given = sequence.prompt.positions.numpy()[:, in_prompt]
    positions: NDArray[np.float32] = last_given + (indices - in_prompt).astype(np.float32)
    return positions


def _embedded_rows(prompt: Prompt) -> abc.Sequence[int]:
    """Returns the positions in the prompt that its `embeddings` are for."""
    return range(len(prompt.tokens)) if prompt.rows is None else prompt.rows


def _embeddings_within(prompt: Prompt, piece: SequenceChunk) -> slice:
    """Returns which of the prompt's `embeddings` belong to this piece's tokens."""
    rows = _embedded_rows(prompt)
    stop = piece.position + len(piece.tokens)
    return slice(bisect_left(rows, piece.position), bisect_left(rows, stop))
