"""Puts a chat's earlier tool calls and their results in a form that its template will show."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from omni_core.api import InputError
from omni_core.stages.text.answers.syntax import PLAIN_SYNTAX, PROBE_TOOLS, Render, probe_calls
from omni_core.stages.text.answers.tools import check_json

Message = dict[str, Any]

MAX_CALLS_IN_A_MESSAGE = 256
_RESULT = "probe result"
_TEXT = "probe text"


def read_calls(calls: object) -> list[dict[str, Any]]:
    """Returns a message's `tool_calls`, with the arguments as mappings, as templates read them."""
    if not isinstance(calls, list | tuple) or len(calls) > MAX_CALLS_IN_A_MESSAGE:
        raise InputError(f"`tool_calls` must be a list of up to {MAX_CALLS_IN_A_MESSAGE} calls.")
    read = []
    for call in calls:
        match call:
            case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
                function = {"name": name, "arguments": _as_mapping(arguments)}
                read.append(
                    {"id": str(call.get("id", "")), "type": "function", "function": function}
                )
            case _:
                raise InputError(
                    'Each of `tool_calls` must be like {"id": ID, "type": "function", "function": '
                    '{"name": NAME, "arguments": JSON}}.'
                )
    check_json("tool_calls", read)
    return read


class ToolHistory:
    """A ToolHistory knows how much of a chat's tool use one template shows."""

    def __init__(self, render: Render, has_tools: bool) -> None:
        """`has_tools` says whether tools are on offer. A model may then use another template."""
        self._render = render
        self._variables = {"tools": PROBE_TOOLS} if has_tools else {}
        calls = probe_calls()
        self._shows_calls = self._shows(calls[:1])
        self._shows_several = self._shows(calls)
        # Some templates drop the words that come with a call, and some refuse them.
        self._needs_text_apart = not self._shows_text(list) and self._shows_text(_with_text_apart)

    def shown(self, messages: list[Message]) -> list[Message]:
        """Returns the messages, rewritten as far as is needed for the model to see all of them."""
        messages = _with_tool_names(messages)
        if not self._shows_calls:
            return _as_text(messages)
        if self._needs_text_apart:
            messages = _with_text_apart(messages)
        return messages if self._shows_several else _one_call_at_a_time(messages)

    def _shows(self, calls: list[dict[str, Any]]) -> bool:
        text = self._render(_probe_chat(calls, content=""), self._variables) or ""
        argument = calls[0]["function"]["arguments"]["alpha"]
        return text.count(argument) == text.count(_RESULT) == len(calls)

    def _shows_text(self, rewrite: Callable[[list[Message]], list[Message]]) -> bool:
        chat = _probe_chat(probe_calls()[:1], content=_TEXT, reasoning_content="probe thought")
        return _TEXT in (self._render(rewrite(chat), self._variables) or "")


def describe_tools(tools: list[dict[str, Any]]) -> str:
    """Returns instructions that tell a model of its tools, for a template that would not."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    example = _call_as_text({"name": "NAME", "arguments": {"PARAMETER": "VALUE"}})
    return "\n".join(["You can call these functions:", *lines, "Write a call like this:", example])


def _probe_chat(calls: list[dict[str, Any]], **texts: str) -> list[Message]:
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
    calling = {"role": "assistant", "tool_calls": calls, **texts}
    return _with_tool_names([{"role": "user", "content": "Hi"}, calling, *results])


def _as_mapping(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """A model may write arguments that are no object, and must then be shown its own mistake."""
    if isinstance(arguments, dict):
        return arguments
    try:
        parsed = json.loads(arguments or "{}")
        check_json("arguments", parsed)  # Python also reads NaN, and half a character's escape.
    except (ValueError, RecursionError, InputError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Gives each result the name of its tool, which some templates write."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message = {**message, "name": names[message["tool_call_id"]]}
        named.append(message)
    return named


def _with_text_apart(messages: list[Message]) -> list[Message]:
    """Gives the words that came with calls a turn of their own, before the calls."""
    rewritten: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            rewritten.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        rewritten.append(message)
    return rewritten


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Turns calls that were made together into a run of calls, each followed by its result."""
    rewritten: list[Message] = []
    waiting: list[dict[str, Any]] = []
    fields: Message = {}
    """What came with the waiting calls, such as text and reasoning. The first turn takes it."""

    def turn_for(call: dict[str, Any]) -> Message:
        turn = {"role": "assistant", "content": "", **fields, "tool_calls": [call]}
        fields.clear()
        return turn

    for message in messages:
        if message["role"] == "tool" and waiting:
            answered = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            call = (answered or waiting)[0]
            waiting.remove(call)
            rewritten += [turn_for(call), message]
            continue
        rewritten += map(turn_for, waiting)
        waiting = []
        if len(message.get("tool_calls", ())) > 1:
            waiting = list(message["tool_calls"])
            fields.update(message)
        else:
            rewritten.append(message)
    return [*rewritten, *map(turn_for, waiting)]


def _as_text(messages: list[Message]) -> list[Message]:
    """Writes calls into the assistant's text, and each run of results into one turn of the user."""
    rewritten: list[Message] = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            content = _joined("<tool_response>", message["content"], "</tool_response>")
            if follows_result:
                content = _joined(rewritten.pop()["content"], content)
            rewritten.append({"role": "user", "content": content})
        elif "tool_calls" in message:
            calls = [_call_as_text(call["function"]) for call in message["tool_calls"]]
            rewritten.append({"role": "assistant", "content": _joined(message["content"], *calls)})
        else:
            rewritten.append(message)
        follows_result = message["role"] == "tool"
    return rewritten


def _call_as_text(function: Mapping[str, Any]) -> str:
    syntax = PLAIN_SYNTAX
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    heading = f"{syntax.before_name}{function['name']}{syntax.before_arguments}"
    return f"{heading}{arguments}{syntax.after_calls}"


def _joined(*contents: Any) -> Any:
    """Joins the contents of messages, each of which is text or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return "\n".join(filter(None, contents))
    parts: list[Any] = []
    for content in contents:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
