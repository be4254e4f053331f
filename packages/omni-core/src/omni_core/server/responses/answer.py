"""Turns a request's chunks into a response, sent whole or as a stream of events."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any

from omni_core.api import Notice, Text
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.errors import ApiError, api_error
from omni_core.server.notices import notices_field
from omni_core.server.responses.output import ResponseEvent, ResponseOutput
from omni_core.server.responses.store import ResponseIds
from omni_core.server.usage import TokenUsage

KeepResponse = Callable[[dict[str, Any]], Awaitable[bool]]
"""Is given a finished response, and returns whether it has been stored."""


class ResponseAnswer:
    """A ResponseAnswer runs one request. Its last event has the whole response."""

    def __init__(
        self,
        stream: AsyncRequestStream,
        ids: ResponseIds,
        fields: dict[str, Any],
        notices: Iterable[Notice],
        keep: KeepResponse,
    ) -> None:
        """`fields` are the response's that come from its request. `notices` are those so far."""
        self._stream = stream
        self._output = ResponseOutput(ids)
        self._notices = list(notices)
        self._keep = keep
        self._usage = TokenUsage()
        self._empty_response = {
            "id": ids.response,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **fields,
            "seed": stream.seed,
        }

    async def response(self) -> dict[str, Any]:
        """Runs the request to its end, and returns the whole response."""
        async with aclosing(self._run()) as events:
            async for event in events:
                last = event
        return dict(last["response"])

    async def events(self) -> AsyncGenerator[ResponseEvent, None]:
        """Runs the request, and yields its numbered events."""
        count = 0
        try:
            async with aclosing(self._run()) as events:
                async for event in events:
                    event["sequence_number"] = count
                    count += 1
                    yield event
        except Exception as error:
            if not count:
                raise
            for number, event in enumerate(self._failure_events(api_error(error)), count):
                yield event | {"sequence_number": number}

    async def _run(self) -> AsyncGenerator[ResponseEvent, None]:
        has_begun = False
        finish_reason = None
        with self._stream as stream:
            async for chunk in stream:
                if not has_begun:  # No event goes earlier, so that a refusal gets its own status.
                    has_begun = True
                    yield {"type": "response.created", "response": self._empty_response}
                    yield {"type": "response.in_progress", "response": self._empty_response}
                if isinstance(chunk, Text):
                    self._usage.add(chunk)
                    finish_reason = chunk.finish_reason
                    for event in self._output.add(chunk):
                        yield event
                elif isinstance(chunk, Notice):
                    self._notices.append(chunk)
        status = "incomplete" if finish_reason == "length" else "completed"
        for event in self._output.finish(status):
            yield event
        response = self._ended(status)
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        # It is stored first, since a client may name it as soon as it has the last event.
        response["store"] = response["store"] and await self._keep(response)
        yield {"type": f"response.{status}", "response": response}

    def _ended(self, status: str) -> dict[str, Any]:
        usage = self._usage.for_response()
        ending = {"status": status, "output": self._output.items, "usage": usage}
        return self._empty_response | ending | notices_field(self._notices)

    def _failure_events(self, error: ApiError) -> list[ResponseEvent]:
        details = error.body()["error"]
        code = "server_error" if error.status >= 429 else "invalid_prompt"
        failure = {"error": {"code": code, "message": details["message"]}, "store": False}
        return [
            # The SDK's types have the details at the top, but it raises only for an `error` field.
            {**details, "type": "error", "error": details},
            {"type": "response.failed", "response": self._ended("failed") | failure},
        ]
