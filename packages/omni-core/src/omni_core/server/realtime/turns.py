"""Runs a session in turns: each is transcribed, and then the conversation is answered."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from omni_core.api import Audio, Text
from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.plugin.errors import ContextLengthError
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Ability, Route
from omni_core.server.cache_salt import salt_option
from omni_core.server.errors import ApiError, api_error
from omni_core.server.realtime.conversation import LiveConversation
from omni_core.server.realtime.events import SessionSettings, Transcription
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.realtime.history import (
    count_characters,
    essential_items,
    in_eviction_order,
    messages_of,
    newest_input,
)
from omni_core.server.realtime.items import CallItem, CallOutputItem, Item, is_output_of
from omni_core.server.realtime.response import LiveResponse
from omni_core.server.realtime.speaker import Speaker, options_of
from omni_core.server.service import Service, keeping_awake, require_room
from omni_core.server.voices import default_voice, reads_option

_TRANSCRIPTION_EVENT = "conversation.item.input_audio_transcription"
_SILENCE = Audio(sample=0, waveform=np.zeros((1, 2400), np.float32), sample_rate=24000)
_CONTEXT_SHARE = 0.75  # What the history may fill. The rest is for the next turn and its answer.
_WARM_UP_NOISE = 0.003


class TurnSpeaker(Speaker):
    """A TurnSpeaker makes one request to transcribe each turn, and one for each answer."""

    def __init__(self, service: Service, conversation: LiveConversation) -> None:
        super().__init__(service, conversation)
        self._answer_task: asyncio.Task[None] | None = None
        self._untranscribed_bytes: dict[object, int] = {}
        """The size of the audio of each unfinished transcription task."""
        self._transcription_lock = asyncio.Lock()
        """Makes the turns be transcribed one at a time, in order."""

    @property
    def _default_transcriber(self) -> Route:
        """Returns the model's transcriber, or the deployment's if the model has none."""
        return self.model.routes.get("transcription", self.service.routes.get("transcription", ()))

    @property
    def _chat_route(self) -> Route:
        return self.model.routes.get("chat", ())

    @property
    def _spoken_route(self) -> Route:
        return self.model.routes.get("spoken chat", ())

    @property
    def is_busy(self) -> bool:
        return bool(self.response or self._untranscribed_bytes)

    @property
    def warmed_stages(self) -> Route:
        return self._default_transcriber + (self._spoken_route or self._chat_route)

    def defaults(self) -> SessionSettings:
        audio_input: dict[str, object] = {}
        if self._default_transcriber:
            can_answer = bool(self._chat_route or self._spoken_route)
            audio_input = {
                "transcription": {"model": self._default_transcriber[0].config.model},
                "turn_detection": {"create_response": can_answer},
            }
        voice = default_voice(self._spoken_route) if self._spoken_route else None
        audio = {"input": audio_input, "output": {"voice": voice}}
        modalities = ["audio" if self._spoken_route else "text"]
        return SessionSettings().updated({"audio": audio, "output_modalities": modalities})

    async def warm_up(self, is_cold: bool) -> None:
        settings = self.defaults()
        if self._default_transcriber:
            # Whisper skips silence, so a cold one gets noise. For a warm one, an answer is enough.
            level = _WARM_UP_NOISE if is_cold else 0
            noise = np.random.default_rng(0).normal(0, level, _SILENCE.waveform.shape)
            sound = replace(_SILENCE, waveform=noise.astype(np.float32))
            stream = await self._prepare_transcription(sound, settings)
            await stream.result()
        if route := self._spoken_route or self._chat_route:
            options = {"max_tokens": 1} if reads_option(route, "max_tokens") else {}
            stream = await self.service.prepare(route, "Hello", seed=0, options=options)
            await stream.result()

    async def validate(self, settings: SessionSettings) -> SessionSettings:
        # Preparing a request checks it, and runs nothing.
        audio_input = settings.audio.input
        if audio_input.transcription:
            await self._prepare_transcription(_SILENCE, settings)
            route = self._requested_transcriber(audio_input.transcription)
            if route == self._default_transcriber:
                audio_input.transcription.model = self._default_transcriber[0].config.model
        vad = audio_input.turn_detection
        if self._chat_route or settings.speaks or (vad and vad.create_response):
            # A client may set `tool_choice` before it sets the tools to choose among.
            trial = settings if settings.tools else settings.updated({"tool_choice": "auto"})
            await self._prepare_answer(trial, [Item("user", is_audio=False, text="Hello")])
        return settings

    async def validate_call(self, call: CallItem, settings: SessionSettings) -> None:
        """Raises for a client's call that the model cannot read. It would fail every answer."""
        trial = settings.updated({"tools": [], "tool_choice": "auto"})
        items = [Item("user", is_audio=False, text="Hello"), call, CallOutputItem(call=call)]
        with suppress(_TooLongError):  # Then it is dropped like any item that leaves no room.
            await self._prepare_answer(trial, items)

    async def get_ready(self, settings: SessionSettings, for_audio: bool) -> None:
        if for_audio:
            self.service.require("transcription")
        else:
            ability: Ability = "spoken chat" if settings.speaks else "chat"
            self.service.require(ability, model=self.model.name)

    def check_can_hear(self, settings: SessionSettings) -> None:
        """Raises while the transcriber is asleep, so that the input buffer keeps its audio."""
        for pool in self._transcriber_of(settings):
            pool.gate.check()

    def pending_bytes(self) -> list[int]:
        return list(self._untranscribed_bytes.values())

    def take_turn(self, item: Item, audio: Audio, settings: SessionSettings) -> None:
        item.transcription_task = task = self._spawn(self._transcribe(item, audio, settings))
        width = FORMATS[settings.audio.input.format.type].width
        self._untranscribed_bytes[task] = audio.waveform.size * width
        task.add_done_callback(self._untranscribed_bytes.pop)

    def _start_answer(self, response: LiveResponse) -> None:
        self._answer_task = self._spawn(self._answer(response, list(response.earlier_items)))

    def _stop_answer(self) -> None:
        if self._answer_task:
            self._answer_task.cancel()

    def _requested_transcriber(self, requested: Transcription) -> Route:
        """Returns the named transcriber's route, or the default one.

        Clients name OpenAI's models here by default, so an unknown name is no error.
        """
        self.service.require("transcription")
        named = self.service.models.get(requested.model or "")
        if named is None or requested.model == self._default_transcriber[0].config.model:
            return self._default_transcriber
        return named.routes.get("transcription", self._default_transcriber)

    def _transcriber_of(self, settings: SessionSettings) -> Route:
        return self._requested_transcriber(settings.audio.input.transcription or Transcription())

    async def _prepare_transcription(
        self, audio: Audio, settings: SessionSettings
    ) -> AsyncRequestStream:
        requested = settings.audio.input.transcription or Transcription()
        route = require_room(self._requested_transcriber(requested))
        options: dict[str, object] = {"language": requested.language or None}
        if reads_option(route, "timestamps"):
            options["timestamps"] = False  # Timing the words would only delay the answer.
        return await self.service.prepare(
            route, requested.prompt or None, input=audio, options=options
        )

    async def _transcribe(
        self, item: Item, audio: Audio, settings: SessionSettings
    ) -> ApiError | None:
        """Fills in an item's text from its audio, and returns the error if that fails."""

        def announce(event: str, **fields: object) -> None:
            if settings.audio.input.transcription or event == "failed":
                self.socket.send(
                    f"{_TRANSCRIPTION_EVENT}.{event}", item_id=item.id, content_index=0, **fields
                )

        failure = None
        try:
            with keeping_awake(self._transcriber_of(settings)):
                async with self._transcription_lock:
                    with await self._prepare_transcription(audio, settings) as stream:
                        async for chunk in stream:
                            if isinstance(chunk, Text) and chunk.text:
                                item.text += chunk.text
                                announce("delta", delta=chunk.text)
        except Exception as error:
            failure = api_error(error)
            # A copy has no traceback, which would keep the audio in memory.
            failure = ApiError(str(failure), failure.status, failure.code)
            announce("failed", error=failure.body()["error"])
        else:
            usage = {"type": "duration", "seconds": audio.waveform.size / audio.sample_rate}
            announce("completed", transcript=item.text, usage=usage)
        self.conversation.announce("done", item)
        return failure

    async def _answer(self, response: LiveResponse, items: list[Item]) -> None:
        try:
            # The turn has been accepted, so a sleep must wait for its answer too.
            with keeping_awake(
                self._spoken_route if response.settings.speaks else self._chat_route
            ):
                await self._answer_when_heard(response, items)
            await response.complete()
        except Exception as error:
            response.fail(error)

    async def _answer_when_heard(self, response: LiveResponse, items: list[Item]) -> None:
        tasks = [item.transcription_task for item in items if item.transcription_task]
        if tasks:
            await asyncio.wait(tasks)
        items = [item for item in items if item in self.conversation.items]
        last_task = items[-1].transcription_task if items else None
        failure = last_task.result() if last_task else None
        if failure:
            raise failure
        # Audio with no words gets an empty answer, unless an earlier question is unanswered.
        roles = [item.role for item in items if not item.is_blank]
        has_open_question = roles[-1:] in (["user"], ["tool"])
        if not last_task or has_open_question:
            with await self._prepare_within_context(response.settings, items) as stream:
                async for chunk in stream:
                    await response.add(chunk)
            self._make_room(response, items)

    async def _prepare_answer(
        self, settings: SessionSettings, items: Sequence[Item]
    ) -> AsyncRequestStream:
        route = self.service.route("spoken chat" if settings.speaks else "chat", self.model.name)
        messages = messages_of(settings.instructions, items)
        options = options_of(route, settings) | salt_option(route, self.conversation.id)
        if not messages:
            raise ApiError("There is nothing to answer. Add an item, or give `instructions`.")
        if any(_length_of(message) > MAX_TEXT_LENGTH for message in messages):
            raise _TooLongError(f"A turn has over {MAX_TEXT_LENGTH} characters. Shorten it.")
        if reads_option(route, "messages"):
            prompt = None
            options["messages"] = messages
        elif any(message["role"] == "system" for message in messages):
            raise ApiError("This model takes no `instructions` or system message. Leave it out.")
        elif any(message["role"] == "tool" for message in messages):
            raise ApiError("This model takes no `function_call_output`. Delete that item.")
        else:
            prompt = messages[-1]["content"]
        try:
            return await self.service.prepare(route, prompt, options=options)
        except ContextLengthError as error:
            raise _TooLongError(str(error)) from None

    async def _prepare_within_context(
        self, settings: SessionSettings, items: list[Item]
    ) -> AsyncRequestStream:
        """Prepares an answer, after evicting the oldest of `items` until the rest fit."""
        try:
            return await self._prepare_answer(settings, items)
        except _TooLongError:
            essential = essential_items(items)
            try:
                await self._prepare_answer(settings, essential)
            except _TooLongError:  # It alone is at fault, and would fail every later turn too.
                for item in newest_input(items):
                    self.conversation.delete(item)
                raise
        self._evict(items, essential, count_characters(items) * _CONTEXT_SHARE)
        return await self._prepare_within_context(settings, items)

    def _make_room(self, response: LiveResponse, items: list[Item]) -> None:
        """Evicts old items once the context is nearly full, so that the next answer has room."""
        if not self._chat_route:
            return
        max_model_len = self._chat_route[-1].info.effective.get("max_model_len")
        used = response.prompt_tokens + response.output_tokens
        if max_model_len and used > max_model_len * _CONTEXT_SHARE:
            settings = response.settings
            total = count_characters([*items, *response.items]) + len(settings.instructions)
            total += sum(len(tool.model_dump_json()) for tool in settings.tools)
            excess = total * (1 - max_model_len / 2 / used)  # The characters past half the context.
            kept = [item for item in items if item.role == "system"] + essential_items(items)
            self._evict(items, kept, count_characters(items) - excess)

    def _evict(self, items: list[Item], kept: Sequence[Item], max_characters: float) -> None:
        """Deletes items down to `max_characters`, and leaves no answer without its question."""
        has_question = False  # Whether the question before this item is still there.
        for item in in_eviction_order(items):
            is_stranded = item.role in ("assistant", "tool") and not has_question
            if count_characters(items) <= max_characters and not is_stranded:
                break
            if item.role == "user":
                has_question = item in kept
            if item not in kept:
                items[:] = [
                    other for other in items if other is not item and not is_output_of(other, item)
                ]
                self.conversation.delete(item)


def _length_of(message: dict[str, Any]) -> int:
    """Returns the number of characters in a message's text and in its calls' arguments."""
    arguments = (call["function"]["arguments"] for call in message.get("tool_calls", ()))
    return len(message["content"] or "") + sum(map(len, arguments))


class _TooLongError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(message, code="context_length_exceeded")
