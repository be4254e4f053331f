"""Derives, from an option's declaration, what a client may send for it over HTTP.

The type decides. Plain values are allowed, and so is media that is marked as an `Upload`. Any other
type, such as a path, a tensor or a callback, is for Python callers only.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from omni_core.options.model import Options

MAX_SERVED_NAME = 256
"""The most characters in a name that a client sends, such as that of a language."""

Quantity = Literal["steps", "schedule", "frames", "seconds", "pixels", "side", "samples"]
"""What a number measures. A "schedule" has one number for each step, and a "side" is in pixels."""
UploadKind = Literal["picture", "sound", "files", "lora"]
ValueForm = Literal["text", "numbers", "structure"]
"""Text; a boolean, a number or a list of numbers; or lists and mappings of plain values."""


@dataclass(frozen=True)
class Counts:
    """Counts marks a number that the server's limit on its quantity applies to.

    For example, `Counts("steps")` is held to `--max-steps`.
    """

    quantity: Quantity


@dataclass(frozen=True)
class ServerRange:
    """A ServerRange is the range that a server allows, where Python callers may go further."""

    low: float
    high: float


@dataclass(frozen=True)
class ServerLength:
    """A ServerLength is the most characters that a server allows, where Python allows more."""

    characters: int


@dataclass(frozen=True)
class Upload:
    """Upload marks an option that takes media, which a client sends rather than names by a path.

    The stage is given a "picture" as a PIL image, a "sound" as bytes, and "files" as a list of
    bytes. A "lora" is looked up in the server's `--lora-dir`.
    """

    kind: UploadKind


@dataclass(frozen=True)
class LocalOnly:
    """LocalOnly marks an option that no client may set, such as text that names a file."""


@dataclass(frozen=True, kw_only=True)
class HttpRule:
    """An HttpRule says what a client may send for one option. By default, that is nothing.

    It is plain data, so a stage in a worker can send it to the server.
    """

    forms: frozenset[ValueForm] = frozenset()
    upload: UploadKind | None = None
    counts: Quantity | None = None
    range: ServerRange | None = None
    max_length: int | None = None


def http_rules_of(model: type[Options] | None) -> dict[str, HttpRule] | None:
    """Returns the rule for each of a model's options, or None for a stage that has no model."""
    if model is None:
        return None
    return {name: http_rule_of(field) for name, field in model.declared().items()}


def http_rule_of(field: FieldInfo) -> HttpRule:
    """Returns the rule that follows from one option's type and markers."""
    rule = HttpRule(forms=_forms_of(field.annotation))
    for marker in field.metadata:
        match marker:
            case HttpRule():  # The declaration spells its rule out.
                return marker
            case LocalOnly():
                return HttpRule()
            case Upload(kind):
                return HttpRule(upload=kind)
            case Counts(quantity):
                rule = replace(rule, counts=quantity)
            case ServerRange():
                rule = replace(rule, range=marker)
            case ServerLength(characters):
                rule = replace(rule, max_length=characters)
    return rule


def members_of(annotation: Any) -> list[Any]:
    """Returns the types that an annotation allows, apart from None. A Literal gives its values'."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return members_of(arguments[0])
    if origin is Literal:
        return [type(value) for value in arguments if value is not None]
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in members_of(argument)]
    return [] if annotation in (None, NoneType) else [annotation]


def _forms_of(annotation: Any) -> frozenset[ValueForm]:
    forms = {_form_of(member) for member in members_of(annotation)}
    # The stage might open the text of a `str | Path` as a file, so one such member bars them all.
    if None in forms:
        return frozenset()
    return frozenset(form for form in forms if form is not None)


def _form_of(member: Any) -> ValueForm | None:
    if member is str:
        return "text"
    if member in (bool, int, float):
        return "numbers"
    container, arguments = get_origin(member), get_args(member)
    if isinstance(container, type) and issubclass(container, Mapping):
        arguments = tuple(argument for argument in arguments if argument is not Any)
    if isinstance(container, type) and issubclass(container, Iterable):
        is_plain = all(argument is ... or _forms_of(argument) for argument in arguments)
        return "structure" if is_plain else None
    return None
