"""Carries out each event that a client sends in a session."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from omni_core.api import Audio, Notice
from omni_core.server.errors import ApiError, shutting_down
from omni_core.server.inputs import from_base64
from omni_core.server.notices import notices_field
from omni_core.server.realtime import events
from omni_core.server.realtime.conversation import LiveConversation
from omni_core.server.realtime.duplex import DuplexSpeaker, duplex_pool
from omni_core.server.realtime.event_socket import MAX_EVENT, EventSocket, new_id
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.realtime.input_buffer import InputBuffer, SpeechStarted, SpeechStopped
from omni_core.server.realtime.items import CallItem, Item
from omni_core.server.realtime.semantic_vad import replace_semantic_vad
from omni_core.server.realtime.turns import TurnSpeaker
from omni_core.server.service import Service

_BUFFER = "input_audio_buffer"
_MAX_JSON_MARKS = 50_000  # Parsing holds up the loop, and its time goes by the number of values.

_Handler = Callable[[Any], Awaitable[None]]


class LiveSession:
    """A LiveSession holds one client's settings, input buffer and conversation."""

    def __init__(self, service: Service, socket: EventSocket, model: str | None) -> None:
        self._id = new_id("sess")
        self._service = service
        self._socket = socket
        self._limits = service.pipeline.deployment.sessions
        self._conversation = LiveConversation(socket)
        self.speaker: DuplexSpeaker | TurnSpeaker
        if pool := duplex_pool(service):
            self.speaker = DuplexSpeaker(service, self._conversation, pool)
        else:
            self.speaker = TurnSpeaker(service, self._conversation)
        self.speaker.model = service.model(model, "chat")
        self._settings = self.speaker.defaults()
        max_turn_bytes = self._limits.max_pending_input_bytes_per_session // 2
        self._buffer = InputBuffer(
            FORMATS["audio/pcm"], max_turn_bytes, service.settings.max_audio_seconds
        )
        self._turn_id = new_id("item")
        """The id that the buffer's audio will have as an item, which speech events already give."""
        self._handlers: dict[str, tuple[type[events.ClientEvent], _Handler]] = {
            "session.update": (events.SessionUpdate, self._update),
            f"{_BUFFER}.append": (events.AudioAppend, self._append),
            f"{_BUFFER}.commit": (events.ClientEvent, self._commit),
            f"{_BUFFER}.clear": (events.ClientEvent, self._clear),
            "conversation.item.create": (events.ItemCreate, self._create_item),
            "conversation.item.retrieve": (events.ItemEvent, self._retrieve_item),
            "conversation.item.truncate": (events.ItemTruncate, self._truncate_item),
            "conversation.item.delete": (events.ItemEvent, self._delete_item),
            "response.create": (events.ResponseCreate, self._respond),
            "response.cancel": (events.ResponseCancel, self._cancel),
        }

    def announce(self, change: str, notices: Sequence[Notice] = ()) -> None:
        """Sends `session.<change>`, with the settings in force."""
        identity = {"id": self._id, "object": "realtime.session", "model": self.speaker.model.name}
        session = self._settings.model_dump() | identity | notices_field(notices)
        self._socket.send(f"session.{change}", session=session)

    async def handle(self, message: str | bytes) -> None:
        """Carries out one event. A failure is sent as an `error` event, and the session goes on."""
        event_id = None
        try:
            fields = _parse_event(message)
            if isinstance(fields.get("event_id"), str):
                event_id = fields["event_id"][: events.MAX_EVENT_ID]
            name = fields.get("type")
            if not isinstance(name, str) or name not in self._handlers:
                known = ", ".join(self._handlers)
                problem = f"The event {name!r:.80} is not available on this server. Send: {known}."
                raise ApiError(problem, code="unsupported_event", param="type")
            event_class, handler = self._handlers[name]
            without_nulls = events.merged({}, fields)
            await handler(event_class.model_validate(without_nulls))
        except Exception as error:
            self._socket.send_error(error, event_id)

    async def _update(self, event: events.SessionUpdate) -> None:
        read_only = ("id", "object", "notices")  # A client may send back what it was given.
        changes = {key: value for key, value in event.session.items() if key not in read_only}
        changes, notices = replace_semantic_vad(changes)
        settings = self._settings.updated(changes)
        earlier_model = self.speaker.model
        model = self._service.model(settings.model) if settings.model else earlier_model
        wire_format = FORMATS[settings.audio.input.format.type]
        if wire_format is not self._buffer.format and self._buffer.data:
            message = f"The buffer holds sound in the old format. Send {_BUFFER}.clear first."
            raise ApiError(message, param="session.audio.input.format")
        self.speaker.model = model
        try:
            self._settings = await self.speaker.validate(settings)
            self._buffer.format = wire_format
        except BaseException:
            self.speaker.model = earlier_model
            raise
        if isinstance(self.speaker, DuplexSpeaker):
            self.speaker.apply_settings(self._settings)
        self.announce("updated", notices)

    async def _append(self, event: events.AudioAppend) -> None:
        await self.speaker.get_ready(self._settings, for_audio=True)
        vad = self._settings.audio.input.turn_detection
        decoded_size = len(event.audio) * 3 // 4 - event.audio[-2:].count("=")
        self._check_room_for_audio(decoded_size, joins_buffer=isinstance(self.speaker, TurnSpeaker))
        data = await from_base64(event.audio, "audio")
        bytes_per_second = 1000 * self._buffer.format.bytes_per_ms
        for start in range(0, len(data), bytes_per_second):
            piece = data[start : start + bytes_per_second]
            new_audio, marks = await asyncio.to_thread(self._buffer.feed, piece, vad)
            for mark in marks:
                if isinstance(mark, SpeechStarted):
                    self._on_speech_started(mark)
                else:
                    self._on_speech_stopped(mark, event.event_id)
            if isinstance(self.speaker, DuplexSpeaker):
                self.speaker.hear(new_audio)
                self._buffer.trim()

    def _on_speech_started(self, mark: SpeechStarted) -> None:
        self._announce_speech("started", audio_start_ms=mark.ms)
        vad = self._settings.audio.input.turn_detection
        if vad and vad.interrupt_response:
            self.speaker.cancel("turn_detected")

    def _on_speech_stopped(self, mark: SpeechStopped, event_id: str | None) -> None:
        self._announce_speech("stopped", audio_end_ms=mark.ms)
        vad = self._settings.audio.input.turn_detection
        try:
            self._check_room_for_turn()
            self._commit_turn(mark.audio)
            if vad and vad.create_response:
                self.speaker.answer_turn(self._settings)
        except ApiError as refusal:  # That turn is lost, but not the audio after it.
            self._turn_id = new_id("item")
            self._socket.send_error(refusal, event_id)

    async def _commit(self, event: events.ClientEvent) -> None:
        if len(self._buffer.data) < self._buffer.format.width:
            message = "The input buffer is empty. Append sound first."
            raise ApiError(message, code="input_audio_buffer_commit_empty")
        self._check_room_for_turn()
        self._commit_turn(self._buffer.commit())

    async def _clear(self, event: events.ClientEvent) -> None:
        self._buffer.clear()
        self._turn_id = new_id("item")
        self._socket.send(f"{_BUFFER}.cleared")

    async def _create_item(self, event: events.ItemCreate) -> None:
        self._check_editable(event)
        item = self._conversation.item_from(event.item)
        if isinstance(item, CallItem) and isinstance(self.speaker, TurnSpeaker):
            await self.speaker.validate_call(item, self._settings)
        audio = None
        if isinstance(event.item, events.ItemMessage) and (encoded := event.item.content[0].audio):
            audio = await self._decode_turn(encoded)
            item.text = ""  # Its transcription will fill this in.
        self._conversation.add(item, self._conversation.index_for(item, event.previous_item_id))
        if audio:
            self.speaker.take_turn(item, audio, self._settings)
        else:
            self._conversation.announce("done", item)

    async def _decode_turn(self, encoded: str) -> Audio:
        """Returns the base64 audio of a client's item, if there is room for another turn."""
        wire_format = self._buffer.format
        await self.speaker.get_ready(self._settings, for_audio=True)
        self._check_room_for_audio(len(encoded) * 3 // 4, joins_buffer=False)
        data = await from_base64(encoded, "item.content")
        if not data or len(data) % wire_format.width:
            raise ApiError("The `audio` must be one or more whole samples.", param="item.content")
        self._check_room_for_turn()
        return wire_format.audio(data)

    async def _retrieve_item(self, event: events.ItemEvent) -> None:
        item = self._conversation.find(event.item_id)
        self._socket.send("conversation.item.retrieved", item=item.to_json())

    async def _truncate_item(self, event: events.ItemTruncate) -> None:
        item = self._conversation.find(event.item_id)
        if item.role != "assistant" or not item.is_audio:
            raise ApiError("Only an assistant's sound can be truncated.", param="item_id")
        length = math.ceil(item.audio_ms)
        if event.audio_end_ms > length:
            raise ApiError(f"Its sound ends at {length} ms. Give no more.", param="audio_end_ms")
        self._cancel_response_of(item)
        item.truncate(event.audio_end_ms)
        fields = event.model_dump(exclude={"type", "event_id"})
        self._socket.send("conversation.item.truncated", **fields)

    async def _delete_item(self, event: events.ItemEvent) -> None:
        self._check_editable(event)
        if self._conversation.was_deleted_with_call(event.item_id):
            return  # The client deletes the pair one by one, and has been told of both already.
        item = self._conversation.find(event.item_id)
        self._cancel_response_of(item)
        self._conversation.delete(item)

    async def _respond(self, event: events.ResponseCreate) -> None:
        settings = self._settings
        changes = event.response.model_dump(
            exclude_unset=True, exclude={"conversation", "input", "metadata"}
        )
        await self.speaker.get_ready(settings, for_audio=False)
        if changes:
            settings = await self.speaker.validate(settings.updated(changes))
        self.speaker.respond(settings, event.response.metadata)

    async def _cancel(self, event: events.ResponseCancel) -> None:
        response = self.speaker.response
        if not response or event.response_id not in (None, response.id):
            # LiveKit knows this harmless race by the first two words.
            message = "Cancellation failed. No such response is in progress."
            raise ApiError(message, code="response_cancel_not_active")
        self.speaker.cancel("client_cancelled")

    def _cancel_response_of(self, item: Item) -> None:
        if self.speaker.response and item in self.speaker.response.items:
            self.speaker.cancel("client_cancelled")

    def _announce_speech(self, change: str, **fields: int) -> None:
        self._socket.send(f"{_BUFFER}.speech_{change}", item_id=self._turn_id, **fields)

    def _commit_turn(self, audio: Audio) -> None:
        item = Item("user", is_audio=True, id=self._turn_id)
        self._turn_id = new_id("item")
        previous = self._conversation.items[-1].id if self._conversation.items else None
        self._socket.send(f"{_BUFFER}.committed", item_id=item.id, previous_item_id=previous)
        self._conversation.add(item)
        self.speaker.take_turn(item, audio, self._settings)

    def _check_editable(self, event: events.ClientEvent) -> None:
        if isinstance(self.speaker, DuplexSpeaker):
            message = f"A full-duplex model keeps its own memory, so takes no {event.type}."
            raise ApiError(f"{message} Send sound.", code="unsupported_event", param="type")

    def _check_room_for_audio(self, size: int, joins_buffer: bool) -> None:
        """Refuses `size` more bytes of audio if the turn or the backlog would pass its limit."""
        buffered = len(self._buffer.data) if joins_buffer else 0
        # Turn detection cuts a long turn by itself, so then the buffer does not count. Refusing
        # all further audio would leave the session deaf.
        turn_bytes = size if self._settings.audio.input.turn_detection else size + buffered
        seconds = turn_bytes / self._buffer.format.bytes_per_ms / 1000
        self._service.check_limit("max_audio_seconds", seconds, "audio")
        limit = self._limits.max_pending_input_bytes_per_session
        if size + buffered + sum(self.speaker.pending_bytes()) > limit:
            raise ApiError(
                f"Over {limit} bytes of sound would be waiting (`max_pending_input_bytes_per_"
                "session`). Send less at once, or commit or clear the buffer.",
                429,
                "input_audio_buffer_full",
            )

    def _check_room_for_turn(self) -> None:
        """Refuses another turn while the server drains or sleeps, or too many are waiting."""
        if self._service.draining.is_set():
            raise shutting_down()
        if isinstance(self.speaker, TurnSpeaker):
            self.speaker.check_can_hear(self._settings)
        limit = self._limits.max_pending_turns_per_session
        if isinstance(self.speaker, TurnSpeaker) and len(self.speaker.pending_bytes()) >= limit:
            raise ApiError(
                f"{limit} turns are waiting to be transcribed (`max_pending_turns_per_session`). "
                "Wait for them.",
                429,
                "too_many_pending_turns",
            )


def _parse_event(message: str | bytes) -> dict[str, Any]:
    if not isinstance(message, str):
        raise ApiError("An event must be a text frame. Send sound as base64, in an append.")
    if len(message) > MAX_EVENT or sum(map(message.count, ",[{")) > _MAX_JSON_MARKS:
        problem = (
            f"An event may have {MAX_EVENT} characters, and {_MAX_JSON_MARKS} commas and brackets."
        )
        raise ApiError(f"{problem} Send less.", 413, "request_too_large")
    try:
        fields = json.loads(message)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        problem = "The event is not a JSON object. Send one in each frame."
        raise ApiError(problem, code="invalid_json")
    return fields
