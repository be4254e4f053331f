"""The model's side of a session, which has one response at a time."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from omni_core.api import Audio
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError, shutting_down
from omni_core.server.realtime.conversation import Conversation, Item
from omni_core.server.realtime.events import Settings
from omni_core.server.realtime.response import Response
from omni_core.server.service import Service
from omni_core.server.voices import voice_options

_T = TypeVar("_T")


class Speaker(ABC):
    def __init__(self, service: Service, conversation: Conversation) -> None:
        self.service, self.conversation, self.wire = service, conversation, conversation.wire
        self.model = service.model(None)
        """The session sets it to the one that its client names."""
        self.response: Response | None = None
        self.failure: BaseException | None = None
        """One that the session cannot outlive."""
        self._owed: Settings | None = None
        """For a turn that ended during a response."""
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_busy(self) -> bool:
        """With something that a server that is draining should finish."""
        return self.response is not None

    @abstractmethod
    def defaults(self) -> Settings: ...

    @abstractmethod
    async def warm_up(self, is_cold: bool) -> None:
        """Returns once each stage has answered."""

    @abstractmethod
    async def checked(self, settings: Settings) -> Settings:
        """As they will apply. Raises for any that a stage would not honour."""

    @abstractmethod
    async def get_ready(self, settings: Settings, for_sound: bool) -> None:
        """Before any input."""

    @abstractmethod
    def pending(self) -> list[int]:
        """The bytes in each piece of sound that a stage has yet to take."""

    @abstractmethod
    def take_turn(self, item: Item, audio: Audio, settings: Settings) -> None: ...

    @abstractmethod
    def _begin(self, response: Response) -> None: ...

    @abstractmethod
    def _stop(self) -> None:
        """Stops the work on an answer."""

    def respond(self, settings: Settings, metadata: Mapping[str, str] | None = None) -> Response:
        if self.response:
            message = f"{self.response.id} is in progress. Wait for its end, or cancel it."
            raise ApiError(message, code="conversation_already_has_active_response")
        if self.service.draining.is_set():
            raise shutting_down()
        self.response = response = Response(self.conversation, settings, metadata, self._ended)
        self._begin(response)
        return response

    def answer_turn(self, settings: Settings) -> None:
        if self.response:
            self._owed = settings
        elif not self.service.draining.is_set():
            self._answer_turn(settings)

    def cancel(self, reason: str | None) -> None:
        self._owed = None
        self._stop()
        if self.response:
            self.response.end("cancelled", reason)

    async def close(self) -> None:
        self.cancel(None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _answer_turn(self, settings: Settings) -> None:
        self.respond(settings)

    def _ended(self) -> None:
        self.response, owed, self._owed = None, self._owed, None
        if owed:
            self.answer_turn(owed)

    def _spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def options_of(route: Route, settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if settings.max_output_tokens != "inf":
        options["max_tokens"] = settings.max_output_tokens
    if settings.speaks:
        options |= voice_options(route, settings.audio.output.voice)
    if settings.speaks and settings.audio.output.speed != 1:
        options["speed"] = settings.audio.output.speed
    return options
