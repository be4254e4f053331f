"""Puts a pydantic field's declaration into words, for errors, `--help` and the manual."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from omni_core.plugin import InputError

_NOUNS = {"integer": "a whole number", "number": "a number"}


@dataclass(frozen=True, kw_only=True)
class Wording:
    """Wording replaces the words that would be derived from a field's type and default."""

    values: str | None = None
    """What the field takes, such as "a path or a picture"."""
    default: str | None = None
    """What applies if it is left out, such as "the model's"."""


def describe_values(field: FieldInfo) -> str:
    """Returns what a field takes, with its limits, such as "a number from 0 to 2"."""
    if values := _wording_of(field).values:
        return values
    try:
        schema = TypeAdapter(field.rebuild_annotation()).json_schema()
    except PydanticUserError:  # JSON has no such type.
        return "of the type " + getattr(field.annotation, "__name__", str(field.annotation))
    return _describe_schema(schema)


def describe_default(field: FieldInfo) -> str | None:
    """Returns what applies if a field is left out, or None if there is nothing to say."""
    if default := _wording_of(field).default:
        return default
    if field.is_required() or field.default_factory or field.default in (None, "", (), [], {}):
        return None
    if isinstance(field.default, float):
        return f"{field.default:g}"
    value = to_jsonable_python(field.default, fallback=str)
    return value if isinstance(value, str) else json.dumps(value)


def main_problem(error: ValidationError) -> Mapping[str, Any]:
    """Returns the deepest problem, which in a union is that of the member that came closest."""
    return max(error.errors(), key=lambda problem: len(problem["loc"]))


def invalid_value(name: str, field: FieldInfo, error: ValidationError) -> InputError:
    """Returns pydantic's error about a field as one that names the option, limit and remedy."""
    problem = main_problem(error)
    context = problem.get("ctx", {})
    value = problem["input"]
    if isinstance(context.get("error"), InputError):  # A validator has worded it already.
        return InputError(str(context["error"]))
    if problem["type"] == "value_error":
        return InputError(f"`{name}`: {context['error']}")
    if problem["type"] == "missing":
        return InputError(f"`{name}` is missing. Give {describe_values(field)}.")
    if problem["type"] == "string_too_long":
        limit = context["max_length"]
        return InputError(f"`{name}` has {len(value)} characters. Shorten it to {limit}.")
    if problem["type"] == "string_unicode":
        return InputError(f"`{name}` has half of a surrogate pair. Give it as valid Unicode.")
    remedy = "Change it." if field.is_required() else "Change it, or leave it out."
    values = describe_values(field)
    return InputError(f"`{name}` must be {values}, not {reprlib.repr(value)}. {remedy}")


def _wording_of(field: FieldInfo) -> Wording:
    return next((item for item in field.metadata if isinstance(item, Wording)), Wording())


def _describe_schema(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        members = [member for member in schema["anyOf"] if member.get("type") != "null"]
        return ", or ".join(dict.fromkeys(map(_describe_schema, members)))
    if "const" in schema:
        return f"`{schema['const']}`"
    if "enum" in schema:
        *others, last = (f"`{choice}`" for choice in schema["enum"])
        return f"{', '.join(others)} or {last}" if others else last
    match schema.get("type"):
        case "integer" | "number" as number_type:
            return _NOUNS[number_type] + _describe_range(schema)
        case "boolean":
            return "true or false"
        case "string" if "maxLength" in schema:
            return f"text of up to {schema['maxLength']} characters"
        case "string":
            return "text"
        case "array":
            length = f" of up to {schema['maxItems']} items" if "maxItems" in schema else ""
            items = f" (each {_describe_schema(schema['items'])})" if schema.get("items") else ""
            return f"a list{length}{items}"
        case "object":
            return "a mapping"
    return "a mapping" if "$ref" in schema else "any value"


def _describe_range(schema: Mapping[str, Any]) -> str:
    def bound(key: str) -> str:
        return str(schema[key]).removesuffix(".0")

    if "minimum" in schema and "maximum" in schema:
        return f" from {bound('minimum')} to {bound('maximum')}"
    words = {
        "minimum": "from",
        "exclusiveMinimum": "over",
        "maximum": "up to",
        "exclusiveMaximum": "under",
    }
    bounds = [f" {word} {bound(key)}" for key, word in words.items() if key in schema]
    return " and".join(bounds)
