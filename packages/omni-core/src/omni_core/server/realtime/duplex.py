"""A full-duplex stage hears the whole session in one request, and speaks when it chooses.

It advances only on sound, so while an answer is due and the client sends none, it is given silence.
"""

import asyncio
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from omni_core.api import Audio, Chunk, OmniError, Request, Text
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.runtime.executors.base import CancelledError
from omni_core.runtime.pipe import Pipe
from omni_core.runtime.pool import Pool
from omni_core.server.errors import ApiError
from omni_core.server.realtime.conversation import Conversation, Item, messages_of
from omni_core.server.realtime.events import Settings
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.realtime.response import Response
from omni_core.server.realtime.speaker import Speaker, options_of
from omni_core.server.service import Service
from omni_core.server.voices import default_voice

PACE_SECONDS = 1.0
"""Between one second of silence and the next."""
_POLL_SECONDS = 0.02
_LEAST_BYTES = 1024  # What a piece of sound is counted as, however short.
_ALOUD = {"output_modalities": ["audio"]}
_CANCEL = Text(sample=0, text="", finish_reason="cancelled")


def duplex_pool(service: Service) -> Pool | None:
    return next((pool for pool in service.pipeline.pools.values() if pool.info.full_duplex), None)


class Duplex(Speaker):
    def __init__(self, service: Service, conversation: Conversation, pool: Pool) -> None:
        super().__init__(service, conversation)
        self._pool, self._feed = pool, _new_feed()
        self._settings, self._has_started = self.defaults(), False
        self._format = FORMATS["audio/pcm"]
        self._filling: asyncio.Task[None] | None = None
        self._silence, self._due = Chunk(), 0.0
        self._unconfirmed = 0
        """Cancellations. Until the stage has confirmed them, what it says is of an old answer."""

    def defaults(self) -> Settings:
        audio = {"input": {"turn_detection": {}}, "output": {"voice": default_voice((self._pool,))}}
        return Settings().updated({"audio": audio, "output_modalities": ["audio"]})

    async def warm_up(self, is_cold: bool) -> None:
        feed = _new_feed()
        feed.put(self._second_of_silence())
        feed.end()
        with await self._prepare(self._settings, feed) as flight:
            async for _ in flight:
                pass

    async def checked(self, settings: Settings) -> Settings:
        heard = settings.audio.input
        if heard.transcription or (
            heard.turn_detection and not heard.turn_detection.create_response
        ):
            raise ApiError(
                "A full-duplex model gives no `transcription`, and chooses when to answer "
                "(`create_response`). Leave them out.",
                code="unsupported_parameter",
            )
        if not self._has_started:
            await self._prepare(settings, self._feed)
        elif self._options(settings) != self._options(self._settings):
            raise ApiError(
                "A full-duplex model's `instructions`, `voice`, `speed` and `max_output_tokens` "
                "are fixed by its first input. Set them before it, with session.update.",
                code="unsupported_parameter",
            )
        return settings

    async def get_ready(self, settings: Settings, for_sound: bool) -> None:
        if not self._has_started:
            self._spawn(self._follow(await self._prepare(settings, self._feed)))
            self._has_started = True
        self.adopt(settings)

    def adopt(self, settings: Settings) -> None:
        """For the answers that the stage opens."""
        self._settings, self._format = settings, FORMATS[settings.audio.input.format.type]

    def pending(self) -> list[int]:
        sounds = (chunk for chunk in self._feed.waiting() if isinstance(chunk, Audio))
        return [max(own.waveform.size * self._format.width, _LEAST_BYTES) for own in sounds]

    def hear(self, audio: Audio) -> None:
        if count := audio.waveform.size:
            self._feed.withdraw(self._silence)
            self._put(audio)
            # A client that sends long pieces has not fallen silent between them.
            self._due = time.monotonic() + PACE_SECONDS * (1 + count / audio.sample_rate)

    def take_turn(self, item: Item, audio: Audio, settings: Settings) -> None:
        self.conversation.tell("done", item)  # The stage has heard it already.

    def _answer_turn(self, settings: Settings) -> None:
        self._plan_silence()

    def _begin(self, response: Response) -> None:
        self._plan_silence()

    def _stop(self) -> None:
        if self._filling or self.response:
            self._drop_silence()
            self._unconfirmed += 1
            self._put(_CANCEL)

    def _ended(self) -> None:
        self._drop_silence()
        super()._ended()

    def _plan_silence(self) -> None:
        """A plan made before an answer opens goes on as that answer's."""
        self._filling = self._filling or self._spawn(self._fill())

    def _drop_silence(self) -> None:
        if self._filling:
            self._filling.cancel()
        self._filling = None
        self._feed.withdraw(self._silence)

    async def _fill(self) -> None:
        for left in range(self.service.pipeline.deployment.sessions.max_silence_s, -1, -1):
            while self._feed.waiting() or time.monotonic() < self._due:
                if self._feed.waiting():  # A slow stage gets no more, and time to use what it has.
                    self._due = max(self._due, time.monotonic() + PACE_SECONDS - _POLL_SECONDS)
                await asyncio.sleep(_POLL_SECONDS)
            if left:
                self._silence = self._second_of_silence()
                self._put(self._silence)
                self._due = time.monotonic() + PACE_SECONDS
        self._filling = None
        if self.response:
            self._stop()
            self.response.end("incomplete", "max_output_tokens")

    async def _follow(self, flight: AsyncRequestStream) -> None:
        try:
            with flight:
                async for chunk in flight:
                    await self._take(chunk)
            raise OmniError(f"{self._pool.title} stopped listening. Open a new session.")
        except Exception as error:
            self.failure, self._owed = error, None
            if self.response:
                self.response.fail(error)

    async def _take(self, chunk: Chunk) -> None:
        reason = chunk.finish_reason if isinstance(chunk, Text) else None
        if reason == _CANCEL.finish_reason:
            self._unconfirmed = max(self._unconfirmed - 1, 0)
        elif isinstance(chunk, Text | Audio) and not self._unconfirmed:
            if not self.response and self.service.draining.is_set():
                return
            response = self.response or self.respond(self._settings)
            await response.add(chunk)
            if reason:
                await response.complete()

    def _put(self, chunk: Chunk) -> None:
        with suppress(CancelledError):  # The stage has failed, which `_follow` reports.
            self._feed.put(chunk)

    def _second_of_silence(self) -> Audio:
        rate = self._format.rate
        return Audio(sample=0, waveform=np.zeros((1, rate), np.float32), sample_rate=rate)

    def _options(self, settings: Settings) -> dict[str, Any]:
        options = options_of((self._pool,), settings.model_copy(update=_ALOUD))
        messages = messages_of(settings.instructions, ())
        return options | {"messages": messages} if messages else options

    async def _prepare(self, settings: Settings, feed: Pipe) -> AsyncRequestStream:
        self._pool.check_room()
        pipeline, since = self.service.pipeline, time.perf_counter()
        request = Request(seed=0, options=self._options(settings), upstream=())
        seed, [job] = await asyncio.to_thread(pipeline.prepare, [request], None)
        job = job._replace(legs=[replace(job.legs[0], feed=feed)])
        return AsyncRequestStream(pipeline, self.service.metrics, seed, [job], since)


def _new_feed() -> Pipe:
    """Putting never waits. The session limits what is pending."""
    return Pipe(sys.maxsize, 1)
