"""Clients for live voice that check every event against the SDK's own types."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager, contextmanager
from functools import cache

import numpy as np
import soxr
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from starlette.websockets import WebSocket

from support.speech import spoken

PATIENCE = 120
"""It only ends a test that has failed."""
RATE = 24000
_EVENT = TypeAdapter(RealtimeServerEvent)


def pcm(samples):
    return (np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes()


def quiet(seconds):
    """Not digital silence, which a stand-in would take for the server's."""
    return pcm(np.random.default_rng(0).normal(0, 0.0005, int(seconds * RATE)))


@cache
def speech(text, rate=RATE):
    audio = spoken(text)
    return soxr.resample(audio.waveform[0], audio.sample_rate, rate)


def b64(data):
    return base64.b64encode(data).decode()


def message(text, role="user"):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part]}


def call_item(call_id, arguments="{}"):
    call = {"type": "function_call", "name": "f", "arguments": arguments}
    return call | {"id": f"call {call_id}", "call_id": call_id}


def output_item(call_id, output):
    fields = {"id": f"output {call_id}", "call_id": call_id, "output": output}
    return {"type": "function_call_output", **fields}


def detection(**fields):
    return {"audio": {"input": {"turn_detection": {"type": "server_vad", **fields}}}}


BY_HAND = {"audio": {"input": {"turn_detection": None}}}


def deploy(folder, *kinds, limits=None, stage=None, **extras):
    """A file of stand-ins, whose breakers never open."""
    shared = {"engine_extras": {"folder": str(folder), **extras}, "breaker_failures": 10**6}
    stages = [{"stage_id": i, "kind": k, **shared, **(stage or {})} for i, k in enumerate(kinds)]
    top = {"stages": stages, "session_mode": "duplex", "duplex_session": limits}
    (path := folder / "live.yaml").write_text(json.dumps(top))
    return path


def notes(folder, kind):
    path = folder / f"{kind}.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


class Log:
    """Also checks that responses never overlap, end once, and have nothing after their end."""

    def __init__(self):
        self.events, self.active, self._ended = [], None, set()

    def record(self, text):
        _EVENT.validate_json(text, strict=True)
        self.events.append(event := json.loads(text))
        if event["type"] == "response.created":
            assert self.active is None
            self.active = event["response"]["id"]
            assert self.active not in self._ended
        elif event["type"] == "response.done":
            assert event["response"]["id"] == self.active
            self._ended.add(self.active)
            self.active = None
        elif event["type"].startswith("response."):
            assert event["response_id"] == self.active
        return event

    def of(self, kind):
        return [event for event in self.events if event["type"].endswith(kind)]

    def sound(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.of("output_audio.delta"))

    @staticmethod
    def is_wanted(event, kind):
        assert kind == "error" or event["type"] != "error", event
        return event["type"].endswith(kind)


class Call(Log):
    """The SDK's connection to a real server, as `sdk`."""

    def __init__(self, sdk):
        super().__init__()
        self.sdk = sdk

    def until(self, kind):
        while True:
            event = self.record(self.sdk._connection.recv(PATIENCE))
            if self.is_wanted(event, kind):
                return event

    def append(self, data, size=4801):
        for start in range(0, len(data), size):
            self.sdk.input_audio_buffer.append(audio=b64(data[start : start + size]))

    def answer(self, text, **response):
        self.sdk.conversation.item.create(item=message(text))
        self.sdk.response.create(response=response)
        return self.until("response.done")["response"]


@contextmanager
def calling(server, **options):
    with server.client.realtime.connect(model=server.model, **options) as sdk:
        call = Call(sdk)
        call.session = call.until("session.created")["session"]
        yield call


class Line(Log):
    """A client in this process, which stands in for the socket."""

    def __init__(self):
        super().__init__()
        self.code, self._read = None, 0
        self.inbox, self.reading = asyncio.Queue(), asyncio.Event()
        self.inbox.put_nowait({"type": "websocket.connect"})
        self.reading.set()

    async def deliver(self, sent):
        await self.reading.wait()
        if sent["type"] == "websocket.send":
            self.record(sent["text"])
        self.code = sent.get("code")

    def send(self, kind, **fields):
        self.send_raw(json.dumps({"type": kind, **fields}))

    def send_raw(self, data):
        key = "text" if isinstance(data, str) else "bytes"
        self.inbox.put_nowait({"type": "websocket.receive", key: data})

    def append(self, data, **fields):
        self.send("input_audio_buffer.append", audio=b64(data), **fields)

    def commit(self, samples):
        self.append(b"\1\0" * samples)
        self.send("input_audio_buffer.commit")

    def add(self, *items):
        for item in items:
            self.send("conversation.item.create", item=item)

    def ask(self, text, **response):
        self.send("conversation.item.create", item=message(text))
        self.send("response.create", response=response)

    async def until(self, kind):
        while True:
            await soon(lambda: self._read < len(self.events) or self.task.done())
            if self._read == len(self.events):
                raise AssertionError(f"It ended with {self.task.result()}: {self.events[-2:]}")
            self._read += 1
            if self.is_wanted(event := self.events[self._read - 1], kind):
                return event

    async def error(self):
        return (await self.until("error"))["error"]

    async def done(self):
        return (await self.until("response.done"))["response"]

    async def update(self, session):
        self.send("session.update", session=session)
        return (await self.until("session.updated"))["session"]


@asynccontextmanager
async def connected(sessions, opens=True):
    line = Line()
    scope = {"type": "websocket", "subprotocols": [], "query_string": b""}
    line.task = asyncio.create_task(sessions.serve(WebSocket(scope, line.inbox.get, line.deliver)))
    try:
        if opens:
            line.session = (await line.until("session.created"))["session"]
        yield line
    finally:
        line.inbox.put_nowait({"type": "websocket.disconnect", "code": 1000})
        await asyncio.wait_for(line.task, PATIENCE)


async def soon(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)
