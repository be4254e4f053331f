"""`AsyncOmni`: `Omni` for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Self

from omni_core.api import Chunk, InputError, OmniError
from omni_core.runtime.omni import Location, Omni, Prompts
from omni_core.runtime.pipeline import CLOSED
from omni_core.runtime.request_group import RequestGroup
from omni_core.runtime.result import Result, collect
from omni_core.runtime.supervisor import in_background


class _Flight:
    def __init__(self) -> None:
        self.seed = 0
        self.call: RequestGroup | None = None
        self.abortion: OmniError | None = None
        self.changed = asyncio.Event()

    async def stop(self) -> None:
        """Returns once every stage has stopped."""
        self.abortion = OmniError("The request was aborted.")
        if self.call is not None and not self.call.ended.is_set():
            self.call.stop(self.abortion)
            while not self.call.ended.is_set():
                self.changed.clear()
                await self.changed.wait()


class AsyncOmni:
    """Takes `Omni`'s arguments. It starts in `async with`, or else on first use, and never blocks
    the event loop. Cancelling a task cancels its request."""

    def __init__(self, model: Location = None, *, deploy: Any = None, **settings: Any) -> None:
        self._arguments: dict[str, Any] = {"model": model, "deploy": deploy, **settings}
        self._starting: asyncio.Future[Omni] | None = None
        self._flights: dict[object, _Flight] = {}
        self._closed = False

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
        """As `Omni.generate`. `request_id` names the call for `abort`."""
        flight = _Flight()
        async with aclosing(self._fly(flight, request_id, prompt, input, n, seed, options)) as flow:
            chunks = [chunk async for chunk in flow]
        assert flight.call is not None
        files = await asyncio.to_thread((await self._started())._input_files, input, options)
        return collect(chunks, flight.seed, flight.call.timings, files)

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
        """As `Omni.stream`."""
        return self._fly(_Flight(), request_id, prompt, input, n, seed, options)

    async def abort(self, request_id: str) -> None:
        """That call raises `OmniError`. One that has already ended is ignored."""
        if flight := self._flights.get(request_id):
            await flight.stop()

    async def status(self) -> dict[str, Any]:
        return (await self._started()).status()

    async def close(self) -> None:
        self._closed = True
        if self._starting is not None:
            await asyncio.wait([self._starting])
            if not self._starting.cancelled() and self._starting.exception() is None:
                await asyncio.to_thread(self._starting.result().close)

    async def __aenter__(self) -> Self:
        try:
            await self._started()
        except asyncio.CancelledError:
            self._closed = True
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _open(self) -> Omni:
        omni = Omni(**self._arguments)
        if self._closed:  # Loading cannot be interrupted, so it is undone when it ends.
            omni.close()
        return omni

    async def _started(self) -> Omni:
        if self._starting is None:
            if self._closed:
                raise OmniError(CLOSED)
            self._starting = asyncio.wrap_future(in_background(self._open, "start", daemon=False))
        return await asyncio.shield(self._starting)

    async def _fly(
        self, flight: _Flight, request_id: str | None, *request: Any
    ) -> AsyncGenerator[Chunk, None]:
        key, loop = flight if request_id is None else request_id, asyncio.get_running_loop()
        if self._flights.setdefault(key, flight) is not flight:
            raise InputError(f"A request with the id {request_id!r} is running. Choose another.")

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(flight.changed.set)

        try:
            omni = await self._started()
            flight.seed, jobs = await asyncio.to_thread(omni._prepare, *request)
            if flight.abortion is not None:
                raise flight.abortion
            flight.call = call = omni._runtime.call(jobs)
            call.on_change = wake
            call.start()
            while True:
                flight.changed.clear()
                if not call.is_ready():
                    await flight.changed.wait()
                elif (chunk := call.take()) is None:
                    return
                else:
                    yield chunk
        finally:
            del self._flights[key]
            await flight.stop()
