"""Sends the events of each item in a response's output: a message, or a function call."""

import base64
from abc import ABC, abstractmethod

from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.server.realtime.event_socket import EventSocket
from omni_core.server.realtime.items import CallItem, Item


class ItemWriter(ABC):
    """An ItemWriter fills in one item of a response, and tells the client as it does."""

    item: Item

    def __init__(self, socket: EventSocket, response_id: str, output_index: int) -> None:
        self._socket = socket
        self._place = {"response_id": response_id, "output_index": output_index}

    @abstractmethod
    def open(self) -> None:
        """Announces the item, while it is still empty."""

    @abstractmethod
    def close(self, response_status: str) -> None:
        """Gives the item its last status, and sends its closing events."""

    def _send(self, event: str, **fields: object) -> None:
        self._socket.send(f"response.{event}", **self._place, **fields)


class MessageWriter(ItemWriter):
    """A MessageWriter sends the answer's text, or its audio and transcript."""

    def __init__(
        self, socket: EventSocket, response_id: str, output_index: int, speaks: bool
    ) -> None:
        super().__init__(socket, response_id, output_index)
        self.item = Item("assistant", speaks, status="in_progress")
        self._text_event = "output_audio_transcript" if speaks else "output_text"
        self._text_key = "transcript" if speaks else "text"

    def open(self) -> None:
        self._send("output_item.added", item=self.item.to_json() | {"content": []})

    def open_part(self) -> None:
        """Announces the message's one part, once the conversation has the message."""
        self._send_part("content_part.added", part=self._part())

    def add_text(self, text: str) -> None:
        """Sends the next piece of the text."""
        self.item.text = (self.item.text + text)[:MAX_TEXT_LENGTH]
        self._send_part(f"{self._text_event}.delta", delta=text)

    def add_audio(self, data: bytes, ms: float) -> None:
        """Sends the next piece of the audio, which lasts `ms`."""
        self.item.audio_ms += ms
        self._send_part("output_audio.delta", delta=base64.b64encode(data).decode())

    def close(self, response_status: str) -> None:
        self.item.status = "completed" if response_status == "completed" else "incomplete"
        if self.item.is_audio:
            self._send_part("output_audio.done")
        self._send_part(f"{self._text_event}.done", **{self._text_key: self.item.text})
        self._send_part("content_part.done", part=self._part())
        self._send("output_item.done", item=self.item.to_json())

    def _send_part(self, event: str, **fields: object) -> None:
        self._send(event, item_id=self.item.id, content_index=0, **fields)

    def _part(self) -> dict[str, str]:
        return {"type": "audio" if self.item.is_audio else "text", self._text_key: self.item.text}


class CallWriter(ItemWriter):
    """A CallWriter sends one function call, with its arguments as the model writes them."""

    item: CallItem

    def __init__(
        self, socket: EventSocket, response_id: str, output_index: int, call_id: str, name: str
    ) -> None:
        super().__init__(socket, response_id, output_index)
        self.item = CallItem(call_id=call_id, name=name, status="in_progress")

    def open(self) -> None:
        self._send("output_item.added", item=self.item.to_json())

    def add_arguments(self, text: str) -> None:
        """Sends the next piece of the arguments."""
        self.item.text += text
        self._send_arguments("delta", delta=text)

    def close(self, response_status: str) -> None:
        # A client runs a completed call, which it must not do for an answer that was abandoned.
        is_abandoned = response_status in ("cancelled", "failed")
        is_completed = self.item.has_whole_arguments and not is_abandoned
        self.item.status = "completed" if is_completed else "incomplete"
        self._send_arguments("done", name=self.item.name, arguments=self.item.text)
        self._send("output_item.done", item=self.item.to_json())

    def _send_arguments(self, event: str, **fields: object) -> None:
        ids = {"item_id": self.item.id, "call_id": self.item.call_id}
        self._send(f"function_call_arguments.{event}", **ids, **fields)
