"""Narrows a schema's numbers and constants to those that llguidance writes correctly."""

import math
from collections.abc import Mapping
from typing import Any

MAX_TEXT_CHARACTERS = 2_000
"""At each step, llguidance tokenizes all that is left of a text that the answer must copy."""
LARGEST_NUMBER = 2**53
"""llguidance holds bounds and constants as doubles, which skip whole numbers beyond this."""
_LARGEST_BOUND = 9 * 10**18
"""It also holds a bound's whole part in 64 bits. This is near their end, and exact as a double."""
_SMALLEST_STEP = 1e-15


def number_bounds(schema: Mapping[str, Any]) -> dict[str, float]:
    """Returns a schema's bounds on numbers. A ValueError says what is wrong with one."""
    bounds = {}
    lower = _lower_bound(schema, "minimum", "exclusiveMinimum", 1)
    if lower:
        bounds[lower[0]] = lower[1]
    upper = _lower_bound(schema, "maximum", "exclusiveMaximum", -1)
    if upper:
        bounds[upper[0]] = -upper[1] or 0
    return bounds


def _lower_bound(
    schema: Mapping[str, Any], inclusive: str, exclusive: str, sign: int
) -> tuple[str, float] | None:
    """Returns the tighter of two keywords, and its value times `sign`, which makes it a minimum."""
    given = {keyword: schema[keyword] for keyword in (inclusive, exclusive) if keyword in schema}
    # In draft 4, `exclusiveMinimum` says whether `minimum` is exclusive.
    if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and given:
        given = {exclusive: given[inclusive]}
    for keyword, value in given.items():
        if type(value) not in (int, float):
            raise ValueError(f"needs a number for `{keyword}`. Correct it.")
    if not given:
        return None
    keyword = max(given, key=lambda keyword: (sign * given[keyword], keyword == exclusive))
    bound = sign * given[keyword]
    if bound >= LARGEST_NUMBER:
        raise ValueError(f"has a `{keyword}` that allows only numbers beyond 2^53. Use a string.")
    if bound < -_LARGEST_BOUND:
        return inclusive, -_LARGEST_BOUND
    if bound <= -LARGEST_NUMBER:
        return inclusive, math.nextafter(bound, 0)
    # llguidance lets 0 into a range such as (0, 0.5], whose ends have the same whole part.
    if keyword == exclusive and bound >= 0:
        return inclusive, max(math.nextafter(bound, math.inf), _SMALLEST_STEP)
    return keyword, bound


def check_literal(value: Any, depth: int) -> None:
    """Raises a ValueError for a constant that could not be written exactly, or quickly."""
    if depth < 0:
        raise ValueError("that nests too deeply. Flatten it.")
    if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
        raise ValueError("that is beyond 2^53. Use a string.")
    if isinstance(value, str) and len(value) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"that is longer than {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
    if isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_literal(item, depth - 1)
