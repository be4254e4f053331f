"""Live voice through the SDK, against real servers: `voice-chat`, and stand-ins in workers."""

import json
import signal

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from support.live import (
    BY_HAND,
    PATIENCE,
    RATE,
    calling,
    deploy,
    message,
    notes,
    output_item,
    pcm,
    quiet,
    speech,
)
from support.live_stages import ENTRY_POINTS
from support.runtime import WORKER, eventually
from support.server import serving
from support.speech import heard, words

QUESTION = "What is the capital of France?"
TEXT = {"output_modalities": ["text"], "max_output_tokens": 24}


@pytest.fixture(scope="module")
def server():
    # The first answer is the same each time, and the context is small enough to fill.
    text = {"max_model_len": 512, "default_sampling_params": {"max_tokens": 400, "seed": 0}}
    overrides = json.dumps({"1": text})
    with serving("voice-chat", "--api-key", "k", "--stage-overrides", overrides) as server:
        yield server


def said(response):
    [part] = response["output"][0]["content"]
    return part.get("text", part.get("transcript"))


def is_idle(server):
    return not any(stage["requests"] for stage in server.stages())


def test_a_spoken_question_is_answered_aloud(server):
    with calling(server) as call:
        assert call.session["audio"]["output"]["voice"] == "en_US-ljspeech-medium"
        call.sdk.session.update(session={"type": "realtime", "max_output_tokens": 16})
        call.append(quiet(1) + pcm(speech(QUESTION)) + quiet(1))
        response = call.until("response.done")["response"]
    assert call.of("transcription.completed")[0]["transcript"] == QUESTION
    assert "Paris" in said(response)
    assert said(response) == "".join(event["delta"] for event in call.of("transcript.delta"))
    assert "paris" in words(heard((np.frombuffer(call.sound(), "<i2"), RATE)))
    assert response["usage"]["input_tokens"] > response["usage"]["output_tokens"] > 0
    kinds = [event["type"] for event in call.events if not event["type"].endswith("delta")]
    assert [kind.removeprefix("input_audio_buffer.") for kind in kinds[2:]] == [
        *("speech_started", "speech_stopped", "committed", "conversation.item.added"),
        *("response.created", "response.output_item.added", "conversation.item.added"),
        "response.content_part.added",
        *("conversation.item.input_audio_transcription.completed", "conversation.item.done"),
        *("response.output_audio.done", "response.output_audio_transcript.done"),
        *("response.content_part.done", "response.output_item.done", "conversation.item.done"),
        "response.done",
    ]


def test_speech_interrupts_an_answer_and_a_disconnect_stops_every_stage(server):
    interruption = pcm(speech(QUESTION))
    with calling(server) as call:
        call.sdk.conversation.item.create(item=message("Tell me a very long story."))
        call.sdk.response.create(response={"instructions": "Write at least ten paragraphs."})
        call.until("output_audio.delta")
        call.append(interruption, len(interruption))
        details = call.until("response.done")["response"]["status_details"]
        assert (details["type"], details["reason"]) == ("cancelled", "turn_detected")
        eventually(lambda: is_idle(server))
        call.append(quiet(1))
        call.until("transcript.delta")
    eventually(lambda: is_idle(server))
    assert "Traceback" not in server.log


def test_it_remembers_and_forgets_the_oldest_when_the_context_is_full(server):
    with calling(server) as call:
        call.sdk.conversation.item.create(item=message("My name is Zelda.") | {"id": "first"})
        call.sdk.conversation.item.create(item=message("Hello!", "assistant"))
        assert "Zelda" in said(call.answer("What is my name?", **TEXT))
        for _ in range(3):
            call.sdk.conversation.item.create(item=message("one two three four " * 50))
            call.sdk.conversation.item.create(item=message("Yes.", "assistant"))
        assert "Paris" in said(call.answer(QUESTION, **TEXT))
        assert call.of("item.deleted")[0]["item_id"] == "first"
        failed = call.answer("word " * 600, **TEXT)
        assert failed["status_details"]["error"]["code"] == "context_length_exceeded"
        assert said(call.answer(QUESTION, **TEXT))


