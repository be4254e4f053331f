"""Takes an answer apart as it is written, into reasoning, text and tool calls.

transformers' `ResponseParser` finds the parts. Each reader here handles one layer, and passes what
it finds to the next reader, or to the `AnswerParts`.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from omni_core.api import Text, ToolCall
from omni_core.stages.text.answers.argument_types import with_plain_types
from omni_core.stages.text.answers.syntax import GAP, JsonCallSyntax, loosely, response_template
from omni_core.stages.text.answers.thoughts import ThoughtMarks
from omni_core.stages.text.answers.tools import ToolOffer

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""What response templates call a model's reasoning."""
CheckCall = Callable[[str, str], None]
"""Is given a whole call's name and arguments, and raises if they break the tool's promise."""

_PARSER_ERRORS = (ValueError, KeyError, RecursionError)
"""What transformers raises for a call that is malformed, lacks a part, or is nested too deeply."""
_ID_LENGTH = 9  # Some chat templates take back no other kind of id.
_ID_CHARACTERS = string.ascii_letters + string.digits


class AnswerParts:
    """AnswerParts collects what the readers find, until the next chunk takes it."""

    def __init__(self, offer: ToolOffer | None, check_call: CheckCall) -> None:
        self.is_complete = False
        """Whether the answer has made the only call that it may, and so must end."""
        self._offer = offer
        self._check_call = check_call
        self._text = ""
        self._reasoning = ""
        self._pieces: list[ToolCall] = []
        self._call: ToolCall | None = None
        """The latest call, with all of its arguments so far."""
        self._is_in_call = False
        self._follows_markup = False

    def add_reasoning(self, text: str) -> None:
        """Adds to the reasoning."""
        self._reasoning += text
        self._follows_markup = True

    def add_text(self, text: str) -> None:
        """Adds to the answer itself, without the space that parts it from reasoning or a call."""
        if self._follows_markup:
            text = text.lstrip()
            self._follows_markup = not text
        if not self.is_complete and not (self._offer and self._offer.is_forced):
            self._text += text

    def begin_call(self, name: str) -> None:
        """Starts the next call."""
        if not self.is_complete:
            call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
            index = self._call.index + 1 if self._call else 0
            self._call = ToolCall(index=index, id=call_id, name=name, arguments="")
            self._pieces.append(self._call)
            self._is_in_call = True

    def add_arguments(self, text: str) -> None:
        """Adds to the latest call's arguments."""
        if self.is_complete or self._call is None:
            return
        self._call = replace(self._call, arguments=self._call.arguments + text)
        if self._pieces and self._pieces[-1].index == self._call.index:
            text = self._pieces.pop().arguments + text
        self._pieces.append(replace(self._call, arguments=text))

    def end_call(self) -> None:
        """Says that the latest call has all of its arguments."""
        if self._call and self._offer and not self.is_complete:
            self._check_call(self._call.name, self._call.arguments)
            self._is_in_call = False
            self._follows_markup = True
            self.is_complete = not self._offer.allows_several

    def fill(self, chunk: Text) -> Text:
        """Returns a chunk with the parts that have been found, in place of its raw text."""
        finish_reason = chunk.finish_reason
        if finish_reason and self._is_in_call:
            finish_reason = "length"  # Whatever ended it, a client must not run half a call.
        elif self.is_complete or (self._call and finish_reason == "stop"):
            finish_reason = "tool_calls"
        chunk = replace(
            chunk,
            text=self._text,
            reasoning=self._reasoning,
            tool_calls=tuple(self._pieces),
            finish_reason=finish_reason,
        )
        self._text, self._reasoning, self._pieces = "", "", []
        return chunk


class PartReader(Protocol):
    """A PartReader reads one layer of an answer."""

    def feed(self, text: str) -> None:
        """Takes the next piece of text."""

    def finish(self, is_cut: bool) -> None:
        """Passes on what it has held back. `is_cut` says that the model did not choose to end."""


