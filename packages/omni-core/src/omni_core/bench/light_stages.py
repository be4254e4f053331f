"""Defines stages with no model. They repeat their prompt, so any mix-up of requests shows."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from omni_core.api import Chunk, Request, Stage, StageSetup, Tensors, Text

STEP_SECONDS = 0.002
_BYTES = 128 * 1024  # Enough to go by shared memory.


class LightStage(Stage):
    """A LightStage loads nothing, accepts every request, and makes text."""

    def __init__(self, setup: StageSetup) -> None:
        pass

    @property
    def makes(self) -> type[Chunk]:
        return Text

    def check(self, request: Request) -> None:
        pass

    def close(self) -> None:
        pass


class Echo(LightStage):
    """An Echo emits its prompt as text, one word for each short step."""

    concurrency = 8

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        for word in (request.prompt or "").split():
            time.sleep(STEP_SECONDS)
            emit(self.chunk(f"{word} "))

    def chunk(self, word: str) -> Chunk:
        """Returns the chunk that carries one word."""
        return Text(sample=0, text=word)


class Pack(Echo):
    """A Pack emits each word inside a tensor."""

    @property
    def makes(self) -> type[Chunk]:
        return Tensors

    def chunk(self, word: str) -> Chunk:
        padded = bytearray(word.encode().ljust(_BYTES, b"\0"))
        return Tensors(sample=0, tensors={"word": torch.frombuffer(padded, dtype=torch.uint8)})


class Unpack(Echo):
    """An Unpack turns the tensors of a `Pack` back into text."""

    takes = (Tensors,)
    streams_input = True

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        chunks: Any = request.upstream
        for chunk in chunks:
            emit(self.chunk(chunk.tensors["word"].numpy().tobytes().rstrip(b"\0").decode()))


def deploy_file(folder: Path, *stage_classes: type[Stage], **top_level_keys: object) -> Path:
    """Writes a deploy file for a chain of these stages, and a plugin that declares them.

    The folder must be on the import path of whatever opens the file.
    """
    distribution = folder / "bench_stages-1.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: bench-stages\nVersion: 1\n")
    entry_points = "[omni.stages]\n"
    stages = []
    for stage_id, stage_class in enumerate(stage_classes):
        name = stage_class.__name__
        entry_points += f"{name} = {stage_class.__module__}:{name}\n"
        stages.append({"stage_id": stage_id, "kind": name})
    (distribution / "entry_points.txt").write_text(entry_points)
    file = folder / "deploy.yaml"
    file.write_text(json.dumps({"stages": stages, **top_level_keys}))
    return file
