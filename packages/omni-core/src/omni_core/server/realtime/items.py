"""Defines the items of a conversation: messages, function calls, and the calls' outputs."""

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any

from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.server.errors import ApiError
from omni_core.server.realtime.event_socket import new_id
from omni_core.server.realtime.events import ItemMessage

_CHARACTERS_PER_MS = 0.015  # Of speech at a usual pace.


@dataclass(eq=False)
class Item:
    """An Item is one message of the conversation. For audio, `text` is the transcript."""

    role: str
    is_audio: bool
    text: str = ""
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    audio_ms: float = 0
    transcription_task: asyncio.Task[ApiError | None] | None = None
    """The task that transcribes it. Its result is the error, if transcription failed."""

    @classmethod
    def of(cls, message: ItemMessage) -> "Item":
        """Checks a client's message, and returns it as an item with its parts joined into one."""
        parts = message.content
        direction = _direction_of(message.role)
        part_types = [part.type for part in parts]
        is_audio = message.role != "system" and part_types == [f"{direction}_audio"]
        text = "\n".join(part.text or part.transcript or "" for part in parts)
        if not is_audio and any(part.type != f"{direction}_text" or part.audio for part in parts):
            problem = (
                f"Give this role `{direction}_text` parts, or one `{direction}_audio` if it can "
                "speak."
            )
        elif direction == "output" and parts[0].audio:
            problem = "An assistant's message takes no `audio`. Give its `transcript`."
        elif len(text) > MAX_TEXT_LENGTH:
            problem = f"The message has {len(text)} characters. Shorten it to {MAX_TEXT_LENGTH}."
        else:
            return cls(message.role, is_audio, text, message.id or new_id("item"))
        raise ApiError(problem, param="item.content")

    @property
    def is_blank(self) -> bool:
        """Says whether it has nothing for the model to read."""
        return not self.text.strip()

    def to_json(self) -> dict[str, Any]:
        """Returns the item as events show it."""
        direction = _direction_of(self.role)
        part: dict[str, str | None]
        if self.is_audio and self.role == "user":
            # Clients add the transcript to this when it comes, so it is null until then.
            part = {"type": "input_audio", "transcript": self.text or None}
        elif self.is_audio:
            part = {"type": "output_audio", "transcript": self.text}
        else:
            part = {"type": f"{direction}_text", "text": self.text}
        return self._json_of("message", role=self.role, content=[part])

    def truncate(self, ms: int) -> None:
        """Cuts the text to what the user heard in the first `ms` of its audio.

        No stage says when each word is spoken, so the text that was heard is an estimate.
        """
        heard_length = len(self.text) * ms / max(self.audio_ms, 1)
        if self.status != "completed":  # Its text had run ahead of its sound.
            heard_length = min(heard_length, ms * _CHARACTERS_PER_MS)
        if heard_length < len(self.text):
            # One character more shows whether the last word is whole. If it is not, it is dropped.
            heard = self.text[: int(heard_length) + 1] if ms else ""
            self.text = heard.rpartition(" ")[0] if " " in self.text else heard
        self.audio_ms = ms

    def _json_of(self, item_type: str, **fields: object) -> dict[str, Any]:
        shared = {"id": self.id, "object": "realtime.item", "status": self.status}
        return {**shared, "type": item_type, **fields}


@dataclass(eq=False, kw_only=True)
class CallItem(Item):
    """A CallItem is the model's call of a function. Its `text` is the arguments, as JSON."""

    role: str = "assistant"
    is_audio: bool = False
    name: str
    call_id: str

    @property
    def has_whole_arguments(self) -> bool:
        """Says whether the arguments are a JSON object. Those that were cut short are not."""
        try:
            return isinstance(json.loads(self.text), dict)
        except (ValueError, RecursionError):
            return False

    def to_json(self) -> dict[str, Any]:
        return self._json_of(
            "function_call", call_id=self.call_id, name=self.name, arguments=self.text
        )


@dataclass(eq=False, kw_only=True)
class CallOutputItem(Item):
    """A CallOutputItem is what a function returned. It is never kept without its call."""

    role: str = "tool"
    is_audio: bool = False
    call: CallItem

    @property
    def is_blank(self) -> bool:
        return False  # Even an empty output says that the function has run.

    def to_json(self) -> dict[str, Any]:
        return self._json_of("function_call_output", call_id=self.call.call_id, output=self.text)


def is_output_of(item: Item, call: Item) -> bool:
    """Returns whether an item is the output of this call."""
    return isinstance(item, CallOutputItem) and item.call is call


def _direction_of(role: str) -> str:
    return "output" if role == "assistant" else "input"
