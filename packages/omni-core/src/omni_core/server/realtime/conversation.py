"""What has been said in a session. It keeps text, never sound, and only so much of it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from omni_core.options.checks import MAX_PROMPT
from omni_core.server.errors import ApiError
from omni_core.server.realtime.events import Message
from omni_core.server.realtime.wire import Wire, new_id

MAX_ITEMS = 512
MAX_CHARACTERS = 1_000_000
_CHARACTERS_PER_MS = 0.015  # Of speech at a usual pace.


@dataclass(eq=False)
class Item:
    role: str
    is_sound: bool
    text: str = ""
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    sound_ms: float = 0
    hearing: asyncio.Task[ApiError | None] | None = None
    """Its transcription, which gives the error if it fails."""

    @classmethod
    def of(cls, message: Message) -> "Item":
        """Its parts are joined into one."""
        parts, side = message.content, "output" if message.role == "assistant" else "input"
        is_sound = message.role != "system" and [p.type for p in parts] == [f"{side}_audio"]
        if not is_sound and any(p.type != f"{side}_text" or p.audio for p in parts):
            problem = f"Give this role `{side}_text` parts, or one `{side}_audio` if it can speak."
        elif side == "output" and parts[0].audio:
            problem = "An assistant's message takes no `audio`. Give its `transcript`."
        elif len(text := "\n".join(p.text or p.transcript or "" for p in parts)) > MAX_PROMPT:
            problem = f"The message has {len(text)} characters. Shorten it to {MAX_PROMPT}."
        else:
            return cls(message.role, is_sound, text, message.id or new_id("item"))
        raise ApiError(problem, param="item.content")

    def shown(self) -> dict[str, Any]:
        side = "output" if self.role == "assistant" else "input"
        kind, key = ("audio", "transcript") if self.is_sound else ("text", "text")
        part = {"type": f"{side}_{kind}", key: self.text}
        own = {"id": self.id, "object": "realtime.item", "type": "message", "role": self.role}
        return own | {"status": self.status, "content": [part]}

    def truncate(self, ms: int) -> None:
        """No stage says when each word is spoken, so the text that was heard is an estimate."""
        count = len(self.text) * ms / max(self.sound_ms, 1)
        if self.status != "completed":  # Its text had run ahead of its sound.
            count = min(count, ms * _CHARACTERS_PER_MS)
        if count < len(self.text):
            heard = self.text[: int(count) + 1 if ms else 0]
            self.text = heard.rpartition(" ")[0] if " " in self.text else heard
        self.sound_ms = ms


class Conversation:
    def __init__(self, wire: Wire) -> None:
        self.id, self.wire = new_id("conv"), wire
        self.items: list[Item] = []

    def find(self, item_id: str, param: str = "item_id") -> Item:
        for item in self.items:
            if item.id == item_id:
                return item
        message = f"The conversation has no item {item_id!r}. It may have been deleted."
        raise ApiError(message, code="item_not_found", param=param)

    def place(self, item: Item, after: str | None) -> int:
        """Where a client's item goes."""
        if any(own.id == item.id for own in self.items):
            raise ApiError(f"The id {item.id!r} is taken. Give another, or none.", param="item.id")
        if after is None or after == "root":
            return 0 if after else len(self.items)
        return self.items.index(self.find(after, "previous_item_id")) + 1

    def add(self, item: Item, place: int | None = None) -> None:
        self.items.insert(len(self.items) if place is None else place, item)
        self.tell("added", item)
        while len(self.items) > MAX_ITEMS or characters(self.items) > MAX_CHARACTERS:
            others = (own for own in self.items if own is not item and own.status != "in_progress")
            self.delete(oldest_first(others)[0])

    def tell(self, what: str, item: Item) -> None:
        if item in self.items:
            place = self.items.index(item)
            before = self.items[place - 1].id if place else None
            self.wire.send(f"conversation.item.{what}", item=item.shown(), previous_item_id=before)

    def delete(self, item: Item) -> None:
        if item in self.items:
            self.items.remove(item)
            if item.hearing:
                item.hearing.cancel()
            self.wire.send("conversation.item.deleted", item_id=item.id)


def characters(items: Iterable[Item]) -> int:
    return sum(len(item.text) for item in items)


def oldest_first(items: Iterable[Item]) -> list[Item]:
    """In the order in which they are dropped, which leaves system messages for last."""
    return sorted(items, key=lambda item: item.role == "system")


def messages_of(instructions: str, items: Iterable[Item]) -> list[dict[str, str]]:
    """Many chat templates need the roles to alternate, so neighbours of one role are joined."""
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if not item.text.strip():
            continue
        if messages and messages[-1]["role"] == item.role:
            messages[-1]["content"] = f"{messages[-1]['content']}\n{item.text}"
        else:
            messages.append({"role": item.role, "content": item.text})
    return messages
