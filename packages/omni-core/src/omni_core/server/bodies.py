"""What request bodies share. Each field is honoured, or refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from omni_core.options.checks import MAX_SEED
from omni_core.server.errors import ApiError

MAX_EXTRAS = 64
MAX_NAME = 256
HINT = None
"""In `Body.idle`, for a field that cannot change the answer, whatever its value."""

Name = Annotated[str, Field(max_length=MAX_NAME)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Count = Annotated[int, Field(ge=1)]


class Part(BaseModel):
    """A JSON object that has only the fields that it declares."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Body(Part):
    """A JSON body, whose other fields are options for the stages."""

    model_config = ConfigDict(extra="allow")
    idle: ClassVar[Mapping[str, tuple[object, ...] | None]] = {}
    """OpenAI's fields that omni lacks, with the values at which they ask for nothing."""

    model: Name | None = None
    user: str | None = None

    def extras(self) -> dict[str, Any]:
        given = {name: own for name, own in (self.model_extra or {}).items() if own is not None}
        if len(given) > MAX_EXTRAS or any(len(name) > MAX_NAME for name in given):
            raise ApiError(f"Give at most {MAX_EXTRAS} options, with names of {MAX_NAME} at most.")
        for name in given.keys() & self.idle.keys():
            value, harmless = given.pop(name), self.idle[name]
            if harmless is not HINT and value not in harmless:
                raise ApiError(
                    f"`{name}: {value!r:.80}` is not available on this server. Leave it out.",
                    code="unsupported_parameter",
                    param=name,
                )
        return given


class Form(Body):
    """A multipart body, where every value arrives as text."""

    model_config = ConfigDict(strict=False)
