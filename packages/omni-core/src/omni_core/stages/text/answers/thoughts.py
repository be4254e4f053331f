"""Knows the marks that models put around their reasoning."""

import re
from typing import Any, Literal, NamedTuple

ThoughtState = Literal["open", "closed", "possible"]
"""Whether a prompt has begun the model's reasoning, has ruled it out, or leaves it to the model."""


class ThoughtMarks(NamedTuple):
    """ThoughtMarks enclose the reasoning at the start of an answer."""

    opening: str
    closing: str
    answer_opening: str = ""
    """What must come before the answer itself, with or without reasoning."""

    def state_after(self, prompt_end: str) -> ThoughtState:
        """Returns where a prompt that ends with this text leaves the model."""
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(self.opening.rstrip()):
            return "open"
        # A closing that is also the start of a turn, as harmony's is, rules nothing out.
        is_closed = prompt_end.endswith(self.closing) and not self.answer_opening
        return "closed" if is_closed else "possible"

    def empty_thought(self) -> str:
        """Returns a pattern for what templates write where there is no reasoning."""
        opening, closing = re.escape(self.opening), re.escape(self.closing)
        return rf"(?:\s*{opening})?(?:\s*{closing}\s*)?"


HARMONY = ThoughtMarks(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
"""The marks of OpenAI's harmony format."""
_KNOWN_MARKS = (
    HARMONY,
    ThoughtMarks("<|channel>thought\n", "<channel|>"),
    ThoughtMarks("<seed:think>", "</seed:think>"),
    ThoughtMarks("[THINK]", "[/THINK]"),
    ThoughtMarks("<think>", "</think>"),
)


def thought_marks_of(tokenizer: Any) -> ThoughtMarks | None:
    """Returns the marks that a model's chat template or its vocabulary has, if any."""
    template = str(tokenizer.chat_template)
    for marks in _KNOWN_MARKS:
        if marks.opening.rstrip() in template or marks.closing in template:
            return marks
    added_tokens = tokenizer.get_added_vocab()
    return next((marks for marks in _KNOWN_MARKS if marks.opening in added_tokens), None)
