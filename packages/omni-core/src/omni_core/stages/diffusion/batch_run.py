"""Calls a pipeline once for each group of a batch's samples, and sends out what it makes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from omni_core.api import Progress, Provenance, Request
from omni_core.stages.diffusion.arguments import COUNT_ARGUMENTS, PipelineCall
from omni_core.stages.diffusion.batching import Batch, BatchMember
from omni_core.stages.diffusion.calling import call_pipeline, with_prompts
from omni_core.stages.diffusion.denoiser_calls import merging_denoiser
from omni_core.stages.diffusion.frames import FINAL, frame_by_frame
from omni_core.stages.diffusion.joining import private_copy
from omni_core.stages.diffusion.outputs import chunks_of, flag_notices, picture
from omni_core.stages.diffusion.previews import Previewer, Previews
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.vae.notices import tiling_notices

Group = list[tuple[BatchMember, int]]
"""The samples of one call, each as the member that asked for it and its index in that request."""


class BatchRun:
    """A BatchRun is one attempt at a batch."""

    def __init__(
        self,
        request: Request,
        batch: Batch,
        call: PipelineCall,
        groups: list[Group],
        provenance_of: Callable[..., Provenance],
        previews: Previews,
    ) -> None:
        """`request` stands for all of the batch's."""
        self.has_stepped = False
        """Whether a denoising step has ended, which helps to tell whose fault a failure is."""
        self._request = request
        self._batch = batch
        self._call = call
        self._groups = groups
        self._provenance_of = provenance_of
        self._previews = previews
        self._parameters = parameters_of(call.pipeline)
        self._progress = Progress(step=0, total=0)
        self._pipeline = call.pipeline
        if batch.company is not None:
            self._pipeline = private_copy(call.pipeline, batch.pause)
        self._pauses_in_denoiser = merging_denoiser(call.pipeline) is not None

    def run(self) -> None:
        """Makes and sends every sample."""
        pipeline = self._pipeline
        if "output_type" in self._parameters:
            self._call.arguments["output_type"] = FINAL  # A PIL image would hide NaNs.
        default_scheduler = getattr(pipeline, "scheduler", None)
        try:
            if self._call.scheduler is not None:
                pipeline.scheduler = self._call.scheduler
            for index, group in enumerate(self._groups):
                self._run_group(index, group)
        finally:
            if self._call.scheduler is not None:
                pipeline.scheduler = default_scheduler

    def _run_group(self, index: int, group: Group) -> None:
        pipeline = self._pipeline
        seeds = [member.request.seed + sample for member, sample in group]
        takes_prompt = "prompt" in self._parameters
        texts = [member.request.prompt if takes_prompt else None for member, _ in group]
        count_name = next((name for name in COUNT_ARGUMENTS if name in self._parameters), None)
        convert = partial(picture, options=self._request.options, canvas=self._call.canvas)
        previewer = self._previews.previewer(pipeline, self._call, self._request)
        report = partial(self._after_step, index, previewer)
        with (
            tiling_notices() as notices,
            frame_by_frame(pipeline, convert, lambda: self._batch.send(self._progress)),
        ):
            arguments = with_prompts(self._call.arguments, texts, count_name)
            wrap_step = previewer.wrap_step if previewer else None
            output = call_pipeline(pipeline, arguments, seeds, report, wrap_step)
        call = self._call
        samples = range(len(group))
        options = self._request.options
        chunks: Any = chunks_of(
            output, pipeline, samples, options, call.fps, call.canvas, call.kept_frames
        )
        # Notices go first, so that whoever handles a sample at once already has them.
        for notice in (*notices, *(previewer.notices() if previewer else ())):
            self._batch.send(notice)
        for position, notice in flag_notices(output, seeds).items():
            member, _ = group[position]
            self._batch.send(notice, member)
        for chunk in chunks:
            member, sample = group[chunk.sample]
            provenance = self._provenance_of(
                pipeline,
                call.arguments,
                member.request,
                seed=seeds[chunk.sample],
                steps_run=self._progress.total // len(self._groups),
            )
            self._batch.send(replace(chunk, sample=sample, provenance=provenance), member)

    def _after_step(self, index: int, previewer: Previewer | None, step: int, total: int) -> None:
        """Reports a step of the group at this index, and lets other batches take theirs."""
        if step > 0:
            self.has_stepped = True
        self._progress = Progress(step=index * total + step, total=len(self._groups) * total)
        self._batch.send(self._progress)
        group = self._groups[index]
        for preview in previewer.after_step(step, total, len(group)) if previewer else ():
            member, sample = group[preview.sample]
            self._batch.send(replace(preview, sample=sample), member)
        if step < total and not self._pauses_in_denoiser:
            self._batch.pause()
