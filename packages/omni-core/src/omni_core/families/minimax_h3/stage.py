"""MiniMax-H3 as a diffusion stage: the whole model, or its encoder, denoiser or decoder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
from omni_core.families.minimax_h3 import references, samplers
from omni_core.families.minimax_h3.adaln import AdalnCache
from omni_core.families.minimax_h3.checkpoint import H3Checkpoint
from omni_core.families.minimax_h3.keys import parts_of
from omni_core.families.minimax_h3.options import (
    DENOISERS,
    OPTIONS_BY_PART,
    check_task,
    denoising_steps,
    encoder_inputs,
    for_references,
    options_model_for,
)
from omni_core.families.minimax_h3.pipeline import FPS, size_of, task_of
from omni_core.families.minimax_h3.provenance import clip_provenance, packed, unpacked
from omni_core.stages.diffusion.batching import Batch, BatchMember
from omni_core.stages.diffusion.frames import FramesOnDisk
from omni_core.stages.diffusion.outputs import chunks_of
from omni_core.stages.diffusion.stage import DiffusionStage

_SHIFT_OPTIONS = {"scheduler": "flow_shift", "audio_scheduler": "audio_flow_shift"}
"""By scheduler, the option that sets its shift."""
_UPSTREAM = {"denoiser": ("encoder", "prompt_embeds"), "decoder": ("denoiser", "audio_latents")}
"""By part, the part that it reads from, and a tensor by which that one's output is recognized."""


