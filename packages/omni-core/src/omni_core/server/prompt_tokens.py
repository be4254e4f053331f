"""Asks a text stage for a prompt's tokens. Only the stage has the tokenizer and the template."""

from collections.abc import Mapping
from typing import Any

from omni_core.api import Text
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.service import Service


def require_tokenizer(route: Route, feature: str) -> None:
    """Refuses a feature that needs tokens, unless the route starts with a stage that shows them."""
    if "prompt_only" not in (route[0].info.options or ()):
        raise ApiError(
            f"This model does not show its tokens, so it cannot serve {feature}.",
            code="unsupported_route",
        )


def max_model_len_of(route: Route) -> int:
    """Returns the most tokens that a route's first stage holds, in a prompt and its answer."""
    return int(route[0].info.effective["max_model_len"])


async def read_prompt(
    service: Service, route: Route, prompt: str | None, options: Mapping[str, Any]
) -> Text:
    """Returns the tokens that a route's first stage would be given, and their text."""
    options = {**options, "prompt_only": True}
    prepared = await service.prepare(route[:1], prompt, options=options)
    # It has no observer, since this is no first token of an answer.
    with AsyncRequestStream(service.pipeline, None, prepared.seed, prepared.runs) as stream:
        (chunk,) = [chunk async for chunk in stream if isinstance(chunk, Text)]
    return chunk
