"""Stages with no model, which repeat their prompt, so that any mix-up of requests shows."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from omni_core.api import Chunk, Request, Stage, StageSetup, Tensors, Text

STEP_SECONDS = 0.002
_BYTES = 128 * 1024  # Enough to go by shared memory.


class Echo(Stage):
    concurrency = 8

    def __init__(self, setup: StageSetup) -> None:
        pass

    @property
    def makes(self) -> type[Chunk]:
        return Text

    def check(self, request: Request) -> None:
        pass

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        for word in (request.prompt or "").split():
            time.sleep(STEP_SECONDS)
            emit(self.chunk(f"{word} "))

    def chunk(self, word: str) -> Chunk:
        return Text(sample=0, text=word)

    def close(self) -> None:
        pass


class Pack(Echo):
    @property
    def makes(self) -> type[Chunk]:
        return Tensors

    def chunk(self, word: str) -> Chunk:
        padded = bytearray(word.encode().ljust(_BYTES, b"\0"))
        return Tensors(sample=0, tensors={"word": torch.frombuffer(padded, dtype=torch.uint8)})


class Unpack(Echo):
    takes, streams_input = (Tensors,), True

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        chunks: Any = request.upstream
        for chunk in chunks:
            emit(self.chunk(chunk.tensors["word"].numpy().tobytes().rstrip(b"\0").decode()))


def deploy_file(folder: Path, *kinds: type[Stage], **top: object) -> Path:
    """A chain of these stages. The folder must be on the path of whatever opens it."""
    (info := folder / "bench_stages-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bench-stages\nVersion: 1\n")
    entries = (f"{kind.__name__} = {kind.__module__}:{kind.__name__}\n" for kind in kinds)
    (info / "entry_points.txt").write_text("[omni.stages]\n" + "".join(entries))
    stages = [{"stage_id": i, "kind": kind.__name__} for i, kind in enumerate(kinds)]
    (file := folder / "deploy.yaml").write_text(json.dumps({"stages": stages, **top}))
    return file
