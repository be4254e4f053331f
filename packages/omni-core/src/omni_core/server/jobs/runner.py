"""Works through the store's jobs, oldest first, and one at a time for each replica."""

import asyncio
import errno
import hashlib
import io
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from PIL import Image

from omni_core.api import OmniError, Progress, Tensors, Video
from omni_core.media.video import write_video
from omni_core.runtime.executor import UnavailableError
from omni_core.runtime.result import Result, collect
from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.jobs.store import Order, Shown, Store
from omni_core.server.logs import log, request_id
from omni_core.server.lora_folder import loras_in
from omni_core.server.service import Service

INPUT = "input_reference"
"""Among an order's pictures, the one that is not an option."""
REFERENCE = "references/"
"""Begins the name of each file in that option, which is kept as it came."""

_TICK_SECONDS = 1
_Value = TypeVar("_Value")


class Runner:
    def __init__(self, service: Service) -> None:
        settings, self._route = service.settings, service.routes["videos"]
        self.store = Store(settings.job_dir or default_folder(service.name), settings.job_ttl)
        self.wake = asyncio.Event()
        self._service, self._width = service, len(self._route[-1].config.replicas)
        self.most_unfinished = self._width + self._route[-1].limits.max_queued_requests
        self._running: dict[str, asyncio.Task[None]] = {}
        self._progress: dict[str, int] = {}
        self._failures: dict[str, dict[str, str]] = {}
        """Those that the store has not taken yet."""
        service.metrics.backlogs[self._route[0].config.stage_id] = self._backlog

    def _backlog(self) -> int:
        """Blocks."""
        with suppress(sqlite3.Error):  # The other metrics matter most when the disk fails.
            return len(self.store.waiting(self.most_unfinished))
        return 0

    def current(self, video: Shown) -> Shown:
        if video["status"] in ("completed", "failed"):
            return video
        if error := self._failures.get(video["id"]):
            return video | {"status": "failed", "error": error}
        return video | {"progress": self._progress.get(video["id"], 0)}

    async def delete(self, id: str) -> None:
        await stored(self.store.delete, id)
        if task := self._running.get(id):
            task.cancel()

    async def work(self) -> None:
        """Until it is cancelled."""
        try:
            while True:
                self.wake.clear()
                for chore in (self._tidy, self._start_more):
                    with suppress(ApiError):  # The disk may have room at the next tick.
                        await chore()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self.wake.wait()
        finally:
            # Draining has stopped their stages, so at most a file is still being written.
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _tidy(self) -> None:
        await stored(self.store.expire)
        for id in list(self._failures):
            await self._record_failure(id)

    async def _record_failure(self, id: str) -> None:
        if error := self._failures.get(id):
            await stored(self.store.fail, id, error["code"], error["message"])
            self._failures.pop(id, None)

    async def _start_more(self) -> None:
        for id in await stored(self.store.waiting, self._width + len(self._failures)):
            if id not in self._running and id not in self._failures and self._may_start():
                self._running[id] = task = asyncio.create_task(self._run(id), name=id)
                task.add_done_callback(self._forget)

    def _may_start(self) -> bool:
        if len(self._running) >= self._width or self._service.draining.is_set():
            return False
        try:
            self._service.route("videos")
        except UnavailableError:
            return self._is_lost()  # Then they fail, and do not wait for ever.
        return True

    def _is_lost(self) -> bool:
        return any(len(pool.given_up) == len(pool.config.replicas) for pool in self._route)

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._running[task.get_name()]
        self._progress.pop(task.get_name(), None)
        self.wake.set()

    async def _run(self, id: str) -> None:
        request_id.set(id)
        with self._service.working(), suppress(ApiError):
            try:
                if order := await stored(self.store.begin, id):
                    result = await self._make(id, order)
                    await stored(self._keep, id, result, order.video)
                    log.info("The video is ready.")
            except Exception as error:
                refusal = api_error(error)
                is_passing = isinstance(error, UnavailableError) and not self._is_lost()
                if is_passing or refusal.code == "shutting_down":
                    with suppress(ApiError):  # Left `in_progress`, it would wait for a restart.
                        return await stored(self.store.put_back, id)
                    if self._service.draining.is_set():
                        return None
                log.info("The video failed: %s", refusal)
                code = refusal.code or (
                    "invalid_request" if refusal.status < 500 else "server_error"
                )
                self._failures[id] = {"code": code, "message": refusal.body()["error"]["message"]}
                await self._record_failure(id)

    async def _make(self, id: str, order: Order) -> Result:
        service, options = self._service, dict(order.options)
        if default_folder(order.video["model"]) != default_folder(service.name):
            service.check_model(order.video["model"])  # Another model's server may have stored it.
        if "lora" in options:  # The folder may have changed since.
            folder = service.settings.lora_dir
            options["lora"] = await asyncio.to_thread(loras_in, folder, options["lora"])
        for name, file in sorted(order.pictures.items()):
            if name.startswith(REFERENCE):
                options.setdefault("references", []).append(file)
            else:
                options[name] = await asyncio.to_thread(_decoded, file)
        prompt, seed, picture = order.video["prompt"], order.video["seed"], options.pop(INPUT, None)
        flight = await service.prepare(
            self._route, prompt, input=picture, seed=seed, options=options
        )
        if service.draining.is_set():
            raise shutting_down()
        chunks = []
        counted = {pool.config.stage_id for pool in self._route if pool.about.makes is Tensors}
        counted.add(self._route[-1].config.stage_id)
        with flight:
            async for chunk in flight:
                if not isinstance(chunk, Progress):
                    chunks.append(chunk)
                elif chunk.stage in counted and chunk.total:
                    # The last point is for decoding and encoding.
                    done = min(99 * chunk.step // chunk.total, 99)
                    self._progress[id] = max(done, self._progress.get(id, 0))
        return collect(chunks, flight.seed, flight.call.timings)[0]

    def _keep(self, id: str, result: Result, asked: Shown) -> None:
        with self.encoded(result) as (path, video):
            width, height = video.frames[0].size
            seconds = asked["seconds"] or f"{len(video.frames) / video.fps:g}"
            self.store.complete(id, path, {"size": f"{width}x{height}", "seconds": seconds})

    @contextmanager
    def encoded(self, result: Result) -> Iterator[tuple[Path, Video]]:
        """Blocks."""
        if result.video is None or not result.video.frames:
            raise OmniError("The model made no frames. Check its stage.")
        with self.store.scratch() as path:
            write_video(result.video, result.audio, path)
            yield path, result.video


async def stored(work: Callable[..., _Value], *arguments: object) -> _Value:
    """Runs work on the store on a thread, and words the disk's failures."""
    try:
        return await asyncio.to_thread(work, *arguments)
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        log.error("The job store failed: %s", cause)
        is_full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        is_full |= getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
        remedy = "Delete some videos, or free its disk" if is_full else "Check its disk"
        message = f"The job store failed ({cause}). {remedy}, and ask again."
        raise ApiError(message, 507, "storage_full" if is_full else "storage_failed") from error


def default_folder(model: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    state = state if state.is_absolute() else Path.home() / ".local/state"
    # A folder is one model however its path is spelled.
    model = os.path.realpath(model) if os.path.isdir(model) else model  # noqa: PTH112
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", Path(model).name)[:64]
    return state / "omni/jobs" / f"{readable}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:12]}"


def _decoded(png: bytes) -> Image.Image:
    (image := Image.open(io.BytesIO(png))).load()
    return image
