"""The vocoder stage: a Talker's codec frames in, sound out, a chunk at a time."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core.api import (
    Audio,
    Captured,
    Chunk,
    InputError,
    MemoryEstimate,
    OmniError,
    Platform,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Tensors,
)
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni.code2wav import Code2Wav
from omni_core.families.qwen_omni.memory import estimate_vocoder
from omni_core.families.qwen_omni.parts import SpeechCheckpoint
from omni_core.families.qwen_omni.talker import CODES
from omni_core.families.qwen_omni.token2wav import Token2Wav
from omni_core.integrations.routing import route
from omni_core.options.checks import whole_number

RATE = 24_000
_CHUNK_KEYS = {
    "initial_codec_chunk_frames": 1,
    "codec_chunk_frames": 1,
    "codec_left_context_frames": 0,
}
"""The keys in the input connector's `extra` that size the chunks, each with its least value."""
_DEFAULT_CONCURRENCY = 16
"""It is high, since a request spends most of its time waiting for frames."""
_NO_TALKER = "A vocoder reads one talker, of the same model. Change its `inputs`."


class VocoderStage(Stage):
    """A VocoderStage turns a Talker's codec frames into sound, as they arrive."""

    takes = (Tensors,)
    makes = Audio
    streams_input = True
    options = ()

    def __init__(self, setup: StageSetup) -> None:
        self.check_settings(setup)
        config = StageConfig.from_spec(setup)
        self._cores = setup.cores
        self._upload = setup.platform.upload
        self._captures_graphs = config.settings.graph_capture
        parts = SpeechCheckpoint(config.model or "", config.settings)
        codec_class = Code2Wav if parts.is_qwen3 else Token2Wav
        model = parts.load(codec_class.part, setup.platform.device(), codec_class.dtype)
        route(model, config.settings)

        def capture(function: Any) -> Any:
            return Captured(function, setup.platform) if self._captures_graphs else function

        self._codec = codec_class(model, capture)
        extra = _connector_extra(config)
        block = self._codec.block
        self._chunk_sizes = {
            name: math.ceil(extra.get(name, default) / block) * block
            for name, default in zip(_CHUNK_KEYS, codec_class.sizes, strict=True)
        }
        self.components = {"vocoder": model}
        self.concurrency = config.values.get("max_num_seqs") or _DEFAULT_CONCURRENCY

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        return estimate_vocoder(spec)

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        if len(config.inputs) != 1:
            raise InputError(_NO_TALKER)
        extra = _connector_extra(config)
        for name in extra.keys() & _CHUNK_KEYS.keys():
            whole_number(name, extra[name], _CHUNK_KEYS[name], 2**31)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        SpeechCheckpoint(config.model or "", config.settings, weights=False)

    def effective(self) -> Mapping[str, Any]:
        return self._chunk_sizes | {
            "dtype": str(self._codec.model.dtype).removeprefix("torch."),
            "enforce_eager": not self._captures_graphs,
            "max_num_seqs": self.concurrency,
        }

    def check(self, request: Request) -> None:
        pass

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        codec = self._codec
        chunks = (chunk.tensors for chunk in request.upstream or () if isinstance(chunk, Tensors))
        first = next(chunks, None)
        if first is None:  # Its reader still gets a sound, of no length.
            emit(Audio(sample=0, waveform=np.zeros((1, 0), np.float32), sample_rate=RATE))
            return
        if CODES not in first or first[CODES].shape[1] != codec.codes:
            raise InputError(_NO_TALKER)

        def pause() -> None:
            with self._cores.aside():
                emit(Chunk())

        first_size, later_size, context = self._chunk_sizes.values()
        decode = codec.stream(first, request.seed, context, pause)
        frames: list[Tensor] = []

        def emit_sound_up_to(end: int) -> None:
            with self._cores.turn():
                sound = decode(self._upload(torch.cat(frames)), end).float().cpu()
            if not sound.isfinite().all():
                raise OmniError("The vocoder's output has NaNs. Try --dtype float32.")
            if len(sound):
                emit(Audio(sample=0, waveform=sound[None].numpy(), sample_rate=RATE))

        chunk_end = first_size
        for tensors in chain([first], chunks):
            for frame in tensors[CODES].split(1):
                frames.append(frame)
                if len(frames) == chunk_end + codec.ahead:
                    emit_sound_up_to(chunk_end)
                    chunk_end += later_size
        emit_sound_up_to(len(frames))

    def close(self) -> None:
        self.components = {}
        del self._codec


def _connector_extra(config: StageConfig) -> Mapping[str, Any]:
    (connector,) = config.inputs.values()
    return connector.extra
