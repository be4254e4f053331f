"""Keeps recent responses in memory, so that a later request can go on from one.

Whoever has a response's id can read it, so ids cannot be guessed, and no route lists them.
"""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from cachetools import TTLCache

from omni_core.options.text import MAX_MESSAGES
from omni_core.server.errors import ApiError
from omni_core.server.middleware import MAX_JSON_MARKS
from omni_core.server.replies import dumps
from omni_core.server.responses.items import ConversationItem, read_item

KEPT_HOURS = 24
STORE_BYTES = 256 * 2**20
MAX_CONVERSATION_BYTES = 64 * 2**20

_SECRET_DIGITS = 48
_BYTES_FOR_AN_OBJECT = 256
"""About what Python adds to each thing that is kept, so that many small ones count too."""
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
}
_WHY_MISSING = (
    f"A response is kept for {KEPT_HOURS} hours at most, unless `store` was false, and is lost if "
    "the store fills or the server restarts. Send the whole conversation as `input`."
)


class ResponseIds:
    """ResponseIds names a response and its items. An item's id tells which response has it."""

    def __init__(self) -> None:
        self._secret = secrets.token_hex(_SECRET_DIGITS // 2)
        self._item_count = 0
        self.response = f"resp_{self._secret}"

    def next_item(self, item_type: str) -> str:
        """Returns the id for another item of the response's input or output."""
        self._item_count += 1
        return f"{_ID_PREFIXES[item_type]}_{self._secret}{self._item_count:x}"


class StoredItem(NamedTuple):
    """A StoredItem is an item as JSON, whose size is plain to see."""

    id: str
    json: str

    @classmethod
    def of(cls, item: ConversationItem, item_id: str) -> Self:
        """Returns an item's stored form. A client's own id for it could be guessed, so it goes."""
        return cls(item_id, dumps({"id": item_id, **item.record()}))

    def record(self) -> dict[str, Any]:
        """Returns the item as a client is shown it."""
        return dict(json.loads(self.json))


@dataclass(frozen=True)
class StoredResponse:
    """A StoredResponse has its whole conversation, and so outlives the responses before it."""

    json: str
    input_items: Sequence[StoredItem]
    output_items: Sequence[StoredItem]

    @classmethod
    def of(cls, response: dict[str, Any], input_items: Sequence[StoredItem]) -> Self:
        """Returns a finished response's stored form."""
        output = [StoredItem.of(read_item(item), item["id"]) for item in response["output"]]
        return cls(dumps(response), input_items, output)

    def items(self) -> list[StoredItem]:
        """Returns the conversation up to the end of this response."""
        return [*self.input_items, *self.output_items]

    @cached_property
    def items_by_id(self) -> dict[str, StoredItem]:
        """Is the same items, for a request that refers to many of them."""
        return {item.id: item for item in self.items()}

    def size(self) -> int:
        """Returns about how many bytes it keeps alive."""
        texts = [self.json, *(item.json for item in self.items())]
        return sum(len(text) + _BYTES_FOR_AN_OBJECT for text in texts)


class ResponseStore:
    """A ResponseStore drops the responses that were used least recently, once it is full.

    Only the event loop may use it.
    """

    def __init__(self, max_bytes: int = STORE_BYTES) -> None:
        self._responses: TTLCache[str, StoredResponse] = TTLCache(
            max_bytes, KEPT_HOURS * 3600, getsizeof=StoredResponse.size
        )

    def keep(self, response_id: str, response: StoredResponse) -> bool:
        """Keeps a response, unless it is larger than the whole store. Returns whether it did."""
        fits = response.size() <= self._responses.maxsize
        if fits:
            self._responses[response_id] = response
        return fits

    def get(self, response_id: str, param: str = "response_id") -> StoredResponse:
        """Returns a response, or raises a 404 that names the field `param`."""
        response = self._responses.get(response_id)
        if response is None:
            message = f"No stored response has that `{param}`. {_WHY_MISSING}"
            is_previous = param == "previous_response_id"
            code = "previous_response_not_found" if is_previous else "not_found"
            raise ApiError(message, 404, code, param)
        return response

    def item(self, item_id: str) -> StoredItem:
        """Returns an item of a stored response, or raises a 404."""
        secret = item_id.partition("_")[2][:_SECRET_DIGITS]
        response = self._responses.get(f"resp_{secret}")
        if response is None or item_id not in response.items_by_id:
            message = f"No stored response has the item of an item_reference. {_WHY_MISSING}"
            raise ApiError(message, 404, "not_found", "input")
        return response.items_by_id[item_id]

    def delete(self, response_id: str) -> None:
        """Forgets a response, or raises a 404."""
        self.get(response_id)
        self._responses.pop(response_id, None)


def check_conversation_size(items: Sequence[StoredItem]) -> None:
    """Refuses a conversation that is too large. A small body can refer to a great deal."""
    if (
        len(items) > MAX_MESSAGES
        or sum(len(item.json) for item in items) > MAX_CONVERSATION_BYTES
        or sum(item.json.count("{") for item in items) > MAX_JSON_MARKS
    ):
        raise ApiError(
            f"The conversation has over {MAX_MESSAGES} items, {MAX_JSON_MARKS} objects or "
            f"{MAX_CONVERSATION_BYTES // 2**20} MiB. Start a new one.",
            code="limit_exceeded",
            param="input",
        )
