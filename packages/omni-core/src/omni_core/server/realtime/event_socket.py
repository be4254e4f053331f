"""Wraps a session's WebSocket, with a bounded queue in each direction.

Sending never waits, so no other task can come between a change of state and the events that tell of
it.
"""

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
"""The most characters in an event. As many again may wait in each direction."""
_MAX_SEND_AHEAD = 2**18  # The characters that a response may queue before it waits for the client.
_MESSAGE_OVERHEAD = 64  # Added to each size, so that empty messages fill a queue too.
_END = b""  # Tells the writer to close the socket. Every event is a str.


def new_id(prefix: str) -> str:
    """Returns a random id, such as `item_` and 24 hex digits."""
    return f"{prefix}_{secrets.token_hex(12)}"


class _Queue:
    """A queue of messages, which lets a writer wait on their total size."""

    def __init__(self) -> None:
        self._messages: deque[str | bytes] = deque()
        self._size = 0
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._messages)

    def put(self, message: str | bytes) -> None:
        self._messages.append(message)
        self._size += len(message) + _MESSAGE_OVERHEAD
        self._changed.set()

    async def take(self) -> str | bytes:
        while not self._messages:
            await self._wait_for_change()
        self._size -= len(self._messages[0]) + _MESSAGE_OVERHEAD
        self._changed.set()
        return self._messages.popleft()

    async def wait_until_within(self, size: int) -> None:
        while self._size > size:
            await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class EventSocket:
    """An EventSocket sends and receives the JSON events of one session."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._incoming = _Queue()
        self._outgoing = _Queue()

    @property
    def has_unread(self) -> bool:
        """Says whether the client has sent events that are not handled yet."""
        return bool(self._incoming)

    def send(self, event_type: str, **fields: object) -> None:
        """Queues an event for the client, without waiting."""
        self._outgoing.put(dumps({"type": event_type, "event_id": new_id("event"), **fields}))

    def send_error(self, error: BaseException, event_id: str | None = None) -> None:
        """Queues an `error` event. `event_id` names the client's event that caused it."""
        self.send("error", error=api_error(error).body()["error"] | {"event_id": event_id})

    async def wait_for_room(self) -> None:
        """Waits for a slow client, so that little of an answer is on its way at a barge-in."""
        await self._outgoing.wait_until_within(_MAX_SEND_AHEAD)

    async def receive(self) -> str | bytes:
        """Returns the client's next message, once it has read enough of what it was sent."""
        await asyncio.sleep(0)  # A flood of events must not keep the loop to itself.
        await self._outgoing.wait_until_within(MAX_EVENT)
        return await self._incoming.take()

    async def run_session(self, session: Callable[[], Awaitable[tuple[int, str]]]) -> None:
        """Runs a session, and closes with the code and reason that it returns.

        A disconnect cancels the session.
        """

        async def run_to_end() -> None:
            self._close_code_and_reason = await session()
            self._outgoing.put(_END)
            await asyncio.Future()  # The writer ends it, once all has been sent.

        await first_of(run_to_end(), self._read(), self._write())

    async def _read(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            self._incoming.put(message.get("text") or message.get("bytes") or "")
            await self._incoming.wait_until_within(MAX_EVENT)

    async def _write(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # uvicorn's, once it has sent a close.
            while isinstance(message := await self._outgoing.take(), str):
                await self._socket.send_text(message)
            await self._socket.close(*self._close_code_and_reason)


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """Runs the coroutines until one ends, cancels the others, and returns its outcome."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return done.pop().result()
