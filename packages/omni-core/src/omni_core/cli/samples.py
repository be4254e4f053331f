"""Runs the request of `omni generate`, and saves each sample as soon as it is finished."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from PIL.Image import Image

from omni_core.api import Chunk, InputError, Notice, Picture, Segment, Text, Video
from omni_core.cli.display import Display, is_heard, timed_line
from omni_core.media.images import contact_sheet, write_image
from omni_core.plugin import OmniError
from omni_core.runtime.destination import Destination
from omni_core.runtime.request_group import PipelineRun, RequestGroup, RunEnded
from omni_core.runtime.result import Result, pictures_of, result_of, writers_of


class Samples:
    """Gathers the chunks of a call into samples, and shows and saves each finished one.

    Pictures and texts say themselves when they are complete. Sound comes in pieces, and a video
    may be followed by its sound, so each such sample is made a job, and is complete when that ends.
    """

    def __init__(
        self, jobs: Sequence[PipelineRun], seed: int, destination: Destination | None
    ) -> None:
        """With no destination, the samples are only shown."""
        jobs = [part for job in jobs for part in _split(job)]
        self._prompt_of = [job.position for job in jobs]
        # With a position of its own for each job, a chunk's `request` says which job made it.
        self.jobs = [job._replace(position=index) for index, job in enumerate(jobs)]
        self._seed, self._destination = seed, destination
        self._is_single = sum(job.legs[0].task.request.n for job in jobs) == 1
        self._display = Display(self.jobs, seed, destination.path if destination else None)
        self._unsaved: defaultdict[int, dict[int, list[Chunk]]] = defaultdict(dict)  # Job, sample.
        self._segments: defaultdict[int, list[Segment]] = defaultdict(list)
        self._pictures: dict[tuple[int, int], list[Image]] = defaultdict(list)
        self._finished: list[tuple[int, int]] = []

    def run(self, call: RequestGroup) -> None:
        """`call` is the one for `self.jobs`, and has not been started."""
        call.reports_ends = True
        try:
            call.start()
            for chunk in iter(call.take, None):
                self._add(chunk)
                self._display.show(chunk)
                self._save_finished()
        except BaseException:
            call.stop(OmniError("The request was cancelled."))
            # A stream is left alone, since it may hold half a file already.
            if self._destination is not None and not self._destination.is_stream:
                self._rescue(call, self._destination)
            raise
        finally:
            self._display.close()
        self._save_contact_sheet()

    def _rescue(self, call: RequestGroup, destination: Destination) -> None:
        """Saves what was finished, but not yet written, when the run failed or was interrupted."""
        with suppress(Exception):  # A call that was stopped ends by raising.
            for chunk in iter(call.take, None):
                self._add(chunk)
        # A picture or a video is whole even if a later stage fails. It is not what the run was to
        # make, though, so it must not take the name that the user gave.
        if destination.is_folder:
            for index, unsaved in self._unsaved.items():
                for sample, chunks in unsaved.items():
                    if any(isinstance(chunk, Picture | Video) for chunk in chunks):
                        self._finished.append((index, sample))
        with suppress(OmniError, OSError):  # The first error is the one to report.
            self._save_finished()

    def _add(self, chunk: Chunk) -> None:
        job, unsaved = self.jobs[chunk.request], self._unsaved[chunk.request]
        if isinstance(chunk, RunEnded):
            self._finished += [(job.position, sample) for sample in sorted(unsaved)]
        elif isinstance(chunk, Segment):
            if not is_heard(chunk, job):
                self._segments[job.position].append(chunk)
        elif hasattr(chunk, "sample") and not isinstance(chunk, Notice):
            sample = chunk.sample
            unsaved.setdefault(sample, []).append(chunk)
            is_last = isinstance(chunk, Picture) or (
                isinstance(chunk, Text) and chunk.finish_reason
            )
            if is_last and job.legs[0].task.request.n > 1:
                self._finished.append((job.position, sample))

    def _save_finished(self) -> None:
        while self._finished:
            index, sample = self._finished[0]
            # It stays in line until it is written, so that Ctrl-C in between does not lose it.
            if chunks := self._unsaved[index].get(sample):
                self._save(index, sample, result_of(chunks, self._seed + sample))
                del self._unsaved[index][sample]
            del self._finished[0]

    def _save(self, index: int, sample: int, result: Result) -> None:
        if segments := self._segments[index]:
            result = replace(result, texts=["\n".join(map(timed_line, segments))])
        self._display.finish(index, sample, result)
        if self._destination is None:
            return
        kind, writers = writers_of(result, self._destination)
        is_alone = len(self.jobs[index].legs) == 1
        if kind == "audio" and is_alone and not any(a.waveform.size for a in result.audios):
            raise InputError("The prompt has nothing to say aloud. Give some words with --prompt.")
        is_single = self._is_single and len(writers) == 1
        prompt_number = self._prompt_of[index] + 1 if any(self._prompt_of) else None
        for write in writers:
            path = self._destination.write_sample(
                kind, write, result.seed, is_single, prompt_number
            )
            self._display.saved(path)
        if kind == "image":
            self._pictures[index, sample] += pictures_of(result)

    def _save_contact_sheet(self) -> None:
        pictures = [picture for key in sorted(self._pictures) for picture in self._pictures[key]]
        if self._destination is not None and len(pictures) > 1:
            write = partial(write_image, contact_sheet(pictures))
            self._display.saved(self._destination.write_contact_sheet(write))


def _split(job: PipelineRun) -> list[PipelineRun]:
    """A job for each sample, unless it makes pictures or texts, which gain from one batch."""
    leg, request = job.legs[0], job.legs[0].task.request
    if request.n == 1 or leg.pool.info.makes in (Picture, Text):
        return [job]
    jobs = []
    for sample in range(request.n):
        task = replace(leg.task, request=replace(request, n=1, seed=request.seed + sample))
        jobs.append(PipelineRun(job.position, sample, [replace(leg, task=task)]))
    return jobs
