"""Drops the oldest turns of a chat that is too long, for `truncation: "auto"`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omni_core.api import Notice
from omni_core.plugin.errors import ContextLengthError
from omni_core.server.abilities import Route
from omni_core.server.messages import ChatInput
from omni_core.server.prompt_tokens import max_model_len_of, read_prompt, require_tokenizer
from omni_core.server.service import Service

ANSWER_SHARE = 0.25
"""The most of the context that is kept free for the answer."""

_TRUNCATED = Notice(
    code="input_truncated",
    message="The oldest turns were left out, so that the rest fits in the model's context.",
)


async def truncated(
    service: Service, route: Route, chat: ChatInput, options: Mapping[str, Any]
) -> ChatInput:
    """Returns as much of a chat as leaves room for an answer.

    It is cut only before a user's turn, so that no result loses its call. System messages and the
    user's last turn always stay, and the stage refuses the chat if even those are too long.
    """
    require_tokenizer(route, '`truncation: "auto"`')
    context = max_model_len_of(route)
    room = min(options.get("max_tokens") or context, int(context * ANSWER_SHARE))
    first_stage_options = {
        name: value for name, value in options.items() if name in (route[0].info.options or ())
    }

    async def fits(candidate: ChatInput) -> bool:
        chat_options = first_stage_options | candidate.options()
        try:
            read = await read_prompt(service, route, candidate.prompt, chat_options)
        except ContextLengthError:
            return False
        return len(read.tokens) + room <= context

    starts = [index for index, turn in enumerate(chat.history) if turn["role"] == "user"]
    if chat.prompt is not None:
        starts.append(len(chat.history))
    if not starts or await fits(chat):
        return chat
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(_from_turn(chat, starts[middle])):
            high = middle
        else:
            low = middle + 1
    return _from_turn(chat, starts[low])


def _from_turn(chat: ChatInput, start: int) -> ChatInput:
    kept = [turn for turn in chat.history[:start] if turn["role"] == "system"]
    if len(kept) == start:
        return chat
    return replace(chat, history=kept + chat.history[start:], notices=[*chat.notices, _TRUNCATED])
