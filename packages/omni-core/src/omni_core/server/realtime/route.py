"""Serves WS /v1/realtime: decides who gets a session, opens it, and closes it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from fastapi import APIRouter, FastAPI, WebSocket, status

from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.realtime.duplex import duplex_pool
from omni_core.server.realtime.event_socket import EventSocket, first_of
from omni_core.server.realtime.session import LiveSession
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
        """The live replicas that some session's open has warmed. Any other is cold."""

    async def serve(self, websocket: WebSocket) -> None:
        """Runs one client's session, or refuses the handshake if there is no room."""
        model = websocket.query_params.get("model")
        await self._admit(model)
        self._count += 1
        try:
            subprotocol = "realtime" if "realtime" in websocket.scope["subprotocols"] else None
            await websocket.accept(subprotocol)
            socket = EventSocket(websocket)
            await socket.run_session(lambda: self._run_session(socket, model))
        finally:
            self._count -= 1

    async def _admit(self, model: str | None) -> None:
        service = self._service
        max_sessions = self._limits.max_sessions
        if pool := duplex_pool(service):
            # Each session is one request, which stays in the stage until the session ends.
            max_sessions = min(max_sessions, pool.capacity)
            route: Route = (pool,)
        else:
            ability = service.require("spoken chat", "chat", "transcription", model=model)
            route = service.model(model, "chat").routes[ability]
        service.model(model, "chat")  # It refuses an unknown name, or none if it needs one.
        for stage in route:
            stage.gate.check()
        if self._count >= max_sessions:
            await asyncio.sleep(_POLL_SECONDS)  # This client may have closed one just now.
        if self._count >= max_sessions:
            is_stage_limit = max_sessions < self._limits.max_sessions
            limit = "its stage's limit" if is_stage_limit else "`max_sessions`"
            message = f"The server has {max_sessions} live sessions ({limit}). Try again later."
            raise ApiError(message, 429, "too_many_sessions")

    async def _run_session(self, socket: EventSocket, model: str | None) -> tuple[int, str]:
        """Handles events until the session must end, and returns the close code and reason."""
        session = LiveSession(self._service, socket, model)
        idle_since = math.inf  # Never idle while it opens, or while it handles an event.
        speaker = session.speaker

        async def handle_events() -> NoReturn:
            nonlocal idle_since
            await self._open(session)
            while True:
                idle_since = time.monotonic()
                message = await socket.receive()
                idle_since = math.inf
                await session.handle(message)

        async def watch_for_end() -> NoReturn:
            nonlocal idle_since
            limit = self._limits.idle_ttl_s
            while not speaker.failure:
                if speaker.response or speaker.pending_bytes() or socket.has_unread:
                    idle_since = max(idle_since, time.monotonic())
                elif time.monotonic() - idle_since > limit:
                    message = f"The session was idle for {limit:g} s (`idle_ttl_s`). Open another."
                    raise ApiError(message, code="session_expired")
                if self._service.draining.is_set() and not speaker.is_busy:
                    raise shutting_down()
                await asyncio.sleep(_POLL_SECONDS)
            raise speaker.failure

        try:
            await first_of(handle_events(), watch_for_end())
        except Exception as error:
            ending = api_error(error)
        finally:
            await speaker.close()
        socket.send_error(ending)
        return _close_code(ending), ending.code or ""

    async def _open(self, session: LiveSession) -> None:
        """Warms the stages up. This follows the handshake, for which clients wait only briefly."""
        pools = [pool for pool in session.speaker.warmed_stages if pool.gate.is_awake]
        is_cold = not all(pool.live and self._warm_replicas.issuperset(pool.live) for pool in pools)
        setting = "cold_open_timeout_s" if is_cold else "open_timeout_s"
        seconds = getattr(self._limits, setting)
        try:
            async with asyncio.timeout(seconds):
                await session.speaker.warm_up(is_cold)
        except TimeoutError:
            raise ApiError(
                f"The model did not answer within {seconds:g} s (`{setting}`), so the session did "
                "not open. Try again later.",
                503,
                "session_open_timeout",
            ) from None
        live = {replica for pool in self._service.pipeline.pools.values() for replica in pool.live}
        self._warm_replicas &= live
        self._warm_replicas |= {replica for pool in pools for replica in pool.live}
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
async def realtime(websocket: WebSocket) -> None:
    """Holds a live voice session on this socket."""
    await websocket.app.state.sessions.serve(websocket)
