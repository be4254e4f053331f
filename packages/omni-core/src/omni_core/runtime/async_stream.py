"""One checked request, read from the event loop."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from omni_core.api import Chunk, OmniError
from omni_core.runtime.pipeline import Pipeline
from omni_core.runtime.request_group import PipelineRun, RequestGroup
from omni_core.runtime.result import Result, collect
from omni_core.server.metrics import Metrics


class AsyncRequestStream:
    """It starts in `with`, and yields chunks. Leaving `with` stops each stage at its next step."""

    call: RequestGroup

    def __init__(
        self,
        pipeline: Pipeline,
        metrics: Metrics,
        seed: int,
        jobs: Sequence[PipelineRun],
        since: float,
    ) -> None:
        self.seed = seed
        self._pipeline, self._metrics, self._jobs, self._since = pipeline, metrics, jobs, since
        self._changed, self._seen = asyncio.Event(), set[type[Chunk]]()

    def __enter__(self) -> Self:
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._changed.set)

        self.call = self._pipeline.call(self._jobs)
        self.call.on_change = wake
        loop.run_in_executor(None, self.call.start)  # Starting a thread waits for it to run.
        return self

    def __exit__(self, *exception: object) -> None:
        self.call.stop(OmniError("The request was cancelled."))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        self._changed.clear()
        if self.call.is_ready():
            await asyncio.sleep(0)  # A quick stage must not keep the loop to itself.
        while not self.call.is_ready():
            await self._changed.wait()
            self._changed.clear()
        if (chunk := self.call.take()) is None:
            raise StopAsyncIteration
        if type(chunk) not in self._seen:
            self._seen.add(type(chunk))
            self._metrics.first(chunk, time.perf_counter() - self._since)
        return chunk

    async def result(self) -> Result:
        """Runs it from start to end."""
        with self:
            chunks = [chunk async for chunk in self]
        return collect(chunks, self.seed, self.call.timings)[0]
