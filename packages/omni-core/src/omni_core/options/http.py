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
MAX_SERVED_NUMBER = 10_000
"""The largest number that a client may send where no other limit applies, and the longest list."""

Quantity = Literal["steps", "schedule", "frames", "seconds", "pixels", "side", "samples"]
"""What a number measures. A "schedule" has one number for each step, and a "side" is in pixels."""
UploadKind = Literal["image", "images", "audio", "video", "files", "lora"]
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

    The stage is given an "image" as a PIL image, "images" as a list of those, "audio" and "video"
    as bytes, and "files" as a list of bytes. A "lora" is looked up in the server's `--lora-dir`.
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
    if LocalOnly() in field.metadata:
        return HttpRule()
    rule = HttpRule(forms=_forms_of(field.annotation))
    for marker in field.metadata:
        match marker:
            case HttpRule():  # The declaration spells its rule out.
                return marker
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
    """Returns the types in a union, apart from None. A Literal counts as its values' types."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return members_of(arguments[0])
    if origin is Literal:
        return [type(value) for value in arguments if value is not None]
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in members_of(argument)]
    return [] if annotation in (None, NoneType) else [annotation]


def _forms_of(annotation: Any) -> frozenset[ValueForm]:
    """Returns the forms in which a client may send a type, which are none unless it is plain."""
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
    container = get_origin(member)
    if isinstance(container, type) and issubclass(container, Iterable):
        item_types = [item for item in get_args(member) if item is not ...]
        if issubclass(container, Mapping):  # `dict[str, Any]` stands for any JSON object.
            item_types = [item for item in item_types if item is not Any]
        is_plain = all(_forms_of(item) for item in item_types)
        return "structure" if is_plain else None
    return None
