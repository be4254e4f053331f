"""Gathers the stores in which one server has jobs. Everything here blocks, except `stored`.

New jobs go to the deployment's own store. A default folder of format 1 was named after the served
name, so several projects may have jobs in it, and nothing says which are whose. Moving them would
take some from their project, and copying them would leave copies after a deletion. So they stay
where they are, and each server of that name opens the folder beside its own store.
"""

import asyncio
import errno
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from omni_core.api import OmniError
from omni_core.config.values import format_bytes
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.jobs import ownership
from omni_core.server.jobs.database import DATABASE_NAME
from omni_core.server.jobs.job import UNFINISHED, JobOrder, JobOwner, VideoObject
from omni_core.server.jobs.store import JobStore, Retention
from omni_core.server.logs import log
from omni_core.server.service import Service

_Value = TypeVar("_Value")


class JobStores:
    """Stores joins a deployment's own store with any shared stores of format 1."""

    def __init__(self, service: Service) -> None:
        settings = service.settings
        # Resolved only once, since a model's symlink may be changed while the old model is loaded.
        self.owners = {
            route: ownership.owner_of(route) for route in ownership.video_routes(service)
        }
        self._max_bytes = settings.max_job_store_size
        self._add_lock = threading.Lock()
        retention = Retention(settings.job_ttl, settings.undownloaded_job_ttl)
        self.main = JobStore(settings.job_dir or ownership.default_folder(service), retention)
        self.all = [self.main]
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                if settings.job_dir is None:
                    self._open_shared(service, retention)
                for store in self.all:
                    _adopt_jobs(service, store)
            except sqlite3.Error as error:
                raise OmniError(
                    f"Cannot record which stored jobs are this server's ({error}). Check the disk "
                    f"of {self.main.files.folder}, and start again."
                ) from None
            for store in self.all:
                with suppress(sqlite3.Error):  # On a full disk, a later start does this.
                    store.set_missing_expiries()
            on_failure.pop_all()
        log.info("Video jobs are kept in %s.", self.main.files.folder)

    def close(self) -> None:
        """Closes every store."""
        for store in self.all:
            store.close()

    def find(self, job_id: str) -> tuple[JobStore, VideoObject] | None:
        """Returns a job and the store that has it, or None."""
        for store in self.all:
            if video := store.get(job_id):
                return store, video
        return None

    def page(self, after: str | None, count: int, newest_first: bool) -> list[VideoObject]:
        """Returns up to `count` jobs that follow the id `after`, from all the stores."""
        videos = [video for store in self.all for video in store.page(after, count, newest_first)]
        return sorted(videos, key=lambda video: video["id"], reverse=newest_first)[:count]

    def unfinished(self) -> list[tuple[str, JobStore, JobOwner]]:
        """Returns the id, store and owner of each job that has not ended, oldest first."""
        jobs = []
        for store in self.all:
            jobs += [(job_id, store, owner) for job_id, owner in store.unfinished().items()]
        return sorted(jobs, key=lambda entry: entry[0])

    def check_room(self, route: Route) -> None:
        """Refuses a new job if its model's queue is full, or the store is."""
        max_unfinished = len(route[-1].config.replicas) + route[-1].limits.max_queued_requests
        if sum(owner == self.owners[route] for _, _, owner in self.unfinished()) >= max_unfinished:
            message = (
                f"{max_unfinished} videos are unfinished (`max_queued_requests`). Try again later."
            )
            raise ApiError(message, 429, "queue_full")
        if sum(store.size() for store in self.all) >= self._max_bytes:
            raise ApiError(
                f"The job store has reached its --max-job-store-size of "
                f"{format_bytes(self._max_bytes, True)}. Delete some videos, and ask again.",
                507,
                "storage_full",
            )

    def add(self, order: JobOrder, route: Route) -> VideoObject:
        """Queues a job in the deployment's own store, if there is room for it."""
        with self._add_lock:
            self.check_room(route)
            return self.main.add(order, self.owners[route])

    def _open_shared(self, service: Service, retention: Retention) -> None:
        """Opens the folders of format 1 in which this deployment may have jobs."""
        # The name is remembered, so that a later --served-model-name does not hide those jobs.
        remembered = self.main.shared_stores()
        for name in dict.fromkeys([*remembered, ownership.format_1_folder(service.name).name]):
            folder = ownership.default_root() / name
            if not (folder / DATABASE_NAME).exists():
                continue
            if name not in remembered:
                self.main.add_shared_store(name)
            try:
                store = JobStore(folder, retention, shared_as=self.owners.values())
            except OmniError as error:  # It may be another project's, so this server still starts.
                log.warning("The jobs in an earlier store are left out, and untouched. %s", error)
                continue
            self.all.append(store)


def _adopt_jobs(service: Service, store: JobStore) -> None:
    """Claims the jobs of format 1 that are this server's, and warns of those that must wait."""
    owners = {}
    unadopted = []
    for video in store.without_model():
        if owner := ownership.format_1_owner(service, store.files.folder, video):
            owners[video["id"]] = owner
        elif video["status"] in UNFINISHED:
            unadopted.append(video["id"])
    if owners:
        store.adopt(owners)
    for job_id in unadopted:
        log.warning(
            "%s in %s was stored without its model, and waits. If it is this server's, start it "
            "with `--adopt-job %s`, or with `--adopt-job all` if no other project used that store.",
            job_id,
            store.files.folder,
            job_id,
        )


async def run_on_store(work: Callable[..., _Value], *arguments: object) -> _Value:
    """Calls a blocking function of a store on a thread, and turns a disk failure into a 507."""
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
