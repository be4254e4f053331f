"""Decides, for each request, which grammar holds an answer and which readers take it apart."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.text import TextModel
from omni_core.options.text import TextOptions
from omni_core.stages.text.answers.lark import AnswerGrammar
from omni_core.stages.text.answers.reader import (
    AnswerParts,
    AnswerReader,
    JsonCallReader,
    PartReader,
    PlainReader,
    TemplateReader,
    ThoughtReader,
)
from omni_core.stages.text.answers.syntax import (
    PLAIN_SYNTAX,
    CallSamples,
    response_template,
    shows_tools,
)
from omni_core.stages.text.answers.thoughts import HARMONY, thought_marks_of
from omni_core.stages.text.answers.tools import (
    TOOL_NAME,
    ToolFunction,
    ToolOffer,
    json_format_of,
    tool_offer_of,
)
from omni_core.stages.text.grammar import GrammarCompiler, json_expression
from omni_core.stages.text.template import ChatTemplate

ENDING_OPTIONS = ("stop", "stop_token_ids", "min_tokens", "ignore_eos")
"""These move an answer's end, which under a grammar would break it."""

_PROMPT_END_TOKENS = 32
_HARMONY_TEMPLATE = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": HARMONY.opening, "close": "<|end|>"},
        "content": {
            "open_pattern": r"<\|channel\|>(?:final|commentary)[^<=]*(?:<\|constrain\|>\w+)?"
            r"<\|message\|>",
            "close": ["<|end|>", "<|return|>"],
        },
        "tool_calls": {
            "open_pattern": rf"to=functions\.(?P<name>{TOOL_NAME}).*?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
"""Models order harmony's headers unlike their chat template, so it cannot be learnt from that."""


class AnswerStructure(NamedTuple):
    """An AnswerStructure says how one request's answers are held to their form, and read."""

    grammar: str | None = None
    new_reader: Callable[[], AnswerReader] | None = None
    """It is None if the answer is only text."""


class AnswerFormats:
    """AnswerFormats knows how one model writes its reasoning and its tool calls."""

    def __init__(self, model: TextModel, template: ChatTemplate, grammars: GrammarCompiler) -> None:
        tokenizer = self._tokenizer = model.tokenizer
        self._grammars = grammars
        self._marks = thought_marks_of(tokenizer) if tokenizer.chat_template else None
        end_tokens = [tokenizer.decode([token]) for token in model.eos_token_ids]
        samples = CallSamples(template.try_render, self._marks, list(filter(None, end_tokens)))
        self._shows_tools = shows_tools(template.try_render)
        self._json_syntax = samples.json_syntax()
        self._declared: Mapping[str, Any] | None = getattr(tokenizer, "response_template", None)
        """The response template for whole answers, if there is one."""
        if self._declared is None and self._marks == HARMONY:
            self._declared = _HARMONY_TEMPLATE
        self._declares_calls = bool(self._declared and "tool_calls" in self._declared["fields"])
        self._call_field = None
        if self._shows_tools and not self._json_syntax and not self._declares_calls:
            self._call_field = samples.call_field()
        self._syntax = self._json_syntax or PLAIN_SYNTAX
        self._lark = AnswerGrammar(tokenizer.get_added_vocab(), self._marks, self._syntax)
        markup = repr((self._marks, self._syntax, self._declared, self._call_field))
        markup = markup.replace("\\", "")
        self.markup_tokens = {token for name, token in template.controls.items() if name in markup}
        """The control tokens that the readers must see."""

    @property
    def reads_tools(self) -> bool:
        """Is whether the model can be left to choose its calls."""
        can_read_calls = self._json_syntax or self._call_field or self._declares_calls
        return self._shows_tools and bool(can_read_calls)

    def structure_of(self, options: TextOptions, prompt: list[int]) -> AnswerStructure:
        """Returns the structure of a request's answers. `options` are the request's own."""
        offer = tool_offer_of(options)
        json_format = json_format_of(options)
        is_chat = bool(self._tokenizer.chat_template) and not options.is_raw
        has_reasoning = is_chat and (self._marks or self._declared)
        if not (offer or json_format or has_reasoning):
            return AnswerStructure()
        if offer and not offer.is_forced:
            self._require_free_calls()
        # An answer that goes on may have opened its present part any number of tokens ago.
        start = 0 if options.continue_final_message else -_PROMPT_END_TOKENS
        prompt_end = self._tokenizer.decode(prompt[start:])
        marks = self._marks if is_chat else None
        thought = marks.state_after(prompt_end) if marks else "closed"

        grammar = None
        if json_format or (offer and offer.is_forced):
            _refuse_other_endings(options)
            grammar = self._lark.write(thought, offer, json_format)
        elif offer and self._can_hold_free_calls(offer, options):
            grammar = self._lark.write(thought, offer, None)
        if grammar:
            self._grammars.check(grammar)
        # Without a grammar, a strict tool's calls are checked once they have been written.
        unheld = [tool for tool in offer.callable if tool.strict] if offer and not grammar else []
        checks = {tool.name: self._checking_grammar(tool) for tool in unheld}

        def new_reader() -> AnswerReader:
            parts = AnswerParts(offer, partial(self._check_call, checks))
            if self._declared and not grammar and (self._declares_calls or not offer):
                return AnswerReader(TemplateReader(self._declared, prompt_end, offer, parts), parts)
            reader = self._call_reader(offer, parts, grammar is not None, json_format is not None)
            if marks and (thought != "closed" or marks.answer_opening):
                reader = ThoughtReader(marks, thought == "open", parts, reader)
            return AnswerReader(reader, parts)

        return AnswerStructure(grammar, new_reader if offer or has_reasoning else None)

    def _call_reader(
        self, offer: ToolOffer | None, parts: AnswerParts, has_grammar: bool, is_json: bool
    ) -> PartReader:
        if offer is None:
            return PlainReader(parts)
        if self._call_field and not has_grammar:
            template = response_template({"tool_calls": self._call_field})
            return TemplateReader(template, "", offer, parts)
        return JsonCallReader(self._syntax, offer, parts, only_at_start=is_json)

    def _require_free_calls(self) -> None:
        if not self._shows_tools:
            raise InputError(
                'This model\'s chat template ignores tools, so `tool_choice` cannot be "auto". '
                'Force a call with "required" or a tool\'s name, or give the stage a template that '
                "has tools, with --chat-template."
            )
        if not self.reads_tools:
            raise InputError(
                "This model has no response template, and its chat template does not show how its "
                'tool calls are read, so `tool_choice` cannot be "auto". Force a call with '
                '"required" or a tool\'s name, or give the stage one, with --response-template.'
            )

    def _can_hold_free_calls(self, offer: ToolOffer, options: TextOptions) -> bool:
        """Returns whether a grammar can keep a strict tool's promise, and leave the text free."""
        has_trigger = self._json_syntax is not None and self._json_syntax.trigger is not None
        is_strict = any(tool.strict for tool in offer.callable)
        return has_trigger and is_strict and not _other_endings(options)

    def _checking_grammar(self, tool: ToolFunction) -> str:
        # A grammar wants an object's keys in its schema's order, so both are sorted.
        schema = json.loads(json.dumps(tool.arguments_schema, sort_keys=True))
        grammar = f"start: {json_expression(schema, strict=True)}\n"
        self._grammars.check(grammar)
        return grammar

    def _check_call(self, grammars: Mapping[str, str], name: str, arguments: str) -> None:
        if name not in grammars:
            return
        try:
            in_order = json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
        except (ValueError, RecursionError):
            in_order = ""
        if not self._grammars.accepts(grammars[name], in_order):
            raise OmniError(
                f"The model called the strict tool {name!r} with arguments that do not fit its "
                "schema. Try again, force the call with `tool_choice`, or turn `strict` off."
            )


def _other_endings(options: TextOptions) -> list[str]:
    names = [name for name in ENDING_OPTIONS if getattr(options, name)]
    return [*names, "continue_final_message"] if options.continue_final_message else names


def _refuse_other_endings(options: TextOptions) -> None:
    for name in _other_endings(options):
        raise InputError(
            f"`{name}` cannot go with `response_format` or a forced tool call, since the answer "
            "might then not parse. Leave it out."
        )
