"""Sends the events of one response. It ends once, whoever ends it, and nothing follows its end."""

import asyncio
import base64
from collections.abc import Callable, Mapping
from typing import Any

from omni_core.api import Audio, Chunk, Notice, Text
from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.server.errors import api_error
from omni_core.server.notices import SPEECH_TRUNCATED, notices_field
from omni_core.server.realtime.conversation import Item, LiveConversation
from omni_core.server.realtime.event_socket import new_id
from omni_core.server.realtime.events import SessionSettings
from omni_core.server.realtime.formats import FORMATS, WireEncoder

_DELTA_MS = 500  # The most audio in one event.


class LiveResponse:
    """A LiveResponse is one answer in a session. Creating it announces it to the client."""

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
        self.item = Item("assistant", settings.speaks, status="in_progress")
        self.prompt_tokens = self.output_tokens = self._cached_tokens = 0
        self._conversation = conversation
        self._socket = conversation.socket
        self._metadata = metadata
        self._on_end = on_end
        self._is_truncated = False
        self._notices: list[Notice] = []
        self._format = FORMATS[settings.audio.output.format.type]
        self._encoder = WireEncoder(self._format)
        self._text_event = "output_audio_transcript" if settings.speaks else "output_text"
        self._socket.send("response.created", response=self._to_json("in_progress"))
        self._send("output_item.added", item=self.item.to_json() | {"content": []})
        conversation.add(self.item)
        self._send_part("content_part.added", part=self._part())

    async def add(self, chunk: Chunk) -> None:
        """Sends a stage's chunk to the client, and waits if the client is behind."""
        if isinstance(chunk, Text) and not self.is_over:
            self.item.text = (self.item.text + chunk.text)[:MAX_TEXT_LENGTH]
            self.output_tokens += len(chunk.tokens)
            self.prompt_tokens += chunk.prompt_tokens
            self._cached_tokens += chunk.cached_tokens
            self._is_truncated |= chunk.finish_reason == "length"
            if chunk.text:
                self._send_part(f"{self._text_event}.delta", delta=chunk.text)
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
        self.item.status = "completed" if status == "completed" else "incomplete"
        if self.settings.speaks:
            self._send_part("output_audio.done")
        key = "transcript" if self.settings.speaks else "text"
        self._send_part(f"{self._text_event}.done", **{key: self.item.text})
        self._send_part("content_part.done", part=self._part())
        self._send("output_item.done", item=self.item.to_json())
        self._conversation.announce("done", self.item)
        response = self._to_json(status)
        response |= {"output": [self.item.to_json()], "usage": self._usage()}
        response |= notices_field(self._notices)
        if status != "completed":
            response["status_details"] = {"type": status, "reason": reason, "error": error}
        self._socket.send("response.done", response=response)
        self.is_over = True
        self._on_end()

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
            self.item.audio_ms += len(piece) / self._format.bytes_per_ms
            self._send_part("output_audio.delta", delta=base64.b64encode(piece).decode())
            await self._socket.wait_for_room()

    def _send(self, event: str, **fields: object) -> None:
        self._socket.send(f"response.{event}", response_id=self.id, output_index=0, **fields)

    def _send_part(self, event: str, **fields: object) -> None:
        self._send(event, item_id=self.item.id, content_index=0, **fields)

    def _part(self) -> dict[str, str]:
        if self.settings.speaks:
            return {"type": "audio", "transcript": self.item.text}
        return {"type": "text", "text": self.item.text}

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
