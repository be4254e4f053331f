"""The options of a model that writes text."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from omni_core.options.http import MAX_SERVED_NAME, HttpRule, ServerLength, Upload
from omni_core.options.model import MAX_TEXT_LENGTH, Options, option
from omni_core.plugin import InputError

MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_MESSAGES = 4096
MAX_VARIABLES_LENGTH = 1_000_000
MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
MAX_PROMPT_TOKENS = 2**20
MAX_COUNT = 2**31
"""The upper bound on a number of tokens, which is so large that it limits nothing."""


class TextOptions(Options):
    """TextOptions say how an answer is sampled, where it ends, and what came before it."""

    subject = "text"

    messages: list[dict[str, Any]] | None = option(
        "The earlier turns of the chat, where a system message replaces `system_prompt`",
        values_text=f'a list of up to {MAX_MESSAGES} turns like {{"role": "user", "content": '
        f'"Hi"}}, of up to {MAX_TEXT_LENGTH} characters each',
        max_length=MAX_MESSAGES,
    )
    max_tokens: int | None = option(
        "The most tokens in an answer, which also ends at `max_model_len`",
        default_text="the model's",
        ge=1,
        le=MAX_COUNT,
    )
    min_tokens: int = option(
        "The fewest tokens that are written before the answer may end",
        default=0,
        default_text="the model's, or else 0",
        ge=0,
        le=MAX_COUNT,
    )
    temperature: float = option(
        "How random the answer is, where 0 is greedy",
        default=1.0,
        default_text="the model's",
        ge=0,
        le=2,
    )
    top_k: int = option(
        "How many of the likeliest tokens to sample from, where 0 or -1 keeps all",
        default=0,
        default_text="the model's",
        ge=-1,
        le=MAX_COUNT,
    )
    top_p: float = option(
        "The total probability of the likeliest tokens to sample from",
        default=1.0,
        default_text="the model's, or else 1",
        ge=0,
        le=1,
    )
    min_p: float = option(
        "The least probability that a token may have, as a share of the likeliest token's",
        default=0.0,
        default_text="the model's, or else 0",
        ge=0,
        le=1,
    )
    repetition_penalty: float = option(
        "The factor that penalises tokens that are already in the prompt or the answer",
        default=1.0,
        default_text="the model's, or else 1",
        ge=0.01,
        le=100,
    )
    presence_penalty: float = option(
        "The penalty for a token that is already in the answer", default=0.0, ge=-2, le=2
    )
    frequency_penalty: float = option(
        "The penalty for each time that a token is already in the answer", default=0.0, ge=-2, le=2
    )
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS)] | None = option(
        "Strings that end the answer once it has `min_tokens`, which may name control tokens",
        values_text=f"text of 1 to {MAX_STOP_LENGTH} characters, or a list of up to {MAX_STOPS}",
    )
    stop_token_ids: list[Annotated[int, Field(ge=0)]] | None = option(
        "Extra token ids that end the answer", max_length=MAX_STOPS
    )
    ignore_eos: bool = option("Keep going past the model's end-of-text token", default=False)
    logit_bias: dict[Any, Annotated[float, Field(ge=-100, le=100)]] | None = option(
        "What to add to some tokens' logits, where -100 all but bans a token and 100 forces it",
        HttpRule(forms=frozenset({"structure"})),
        values_text=f"a mapping of up to {MAX_BIASES} token ids to numbers from -100 to 100",
        max_length=MAX_BIASES,
    )
    logprobs: bool = option("Report each token's log-probability", default=False)
    top_logprobs: int = option(
        "How many of the likeliest tokens to report at each place, which needs `logprobs`",
        default=0,
        ge=0,
        le=MAX_TOP_LOGPROBS,
    )
    response_format: dict[str, Any] | None = option(
        "The JSON that the answer must be",
        values_text='{"type": "json_object"}, or {"type": "json_schema", "json_schema": '
        '{"schema": SCHEMA}}',
    )
    tools: list[dict[str, Any]] | None = option(
        "The functions that the model may call",
        values_text=f'a list of up to {MAX_TOOLS} tools like {{"type": "function", "function": '
        '{"name": NAME, "description": TEXT, "parameters": SCHEMA}}',
        max_length=MAX_TOOLS,
    )
    tool_choice: str | dict[str, Any] = option(
        "Whether the model may or must call a tool, and which",
        default="auto",
        values_text='"none", "auto", "required", {"type": "function", "function": {"name": NAME}}, '
        "or OpenAI's `allowed_tools`",
    )
    parallel_tool_calls: bool = option("Allow several tool calls in one answer", default=True)
    reasoning_effort: str | None = option(
        "How much the model reasons first: `none`, or a level that its chat template has",
        ServerLength(MAX_SERVED_NAME),
    )
    cache_salt: str | None = option(
        "A value that requests must agree on in order to share a cached prefix",
        max_length=MAX_TEXT_LENGTH,
    )
    lora: Any = option(
        "The LoRAs to apply to this request alone, in place of the stage's",
        Upload("lora"),
        values_text="a path, a mapping with `path` and `scale`, or a list of them",
    )
    chat_template_kwargs: dict[str, Any] | None = option(
        'The variables of the chat template, such as {"enable_thinking": false}',
        values_text=f"a mapping of up to {MAX_VARIABLES_LENGTH} characters",
    )
    add_generation_prompt: bool | None = option(
        "End the chat with the opening of the assistant's turn",
        default_text="true, unless `continue_final_message` is",
    )
    continue_final_message: bool = option(
        "Go on writing the last of `messages`, and start no new turn", default=False
    )
    raw_prompt: bool = option(
        "Continue the prompt as it is, with no chat template, reading control tokens' names as "
        "those tokens",
        default=False,
    )
    add_special_tokens: bool = option(
        "Give a prompt that has no chat template the tokenizer's usual tokens, such as its BOS",
        default=True,
    )
    prompt_token_ids: list[Annotated[int, Field(ge=0)]] | None = option(
        "The whole prompt as tokens, in place of any text",
        min_length=1,
        max_length=MAX_PROMPT_TOKENS,
    )
    prompt_only: bool = option(
        "Answer with the prompt's own tokens and their text, and generate nothing", default=False
    )
    skip_special_tokens: bool = option("Leave special tokens out of the text", default=True)
    include_stop_str_in_output: bool = option(
        "Keep the `stop` string that ended the answer in its text", default=False
    )
    detokenize: bool = option(
        "Accepted for vLLM-Omni's files, since chunks always have both text and tokens",
        default=True,
    )

    @property
    def stop_strings(self) -> list[str]:
        """Returns `stop` as a list."""
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def is_raw(self) -> bool:
        """Is whether the prompt goes through no chat template, even if the model has one."""
        return self.raw_prompt or self.prompt_token_ids is not None

    @field_validator("stop")
    @classmethod
    def _check_stop_lengths(cls, stop: str | list[str]) -> str | list[str]:
        strings = [stop] if isinstance(stop, str) else stop
        if not all(0 < len(string) <= MAX_STOP_LENGTH for string in strings):
            raise InputError(f"Each `stop` must have 1 to {MAX_STOP_LENGTH} characters.")
        return stop

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_template_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if variables.keys() & {"chat_template", "conversation"}:
            raise InputError("`chat_template_kwargs` must map the template's variables to values.")
        if len(repr(variables)) > MAX_VARIABLES_LENGTH:
            raise InputError(
                f"`chat_template_kwargs` has over {MAX_VARIABLES_LENGTH} characters. Shorten it."
            )
        return variables
