"""Gives a step the embeddings and rope positions of the sequences that have their own."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from omni_core.integrations.decoding.decoder import BLOCK, Decoder, Piece, Step
from omni_core.stages.text.engine import Prompt


def salts_of(prompt: Prompt) -> dict[int, bytes]:
    """For each block that its tokens alone do not describe, a digest of the rest."""
    digests: dict[int, Any] = {}

    def add(name: str, rows: Any, values: Tensor) -> None:
        data = values.contiguous().cpu().view(torch.uint8).numpy()
        for row, own in zip(rows, data, strict=True):
            digest = digests.setdefault(row // BLOCK, blake2b())
            digest.update(f"{name} {row}".encode())
            digest.update(own)

    for name in ("embeddings", "deepstack"):
        if (values := getattr(prompt, name)) is not None:
            add(name, _rows(prompt), values)
    if prompt.positions is not None:
        places = prompt.positions.T.cpu().double()
        jumps = (places.diff(dim=0, prepend=places.new_full((1, 3), -1)) != 1).any(1)
        add("positions", jumps.nonzero()[:, 0].tolist(), places[jumps])
    return {block: digest.digest() for block, digest in digests.items()}


def with_inputs(step: Step, decoder: Decoder, batch: Mapping[Any, Piece]) -> Step:
    """`batch` has the scheduler's sequences."""
    if all(own.fed is not None and own.prompt.positions is not None for own in batch):
        return _fed(step, decoder, batch)
    x = decoder.model.get_input_embeddings()(step.tokens.clamp(min=0)).to(decoder.dtype)
    rope, first = step.positions.float().repeat(3, 1), 0
    deep_rows, deep = list[int](), list[Tensor]()
    for sequence, piece in batch.items():
        start, count, prompt = piece.position, len(piece.tokens), sequence.prompt
        own = slice(first, first + count)
        if prompt.positions is not None:
            places = torch.arange(start, start + count, device=prompt.positions.device)
            known = places.clamp(max=sequence.prompt_length - 1)
            rope[:, own] = prompt.positions[:, known] + (places - known)
        if sequence.fed is not None:
            x[own] = sequence.fed
        elif prompt.embeddings is not None:
            rows = _rows(prompt)
            given = slice(bisect_left(rows, start), bisect_left(rows, start + count))
            if here := [row - start + first for row in rows[given]]:
                x[here] = prompt.embeddings[given].to(x)
            if here and prompt.deepstack is not None:
                deep_rows += here
                deep.append(prompt.deepstack[given].to(x))
        first += count
    step = replace(step, embeddings=x, rope=rope[:, None])
    if deep:
        mask = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        mask[deep_rows] = True
        step.deepstack = mask, torch.cat(deep).unbind(1)
    return step


def _fed(step: Step, decoder: Decoder, batch: Mapping[Any, Piece]) -> Step:
    """A Talker's usual step, in a third of the operations."""
    places = []
    for own, piece in batch.items():
        since = piece.position + 1 - own.prompt_length
        places.append([last + since for last in own.prompt.positions[:, -1].tolist()])
    rope = torch.tensor(places, dtype=torch.float32, device=decoder.device).T[:, None]
    x = torch.stack([own.fed.to(decoder.device, decoder.dtype) for own in batch])
    return replace(step, embeddings=x, rope=rope)


def _rows(prompt: Prompt) -> Any:
    return range(len(prompt.tokens)) if prompt.rows is None else prompt.rows
