"""Provides `AsyncOmni`, which is `Omni` for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Self

from omni_core.api import Chunk, InputError, OmniError
from omni_core.api.cores import release_thread_pool
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.runtime.omni import Omni, pipeline_of
from omni_core.runtime.pipeline import CLOSED, Prompts
from omni_core.runtime.result import Result, collect
from omni_core.runtime.several_inputs import is_list_of_inputs, output_stems
from omni_core.runtime.sleep import DEFAULT_LEVEL, DEFAULT_TIMEOUT, SleepAck, StageIds
from omni_core.runtime.threads import submit_to_new_thread

_ABORTED = "The request was aborted."


class _AbortableCall:
    """One call of `generate` or `stream`, which can be aborted even before it has a stream."""

    def __init__(self, request_id: str | None) -> None:
        self.request_id = request_id
        self.stream: AsyncRequestStream | None = None
        self.is_aborted = False

    async def abort(self) -> None:
        self.is_aborted = True
        if self.stream is not None:
            await self.stream.stop(OmniError(_ABORTED))


class AsyncOmni:
    """An AsyncOmni takes `Omni`'s arguments, and never blocks the event loop.

    It starts in `async with`, or else on first use. Cancelling a task cancels its request.
    """

    def __init__(self, model: Any = None, *, deploy: Any = None, **settings: Any) -> None:
        self._arguments: dict[str, Any] = {"model": model, "deploy": deploy, **settings}
        self._starting: asyncio.Future[Omni] | None = None
        self._calls_by_id: dict[str, _AbortableCall] = {}
        self._is_closed = False

    async def generate(
        self,
        prompt: Prompts = None,
        *,
        input: Any = None,
        n: int = 1,
        seed: int | None = None,
        request_id: str | None = None,
        **options: Any,
    ) -> list[Result]:
        """Does as `Omni.generate` does. `request_id` names the call for `abort`."""
        call = _AbortableCall(request_id)
        async with aclosing(self._run(call, prompt, input, n, seed, options)) as output:
            chunks = [chunk async for chunk in output]
        assert call.stream is not None
        pipeline = pipeline_of(await self._started())
        files_read = await asyncio.to_thread(pipeline.files_read_for, input, options)
        stems = output_stems(call.stream.runs) if is_list_of_inputs(input) else None
        return collect(chunks, call.stream.seed, call.stream.group.timings, files_read, stems)

    def stream(
        self,
        prompt: Prompts = None,
        *,
        input: Any = None,
        n: int = 1,
        seed: int | None = None,
        request_id: str | None = None,
        **options: Any,
    ) -> AsyncIterator[Chunk]:
        """Does as `Omni.stream` does. `request_id` names the call for `abort`."""
        return self._run(_AbortableCall(request_id), prompt, input, n, seed, options)

    async def abort(self, request_id: str) -> None:
        """Stops a call, which then raises `OmniError`. One that has already ended is ignored."""
        if call := self._calls_by_id.get(request_id):
            await call.abort()

    async def sleep(
        self,
        stage_ids: StageIds = None,
        level: int = DEFAULT_LEVEL,
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> list[SleepAck]:
        """Does as `Omni.sleep` does. It goes on to its end if the task is cancelled."""
        control = pipeline_of(await self._started()).sleep_control
        return await asyncio.wrap_future(control.sleep(stage_ids, level, timeout))

    async def wake_up(self, stage_ids: StageIds = None) -> list[SleepAck]:
        """Does as `Omni.wake_up` does. It goes on to its end if the task is cancelled."""
        control = pipeline_of(await self._started()).sleep_control
        return await asyncio.wrap_future(control.wake_up(stage_ids))

    async def status(self) -> dict[str, Any]:
        """Does as `Omni.status` does."""
        return (await self._started()).status()

    async def close(self) -> None:
        """Does as `Omni.close` does. If the model is still loading, it waits for that first."""
        self._is_closed = True
        if self._starting is not None:
            await asyncio.wait([self._starting])
            if not self._starting.cancelled() and self._starting.exception() is None:
                await asyncio.to_thread(self._starting.result().close)

    async def __aenter__(self) -> Self:
        try:
            await self._started()
        except asyncio.CancelledError:
            self._is_closed = True
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _load(self) -> Omni:
        omni = Omni(**self._arguments)
        if self._is_closed:  # Loading cannot be interrupted, so it is undone when it ends.
            omni.close()
        return omni

    async def _started(self) -> Omni:
        if self._starting is None:
            if self._is_closed:
                raise OmniError(CLOSED)
            loading = submit_to_new_thread(self._load, "start", daemon=False)
            self._starting = asyncio.wrap_future(loading)
        return await asyncio.shield(self._starting)

    async def _run(self, call: _AbortableCall, *arguments: Any) -> AsyncGenerator[Chunk, None]:
        """Yields a call's chunks. `arguments` are those of `Pipeline.prepare_prompts`."""
        request_id = call.request_id
        if request_id in self._calls_by_id:
            raise InputError(f"A request with the id {request_id!r} is running. Choose another.")
        if request_id is not None:
            self._calls_by_id[request_id] = call
        try:
            pipeline = pipeline_of(await self._started())
            seed, runs = await asyncio.to_thread(pipeline.prepare_prompts, *arguments)
            if call.is_aborted:
                raise OmniError(_ABORTED)
            release_thread_pool()  # The caller may have computed on the loop's thread.
            with AsyncRequestStream(pipeline, None, seed, runs) as stream:
                call.stream = stream
                async for chunk in stream:
                    yield chunk
        finally:
            if request_id is not None:
                del self._calls_by_id[request_id]
            await call.abort()
