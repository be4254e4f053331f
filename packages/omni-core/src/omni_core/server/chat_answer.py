"""Turns a request's chunks into a chat completion, sent whole or as a stream of events."""

import asyncio
import base64
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from omni_core.api import Audio, Chunk, Notice, Picture, Text, ToolCall
from omni_core.media.audio_writer import AudioEncoder, AudioFileFormat, encode_audio
from omni_core.media.images import encode_image
from omni_core.media.metadata import ProvenanceLevel
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.runtime.result import join_audio, join_tool_calls
from omni_core.server.logprobs import logprob_records
from omni_core.server.messages import SPOKEN_ANSWERS, new_audio_id
from omni_core.server.notices import SPEECH_TRUNCATED, notices_field
from omni_core.server.usage import StreamOptions, TokenUsage


class ChatAnswer:
    """A ChatAnswer runs one request, and gives each of its samples as one of OpenAI's choices."""

    def __init__(
        self,
        stream: AsyncRequestStream,
        *,
        model: str,
        n: int,
        has_logprobs: bool,
        has_text: bool,
        audio_format: AudioFileFormat | None,
        notices: Iterable[Notice],
        provenance_level: ProvenanceLevel | None,
    ) -> None:
        """`audio_format` is None unless speech was asked for. `notices` are those raised so far."""
        self._stream = stream
        self._samples = range(n)
        self._has_logprobs = has_logprobs
        self._has_text = has_text
        self._audio_format = audio_format
        self._notices = list(notices)
        self._provenance_level = provenance_level
        self._texts: defaultdict[int, list[Text]] = defaultdict(list)
        self._usage = TokenUsage()
        self._stream_options = StreamOptions()
        self._begun_calls: set[tuple[int, int]] = set()
        """The sample and the index of each call whose first piece has been sent."""
        self._common_fields = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "seed": stream.seed,
        }

    async def completion(self) -> dict[str, Any]:
        """Runs the request to its end, and returns the whole answer."""
        media: defaultdict[int, list[Chunk]] = defaultdict(list)
        with self._stream as stream:
            async for chunk in stream:
                if isinstance(chunk, Text):
                    self._keep(chunk)
                elif isinstance(chunk, Audio | Picture):
                    media[chunk.sample].append(chunk)
                elif isinstance(chunk, Notice):
                    self._notices.append(chunk)
        choices = []
        for sample in self._samples:
            message = await self._message(sample, media[sample])
            logprobs = _logprobs(self._texts[sample]) if self._has_logprobs else None
            choices.append(_choice(sample, self._finish_reason(sample), logprobs, message=message))
        answer = {**self._common_fields, "object": "chat.completion", "choices": choices}
        return answer | {"usage": self._usage.for_completion()} | notices_field(self._notices)

    async def events(self, options: StreamOptions) -> AsyncGenerator[object, None]:
        """Runs the request, and yields the answer's events as it is made."""
        self._stream_options = options
        audio_ids = {}
        encoders = {}
        if self._audio_format:
            audio_ids = {sample: new_audio_id() for sample in self._samples}
            encoders = {
                sample: AudioEncoder(self._audio_format, level=self._provenance_level)
                for sample in self._samples
            }
        has_begun = False
        with self._stream as stream:
            async for chunk in stream:
                if isinstance(chunk, Text):
                    self._keep(chunk)
                if not has_begun:  # No event goes earlier, so that a refusal gets its own status.
                    has_begun = True
                    for sample in self._samples:
                        audio = {"audio": {"id": audio_ids[sample]}} if audio_ids else {}
                        yield self._event(sample, {"role": "assistant", **audio})
                if isinstance(chunk, Text):
                    delta = self._text_delta(chunk)
                    logprobs = _logprobs([chunk]) if chunk.logprobs else None
                    if delta or logprobs:
                        yield self._event(chunk.sample, delta, logprobs=logprobs)
                elif isinstance(chunk, Notice):
                    self._notices.append(chunk)
                elif isinstance(chunk, Audio | Picture):
                    delta = await self._media_delta(chunk, encoders.get(chunk.sample))
                    if delta:
                        yield self._event(chunk.sample, delta)
        for sample, encoder in encoders.items():
            rest = await asyncio.to_thread(encoder.finish)
            if rest:
                yield self._event(sample, {"audio": {"data": _base64(rest)}})
            expires_at = SPOKEN_ANSWERS.keep(audio_ids[sample], self._text(sample))
            yield self._event(sample, {"audio": {"expires_at": expires_at}})
        for event in self._last_events():
            yield event
        yield "[DONE]"

    def _keep(self, chunk: Text) -> None:
        self._texts[chunk.sample].append(chunk)
        self._usage.add(chunk)

    async def _message(self, sample: int, media: list[Chunk]) -> dict[str, Any]:
        text = self._text(sample)
        message: dict[str, Any] = {"role": "assistant", "content": text if self._has_text else None}
        pieces = self._texts[sample]
        if reasoning := "".join(piece.reasoning for piece in pieces):
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls := join_tool_calls([call for piece in pieces for call in piece.tool_calls]):
            message["tool_calls"] = [_call_record(call) for call in calls]
            message["content"] = message["content"] or None
        parts = [await self._image_part(chunk) for chunk in media if isinstance(chunk, Picture)]
        if parts:
            if message["content"]:
                parts.insert(0, {"type": "text", "text": text})
            message["content"] = parts
        sounds = [chunk for chunk in media if isinstance(chunk, Audio)]
        if self._audio_format and sounds:
            audio_id = new_audio_id()
            message["audio"] = {
                "id": audio_id,
                "data": await asyncio.to_thread(
                    _encode_sounds, sounds, self._audio_format, self._provenance_level
                ),
                "transcript": text,
                "expires_at": SPOKEN_ANSWERS.keep(audio_id, text),
            }
        return message

    async def _media_delta(
        self, chunk: Audio | Picture, encoder: AudioEncoder | None
    ) -> dict[str, Any]:
        """Returns what a sound or a picture adds to its choice, which may be nothing."""
        if isinstance(chunk, Picture):
            return {"content": [await self._image_part(chunk)]}
        data = await asyncio.to_thread(encoder.feed, chunk) if encoder else b""
        return {"audio": {"data": _base64(data)}} if data else {}

    def _text_delta(self, chunk: Text) -> dict[str, Any]:
        """Returns what a piece of the answer adds to its choice, which may be nothing."""
        delta: dict[str, Any] = {}
        if chunk.reasoning:
            delta["reasoning_content"] = delta["reasoning"] = chunk.reasoning
        if chunk.text and self._has_text:
            delta["content"] = chunk.text
        if chunk.text and self._audio_format:
            delta["audio"] = {"transcript": chunk.text}
        if chunk.tool_calls:
            delta["tool_calls"] = [
                self._call_delta(chunk.sample, call) for call in chunk.tool_calls
            ]
        return delta

    def _call_delta(self, sample: int, piece: ToolCall) -> dict[str, Any]:
        # Clients join the strings of a call's deltas, so only the first may have its id and name.
        if (sample, piece.index) in self._begun_calls:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        self._begun_calls.add((sample, piece.index))
        return {"index": piece.index, **_call_record(piece)}

    async def _image_part(self, picture: Picture) -> dict[str, Any]:
        data = await asyncio.to_thread(_encode_picture, picture, self._provenance_level)
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    def _last_events(self) -> list[dict[str, Any]]:
        events = [self._event(sample, {}, self._finish_reason(sample)) for sample in self._samples]
        if self._stream_options.include_usage:
            usage = self._usage.for_completion()
            events.append({**self._event(0, {}), "choices": [], "usage": usage})
        events[-1] |= notices_field(self._notices)
        return events

    def _event(
        self, sample: int, delta: object, finish_reason: str | None = None, logprobs: object = None
    ) -> dict[str, Any]:
        choices = [_choice(sample, finish_reason, logprobs, delta=delta)]
        event = {**self._common_fields, "object": "chat.completion.chunk", "choices": choices}
        return self._usage.add_to_chunk(event, self._stream_options)

    def _text(self, sample: int) -> str:
        return "".join(piece.text for piece in self._texts[sample])

    def _finish_reason(self, sample: int) -> str:
        for notice in self._notices:
            if notice.code == SPEECH_TRUNCATED and notice.sample in (None, sample):
                return "length"
        pieces = self._texts[sample]
        return (pieces[-1].finish_reason if pieces else None) or "stop"


def _choice(
    sample: int, finish_reason: str | None, logprobs: object, **content: object
) -> dict[str, Any]:
    return {"index": sample, **content, "finish_reason": finish_reason, "logprobs": logprobs}


def _logprobs(pieces: list[Text]) -> dict[str, Any]:
    tokens = [token for piece in pieces for token in piece.logprobs]
    return {"content": logprob_records(tokens), "refusal": None}


def _call_record(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _encode_picture(picture: Picture, level: ProvenanceLevel | None) -> str:
    return _base64(encode_image(picture.image, provenance=picture.provenance, level=level))


def _encode_sounds(
    sounds: list[Audio], audio_format: AudioFileFormat, level: ProvenanceLevel | None
) -> str:
    return _base64(encode_audio(join_audio(sounds), audio_format, level))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
