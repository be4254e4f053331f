"""Runs the app on uvicorn, and drains it on SIGTERM or Ctrl-C."""

import asyncio
import gc
import os
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from omni_core.api import OmniError
from omni_core.api.cores import release_thread_pool
from omni_core.config import private_log
from omni_core.server.app import build_app
from omni_core.server.errors import shutting_down
from omni_core.server.logs import log
from omni_core.server.service import Service
from omni_core.server.sockets import cannot_listen, url_of

IDLE_SECONDS = 30
"""How long a connection has to send its next request's headers."""
_GRACEFUL_SHUTDOWN_SECONDS = 3
_FORCED_EXIT_SECONDS = 10
_THREADS = 32
_WIND_DOWN_POLLS = 100
_WIND_DOWN_POLL_SECONDS = 0.01
_NOT_IDLE = object()


def serve(service: Service, listener: socket.socket, owns_process: bool = True) -> None:
    """Serves on a bound socket until a signal has drained the server, or its pipeline is closed.

    If the server `owns_process`, a stage that hangs cannot keep the process from ending.
    """
    settings = service.settings
    try:
        listener.listen()
    except OSError as error:  # Another server took the port while the model loaded.
        raise cannot_listen(settings, error) from None
    with suppress(ValueError, OSError):  # Each request to a worker takes two files or more.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    release_thread_pool()
    config = uvicorn.Config(
        build_app(service),
        http=_Connection,
        ws="websockets-sansio",
        ws_max_size=settings.max_body_size,
        ws_per_message_deflate=False,
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
    )
    server = _Server(config, service, owns_process)
    server.run([listener])
    if not owns_process:
        gc.unfreeze()  # Otherwise the program could never free its model.
    if not server.started:
        raise OmniError("The server could not start. Its log says why.")


class _Server(uvicorn.Server):
    """A uvicorn server that keeps listening while it drains, so that /health can say so."""

    def __init__(self, config: uvicorn.Config, service: Service, owns_process: bool) -> None:
        super().__init__(config)
        self._owns_process = owns_process
        self._service = service
        self._deadline: float | None = None

    async def startup(self, sockets: Any = None) -> None:
        # With the default of a few threads, slow decoding would hold up every request's checks.
        # Starting them all now spares the loop from waiting for each to start under load.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "omni-http"))
        started = threading.Barrier(_THREADS)
        await asyncio.gather(*(asyncio.to_thread(started.wait) for _ in range(_THREADS)))
        private_log.start_if_requested()
        await super().startup(sockets)
        if self.started:
            gc.collect()
            gc.freeze()  # A full collection of the libraries' objects would stall every request.
            for model in self._service.models.values():
                log.info("Serving %s: %s.", model.name, ", ".join(model.routes))
            print(url_of(sockets[0]), flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the drain on the first signal, and ends its wait on the second."""
        patience = self._service.settings.drain_timeout if self._deadline is None else 0
        self._deadline = time.monotonic() + patience

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        if service.pipeline.is_closed and self._deadline is None:
            self._deadline = time.monotonic()
        if self._deadline is not None:
            if not service.draining.is_set():
                log.info("Draining. A second signal stops what is running.")
                service.draining.set()
            elif not self._is_busy() or time.monotonic() > self._deadline:
                await self._stop_serving()
        return await super().on_tick(counter)

    async def _stop_serving(self) -> None:
        """Stops what is still running, and makes sure that the process ends."""
        self._service.pipeline.stop_requests(shutting_down())
        # A live session needs a moment to end its response, before uvicorn cuts it off.
        for _ in range(_WIND_DOWN_POLLS):
            await asyncio.sleep(_WIND_DOWN_POLL_SECONDS if self._service.open_requests else 0)
        self.should_exit = True
        if self._owns_process:
            last_resort = threading.Timer(_FORCED_EXIT_SECONDS, _force_exit)
            last_resort.daemon = True
            last_resort.start()

    def _is_busy(self) -> bool:
        """Says whether a request is open, or a slow client has yet to read its buffered answer."""
        connections = self.server_state.connections
        unsent = (connection.transport.get_write_buffer_size() for connection in connections)
        return bool(self._service.open_requests) or any(unsent)


def _force_exit() -> None:
    """Ends the process at once.

    Workers and shared memory end with this process, and jobs are stored as they change.
    """
    log.warning("A stage is still in its step. Leaving without it.")
    os._exit(0)


class _Connection(H11Protocol):
    """An HTTP connection that closes when it has been idle for `IDLE_SECONDS`.

    uvicorn waits for ever for a request that has not begun, or whose headers trickle in.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._check_idle(_NOT_IDLE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check_idle(self, idle_cycle: object, last_unsent: int = 0) -> None:
        """Closes the connection if nothing has happened since the last check, and plans the next.

        `idle_cycle` is `self.cycle`, uvicorn's latest request, as it was at the last check, if the
        connection was idle then. `last_unsent` is how many bytes were unsent then.
        """
        is_idle = self.cycle is None or self.cycle.response_complete
        if self not in self.connections:  # It has become a WebSocket.
            return
        unsent = self.transport.get_write_buffer_size()
        if self.transport.is_closing() and unsent == last_unsent:
            self.transport.abort()  # `close` keeps the answer in memory until it is read.
        elif is_idle and idle_cycle is self.cycle:
            self.transport.close()
        idle_cycle = self.cycle if is_idle else _NOT_IDLE
        self._timer = self.loop.call_later(IDLE_SECONDS, self._check_idle, idle_cycle, unsent)
