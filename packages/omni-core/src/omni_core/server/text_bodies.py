"""What the requests of chat, completions and the Responses API share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from omni_core.options.text import MAX_COUNT, TextOptions
from omni_core.server.abilities import Route, writes_text
from omni_core.server.bodies import ANY_VALUE, NO_VALUE, Body, HarmlessValues, option_field
from omni_core.server.cache_salt import cache_salt_option
from omni_core.server.client_options import vet_options
from omni_core.server.service import Service

TokenId = Annotated[int, Field(ge=0, le=MAX_COUNT)]

SHARED_FIELDS: HarmlessValues = {
    # These are about OpenAI's billing and caches, and cannot change an answer.
    **dict.fromkeys(("service_tier", "prompt_cache_retention", "prompt_cache_options"), ANY_VALUE),
    # The route decides these options.
    **dict.fromkeys(("prompt_only", "raw_prompt", "prompt_token_ids"), NO_VALUE),
}
"""The `harmless_values` that every `TextBody` has."""

_IDLE_VALUES: Mapping[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "mm_processor_kwargs": ({},),
}
"""The values that ask nothing of a model that lacks the option. Many clients always send them."""


class TextBody(Body):
    """A TextBody asks a language model to write."""

    stream: bool | None = None
    temperature: float | None = option_field(TextOptions, "temperature")
    top_p: float | None = option_field(TextOptions, "top_p")
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None


async def vet_text_options(
    service: Service, route: Route, body: Body, requested: Mapping[str, Any]
) -> dict[str, Any]:
    """Does as `vet_options` does, drops what asks for nothing, and adds the client's cache salt."""
    options = dict(requested)
    for name in options.keys() & _IDLE_VALUES.keys():
        is_read = any(name in (pool.info.options or ()) for pool in route)
        if not is_read and options[name] in _IDLE_VALUES[name]:
            del options[name]
    if options.get("reasoning_effort") == "none" and not any(map(writes_text, route)):
        del options["reasoning_effort"]  # A picture model does no reasoning.
    return await vet_options(service, route, options) | cache_salt_option(route, body)
