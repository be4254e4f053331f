"""Honours `reasoning_effort` through a model's chat template, or refuses it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_core.api import InputError

_SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_budget": (0, 512),
}
"""The variables by which chat templates turn reasoning off and on, with those two values."""
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh")
_THOUGHT_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


class Effort(NamedTuple):
    """An Effort says how a model is held to one level of reasoning."""

    variables: Mapping[str, Any]
    """The variables to give the chat template."""
    suppressed: tuple[int, ...] = ()
    """The tokens to ban, because they would open a thought."""


class Reasoning:
    """Learns which efforts a model has by rendering its template, since none declares them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._efforts: dict[str, Effort] = {}
        prompts = {effort: self._render(reasoning_effort=effort) for effort in _EFFORTS}
        reads_effort = len(set(prompts.values())) > 1
        no_reasoning = self._without_reasoning(reads_effort)
        if no_reasoning is not None:
            self._efforts["none"] = no_reasoning
        for name, prompt in prompts.items():
            if reads_effort and prompt is not None:
                self._efforts[name] = Effort({"reasoning_effort": name})

    def effort(self, name: object) -> Effort:
        """Returns how to honour a `reasoning_effort`, or refuses one that the model lacks."""
        if name is None:
            return Effort({})
        if not isinstance(name, str) or name not in self._efforts:
            choices = f", or choose from: {', '.join(self._efforts)}" if self._efforts else ""
            raise InputError(
                f"This model's chat template cannot honour `reasoning_effort: {name!r:.50}`. "
                f"Leave it out{choices}."
            )
        return self._efforts[name]

    def _without_reasoning(self, reads_effort: bool) -> Effort | None:
        """Returns how to turn reasoning off, or None if the model always reasons."""
        for name, (off, on) in _SWITCHES.items():
            prompt = self._render(**{name: off})
            if prompt is not None and prompt != self._render(**{name: on}):
                return Effort({name: off})
        if reads_effort:
            # A template that only copies the word into its prompt has no such level.
            knows_none = re.search("""["']none["']""", self._tokenizer.get_chat_template())
            return Effort({"reasoning_effort": "none"}) if knows_none else None
        prompt = (self._render() or "").rstrip()
        for opening, closing in _THOUGHT_MARKS.items():
            if opening in prompt and not prompt.endswith(closing):
                return None
        added_tokens = self._tokenizer.get_added_vocab()
        return Effort(
            {}, tuple(added_tokens[mark] for mark in _THOUGHT_MARKS if mark in added_tokens)
        )

    def _render(self, **variables: object) -> str | None:
        """Renders a short chat. Returns None if there is no template, or it refuses these."""
        messages = [{"role": "user", "content": "Hi"}]
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception:  # A template may raise anything.
            return None
        return prompt
