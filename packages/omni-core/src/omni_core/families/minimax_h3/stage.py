"""MiniMax-H3 as a diffusion stage: the whole model, or its encoder, denoiser or decoder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from omni_core.api import (
    Chunk,
    InputError,
    Picture,
    Progress,
    Request,
    StageSetup,
    StageSpec,
    Tensors,
    Text,
    Video,
)
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.families.minimax_h3 import fasth3, options, references
from omni_core.families.minimax_h3.checkpoint import H3Checkpoint
from omni_core.families.minimax_h3.pipeline import FPS, size_of, task_of
from omni_core.stages.diffusion.batching import Batch, BatchMember
from omni_core.stages.diffusion.frames import Frames
from omni_core.stages.diffusion.outputs import chunks_of
from omni_core.stages.diffusion.stage import DiffusionStage

_SCHEDULERS = {"scheduler": "flow_shift", "audio_scheduler": "audio_flow_shift"}
_HANDED = {"denoiser": ("encoder", "prompt_embeds"), "decoder": ("denoiser", "audio_latents")}


class H3Stage(DiffusionStage):
    def __init__(self, setup: StageSetup) -> None:
        self.check_settings(setup)
        config = StageConfig.from_spec(setup)
        checkpoint = H3Checkpoint(config)
        self._parts, self._denoisers = checkpoint.parts, checkpoint.denoisers
        self._is_fast = checkpoint.fasth3 is not None
        self.takes, _ = self.expected_edges(setup, may_read_model=False)
        self.options = {name for part in self._parts for name in options.OPTIONS[part]}
        setup = replace(setup, expected_request=_sized(setup.expected_request))
        super().__init__(setup, checkpoint, checkpoint.settings)
        self.pipeline._execution_device = setup.platform.device()

    @classmethod
    def inspect_checkpoint(cls, config: StageConfig) -> tuple[H3Checkpoint, Settings]:
        checkpoint = H3Checkpoint(config, weights=False)
        return checkpoint, checkpoint.settings

    @classmethod
    def needs_prompt(cls, config: StageConfig) -> bool:
        return True

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        """Refuses a part that lacks the stage before it."""
        part = spec.settings.get("model_stage")
        if part in _HANDED and not spec.settings.get("inputs"):
            raise InputError(f"The {part} needs the {_HANDED[part][0]} before it. Add that stage.")

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        cls.inspect_checkpoint(StageConfig.from_spec(spec))

    @classmethod
    def expected_edges(
        cls, spec: StageSpec, may_read_model: bool
    ) -> tuple[tuple[type[Chunk], ...], type[Chunk] | None]:
        part = spec.settings.get("model_stage")
        takes = (Tensors,) if part in ("denoiser", "decoder") else (Text, Picture)
        makes = Tensors if part in ("encoder", "denoiser") else Video
        return takes, makes

    @property
    def makes(self) -> type[Chunk]:
        return Video if "decoder" in self._parts else Tensors

    def effective(self) -> Mapping[str, Any]:
        pipeline, defaults = self.pipeline, {"fps": FPS}
        if "encoder" in self._parts:
            clip = pipeline.work_for(self._stated)
            defaults |= {"width": clip.width, "height": clip.height, "num_frames": clip.frames}
        return {
            **super().effective(),
            "dtype": self._settings.dtype,
            "default_sampling_params": defaults | self._stated,
            "frame_step": pipeline.vae_frames_per_chunk,
            "frame_offset": pipeline.vae_latents_per_chunk,
        }

    def check(self, request: Request) -> None:
        if "denoiser" in self._parts:
            options.steps_of(request.options, self._is_fast)
        if request.upstream is None:
            inputs = self._inputs(request)
            planned = _sized(_aimed(request, inputs), inputs)
            if self._batcher.busy.acquire(blocking=False):
                try:
                    self._model.check(planned)
                finally:
                    self._batcher.busy.release()

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self._batcher.run(BatchMember(request, emit, likeness=None, room=1))

    def _inputs(self, request: Request) -> dict[str, Any]:
        task, inputs = options.encoder_inputs(self.pipeline, request, self._stated, self._denoisers)
        options.check_task(task, self._denoisers, self._is_fast)
        return inputs

    @torch.no_grad()
    def _serve(self, batch: Batch) -> None:
        request, latest = batch.members[0].request, Progress(step=0, total=0)

        def report(sample: int, step: int, total: int) -> None:
            nonlocal latest
            batch.send(latest := Progress(step=sample * total + step, total=request.n * total))

        def pause() -> None:
            batch.send(latest)

        encoded = self._encode(request, pause) if "encoder" in self._parts else self._given(request)
        request = _aimed(request, encoded)
        for sample in range(request.n):
            tensors = encoded
            if "denoiser" in self._parts:
                tensors = self._denoise(request, encoded, sample, partial(report, sample))
            if "decoder" not in self._parts:
                batch.send(Tensors(sample=sample, tensors=tensors))
                continue
            report(sample, steps := int(tensors["steps"]), steps)
            for chunk in self._decode(request, tensors, sample, pause):
                batch.send(chunk)

    def _given(self, request: Request) -> Mapping[str, torch.Tensor]:
        source, key = _HANDED[self._parts[0]]
        chunks = [chunk for chunk in request.upstream or () if isinstance(chunk, Tensors)]
        if len(chunks) != 1 or key not in chunks[0].tensors:
            raise InputError(f"The {self._parts[0]} reads only the {source}. Change its `inputs`.")
        return chunks[0].tensors

    def _encode(self, request: Request, pause: Callable[[], None]) -> Any:
        inputs, rate = self._inputs(request), self.pipeline.audio_sampling_rate
        if sources := inputs["references"]:
            inputs["references"] = [
                references.decode(s, inputs["num_frames"], rate) for s in sources
            ]
        with self._model.serving(_sized(_aimed(request, inputs), inputs)):
            return self.pipeline.encode(inputs, pause)

    def _denoise(self, request: Request, given: Any, sample: int, report: Any) -> Any:
        options.check_task(task_of(given), self._denoisers, self._is_fast)
        steps = options.steps_of(request.options, self._is_fast)
        generator = torch.Generator("cpu").manual_seed(request.seed + sample)
        size = size_of(given) | {"context": self.pipeline.context_of(given)}
        with self._model.serving(_sized(request, size)), self._scheduled(request, generator):
            return self.pipeline(given, steps, generator, report)

    def _decode(self, request: Request, given: Any, sample: int, pause: Any) -> list[Chunk]:
        size = size_of(given)
        with self._model.serving(_sized(request, size)):
            frames = Frames(self.pipeline.frames(given, pause))
            pause()
            output = SimpleNamespace(videos=[frames], audio=self.pipeline.sound(given))
        return chunks_of(output, self.pipeline, range(sample, sample + 1), size, FPS)

    @contextmanager
    def _scheduled(self, request: Request, generator: torch.Generator) -> Iterator[None]:
        """Each sample has schedulers of its own."""
        earlier = {name: getattr(self.pipeline, name) for name in _SCHEDULERS}
        try:
            for name, option in _SCHEDULERS.items():
                stock = earlier[name]
                if self._is_fast:
                    own = type(stock)(shift_provided_sigmas=False)
                    sigmas = fasth3.sigmas(fasth3.SHIFTS[option])
                    own.set_timesteps = partial(own.set_timesteps, sigmas=sigmas)
                else:
                    shift = request.options.get(option, stock.shift)
                    own = stock.from_config(stock.config, shift=shift)
                own.step = partial(own.step, generator=generator)  # The blocks pass none.
                setattr(self.pipeline, name, own)
            yield
        finally:
            vars(self.pipeline).update(earlier)


def _aimed(request: Request, inputs: Mapping[str, Any]) -> Request:
    """Gives its LoRAs to the denoiser that will run."""
    if inputs.get("references") is None or (loras := request.options.get("lora")) is None:
        return request
    return replace(request, options={**request.options, "lora": options.for_references(loras)})


def _sized(request: Request | None, size: Mapping[str, Any] | None = None) -> Any:
    """The request as memory planning and adapters see it."""
    if request is None or size is None:
        return request and replace(request, input=None)
    own = {name: value for name, value in request.options.items() if name == "lora"}
    return replace(request, input=None, n=1, options={**own, **size})
