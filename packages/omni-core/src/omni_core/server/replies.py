"""The server's responses: JSON, and streams whose status waits for their first piece."""

import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from omni_core.server.errors import ApiError, api_error

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str)
"""`json.dumps` would build one of these for each streamed token."""


class JsonResponse(Response):
    """A JsonResponse sends its content as compact JSON, whatever text is in it."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return dumps(content).encode()


def dumps(content: object) -> str:
    """Returns ASCII JSON, since a client's text may hold a lone surrogate, which UTF-8 cannot."""
    return _ENCODER.encode(content)


def error_response(error: ApiError) -> JsonResponse:
    """Returns the response that carries an error to the client."""
    return JsonResponse(error.body(), error.status, error.headers)


class StreamedResponse(Response):
    """A StreamedResponse sends bytes as they are made.

    A failure before the first piece gets its own status. A later one cuts the connection.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._pieces = pieces
        self.status_code = 200
        self.media_type = media_type
        self.background = None
        self.init_headers({"X-Accel-Buffering": "no", **(headers or {})})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            piece: bytes | None = await anext(pieces, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(pieces, None)
        await send({"type": "http.response.body"})


class EventStreamResponse(StreamedResponse):
    """An EventStreamResponse sends server-sent events.

    A failure after the first event becomes the last event, which the SDK raises.
    """

    def __init__(
        self,
        events: AsyncGenerator[Any, None],
        headers: Mapping[str, str] | None = None,
        *,
        are_named: bool = False,
    ) -> None:
        """Each event is sent as JSON, apart from a string such as "[DONE]".

        With `are_named`, each also has an `event` line with its type.
        """
        super().__init__(_frame_events(events, are_named), "text/event-stream", headers)


async def _frame_events(
    events: AsyncGenerator[Any, None], are_named: bool
) -> AsyncGenerator[bytes, None]:
    has_begun = False
    async with aclosing(events):
        try:
            async for event in events:
                has_begun = True
                name = f"event: {event['type']}\n" if are_named else ""
                data = event if isinstance(event, str) else dumps(event)
                yield f"{name}data: {data}\n\n".encode()
        except Exception as error:
            if not has_begun:
                raise
            yield f"data: {dumps(api_error(error).body())}\n\n".encode()
