"""Gives a step the embeddings and rope positions of its multimodal and fed sequences."""

from bisect import bisect_left
from collections import abc, defaultdict
from dataclasses import replace
from hashlib import blake2b

import torch
from torch import Tensor

from omni_core.integrations.decoding.decoder import (
    KV_BLOCK_TOKENS,
    Decoder,
    DecoderStep,
    SequenceChunk,
)
from omni_core.stages.text.engine import Prompt
from omni_core.stages.text.scheduler import Sequence, StepBatch

_ROPE_AXES = 3  # Multimodal rope has a position in time, in height and in width.


def mm_hashes_of(prompt: Prompt) -> dict[int, bytes]:
    """Returns, by block, a digest of the prompt's embeddings and rope positions in that block."""
    hashes: dict[int, blake2b] = defaultdict(blake2b)

    def add(name: str, rows: abc.Sequence[int], values: Tensor) -> None:
        data = values.contiguous().cpu().view(torch.uint8).numpy()
        for row, row_bytes in zip(rows, data, strict=True):
            block_hash = hashes[row // KV_BLOCK_TOKENS]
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


def with_inputs(step: DecoderStep, decoder: Decoder, batch: StepBatch) -> DecoderStep:
    """Returns the step with an embedding and a multimodal rope position for each of its tokens."""
    if all(_is_fed_with_positions(sequence) for sequence in batch):
        return _with_fed_inputs(step, decoder, batch)
    embeddings = decoder.model.get_input_embeddings()(step.tokens.clamp(min=0)).to(decoder.dtype)
    rope = step.positions.float().repeat(_ROPE_AXES, 1)
    deepstack_rows: list[int] = []
    deepstack: list[Tensor] = []
    first_row = 0
    for sequence, piece in batch.items():
        prompt = sequence.prompt
        piece_rows = slice(first_row, first_row + len(piece.tokens))
        if prompt.positions is not None:
            rope[:, piece_rows] = _rope_positions(prompt.positions, sequence.prompt_length, piece)
        if sequence.fed_embedding is not None:
            embeddings[piece_rows] = sequence.fed_embedding
        elif prompt.embeddings is not None:
            in_piece = _embeddings_within(prompt, piece)
            offset = first_row - piece.position
            step_rows = [row + offset for row in _embedded_rows(prompt)[in_piece]]
            if step_rows:
                embeddings[step_rows] = prompt.embeddings[in_piece].to(embeddings)
            if step_rows and prompt.deepstack is not None:
                deepstack_rows += step_rows
                deepstack.append(prompt.deepstack[in_piece].to(embeddings))
        first_row = piece_rows.stop
    step = replace(step, embeddings=embeddings, rope=rope[:, None])
    if deepstack:
        mask = torch.zeros(len(embeddings), dtype=torch.bool, device=embeddings.device)
        mask[deepstack_rows] = True
        step.deepstack = mask, torch.cat(deepstack).unbind(1)
    return step


def _is_fed_with_positions(sequence: Sequence) -> bool:
    return sequence.fed_embedding is not None and sequence.prompt.positions is not None


def _with_fed_inputs(step: DecoderStep, decoder: Decoder, batch: StepBatch) -> DecoderStep:
    """Does the work of `with_inputs` for a talker's usual step, in a third of the operations."""
    positions = []
    for sequence, piece in batch.items():
        assert sequence.prompt.positions is not None
        prompt_end = sequence.prompt.positions[:, -1].tolist()
        distance = piece.position + 1 - sequence.prompt_length
        positions.append([position + distance for position in prompt_end])
    rope = torch.tensor(positions, dtype=torch.float32, device=decoder.device).T[:, None]
    embeddings = [sequence.fed_embedding.to(decoder.device, decoder.dtype) for sequence in batch]
    return replace(step, embeddings=torch.stack(embeddings), rope=rope)


def _rope_positions(prompt_positions: Tensor, prompt_length: int, piece: SequenceChunk) -> Tensor:
    """Returns a piece's positions. Past the prompt, they count on from the prompt's last."""
    stop = piece.position + len(piece.tokens)
    indices = torch.arange(piece.position, stop, device=prompt_positions.device)
    in_prompt = indices.clamp(max=prompt_length - 1)
    return prompt_positions[:, in_prompt] + (indices - in_prompt)


def _embedded_rows(prompt: Prompt) -> abc.Sequence[int]:
    """Returns the positions in the prompt that its `embeddings` are for."""
    return range(len(prompt.tokens)) if prompt.rows is None else prompt.rows


def _embeddings_within(prompt: Prompt, piece: SequenceChunk) -> slice:
    """Returns which of the prompt's `embeddings` belong to this piece's tokens."""
    rows = _embedded_rows(prompt)
    stop = piece.position + len(piece.tokens)
    return slice(bisect_left(rows, piece.position), bisect_left(rows, stop))
