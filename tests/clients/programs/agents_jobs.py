"""The ordinary jobs of openai-agents: over the Responses API, and live."""

from pathlib import Path

from agents import Agent, ModelSettings, RunConfig, Runner, function_tool
from agents.models.openai_provider import OpenAIProvider
from agents.realtime import RealtimeAgent, RealtimeRunner
from jobs import GIVEN, run_jobs
from pydantic import BaseModel

cities = []


class Report(BaseModel):
    city: str
    is_snowing: bool


@function_tool
def weather(city: str) -> str:
    """Gives the weather in a city."""
    cities.append(city)
    return f"It is snowing in {city}."


def on(server):
    url, model = GIVEN[server]
    cities.clear()
    return RunConfig(model=model, model_provider=OpenAIProvider(base_url=url, api_key="none"))


async def run():
    settings = ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False)
    agent = Agent("Forecaster", tools=[weather], model_settings=settings)
    result = await Runner.run(agent, GIVEN["weather_question"], run_config=on("voice"))
    return list(cities), result.final_output, result.context_wrapper.usage.requests


async def output_type():
    agent = Agent("Reporter", output_type=Report, model_settings=ModelSettings(temperature=0))
    result = await Runner.run(agent, "It is snowing in Paris. Report it.", run_config=on("voice"))
    return result.final_output.model_dump()


async def run_streamed():
    agent = Agent("Forecaster", instructions="Be brief.", tools=[weather], output_type=Report)
    result = Runner.run_streamed(agent, GIVEN["calls_then_json"], run_config=on("stand_in"))
    events = [event async for event in result.stream_events()]
    steps = [event.name for event in events if event.type == "run_item_stream_event"]
    return sorted(cities), steps, result.final_output.model_dump()


async def talk(server, agent, say, answers):
    """Returns the transcript and the audio of a session, once it has given so many answers."""
    url, model = GIVEN[server]
    cities.clear()
    runner = RealtimeRunner(agent, config={"model_settings": {"model_name": model}})
    connection = {"url": f"ws{url.removeprefix('http')}/realtime?model={model}", "api_key": "none"}
    transcript, audio = "", b""
    async with await runner.run(model_config=connection) as session:
        await say(session)
        async for event in session:
            if event.type == "error":
                raise RuntimeError(event.error)
            if event.type == "audio":
                audio += event.audio.data
            elif event.type == "raw_model_event" and event.data.type == "transcript_delta":
                transcript += event.data.delta
            elif event.type == "agent_end":
                answers -= 1
            if not answers:
                break
    return transcript, audio


async def realtime_speech():
    question = Path(GIVEN["spoken_question"]).read_bytes()
    agent = RealtimeAgent("Assistant", instructions="Answer in one short sentence.")
    transcript, audio = await talk("voice", agent, lambda live: live.send_audio(question), 1)
    Path("answer.pcm").write_bytes(audio)
    return transcript, str(Path("answer.pcm").resolve())


async def realtime_tool():
    agent = RealtimeAgent("Forecaster", tools=[weather])
    script = GIVEN["one_call"]
    transcript, audio = await talk("stand_in", agent, lambda live: live.send_message(script), 2)
    return list(cities), transcript, len(audio)


run_jobs(run, output_type, run_streamed, realtime_speech, realtime_tool)
