"""LiveKit's ordinary jobs. Its sessions have a microphone and a loudspeaker in place of a room."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from jobs import GIVEN, run_jobs
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool
from livekit.agents.voice import io
from livekit.plugins import openai

RATE, FRAME_SAMPLES = 24000, 1200
cities = []


class Microphone(io.AudioInput):
    """Plays a recording in real time, and then silence."""

    def __init__(self, data):
        super().__init__(label="recording")
        self.data = data

    async def __anext__(self):
        await asyncio.sleep(FRAME_SAMPLES / RATE)
        size = 2 * FRAME_SAMPLES
        frame, self.data = self.data[:size], self.data[size:]
        return rtc.AudioFrame(frame.ljust(size, b"\0"), RATE, 1, FRAME_SAMPLES)


class Loudspeaker(io.AudioOutput):
    """Keeps what it is given, and has played it at once."""

    def __init__(self):
        capabilities = io.AudioOutputCapabilities(pause=False)
        super().__init__(label="recorder", capabilities=capabilities, sample_rate=RATE)
        self.data, self.unplayed_seconds = b"", 0

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self.unplayed_seconds:
            self.on_playback_started(created_at=time.time())
        self.data += frame.data.tobytes()
        self.unplayed_seconds += frame.duration

    def flush(self):
        super().flush()
        self.finish(interrupted=False)

    def clear_buffer(self):
        self.finish(interrupted=True)

    def finish(self, interrupted):
        if seconds := self.unplayed_seconds:
            self.unplayed_seconds = 0
            self.on_playback_finished(playback_position=seconds, interrupted=interrupted)


@function_tool
async def weather(city: str) -> str:
    """Gives the weather in a city."""
    cities.append(city)
    return f"It is snowing in {city}."


def at(server):
    url, model = GIVEN[server]
    return {"base_url": url, "model": model, "api_key": "none"}


@asynccontextmanager
async def realtime_model(server):
    async with aiohttp.ClientSession() as http:  # Inside a LiveKit job, the worker supplies one.
        yield openai.realtime.RealtimeModel(**at(server), http_session=http)


@asynccontextmanager
async def started(session, tools=(), recording=None):
    cities.clear()
    session.on("error", lambda event: logging.error("%s", event.error))
    if session.tts or isinstance(session.llm, openai.realtime.RealtimeModel):
        session.output.audio = Loudspeaker()
    if recording:
        session.input.audio = Microphone(Path(recording).read_bytes())
    async with session:
        agent = Agent(instructions="Answer in one short sentence.", tools=list(tools))
        await session.start(agent, record=False)
        yield session


def said_in(session):
    return {message.role: message.text_content for message in session.history.messages()}


async def answer_aloud(session, name):
    async with started(session, recording=GIVEN["spoken_question"]):
        while "assistant" not in said_in(session):
            await asyncio.sleep(0.05)
        (file := Path(f"{name}.pcm").resolve()).write_bytes(session.output.audio.data)
        return said_in(session), str(file)


async def use_tool(session, text, **options):
    async with started(session, [weather]):
        await session.generate_reply(user_input=text, **options)
        return sorted(cities), said_in(session)["assistant"]


async def realtime_speech():
    async with realtime_model("voice") as model:
        return await answer_aloud(AgentSession(llm=model), "realtime")


async def realtime_tool():
    async with realtime_model("stand_in") as model:
        return await use_tool(AgentSession(llm=model), GIVEN["two_calls"])


async def pipeline_speech():
    llm = openai.LLM(**at("voice"), temperature=0)
    session = AgentSession(stt=openai.STT(**at("voice")), llm=llm, tts=openai.TTS(**at("voice")))
    return await answer_aloud(session, "pipeline")


async def llm_tool():
    return await use_tool(AgentSession(llm=openai.LLM(**at("stand_in"))), GIVEN["two_calls"])


run_jobs(realtime_speech, realtime_tool, pipeline_speech, llm_tool)
