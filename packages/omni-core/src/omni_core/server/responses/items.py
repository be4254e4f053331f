"""The items of a conversation in the Responses API, and how they become a chat's messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from omni_core.server.bodies import ClosedObject, Name
from omni_core.server.errors import ApiError
from omni_core.server.messages import ChatMessage, Detail, MessagePart


def _without_nulls(fields: Any) -> Any:
    """The SDK's objects, given back whole, have a null for each field that they lack."""
    if not isinstance(fields, dict):
        return fields
    return {name: value for name, value in fields.items() if value is not None}


def _with_type(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    item = _without_nulls(item)
    if not isinstance(item, dict):
        return item
    return {"type": "item_reference" if item.keys() == {"id"} else "message", **item}


class ItemText(MessagePart):
    """ItemText is text in a message or in a tool's result."""

    type: Literal["input_text", "output_text"]
    text: str
    # An earlier answer, given back as it came, has these.
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None


class ItemRefusal(MessagePart):
    """An ItemRefusal is what another server's model said when it would not answer."""

    type: Literal["refusal"]
    refusal: str


class ItemImage(MessagePart):
    """An ItemImage is a picture in a message or in a tool's result, as a data URI or a URL."""

    type: Literal["input_image"]
    file_id: None = None
    image_url: str
    detail: Detail | None = None


_Content = str | list[Annotated[ItemText | ItemRefusal | ItemImage, Field(discriminator="type")]]


class _Item(ClosedObject):
    id: Name | None = None
    status: Literal["in_progress", "completed", "incomplete"] = "completed"

    def record(self) -> dict[str, Any]:
        """Returns the item in the form that is stored and listed, without its id."""
        return self.model_dump(exclude={"id"}, exclude_none=True)


class MessageItem(_Item):
    """A MessageItem is what the user, the assistant or the application said."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: Literal["commentary", "final_answer"] | None = None

    def record(self) -> dict[str, Any]:
        content = _part_records(self.content, is_output=self.role == "assistant")
        return {"type": self.type, "role": self.role, "content": content, "status": self.status}


class FunctionCallItem(_Item):
    """A FunctionCallItem is a call that the assistant made."""

    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str
    parsed_arguments: Any = Field(None, exclude=True)  # The SDK's own reading of `arguments`.


class FunctionOutputItem(_Item):
    """A FunctionOutputItem is the result of a call."""

    type: Literal["function_call_output"]
    call_id: Name
    name: Name | None = None
    output: _Content

    def record(self) -> dict[str, Any]:
        is_text = isinstance(self.output, str)
        output = self.output if is_text else _part_records(self.output, is_output=False)
        return {"type": self.type, "call_id": self.call_id, "output": output, "status": self.status}


class ReasoningText(ClosedObject):
    """ReasoningText is a model's reasoning, or a summary of it."""

    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(_Item):
    """A ReasoningItem is what the assistant thought before it answered."""

    type: Literal["reasoning"]
    summary: list[ReasoningText] = Field([])
    content: list[ReasoningText] = Field([])


class ItemReference(ClosedObject):
    """An ItemReference stands for an item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: Name


ConversationItem = MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem
InputItem = Annotated[
    ConversationItem | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)
]
_READER: TypeAdapter[ConversationItem] = TypeAdapter(
    Annotated[ConversationItem, Field(discriminator="type")]
)


def read_item(record: dict[str, Any]) -> ConversationItem:
    """Returns the item for a stored record, or for an item of a response's output."""
    return _READER.validate_python(record)


def chat_messages(instructions: str | None, items: Sequence[ConversationItem]) -> list[ChatMessage]:
    """Returns a conversation as a chat, where each answer's items make one message."""
    turns: list[dict[str, Any]] = []
    if instructions:
        turns.append({"role": "system", "content": _chat_parts(instructions)})
    call_ids = set()
    for item in items:
        if isinstance(item, FunctionCallItem):
            call_ids.add(item.call_id)
            function = {"name": item.name, "arguments": item.arguments}
            turn = _assistant_turn(turns, may_follow_text=True)
            turn["tool_calls"].append({"id": item.call_id, "function": function})
        elif isinstance(item, FunctionOutputItem):
            if item.call_id not in call_ids:
                raise ApiError(
                    f"No function_call before it has the `call_id` {item.call_id!r} of a "
                    "function_call_output. Send the call too, or its `previous_response_id`.",
                    param="input",
                )
            content = _chat_parts(item.output)
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, ReasoningItem):
            text = "\n".join(part.text for part in item.content or item.summary)
            _assistant_turn(turns, may_follow_text=False)["reasoning_content"] += text
        elif item.role == "assistant":
            _assistant_turn(turns, may_follow_text=False)["content"] += _chat_parts(item.content)
        elif item.role != "user" and len(turns) == 1 and turns[0]["role"] == "system":
            turns[0]["content"] += _chat_parts(item.content)  # Many templates take only one.
        else:
            role = "user" if item.role == "user" else "system"
            turns.append({"role": role, "content": _chat_parts(item.content)})
    if not turns:
        raise ApiError("There is nothing to answer. Give some `input`.", param="input")
    return [ChatMessage.model_validate(turn) for turn in turns]


def _assistant_turn(turns: list[dict[str, Any]], may_follow_text: bool) -> dict[str, Any]:
    """Returns the turn that an item of the assistant's belongs to, which it may have to begin."""
    if turns and turns[-1]["role"] == "assistant":
        last = turns[-1]
        # Nothing may come between a turn's calls and their results.
        if may_follow_text or last["tool_calls"] or not last["content"]:
            return last
    turns.append({"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
    return turns[-1]


def _parts_in(content: _Content) -> Sequence[str | ItemImage]:
    if isinstance(content, str):
        return [content]
    parts: list[str | ItemImage] = []
    for part in content:
        if isinstance(part, ItemImage):
            parts.append(part)
        else:
            parts.append(part.text if isinstance(part, ItemText) else part.refusal)
    return parts


def _chat_parts(content: _Content) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        for part in _parts_in(content)
    ]


def _part_records(content: _Content, is_output: bool) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for part in _parts_in(content):
        if isinstance(part, ItemImage):
            detail = part.detail or "auto"
            records.append({"type": "input_image", "image_url": part.image_url, "detail": detail})
        elif is_output:
            records.append({"type": "output_text", "text": part, "annotations": []})
        else:
            records.append({"type": "input_text", "text": part})
    return records
