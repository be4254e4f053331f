"""Runs a session on a full-duplex stage, which hears it all in one request, and speaks at will.

Such a stage advances only on audio. So if the client sends none while an answer is due, the stage
is fed silence.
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
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.realtime.conversation import LiveConversation
from omni_core.server.realtime.events import SessionSettings
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.realtime.history import messages_of
from omni_core.server.realtime.items import Item
from omni_core.server.realtime.response import LiveResponse
from omni_core.server.realtime.speaker import Speaker, options_of
from omni_core.server.service import Service
from omni_core.server.voices import default_voice

PACE_SECONDS = 1.0
"""The wait between feeding one second of silence and the next."""
_POLL_SECONDS = 0.02
_MIN_CHUNK_BYTES = 1024  # What a piece of sound is counted as, however short.
_SPOKEN_OUTPUT = {"output_modalities": ["audio"]}
_CANCEL = Text(sample=0, text="", finish_reason="cancelled")


def duplex_pool(service: Service) -> Pool | None:
    """Returns the pool of the pipeline's full-duplex stage, if it has one."""
    return next((pool for pool in service.pipeline.pools.values() if pool.info.full_duplex), None)


class DuplexSpeaker(Speaker):
    """A DuplexSpeaker feeds a session's audio to a full-duplex stage, and relays its answers."""

    def __init__(self, service: Service, conversation: LiveConversation, pool: Pool) -> None:
        super().__init__(service, conversation)
        self._pool = pool
        self._feed = _new_feed()
        self._settings = self.defaults()
        self._has_started = False
        self._format = FORMATS["audio/pcm"]
        self._silence_task: asyncio.Task[None] | None = None
        self._latest_silence = Chunk()
        """It is withdrawn from the feed if real audio comes before the stage has taken it."""
        self._next_silence_at = 0.0
        self._unconfirmed_cancels = 0
        """Until the stage has confirmed every cancellation, its output is of an old answer."""

    @property
    def warmed_stages(self) -> Route:
        return (self._pool,)

    def defaults(self) -> SessionSettings:
        audio = {"input": {"turn_detection": {}}, "output": {"voice": default_voice((self._pool,))}}
        return SessionSettings().updated({"audio": audio, "output_modalities": ["audio"]})

    async def warm_up(self, is_cold: bool) -> None:
        feed = _new_feed()
        feed.put(self._second_of_silence())
        feed.end()
        with await self._prepare(self._settings, feed) as stream:
            async for _ in stream:
                pass

    async def validate(self, settings: SessionSettings) -> SessionSettings:
        audio_input = settings.audio.input
        vad = audio_input.turn_detection
        if audio_input.transcription or (vad and not vad.create_response):
            raise ApiError(
                "A full-duplex model gives no `transcription`, and chooses when to answer "
                "(`create_response`). Leave them out.",
                code="unsupported_parameter",
            )
        if settings.tools or settings.tool_choice not in ("auto", "none"):
            message = "A full-duplex model takes no `tools` or `tool_choice`. Leave them out."
            raise ApiError(message, code="unsupported_parameter")
        if not self._has_started:
            await self._prepare(settings, self._feed)  # This checks the request, and runs nothing.
        elif self._options(settings) != self._options(self._settings):
            raise ApiError(
                "A full-duplex model's `instructions`, `voice`, `speed` and `max_output_tokens` "
                "are fixed by its first input. Set them before it, with session.update.",
                code="unsupported_parameter",
            )
        return settings

    async def get_ready(self, settings: SessionSettings, for_audio: bool) -> None:
        if not self._has_started:
            self._spawn(self._relay_output(await self._prepare(settings, self._feed)))
            self._has_started = True
        self.apply_settings(settings)

    def apply_settings(self, settings: SessionSettings) -> None:
        """Applies new settings to the answers that the stage starts by itself."""
        self._settings = settings
        self._format = FORMATS[settings.audio.input.format.type]

    def pending_bytes(self) -> list[int]:
        waiting = (chunk for chunk in self._feed.waiting() if isinstance(chunk, Audio))
        return [
            max(audio.waveform.size * self._format.width, _MIN_CHUNK_BYTES) for audio in waiting
        ]

    def hear(self, audio: Audio) -> None:
        """Passes the microphone's audio to the stage, and postpones any silence."""
        if count := audio.waveform.size:
            self._feed.withdraw(self._latest_silence)
            self._put(audio)
            # A client that sends long pieces has not fallen silent between them.
            seconds = count / audio.sample_rate
            self._next_silence_at = time.monotonic() + PACE_SECONDS * (1 + seconds)

    def take_turn(self, item: Item, audio: Audio, settings: SessionSettings) -> None:
        self.conversation.announce("done", item)  # The stage has heard it already.

    def _answer_turn_now(self, settings: SessionSettings) -> None:
        self._start_silence()

    def _start_answer(self, response: LiveResponse) -> None:
        self._start_silence()

    def _stop_answer(self) -> None:
        if self._silence_task or self.response:
            self._stop_silence()
            self._unconfirmed_cancels += 1
            self._put(_CANCEL)

    def _on_response_end(self) -> None:
        self._stop_silence()
        super()._on_response_end()

    def _start_silence(self) -> None:
        """Starts feeding silence, unless that began at the end of the turn, before the answer."""
        if self._silence_task is None:
            self._silence_task = self._spawn(self._feed_silence())

    def _stop_silence(self) -> None:
        if self._silence_task:
            self._silence_task.cancel()
        self._silence_task = None
        self._feed.withdraw(self._latest_silence)

    async def _feed_silence(self) -> None:
        """Feeds up to `max_silence_s` of silence, and then ends an answer that is still open."""
        for _ in range(self.service.pipeline.deployment.sessions.max_silence_s):
            await self._wait_until_silence_is_due()
            self._latest_silence = self._second_of_silence()
            self._put(self._latest_silence)
            self._next_silence_at = time.monotonic() + PACE_SECONDS
        await self._wait_until_silence_is_due()  # The stage may still answer the last second.
        self._silence_task = None
        if self.response:
            self._stop_answer()
            self.response.end("incomplete", "max_output_tokens")

    async def _wait_until_silence_is_due(self) -> None:
        while self._feed.waiting() or time.monotonic() < self._next_silence_at:
            if self._feed.waiting():  # A slow stage gets no more, and time to use what it has.
                after_pause = time.monotonic() + PACE_SECONDS - _POLL_SECONDS
                self._next_silence_at = max(self._next_silence_at, after_pause)
            await asyncio.sleep(_POLL_SECONDS)

    async def _relay_output(self, stream: AsyncRequestStream) -> None:
        try:
            with stream:
                async for chunk in stream:
                    await self._relay_chunk(chunk)
            raise OmniError(f"{self._pool.title} stopped listening. Open a new session.")
        except Exception as error:
            self.failure = error
            self._deferred_turn = None
            if self.response:
                self.response.fail(error)

    async def _relay_chunk(self, chunk: Chunk) -> None:
        reason = chunk.finish_reason if isinstance(chunk, Text) else None
        if reason == _CANCEL.finish_reason:
            self._unconfirmed_cancels = max(self._unconfirmed_cancels - 1, 0)
        elif isinstance(chunk, Text | Audio) and not self._unconfirmed_cancels:
            if not self.response and self.service.draining.is_set():
                return
            response = self.response or self.respond(self._settings)
            await response.add(chunk)
            if reason:
                await response.complete()

    def _put(self, chunk: Chunk) -> None:
        with suppress(CancelledError):  # The stage has failed, which `_relay_output` reports.
            self._feed.put(chunk)

    def _second_of_silence(self) -> Audio:
        rate = self._format.rate
        return Audio(sample=0, waveform=np.zeros((1, rate), np.float32), sample_rate=rate)

    def _options(self, settings: SessionSettings) -> dict[str, Any]:
        options = options_of((self._pool,), settings.model_copy(update=_SPOKEN_OUTPUT))
        messages = messages_of(settings.instructions, ())
        return options | {"messages": messages} if messages else options

    async def _prepare(self, settings: SessionSettings, feed: Pipe) -> AsyncRequestStream:
        self._pool.check_room()
        pipeline = self.service.pipeline
        started = time.perf_counter()
        request = Request(seed=0, options=self._options(settings), upstream=())
        seed, [run] = await asyncio.to_thread(pipeline.prepare, [request], None)
        run = run._replace(tasks=[replace(run.tasks[0], feed=feed)])
        return AsyncRequestStream(pipeline, self.service.metrics, seed, [run], started)


def _new_feed() -> Pipe:
    """Returns a pipe that never blocks its writer. The session limits what is pending."""
    return Pipe(sys.maxsize, 1)
