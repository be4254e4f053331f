"""The base class of every stage's options, and the function that declares one option."""

import copy
from collections.abc import Collection, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from omni_core.options.wording import Wording, invalid_value, main_problem
from omni_core.plugin import InputError
from omni_core.plugin.errors import unknown

MAX_TEXT_LENGTH = 100_000
"""The most characters in a prompt, or in any other option that takes text."""


def option(
    description: str,
    *markers: object,
    default: object = None,
    default_text: str | None = None,
    values_text: str | None = None,
    **limits: Any,
) -> Any:
    """Declares one field of an `Options` model.

    Args:
        description: A whole phrase with no full stop, for `--help` and the manual.
        markers: What a server does with the option: `Counts`, `ServerRange`, `ServerLength`,
            `Upload` or `LocalOnly`.
        default: The value that the stage reads if the option is left out.
        default_text: Words for a default that depends on the model, such as "the model's".
        values_text: Words for what it takes, where its type and limits do not say.
        limits: pydantic's, such as `ge`, `le` and `max_length`.
    """
    field: Any = Field(default, description=description, **limits)
    field.metadata += [*markers, Wording(values=values_text, default=default_text)]
    return field


class Options(BaseModel):
    """Options declares the request options that a stage reads, with one field for each.

    Types are strict: "5" is not a number, and neither is True. An option that is None counts as
    left out. Declare a sequence as a `list`, since a caller's tuple is turned into one. An option
    of type `Any` or `object` is passed on exactly as it was given.
    """

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
        protected_namespaces=(),
    )

    subject: ClassVar[str] = "this model"
    """What these are the options of, in a message: "Unknown option for speech"."""

    @classmethod
    def declared(cls) -> Mapping[str, FieldInfo]:
        """Returns each option's declaration, by the name that a request gives it."""
        return _fields_by_option_name(cls)

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> Self:
        """Validates a request's options, and fills in the defaults.

        Raises:
            InputError: An option is unknown, or its value is not allowed.
        """
        for name in options:
            if name not in cls.declared():
                raise unknown(f"option for {cls.subject}:", name, cls.declared())
        return cls.parse_known(options)

    @classmethod
    def parse_known(cls, options: Mapping[str, object]) -> Self:
        """Works as `parse` does, but passes over the options that this model does not declare."""
        declared = cls.declared()
        values = {
            name: value if declared[name].annotation in (Any, object) else _as_builtin(value)
            for name, value in options.items()
            if name in declared and value is not None
        }
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = main_problem(error)
            if not problem["loc"]:  # A validator of the whole model has refused it.
                raise InputError(problem["msg"].removeprefix("Value error, ")) from None
            name = str(problem["loc"][0])
            raise invalid_value(name, declared[name], error) from None

    @classmethod
    def marked(cls, name: str, *markers: object) -> Any:
        """Returns one option's declaration with more markers, for a subclass to use as its own."""
        field = copy.copy(cls.model_fields[name])
        field.metadata = [*field.metadata, *markers]
        return field

    @classmethod
    def only(cls, names: Collection[str]) -> "type[Options]":
        """Returns a model that has just these options, for a stage that runs part of a model."""
        fields: dict[str, Any] = {
            name: (field.annotation, field)
            for name, field in cls.model_fields.items()
            if name in names
        }
        model = create_model(cls.__name__, __base__=Options, __doc__=cls.__doc__, **fields)
        model.subject = cls.subject
        return model


@lru_cache(maxsize=256)
def _fields_by_option_name(model: type[Options]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _as_builtin(value: object) -> object:
    """Converts tuples, mappings and NumPy's integers, which strict validation would refuse."""
    if isinstance(value, list | tuple):
        return [_item_as_builtin(item) for item in value]
    return _item_as_builtin(value)


def _item_as_builtin(value: object) -> object:
    if isinstance(value, str | int | float | dict):
        return value
    if isinstance(value, Integral):
        return int(value)
    return dict(value) if isinstance(value, Mapping) else value
