"""Serves WS /v1/realtime: decides who gets a session, opens it, and closes it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from fastapi import APIRouter, FastAPI, WebSocket, status

from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.realtime.duplex import duplex_pool
from omni_core.server.realtime.session import LiveSession
from omni_core.server.realtime.wire import EventSocket, first_of
from omni_core.server.service import Service

_POLL_SECONDS = 0.05
_CLOSE_CODES = {
    "session_expired": status.WS_1000_NORMAL_CLOSURE,
    "shutting_down": status.WS_1001_GOING_AWAY,
}


class LiveSessions:
    """LiveSessions admits a server's sessions, and runs each until it ends."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._limits = service.pipeline.deployment.sessions
        self._count = 0
        self._warm_replicas: set[object] = set()
        """The replicas that were live at the last open. One that has started since is cold."""

    async def serve(self, socket: WebSocket) -> None:
        """Runs one client's session, or refuses the handshake if there is no room."""
        model = socket.query_params.get("model")
        await self._admit(model)
        self._count += 1
        try:
            await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
            wire = EventSocket(socket)
            await wire.run_session(lambda: self._run_session(wire, model))
        finally:
            self._count -= 1

    async def _admit(self, model: str | None) -> None:
        service = self._service
        max_sessions = self._limits.max_sessions
        if pool := duplex_pool(service):
            max_sessions = min(
                max_sessions, pool.capacity
            )  # Each session keeps a place in the stage.
        else:
            service.require("spoken chat", "chat", "transcription", model=model)
        service.model(model)
        if self._count >= max_sessions:
            await asyncio.sleep(_POLL_SECONDS)  # This client may have closed one just now.
        if self._count >= max_sessions:
            limit = (
                "`max_sessions`"
                if max_sessions == self._limits.max_sessions
                else "its stage's limit"
            )
            message = f"The server has {max_sessions} live sessions ({limit}). Try again later."
            raise ApiError(message, 429, "too_many_sessions")

    async def _run_session(self, wire: EventSocket, model: str | None) -> tuple[int, str]:
        """Handles events until the session must end, and returns the close code and reason."""
        session = LiveSession(self._service, wire, model)
        idle_since = math.inf  # Never idle while it opens, or while it handles an event.
        speaker = session.speaker

        async def listen() -> NoReturn:
            nonlocal idle_since
            await self._open(session)
            while True:
                idle_since = time.monotonic()
                message = await wire.receive()
                idle_since = math.inf
                await session.handle(message)

        async def watch() -> NoReturn:
            nonlocal idle_since
            limit = self._limits.idle_ttl_s
            while not speaker.failure:
                if speaker.response or speaker.pending_bytes() or wire.has_unread:
                    idle_since = max(idle_since, time.monotonic())
                elif time.monotonic() - idle_since > limit:
                    message = f"The session was idle for {limit:g} s (`idle_ttl_s`). Open another."
                    raise ApiError(message, code="session_expired")
                if self._service.draining.is_set() and not speaker.is_busy:
                    raise shutting_down()
                await asyncio.sleep(_POLL_SECONDS)
            raise speaker.failure

        try:
            await first_of(listen(), watch())
        except Exception as error:
            ending = api_error(error)
        finally:
            await speaker.close()
        wire.send_error(ending)
        return _close_code(ending), ending.code or ""

    async def _open(self, session: LiveSession) -> None:
        """Warms the stages up. This follows the handshake, for which clients wait only briefly."""
        pools = self._service.pipeline.pools.values()
        is_cold = not all(pool.live and self._warm_replicas.issuperset(pool.live) for pool in pools)
        key = "cold_open_timeout_s" if is_cold else "open_timeout_s"
        seconds = getattr(self._limits, key)
        try:
            async with asyncio.timeout(seconds):
                await session.speaker.warm_up(is_cold)
        except TimeoutError:
            raise ApiError(
                f"The model did not answer within {seconds:g} s (`{key}`), so the session did not "
                "open. Try again later.",
                503,
                "session_open_timeout",
            ) from None
        self._warm_replicas = {replica for pool in pools for replica in pool.live}
        session.announce("created")


def _close_code(error: ApiError) -> int:
    if error.code in _CLOSE_CODES:
        return _CLOSE_CODES[error.code]
    if error.status in (429, 503):
        return status.WS_1013_TRY_AGAIN_LATER
    return status.WS_1011_INTERNAL_ERROR


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.sessions = LiveSessions(app.state.service)
    yield


router = APIRouter(lifespan=_lifespan)


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    """Holds a live voice session on this socket."""
    await socket.app.state.sessions.serve(socket)
