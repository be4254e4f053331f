"""A session's socket, with a bounded queue each way. Sending never waits, so no other task can
come between a change of state and the events that tell of it."""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_core.server.errors import api_error
from omni_core.server.replies import dumps

MAX_EVENT = 16 * 2**20
"""Characters. As many again may wait in each direction."""
_AHEAD = 2**18
_OVERHEAD = 64
_END = b""


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class _Queue:
    def __init__(self) -> None:
        self._messages: deque[str | bytes] = deque()
        self._size, self._changed = 0, asyncio.Event()

    def __len__(self) -> int:
        return len(self._messages)

    def put(self, message: str | bytes) -> None:
        self._messages.append(message)
        self._size += len(message) + _OVERHEAD
        self._changed.set()

    async def take(self) -> str | bytes:
        while not self._messages:
            await self._change()
        self._size -= len(self._messages[0]) + _OVERHEAD
        self._changed.set()
        return self._messages.popleft()

    async def within(self, size: int) -> None:
        while self._size > size:
            await self._change()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Wire:
    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._in, self._out = socket, _Queue(), _Queue()

    @property
    def has_unread(self) -> bool:
        return bool(self._in)

    def send(self, kind: str, **fields: object) -> None:
        self._out.put(dumps({"type": kind, "event_id": new_id("event"), **fields}))

    def complain(self, error: BaseException, event_id: str | None = None) -> None:
        self.send("error", error=api_error(error).body()["error"] | {"event_id": event_id})

    async def room(self) -> None:
        """An answer waits for a slow client here, so little is on its way at a barge-in."""
        await self._out.within(_AHEAD)

    async def receive(self) -> str | bytes:
        await asyncio.sleep(0)  # A flood of events must not keep the loop to itself.
        await self._out.within(MAX_EVENT)
        return await self._in.take()

    async def carry(self, session: Callable[[], Awaitable[tuple[int, str]]]) -> None:
        """The session gives the code and reason to close with. A disconnect cancels it."""

        async def talk() -> None:
            self._ending = await session()
            self._out.put(_END)
            await asyncio.Future()  # The writer ends it, once all has been sent.

        await first_of(talk(), self._read(), self._write())

    async def _read(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            self._in.put(message.get("text") or message.get("bytes") or "")
            await self._in.within(MAX_EVENT)

    async def _write(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # uvicorn's, once it has sent a close.
            while isinstance(message := await self._out.take(), str):
                await self._socket.send_text(message)
            await self._socket.close(*self._ending)


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """The outcome of the first to end, once the others have been cancelled."""
    tasks = [asyncio.create_task(own) for own in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return done.pop().result()
