"""Keeps what has been said in a session: its text, up to a limit, and never its audio."""

from collections import deque

from omni_core.server.errors import ApiError
from omni_core.server.realtime.event_socket import EventSocket, new_id
from omni_core.server.realtime.events import ItemCall, ItemCallOutput, ItemMessage
from omni_core.server.realtime.history import count_characters, in_eviction_order
from omni_core.server.realtime.items import CallItem, CallOutputItem, Item, is_output_of

MAX_ITEMS = 512
MAX_CHARACTERS = 1_000_000


class LiveConversation:
    """A LiveConversation holds a session's items, and tells the client of each change to them."""

    def __init__(self, socket: EventSocket) -> None:
        self.id = new_id("conv")
        self.socket = socket
        self.items: list[Item] = []
        self._deleted_with_call: deque[str] = deque(maxlen=MAX_ITEMS)
        """The ids of the latest outputs that were deleted because their calls were."""

    def find(self, item_id: str, param: str = "item_id") -> Item:
        """Returns the item with this id. `param` names the client's field in the error."""
        for item in self.items:
            if item.id == item_id:
                return item
        message = f"The conversation has no item {item_id!r}. It may have been deleted."
        raise ApiError(message, code="item_not_found", param=param)

    def item_from(self, given: ItemMessage | ItemCall | ItemCallOutput) -> Item:
        """Checks what a client wants to add, and returns it as an item."""
        if isinstance(given, ItemMessage):
            return Item.of(given)
        item_id = given.id or new_id("item")
        if isinstance(given, ItemCallOutput):
            call = self._call_awaiting_output(given.call_id)
            return CallOutputItem(id=item_id, call=call, text=given.output)
        call_id = given.call_id or new_id("call")
        call = CallItem(id=item_id, call_id=call_id, name=given.name, text=given.arguments)
        if self._find_call(call_id):
            problem = f"The `call_id` {call_id!r} is taken. Give another, or none."
            raise ApiError(problem, param="item.call_id")
        if not call.has_whole_arguments:
            problem = 'The `arguments` must be a JSON object, as text. Give "{}" for none.'
            raise ApiError(problem, param="item.arguments")
        return call

    def index_for(self, item: Item, after: str | None) -> int:
        """Returns where a client's item goes: after that id, first for "root", or else last."""
        if any(other.id == item.id for other in self.items):
            message = f"The id {item.id!r} is taken. Give another, or none."
            raise ApiError(message, code="item_create_duplicate_item_id", param="item.id")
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
            others = [
                other
                for other in self.items
                if other is not item
                and other.status != "in_progress"
                and not is_output_of(item, other)
            ]
            if not others:
                break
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
        """Removes an item if it is still there, with its transcription task or its output."""
        if item in self.items:
            self.items.remove(item)
            if item.transcription_task:
                item.transcription_task.cancel()
            self.socket.send("conversation.item.deleted", item_id=item.id)
            if output := self._output_of(item):
                self._deleted_with_call.append(output.id)
                self.delete(output)

    def was_deleted_with_call(self, item_id: str) -> bool:
        """Returns whether this id is of an output that is gone because its call was deleted."""
        return item_id in self._deleted_with_call and all(item.id != item_id for item in self.items)

    def _find_call(self, call_id: str) -> CallItem | None:
        calls = (item for item in reversed(self.items) if isinstance(item, CallItem))
        return next((call for call in calls if call.call_id == call_id), None)

    def _output_of(self, call: Item) -> Item | None:
        return next((item for item in self.items if is_output_of(item, call)), None)

    def _call_awaiting_output(self, call_id: str) -> CallItem:
        call = self._find_call(call_id)
        if call is None:
            problem = "is not in the conversation. Add its `function_call` item first."
        elif call.status == "in_progress":
            problem = "is still being written. Wait for its `response.output_item.done`."
        elif not call.has_whole_arguments:
            problem = "was cut short, so it takes no output. Ask for another response."
        elif output := self._output_of(call):
            problem = f"already has an output. Delete {output.id!r} first."
        else:
            return call
        raise ApiError(
            f"The call {call_id!r} {problem}", code="invalid_tool_call_id", param="item.call_id"
        )
