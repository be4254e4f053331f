"""Proves that no value fits two of a `oneOf`'s choices, which makes it the same as an `anyOf`.

llguidance's own proof does not look through `$ref`, which is how pydantic writes a tagged union.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_MOST_REFERENCES = 8


class _Outline(NamedTuple):
    """An _Outline holds some of what is true of every value that fits a schema."""

    types: frozenset[str]
    """Whole numbers count as numbers."""
    values: frozenset[Any] | None
    """The only values that fit, if the schema lists them."""
    tags: dict[str, frozenset[Any]]
    """The same, for each of an object's required keys that has such a list."""


class ChoiceProver:
    """A ChoiceProver compares the choices in one schema, whose references `resolve` follows."""

    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        self._resolve = resolve

    def are_exclusive(self, choices: Sequence[Any], shared_type: Any) -> bool:
        """Returns whether types or constants tell each choice from every other.

        `shared_type` is the `type` beside the `oneOf`, if there is one.
        """
        outlines = [self._outline(choice, _types(shared_type)) for choice in choices]
        return all(_are_apart(*pair) for pair in combinations(outlines, 2))

    def _outline(self, schema: Any, types: frozenset[str]) -> _Outline:
        keywords = self._keywords(schema)
        tags = {}
        properties, required = keywords.get("properties"), keywords.get("required")
        if isinstance(properties, dict) and isinstance(required, list):
            for key in properties.keys() & {key for key in required if isinstance(key, str)}:
                if values := _values(self._keywords(properties[key])):
                    tags[key] = values
        return _Outline(types & _types(keywords.get("type")), _values(keywords), tags)

    def _keywords(self, schema: Any) -> dict[str, Any]:
        """Returns a schema's keywords, with those of what it refers to."""
        keywords: dict[str, Any] = {}
        for _ in range(_MOST_REFERENCES):
            if not isinstance(schema, dict):
                break
            keywords = schema | keywords
            schema = self._resolve(schema["$ref"]) if "$ref" in schema else None
        return keywords


def _types(named: Any) -> frozenset[str]:
    if named is None:
        return _TYPES
    names = named if isinstance(named, list) else [named]
    return frozenset("number" if name == "integer" else str(name) for name in names)


def _values(keywords: dict[str, Any]) -> frozenset[Any] | None:
    values = [keywords["const"]] if "const" in keywords else keywords.get("enum")
    try:
        return frozenset(values) if isinstance(values, list) else None
    except TypeError:  # An array or an object is among them.
        return None


def _are_apart(first: _Outline, second: _Outline) -> bool:
    shared_types = first.types & second.types
    if first.values and second.values and first.values.isdisjoint(second.values):
        return True
    if shared_types == {"object"}:
        shared_keys = first.tags.keys() & second.tags.keys()
        return any(first.tags[key].isdisjoint(second.tags[key]) for key in shared_keys)
    return not shared_types
