"""Keeps each client's prompts apart in the prefix cache, where a hit would confirm a guess."""

import hashlib
import json

from omni_core.server.abilities import Route
from omni_core.server.bodies import Body
from omni_core.server.errors import ApiError

CACHE_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
"""Two requests share cached prefixes only if they agree on all of these."""


def cache_salt_option(route: Route, body: Body) -> dict[str, str]:
    """Returns the `cache_salt` option for a request, or nothing if no stage caches prefixes."""
    values = [getattr(body, name, None) for name in CACHE_FIELDS]
    for name, value in zip(CACHE_FIELDS, values, strict=True):
        if not isinstance(value, str | None):
            raise ApiError(f"`{name}` must be a string.", param=name)
    if all(value is None for value in values):
        return {}
    # A digest has a fixed length, and keeps the client's name out of the stages and the job store.
    return salt_option(route, hashlib.sha256(json.dumps(values).encode()).hexdigest())


def salt_option(route: Route, salt: str) -> dict[str, str]:
    """Returns the option that gives requests with this salt a prefix cache of their own."""
    is_read = any("cache_salt" in (pool.info.options or ()) for pool in route)
    return {"cache_salt": salt} if is_read else {}
