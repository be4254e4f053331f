"""Responses: JSON, and streams whose status waits for their first piece."""

import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from omni_core.server.errors import ApiError, api_error


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return dumps(content).encode()


def dumps(content: object) -> str:
    """In ASCII, since a client's text may hold half a surrogate pair, which UTF-8 cannot."""
    return json.dumps(content, separators=(",", ":"), default=str)


def refusal(error: ApiError) -> JsonResponse:
    return JsonResponse(error.body(), error.status, error.headers)


class StreamedResponse(Response):
    """A failure before the first piece gets its own status. A later one cuts the connection."""

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._pieces, self.status_code, self.media_type = pieces, 200, media_type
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
    """Server-sent events. A failure after the first one is the last, and the SDK raises it."""

    def __init__(
        self, events: AsyncGenerator[Any, None], headers: Mapping[str, str] | None = None
    ) -> None:
        """Each event is sent as JSON, apart from a string such as "[DONE]"."""
        super().__init__(_framed(events), "text/event-stream", headers)


async def _framed(events: AsyncGenerator[Any, None]) -> AsyncGenerator[bytes, None]:
    has_begun = False
    async with aclosing(events):
        try:
            async for event in events:
                has_begun = True
                yield f"data: {event if isinstance(event, str) else dumps(event)}\n\n".encode()
        except Exception as error:
            if not has_begun:
                raise
            yield f"data: {dumps(api_error(error).body())}\n\n".encode()
