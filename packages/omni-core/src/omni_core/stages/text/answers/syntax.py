"""Learns how a model writes tool calls, by having its chat template write some.

Few models ship the response template with which transformers parses their answers. What is learnt
here becomes such a template, so omni has no parser for any one model.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omni_core.internals.response_templates import known_call_fields
from omni_core.stages.text.answers.thoughts import ThoughtMarks
from omni_core.stages.text.answers.tools import TOOL_NAME, ToolFunction

Render = Callable[[list[dict[str, Any]], Mapping[str, Any]], str | None]
"""Renders a chat with these variables, or returns None if the template refuses it."""
CallField = dict[str, Any]
"""The `tool_calls` field of a response template."""

GAP = r"\s{0,32}"
"""The space around markup. Without a bound, each token of a long run would read it all again."""

_FIRST, _SECOND = "probe_first", "probe_second"
_ID = "000000000"
_ARGUMENTS = {"alpha": "probe one", "beta": "probe two", "count": 37}
_JSON_ARGUMENTS = r'\{\s*"alpha":\s*"probe one",\s*"beta":\s*"probe two",\s*"count":\s*37\s*\}'
_PARAMETERS = {
    "type": "object",
    "properties": {
        "alpha": {"type": "string", "description": "A"},
        "beta": {"type": "string", "description": "B"},
        "count": {"type": "integer", "description": "C"},
    },
    "required": list(_ARGUMENTS),
}
_DESCRIPTION = "probe description"
PROBE_TOOLS = [
    ToolFunction(name=name, description=_DESCRIPTION, parameters=_PARAMETERS).for_template()
    for name in (_FIRST, _SECOND)
]
_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = "probe answer"
_AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class JsonCallSyntax:
    """A JsonCallSyntax is the text around calls whose arguments are a JSON object."""

    before_name: str
    before_arguments: str
    between_calls: str | None
    """All from one call's arguments to the next call's name. None allows only one call."""
    after_calls: str

    @property
    def trigger(self) -> str | None:
        """Is the tag that shows that a call has begun, where ordinary text could not start so."""
        tag = re.match(r"<[^>]+>|\[[A-Z_]+\]", self.before_name)
        return tag[0] if tag else None


PLAIN_SYNTAX = JsonCallSyntax(
    before_name='<tool_call>\n{"name": "',
    before_arguments='", "arguments": ',
    between_calls='}\n</tool_call>\n<tool_call>\n{"name": "',
    after_calls="}\n</tool_call>",
)
"""The syntax for calls under a grammar, where the model's own has no JSON, or it has none."""


