"""WS /v1/realtime: who gets a session, how it opens, and when it closes."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from fastapi import APIRouter, FastAPI, WebSocket

from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.realtime.duplex import duplex_pool
from omni_core.server.realtime.session import Session
from omni_core.server.realtime.wire import Wire, first_of
from omni_core.server.service import Service

_POLL_SECONDS = 0.05
_NORMAL, _GOING_AWAY, _FAILED, _TRY_LATER = 1000, 1001, 1011, 1013


class Sessions:
    def __init__(self, service: Service) -> None:
        self._service, self._limits = service, service.pipeline.deployment.sessions
        self._count = 0
        self._warm: set[object] = set()
        """The replicas that were live at the last open. One that has started since is cold."""

    async def serve(self, socket: WebSocket) -> None:
        model = socket.query_params.get("model")
        await self._admit(model)
        self._count += 1
        try:
            await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
            wire = Wire(socket)
            await wire.carry(lambda: self._hold(wire, model))
        finally:
            self._count -= 1

    async def _admit(self, model: str | None) -> None:
        service, most = self._service, self._limits.max_sessions
        if pool := duplex_pool(service):
            most = min(most, pool.capacity)  # Each session keeps a place in the stage.
        else:
            service.require("spoken chat", "chat", "transcription", model=model)
        service.model(model)
        if self._count >= most:
            await asyncio.sleep(_POLL_SECONDS)  # This client may have closed one just now.
        if self._count >= most:
            limit = "`max_sessions`" if most == self._limits.max_sessions else "its stage's limit"
            message = f"The server has {most} live sessions ({limit}). Try again later."
            raise ApiError(message, 429, "too_many_sessions")

    async def _hold(self, wire: Wire, model: str | None) -> tuple[int, str]:
        session, idle_since = Session(self._service, wire, model), math.inf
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
            while not speaker.failure:
                if speaker.response or speaker.pending() or wire.has_unread:
                    idle_since = max(idle_since, time.monotonic())
                elif time.monotonic() - idle_since > (limit := self._limits.idle_ttl_s):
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
        wire.complain(ending)
        codes = {"session_expired": _NORMAL, "shutting_down": _GOING_AWAY}
        other = _TRY_LATER if ending.status in (429, 503) else _FAILED
        return codes.get(ending.code or "", other), ending.code or ""

    async def _open(self, session: Session) -> None:
        """After the handshake, for which clients wait only a few seconds."""
        pools = self._service.pipeline.pools.values()
        is_cold = not all(pool.live and self._warm.issuperset(pool.live) for pool in pools)
        key = "cold_open_timeout_s" if is_cold else "open_timeout_s"
        try:
            async with asyncio.timeout(seconds := getattr(self._limits, key)):
                await session.speaker.warm_up(is_cold)
        except TimeoutError:
            raise ApiError(
                f"The model did not answer within {seconds:g} s (`{key}`), so the session did not "
                "open. Try again later.",
                503,
                "session_open_timeout",
            ) from None
        self._warm = {replica for pool in pools for replica in pool.live}
        session.tell("created")


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.sessions = Sessions(app.state.service)
    yield


router = APIRouter(lifespan=_lifespan)


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    await socket.app.state.sessions.serve(socket)
