"""The body of a request for a response, and its fields in the terms of the text stage."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from omni_core.options.text import MAX_MESSAGES, MAX_TOOLS, TextOptions
from omni_core.server.bodies import (
    ANY_VALUE,
    NO_VALUE,
    ClosedObject,
    HarmlessValues,
    Name,
    option_field,
)
from omni_core.server.errors import ApiError
from omni_core.server.responses.items import InputItem, MessageItem
from omni_core.server.text_bodies import SHARED_FIELDS, TextBody
from omni_core.server.usage import StreamOptions

USE_PREVIOUS_RESPONSE = "Use `previous_response_id`, or send the whole conversation as `input`."

_LOGPROBS = "message.output_text.logprobs"
_Includable = Literal[
    "message.output_text.logprobs",
    # These ask for parts that are always there, or that belong to tools that cannot be given.
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]
_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]
_CHAT_SPELLINGS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
}


class NamedFunction(ClosedObject):
    """A NamedFunction picks one of the request's tools."""

    type: Literal["function"]
    name: Name

    def for_stage(self) -> dict[str, Any]:
        """Returns it in chat completions' shape."""
        fields = {"name", "description", "parameters", "strict"}
        return {"type": "function", "function": self.model_dump(include=fields)}


class ResponseTool(NamedFunction):
    """A ResponseTool is a function that the model may ask the client to run."""

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: Literal[False] | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    # A response's tools, given back whole by the SDK, have these.
    output_schema: None = Field(None, exclude=True)
    async_: None = Field(None, exclude=True)


class AllowedFunctions(ClosedObject):
    """AllowedFunctions narrows the request's tools to some of them."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction], Field(max_length=MAX_TOOLS)]

    def for_stage(self) -> dict[str, Any]:
        """Returns it in chat completions' shape."""
        tools = [tool.for_stage() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class PlainFormat(ClosedObject):
    """A PlainFormat asks for any text, or for any JSON object."""

    type: Literal["text", "json_object"]

    def for_stage(self) -> dict[str, Any]:
        """Returns it in chat completions' shape."""
        return {"type": self.type}


class SchemaFormat(ClosedObject):
    """A SchemaFormat asks for JSON that fits a schema."""

    type: Literal["json_schema"]
    name: Name = "response"
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None

    def for_stage(self) -> dict[str, Any]:
        """Returns it in chat completions' shape."""
        return {"type": self.type, "json_schema": self.model_dump(by_alias=True, exclude={"type"})}


class TextSettings(ClosedObject):
    """TextSettings say what form the answer's text takes."""

    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningSettings(ClosedObject):
    """ReasoningSettings say how much the model reasons. Its reasoning is always sent whole."""

    effort: Name | None = None
    summary: Literal["auto"] | None = None
    generate_summary: Literal["auto"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


_ToolChoice = (
    Literal["none", "auto", "required"]
    | Annotated[NamedFunction | AllowedFunctions, Field(discriminator="type")]
)


class ResponseRequest(TextBody):
    """A ResponseRequest adds to a conversation, and says how the next answer is made and sent."""

    harmless_values: ClassVar[HarmlessValues] = {
        **SHARED_FIELDS,
        **dict.fromkeys(_CHAT_SPELLINGS, NO_VALUE),
        **dict.fromkeys(("conversation", "prompt", "moderation", "image"), NO_VALUE),
        **dict.fromkeys(("background_options", "access_programs", "storage_routing"), NO_VALUE),
        "max_tool_calls": ANY_VALUE,  # It counts only the calls of hosted tools.
        "background": (False,),
        "context_management": ([],),
    }
    remedies: ClassVar[Mapping[str, str]] = {
        **{name: f"Use `{ours}`." for name, ours in _CHAT_SPELLINGS.items()},
        "conversation": USE_PREVIOUS_RESPONSE,
        "prompt": "Give the prompt's text as `instructions` or `input`.",
        "background": "Wait for the response, or stream it.",
        "context_management": 'Use `truncation: "auto"`.',
    }

    input: str | Annotated[list[InputItem], Field(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[_Includable] | None = None
    metadata: _Metadata | None = None
    stream_options: StreamOptions | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    tools: Annotated[list[ResponseTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    parallel_tool_calls: bool | None = option_field(TextOptions, "parallel_tool_calls")
    max_output_tokens: int | None = option_field(TextOptions, "max_tokens")
    top_logprobs: int | None = option_field(TextOptions, "top_logprobs")

    @field_validator("tools", "tool_choice", mode="before")
    @classmethod
    def _refuse_hosted_tools(cls, value: Any) -> Any:
        for tool in value if isinstance(value, list) else [value]:
            kind = tool.get("type") if isinstance(tool, dict) else None
            if kind not in (None, "function", "allowed_tools"):
                raise ApiError(
                    f"Tools of the type {kind!r:.80} are not available on this server. Give only "
                    "function tools, which the client runs.",
                    code="unsupported_parameter",
                    param="tools" if isinstance(value, list) else "tool_choice",
                )
        return value

    def input_items(self) -> list[InputItem]:
        """Returns the input as items, even if it came as one string."""
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input or []

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.max_output_tokens is not None:
            options["max_tokens"] = options.pop("max_output_tokens")
        if self.top_logprobs or _LOGPROBS in (self.include or ()):
            options["logprobs"] = True
        if self.tools is not None:
            options["tools"] = [tool.for_stage() for tool in self.tools]
        if choice := self.tool_choice:
            options["tool_choice"] = choice if isinstance(choice, str) else choice.for_stage()
        if self.text and self.text.format:
            options["response_format"] = self.text.format.for_stage()
        if self.reasoning and self.reasoning.effort:
            options["reasoning_effort"] = self.reasoning.effort
        return options

    def echoed_fields(self) -> dict[str, Any]:
        """Returns the fields that a response repeats from its request."""
        defaults = {
            "store": True,
            "background": False,
            "truncation": "disabled",
            "metadata": {},
            "text": {"format": {"type": "text"}},
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
        nullable = (
            *("instructions", "previous_response_id", "reasoning", "max_output_tokens"),
            *("temperature", "top_p", "top_logprobs"),
            *("user", "safety_identifier", "prompt_cache_key"),
        )
        given = self.model_dump(include={*defaults, *nullable}, by_alias=True, exclude_none=True)
        return dict.fromkeys(nullable) | defaults | given
