"""Serves legacy completions, which continue raw text or tokens with no chat template."""

import secrets
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import Field

from omni_core.api import Notice, Text
from omni_core.options.request import RequestOptions
from omni_core.options.text import MAX_TOP_LOGPROBS, TextOptions
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.bodies import NO_VALUE, HarmlessValues, option_field
from omni_core.server.errors import ApiError
from omni_core.server.logprobs import LogprobColumns
from omni_core.server.notices import notices_field
from omni_core.server.prompt_tokens import read_prompt, require_tokenizer
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.service import Served, Service, keep_awake_for_request, needs
from omni_core.server.text_bodies import SHARED_FIELDS, TextBody, TokenId, vet_text_options
from omni_core.server.usage import StreamOptions, TokenUsage

router = APIRouter(dependencies=[needs("chat")])

DEFAULT_MAX_TOKENS = 16
"""OpenAI's default on this route, where a base model might otherwise never stop."""

_TokenPrompt = Annotated[list[TokenId], Field(min_length=1)]
_Prompts = Annotated[list[str] | list[_TokenPrompt], Field(min_length=1)]


class CompletionRequest(TextBody):
    """A CompletionRequest has one or more prompts to continue, as text or as tokens."""

    harmless_values: ClassVar[HarmlessValues] = {
        **SHARED_FIELDS,
        **dict.fromkeys(("messages", "top_logprobs"), NO_VALUE),
        "suffix": ("",),
    }
    remedies: ClassVar[Mapping[str, str]] = {
        "messages": "Send a chat to /v1/chat/completions.",
        "top_logprobs": "Give the number as `logprobs`.",
        "suffix": "Write the model's own fill-in-the-middle tokens in `prompt`.",
    }

    prompt: str | _TokenPrompt | _Prompts
    n: int | None = option_field(RequestOptions, "n")
    best_of: int | None = None
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = option_field(TextOptions, "max_tokens")
    frequency_penalty: float | None = option_field(TextOptions, "frequency_penalty")
    presence_penalty: float | None = option_field(TextOptions, "presence_penalty")
    stop: str | list[str] | None = option_field(TextOptions, "stop")
    logit_bias: dict[str, float] | None = option_field(TextOptions, "logit_bias")

    def prompts(self) -> Sequence[str | list[int]]:
        """Returns the prompts as a list, even if there is only one."""
        prompt: Any = self.prompt
        is_single = isinstance(prompt, str) or isinstance(prompt[0], int)
        return [prompt] if is_single else list(prompt)


@router.post("/v1/completions")
async def create_completion(service: Served, body: CompletionRequest) -> Response:
    """Continues each prompt."""
    route = service.route("chat", body.model)
    _refuse_unsupported(route, body)
    prompts = body.prompts()
    n = body.n or 1
    service.check_limit("max_n", n * len(prompts), "n" if len(prompts) == 1 else "prompt")
    keep_awake_for_request(route)
    options = await _options(service, route, body)
    stream = await _prepare_all(service, route, prompts, n, body.seed, options)
    needs_text = body.echo or body.logprobs is not None
    texts = [await _text_of(service, route, prompt) if needs_text else "" for prompt in prompts]
    answer = CompletionAnswer(stream, body, service.model(body.model, "chat").name, texts)
    if body.stream:
        return EventStreamResponse(answer.events(body.stream_options or StreamOptions()))
    return JsonResponse(await answer.completion())


def _refuse_unsupported(route: Route, body: CompletionRequest) -> None:
    require_tokenizer(route, "/v1/completions")
    if len(route) > 1:
        message = "This model is a chain of stages, so it only chats. Use /v1/chat/completions."
        raise ApiError(message, code="unsupported_route")
    if body.best_of not in (None, body.n or 1):
        message = "`best_of` must equal `n` here. Ask for `n` with `logprobs`, and pick the best."
        raise ApiError(message, code="unsupported_parameter", param="best_of")
    if body.echo and body.logprobs is not None:
        message = "`echo` cannot go with `logprobs`, since a prompt's tokens get none. Drop one."
        raise ApiError(message, code="unsupported_parameter", param="echo")


