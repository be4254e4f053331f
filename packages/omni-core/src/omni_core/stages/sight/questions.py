"""Reads a request that has pictures: first quickly, to check it, and then into a model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from omni_core.api import InputError, Request
from omni_core.checkpoints.text import TextModel
from omni_core.options.text import TextOptions
from omni_core.stages.sight.pictures import RequestPictures, sources_of, with_prompt
from omni_core.stages.sight.processor import PictureProcessor
from omni_core.stages.text.options import messages_of
from omni_core.stages.text.prompts import PromptReader


@dataclass(frozen=True)
class Question:
    """A Question is a prompt whose pictures have been measured, and not yet decoded."""

    tokens: list[int]
    """In a chat, each picture is still only its placeholder."""
    pictures: RequestPictures
    plain_text: str | None = None
    """The text, for a model that has no chat template."""


def has_pictures(request: Request, options: TextOptions) -> bool:
    """Returns whether a request has an input, or a part of a message that is not text."""
    contents = (message.get("content") for message in options.messages or ())
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return bool(sources_of(request)) or any(
        not isinstance(part, Mapping) or part.get("type") != "text" for part in parts
    )


class QuestionReader:
    """A QuestionReader makes one model's prompts that have pictures."""

    def __init__(
        self,
        model: TextModel,
        processor: Any,
        processor_options: Mapping[str, Any],
        system_prompt: str | None,
    ) -> None:
        self._model = model
        # A placeholder's id may lie past the model's vocabulary, since it is never embedded.
        with_placeholders = replace(model, vocab_size=max(model.vocab_size, len(model.tokenizer)))
        self._prompts = PromptReader(with_placeholders, system_prompt)
        self.processor = PictureProcessor(
            processor, model.tokenizer, self._prompts.template, processor_options
        )

    def read(self, request: Request, options: TextOptions, max_model_len: int) -> Question:
        """Returns the question, or refuses it. It reads only the headers of the pictures."""
        if options.is_raw:
            raise InputError("A raw prompt can only be text. Leave the pictures out.")
        pictures = RequestPictures()
        messages = messages_of(options, pictures.part)
        last_turn = with_prompt(
            [pictures.add(each) for each in sources_of(request)], request.prompt
        )
        self.processor.check_room(pictures.sizes, max_model_len)
        if self.processor.has_template:
            tokens = self._prompts.tokens(options, messages, last_turn, max_model_len)
            self.processor.check_chat(tokens, len(pictures))
            question = Question(tokens, pictures)
        else:
            text = _only_text(messages, last_turn)
            self.processor.check_plain(text, len(pictures))
            # This refuses tools, a system prompt and all else that only a template could write.
            without_chat = options.model_copy(update={"messages": None})
            tokens = self._prompts.tokens(without_chat, [], text or "a", max_model_len)
            question = Question(tokens, pictures, text)
        beyond = {token for token in tokens if token >= self._model.vocab_size}
        if beyond - set(self._prompts.template.controls.values()):
            raise InputError("The prompt has a token that the model lacks. Reword it.")
        return question

    def inputs_of(self, question: Question, pictures: list[Image.Image]) -> dict[str, Any]:
        """Returns the processor's output for the decoded pictures. One thread may call it."""
        if question.plain_text is None:
            return self.processor.chat_inputs(question.tokens, pictures)
        return self.processor.plain_inputs(question.plain_text, pictures)


def _only_text(messages: list[dict[str, Any]], last_turn: Any) -> str:
    """Returns the text of a chat that must be one turn of the user's."""
    turns = [*messages, {"role": "user", "content": last_turn}] if last_turn else messages
    if [turn["role"] for turn in turns] != ["user"]:
        raise InputError(
            "This model has no chat template, so it reads one message of the user's and no other. "
            "Send only that, or give the model a template with --chat-template."
        )
    return "\n".join(part["text"] for part in turns[0]["content"] if part["type"] == "text")
