"""Tells transformers' parser which type each argument of a tool has.

A call with tags around each argument has only text, so the parser needs the types to read it. It
follows no `$ref`, though pydantic writes one for every nested model and enum.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from omni_core.stages.text.answers.tools import ToolFunction

_TYPE_OF_VALUE = {
    int: "integer",
    float: "number",
    bool: "boolean",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
"""The parser tries types in this order, and would read "1" as true if booleans came first."""
_OF_ANY_VALUE = ["object", "array", "string"]
"""A bare number or word stays text, since nothing says that it is more."""
_MAX_PARTS = 32
"""References may form a cycle, or multiply."""


def with_plain_types(tool: ToolFunction) -> dict[str, Any]:
    """Returns a tool in which each parameter's schema is only a list of its types."""
    root = tool.arguments_schema
    properties: dict[str, Any] = {}
    for part in _parts(root, root):
        if isinstance(part.get("properties"), dict):
            properties = part["properties"] | properties
    typed = {name: {"type": _types(schema, root)} for name, schema in properties.items()}
    return {"name": tool.name, "parameters": {"properties": typed}}


def _types(schema: object, root: dict[str, Any]) -> list[str]:
    types: list[Any] = []
    for part in _parts(schema, root):
        if "type" in part:
            types += _list_at(part, "type")[:_MAX_PARTS] or [part["type"]]
        else:
            values = [part["const"]] if "const" in part else _list_at(part, "enum")
            types += [_TYPE_OF_VALUE.get(type(value)) for value in values[:_MAX_PARTS]]
    return [name for name in _TYPE_OF_VALUE.values() if name in types] or _OF_ANY_VALUE


def _parts(schema: object, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a schema, and the first few of those that it refers to or is made of."""
    parts = [schema]
    for part in islice(parts, _MAX_PARTS):
        if isinstance(part, dict):
            yield part
            if isinstance(part.get("$ref"), str):
                parts.append(_look_up(part["$ref"], root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                parts += _list_at(part, keyword)[:_MAX_PARTS]


def _look_up(reference: str, root: dict[str, Any]) -> object:
    found: object = root
    for key in unquote(reference).split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _list_at(schema: dict[str, Any], keyword: str) -> list[Any]:
    """The schema of a tool that is not strict has not been checked, and may hold anything."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
