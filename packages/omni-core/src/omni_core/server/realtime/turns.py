"""A pipeline that takes turns: each one is transcribed, and then the conversation is answered."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from omni_core.api import Audio, Text
from omni_core.options.checks import MAX_PROMPT
from omni_core.plugin.errors import ContextLengthError
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.server.abilities import Ability, Route
from omni_core.server.cache_salt import salted
from omni_core.server.errors import ApiError, api_error
from omni_core.server.realtime.conversation import (
    Conversation,
    Item,
    characters,
    messages_of,
    oldest_first,
)
from omni_core.server.realtime.events import Settings, Transcription
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.realtime.response import Response
from omni_core.server.realtime.speaker import Speaker, options_of
from omni_core.server.service import Service, with_room
from omni_core.server.voices import default_voice, reads

_HEARD = "conversation.item.input_audio_transcription"
_HUSH = Audio(sample=0, waveform=np.zeros((1, 2400), np.float32), sample_rate=24000)
_FULL = 0.75  # Of the context. The rest is for the next turn and its answer.


class Turns(Speaker):
    def __init__(self, service: Service, conversation: Conversation) -> None:
        super().__init__(service, conversation)
        self._answering: asyncio.Task[None] | None = None
        self._unheard: dict[object, int] = {}
        self._in_order = asyncio.Lock()

    @property
    def _ears(self) -> Route:
        """A model with no transcriber of its own uses the deployment's."""
        return self.model.routes.get("transcription", self.service.routes.get("transcription", ()))

    @property
    def _chat(self) -> Route:
        return self.model.routes.get("chat", ())

    @property
    def _spoken(self) -> Route:
        return self.model.routes.get("spoken chat", ())

    @property
    def is_busy(self) -> bool:
        return bool(self.response or self._unheard)

    def defaults(self) -> Settings:
        heard = {
            "transcription": {"model": self._ears[0].config.model if self._ears else None},
            "turn_detection": {"create_response": bool(self._chat or self._spoken)},
        }
        voice = default_voice(self._spoken) if self._spoken else None
        audio = {"input": heard if self._ears else {}, "output": {"voice": voice}}
        modalities = ["audio" if self._spoken else "text"]
        return Settings().updated({"audio": audio, "output_modalities": modalities})

    async def warm_up(self, is_cold: bool) -> None:
        settings = self.defaults()
        if self._ears:
            # Whisper skips silence, which is enough once it has run.
            hiss = np.random.default_rng(0).normal(0, 0.003 * is_cold, _HUSH.waveform.shape)
            sound = replace(_HUSH, waveform=hiss.astype(np.float32))
            await (await self._transcription(sound, settings)).result()
        if route := self._spoken or self._chat:
            options = {"max_tokens": 1} if reads(route, "max_tokens") else {}
            await (await self.service.prepare(route, "Hello", seed=0, options=options)).result()

    async def checked(self, settings: Settings) -> Settings:
        heard = settings.audio.input
        if heard.transcription:
            await self._transcription(_HUSH, settings)
            if self._transcriber(heard.transcription) == self._ears:
                heard.transcription.model = self._ears[0].config.model
        answers = heard.turn_detection and heard.turn_detection.create_response
        if self._chat or settings.speaks or answers:
            await self._answer_to(settings, [Item("user", False, "Hello")])
        return settings

    async def get_ready(self, settings: Settings, for_sound: bool) -> None:
        if for_sound:
            self.service.require("transcription")
        else:
            ability: Ability = "spoken chat" if settings.speaks else "chat"
            self.service.require(ability, model=self.model.name)

    def pending(self) -> list[int]:
        return list(self._unheard.values())

    def take_turn(self, item: Item, audio: Audio, settings: Settings) -> None:
        item.hearing = task = self._spawn(self._transcribe(item, audio, settings))
        width = FORMATS[settings.audio.input.format.type].width
        self._unheard[task] = audio.waveform.size * width
        task.add_done_callback(self._unheard.pop)

    def _begin(self, response: Response) -> None:
        items = [item for item in self.conversation.items if item is not response.item]
        self._answering = self._spawn(self._answer(response, items))

    def _stop(self) -> None:
        if self._answering:
            self._answering.cancel()

    def _transcriber(self, asked: Transcription) -> Route:
        """Clients name OpenAI's models here by default, so an unknown name is no error."""
        self.service.require("transcription")
        named = self.service.models.get(asked.model or "")
        if named is None or asked.model == self._ears[0].config.model:
            return self._ears
        return named.routes.get("transcription", self._ears)

    async def _transcription(self, audio: Audio, settings: Settings) -> AsyncRequestStream:
        own = settings.audio.input.transcription or Transcription()
        route, options = with_room(self._transcriber(own)), {"language": own.language or None}
        return await self.service.prepare(route, own.prompt or None, input=audio, options=options)

    async def _transcribe(self, item: Item, audio: Audio, settings: Settings) -> ApiError | None:
        def tell(what: str, **fields: object) -> None:
            if settings.audio.input.transcription or what == "failed":
                self.wire.send(f"{_HEARD}.{what}", item_id=item.id, content_index=0, **fields)

        failure = None
        try:
            async with self._in_order:
                with await self._transcription(audio, settings) as flight:
                    async for chunk in flight:
                        if isinstance(chunk, Text) and chunk.text:
                            item.text += chunk.text
                            tell("delta", delta=chunk.text)
        except Exception as error:
            failure = api_error(error)
            failure = ApiError(str(failure), failure.status, failure.code)  # It holds no sound.
            tell("failed", error=failure.body()["error"])
        else:
            usage = {"type": "duration", "seconds": audio.waveform.size / audio.sample_rate}
            tell("completed", transcript=item.text, usage=usage)
        self.conversation.tell("done", item)
        return failure

    async def _answer(self, response: Response, items: list[Item]) -> None:
        try:
            if hearings := [item.hearing for item in items if item.hearing]:
                await asyncio.wait(hearings)
            items = [item for item in items if item in self.conversation.items]
            last = items[-1].hearing if items else None
            if last and (failure := last.result()):
                raise failure
            # A sound with no words gets an empty answer, unless a question before it has none.
            if not last or [item.role for item in items if item.text.strip()][-1:] == ["user"]:
                with await self._fitted(response.settings, items) as flight:
                    async for chunk in flight:
                        await response.add(chunk)
                self._make_room(response, items)
            await response.complete()
        except Exception as error:
            response.fail(error)

    def _route(self, settings: Settings) -> Route:
        return self.service.route("spoken chat" if settings.speaks else "chat", self.model.name)

    async def _answer_to(self, settings: Settings, items: Sequence[Item]) -> AsyncRequestStream:
        route, messages = self._route(settings), messages_of(settings.instructions, items)
        options = options_of(route, settings) | salted(route, self.conversation.id)
        if not messages:
            raise ApiError("There is nothing to answer. Add an item, or give `instructions`.")
        if any(len(message["content"]) > MAX_PROMPT for message in messages):
            raise _TooLongError(f"A turn has over {MAX_PROMPT} characters. Shorten it.")
        if reads(route, "messages"):
            prompt, options["messages"] = None, messages
        elif any(message["role"] == "system" for message in messages):
            raise ApiError("This model takes no `instructions` or system message. Leave it out.")
        else:
            prompt = messages[-1]["content"]
        try:
            return await self.service.prepare(route, prompt, options=options)
        except ContextLengthError as error:
            raise _TooLongError(str(error)) from None

    async def _fitted(self, settings: Settings, items: list[Item]) -> AsyncRequestStream:
        """Drops the oldest items, from the list too, until the rest fit in the context."""
        try:
            return await self._answer_to(settings, items)
        except _TooLongError:
            latest = [item for item in items if item.text.strip()][-1:]
            try:
                await self._answer_to(settings, latest)
            except _TooLongError:  # It alone is at fault, and would fail every later turn too.
                for item in latest:
                    self.conversation.delete(item)
                raise
        self._drop(items, latest, characters(items) * _FULL)
        return await self._fitted(settings, items)

    def _make_room(self, response: Response, items: list[Item]) -> None:
        """A prompt that only just fits would leave none for its answer."""
        longest = self._chat and self._chat[-1].info.effective.get("max_model_len")
        used = response.prompt_tokens + response.tokens
        if longest and used > longest * _FULL:
            total = characters([*items, response.item]) + len(response.settings.instructions)
            excess = total * (1 - longest / 2 / used)
            kept = [item for item in items if item.role == "system"] + items[-1:]
            self._drop(items, kept, characters(items) - excess)

    def _drop(self, items: list[Item], kept: Sequence[Item], most: float) -> None:
        """Down to `most` characters, and leaving no answer without its question."""
        for item in oldest_first(own for own in items if own not in kept):
            if characters(items) <= most and item.role != "assistant":
                break
            items.remove(item)
            self.conversation.delete(item)


class _TooLongError(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(message, code="context_length_exceeded")
