"""Writes the grammar of a whole answer: its reasoning, and then its calls or its JSON."""

import json
import re
from collections.abc import Mapping

from omni_core.stages.text.answers.syntax import JsonCallSyntax
from omni_core.stages.text.answers.thoughts import ThoughtMarks, ThoughtState
from omni_core.stages.text.answers.tools import JsonFormat, ToolOffer
from omni_core.stages.text.grammar import json_expression

_ANY_TEXT = "/(?s:.*)/"
_LINE_BREAKS = r"/\n{1,2}/?"


class AnswerGrammar:
    """An AnswerGrammar writes Lark for one model, whose markup may be tokens or ordinary text."""

    def __init__(
        self, added_tokens: Mapping[str, int], marks: ThoughtMarks | None, syntax: JsonCallSyntax
    ) -> None:
        self._marks = marks
        self._syntax = syntax
        markup = repr((marks, syntax))
        self._tokens = {
            name: token for name, token in added_tokens.items() if name in markup and _is_tag(name)
        }
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._any_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def write(
        self, thought: ThoughtState, offer: ToolOffer | None, json_format: JsonFormat | None
    ) -> str:
        """Returns the grammar for a request that has a response format, tools, or both."""
        rules = {}
        choices = []
        is_forced = offer is not None and offer.is_forced
        if json_format and not is_forced:
            rules["json"] = json_expression(json_format.schema, strict=True)
            choices.append(
                f"{self._literal(self._marks.answer_opening if self._marks else '')} json"
            )
        if offer:
            rules |= self._call_rules(offer)
            if is_forced or json_format:
                choices.append(f"{self._literal(self._syntax.before_name)} calls")
            else:
                choices.append(self._text_then_calls(rules))
        rules["answer"] = " | ".join(choices)
        rules["start"] = f"{self._thought(thought, rules)} answer"
        return "".join(f"{name}: {rule.strip()}\n" for name, rule in reversed(rules.items()))

    def _call_rules(self, offer: ToolOffer) -> dict[str, str]:
        """Returns the rules for all that follows the text before the first call's name."""
        syntax = self._syntax
        rules = {}
        choices = []
        for index, tool in enumerate(offer.callable):
            schema = json_expression(tool.arguments_schema, strict=bool(tool.strict))
            rules[f"arguments_{index}"] = schema
            choices.append(
                f"{self._literal(tool.name + syntax.before_arguments)} arguments_{index}"
            )
        rules["call"] = " | ".join(choices)
        more = ""
        if offer.allows_several and syntax.between_calls is not None:
            # Text that the two ways share is written once, since a lexer cannot go back.
            shared = _common_start(syntax.between_calls, syntax.after_calls)
            another = self._literal(syntax.between_calls.removeprefix(shared))
            closing = self._literal(syntax.after_calls.removeprefix(shared))
            shared_literal = self._literal(shared)
            more = f"{shared_literal} ({another} call {shared_literal})* {closing}"
        rules["calls"] = f"call {more or self._literal(syntax.after_calls)}"
        return rules

    def _text_then_calls(self, rules: dict[str, str]) -> str:
        """Returns any text, which must go on as calls if it reaches their opening tag."""
        trigger = self._syntax.trigger or ""
        preamble = self._text_ending_with(trigger, "preamble", rules)
        rest = self._literal(self._syntax.before_name.removeprefix(trigger))
        rules["TEXT"] = _text_without(trigger)
        return f"TEXT? | {preamble} {rest} calls"

    def _thought(self, state: ThoughtState, rules: dict[str, str]) -> str:
        if self._marks is None or state == "closed":
            return ""
        thought = self._text_ending_with(self._marks.closing, "thought", rules)
        if not self._marks.answer_opening:
            thought += f" {_LINE_BREAKS}"
        if state == "open":
            return thought
        return f"({self._literal(self._marks.opening)} {thought})?"

    def _text_ending_with(self, ending: str, name: str, rules: dict[str, str]) -> str:
        """Returns an expression for any text up to and including the first `ending`."""
        if self._any_token.match(ending):
            # The reader goes by text, so the model may not spell the ending with other tokens.
            rules[name.upper()] = _text_without(ending)
            return f"{name.upper()}? {self._literal(ending)}"
        rules[f"{name}[lazy]"] = f"{_ANY_TEXT} {_quoted(ending)}"
        return name

    def _literal(self, text: str) -> str:
        """Returns an expression for exactly this markup, with its tags as their own tokens."""
        # Splitting gives text at the even places, and tokens' names at the odd ones.
        pieces = enumerate(self._any_token.split(text))
        return " ".join(
            f"<[{self._tokens[piece]}]>" if place % 2 else _quoted(piece)
            for place, piece in pieces
            if piece
        )


def _is_tag(name: str) -> bool:
    """Some vocabularies also add ordinary text, such as runs of spaces or HTML's entities."""
    return name.startswith(("<", "[")) and name.endswith((">", "]"))


def _common_start(between_calls: str, after_calls: str) -> str:
    return after_calls if between_calls.startswith(after_calls) else ""


def _text_without(text: str) -> str:
    return f"/(?s:.+)/ & ~({_ANY_TEXT} {_quoted(text)} {_ANY_TEXT})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