class AnswerReader:
    """An AnswerReader turns one sample's chunks of raw text into chunks with its parts."""

    def __init__(self, reader: PartReader, parts: AnswerParts) -> None:
        self._reader = reader
        self._parts = parts

    def read(self, chunk: Text, is_cut: bool) -> Text:
        """Returns the next chunk. It may end the answer before the engine does."""
        self._reader.feed(chunk.text)
        if chunk.finish_reason:
            self._reader.finish(is_cut)
        return self._parts.fill(chunk)


class PlainReader(PartReader):
    """A PlainReader takes everything for the answer's text."""

    def __init__(self, parts: AnswerParts) -> None:
        self._parts = parts

    def feed(self, text: str) -> None:
        self._parts.add_text(text)

    def finish(self, is_cut: bool) -> None:
        pass


class ThoughtReader(PartReader):
    """A ThoughtReader takes the reasoning off the start of an answer, and passes the rest on."""

    def __init__(
        self, marks: ThoughtMarks, is_open: bool, parts: AnswerParts, rest: PartReader
    ) -> None:
        self._parts = parts
        self._rest = rest
        opening, closing, answer_opening = map(re.escape, marks)
        fields: dict[str, Any] = {
            "reasoning": {
                "open_pattern": rf"\A{GAP}{opening}{GAP}",
                "close_pattern": GAP + closing,
            }
        }
        if marks.answer_opening:  # A parser drops the match that closes the content.
            fields["content"] = {"close_pattern": rf"(?<=\A|{closing}){answer_opening}"}
        self._parser = new_parser(response_template(fields))
        if is_open:
            self.feed(marks.opening)

    def feed(self, text: str) -> None:
        self._pass_on(self._parser.feed(text))

    def finish(self, is_cut: bool) -> None:
        self._pass_on(self._parser.finalize()[1])
        self._rest.finish(is_cut)

    def _pass_on(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] == "reasoning":
                self._parts.add_reasoning(event.get("text", ""))
            elif event["type"] == "region_chunk":
                self._rest.feed(event["text"])


class TemplateReader(PartReader):
    """A TemplateReader reads all that a response template describes, with each call in one piece.

    A call that cannot be parsed, or that names no tool on offer, stays in the text.
    """

    def __init__(
        self,
        template: Mapping[str, Any],
        prompt_end: str,
        offer: ToolOffer | None,
        parts: AnswerParts,
    ) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._template: Any = load_response_template(dict(template))
        self._tools = [with_plain_types(tool) for tool in offer.callable] if offer else []
        self._names = {tool.name for tool in offer.callable} if offer else set()
        self._parts = parts
        self._parser = new_parser(self._template, prompt_end, self._tools)
        self._unclaimed = ""
        """The text that has come since the last piece that was passed on."""

    def feed(self, text: str) -> None:
        self._unclaimed += text
        try:
            events = self._parser.feed(text)
        except _PARSER_ERRORS:
            self._give_up_call()
            rest, self._unclaimed = self._unclaimed, ""
            self._parser = new_parser(self._template, "", self._tools)
            self.feed(rest)
        else:
            self._pass_on(events, is_cut=False)

    def finish(self, is_cut: bool) -> None:
        try:
            events = self._parser.finalize()[1]
        except _PARSER_ERRORS:
            if not is_cut:
                self._parts.add_text(self._unclaimed)
        else:
            self._pass_on(events, is_cut)

    def _pass_on(self, events: list[dict[str, Any]], is_cut: bool) -> None:
        for event in events:
            if event["field"] == "tool_calls":
                # A call that was cut off may parse, but would lack arguments.
                if event["type"] == "region_close" and not is_cut:
                    self._add_calls(event["value"])
            elif event["type"] == "region_chunk":
                is_reasoning = event["field"] in REASONING_FIELDS
                (self._parts.add_reasoning if is_reasoning else self._parts.add_text)(event["text"])
                self._unclaimed = self._unclaimed.partition(event["text"])[2]

    def _add_calls(self, parsed: Any) -> None:
        calls = parsed if isinstance(parsed, list) else [parsed]
        functions = [call.get("function", call) for call in calls if isinstance(call, dict)]
        if len(functions) < len(calls) or not all(map(self._is_on_offer, functions)):
            self._give_up_call()
            return
        for function in functions:
            self._parts.begin_call(function["name"])
            self._parts.add_arguments(json.dumps(function["arguments"], ensure_ascii=False))
            self._parts.end_call()
        self._take_call_text()

    def _is_on_offer(self, function: object) -> bool:
        match function:
            case {"name": str(name), "arguments": dict()}:
                return name in self._names
        return False

    def _give_up_call(self) -> None:
        self._parts.add_text(self._take_call_text())

    def _take_call_text(self) -> str:
        """Returns a call as it was written, without what the parser has seen beyond its end."""
        field = self._template.fields.get("tool_calls")
        opening = field and field.open_re and field.open_re.search(self._unclaimed)
        closing = (
            opening and field.close_re and field.close_re.search(self._unclaimed, opening.end())
        )
        end = closing.end() if closing else len(self._unclaimed)
        text, self._unclaimed = self._unclaimed[:end], self._unclaimed[end:]
        return text


