"""Reads what a request asks of an answer's structure: its tools, and its response format."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from omni_core.api import InputError
from omni_core.options.text import TextOptions

MAX_JSON_LENGTH = 1_000_000
MAX_JSON_DEPTH = 100
TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
"""The names that a tool may have. They stand unescaped in prompts, grammars and patterns."""

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ModelT = TypeVar("_ModelT", bound=BaseModel)


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class ToolFunction(_Closed):
    """A ToolFunction is one function that a model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """Is the JSON Schema of its arguments, which are always an object."""
        return {"type": "object", **self.parameters} if self.parameters else _NO_PARAMETERS

    def for_template(self) -> dict[str, Any]:
        """Returns it as chat templates read a tool. Many fail on a field that is left out."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": function | {"parameters": parameters}}


class _Tool(_Closed):
    type: Literal["function"]
    function: ToolFunction


class _AllowedTools(_Closed):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedToolsChoice(_Closed):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _JsonSchema(_Closed):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # A schema is enforced whatever this says.


class _ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


@dataclass(frozen=True)
class ToolOffer:
    """A ToolOffer says which tools a model is shown, and which calls it may or must make."""

    shown: tuple[ToolFunction, ...]
    callable: tuple[ToolFunction, ...]
    is_forced: bool
    allows_several: bool

    def for_template(self) -> list[dict[str, Any]]:
        """Returns the `tools` variable of a chat template."""
        return [tool.for_template() for tool in self.shown]


@dataclass(frozen=True)
class JsonFormat:
    """A JsonFormat is the JSON that an answer must be."""

    schema: Mapping[str, Any]
    instruction: str | None = None
    """What the model is told about it, since a grammar hides names and descriptions from it."""


def tool_offer_of(options: TextOptions) -> ToolOffer | None:
    """Returns a request's tools, or None if the model may call none."""
    choice = options.tool_choice
    if choice == "auto" and not options.tools:
        return None
    check_json("tools", options.tools)
    tools = _functions_by_name(options.tools or [])
    if choice == "none":
        return None
    if isinstance(choice, str) and choice not in ("auto", "required"):
        raise InputError(
            f'`tool_choice` must be "none", "auto", "required" or name a tool, not {choice!r:.50}.'
        )
    if not tools:
        raise InputError("`tool_choice` asks for a call, but there are no `tools`. Give some.")
    everything = tuple(tools.values())
    if isinstance(choice, str):
        return ToolOffer(everything, everything, choice == "required", options.parallel_tool_calls)
    if choice.get("type") == "allowed_tools":
        allowed = _parse("tool_choice", _AllowedToolsChoice, choice).allowed_tools
        chosen = _chosen(tools, allowed.tools)
        return ToolOffer(chosen, chosen, allowed.mode == "required", options.parallel_tool_calls)
    chosen = _chosen(tools, [_parse("tool_choice", _Tool, choice)])
    return ToolOffer(everything, chosen, is_forced=True, allows_several=False)


def json_format_of(options: TextOptions) -> JsonFormat | None:
    """Returns a request's response format, or None if the answer may be any text."""
    if options.response_format is None:
        return None
    check_json("response_format", options.response_format)
    wanted = _parse("response_format", _ResponseFormat, options.response_format)
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise InputError(
            '`response_format` needs a `json_schema` if its type is "json_schema", and only then.'
        )
    if wanted.json_schema is None:
        return JsonFormat({"type": "object"}) if wanted.type == "json_object" else None
    schema = wanted.json_schema.definition
    lines = ["Answer with JSON that fits this schema:", json.dumps(schema, ensure_ascii=False)]
    if wanted.json_schema.description:
        lines.append(wanted.json_schema.description)
    return JsonFormat(schema, "\n".join(lines))


def check_json(name: str, value: object) -> None:
    """Refuses a value that is not JSON, or is too long or too deep to work with."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [item for parent in level for item in _items_of(parent)]
        if not level or len(level) > MAX_JSON_LENGTH:
            break
    if level:
        raise InputError(
            f"`{name}` has over {MAX_JSON_DEPTH} levels, or over {MAX_JSON_LENGTH} values. "
            "Simplify it."
        )
    try:
        length = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be plain JSON ({error}).") from None
    if length > MAX_JSON_LENGTH:
        raise InputError(f"`{name}` has over {MAX_JSON_LENGTH} bytes as JSON. Shorten it.")


def _items_of(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def _functions_by_name(tools: list[dict[str, Any]]) -> dict[str, ToolFunction]:
    functions: dict[str, ToolFunction] = {}
    for index, tool in enumerate(tools):
        function = _parse(f"tools[{index}]", _Tool, tool).function
        if not re.fullmatch(TOOL_NAME, function.name):
            raise InputError(
                f"The tool name {function.name!r:.150} must have 1 to 128 letters, digits, "
                "underscores, hyphens or dots."
            )
        if function.name in functions:
            raise InputError(f"Two of `tools` are called {function.name!r}. Rename one.")
        if function.arguments_schema["type"] != "object":
            raise InputError(f'The `parameters` of {function.name!r} must have the type "object".')
        functions[function.name] = function
    return functions


def _chosen(tools: Mapping[str, ToolFunction], named: list[_Tool]) -> tuple[ToolFunction, ...]:
    names = dict.fromkeys(tool.function.name for tool in named)
    if not names:
        raise InputError('`tool_choice` allows no tool. List some, or make it "none".')
    for name in names:
        if name not in tools:
            raise InputError(f"`tool_choice` names {name!r:.150}, which is not among `tools`.")
    return tuple(tools[name] for name in names)


def _parse(name: str, model: type[_ModelT], value: object) -> _ModelT:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join([name, *map(str, problem["loc"])])
        raise InputError(f"`{place:.200}` is not valid: {problem['msg']}.") from None
