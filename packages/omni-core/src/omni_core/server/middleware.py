"""Wraps every request: its id and log line, who may call, limits of size and number, and
cancellation when the client leaves."""

import asyncio
import re
import secrets
import time
from contextlib import ExitStack, suppress

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_core.config.private_log import describe_error
from omni_core.config.values import in_bytes
from omni_core.server.access import check_access
from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.logs import log, request_id
from omni_core.server.replies import refusal
from omni_core.server.service import Service

STALL_SECONDS = 60
"""For a client to send the next piece of its body, or to take the next of its answer."""
SLOWEST_BYTES_PER_SECOND = 1024
"""A whole body has STALL_SECONDS to arrive, and one more second for each this many bytes."""
BODIES_AT_ONCE = 16
"""All the bodies in progress may come to this many times --max-body-size."""
MAX_JSON_MARKS = 250_000
"""Parsing holds up every other request, and its time goes by the number of values."""

_PROBES = ("/health", "/metrics")
_CLIENT_LEFT = 499
_HEADERS = [(b"x-content-type-options", b"nosniff")]


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._settings = app, service, service.settings
        self._connections = self._body_bytes = 0
        self._turnstile = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        visit, path = _Visit(scope, send), scope["path"]
        request_id.set(visit.id)
        try:
            with ExitStack() as held:
                self._admit(visit, held)
                if path not in _PROBES:
                    async with self._turnstile:  # A burst enters one at a time, between probes.
                        await asyncio.sleep(0)
                if scope["type"] == "http":
                    await self._answer(visit, receive, held)
                else:
                    await self._app(scope, receive, visit.send)
        except Exception as error:
            await visit.fail(error, receive)
        except asyncio.CancelledError:  # uvicorn ends what outlasts the drain, and would say 500.
            if not self._service.draining.is_set():
                raise
            await visit.fail(shutting_down(), receive)
        finally:
            seconds = time.perf_counter() - visit.arrival
            route = getattr(scope.get("route"), "path", "other")
            self._service.metrics.ended(route, visit.status, seconds)
            if path not in _PROBES or visit.status not in (200, 503):
                method = scope.get("method", "WS")
                log.info("%s %.200s %d %.3f s%s", method, path, visit.status, seconds, visit.why)

    def _admit(self, visit: "_Visit", held: ExitStack) -> None:
        check_access(visit.connection, self._settings)
        scope, most = visit.connection.scope, self._settings.max_connections
        if scope["path"] in _PROBES:
            return
        # A job that ends while the server drains can still be fetched.
        if self._service.draining.is_set() and scope.get("method") != "GET":
            raise shutting_down()
        if self._connections >= most:
            message = f"The server has {most} requests open (--max-connections). Try again later."
            raise ApiError(message, 429, "too_many_connections")
        self._count(1, 0)
        held.callback(self._count, -1, 0)
        held.enter_context(self._service.working())

    def _count(self, connections: int, body_bytes: int) -> None:
        self._connections += connections
        self._body_bytes += body_bytes

    async def _answer(self, visit: "_Visit", receive: Receive, held: ExitStack) -> None:
        self._check_size(int(visit.connection.headers.get("content-length", 0)), 0)
        inbox: asyncio.Queue[Message] = asyncio.Queue(1)
        reading = asyncio.create_task(self._read(visit, receive, inbox, held))
        try:
            async with asyncio.timeout(None) as limit:

                def interrupt(_: object) -> None:
                    if not visit.is_complete:
                        with suppress(RuntimeError):  # It has ended meanwhile.
                            limit.reschedule(0)

                reading.add_done_callback(interrupt)
                await self._app(visit.connection.scope, inbox.get, visit.send)
        except TimeoutError:
            if not limit.expired():
                raise
            reading.result()
            visit.status = _CLIENT_LEFT
        finally:
            if not reading.cancel() and not reading.cancelled():
                reading.exception()

    async def _read(
        self, visit: "_Visit", receive: Receive, inbox: asyncio.Queue[Message], held: ExitStack
    ) -> None:
        """Passes the body on, and ends when the client leaves."""
        kind = visit.connection.headers.get("content-type", "")
        is_form = kind.lower().startswith("multipart/form-data")
        size, marks, has_more = 0, 0, True
        held.callback(lambda: self._count(0, -size))
        deadline = BodyDeadline()
        while has_more:
            message = await deadline.receive(receive)
            if message["type"] != "http.request":
                return
            piece, has_more = message.get("body", b""), message.get("more_body", False)
            size += len(piece)
            self._count(0, len(piece))
            marks += 0 if is_form else sum(map(piece.count, (b",", b"[", b"{", b"&")))
            self._check_size(size, marks)
            await inbox.put(message)
        await receive()

    def _check_size(self, size: int, marks: int) -> None:
        most = self._settings.max_body_size
        if size > most:
            message = f"The body is over --max-body-size, {in_bytes(most, True)}. Send less."
            raise ApiError(message, 413, "request_too_large")
        if marks > MAX_JSON_MARKS:
            message = f"The body has over {MAX_JSON_MARKS} commas and brackets. Send less."
            raise ApiError(message, 413, "request_too_large")
        if size and self._body_bytes > BODIES_AT_ONCE * most:
            raise ApiError("Too many large requests are open. Try again later.", 429, "queue_full")


class BodyDeadline:
    """Ends a body that stalls or trickles. Only time spent waiting for the client counts."""

    def __init__(self) -> None:
        self._seconds_left: float = STALL_SECONDS

    async def receive(self, receive: Receive) -> Message:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(min(self._seconds_left, STALL_SECONDS)):
                message = await receive()
        except TimeoutError:
            too_slow = ApiError(
                f"The body came too slowly. Send {SLOWEST_BYTES_PER_SECOND} bytes a second or "
                f"more, with no pause of {STALL_SECONDS} s.",
                408,
            )
            too_slow.headers = {"Connection": "close"}
            raise too_slow from None
        earned = len(message.get("body", b"")) / SLOWEST_BYTES_PER_SECOND
        self._seconds_left += earned - (clock() - started)
        return message


class _Visit:
    def __init__(self, scope: Scope, send: Send) -> None:
        self.connection, self._send = HTTPConnection(scope), send
        given = self.connection.headers.get("x-request-id", "")
        is_plain = re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", given)
        self.id = given if is_plain else f"req_{secrets.token_hex(12)}"
        self.arrival, self.status, self.why = time.perf_counter(), _CLIENT_LEFT, ""
        self.has_begun = self.is_complete = False

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind.endswith(("response.start", "websocket.accept")):
            self.has_begun, self.status = True, message.get("status", 101)
            own = [*_HEADERS, (b"x-request-id", self.id.encode())]
            message = {**message, "headers": [*message.get("headers", ()), *own]}
        elif kind == "http.response.body" and not message.get("more_body"):
            self.is_complete = True
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ApiError(f"The client read nothing for {STALL_SECONDS} s.", 408) from None

    async def fail(self, cause: Exception, receive: Receive) -> None:
        """A response that has begun is left unfinished, so that no client takes it for whole."""
        error = api_error(cause)
        if error.status < 500:
            code = f" ({error.code})" if error.code else ""
            self.why = f"{code}: {describe_error(cause)}"
        if not self.has_begun:
            with suppress(OSError):
                await refusal(error)(self.connection.scope, receive, self.send)
        self.status = error.status
