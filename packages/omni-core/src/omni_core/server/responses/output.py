"""Builds a response's output items from a text stage's chunks, with the events that tell of it."""

from typing import Any

from omni_core.api import Text, TokenLogprob, ToolCall
from omni_core.server.logprobs import logprob_records
from omni_core.server.responses.store import ResponseIds

ResponseEvent = dict[str, Any]


class _OpenItem:
    """An output item that is still being written. Each subclass is one type of item."""

    type: str

    def __init__(self, ids: ResponseIds, output_index: int) -> None:
        self._id = ids.next_item(self.type)
        self._output_index = output_index
        self._place = {"item_id": self._id, "output_index": output_index}
        self._pieces: list[str] = []

    def opening_events(self) -> list[ResponseEvent]:
        return [self._item_event("added", self.record("in_progress"))]

    def closing_events(self, status: str) -> list[ResponseEvent]:
        return [self._item_event("done", self.record(status))]

    def record(self, status: str) -> dict[str, Any]:
        return {"id": self._id, "type": self.type, "status": status}

    def _item_event(self, verb: str, item: dict[str, Any]) -> ResponseEvent:
        event_type = f"response.output_item.{verb}"
        return {"type": event_type, "output_index": self._output_index, "item": item}


class _OpenText(_OpenItem):
    """An item whose content is one part of text."""

    part_type: str

    def __init__(self, ids: ResponseIds, output_index: int) -> None:
        super().__init__(ids, output_index)
        self._place["content_index"] = 0

    def opening_events(self) -> list[ResponseEvent]:
        added = {"type": "response.content_part.added", **self._place, "part": self._part()}
        return [*super().opening_events(), added]

    def add(self, text: str) -> ResponseEvent:
        self._pieces.append(text)
        return {"type": f"response.{self.part_type}.delta", **self._place, "delta": text}

    def closing_events(self, status: str) -> list[ResponseEvent]:
        return [
            {"type": f"response.{self.part_type}.done", **self._place, **self._text_fields()},
            {"type": "response.content_part.done", **self._place, "part": self._part()},
            *super().closing_events(status),
        ]

    def record(self, status: str) -> dict[str, Any]:
        content = [] if status == "in_progress" else [self._part()]
        return super().record(status) | {"content": content}

    def _part(self) -> dict[str, Any]:
        return {"type": self.part_type, **self._text_fields()}

    def _text_fields(self) -> dict[str, Any]:
        return {"text": "".join(self._pieces)}


class _OpenReasoning(_OpenText):
    type = "reasoning"
    part_type = "reasoning_text"

    def record(self, status: str) -> dict[str, Any]:
        return super().record(status) | {"summary": []}


class _OpenMessage(_OpenText):
    type = "message"
    part_type = "output_text"

    def __init__(self, ids: ResponseIds, output_index: int) -> None:
        super().__init__(ids, output_index)
        self.logprobs: list[dict[str, Any]] = []

    def record(self, status: str) -> dict[str, Any]:
        return super().record(status) | {"role": "assistant"}

    def _part(self) -> dict[str, Any]:
        return super()._part() | {"annotations": []}

    def _text_fields(self) -> dict[str, Any]:
        return super()._text_fields() | {"logprobs": list(self.logprobs)}


class _OpenCall(_OpenItem):
    type = "function_call"

    def __init__(self, ids: ResponseIds, output_index: int, call: ToolCall) -> None:
        super().__init__(ids, output_index)
        self.call = call

    def add(self, text: str) -> ResponseEvent:
        self._pieces.append(text)
        return {"type": "response.function_call_arguments.delta", **self._place, "delta": text}

    def closing_events(self, status: str) -> list[ResponseEvent]:
        whole = {"name": self.call.name, "arguments": "".join(self._pieces)}
        done = {"type": "response.function_call_arguments.done", **self._place, **whole}
        return [done, *super().closing_events(status)]

    def record(self, status: str) -> dict[str, Any]:
        call = {"call_id": self.call.id, "name": self.call.name}
        return super().record(status) | call | {"arguments": "".join(self._pieces)}


class ResponseOutput:
    """A ResponseOutput has one item open at a time, and closes it when the next one begins."""

    def __init__(self, ids: ResponseIds) -> None:
        self.items: list[dict[str, Any]] = []
        """The items that have been closed."""
        self._ids = ids
        self._open: _OpenItem | None = None
        self._events: list[ResponseEvent] = []
        self._unclaimed_logprobs: list[TokenLogprob] = []
        """Those of tokens whose text the stage still holds back."""

    def add(self, chunk: Text) -> list[ResponseEvent]:
        """Takes the next chunk, and returns the events for it."""
        self._events = []
        self._unclaimed_logprobs += chunk.logprobs
        calls = list(chunk.tool_calls)
        if calls and self._is_open(calls[0]):  # Its end comes before any text in the same chunk.
            self._add_call(calls.pop(0))
        if chunk.reasoning:
            self._add_reasoning(chunk.reasoning)
        if chunk.text:
            self._add_text(chunk.text)
        for call in calls:
            self._add_call(call)
        if chunk.reasoning or chunk.text or chunk.tool_calls:
            self._unclaimed_logprobs.clear()
        return self._events

    def finish(self, status: str) -> list[ResponseEvent]:
        """Closes the last item with this status, and returns the events for that."""
        self._events = []
        if self._open is None:
            self._begin(_OpenMessage(self._ids, 0))
        self._close(status)
        return self._events

    def _add_reasoning(self, text: str) -> None:
        item = self._open
        if not isinstance(item, _OpenReasoning):
            self._close("completed")
            item = _OpenReasoning(self._ids, len(self.items))
            self._begin(item)
        self._events.append(item.add(text))

    def _add_text(self, text: str) -> None:
        item = self._open
        if not isinstance(item, _OpenMessage):
            if item is not None:  # The markup that ended that item is no part of the text.
                self._unclaimed_logprobs = _tokens_of(text, self._unclaimed_logprobs)
            self._close("completed")
            item = _OpenMessage(self._ids, len(self.items))
            self._begin(item)
        logprobs = logprob_records(self._unclaimed_logprobs)
        item.logprobs += logprobs
        self._events.append(item.add(text) | {"logprobs": logprobs})

    def _add_call(self, piece: ToolCall) -> None:
        item = self._open
        if not (isinstance(item, _OpenCall) and self._is_open(piece)):
            self._close("completed")
            item = _OpenCall(self._ids, len(self.items), piece)
            self._begin(item)
        if piece.arguments:
            self._events.append(item.add(piece.arguments))

    def _is_open(self, piece: ToolCall) -> bool:
        return isinstance(self._open, _OpenCall) and self._open.call.index == piece.index

    def _begin(self, item: _OpenItem) -> None:
        self._open = item
        self._events += item.opening_events()

    def _close(self, status: str) -> None:
        if self._open is not None:
            self._events += self._open.closing_events(status)
            self.items.append(self._open.record(status))
            self._open = None


def _tokens_of(text: str, tokens: list[TokenLogprob]) -> list[TokenLogprob]:
    """Returns the tokens from the one in which this text begins."""
    wanted, written = text.encode(), b""
    for start in reversed(range(len(tokens))):
        written = tokens[start].utf8 + written
        if wanted in written:
            return tokens[start:]
    return tokens
