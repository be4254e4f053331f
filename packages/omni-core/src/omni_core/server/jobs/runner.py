"""Works through the stored jobs, oldest first, and one at a time for each replica of a model."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from omni_core.api import OmniError, Progress, Tensors, Video
from omni_core.config.private_log import describe_error
from omni_core.media.images import decode_image
from omni_core.media.video import write_video
from omni_core.runtime.executors.base import UnavailableError
from omni_core.runtime.pool import Pool
from omni_core.runtime.result import Result, collect
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.jobs.files import VIDEO
from omni_core.server.jobs.job import UNFINISHED, Order, VideoObject
from omni_core.server.jobs.ownership import route_for
from omni_core.server.jobs.store import Store
from omni_core.server.jobs.stores import Stores, stored
from omni_core.server.logs import log, request_id
from omni_core.server.lora_folder import loras_in
from omni_core.server.notices import notices_field
from omni_core.server.service import Service, with_room

INPUT = "input_reference"
"""Among an order's inputs, the one that is not an option."""
REFERENCE = "references/"
"""Begins the name of each file in that option, which is kept as it came."""

_TICK_SECONDS = 1
_OTHER_MODEL = {
    "code": "model_not_found",
    "message": "This job's model is no longer served from its job store. Ask again.",
}


@dataclass
class _Running:
    route: Route
    task: asyncio.Task[None]
    progress: int = 0


