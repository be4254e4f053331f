"""Four real clients, unchanged, against real servers. `ci/clients` installs them, and runs this.

The programs in `programs/` do the clients' jobs, and these tests judge the results. Every model is
real, but for `stand_in`, which replays a script where a model would choose its own calls.
"""

import base64
import io
import json
import os
import shlex
import socket
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import InvalidStatus

from support import docs, tool_models
from support.live import RATE, Call, pcm, quiet, speech
from support.server import serving
from support.speech import VOICES, WHISPER, heard, words
from support.tool_models import script

pytestmark = pytest.mark.clients

PAGE = "docs/guides/clients.md"
CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
SEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the capital of France?"
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
# Keys, proxies and `LIVEKIT_*` would turn the clients' cloud services on, so little is inherited.
INHERITED = ("PATH", "HOME", "TMPDIR", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


def run_client(program, *arguments, folder, **variables):
    """Runs a program of the clients' environment, and returns what it printed."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this with ci/clients."
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    done = subprocess.run(
        [Path(os.environ["OMNI_CLIENTS_ENVIRONMENT"], "bin", program), *arguments],
        env=inherited | NO_TELEMETRY | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=900,
    )
    print(done.stderr[-5000:])  # Shown if a test fails.
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


@pytest.fixture(scope="module")
def voice():
    """Whisper, SmolLM2 and Piper. SmolLM2 reads tools through Qwen2.5's template."""
    chat = {
        "chat_template": str(tool_models.real_template("qwen2_5")),
        "default_sampling_params": {"temperature": 0, "max_tokens": 64},
    }
    with serving("voice-chat", "--stage-overrides", json.dumps({"1": chat})) as server:
        yield server


@pytest.fixture(scope="module")
def several():
    one_tile = {"1": {"mm_processor_kwargs": {"do_image_splitting": False}}}  # Not seventeen.
    with serving(EMBEDDER, SEER, CHAT, "--stage-overrides", json.dumps(one_tile)) as server:
        yield server


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The real text stage and Qwen3's template over a stand-in, between Whisper and Piper."""
    folder = tmp_path_factory.mktemp("stand-in")
    [chat] = json.loads(tool_models.scripted_chat(folder).read_text())["stages"]
    stages = [
        {"stage_id": 0, "kind": "transcribe", "model": WHISPER},
        chat | {"stage_id": 1},
        {"stage_id": 2, "kind": "speech", "model": VOICES},
    ]
    (file := folder / "stand-in.yaml").write_text(json.dumps({"stages": stages}))
    with serving("--deploy", file, entry_points=tool_models.ENTRY_POINTS) as server:
        yield server


def calls_for(*cities):
    calls = (json.dumps({"name": "weather", "arguments": {"city": city}}) for city in cities)
    written = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return f"<think>\nI must look it up.\n</think>\n\n{written}"


@pytest.fixture(scope="module")
def result_of(voice, several, stand_in, tmp_path_factory):
    """Returns what a client's job returned. It fails if the job raised or logged an error."""
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "question.pcm").write_bytes(quiet(0.5) + pcm(speech(QUESTION)) + quiet(1))
    Image.new("RGB", (64, 64), "red").save(png := io.BytesIO(), "PNG")
    given = {
        "voice": (f"{voice.url}/v1", voice.model),
        "stand_in": (f"{stand_in.url}/v1", stand_in.model),
        "embedder": (f"{several.url}/v1", EMBEDDER),
        "seer": (f"{several.url}/v1", SEER),
        "question": QUESTION,
        "weather_question": "What is the weather in Paris?",
        "spoken_question": str(folder / "question.pcm"),
        "red_png": base64.b64encode(png.getvalue()).decode(),
        "one_call": script(calls_for("Oslo"), "It is snowing."),
        "two_calls": script(calls_for("Oslo", "Rome"), "It is snowing."),
        "calls_then_json": script(
            calls_for("Oslo", "Rome"), '{"city": "Oslo", "is_snowing": true}'
        ),
    }
    (folder / "given.json").write_text(json.dumps(given))

    @cache
    def outcomes_of(client):
        program = Path(__file__).parent / f"programs/{client}_jobs.py"
        run_client("python", program, "given.json", "outcomes.json", folder=folder)
        return json.loads((folder / "outcomes.json").read_text())

    def result_of(client, job):
        outcome = outcomes_of(client)[job]
        assert not outcome["errors"], "\n".join(outcome["errors"])
        return outcome["result"]

    return result_of


def words_in(file):
    return words(heard((np.frombuffer(Path(file).read_bytes(), "<i2"), RATE)))


