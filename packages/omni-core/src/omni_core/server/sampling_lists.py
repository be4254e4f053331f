"""Reads vLLM-Omni's `sampling_params_list`, which has an object of options for each stage."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_core.options.text import TextOptions
from omni_core.runtime.pool import Pool
from omni_core.server.abilities import Route, writes_text
from omni_core.server.bodies import MAX_EXTRAS
from omni_core.server.errors import ApiError

_PARAM = "sampling_params_list"
_SET_BY_THE_ROUTE = ("messages", "cache_salt", "prompt_only", "raw_prompt", "prompt_token_ids")
_OWN_SAMPLING = "sampling_params"
"""The option of a stage that draws tokens of its own, for which the text options are not meant."""


def options_of_stages(route: Route, entries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the request's options that give each stage its entry. They may include `seed`.

    Entries past the route's end are for stages that do not run, such as a talker for text alone.
    """
    entry_of = dict(zip(route, entries, strict=False))
    options: dict[str, Any] = {}
    for pool, entry in entry_of.items():
        if len(entry) > MAX_EXTRAS:
            raise ApiError(f"Give a stage at most {MAX_EXTRAS} options.", param=_PARAM)
        for name, value in entry.items():
            if value is None or (name, value) == ("seed", -1):
                continue
            if name in _SET_BY_THE_ROUTE:
                raise _not_taken(pool, name)
            if name == "seed":
                if options.setdefault(name, value) != value:
                    raise _shared(name)
            elif _names(pool, name):
                readers = [other for other in route if _names(other, name)]
                if any(entry_of.get(other, {}).get(name) != value for other in readers):
                    raise _shared(name)
                options[name] = value
            elif _names(pool, _OWN_SAMPLING):
                options[_OWN_SAMPLING] = {**options.get(_OWN_SAMPLING, {}), name: value}
            elif name in TextOptions.declared() and not _may_draw_tokens(pool):
                continue  # vLLM-Omni's clients must send these even for a vocoder.
            elif pool.info.options is None and not any(_names(other, name) for other in route):
                options[name] = value
            else:
                raise _not_taken(pool, name)
    return options


def _names(pool: Pool, option: str) -> bool:
    return option in (pool.info.options or ())


def _may_draw_tokens(pool: Pool) -> bool:
    return writes_text(pool) or pool.info.reads_own_defaults


def _not_taken(pool: Pool, name: str) -> ApiError:
    message = f"{pool.title} takes no `{name:.300}` in `{_PARAM}`. Leave it out."
    return ApiError(message, code="unsupported_parameter", param=_PARAM)


def _shared(name: str) -> ApiError:
    message = f"The stages share one `{name}`. Give each the same value in `{_PARAM}`."
    return ApiError(message, param=_PARAM)
