"""Validates settings with pydantic's models, and words the first problem for the user."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from omni_core.config.sources import Source
from omni_core.config.table import SettingError, Table
from omni_core.plugin.errors import InputError, unknown

_MAX_CHOICES_LISTED = 30
_MAX_NAME_COMPARED = 100
_EXPECTED_BY_ERROR_TYPE = {
    "model_type": "a mapping",
    "dict_type": "a mapping",
    "list_type": "a list",
    "string_type": "text",
    "string_too_short": "at least one character long",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
}


class _UnknownKeyError(Exception):
    """Carries a worded error out of pydantic, which would catch a `ValueError`."""


def _finish_json_schema(schema: dict[str, Any], section: type["Section"]) -> None:
    schema["additionalProperties"] = False
    schema["properties"] = section.plugin_properties() | schema["properties"]
    if passed_on := sorted(section.passed_on - schema["properties"].keys()):
        schema["patternProperties"] = {f"^({'|'.join(passed_on)})$": {}}
    for declaration in schema["properties"].values():
        declaration.pop("title", None)


class Section(BaseModel):
    """A Section declares the keys that one part of a deploy file may have."""

    model_config = ConfigDict(
        strict=True,
        extra="allow",
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),
        json_schema_extra=_finish_json_schema,
    )
    passed_on: ClassVar[frozenset[str]] = frozenset()
    """Further keys, whose values another program checks."""

    @classmethod
    def names(cls) -> list[str]:
        """Returns the keys that it declares itself, as a file spells them."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def known_keys(cls) -> frozenset[str]:
        """Returns every key that it accepts."""
        return cls.passed_on.union(cls.names())

    @classmethod
    def plugin_properties(cls) -> dict[str, Any]:
        """Returns the JSON schemas of the keys that plugins add to it."""
        return {}

    @classmethod
    def check(cls, table: Table) -> None:
        """Raises `InputError`, with the key's source, for an unknown key or a wrong value."""
        try:
            cls.model_validate(table)
        except _UnknownKeyError as error:
            raise error.args[0] from None
        except ValidationError as error:
            raise worded_error(table, error) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: object) -> object:
        if isinstance(table, Table):
            known = cls.known_keys()
            for name, source in table.sources.items():
                if name not in known:
                    raise _UnknownKeyError(source.refusal(unknown_key("key", name, known)))
        return table


def key(description: str, default: object = None) -> Any:
    """Declares a `Section`'s key. Flags' help and the docs' tables come from its description."""
    return Field(default, description=description)


class Form(BaseModel):
    """A Form declares what one setting's mapping holds, such as a LoRA's path and scale."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, mapping: Mapping[str, Any], key_noun: str, owner: str = "") -> Self:
        """Validates a mapping. Errors call a key `key_noun`, and put `owner` before its name."""
        for name in mapping:
            if name not in cls.model_fields:
                raise SettingError(unknown(key_noun, name, cls.model_fields), name)
        try:
            return cls.model_validate({name: builtin(value) for name, value in mapping.items()})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
        field, value = cls.model_fields[name], mapping.get(name)
        if get_origin(field.annotation) is Literal:
            raise SettingError(unknown(name, value, get_args(field.annotation)), name)
        problem = f"{owner} `{name}` must be {field.description}, not {value!r:.200}."
        raise SettingError(problem.lstrip(), name)


def must_be(expected: str, default: object = None, **limits: Any) -> Any:
    """Declares a `Form`'s key. `expected` completes the error "`key` must be ..."."""
    return Field(default, description=expected, **limits)


def builtin(value: Any) -> Any:
    """Returns tuples, arrays and tensors as lists, and NumPy's numbers as Python's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [builtin(item) for item in value]
    return value


def unknown_key(noun: str, name: object, known: Collection[str]) -> InputError:
    """Returns the error for a name that is not known. It lists the choices only if they are few."""
    nearest = get_close_matches(str(name).lower()[:_MAX_NAME_COMPARED], known, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if len(known) <= _MAX_CHOICES_LISTED:
        remedy = f"Choose from: {', '.join(sorted(known))}."
    else:
        remedy = "See docs/reference/deploy-files.md."
    return InputError(f"Unknown {noun} {name!r:.100}.{guess} {remedy}")


def near_miss(name: str, known: Collection[str], cutoff: float) -> str | None:
    """Returns the known name that this one likely misspells, where other names are allowed too."""
    if name in known:
        return None
    for other in known:
        if sorted(other) == sorted(name.lower()):  # Its letters are only out of order.
            return other
    nearest = get_close_matches(name.lower()[:_MAX_NAME_COMPARED], known, n=1, cutoff=cutoff)
    return nearest[0] if nearest else None


def worded_error(table: Table, error: ValidationError) -> InputError:
    """Returns the first problem that pydantic found in a table, with its key's source."""
    problems = error.errors()
    first = problems[0]
    source, name = _locate(table, first)
    if first["type"] == "missing":
        return source.refusal(f"`{first['loc'][-1]}` is missing. Add it.")
    if first["type"] == "value_error":  # A model's own validator has worded it.
        reason = first["ctx"]["error"]
        return source.refusal(reason if name is None else f"`{name}`: {reason}")

    # A union gives a problem for each of its members.
    same_key = [problem for problem in problems if _locate(table, problem) == (source, name)]
    expected = dict.fromkeys(map(_expected, same_key))
    value = first["input"]
    shown = f"{value!r:.80}"
    if isinstance(value, str) and first["type"] in ("int_type", "float_type", "bool_type"):
        shown = f"the text {shown}"
    message = f"`{name}` must be {' or '.join(expected)}, not {shown}."
    wants_text = any(problem["type"] == "string_type" for problem in same_key)
    if wants_text and isinstance(value, int | float):
        message += " Put it in quotes."
    return source.refusal(message)


def _expected(problem: ErrorDetails) -> str:
    if problem["type"] == "too_long":
        return f"a list of at most {problem['ctx']['max_length']}"
    pydantics_words = problem["msg"].removeprefix("Input should be ")
    return _EXPECTED_BY_ERROR_TYPE.get(problem["type"], pydantics_words)


def _locate(table: Table, problem: ErrorDetails) -> tuple[Source, object]:
    """Returns the source and name of the last key on a problem's path.

    The path also has steps that are no keys, such as the names of a union's members.
    """
    value: Any = table
    source, name = table.source, None
    for step in problem["loc"]:
        if isinstance(value, Table) and step in value:
            source, name = value.sources[step], step
            value = value[step]
        elif isinstance(value, list) and isinstance(step, int):
            value = value[step]
            if isinstance(value, Table):
                source = value.source
    return source, name