class JsonCallReader(PartReader):
    """A JsonCallReader reads calls whose arguments are JSON, and streams those as they come.

    The arguments end where their object does, so a string in them may hold any of the markup.
    """

    def __init__(
        self, syntax: JsonCallSyntax, offer: ToolOffer, parts: AnswerParts, only_at_start: bool
    ) -> None:
        """With `only_at_start`, an answer that does not begin with a call is all text."""
        self._parts = parts
        names = "|".join(re.escape(tool.name) for tool in offer.callable)
        before_arguments = GAP + loosely(syntax.before_arguments) + GAP
        self._heading = re.compile(rf"({names}){before_arguments}(?=\{{)")
        ahead = rf"{GAP}(?=(?:{names}){before_arguments}\{{)"
        opening = GAP + loosely(syntax.before_name) + ahead
        first_opening = rf"\A{opening}" if only_at_start else opening
        self._parser = new_parser(response_template({"call": {"open_pattern": first_opening}}))

        if syntax.between_calls is not None:
            opening = rf"\A{GAP}{loosely(syntax.between_calls)}{ahead}|{opening}"
        fields = {"call": {"open_pattern": opening}}
        if syntax.after_calls:  # A parser drops the match that closes the content.
            fields["content"] = {"close_pattern": rf"\A{GAP}{loosely(syntax.after_calls)}"}
        self._after_a_call = response_template(fields)
        self._arguments: _JsonObject | None = None
        self._has_called = False

    def feed(self, text: str) -> None:
        if self._arguments is None:
            self._pass_on(self._parser.feed(text))
            return
        length = self._arguments.take(text)
        self._parts.add_arguments(text[:length])
        if self._arguments.is_closed:
            self._parts.end_call()
            self._arguments = None
            self._parser = new_parser(self._after_a_call)
            self.feed(text[length:])

    def finish(self, is_cut: bool) -> None:
        if self._arguments is not None:
            if not is_cut:
                self._parts.end_call()
        elif not (is_cut and self._has_called):  # Then what is held back is half of some markup.
            self._pass_on(self._parser.finalize()[1])

    def _pass_on(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["type"] != "region_chunk":
                continue
            heading = self._heading.match(event["text"]) if event["field"] == "call" else None
            if heading is None:
                self._parts.add_text(event["text"])
                continue
            self._has_called = True
            self._parts.begin_call(heading[1])
            self._arguments = _JsonObject()
            self.feed(event["text"][heading.end() :])


class _JsonObject:
    """Finds where a JSON object ends, given its text piece by piece."""

    def __init__(self) -> None:
        self.is_closed = False
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def take(self, text: str) -> int:
        """Returns how many of the next characters belong to the object."""
        for count, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.is_closed = True
                    return count
        return len(text)


def new_parser(template: Mapping[str, Any], prompt_end: str = "", tools: Any = None) -> Any:
    """Returns transformers' streaming parser for a response template."""
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(template, prefix=prompt_end, tools=tools)
