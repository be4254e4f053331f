"""Turns a request's chat, raw text or token ids into the tokens of its prompt."""

from functools import cache
from typing import Any

from omni_core.api import InputError
from omni_core.checkpoints.text import TextModel
from omni_core.options.text import MAX_PROMPT_TOKENS, TextOptions
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.stages.text.answers.history import ToolHistory, describe_tools
from omni_core.stages.text.answers.syntax import shows_tools
from omni_core.stages.text.answers.tools import json_format_of, tool_offer_of
from omni_core.stages.text.reasoning import Reasoning
from omni_core.stages.text.template import ChatTemplate

_CHAT_OPTIONS = (
    *("messages", "tools", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)


class PromptReader:
    """A PromptReader makes one model's prompts. Any number of threads may use it at once."""

    def __init__(self, model: TextModel, system_prompt: str | None) -> None:
        self._model = model
        self._system_prompt = system_prompt
        self.template = ChatTemplate(model.tokenizer)
        self.reasoning = Reasoning(model.tokenizer)
        render = self.template.try_render
        self._tool_history = cache(lambda has_tools: ToolHistory(render, has_tools))
        self._shows_tools = shows_tools(render)

    def tokens(
        self,
        options: TextOptions,
        messages: list[dict[str, Any]],
        last_turn: Any,
        max_model_len: int,
    ) -> list[int]:
        """Returns a prompt's tokens.

        `last_turn` is the content of the user's last turn, if that is not among the messages.
        """
        if options.is_raw:
            _check_raw(options, last_turn)
        elif not (last_turn or messages or options.prompt_only):
            raise InputError("This model needs a prompt. Give one with --prompt.")
        if options.prompt_token_ids:
            return self._check_ids(options.prompt_token_ids)
        try:
            if options.raw_prompt or not self._model.tokenizer.chat_template:
                tokens = self._raw_tokens(options, messages, last_turn or "")
            else:
                limit = MAX_PROMPT_TOKENS if options.prompt_only else max_model_len
                tokens = self._chat_tokens(options, messages, last_turn, limit)
        except (ContextLengthError, InputError):
            raise
        except Exception as error:
            raise InputError(f"The model's tokenizer refused this ({summarize(error)}).") from error
        if not options.prompt_only and (not tokens or max(tokens) >= self._model.vocab_size):
            raise InputError("The prompt has no tokens, or one that the model lacks. Reword it.")
        return tokens

    def _check_ids(self, tokens: list[int]) -> list[int]:
        if max(tokens) >= self._model.vocab_size:
            raise InputError(
                f"The prompt has the token {max(tokens)}, but this model's ids are below "
                f"{self._model.vocab_size}. Use its own tokenizer."
            )
        return tokens

    def _raw_tokens(self, options: TextOptions, messages: list[Any], text: str) -> list[int]:
        if not options.raw_prompt:
            has_chat_options = any(getattr(options, name) for name in _CHAT_OPTIONS)
            if messages or self._system_prompt or has_chat_options or self._variables(options):
                raise InputError(
                    "This model has no chat template, so no `messages`, `tools` or "
                    "`system_prompt`. Give it one with --chat-template."
                )
        tokenizer = self._model.tokenizer
        special = options.add_special_tokens
        return list(tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _chat_tokens(
        self, options: TextOptions, messages: list[dict[str, Any]], last_turn: Any, limit: int
    ) -> list[int]:
        if self._system_prompt and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        if last_turn:
            messages = [*messages, {"role": "user", "content": last_turn}]
        variables = self._variables(options)
        offer = tool_offer_of(options)
        if offer and self._shows_tools:
            variables["tools"] = offer.for_template()
        elif offer:
            messages = _with_instruction(messages, describe_tools(offer.for_template()))
        json_format = json_format_of(options)
        if json_format and json_format.instruction:
            messages = _with_instruction(messages, json_format.instruction)
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._tool_history(bool(variables.get("tools"))).shown(messages)
        return self.template.tokens(messages, variables, limit)

    def _variables(self, options: TextOptions) -> dict[str, Any]:
        variables = dict(options.chat_template_kwargs or {})
        effort = self.reasoning.effort(options.reasoning_effort)
        for name, value in effort.variables.items():
            if variables.setdefault(name, value) != value:
                raise InputError(
                    f"`reasoning_effort` disagrees with `{name}` in `chat_template_kwargs`, which "
                    "the request or the stage's defaults give. Make them agree."
                )
        if options.continue_final_message:
            if options.add_generation_prompt:
                raise InputError(
                    "`continue_final_message` cannot go with `add_generation_prompt`. Choose one."
                )
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        elif options.add_generation_prompt is not None:
            variables["add_generation_prompt"] = options.add_generation_prompt
        return variables


def _check_raw(options: TextOptions, last_turn: Any) -> None:
    # A stage's defaults may give `chat_template_kwargs`, which a raw prompt has no use for.
    for name in ("messages", "tools", "continue_final_message"):
        if getattr(options, name):
            raise InputError(f"A raw prompt goes through no chat template. Leave `{name}` out.")
    if options.prompt_token_ids and last_turn:
        raise InputError("Give either a prompt or `prompt_token_ids`, and not both.")
    if last_turn and not isinstance(last_turn, str):
        raise InputError("A raw prompt can only be text. Leave the input out.")


def _with_instruction(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Adds to the opening system message, since many templates take only one."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    content = messages[0]["content"]
    if isinstance(content, str):
        content = f"{content}\n\n{text}"
    else:
        content = [*content, {"type": "text", "text": f"\n\n{text}"}]
    return [{**messages[0], "content": content}, *messages[1:]]