class Runner:
    def __init__(self, service: Service) -> None:
        self.stores, self.wake = Stores(service), asyncio.Event()
        self.fault: str | None = None
        """Why no job can start, for /health."""
        self._service = service
        self._running: dict[str, _Running] = {}
        self._unrecorded: dict[str, tuple[Store, dict[str, str]]] = {}
        """The failures that their store has not taken yet."""
        for route in self.stores.owners:
            first = route[0]
            service.metrics.backlogs[first.config.stage_id] = partial(self._backlog, first)

    def with_progress(self, video: VideoObject) -> VideoObject:
        running = self._running.get(video["id"])
        if running and video["status"] in UNFINISHED:
            return video | {"progress": running.progress}
        return video

    async def delete(self, store: Store, job_id: str) -> None:
        await stored(store.delete, job_id)
        log.info("Deleted %s, as a client asked.", job_id)
        if running := self._running.get(job_id):
            running.task.cancel()

    async def work(self) -> None:
        """Runs until it is cancelled. Tidying is a task apart, so that no job waits for it."""
        tidying = asyncio.create_task(self._tidy())
        try:
            while True:
                self.wake.clear()
                try:
                    await self._start_more()
                    self.fault = None
                except Exception as error:  # The next tick tries again.
                    if self.fault is None:
                        log.error("No video job can start.", exc_info=error)
                    self.fault = describe_error(error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self.wake.wait()
        finally:
            self.fault = "The job runner has stopped."
            tidying.cancel()
            # Draining has stopped their stages, so at most a file is still being written.
            tasks = [running.task for running in self._running.values()]
            await asyncio.gather(tidying, *tasks, return_exceptions=True)

    @contextmanager
    def encoded(self, result: Result, store: Store) -> Iterator[tuple[Path, Video]]:
        """Writes the result's video to a scratch file in the store. It blocks."""
        if result.video is None or not result.video.frames:
            raise OmniError("The model made no frames. Check its stage.")
        with store.files.scratch(VIDEO) as path:
            write_video(result.video, result.audio, path)
            yield path, result.video

    def _backlog(self, first: Pool) -> int:
        """How many jobs wait to enter this stage. It blocks."""
        with suppress(sqlite3.Error):  # The other metrics matter most when the disk fails.
            waiting = (o for id, _, o in self.stores.unfinished() if id not in self._running)
            routes = (route_for(owner, self.stores.owners) for owner in waiting)
            return sum(route is not None and route[0] is first for route in routes)
        return 0

    async def _tidy(self) -> None:
        """Deletes the expired jobs, and records the failures that the disk refused before."""
        while True:
            for store in self.stores.all:
                with suppress(ApiError):  # The disk may work again at the next tick.
                    while expired := await stored(store.expire):
                        for job_id in expired:
                            log.info("Deleted %s, which had expired.", job_id)
            for job_id in list(self._unrecorded):
                await self._record_failure(job_id)
            await asyncio.sleep(_TICK_SECONDS)

    async def _start_more(self) -> None:
        for job_id, store, owner in await asyncio.to_thread(self.stores.unfinished):
            if job_id in self._running or job_id in self._unrecorded:
                continue
            if (route := route_for(owner, self.stores.owners)) is None:
                log.info("%s failed, since its model is %s.", job_id, owner.models)
                self._unrecorded[job_id] = store, _OTHER_MODEL
                await self._record_failure(job_id)
            elif self._may_start(route):
                task = asyncio.create_task(self._run(job_id, store, route), name=job_id)
                self._running[job_id] = _Running(route, task)
                task.add_done_callback(self._forget)

    def _may_start(self, route: Route) -> bool:
        busy = Counter(running.route for running in self._running.values())[route]
        if busy >= len(route[-1].config.replicas) or self._service.draining.is_set():
            return False
        try:
            with_room(route)
        except UnavailableError:
            return _is_lost(route)  # Then its jobs fail, and do not wait for ever.
        return True

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._running[task.get_name()]
        self.wake.set()

    async def _run(self, job_id: str, store: Store, route: Route) -> None:
        request_id.set(job_id)
        with self._service.working():
            try:
                if order := await stored(store.begin, job_id):
                    result = await self._make(job_id, order, route)
                    await stored(self._keep, job_id, store, result, order.video)
                    log.info("The video is ready.")
            except Exception as error:
                refusal = api_error(error)
                is_passing = isinstance(error, UnavailableError) and not _is_lost(route)
                if is_passing or refusal.code == "shutting_down":
                    with suppress(ApiError):
                        await stored(store.put_back, job_id)
                    return
                other = "invalid_request" if refusal.status < 500 else "server_error"
                code, message = refusal.code or other, refusal.body()["error"]["message"]
                log.info("The video failed (%s): %s", code, describe_error(error))
                self._unrecorded[job_id] = store, {"code": code, "message": message}
                await self._record_failure(job_id)

    async def _record_failure(self, job_id: str) -> None:
        if pending := self._unrecorded.get(job_id):
            store, error = pending
            with suppress(ApiError):  # The disk may have room at the next tick.
                await stored(store.fail, job_id, error)
                self._unrecorded.pop(job_id, None)

    async def _make(self, job_id: str, order: Order, route: Route) -> Result:
        service, options = self._service, dict(order.options)
        if "lora" in options:  # The folder may have changed since.
            folder = service.settings.lora_dir
            options["lora"] = await asyncio.to_thread(loras_in, folder, options["lora"])
        for name, file in sorted(order.inputs.items()):
            if name.startswith(REFERENCE):
                options.setdefault("references", []).append(file)
            else:
                options[name] = await asyncio.to_thread(decode_image, file)
        prompt, seed, picture = order.video["prompt"], order.video["seed"], options.pop(INPUT, None)
        flight = await service.prepare(route, prompt, input=picture, seed=seed, options=options)
        if service.draining.is_set():
            raise shutting_down()
        chunks, running = [], self._running[job_id]
        counted = {pool.config.stage_id for pool in route if pool.info.makes is Tensors}
        counted.add(route[-1].config.stage_id)
        with flight:
            async for chunk in flight:
                if not isinstance(chunk, Progress):
                    chunks.append(chunk)
                elif chunk.stage in counted and chunk.total:
                    # The last point is for decoding and encoding.
                    done = min(99 * chunk.step // chunk.total, 99)
                    running.progress = max(done, running.progress)
        return collect(chunks, flight.seed, flight.call.timings)[0]

    def _keep(self, job_id: str, store: Store, result: Result, asked: VideoObject) -> None:
        with self.encoded(result, store) as (path, video):
            width, height = video.frames[0].size
            seconds = asked.get("seconds") or f"{len(video.frames) / video.fps:g}"
            made = {"size": f"{width}x{height}", "seconds": seconds}
            store.complete(job_id, path, {**made, **notices_field(result.notices)})


def _is_lost(route: Route) -> bool:
    return any(len(pool.given_up) == len(pool.config.replicas) for pool in route)
