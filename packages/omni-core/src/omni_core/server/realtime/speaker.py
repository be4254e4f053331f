"""Defines the model's side of a session, which gives one response at a time."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from omni_core.api import Audio
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError, shutting_down
from omni_core.server.realtime.conversation import LiveConversation
from omni_core.server.realtime.events import LiveToolChoice, SessionSettings
from omni_core.server.realtime.items import Item
from omni_core.server.realtime.response import LiveResponse
from omni_core.server.service import Service
from omni_core.server.voices import voice_options

_T = TypeVar("_T")


class Speaker(ABC):
    """A Speaker answers a session's turns. Subclasses say how the stages are run."""

    def __init__(self, service: Service, conversation: LiveConversation) -> None:
        self.service = service
        self.conversation = conversation
        self.socket = conversation.socket
        self.model = service.model(None)
        """The served model that answers. It is the default one until the client names another."""
        self.response: LiveResponse | None = None
        self.failure: BaseException | None = None
        """An error that ends the whole session."""
        self._deferred_turn: SessionSettings | None = None
        """The settings for answering a turn that ended during a response."""
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_busy(self) -> bool:
        """Says whether it has work that a draining server should finish."""
        return self.response is not None

    @property
    @abstractmethod
    def warmed_stages(self) -> Route:
        """Returns the stages that `warm_up` runs."""

    @abstractmethod
    def defaults(self) -> SessionSettings:
        """Returns the settings that a session starts with."""

    @abstractmethod
    async def warm_up(self, is_cold: bool) -> None:
        """Sends a small request through each stage. `is_cold` says that one may never have run."""

    @abstractmethod
    async def validate(self, settings: SessionSettings) -> SessionSettings:
        """Returns the settings as they will apply. Raises for any that a stage would not honour."""

    @abstractmethod
    async def get_ready(self, settings: SessionSettings, for_audio: bool) -> None:
        """Prepares for audio or for a response, and raises if the pipeline cannot serve it."""

    @abstractmethod
    def pending_bytes(self) -> list[int]:
        """Returns the size of each piece of audio that a stage has yet to take."""

    @abstractmethod
    def take_turn(self, item: Item, audio: Audio, settings: SessionSettings) -> None:
        """Takes the audio of a turn that has just been added to the conversation."""

    @abstractmethod
    def _start_answer(self, response: LiveResponse) -> None:
        """Starts the work on an answer."""

    @abstractmethod
    def _stop_answer(self) -> None:
        """Stops the work on an answer."""

    def respond(
        self, settings: SessionSettings, metadata: Mapping[str, str] | None = None
    ) -> LiveResponse:
        """Starts a response, and raises if one is in progress or the server is draining."""
        if self.response:
            message = f"{self.response.id} is in progress. Wait for its end, or cancel it."
            raise ApiError(message, code="conversation_already_has_active_response")
        if self.service.draining.is_set():
            raise shutting_down()
        response = LiveResponse(self.conversation, settings, metadata, self._on_response_end)
        self.response = response
        self._start_answer(response)
        return response

    def answer_turn(self, settings: SessionSettings) -> None:
        """Answers a turn that has ended: now, or after the response in progress."""
        if self.response:
            self._deferred_turn = settings
        elif not self.service.draining.is_set():
            self._answer_turn_now(settings)

    def cancel(self, reason: str | None) -> None:
        """Cancels the response in progress, and any that was to follow it."""
        self._deferred_turn = None
        self._stop_answer()
        if self.response:
            self.response.end("cancelled", reason)

    async def close(self) -> None:
        """Cancels all its work, and waits until that has stopped."""
        self.cancel(None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _answer_turn_now(self, settings: SessionSettings) -> None:
        """Has the model answer a turn, while no response is in progress."""
        self.respond(settings)

    def _on_response_end(self) -> None:
        self.response = None
        deferred, self._deferred_turn = self._deferred_turn, None
        if deferred:
            self.answer_turn(deferred)

    def _spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def options_of(route: Route, settings: SessionSettings) -> dict[str, Any]:
    """Returns the request options that carry out a session's settings on this route."""
    options: dict[str, Any] = {}
    if settings.max_output_tokens != "inf":
        options["max_tokens"] = settings.max_output_tokens
    if settings.speaks:
        options |= voice_options(route, settings.audio.output.voice)
    if settings.speaks and settings.audio.output.speed != 1:
        options["speed"] = settings.audio.output.speed
    if settings.reasoning and settings.reasoning.effort:
        options["reasoning_effort"] = settings.reasoning.effort
    return options | _tool_options(settings)


def _tool_options(settings: SessionSettings) -> dict[str, Any]:
    """Returns the session's tools and its choice among them, in the shapes of chat completions."""
    choice = settings.tool_choice
    if not settings.tools and choice in ("auto", "none"):
        return {}
    functions = [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in settings.tools]
    options: dict[str, Any] = {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": choice,
        "parallel_tool_calls": settings.parallel_tool_calls,
    }
    if isinstance(choice, LiveToolChoice):
        options["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    return options
