"""In a deploy file of several independent models, the one that a request names answers it."""

import base64
import io
import json
import wave

import pytest
from PIL import Image

from support.families import read_mp4, uri
from support.live import BY_HAND, Call, b64
from support.named_stages import ENTRY_POINTS
from support.server import serving

STAGES = {
    1: ("hears", "ears-a", []),
    2: ("hears", "ears-b", []),
    3: ("writes", "chat-a", [2]),
    4: ("writes", "chat-b", []),
    5: ("speaks", "voice-a", []),
    6: ("speaks", "voice-b", []),
    7: ("draws", "draw-a", []),
    8: ("draws", "draw-b", []),
    9: ("films", "film-a", []),
    10: ("films", "film-b", []),
    11: ("acts", "robot", []),
    12: ("acts", "robot", []),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    stages = [
        {"stage_id": stage_id, "kind": kind, "model": model, "inputs": inputs}
        for stage_id, (kind, model, inputs) in STAGES.items()
    ]
    file = tmp_path_factory.mktemp("models") / "many.yaml"
    file.write_text(json.dumps({"stages": stages}))
    with serving("--deploy", file, entry_points=ENTRY_POINTS) as server:
        yield server


def recording():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(b"\1\0" * 1600)
    return file.getvalue()


def chat(server, model, content="Hi"):
    messages = [{"role": "user", "content": content}]
    return server.client.chat.completions.create(model=model, messages=messages)


def width(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded))).width


def test_each_model_is_listed_with_its_own_abilities(server):
    listed = {model.id: model.abilities for model in server.client.models.list()}
    names = {model for _, model, _ in STAGES.values()}
    assert listed.keys() == {"many", "robot@11", "robot@12", *names}
    assert (listed["chat-a"], listed["chat-b"]) == (["chat", "transcription"], ["chat"])
    assert server.client.models.retrieve("draw-a").abilities == ["images"]


@pytest.mark.parametrize(("model", "stage"), [("chat-a", 3), ("chat-b", 4), ("many", 3)])
def test_chat(server, model, stage):
    answer = chat(server, model)
    assert (answer.model, answer.choices[0].message.content) == (model, f"{stage} read Hi")


def test_a_recording_in_a_chat_goes_to_the_models_own_transcriber_if_it_has_one(server):
    part = {"type": "input_audio", "input_audio": {"data": b64(recording()), "format": "wav"}}
    answers = [chat(server, model, [part]).choices[0].message for model in ("chat-a", "chat-b")]
    assert [answer.content for answer in answers] == ["3 read what 2 heard", "4 read what 1 heard"]


def test_transcriptions(server):
    for model, stage in (("ears-a", 1), ("ears-b", 2)):
        answer = server.client.audio.transcriptions.create(model=model, file=recording())
        assert answer.text == f"what {stage} heard"


def test_speech_and_voices(server):
    for model, stage in (("voice-a", 5), ("voice-b", 6)):
        answer = server.client.audio.speech.create(
            model=model, input="Hi", voice="default", response_format="pcm"
        )
        assert len(answer.content) == 2 * 100 * stage
        voices = server.http.get("/v1/audio/voices", params={"model": model}).json()
        assert voices["default"] == f"voice-{stage}"


def test_images_also_in_a_chat(server):
    for model, stage in (("draw-a", 7), ("draw-b", 8)):
        made = server.client.images.generate(model=model, prompt="a cat").data[0]
        assert width(made.b64_json) == 16 * stage
        body = {"model": model, "messages": [{"role": "user", "content": "a cat"}]}
        answer = server.http.post("/v1/chat/completions", json=body).json()
        (part,) = answer["choices"][0]["message"]["content"]
        assert width(part["image_url"]["url"].partition(",")[2]) == 16 * stage


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_videos_at_once_and_as_jobs(server):
    for model, stage in (("film-a", 9), ("film-b", 10)):
        body = {"model": model, "prompt": "a cat", "fps": 8}
        now = server.http.post("/v1/videos/sync", json=body)
        job = server.http.post("/v1/videos", json=body).json()
        assert server.client.videos.poll(job["id"], poll_interval_ms=20).status == "completed"
        later = server.http.get(f"/v1/videos/{job['id']}/content")
        assert [read_mp4(made.content)[0].shape[2] for made in (now, later)] == [16 * stage] * 2


def test_actions_of_one_checkpoint_that_is_loaded_twice(server):
    body = {"instruction": "Go", "images": [uri(Image.new("RGB", (8, 8)))], "state": [0]}
    for model, stage in (("robot@11", 11), ("robot@12", 12), ("robot", 12)):
        answer = server.http.post("/v1/actions", json={"model": model, **body}).json()
        assert (answer["model"], answer["data"][0]["actions"]) == (model, [[stage]])


def test_realtime_follows_the_model_of_the_address_and_of_an_update(server):
    def said(response):
        return response["output"][0]["content"][0]["text"]

    def heard():
        call.append(b"\1\0" * 4800)
        sdk.input_audio_buffer.commit()
        return call.until("conversation.item.input_audio_transcription.completed")["transcript"]

    with server.client.realtime.connect(model="chat-a") as sdk:
        call = Call(sdk)
        assert call.until("session.created")["session"]["model"] == "chat-a"
        assert said(call.answer("Hi")) == "3 read Hi"
        sdk.session.update(session={"type": "realtime", **BY_HAND})
        assert heard() == "what 2 heard"
        audio = {"input": {"transcription": {"model": "ears-a"}}}
        sdk.session.update(session={"type": "realtime", "model": "chat-b", "audio": audio})
        assert heard() == "what 1 heard"
        assert said(call.answer("Hi")).startswith("4 read")


def test_no_other_model_answers_for_one_that_lacks_the_ability(server):
    answer = server.http.post("/v1/images/generations", json={"model": "chat-a", "prompt": "a"})
    assert answer.status_code == 400
    assert "chat-a cannot do images" in answer.text
    assert "'draw-a' or 'draw-b'" in answer.text
