"""Wraps every request with an id, a log line, access checks, limits and cancellation."""

import asyncio
import re
import secrets
import time
from contextlib import ExitStack, suppress

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_core.config.private_log import describe_error
from omni_core.config.values import format_bytes
from omni_core.server.access import check_access
from omni_core.server.errors import ApiError, api_error, shutting_down
from omni_core.server.logs import log, request_id
from omni_core.server.replies import error_response
from omni_core.server.service import Service

STALL_SECONDS = 60
"""How long a client has to send the next piece of its body, or to take the next of its answer."""
SLOWEST_BYTES_PER_SECOND = 1024
"""A whole body has STALL_SECONDS to arrive, and one more second for each this many bytes."""
BODIES_AT_ONCE = 16
"""All the bodies in progress may come to this many times --max-body-size."""
MAX_JSON_MARKS = 250_000
"""The most commas and brackets in a body. Parsing takes time for each, and blocks the loop."""

_PROBES = ("/health", "/metrics", "/v1/omni/playground")
_CLIENT_LEFT = 499
_VALUE_MARKS = (b",", b"[", b"{", b"&")
_RESPONSE_ID = re.compile(r"(resp|msg|rs|fco?)_\w+")
"""The id of a stored response, or of an item, opens its conversation, so the log leaves it out."""
_HEADERS = [(b"x-content-type-options", b"nosniff")]