def test_the_stages_check_a_voice_and_a_language_and_the_sdk_parses_the_error(server):
    with calling(server) as call:
        for audio, name in [
            ({"output": {"voice": "nobody"}}, "nobody"),
            ({"output": {"speed": 9}}, "speed"),
            ({"input": {"transcription": {"language": "elvish"}}}, "elvish"),
        ]:
            call.sdk.session.update(session={"type": "realtime", "audio": audio}, event_id=name)
            error = call.sdk.recv().error
            assert (error.event_id, name in error.message) == (name, True)
        audio = {"output": {"voice": "marin"}, "input": {"transcription": {"model": "whisper-1"}}}
        call.sdk.session.update(session={"type": "realtime", "audio": audio})
        assert call.sdk.recv().session.audio.input.transcription.model == "openai/whisper-tiny"


def test_a_template_that_ignores_tools_allows_only_forced_calls(server):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    city["additionalProperties"] = False
    tools = [{"type": "function", "name": "weather", "parameters": city}]
    with calling(server) as call:
        call.sdk.session.update(session={"type": "realtime", "tools": tools})
        assert "--chat-template" in call.until("error")["error"]["message"]
        forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        [item] = call.answer("What is the weather in Paris?", **forced)["output"]
        assert (item["name"], json.loads(item["arguments"])) == ("weather", {"city": "Paris"})
        assert not call.sound()
        call.sdk.conversation.item.create(item=output_item(item["call_id"], "It is snowing."))
        call.sdk.response.create(response=TEXT)
        assert "snow" in said(call.until("response.done")["response"])


def test_the_handshake_checks_the_key_and_the_model_and_suits_a_browser(server):
    url = f"ws{server.url.removeprefix('http')}/v1/realtime"
    offered = ["realtime", "openai-insecure-api-key.k"]
    with connect(url, subprotocols=offered, proxy=None) as socket:
        assert socket.subprotocol == "realtime"
        assert json.loads(socket.recv(PATIENCE))["type"] == "session.created"
    for query, protocols, code in [
        ("", None, "invalid_api_key"),
        ("x", offered, "model_not_found"),
    ]:
        with pytest.raises(InvalidStatus) as refusal:
            connect(f"{url}?model={query}", subprotocols=protocols, proxy=None)
        assert json.loads(refusal.value.response.body)["error"]["code"] == code


def closing_code(call):
    assert call.until("error")["error"]["code"] == "shutting_down"
    with pytest.raises(ConnectionClosed) as closed:
        call.sdk.recv()
    return closed.value.rcvd.code


def test_a_full_duplex_stand_in_in_a_worker_and_a_drain_that_runs_out(tmp_path):
    path = deploy(tmp_path, "duplex", limits={"max_silence_s": 9999}, stage=WORKER, words=2)
    with serving("--deploy", path, "--drain-timeout", 600, entry_points=ENTRY_POINTS) as server:
        with calling(server) as busy, calling(server) as idle:
            with pytest.raises(InvalidStatus, match="429"), calling(server):
                pass
            busy.sdk.session.update(session={"type": "realtime", **BY_HAND})
            busy.append(quiet(0.1))
            busy.sdk.response.create()
            assert said(busy.until("response.done")["response"]) == "word word "
            given = notes(tmp_path, "duplex")  # A slow worker may have been sent more by now.
            assert given[given.index("sound") :][:3] == ["sound", "silence", "silence"]
            (tmp_path / "hold-duplex").touch()
            busy.sdk.response.create()
            busy.until("response.created")
            server.process.send_signal(signal.SIGTERM)
            assert closing_code(idle) == 1001
            server.process.send_signal(signal.SIGTERM)
            assert busy.until("response.done")["response"]["status"] == "failed"
            assert closing_code(busy) == 1001
        assert server.process.wait(120) == 0
