"""Works through the stored jobs, oldest first, and one at a time for each replica of a model."""

import asyncio
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from omni_core.api import OmniError, Progress, Tensors, Video
from omni_core.config.private_log import describe_error
from omni_core.media.metadata import ProvenanceLevel
from omni_core.media.video import write_video
from omni_core.runtime.executors.base import StageAsleepError, StageUnavailableError
from omni_core.runtime.pool import Pool
from omni_core.runtime.result import Result, collect
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.job_uploads import INPUT_UPLOAD, restore_uploads
from omni_core.server.jobs.files import VIDEO
from omni_core.server.jobs.job import UNFINISHED, JobOrder, VideoObject
from omni_core.server.jobs.ownership import route_for
from omni_core.server.jobs.store import JobStore
from omni_core.server.jobs.stores import JobStores, run_on_store
from omni_core.server.logs import log, request_id
from omni_core.server.lora_folder import loras_in
from omni_core.server.notices import notices_field
from omni_core.server.service import Service, is_awake, keeping_awake, require_room

_TICK_SECONDS = 1
_MAX_PROGRESS = 99  # In percent. The last one is for decoding and encoding the video.
_MODEL_NOT_SERVED = {
    "code": "model_not_found",
    "message": "This job's model is no longer served from its job store. Ask again.",
}


@dataclass
class _RunningJob:
    route: Route
    task: asyncio.Task[None]
    progress: int = 0


