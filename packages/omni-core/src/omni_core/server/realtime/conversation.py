"""Keeps what has been said in a session: its text, up to a limit, and never its audio."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.server.errors import ApiError
from omni_core.server.realtime.event_socket import EventSocket, new_id
from omni_core.server.realtime.events import ItemMessage

MAX_ITEMS = 512
MAX_CHARACTERS = 1_000_000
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

    def to_json(self) -> dict[str, Any]:
        """Returns the item as events show it."""
        direction = _direction_of(self.role)
        if self.is_audio:
            part = {"type": f"{direction}_audio", "transcript": self.text}
        else:
            part = {"type": f"{direction}_text", "text": self.text}
        return {
            "id": self.id,
            "object": "realtime.item",
            "type": "message",
            "role": self.role,
            "status": self.status,
            "content": [part],
        }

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


class LiveConversation:
    """A LiveConversation holds a session's items, and tells the client of each change to them."""

    def __init__(self, socket: EventSocket) -> None:
        self.id = new_id("conv")
        self.socket = socket
        self.items: list[Item] = []

    def find(self, item_id: str, param: str = "item_id") -> Item:
        """Returns the item with this id. `param` names the client's field in the error."""
        for item in self.items:
            if item.id == item_id:
                return item
        message = f"The conversation has no item {item_id!r}. It may have been deleted."
        raise ApiError(message, code="item_not_found", param=param)

    def index_for(self, item: Item, after: str | None) -> int:
        """Returns where a client's item goes: after that id, first for "root", or else last."""
        if any(other.id == item.id for other in self.items):
            raise ApiError(f"The id {item.id!r} is taken. Give another, or none.", param="item.id")
        if after is None:
            return len(self.items)
        if after == "root":
            return 0
        return self.items.index(self.find(after, "previous_item_id")) + 1

    def add(self, item: Item, index: int | None = None) -> None:
        """Inserts an item, by default last, and evicts the oldest if a limit is passed."""
        self.items.insert(len(self.items) if index is None else index, item)
        self.announce("added", item)
        while len(self.items) > MAX_ITEMS or count_characters(self.items) > MAX_CHARACTERS:
            others = (
                other for other in self.items if other is not item and other.status != "in_progress"
            )
            self.delete(in_eviction_order(others)[0])

    def announce(self, event: str, item: Item) -> None:
        """Sends `conversation.item.<event>` for an item, unless it has been deleted."""
        if item in self.items:
            index = self.items.index(item)
            previous = self.items[index - 1].id if index else None
            self.socket.send(
                f"conversation.item.{event}", item=item.to_json(), previous_item_id=previous
            )

    def delete(self, item: Item) -> None:
        """Removes an item if it is still there, and cancels its transcription."""
        if item in self.items:
            self.items.remove(item)
            if item.transcription_task:
                item.transcription_task.cancel()
            self.socket.send("conversation.item.deleted", item_id=item.id)


def count_characters(items: Iterable[Item]) -> int:
    """Returns the total length of the items' text."""
    return sum(len(item.text) for item in items)


def in_eviction_order(items: Iterable[Item]) -> list[Item]:
    """Returns the items oldest first, but with system messages last."""
    return sorted(items, key=lambda item: item.role == "system")


def messages_of(instructions: str, items: Iterable[Item]) -> list[dict[str, str]]:
    """Returns the instructions and the items as chat messages.

    Many chat templates need the roles to alternate, so neighbours of one role are joined.
    """
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if not item.text.strip():
            continue
        if messages and messages[-1]["role"] == item.role:
            messages[-1]["content"] = f"{messages[-1]['content']}\n{item.text}"
        else:
            messages.append({"role": item.role, "content": item.text})
    return messages


def _direction_of(role: str) -> str:
    return "output" if role == "assistant" else "input"