class H3Stage(DiffusionStage):
    """An H3Stage runs MiniMax-H3, or the parts of it that its keys name."""

    options_model = options_model_for(OPTIONS_BY_PART)
    options = None  # Which of them it reads depends on its part.

    def __init__(self, setup: StageSetup) -> None:
        self.check_settings(setup)
        self._stage_config = StageConfig.from_spec(setup)
        checkpoint = H3Checkpoint(self._stage_config)
        self._parts = checkpoint.parts
        self._denoisers = checkpoint.denoisers
        self._student = checkpoint.student
        if setup.expected_request is not None:  # The memory plan must not open the inputs.
            setup = replace(setup, expected_request=replace(setup.expected_request, input=None))
        super().__init__(setup, checkpoint, checkpoint.settings)
        self.takes, _ = self.expected_edges(setup, may_read_model=False)
        self.options_model = options_model_for(self._parts)
        self.options = frozenset(self.options_model.declared())
        self.pipeline.compute_device = setup.platform.device()
        self._adaln_caches = {
            name: AdalnCache(
                self.components[name],
                setup.platform,
                checkpoint.adaln_cache_bytes,
                self._model.ranks.tensor,
            )
            for name in self._denoisers
            if "denoiser" in self._parts
        }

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
        part = parts_of(spec.settings)[0]
        if part in _UPSTREAM and not spec.settings.get("inputs"):
            source, _ = _UPSTREAM[part]
            raise InputError(f"The {part} needs the {source} before it. Add that stage.")

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        cls.inspect_checkpoint(StageConfig.from_spec(spec))

    @classmethod
    def expected_edges(
        cls, spec: StageSpec, may_read_model: bool
    ) -> tuple[tuple[type[Chunk], ...], type[Chunk] | None]:
        parts = parts_of(spec.settings)
        takes = (Text, Picture) if "encoder" in parts else (Tensors,)
        makes = Video if "decoder" in parts else Tensors
        return takes, makes

    @property
    def makes(self) -> type[Chunk]:
        return Video if "decoder" in self._parts else Tensors

    def effective(self) -> Mapping[str, Any]:
        pipeline = self.pipeline
        defaults = {"fps": FPS}
        if "encoder" in self._parts:
            clip = pipeline.work_for(self._default_options)
            defaults |= {"width": clip.width, "height": clip.height, "num_frames": clip.frames}
        return {
            **super().effective(),
            "dtype": self._settings.dtype,
            "default_sampling_params": defaults | self._default_options,
            "frame_step": pipeline.vae_frames_per_chunk,
            "frame_offset": pipeline.vae_latents_per_chunk,
        }

    def explain(self) -> Sequence[str]:
        caches = [f"{name}: {cache.describe()}" for name, cache in self._adaln_caches.items()]
        return [*super().explain(), *caches]

    def close(self) -> None:
        self._adaln_caches = {}
        super().close()

    def check(self, request: Request) -> None:
        if "denoiser" in self._parts:
            denoising_steps(request, self._student)
            self._check_sampler(request.options.get("sampler") or "euler")
        if request.upstream is None:
            inputs = self._encoder_inputs(request)
            planned = _for_planning(_with_routed_loras(request, inputs), inputs)
            # If another request is running, memory is checked when this one's turn comes.
            if self._batcher.busy.acquire(blocking=False):
                try:
                    self._model.check(planned)
                finally:
                    self._batcher.busy.release()

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self._batcher.run(BatchMember(request, emit, batch_key=None, max_samples=1))

    def _check_sampler(self, sampler: object) -> None:
        if sampler != "euler" and self.pipeline.scheduler.config.stochastic_sampling:
            raise InputError(
                "This checkpoint's scheduler adds fresh noise, which only Euler's method allows. "
                "Leave `sampler` out."
            )
        if sampler == "heun" and self._settings.cache:
            raise InputError(
                "`heun` takes two passes a step, and a step cache counts one. Choose "
                "`res_multistep`, or leave the cache out."
            )

    def _encoder_inputs(self, request: Request) -> dict[str, Any]:
        defaults = self._default_options
        task, inputs = encoder_inputs(self.pipeline, request, defaults, self._denoisers)
        check_task(task, self._denoisers, self._student)
        return inputs

    @torch.no_grad()
    def _serve(self, batch: Batch) -> None:
        request = batch.members[0].request
        progress = Progress(step=0, total=0)

        def report(sample: int, step: int, total: int) -> None:
            nonlocal progress
            progress = Progress(step=sample * total + step, total=request.n * total)
            batch.send(progress)

        def pause() -> None:
            batch.send(progress)

        if "encoder" in self._parts:
            encoded = self._encode(request, pause)
        else:
            encoded = self._upstream_tensors(request)
        request = _with_routed_loras(request, encoded)
        for sample in range(request.n):
            tensors = encoded
            if "denoiser" in self._parts:
                tensors = self._denoise(request, encoded, sample, partial(report, sample))
            if "decoder" not in self._parts:
                batch.send(Tensors(sample=sample, tensors=tensors))
                continue
            steps = int(tensors["steps"])
            report(sample, steps, steps)
            for chunk in self._decode(request, tensors, sample, pause):
                batch.send(chunk)

    def _upstream_tensors(self, request: Request) -> Mapping[str, torch.Tensor]:
        source, key = _UPSTREAM[self._parts[0]]
        chunks = [chunk for chunk in request.upstream or () if isinstance(chunk, Tensors)]
        if len(chunks) != 1 or key not in chunks[0].tensors:
            raise InputError(f"The {self._parts[0]} reads only the {source}. Change its `inputs`.")
        return chunks[0].tensors

    def _encode(self, request: Request, pause: Callable[[], None]) -> Any:
        inputs = self._encoder_inputs(request)
        if inputs["references"]:
            rate = self.pipeline.audio_sampling_rate
            inputs["references"] = [
                references.decode(source, inputs["num_frames"], rate)
                for source in inputs["references"]
            ]
        with self._model.serving(_for_planning(_with_routed_loras(request, inputs), inputs)):
            return self.pipeline.encode(inputs, pause) | {"prompt": packed(request.prompt)}

    def _denoise(
        self, request: Request, encoded: Any, sample: int, report: Callable[[int, int], None]
    ) -> Any:
        check_task(task_of(encoded), self._denoisers, self._student)
        steps = denoising_steps(request, self._student)
        seed = request.seed + sample
        generator = torch.Generator("cpu").manual_seed(seed)
        size = size_of(encoded) | {"context": self.pipeline.context_of(encoded)}
        with (
            self._model.serving(_for_planning(request, size)),
            self._fresh_schedulers(request, generator),
            self._adaln_caches[DENOISERS[task_of(encoded)]].serving(),
        ):
            latents = self.pipeline(encoded, steps, generator, report)
        request = replace(request, prompt=unpacked(encoded, "prompt"))
        provenance = clip_provenance(self.pipeline, self._stage_config, request, seed, steps)
        return latents | {"provenance": packed(provenance)}

    def _decode(
        self, request: Request, latents: Any, sample: int, pause: Callable[[], None]
    ) -> list[Chunk]:
        size = size_of(latents)
        with self._model.serving(_for_planning(request, size)):
            frames = FramesOnDisk(self.pipeline.frames(latents, pause))
            pause()
            output = SimpleNamespace(videos=[frames], audio=self.pipeline.sound(latents))
        chunks: Any = chunks_of(output, self.pipeline, range(sample, sample + 1), size, FPS)
        provenance = unpacked(latents, "provenance")
        return [replace(chunk, provenance=provenance) for chunk in chunks]

    @contextmanager
    def _fresh_schedulers(self, request: Request, generator: torch.Generator) -> Iterator[None]:
        """Gives the pipeline new schedulers for one sample, with its shifts and its generator."""
        originals = {name: getattr(self.pipeline, name) for name in _SHIFT_OPTIONS}
        try:
            for name, option in _SHIFT_OPTIONS.items():
                original = originals[name]
                if self._student:
                    scheduler = type(original)(shift_provided_sigmas=False)
                    sigmas = self._student.sigmas(option)
                    scheduler.set_timesteps = partial(scheduler.set_timesteps, sigmas=sigmas)
                else:
                    shift = request.options.get(option, original.shift)
                    sampler: Any = request.options.get("sampler") or "euler"
                    scheduler = samplers.SCHEDULERS[sampler].from_config(
                        original.config, shift=shift
                    )
                # The stock blocks pass no generator.
                scheduler.step = partial(scheduler.step, generator=generator)
                setattr(self.pipeline, name, scheduler)
            yield
        finally:
            vars(self.pipeline).update(originals)


def _with_routed_loras(request: Request, inputs: Mapping[str, Any]) -> Request:
    """Returns the request with its LoRAs given to the denoiser that will run."""
    loras = request.options.get("lora")
    if inputs.get("references") is None or loras is None:
        return request
    return replace(request, options={**request.options, "lora": for_references(loras)})


def _for_planning(request: Request, size: Mapping[str, Any]) -> Request:
    """Returns one sample of the request, as memory planning and adapters see it."""
    lora = {"lora": request.options["lora"]} if "lora" in request.options else {}
    return replace(request, input=None, n=1, options={**lora, **size})