def test_langchain_invokes_and_streams(result_of):
    text, tokens = result_of("langchain", "invoke")
    pieces = result_of("langchain", "stream")
    assert "Paris" in text
    assert "".join(pieces) == text == result_of("langchain", "responses_api")
    assert min(tokens, len(pieces)) > 3


def test_langchain_gets_structured_output(result_of):
    assert result_of("langchain", "structured_output") == {"city": "Paris", "continent": "Europe"}


def test_langchain_forces_a_call_and_returns_its_result(result_of):
    calls, answer = result_of("langchain", "forced_tool_loop")
    assert calls == [{"city": "Paris"}]
    assert "snow" in answer


def test_a_langchain_agent_runs_the_stand_ins_parallel_calls(result_of):
    assert result_of("langchain", "agent") == [
        ["ai", ""],
        ["tool", "It is snowing in Oslo."],
        ["tool", "It is snowing in Rome."],
        ["ai", "It is snowing."],
    ]


def test_langchain_searches_by_embeddings(result_of):
    found = result_of("langchain", "embeddings")
    assert found == ["A kitten sleeps on the sofa.", "The bank raised its rates."]


def test_langchain_asks_about_a_picture(result_of):
    assert "red" in words(result_of("langchain", "picture"))


def test_an_agent_runs_a_forced_call_and_answers(result_of):
    cities, answer, requests = result_of("agents", "run")
    assert (cities, requests) == (["Paris"], 2)
    assert "snow" in answer


def test_an_agent_gives_its_output_type(result_of):
    assert result_of("agents", "output_type")["city"] == "Paris"


def test_a_streamed_agent_runs_the_stand_ins_calls_and_gives_its_output_type(result_of):
    cities, steps, report = result_of("agents", "run_streamed")
    assert (cities, report) == (["Oslo", "Rome"], {"city": "Oslo", "is_snowing": True})
    assert (steps.count("tool_called"), steps.count("tool_output")) == (2, 2)


def test_a_realtime_agent_answers_a_spoken_question_aloud(result_of):
    transcript, audio = result_of("agents", "realtime_speech")
    assert "Paris" in transcript
    assert "paris" in words_in(audio)


def test_a_realtime_agent_runs_the_stand_ins_call(result_of):
    cities, transcript, audio_bytes = result_of("agents", "realtime_tool")
    assert (cities, transcript) == (["Oslo"], "It is snowing.")
    assert 0.5 < audio_bytes / 2 / RATE < 3  # Those words, and not the reasoning or the call.


@pytest.mark.parametrize("job", ["realtime_speech", "pipeline_speech"])
def test_livekit_answers_a_spoken_question_aloud(result_of, job):
    said, audio = result_of("livekit", job)
    assert words(said["user"]) == words(QUESTION)
    assert "Paris" in said["assistant"]
    assert "paris" in words_in(audio)


@pytest.mark.parametrize("job", ["realtime_tool", "llm_tool"])
def test_livekit_runs_the_stand_ins_parallel_calls(result_of, job):
    assert result_of("livekit", job) == [["Oslo", "Rome"], "It is snowing."]


@pytest.mark.parametrize("route", [None, "/v1/completions", "/v1/responses"])
def test_every_request_of_a_guidellm_benchmark_succeeds(several, tmp_path, route):
    """This is the guide's command, with fewer and shorter requests."""
    command = docs.block("sh", PAGE, "guidellm run").replace("\\\n", " ")
    target = f"{several.url},request_format={route}" if route else several.url
    for old, new in [
        ("http://127.0.0.1:8000", target),
        ("count=100", "count=4"),
        ("prompt_tokens=256,output_tokens=128", "prompt_tokens=16,output_tokens=8"),
    ]:
        assert old in command
        command = command.replace(old, new)
    run_client(*shlex.split(command), folder=tmp_path, GUIDELLM__MAX_WORKER_PROCESSES="1")
    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])


RECIPES = [source for page, source in docs.blocks("python") if page == PAGE]


@pytest.mark.parametrize("source", RECIPES, ids=range(len(RECIPES)))
def test_each_recipe_of_the_guide_runs(source, voice, several, tmp_path):
    server = voice if "voice-chat" in source else several
    source = source.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    printed = run_client("python", "-c", source, folder=tmp_path)
    assert ("Paris" in printed) == ("print(" in source)


def test_a_live_session_chooses_among_several_models(several):
    with several.client.realtime.connect(model=CHAT) as sdk:
        call = Call(sdk)
        assert call.until("session.created")["session"]["model"] == CHAT
        [item] = call.answer(QUESTION, max_output_tokens=16)["output"]
    assert "Paris" in item["content"][0]["text"]
    for name in (EMBEDDER, ""):  # One cannot chat, and the other could mean two models.
        with pytest.raises(InvalidStatus, match="400"), several.client.realtime.connect(model=name):
            pass
