"""Runs the request of `omni generate`, and saves each sample as soon as it is finished."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from PIL.Image import Image

from omni_core.api import (
    Chunk,
    Embedding,
    InputError,
    Notice,
    Picture,
    Preview,
    Segment,
    Text,
    Video,
)
from omni_core.cli.display import Display, SampleKey, is_question, timed_line
from omni_core.media.images import contact_sheet, write_image
from omni_core.media.metadata import ProvenanceLevel
from omni_core.plugin import OmniError
from omni_core.runtime.destination import Destination
from omni_core.runtime.graph import PipelineRun
from omni_core.runtime.request_group import CANCELLED, RequestGroup, RunEnded
from omni_core.runtime.result import Result, pictures_of, result_of, writers_of
from omni_core.runtime.several_inputs import input_paths


class Samples:
    """Gathers the chunks of a call into samples, and shows and saves each finished one.

    Pictures and texts say themselves when they are complete. Sound comes in pieces, and a video
    may be followed by its sound, so each such sample gets a run, and is complete when that ends.
    """

    def __init__(
        self,
        runs: Sequence[PipelineRun],
        seed: int,
        destination: Destination | None,
        input_stems: Mapping[int, str],
        shows_times: bool,
        provenance_level: ProvenanceLevel | None = None,
    ) -> None:
        """With no destination, the samples are only shown.

        `input_stems` names the outputs of the requests at those positions, if they go in a folder.
        With `shows_times`, a transcript's text is a line for each segment, after its times.
        """
        self._has_several_samples = any(run.first_sample or run.sample_count > 1 for run in runs)
        runs = [single for run in runs for single in _split_by_sample(run)]
        self._prompt_of_run = [run.position for run in runs]
        # With a position of its own for each run, a chunk's `request` says which run made it.
        self.runs = [run._replace(position=index) for index, run in enumerate(runs)]
        self._seed = seed
        self._destination = destination
        self._is_single = sum(run.sample_count for run in runs) == 1
        self._input_stems = input_stems
        self._shows_times = shows_times
        self._provenance_level = provenance_level
        output = destination.path if destination else None
        self._display = Display(self.runs, seed, output, shows_times)
        self._unsaved: defaultdict[int, dict[int, list[Chunk]]] = defaultdict(dict)
        """By run and then by sample, the chunks that have not been written yet."""
        self._segments_of_run: defaultdict[int, list[Segment]] = defaultdict(list)
        self._pictures: defaultdict[SampleKey, list[Image]] = defaultdict(list)
        self._finished: list[SampleKey] = []

    def run(self, group: RequestGroup) -> None:
        """Starts the group that was made for `self.runs`, and handles its output to the end."""
        group.reports_ends = True
        try:
            group.start()
            for chunk in iter(group.take, None):
                self._add(chunk)
                self._display.show(chunk)
                self._save_finished()
        except BaseException:
            group.stop(OmniError(CANCELLED))
            # A stream is left alone, since it may hold half a file already.
            if self._destination is not None and not self._destination.is_stream:
                self._rescue(group, self._destination)
            raise
        finally:
            self._display.close()
        self._save_contact_sheet()

    def _rescue(self, group: RequestGroup, destination: Destination) -> None:
        """Saves what was finished, but not yet written, when the run failed or was interrupted."""
        with suppress(Exception):  # A group that was stopped ends by raising.
            for chunk in iter(group.take, None):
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
        run = self.runs[chunk.request]
        unsaved = self._unsaved[run.position]
        if isinstance(chunk, RunEnded):
            self._finished += [(run.position, sample) for sample in sorted(unsaved)]
        elif isinstance(chunk, Segment):
            if not is_question(chunk, run):
                self._segments_of_run[run.position].append(chunk)
        elif isinstance(chunk, Embedding):  # The vectors of `texts` are the rows of one file.
            unsaved.setdefault(run.first_sample, []).append(chunk)
        elif hasattr(chunk, "sample") and not isinstance(chunk, Notice | Preview):
            unsaved.setdefault(chunk.sample, []).append(chunk)
            if run.sample_count > 1 and _completes_sample(chunk):
                self._finished.append((run.position, chunk.sample))

    def _save_finished(self) -> None:
        while self._finished:
            index, sample = self._finished[0]
            # It stays in line until it is written, so that Ctrl-C in between does not lose it.
            if chunks := self._unsaved[index].get(sample):
                self._save(index, sample, result_of(chunks, self._seed + sample))
                del self._unsaved[index][sample]
            del self._finished[0]

    def _save(self, index: int, sample: int, result: Result) -> None:
        result = replace(result, segments=self._segments_of_run[index])
        if self._shows_times and result.segments:
            result = replace(result, texts=["\n".join(map(timed_line, result.segments))])
        self._display.finish(index, sample, result)
        if self._destination is None:
            return
        medium, writers = writers_of(result, self._destination, self._provenance_level)
        has_one_stage = len(self.runs[index].tasks) == 1
        is_silent = not any(audio.waveform.size for audio in result.audios)
        if medium == "audio" and has_one_stage and is_silent:
            raise _nothing_to_say(self.runs[index])
        is_single = self._is_single and len(writers) == 1
        position = self._prompt_of_run[index]
        prompt_number = position + 1 if any(self._prompt_of_run) else None
        stem = self._input_stems.get(position) if self._destination.is_folder else None
        for write in writers:
            if stem:
                seed = result.seed if self._has_several_samples else None
                path = self._destination.write_named_after_input(medium, write, stem, seed)
            else:
                path = self._destination.write_sample(
                    medium, write, result.seed, is_single, prompt_number
                )
            self._display.show_path(path)
        if medium == "image":
            self._pictures[index, sample] += pictures_of(result)

    def _save_contact_sheet(self) -> None:
        pictures = [picture for key in sorted(self._pictures) for picture in self._pictures[key]]
        if self._destination is not None and len(pictures) > 1:
            write = partial(write_image, contact_sheet(pictures))
            self._display.show_path(self._destination.write_contact_sheet(write))


def _nothing_to_say(run: PipelineRun) -> InputError:
    if run.tasks[0].request.prompt is not None:
        return InputError("The prompt has nothing to say aloud. Give some words with --prompt.")
    source = input_paths([run]).get(run.position, "The input")
    return InputError(f"{source} has nothing to say aloud. Give a file with some words in it.")


def _completes_sample(chunk: Chunk) -> bool:
    return isinstance(chunk, Picture) or (isinstance(chunk, Text) and bool(chunk.finish_reason))


def _split_by_sample(run: PipelineRun) -> list[PipelineRun]:
    """Returns a run for each sample, unless it makes pictures or texts, which gain from a batch."""
    task = run.tasks[0]
    if run.sample_count == 1 or task.pool.info.makes in (Picture, Text):
        return [run]
    return [
        PipelineRun(run.position, sample, [task.with_samples(1, task.request.seed + sample)])
        for sample in range(run.sample_count)
    ]