async def _options(service: Service, route: Route, body: CompletionRequest) -> dict[str, Any]:
    options = await vet_text_options(service, route, body, body.options())
    if body.logprobs is not None:
        options |= {"logprobs": True, "top_logprobs": body.logprobs}
    stage_defaults = route[0].config.values.get("default_sampling_params") or {}
    if "max_tokens" not in body.model_fields_set and "max_tokens" not in stage_defaults:
        options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
    return options


async def _prepare_all(
    service: Service,
    route: Route,
    prompts: Sequence[str | list[int]],
    n: int,
    seed: int | None,
    options: Mapping[str, Any],
) -> AsyncRequestStream:
    """Returns one stream for all of the prompts, each of which starts from the same seed."""
    runs = []
    for position, prompt in enumerate(prompts):
        text = prompt if isinstance(prompt, str) else None
        form = {"raw_prompt": True} if isinstance(prompt, str) else {"prompt_token_ids": prompt}
        stream = await service.prepare(route, text, n=n, seed=seed, options={**options, **form})
        seed = stream.seed
        runs += [run._replace(position=position) for run in stream.runs]
    stream.runs = runs
    return stream


async def _text_of(service: Service, route: Route, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    return (await read_prompt(service, route, None, {"prompt_token_ids": prompt})).text


class CompletionAnswer:
    """A CompletionAnswer runs a request. Its choices are each prompt's samples, in order."""

    def __init__(
        self, stream: AsyncRequestStream, body: CompletionRequest, model: str, prompts: list[str]
    ) -> None:
        """The text of `prompts` is needed only for `echo` and `logprobs`."""
        self._stream = stream
        self._n = body.n or 1
        prompt_of_choice = [prompt for prompt in prompts for _ in range(self._n)]
        self._choice_count = len(prompt_of_choice)
        self._unsent_echoes = dict(enumerate(prompt_of_choice)) if body.echo else {}
        self._columns = []
        if body.logprobs is not None:
            self._columns = [LogprobColumns(len(prompt)) for prompt in prompt_of_choice]
        self._usage = TokenUsage()
        self._notices: list[Notice] = []
        self._common_fields = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
            "seed": stream.seed,
        }

    async def completion(self) -> dict[str, Any]:
        """Runs the request to its end, and returns the whole answer."""
        pieces: list[list[Text]] = [[] for _ in range(self._choice_count)]
        with self._stream as stream:
            async for chunk in stream:
                if isinstance(chunk, Text):
                    self._usage.add(chunk)
                    pieces[self._index_of(chunk)].append(chunk)
                elif isinstance(chunk, Notice):
                    self._notices.append(chunk)
        choices = [self._choice(of_choice) for of_choice in pieces]
        usage = self._usage.for_completion()
        answer = {**self._common_fields, "choices": choices, "usage": usage}
        return answer | notices_field(self._notices)

    async def events(self, options: StreamOptions) -> AsyncGenerator[object, None]:
        """Runs the request, and yields the answer's events as it is made."""
        with self._stream as stream:
            async for chunk in stream:
                if isinstance(chunk, Text):
                    self._usage.add(chunk)
                    event = {**self._common_fields, "choices": [self._choice([chunk])]}
                    if chunk.finish_reason:
                        event |= notices_field(self._notices)
                    yield self._usage.add_to_chunk(event, options)
                elif isinstance(chunk, Notice):
                    self._notices.append(chunk)
        if options.include_usage:
            yield {**self._common_fields, "choices": [], "usage": self._usage.for_completion()}
        yield "[DONE]"

    def _index_of(self, chunk: Text) -> int:
        return chunk.request * self._n + chunk.sample

    def _choice(self, pieces: list[Text]) -> dict[str, Any]:
        """Returns the choice that has the next pieces of one sample."""
        index = self._index_of(pieces[0])
        logprobs = None
        if self._columns:
            tokens = [token for piece in pieces for token in piece.logprobs]
            logprobs = self._columns[index].of(tokens)
        return {
            "index": index,
            "text": self._unsent_echoes.pop(index, "") + "".join(piece.text for piece in pieces),
            "logprobs": logprobs,
            "finish_reason": pieces[-1].finish_reason,
        }
