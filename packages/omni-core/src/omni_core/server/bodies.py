"""The base classes of request bodies. Each field is honoured, or refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from omni_core.options.http import MAX_SERVED_NAME, http_rule_of
from omni_core.options.model import Options
from omni_core.options.request import RequestOptions
from omni_core.options.wording import invalid_value
from omni_core.server.errors import ApiError

MAX_EXTRAS = 64
"""The most fields that a body may have beyond those that it declares."""
MAX_NESTING = 128
"""The most levels of lists and objects in a field. Copying one to a worker takes recursion."""
ANY_VALUE = None
"""In `Body.harmless_values`, it marks a field that is only a hint, and so is always accepted."""
NO_VALUE = ()
"""In `Body.harmless_values`, it marks a field that is always refused."""

Name = Annotated[str, Field(max_length=MAX_SERVED_NAME)]
HarmlessValues = Mapping[str, tuple[object, ...] | None]

_UNSET_SPELLINGS = {"seed": (-1, "-1"), "language": ("",)}
"""The values by which some clients say that they leave a field to the server."""


@dataclass(frozen=True)
class OptionOrigin:
    """An OptionOrigin marks a body's field with the option that it was derived from."""

    model: type[Options]
    name: str


def option_field(model: type[Options], name: str) -> Any:
    """Declares a body's field that has an option's limits, description and errors.

    Its default is None, so that a request that leaves it out gets the stage's own default.
    """
    declared = model.declared()[name]

    def validate(value: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            raise invalid_value(info.field_name or name, declared, error) from None

    field: Any = Field(None, description=declared.description)
    field.metadata += declared.metadata
    max_length = http_rule_of(declared).max_length
    if max_length is not None:
        field.metadata += Field(max_length=max_length).metadata
    field.metadata += [WrapValidator(validate), OptionOrigin(model, name)]
    return field


class ClosedObject(BaseModel):
    """Subclass this for a JSON object that may have only the fields that it declares."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Body(ClosedObject):
    """A Body is a request's JSON, whose undeclared fields are options for the stages."""

    model_config = ConfigDict(extra="allow")
    harmless_values: ClassVar[HarmlessValues] = {}
    """OpenAI's fields that omni does not implement, each with the values that need no action."""
    remedies: ClassVar[Mapping[str, str]] = {}
    """What to do in place of some of those fields."""

    model: Name | None = None
    user: str | None = None
    seed: int | None = option_field(RequestOptions, "seed")

    @model_validator(mode="before")
    @classmethod
    def _read_clients_spellings(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, value in fields.items():
            _check_nesting(name, value)
        fields = _with_extra_body(fields)
        for name, spellings in _UNSET_SPELLINGS.items():
            if fields.get(name) in spellings:
                del fields[name]
        return fields

    def options(self) -> dict[str, Any]:
        """Returns the stages' options that the request sets, whether or not they are fields."""
        values = {name: getattr(self, name) for name in _option_fields(type(self))}
        return {name: value for name, value in values.items() if value is not None} | self.extras()

    def extras(self) -> dict[str, Any]:
        """Returns the undeclared fields, and refuses those of OpenAI's that omni cannot honour."""
        extras = {
            name: value for name, value in (self.model_extra or {}).items() if value is not None
        }
        if len(extras) > MAX_EXTRAS or any(len(name) > MAX_SERVED_NAME for name in extras):
            raise ApiError(
                f"Give at most {MAX_EXTRAS} options, with names of {MAX_SERVED_NAME} at most."
            )
        for name in extras.keys() & self.harmless_values.keys():
            value = extras.pop(name)
            harmless = self.harmless_values[name]
            if harmless is not ANY_VALUE and value not in harmless:
                remedy = self.remedies.get(name, "Leave it out.")
                raise ApiError(
                    f"`{name}: {value!r:.80}` is not available on this server. {remedy}",
                    code="unsupported_parameter",
                    param=name,
                )
        return extras


class FormBody(Body):
    """A FormBody is a multipart body, where every value arrives as text."""

    model_config = ConfigDict(strict=False)


def _check_nesting(name: str, value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[object] = []
        for item in level:
            if isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        if not inner:
            return
        level = inner
    raise ApiError(f"`{name:.300}` is nested over {MAX_NESTING} deep. Simplify it.", param=name)


def _with_extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    """Lifts the fields of an `extra_body`, as the SDK does, for clients that send it as is."""
    fields = dict(fields)
    extra_body = fields.pop("extra_body", None)
    if not isinstance(extra_body, dict | None):
        raise ApiError("`extra_body` must be an object of more fields.", param="extra_body")
    for name, value in (extra_body or {}).items():
        if fields.get(name) is None:
            fields[name] = value
        elif value is not None and value != fields[name]:
            message = f"`{name:.300}` has another value in `extra_body`. Give it once."
            raise ApiError(message, param=name)
    return fields


@cache
def _option_fields(body: type[Body]) -> list[str]:
    """Returns the fields that are stages' options. `prompt`, `n` and `seed` are not among them."""
    names = []
    for name, field in body.model_fields.items():
        for marker in field.metadata:
            if isinstance(marker, OptionOrigin) and marker.model is not RequestOptions:
                names.append(name)
    return names