class RequestMiddleware:
    """A RequestMiddleware admits each request, answers its errors, and logs how it ended."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._settings = service.settings
        self._connections = self._body_bytes = 0
        self._entry_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        exchange = _Exchange(scope, send)
        path = scope["path"]
        request_id.set(exchange.id)
        try:
            with ExitStack() as cleanup:
                self._admit(exchange, cleanup)
                if path not in _PROBES:
                    # One request enters in each pass of the loop, so a burst cannot delay a probe.
                    async with self._entry_lock:
                        await asyncio.sleep(0)
                if scope["type"] == "http":
                    await self._serve_http(exchange, receive, cleanup)
                else:
                    await self._app(scope, receive, exchange.send)
        except Exception as error:
            await exchange.fail(error, receive)
        except asyncio.CancelledError:  # uvicorn ends what outlasts the drain, and would say 500.
            if not self._service.draining.is_set():
                raise
            await exchange.fail(shutting_down(), receive)
        finally:
            seconds = time.perf_counter() - exchange.arrival
            route = getattr(scope.get("route"), "path", "other")
            self._service.metrics.observe_request(route, exchange.status, seconds)
            is_routine = path in _PROBES or path.startswith("/playground/")
            if not is_routine or exchange.status not in (200, 304, 503):
                method = scope.get("method", "WS")
                outcome = f"{exchange.status} {seconds:.3f} s{exchange.refusal_note}"
                log.info("%s %.200s %s", method, _RESPONSE_ID.sub(r"\1_...", path), outcome)

    def _admit(self, exchange: "_Exchange", cleanup: ExitStack) -> None:
        """Refuses a request, or counts it as open until `cleanup` runs."""
        check_access(exchange.connection, self._settings)
        scope = exchange.connection.scope
        limit = self._settings.max_connections
        if scope["path"] in _PROBES:
            return
        # A job that ends while the server drains can still be fetched.
        if self._service.draining.is_set() and scope.get("method") != "GET":
            raise shutting_down()
        if self._connections >= limit:
            message = f"The server has {limit} requests open (--max-connections). Try again later."
            raise ApiError(message, 429, "too_many_connections")
        self._count(connections=1)
        cleanup.callback(self._count, connections=-1)
        cleanup.enter_context(self._service.working())

    def _count(self, connections: int = 0, body_bytes: int = 0) -> None:
        self._connections += connections
        self._body_bytes += body_bytes

    async def _serve_http(
        self, exchange: "_Exchange", receive: Receive, cleanup: ExitStack
    ) -> None:
        """Runs the app, and cancels it if the client leaves or its body breaks a limit."""
        self._check_size(int(exchange.connection.headers.get("content-length", 0)), 0)
        inbox: asyncio.Queue[Message] = asyncio.Queue(1)
        reading = asyncio.create_task(self._relay_body(exchange, receive, inbox, cleanup))
        try:
            async with asyncio.timeout(None) as cancellation:  # `interrupt` makes it expire.

                def interrupt(_: object) -> None:
                    if not exchange.is_complete:
                        with suppress(RuntimeError):  # It has ended meanwhile.
                            cancellation.reschedule(0)

                reading.add_done_callback(interrupt)
                await self._app(exchange.connection.scope, inbox.get, exchange.send)
        except TimeoutError:
            if not cancellation.expired():
                raise
            reading.result()  # It raises if the body was refused. Otherwise the client left.
            exchange.status = _CLIENT_LEFT
        finally:
            if not reading.cancel() and not reading.cancelled():
                reading.exception()  # Otherwise asyncio logs that nobody retrieved it.

    async def _relay_body(
        self,
        exchange: "_Exchange",
        receive: Receive,
        inbox: asyncio.Queue[Message],
        cleanup: ExitStack,
    ) -> None:
        """Passes the body on, and ends when the client leaves."""
        content_type = exchange.connection.headers.get("content-type", "")
        is_form = content_type.lower().startswith("multipart/form-data")
        size = marks = 0
        has_more = True
        cleanup.callback(lambda: self._count(body_bytes=-size))
        deadline = BodyDeadline()
        while has_more:
            message = await deadline.receive(receive)
            if message["type"] != "http.request":
                return
            piece = message.get("body", b"")
            has_more = message.get("more_body", False)
            size += len(piece)
            self._count(body_bytes=len(piece))
            if not is_form:
                marks += sum(map(piece.count, _VALUE_MARKS))
            self._check_size(size, marks)
            await inbox.put(message)
        await receive()  # After the body, the only message is the disconnect.

    def _check_size(self, size: int, marks: int) -> None:
        max_size = self._settings.max_body_size
        if size > max_size:
            message = (
                f"The body is over --max-body-size, {format_bytes(max_size, True)}. Send less."
            )
            raise ApiError(message, 413, "request_too_large")
        if marks > MAX_JSON_MARKS:
            message = f"The body has over {MAX_JSON_MARKS} commas and brackets. Send less."
            raise ApiError(message, 413, "request_too_large")
        if size and self._body_bytes > BODIES_AT_ONCE * max_size:
            raise ApiError("Too many large requests are open. Try again later.", 429, "queue_full")


class BodyDeadline:
    """A BodyDeadline ends a body that stalls or trickles. Only waiting for the client counts."""

    def __init__(self) -> None:
        self._seconds_left: float = STALL_SECONDS

    async def receive(self, receive: Receive) -> Message:
        """Returns the next message of the body, or raises a 408 if its time is up."""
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


class _Exchange:
    """One request and its response: their id, timing and status."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.connection = HTTPConnection(scope)
        self._send = send
        client_id = self.connection.headers.get("x-request-id", "")
        is_plain = re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", client_id)
        self.id = client_id if is_plain else f"req_{secrets.token_hex(12)}"
        self.arrival = time.perf_counter()
        self.status = _CLIENT_LEFT
        self.refusal_note = ""
        """Why it was refused, for the end of its log line."""
        self.has_started = self.is_complete = False

    async def send(self, message: Message) -> None:
        message_type = message["type"]
        if message_type.endswith(("response.start", "websocket.accept")):
            self.has_started = True
            self.status = message.get("status", 101)
            added_headers = [*_HEADERS, (b"x-request-id", self.id.encode())]
            message = {**message, "headers": [*message.get("headers", ()), *added_headers]}
        elif message_type == "http.response.body" and not message.get("more_body"):
            self.is_complete = True
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ApiError(f"The client read nothing for {STALL_SECONDS} s.", 408) from None

    async def fail(self, cause: Exception, receive: Receive) -> None:
        """Sends an error. A response that has begun is left unfinished, so it cannot look whole."""
        error = api_error(cause)
        if error.status < 500:
            code = f" ({error.code})" if error.code else ""
            self.refusal_note = f"{code}: {describe_error(cause)}"
        if not self.has_started:
            with suppress(OSError):
                await error_response(error)(self.connection.scope, receive, self.send)
        self.status = error.status
