"""What each of a client's events does."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable
from typing import Any

from omni_core.api import Audio
from omni_core.server.errors import ApiError, shutting_down
from omni_core.server.inputs import from_base64
from omni_core.server.realtime import events
from omni_core.server.realtime.conversation import Conversation, Item
from omni_core.server.realtime.duplex import Duplex, duplex_pool
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.realtime.listener import Listener, Started
from omni_core.server.realtime.turns import Turns
from omni_core.server.realtime.wire import MAX_EVENT, Wire, new_id
from omni_core.server.service import Service

_BUFFER = "input_audio_buffer"
_MAX_MARKS = 50_000  # Parsing holds up the loop, and its time goes by the number of values.


class Session:
    def __init__(self, service: Service, wire: Wire, model: str | None) -> None:
        self._id, self._service, self._wire = new_id("sess"), service, wire
        self._limits = service.pipeline.deployment.sessions
        self._conversation = talk = Conversation(wire)
        pool = duplex_pool(service)
        self.speaker = Duplex(service, talk, pool) if pool else Turns(service, talk)
        self.speaker.model = service.model(model)
        self._settings = self.speaker.defaults()
        longest = self._limits.max_pending_input_bytes_per_session // 2
        self._listener = Listener(FORMATS["audio/pcm"], longest, service.settings.max_audio_seconds)
        self._turn_id = new_id("item")
        self._handlers: dict[str, tuple[type[events.Event], Callable[[Any], Awaitable[None]]]] = {
            "session.update": (events.Update, self._update),
            f"{_BUFFER}.append": (events.Append, self._append),
            f"{_BUFFER}.commit": (events.Event, self._commit),
            f"{_BUFFER}.clear": (events.Event, self._clear),
            "conversation.item.create": (events.Create, self._create),
            "conversation.item.retrieve": (events.OfItem, self._retrieve),
            "conversation.item.truncate": (events.Truncate, self._truncate),
            "conversation.item.delete": (events.OfItem, self._delete),
            "response.create": (events.Respond, self._respond),
            "response.cancel": (events.Cancel, self._cancel),
        }

    def tell(self, what: str) -> None:
        own = {"id": self._id, "object": "realtime.session", "model": self.speaker.model.name}
        self._wire.send(f"session.{what}", session=self._settings.model_dump() | own)

    async def handle(self, message: str | bytes) -> None:
        """A failure is an `error` event, after which the session goes on."""
        event_id = None
        try:
            given = _parsed(message)
            event_id = own[:512] if isinstance(own := given.get("event_id"), str) else None
            if not isinstance(kind := given.get("type"), str) or kind not in self._handlers:
                known = ", ".join(self._handlers)
                problem = f"The event {kind!r:.80} is not available on this server. Send: {known}."
                raise ApiError(problem, code="unsupported_event", param="type")
            shape, handler = self._handlers[kind]
            await handler(shape.model_validate(events.merged({}, given)))
        except Exception as error:
            self._wire.complain(error, event_id)

    async def _update(self, event: events.Update) -> None:
        # A client may send back the session that it was given.
        changes = {k: own for k, own in event.session.items() if k not in ("id", "object")}
        settings = self._settings.updated(changes)
        earlier_model = self.speaker.model
        model = self._service.model(settings.model) if settings.model else earlier_model
        form = FORMATS[settings.audio.input.format.type]
        if form is not self._listener.format and self._listener.held:
            message = f"The buffer holds sound in the old format. Send {_BUFFER}.clear first."
            raise ApiError(message, param="session.audio.input.format")
        self.speaker.model = model
        try:
            self._settings, self._listener.format = await self.speaker.checked(settings), form
        except BaseException:
            self.speaker.model = earlier_model
            raise
        if isinstance(self.speaker, Duplex):
            self.speaker.adopt(self._settings)
        self.tell("updated")

    async def _append(self, event: events.Append) -> None:
        await self.speaker.get_ready(self._settings, for_sound=True)
        vad, listener = self._settings.audio.input.turn_detection, self._listener
        duplex = self.speaker if isinstance(self.speaker, Duplex) else None
        self._check_room(len(event.audio) * 3 // 4 - event.audio[-2:].count("="), not duplex)
        data, second = await from_base64(event.audio, "audio"), 1000 * listener.format.bytes_per_ms
        for start in range(0, len(data), second):
            fresh, marks = await asyncio.to_thread(listener.feed, data[start : start + second], vad)
            for mark in marks:
                if isinstance(mark, Started):
                    self._tell_speech("started", audio_start_ms=mark.ms)
                    if vad and vad.interrupt_response:
                        self.speaker.cancel("turn_detected")
                    continue
                self._tell_speech("stopped", audio_end_ms=mark.ms)
                try:
                    self._check_turn()
                    self._commit_turn(mark.audio)
                    if vad and vad.create_response:
                        self.speaker.answer_turn(self._settings)
                except ApiError as refusal:  # That turn is lost, but not the sound after it.
                    self._turn_id = new_id("item")
                    self._wire.complain(refusal, event.event_id)
            if duplex:
                duplex.hear(fresh)
                listener.forget()

    async def _commit(self, event: events.Event) -> None:
        if len(self._listener.held) < self._listener.format.width:
            message = "The input buffer is empty. Append sound first."
            raise ApiError(message, code="input_audio_buffer_commit_empty")
        self._check_turn()
        self._commit_turn(self._listener.commit())

    async def _clear(self, event: events.Event) -> None:
        self._listener.clear()
        self._turn_id = new_id("item")
        self._wire.send(f"{_BUFFER}.cleared")

    async def _create(self, event: events.Create) -> None:
        self._check_editable(event)
        item, form, audio = Item.of(event.item), self._listener.format, None
        if sound := event.item.content[0].audio:
            await self.speaker.get_ready(self._settings, for_sound=True)
            self._check_room(len(sound) * 3 // 4, False)
            if not (data := await from_base64(sound, "item.content")) or len(data) % form.width:
                raise ApiError(
                    "The `audio` must be one or more whole samples.", param="item.content"
                )
            self._check_turn()
            audio, item.text = form.audio(data), ""
        self._conversation.add(item, self._conversation.place(item, event.previous_item_id))
        if audio:
            self.speaker.take_turn(item, audio, self._settings)
        else:
            self._conversation.tell("done", item)

    async def _retrieve(self, event: events.OfItem) -> None:
        item = self._conversation.find(event.item_id)
        self._wire.send("conversation.item.retrieved", item=item.shown())

    async def _truncate(self, event: events.Truncate) -> None:
        item = self._conversation.find(event.item_id)
        if item.role != "assistant" or not item.is_sound:
            raise ApiError("Only an assistant's sound can be truncated.", param="item_id")
        if event.audio_end_ms > (length := math.ceil(item.sound_ms)):
            raise ApiError(f"Its sound ends at {length} ms. Give no more.", param="audio_end_ms")
        self._settle(item)
        item.truncate(event.audio_end_ms)
        fields = event.model_dump(exclude={"type", "event_id"})
        self._wire.send("conversation.item.truncated", **fields)

    async def _delete(self, event: events.OfItem) -> None:
        self._check_editable(event)
        self._settle(item := self._conversation.find(event.item_id))
        self._conversation.delete(item)

    async def _respond(self, event: events.Respond) -> None:
        settings, own = self._settings, event.response
        changes = own.model_dump(exclude_unset=True, exclude={"conversation", "input", "metadata"})
        await self.speaker.get_ready(settings, for_sound=False)
        if changes:
            settings = await self.speaker.checked(settings.updated(changes))
        self.speaker.respond(settings, own.metadata)

    async def _cancel(self, event: events.Cancel) -> None:
        response = self.speaker.response
        if not response or event.response_id not in (None, response.id):
            raise ApiError("No such response is in progress.", code="response_cancel_not_active")
        self.speaker.cancel("client_cancelled")

    def _settle(self, item: Item) -> None:
        if self.speaker.response and self.speaker.response.item is item:
            self.speaker.cancel("client_cancelled")

    def _tell_speech(self, what: str, **fields: int) -> None:
        self._wire.send(f"{_BUFFER}.speech_{what}", item_id=self._turn_id, **fields)

    def _commit_turn(self, audio: Audio) -> None:
        item, self._turn_id = Item("user", True, id=self._turn_id), new_id("item")
        before = self._conversation.items[-1].id if self._conversation.items else None
        self._wire.send(f"{_BUFFER}.committed", item_id=item.id, previous_item_id=before)
        self._conversation.add(item)
        self.speaker.take_turn(item, audio, self._settings)

    def _check_editable(self, event: events.Event) -> None:
        if isinstance(self.speaker, Duplex):
            message = f"A full-duplex model keeps its own memory, so takes no {event.type}."
            raise ApiError(f"{message} Send sound.", code="unsupported_event", param="type")

    def _check_room(self, size: int, joins_buffer: bool) -> None:
        held = len(self._listener.held) * joins_buffer
        # Detection ends a turn at the limit. Refusing its sound would leave the session deaf.
        turn = size if self._settings.audio.input.turn_detection else size + held
        seconds = turn / self._listener.format.bytes_per_ms / 1000
        self._service.check_limit("max_audio_seconds", seconds, "audio")
        most = self._limits.max_pending_input_bytes_per_session
        if size + held + sum(self.speaker.pending()) > most:
            raise ApiError(
                f"Over {most} bytes of sound would be waiting (`max_pending_input_bytes_per_"
                "session`). Send less at once, or commit or clear the buffer.",
                429,
                "input_audio_buffer_full",
            )

    def _check_turn(self) -> None:
        if self._service.draining.is_set():
            raise shutting_down()
        most = self._limits.max_pending_turns_per_session
        if isinstance(self.speaker, Turns) and len(self.speaker.pending()) >= most:
            raise ApiError(
                f"{most} turns are waiting to be transcribed (`max_pending_turns_per_session`). "
                "Wait for them.",
                429,
                "too_many_pending_turns",
            )


def _parsed(message: str | bytes) -> dict[str, Any]:
    if not isinstance(message, str):
        raise ApiError("An event must be a text frame. Send sound as base64, in an append.")
    if len(message) > MAX_EVENT or sum(map(message.count, ",[{")) > _MAX_MARKS:
        problem = f"An event may have {MAX_EVENT} characters, and {_MAX_MARKS} commas and brackets."
        raise ApiError(f"{problem} Send less.", 413, "request_too_large")
    try:
        if isinstance(given := json.loads(message), dict):
            return given
    except (ValueError, RecursionError):
        pass
    raise ApiError("The event is not a JSON object. Send one in each frame.", code="invalid_json")