class JobRunner:
    """A Runner makes the videos of a server's stored jobs, and records how each ends."""

    def __init__(self, service: Service) -> None:
        self.stores = JobStores(service)
        self.wake = asyncio.Event()
        """Set it when a job may be able to start, so that it does not wait for the next tick."""
        self.fault: str | None = None
        """Why no job can start, for /health."""
        self._service = service
        self._running: dict[str, _RunningJob] = {}
        self._unrecorded_failures: dict[str, tuple[JobStore, dict[str, str]]] = {}
        """The failures that are not on disk yet. `_tidy` keeps trying to store them."""
        for route in self.stores.owners:
            service.metrics.backlogs[route[0].config.stage_id] = partial(self._backlog, route[0])

    def with_progress(self, video: VideoObject) -> VideoObject:
        """Returns the job with its current progress, which is not stored."""
        running = self._running.get(video["id"])
        if running and video["status"] in UNFINISHED:
            return video | {"progress": running.progress}
        return video

    async def delete(self, store: JobStore, job_id: str) -> None:
        """Deletes a job, and stops it if it is running."""
        await run_on_store(store.delete, job_id)
        log.info("Deleted %s, as a client asked.", job_id)
        if running := self._running.get(job_id):
            running.task.cancel()

    async def work(self) -> None:
        """Starts jobs until it is cancelled. Tidying has its own task, so no job waits for it."""
        tidying = asyncio.create_task(self._tidy())
        try:
            while True:
                self.wake.clear()
                try:
                    await self._start_waiting_jobs()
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
    def encoded(
        self, result: Result, store: JobStore, level: ProvenanceLevel | None = None
    ) -> Iterator[tuple[Path, Video]]:
        """Writes the result's video to a scratch file in the store. It blocks."""
        if result.video is None or not result.video.frames:
            raise OmniError("The model made no frames. Check its stage.")
        with store.files.scratch(VIDEO) as path:
            write_video(result.video, result.audio, path, level)
            yield path, result.video

    def _backlog(self, first_pool: Pool) -> int:
        """Returns how many jobs wait to enter this stage. It blocks."""
        try:
            unfinished = self.stores.unfinished()
        except sqlite3.Error:  # The other metrics matter most when the disk fails.
            return 0
        waiting = [owner for job_id, _, owner in unfinished if job_id not in self._running]
        routes = (route_for(owner, self.stores.owners) for owner in waiting)
        return sum(route is not None and route[0] is first_pool for route in routes)

    async def _tidy(self) -> None:
        """Deletes the expired jobs, and records the failures that the disk refused before."""
        while True:
            for store in self.stores.all:
                with suppress(ApiError):  # The disk may work again at the next tick.
                    while expired := await run_on_store(store.expire):
                        for job_id in expired:
                            log.info("Deleted %s, which had expired.", job_id)
            for job_id in list(self._unrecorded_failures):
                await self._record_failure(job_id)
            await asyncio.sleep(_TICK_SECONDS)

    async def _start_waiting_jobs(self) -> None:
        for job_id, store, owner in await asyncio.to_thread(self.stores.unfinished):
            if job_id in self._running or job_id in self._unrecorded_failures:
                continue
            route = route_for(owner, self.stores.owners)
            if route is None:
                log.info("%s failed, since its model is %s.", job_id, owner.models)
                self._unrecorded_failures[job_id] = store, _MODEL_NOT_SERVED
                await self._record_failure(job_id)
            elif self._may_start(route):
                task = asyncio.create_task(self._run(job_id, store, route), name=job_id)
                self._running[job_id] = _RunningJob(route, task)
                task.add_done_callback(self._forget)

    def _may_start(self, route: Route) -> bool:
        busy = sum(running.route == route for running in self._running.values())
        if busy >= len(route[-1].config.replicas) or self._service.draining.is_set():
            return False
        if self._service.pipeline.is_closed or not is_awake(route):
            return False
        try:
            require_room(route)  # It raises if a stage can take no request now.
        except StageUnavailableError:
            return _has_dead_stage(route)  # Then its jobs fail, and do not wait for ever.
        return True

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._running[task.get_name()]
        self.wake.set()

    async def _run(self, job_id: str, store: JobStore, route: Route) -> None:
        request_id.set(job_id)
        with self._service.working():
            try:
                with keeping_awake(route):
                    if order := await run_on_store(store.begin, job_id):
                        result = await self._generate(job_id, order, route)
                        await run_on_store(self._store_video, job_id, store, result, order.video)
                        log.info("The video is ready.")
            except StageAsleepError:
                pass  # It has not begun, and stays in the queue until the stage wakes.
            except Exception as error:
                await self._requeue_or_fail(job_id, store, route, error)

    async def _requeue_or_fail(
        self, job_id: str, store: JobStore, route: Route, error: Exception
    ) -> None:
        """Leaves a job to be run again if a restart stopped it, and otherwise fails it."""
        # A program stops the server that it runs by closing its `Omni`.
        refusal = shutting_down() if self._service.pipeline.is_closed else api_error(error)
        is_temporary = isinstance(error, StageUnavailableError) and not _has_dead_stage(route)
        if is_temporary or refusal.code == "shutting_down":
            with suppress(ApiError):
                await run_on_store(store.refund_attempt, job_id)
            return
        code = refusal.code or ("invalid_request" if refusal.status < 500 else "server_error")
        message = refusal.body()["error"]["message"]
        log.info("The video failed (%s): %s", code, describe_error(error))
        self._unrecorded_failures[job_id] = store, {"code": code, "message": message}
        await self._record_failure(job_id)

    async def _record_failure(self, job_id: str) -> None:
        if pending := self._unrecorded_failures.get(job_id):
            store, error = pending
            with suppress(ApiError):  # The disk may have room at the next tick.
                await run_on_store(store.fail, job_id, error)
                self._unrecorded_failures.pop(job_id, None)

    async def _generate(self, job_id: str, order: JobOrder, route: Route) -> Result:
        service = self._service
        options = dict(order.options)
        if "lora" in options:  # The folder may have changed since.
            folder = service.settings.lora_dir
            options["lora"] = await asyncio.to_thread(loras_in, folder, options["lora"])
        options |= await asyncio.to_thread(restore_uploads, order.inputs)
        prompt, seed = order.video["prompt"], order.video["seed"]
        source = options.pop(INPUT_UPLOAD, None)
        stream = await service.prepare(route, prompt, input=source, seed=seed, options=options)
        if service.draining.is_set():
            raise shutting_down()
        chunks = []
        running = self._running[job_id]
        # Progress counts the steps of the last stage, and of any that makes latents for it.
        progress_stages = {pool.config.stage_id for pool in route if pool.info.makes is Tensors}
        progress_stages.add(route[-1].config.stage_id)
        with stream:
            async for chunk in stream:
                if not isinstance(chunk, Progress):
                    chunks.append(chunk)
                elif chunk.stage in progress_stages and chunk.total:
                    done = min(_MAX_PROGRESS * chunk.step // chunk.total, _MAX_PROGRESS)
                    running.progress = max(done, running.progress)
        return collect(chunks, stream.seed, stream.group.timings)[0]

    def _store_video(
        self, job_id: str, store: JobStore, result: Result, requested: VideoObject
    ) -> None:
        with self.encoded(result, store, requested.get("provenance")) as (path, video):
            width, height = video.frames[0].size
            seconds = requested.get("seconds") or f"{len(video.frames) / video.fps:g}"
            measured = {"size": f"{width}x{height}", "seconds": seconds}
            store.complete(job_id, path, {**measured, **notices_field(result.notices)})


def _has_dead_stage(route: Route) -> bool:
    """Says whether some stage has given up on restarting all of its replicas."""
    return any(len(pool.given_up) == len(pool.config.replicas) for pool in route)
