"""Passes a stage's chunks to the stages that read them, and to the caller."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from omni_core.api import (
    Audio,
    Chunk,
    Notice,
    Preview,
    Progress,
    Segment,
    Tensors,
    Text,
    Transcript,
)
from omni_core.runtime.executors.base import ChunkRef, TaskOutput
from omni_core.runtime.graph import PipelineRun, StageTask
from omni_core.runtime.pipe import Pipe
from omni_core.runtime.replay import RetryBuffer
from omni_core.runtime.replica import Replica
from omni_core.runtime.text_chunks import text_with_origin

_FIRST_CHUNK_TIMINGS = {Text: "first_text", Audio: "first_audio"}


class GroupListener:
    """A GroupListener hears of a request group's changes, from any thread. This one ignores them.

    Hearing has two parts, so that the changes of many groups can share one wake-up.
    """

    def note_change(self) -> None:
        """Is called when the group's `is_ready` or `ended` may have changed."""

    def wake(self) -> None:
        """Is called soon after `note_change`."""


class RunDestinations(NamedTuple):
    """RunDestinations holds the places to which the chunks of one run go."""

    inboxes: Mapping[int, Pipe]
    """By stage id, the chunks that wait for that stage."""
    caller: Pipe
    listener: GroupListener
    record_time: Callable[[str], None]
    """Records that the moment of this name has come, unless it came before."""
    raise_if_stopped: Callable[[], None]


class ChunkForwarder(TaskOutput):
    """A ChunkForwarder is the `emit` of one task on one replica."""

    def __init__(
        self,
        run: PipelineRun,
        task: StageTask,
        destinations: RunDestinations,
        replica: Replica,
        retry: RetryBuffer | None,
    ) -> None:
        self._run = run
        self._task = task
        self._stage_id = task.stage_id
        self._to = destinations
        self._replica = replica
        self._retry = retry
        self._pipes = [destinations.caller]
        self._direct_readers = []
        for reader in task.readers:
            reader_id = reader.config.stage_id
            self._pipes.append(destinations.inboxes[reader_id])
            if reader_id not in task.executor_task.connector_readers:
                self._direct_readers.append((reader.info.takes, destinations.inboxes[reader_id]))
        self._timings_to_record = dict(_FIRST_CHUNK_TIMINGS)

    def __call__(self, chunk: Chunk) -> None:
        self._to.raise_if_stopped()
        if type(chunk) is Chunk:
            return  # A bare chunk only asks whether the request has been stopped.
        if not self.offer(chunk):
            # Its whole batch may wait too.
            with self._replica.waiting(self._replica.info.concurrency):
                self._forward(chunk, Pipe.put)
        self.flush()

    def offer(self, chunk: Chunk) -> bool:
        if type(chunk) is Chunk:
            return False
        for pipe in self._pipes:
            if not pipe.has_room():
                return False
        self._forward(chunk, Pipe.put_now)
        return True

    def flush(self) -> None:
        self._to.listener.wake()

    def _forward(self, chunk: Chunk, put: Callable[[Pipe, Chunk], None]) -> None:
        self._replica.note_progress()
        if self._retry is not None and not isinstance(chunk, Progress | Preview):
            self._retry.forget()
        if type(chunk) is Text:
            chunk = text_with_origin(chunk, self._run.position, self._stage_id)
        else:
            chunk = replace(chunk, request=self._run.position, stage=self._stage_id)
        if isinstance(chunk, ChunkRef):
            put(self._to.inboxes[chunk.to], chunk)
            return
        for takes, inbox in self._direct_readers:
            if isinstance(chunk, takes) and not isinstance(chunk, Progress | Notice | Preview):
                put(inbox, chunk)
        output = _as_output(chunk, self._run, self._task)
        if output is None:
            return
        if timing := self._timings_to_record.pop(type(output), None):
            self._to.record_time(timing)
        put(self._to.caller, output)
        self._to.listener.note_change()


def _as_output(chunk: Any, run: PipelineRun, task: StageTask) -> Chunk | None:
    """Returns the chunk as the caller should get it, or None if it is only for other stages."""
    # Every sample has the same transcript, so only the first reports it.
    is_transcript = task.makes_transcript and run.first_sample == 0
    if is_transcript and isinstance(chunk, Text) and chunk.text:
        return Transcript(request=chunk.request, stage=chunk.stage, text=chunk.text)
    if not task.makes_output:
        is_timed_transcript = is_transcript and isinstance(chunk, Segment)
        if not (is_timed_transcript or isinstance(chunk, Progress | Notice)):
            return None
    if isinstance(chunk, Tensors) and task.readers:
        return None  # They are hidden states, for the stage that speaks.
    if run.first_sample and getattr(chunk, "sample", None) is not None:
        chunk = replace(chunk, sample=chunk.sample + run.first_sample)
    output: Chunk = chunk
    return output
