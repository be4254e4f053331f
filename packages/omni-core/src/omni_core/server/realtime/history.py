"""Turns a conversation's items into what the model reads, and says which it can do without."""

from collections.abc import Iterable, Sequence
from typing import Any

from omni_core.server.realtime.items import CallItem, CallOutputItem, Item


def messages_of(instructions: str, items: Iterable[Item]) -> list[dict[str, Any]]:
    """Returns the instructions and the items as chat messages.

    Many chat templates need the roles to alternate, so neighbours of one role are joined. They also
    need each call to be followed by its result. So a call appears just before its output, however
    late that came, and not at all until then.
    """
    messages: list[dict[str, Any]] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    parallel_calls: list[dict[str, Any]] = []  # Those of the current run of outputs.
    for item in items:
        if isinstance(item, CallOutputItem):
            if not parallel_calls:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": None})
                messages[-1]["tool_calls"] = parallel_calls
            call = item.call
            function = {"name": call.name, "arguments": call.text}
            parallel_calls.append({"id": call.call_id, "type": "function", "function": function})
            messages.append({"role": "tool", "tool_call_id": call.call_id, "content": item.text})
        elif isinstance(item, CallItem):
            parallel_calls = []
        elif not item.is_blank:
            parallel_calls = []
            if messages and messages[-1]["role"] == item.role:
                messages[-1]["content"] = f"{messages[-1]['content']}\n{item.text}"
            else:
                messages.append({"role": item.role, "content": item.text})
    return messages


def newest_input(items: Sequence[Item]) -> list[Item]:
    """Returns what the next answer replies to: the last message, or the last outputs and calls."""
    spoken = [item for item in items if not item.is_blank]
    newest: list[Item] = []
    while spoken and isinstance(output := spoken[-1], CallOutputItem):
        newest += [output.call, spoken.pop()]
    if not newest:
        newest = [item for item in spoken if not isinstance(item, CallItem)][-1:]
    return [item for item in items if item in newest]


def essential_items(items: Sequence[Item]) -> list[Item]:
    """Returns the least that an answer needs: the newest input, and an output's question too."""
    essential = newest_input(items)
    if any(isinstance(item, CallOutputItem) for item in essential):
        essential += [item for item in items if item.role == "user" and not item.is_blank][-1:]
    return [item for item in items if item in essential]


def count_characters(items: Iterable[Item]) -> int:
    """Returns the total length of the items' text."""
    return sum(len(item.text) for item in items)


def in_eviction_order(items: Iterable[Item]) -> list[Item]:
    """Returns the items oldest first, but with system messages last."""
    return sorted(items, key=lambda item: item.role == "system")
