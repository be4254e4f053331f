"""One response's events. It ends once, whoever ends it, and nothing of it follows its end."""

import asyncio
import base64
from collections.abc import Callable, Mapping
from typing import Any

from omni_core.api import Audio, Chunk, Notice, Text
from omni_core.options.checks import MAX_PROMPT
from omni_core.server.errors import api_error
from omni_core.server.notices import SPEECH_TRUNCATED, notices_field
from omni_core.server.realtime.conversation import Conversation, Item
from omni_core.server.realtime.events import Settings
from omni_core.server.realtime.formats import FORMATS, Encoder
from omni_core.server.realtime.wire import new_id

_DELTA_MS = 500


class Response:
    def __init__(
        self,
        conversation: Conversation,
        settings: Settings,
        metadata: Mapping[str, str] | None,
        on_end: Callable[[], None],
    ) -> None:
        self.id, self.settings, self.is_over = new_id("resp"), settings, False
        self.item = Item("assistant", settings.speaks, status="in_progress")
        self.prompt_tokens = self.tokens = self._cached_tokens = 0
        self._conversation, self._wire = conversation, conversation.wire
        self._metadata, self._on_end, self._is_cut = metadata, on_end, False
        self._notices: list[Notice] = []
        self._format = FORMATS[settings.audio.output.format.type]
        self._encoder = Encoder(self._format)
        self._words = "output_audio_transcript" if settings.speaks else "output_text"
        self._wire.send("response.created", response=self._shown("in_progress"))
        self._tell("output_item.added", item=self.item.shown() | {"content": []})
        conversation.add(self.item)
        self._tell_part("content_part.added", part=self._part())

    async def add(self, chunk: Chunk) -> None:
        if isinstance(chunk, Text) and not self.is_over:
            self.item.text = (self.item.text + chunk.text)[:MAX_PROMPT]
            self.tokens += len(chunk.tokens)
            self.prompt_tokens += chunk.prompt_tokens
            self._cached_tokens += chunk.cached_tokens
            self._is_cut |= chunk.finish_reason == "length"
            if chunk.text:
                self._tell_part(f"{self._words}.delta", delta=chunk.text)
            await self._wire.room()
        elif isinstance(chunk, Notice):
            self._notices.append(chunk)
            self._is_cut |= chunk.code == SPEECH_TRUNCATED
        elif isinstance(chunk, Audio) and self.settings.speaks:
            await self._play(await asyncio.to_thread(self._encoder.feed, chunk))

    async def complete(self) -> None:
        await self._play(self._encoder.finish())
        self.end(*(("incomplete", "max_output_tokens") if self._is_cut else ("completed",)))

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            body = api_error(error).body()["error"]
            self.end("failed", error={key: body[key] for key in ("type", "code", "message")})

    def end(self, status: str, reason: str | None = None, error: object = None) -> None:
        if self.is_over:
            return
        self.item.status = "completed" if status == "completed" else "incomplete"
        if self.settings.speaks:
            self._tell_part("output_audio.done")
        key = "transcript" if self.settings.speaks else "text"
        self._tell_part(f"{self._words}.done", **{key: self.item.text})
        self._tell_part("content_part.done", part=self._part())
        self._tell("output_item.done", item=self.item.shown())
        self._conversation.tell("done", self.item)
        details = {"type": status, "reason": reason, "error": error}
        usage = {
            "input_tokens": self.prompt_tokens,
            "output_tokens": self.tokens,
            "total_tokens": self.prompt_tokens + self.tokens,
            "input_token_details": {
                "text_tokens": self.prompt_tokens,
                "cached_tokens": self._cached_tokens,
            },
            "output_token_details": {"text_tokens": self.tokens},
        }
        own = {"output": [self.item.shown()], "usage": usage, **notices_field(self._notices)}
        own |= {} if status == "completed" else {"status_details": details}
        self._wire.send("response.done", response=self._shown(status) | own)
        self.is_over = True
        self._on_end()

    async def _play(self, data: bytes) -> None:
        size = _DELTA_MS * self._format.bytes_per_ms
        for start in range(0, len(data), size):
            if self.is_over:
                return
            piece = data[start : start + size]
            self.item.sound_ms += len(piece) / self._format.bytes_per_ms
            self._tell_part("output_audio.delta", delta=base64.b64encode(piece).decode())
            await self._wire.room()

    def _tell(self, kind: str, **fields: object) -> None:
        self._wire.send(f"response.{kind}", response_id=self.id, output_index=0, **fields)

    def _tell_part(self, kind: str, **fields: object) -> None:
        self._tell(kind, item_id=self.item.id, content_index=0, **fields)

    def _part(self) -> dict[str, str]:
        if self.settings.speaks:
            return {"type": "audio", "transcript": self.item.text}
        return {"type": "text", "text": self.item.text}

    def _shown(self, status: str) -> dict[str, Any]:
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
