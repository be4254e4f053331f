"""Serves /tokenize and /detokenize, in vLLM's shapes."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter
from pydantic import Field

from omni_core.options.request import RequestOptions
from omni_core.options.text import MAX_MESSAGES, MAX_PROMPT_TOKENS, TextOptions
from omni_core.server.bodies import (
    NO_VALUE,
    Body,
    ClosedObject,
    HarmlessValues,
    Name,
    option_field,
)
from omni_core.server.errors import ApiError
from omni_core.server.messages import ChatMessage, read_chat
from omni_core.server.prompt_tokens import max_model_len_of, read_prompt, require_tokenizer
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served, keep_awake_for_request, needs
from omni_core.server.text_bodies import TokenId, vet_text_options

router = APIRouter(dependencies=[needs("chat")])


class TokenizeRequest(Body):
    """A TokenizeRequest has plain text, or a chat with whatever else its template reads."""

    harmless_values: ClassVar[HarmlessValues] = {
        "return_token_strs": (False,),
        "chat_template": NO_VALUE,
    }
    remedies: ClassVar[Mapping[str, str]] = {
        "return_token_strs": "Send a token to /detokenize for its text.",
        "chat_template": "Start the server with --chat-template.",
    }

    prompt: str | None = option_field(RequestOptions, "prompt")
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)] | None = (
        None
    )
    add_special_tokens: bool | None = option_field(TextOptions, "add_special_tokens")
    add_generation_prompt: bool | None = option_field(TextOptions, "add_generation_prompt")
    continue_final_message: bool | None = option_field(TextOptions, "continue_final_message")
    tools: list[dict[str, Any]] | None = option_field(TextOptions, "tools")


class DetokenizeRequest(ClosedObject):
    """A DetokenizeRequest has the tokens to turn back into text."""

    model: Name | None = None
    tokens: Annotated[list[TokenId], Field(max_length=MAX_PROMPT_TOKENS)]


@router.post("/tokenize")
async def tokenize(service: Served, body: TokenizeRequest) -> JsonResponse:
    """Returns the tokens that the model would be given for a prompt or a chat."""
    route = service.route("chat", body.model)
    require_tokenizer(route, "/tokenize")
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either `prompt` or `messages`.", param="prompt")
    if body.messages and body.add_special_tokens:
        message = "The chat template adds a chat's special tokens. Leave `add_special_tokens` out."
        raise ApiError(message, code="unsupported_parameter", param="add_special_tokens")
    keep_awake_for_request(route)
    options = await vet_text_options(service, route[:1], body, body.options())
    if body.messages:
        chat = await read_chat(service, route, body.messages, language=None)
        read = await read_prompt(service, route, chat.prompt, options | chat.options())
    else:
        read = await read_prompt(service, route, body.prompt, options | {"raw_prompt": True})
    return JsonResponse(
        {
            "count": len(read.tokens),
            "max_model_len": max_model_len_of(route),
            "tokens": read.tokens,
            "token_strs": None,
        }
    )


@router.post("/detokenize")
async def detokenize(service: Served, body: DetokenizeRequest) -> JsonResponse:
    """Returns the text of some tokens, with the names of any control tokens among them."""
    route = service.route("chat", body.model)
    require_tokenizer(route, "/detokenize")
    if not body.tokens:
        return JsonResponse({"prompt": ""})
    read = await read_prompt(service, route, None, {"prompt_token_ids": body.tokens})
    return JsonResponse({"prompt": read.text})
