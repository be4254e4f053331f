"""Sends the events of one response. It ends once, whoever ends it, and nothing follows its end."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from omni_core.api import Audio, Chunk, Notice, Text, ToolCall
from omni_core.server.errors import api_error
from omni_core.server.notices import SPEECH_TRUNCATED, notices_field
from omni_core.server.realtime.conversation import LiveConversation
from omni_core.server.realtime.event_socket import new_id
from omni_core.server.realtime.events import SessionSettings
from omni_core.server.realtime.formats import FORMATS, WireEncoder
from omni_core.server.realtime.items import Item
from omni_core.server.realtime.writers import CallWriter, ItemWriter, MessageWriter

_DELTA_MS = 500  # The most audio in one event.


class LiveResponse:
    """A LiveResponse is one answer in a session. Creating it announces it to the client.

    All its items close together, at its end. So a client that answers a call at once never finds
    the response still in progress.
    """

    def __init__(
        self,
        conversation: LiveConversation,
        settings: SessionSettings,
        metadata: Mapping[str, str] | None,
        on_end: Callable[[], None],
    ) -> None:
        self.id = new_id("resp")
        self.settings = settings
        self.is_over = False
        self.earlier_items = tuple(conversation.items)
        """The conversation as it was at the start, which is what this response answers."""
        self.prompt_tokens = self.output_tokens = self._cached_tokens = 0
        self._conversation = conversation
        self._socket = conversation.socket
        self._metadata = metadata
        self._on_end = on_end
        self._is_truncated = False
        self._notices: list[Notice] = []
        self._format = FORMATS[settings.audio.output.format.type]
        self._encoder = WireEncoder(self._format)
        self._writers: list[ItemWriter] = []
        self._message: MessageWriter | None = None
        self._calls: dict[int, CallWriter] = {}
        self._socket.send("response.created", response=self._to_json("in_progress"))
        if not settings.may_call:  # Otherwise, the answer may turn out to be calls alone.
            self._open_message()

    @property
    def items(self) -> list[Item]:
        """Returns its output so far."""
        return [writer.item for writer in self._writers]

    async def add(self, chunk: Chunk) -> None:
        """Sends a stage's chunk to the client, and waits if the client is behind."""
        if isinstance(chunk, Text) and not self.is_over:
            self.output_tokens += len(chunk.tokens)
            self.prompt_tokens += chunk.prompt_tokens
            self._cached_tokens += chunk.cached_tokens
            self._is_truncated |= chunk.finish_reason == "length"
            if text := chunk.text if self._message else chunk.text.lstrip():
                self._open_message().add_text(text)
            for piece in chunk.tool_calls:
                self._add_to_call(piece)
            await self._socket.wait_for_room()
        elif isinstance(chunk, Notice):
            self._notices.append(chunk)
            self._is_truncated |= chunk.code == SPEECH_TRUNCATED
        elif isinstance(chunk, Audio) and self.settings.speaks:
            await self._send_audio(await asyncio.to_thread(self._encoder.feed, chunk))

    async def complete(self) -> None:
        """Sends the last of the audio, and ends the response, as incomplete if it hit a limit."""
        await self._send_audio(self._encoder.finish())
        if self._is_truncated:
            self.end("incomplete", "max_output_tokens")
        else:
            self.end("completed")

    def fail(self, error: BaseException) -> None:
        """Ends the response with this error, unless it has ended."""
        if not self.is_over:
            body = api_error(error).body()["error"]
            self.end("failed", error={key: body[key] for key in ("type", "code", "message")})

    def end(self, status: str, reason: str | None = None, error: object = None) -> None:
        """Sends the closing events with this status, unless it has ended."""
        if self.is_over:
            return
        if status == "completed" and not self._writers:
            self._open_message()
        for writer in self._writers:
            writer.close(status)
            self._conversation.announce("done", writer.item)
        response = self._to_json(status)
        response |= {"output": [item.to_json() for item in self.items], "usage": self._usage()}
        response |= notices_field(self._notices)
        if status != "completed":
            response["status_details"] = {"type": status, "reason": reason, "error": error}
        self._socket.send("response.done", response=response)
        self.is_over = True
        self._on_end()

    def _open_message(self) -> MessageWriter:
        """Returns the writer of the answer's message, which is opened on first use."""
        if self._message is None:
            index = len(self._writers)
            self._message = MessageWriter(self._socket, self.id, index, self.settings.speaks)
            self._open(self._message)
            self._message.open_part()
        return self._message

    def _add_to_call(self, piece: ToolCall) -> None:
        if piece.index not in self._calls:
            writer = CallWriter(self._socket, self.id, len(self._writers), piece.id, piece.name)
            self._calls[piece.index] = writer
            self._open(writer)
        if piece.arguments:
            self._calls[piece.index].add_arguments(piece.arguments)

    def _open(self, writer: ItemWriter) -> None:
        """Adds an item after what it answers, and so before any turn that has come since."""
        before = {*self.earlier_items, *self.items}
        ends = [end for end, item in enumerate(self._conversation.items, 1) if item in before]
        self._writers.append(writer)
        writer.open()
        self._conversation.add(writer.item, max(ends, default=0))

    def _usage(self) -> dict[str, Any]:
        return {
            "input_tokens": self.prompt_tokens,
            "output_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "input_token_details": {
                "text_tokens": self.prompt_tokens,
                "cached_tokens": self._cached_tokens,
            },
            "output_token_details": {"text_tokens": self.output_tokens},
        }

    async def _send_audio(self, data: bytes) -> None:
        size = _DELTA_MS * self._format.bytes_per_ms
        for start in range(0, len(data), size):
            if self.is_over:
                return
            piece = data[start : start + size]
            self._open_message().add_audio(piece, len(piece) / self._format.bytes_per_ms)
            await self._socket.wait_for_room()

    def _to_json(self, status: str) -> dict[str, Any]:
        output = self.settings.audio.output.model_dump(exclude={"speed"})
        if isinstance(output["voice"], dict):
            output["voice"] = output["voice"]["id"]
        return {
            "id": self.id,
            "object": "realtime.response",
            "conversation_id": self._conversation.id,
            "status": status,
            "output": [],
            "output_modalities": ["audio" if self.settings.speaks else "text"],
            "max_output_tokens": self.settings.max_output_tokens,
            "audio": {"output": output},
            "metadata": self._metadata,
        }