class CallSamples:
    """CallSamples are an answer with one call and an answer with two, as a template writes them."""

    def __init__(
        self, render: Render, marks: ThoughtMarks | None, end_tokens: Sequence[str]
    ) -> None:
        self._render = render
        self._empty_thought = marks.empty_thought() if marks else ""
        self._end_tokens = end_tokens
        prompt = render([_QUESTION], {"tools": PROBE_TOOLS}) or ""
        self._prompt = re.sub(rf"{self._empty_thought}\s*\Z", "", prompt, count=1)
        plain_answer = self._written({"content": _ANSWER})
        self._turn_closing = plain_answer.partition(_ANSWER)[2]
        self._one = self._calls(_FIRST)
        two = self._calls(_FIRST, _SECOND)
        self._two = two if _SECOND in two else None

    def json_syntax(self) -> JsonCallSyntax | None:
        """Returns the model's syntax, if each call is its name and then its arguments as JSON."""
        one = re.fullmatch(rf"(?s)(.*){_FIRST}(.*){_JSON_ARGUMENTS}(.*)", self._one)
        if not one or self._one.count(_FIRST) > 1 or not one[1].strip():
            return None
        between = re.search(rf"(?s){_JSON_ARGUMENTS}(.*){_SECOND}", self._two or "")
        return JsonCallSyntax(one[1], one[2], between[1] if between else None, one[3])

    def call_field(self) -> CallField | None:
        """Returns a field with which transformers reads these calls back exactly, if any does."""
        for field in (*self._tagged_field(), *self._python_field(), *known_call_fields()):
            if self._is_read_by(field):
                return field
        return None

    def _tagged_field(self) -> Iterator[CallField]:
        """Yields a field for calls that have a pair of tags around each argument."""
        parts = re.fullmatch(
            rf"(?s)(?P<before_name>.*){_FIRST}(?P<before_key>.*)alpha(?P<before_value>.*)probe one"
            r"(?P<after_value>\s*<[^>]+>)(?P<key_opening>.*)beta.*37(?P=after_value)(?P<after>.+)",
            self._one,
        )
        if not parts:
            return
        key_opening = parts["key_opening"].strip()
        after_name = parts["before_key"].removesuffix(key_opening)
        # Spaces at a value's ends are part of it, so only the template's own line breaks may go.
        before_value, after_value = (
            "\n?".join(map(re.escape, parts[name].split("\n")))
            for name in ("before_value", "after_value")
        )
        argument = rf"{loosely(key_opening)}(?P<key>[^<>\n]+?){before_value}"
        yield {
            "open_pattern": rf"{GAP}{loosely(parts['before_name'])}(?P<name>{TOOL_NAME})"
            rf"{loosely(after_name)}(?={GAP}<)",
            "close_pattern": loosely(parts["after"]),
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": rf"{argument}(?P<value>.*?){after_value}",
                "value_parser": {"name": "text", "args": {"strip": False}},
            },
            "repeats": True,
            "transform": _AS_CALL,
        }

    def _python_field(self) -> Iterator[CallField]:
        """Yields a field for calls that are written as a Python list."""
        if parts := re.fullmatch(rf"(?s)(.+)\[{_FIRST}\(.*\)\](.+)", self._one):
            yield {
                "open_pattern": GAP + loosely(parts[1]),
                "close_pattern": loosely(parts[2]),
                "content": "python-call-list",
                "transform_each": True,
                "transform": {
                    "type": "function",
                    "function": {"name": "{name}", "arguments": "{arguments}"},
                },
            }

    def _is_read_by(self, field: CallField) -> bool:
        from transformers.utils.chat_parsing import parse_response

        template = response_template({"tool_calls": field})
        try:
            message = parse_response(self._two or self._one, template, prefix="", tools=PROBE_TOOLS)
        except ValueError:
            return False
        names = (_FIRST, _SECOND) if self._two else (_FIRST,)
        expected = [{"name": name, "arguments": _ARGUMENTS} for name in names]
        return [call.get("function") for call in message.get("tool_calls", ())] == expected

    def _calls(self, *names: str) -> str:
        written = self._written({"content": "", "tool_calls": probe_calls(*names)})
        written = re.sub(rf"{_ID[:-1]}\d", _ID, written).removesuffix(self._turn_closing)
        for name in self._end_tokens:
            written = written.partition(name)[0]
        return written.rstrip()

    def _written(self, answer: dict[str, Any]) -> str:
        """Returns what a model would write for this answer, once its reasoning is over."""
        chat = [_QUESTION, {"role": "assistant", **answer}]
        text = self._render(chat, {"tools": PROBE_TOOLS, "add_generation_prompt": False}) or ""
        if not text.startswith(self._prompt):
            return ""
        return re.sub(rf"\A{self._empty_thought}\n*", "", text.removeprefix(self._prompt))


def shows_tools(render: Render) -> bool:
    """Returns whether a template tells the model about its tools."""
    return _DESCRIPTION in (render([_QUESTION], {"tools": PROBE_TOOLS}) or "")


def probe_calls(*names: str) -> list[dict[str, Any]]:
    """Returns a call of each name, as a chat template reads them. By default, there are two."""
    return [
        {
            "id": f"{_ID[:-1]}{index}",
            "type": "function",
            "function": {"name": name, "arguments": _ARGUMENTS},
        }
        for index, name in enumerate(names or (_FIRST, _SECOND))
    ]


def response_template(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a response template with these fields, in which all other text is the content."""
    return {"start_anchor_pattern": r"\A", "fields": {"content": {}, **fields}}


def loosely(text: str) -> str:
    """Returns a pattern for a template's text, as a model that is free to vary it may write it."""
    pattern = GAP.join(map(re.escape, re.findall(r"[{},:]|[^{},:\s]+", text)))
    # Llama often copies this pair from the tool's definition, in front of the name.
    type_pair = GAP.join(("(?:", '"type":', '"function",', ")?"))
    return pattern.replace('"name"', f'{type_pair}"name"').replace(_ID, r"\w+")
