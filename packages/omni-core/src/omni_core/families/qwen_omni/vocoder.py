"""The vocoder stage: a Talker's codec frames in, sound out, a chunk at a time."""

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
    OmniError,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Tensors,
)
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni.code2wav import Code2Wav
from omni_core.families.qwen_omni.parts import Parts
from omni_core.families.qwen_omni.talker import CODES
from omni_core.families.qwen_omni.token2wav import Token2Wav
from omni_core.integrations.routing import route
from omni_core.kernels.selection import selector_of
from omni_core.options.checks import whole_number

RATE = 24_000
_SIZES = {"initial_codec_chunk_frames": 1, "codec_chunk_frames": 1, "codec_left_context_frames": 0}
"""Each with its least value."""
_NO_TALKER = "A vocoder reads one talker, of the same model. Change its `inputs`."


class VocoderStage(Stage):
    takes, streams_input, options = (Tensors,), True, ()
    makes = Audio

    def __init__(self, setup: StageSetup) -> None:
        config, selector, cores = StageConfig.from_spec(setup), selector_of(setup), setup.cores
        self.check_settings(setup)
        parts, self._cores = Parts(config.model or "", config.settings), cores
        kind = Code2Wav if parts.is_qwen3 else Token2Wav
        extra = next(iter(config.inputs.values())).extra
        sizes = [extra.get(name, usual) for name, usual in zip(_SIZES, kind.sizes, strict=True)]
        model = parts.load(kind.part, selector.platform.device(), kind.dtype)
        route(model, config.settings)
        self._replays = config.settings.graph_capture
        self._codec = kind(model, lambda f: Captured(f, selector.platform) if self._replays else f)
        self._sizes = [-(-size // self._codec.block) * self._codec.block for size in sizes]
        self.components = {"vocoder": model}
        # A request spends most of its time here waiting for frames.
        self.concurrency = config.values.get("max_num_seqs") or 16

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        """Refuses what is wrong whatever the model. It needs none of the model's files."""
        config = StageConfig.from_spec(spec)
        if len(config.inputs) != 1:
            raise InputError(_NO_TALKER)
        extra = next(iter(config.inputs.values())).extra
        for name in extra.keys() & _SIZES.keys():
            whole_number(name, extra[name], _SIZES[name], 2**31)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        Parts(config.model or "", config.settings, weights=False)

    def effective(self) -> Mapping[str, Any]:
        return dict(zip(_SIZES, self._sizes, strict=True)) | {
            "dtype": str(self._codec.model.dtype).removeprefix("torch."),
            "enforce_eager": not self._replays,
            "max_num_seqs": self.concurrency,
        }

    def check(self, request: Request) -> None:
        pass

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        def pause() -> None:
            with self._cores.aside():
                emit(Chunk())

        def send(stop: int) -> None:
            with self._cores.turn():
                sound = stream(torch.cat(frames).to(codec.model.device), stop).float().cpu()
            if not sound.isfinite().all():
                raise OmniError("The vocoder's output has NaNs. Try --dtype float32.")
            if len(sound):
                emit(Audio(sample=0, waveform=sound[None].numpy(), sample_rate=RATE))

        chunks = (chunk.tensors for chunk in request.upstream or () if isinstance(chunk, Tensors))
        if (first := next(chunks, None)) is None:  # Its reader still gets a sound, of no length.
            return emit(Audio(sample=0, waveform=np.zeros((1, 0), np.float32), sample_rate=RATE))
        codec, (stop, size, context) = self._codec, self._sizes
        if CODES not in first or first[CODES].shape[1] != codec.codes:
            raise InputError(_NO_TALKER)
        stream, frames = codec.stream(first, request.seed, context, pause), list[Tensor]()
        for frame in chain.from_iterable(own[CODES].split(1) for own in chain([first], chunks)):
            frames.append(frame)
            if len(frames) == stop + codec.ahead:
                send(stop)
                stop += size
        return send(len(frames))

    def close(self) -> None:
        self.components = {}
        del self._codec
