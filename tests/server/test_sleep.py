"""The sleep and wake routes, on a real server of stand-ins, and on a seeded language model."""

import base64
import io
import json
import signal
import socket
import wave
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import websockets

from support import film, live_stages, named_stages, tiny
from support.live import BY_HAND, calling, notes
from support.runtime import eventually
from support.server import serving

FRIEND = "https://friend.example"
EARS, WRITER, MOUTH, PAINTER, FILM, ROBOT, CLERK = range(7)
STAGES = [
    ("ears", "ears", []),
    ("writer", "writer", [EARS]),
    ("mouth", "voice", [WRITER]),
    ("draws", "painter", []),
    ("film", "film", []),
    ("acts", "robot", []),
    ("writes", "clerk", []),
]
SLEEPERS = list(range(CLERK))
ENTRY_POINTS = "[omni.stages]\n" + "".join(
    module.ENTRY_POINTS.replace("[omni.stages]", "") for module in (live_stages, named_stages, film)
)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sleep")
    stages = [
        {"stage_id": number, "kind": kind, "model": model, "inputs": inputs}
        | {"engine_extras": {"folder": str(folder)}, "breaker_failures": 1}
        | {"enable_sleep_mode": number in SLEEPERS}
        for number, (kind, model, inputs) in enumerate(STAGES)
    ]
    (file := folder / "many.yaml").write_text(json.dumps({"stages": stages}))
    with serving("--deploy", file, "--allow-origin", FRIEND, entry_points=ENTRY_POINTS) as server:
        server.notes, server.model = folder, "voice"
        yield server


@pytest.fixture
def server(started):
    yield started
    assert wake(started, SLEEPERS).status_code == 200


def sleep(server, stage_ids, headers=None, **fields):
    body = {"stage_ids": stage_ids, **fields}
    return server.http.post("/v1/omni/sleep", json=body, headers=headers)


def wake(server, stage_ids):
    return server.http.post("/v1/omni/wakeup", json={"stage_ids": stage_ids})


def refusal(answer):
    return answer.status_code, answer.json()["error"]["code"]


def state(server, stage_id):
    return next(stage["state"] for stage in server.stages() if stage["stage_id"] == stage_id)


def chat(server, model, content="Hi", **fields):
    messages = [{"role": "user", "content": content}]
    return server.client.chat.completions.create(model=model, messages=messages, **fields)


def recording():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(b"\1\0" * 1600)
    return file.getvalue()


def test_the_answers_have_vllm_omnis_shape(server):
    answer = sleep(server, [PAINTER], level=2).json()
    (ack,) = answer["acks"]
    assert (answer["status"], ack["status"], ack["stage_id"]) == ("SUCCESS", "SUCCESS", PAINTER)
    assert set(ack) >= {"task_id", "rank", "freed_bytes", "metadata", "error_msg"}
    assert [ack["stage_id"] for ack in wake(server, [PAINTER, FILM]).json()["acks"]] == [PAINTER]
    skipped = {"status": "SKIPPED", "reason": "Target stages are not sleeping."}
    assert wake(server, [PAINTER]).json() == skipped
    for body in ({"stage_ids": [9]}, {"stage_ids": [0], "level": 3}, {"stage_id": 0}, []):
        assert server.http.post("/v1/omni/sleep", json=body).status_code == 400
    assert server.http.get("/health").json()["status"] == "ok"


def test_every_route_refuses_and_the_other_model_serves(server):
    assert sleep(server, SLEEPERS).status_code == 200
    hello = {"model": "voice", "messages": [{"role": "user", "content": "Hi"}]}
    for path, body in [
        ("chat/completions", hello),
        ("chat/completions", hello | {"stream": True}),
        ("audio/speech", {"input": "Hi"}),
        ("images/generations", {"prompt": "a"}),
        ("videos", {"prompt": "a"}),
        ("videos/sync", {"prompt": "a"}),
        ("actions", {"instruction": "a", "images": ["data:,"], "state": [0]}),
    ]:
        answer = server.http.post(f"/v1/{path}", json=body)
        assert refusal(answer) == (503, "stage_asleep"), path
        assert ") is asleep. Wake it with POST /v1/omni/wakeup" in answer.text
    with pytest.raises(openai.InternalServerError, match=r"Stage 0 \(ears\) is asleep"):
        server.client.audio.transcriptions.create(model="ears", file=("a.wav", recording()))
    with pytest.raises(websockets.InvalidStatus, match="503"), calling(server):
        pass
    assert chat(server, "clerk").choices[0].message.content == "6 read Hi"

    for query in ("", "?ready=true"):
        health = server.http.get(f"/health{query}")
        assert (health.status_code, health.json()["status"]) == (200, "partly_asleep")
    asleep = {model.id: model.asleep for model in server.client.models.list()}
    assert (asleep["painter"], asleep["clerk"]) == (True, False)
    labels = '{kind="draws",stage="3"}'
    names = ("asleep", "healthy", "restarts_total")
    assert [server.metric(f"omni_stage_{name}{labels}") for name in names] == [1, 1, 0]

    wake(server, SLEEPERS)
    assert chat(server, "voice").choices[0].message.content == "Hi "  # No breaker has opened.
    assert server.metric(f"omni_stage_asleep{labels}") == 0


def test_only_an_operator_may_call_and_only_for_stages_that_allow_it(server):
    assert refusal(sleep(server, [CLERK])) == (403, "sleep_not_enabled")
    assert refusal(sleep(server, None)) == (403, "sleep_not_enabled")
    assert server.http.get("/v1/models", headers={"Origin": FRIEND}).status_code == 200
    assert refusal(sleep(server, [FILM], {"Origin": FRIEND})) == (403, "origin_not_allowed")
    through_a_proxy = {"X-Forwarded-For": "192.0.2.1"}  # It is only a header, sent to loopback.
    assert refusal(sleep(server, [FILM], through_a_proxy)) == (403, "api_key_required")
    assert server.http.get("/health").json()["status"] == "ok"


def test_a_running_job_finishes_and_a_stored_one_waits_though_the_client_leaves(server, tmp_path):
    def create(prompt):
        return server.http.post("/v1/videos", json={"prompt": prompt, "num_frames": 2}).json()["id"]

    def job(id):
        return server.http.get(f"/v1/videos/{id}").json()

    running, stored = create(f"wait {tmp_path / 'gate'}"), create("later")
    eventually(lambda: job(running)["progress"])
    assert refusal(sleep(server, [FILM], timeout=0)) == (409, "stage_busy")

    body = json.dumps({"stage_ids": [FILM]})
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"Host: {address.netloc}\r\nContent-Type: application/json\r\n"
        request = f"POST /v1/omni/sleep HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n{body}"
        connection.sendall(request.encode())
        eventually(lambda: state(server, FILM) == "draining")
    eventually(lambda: "POST /v1/omni/sleep 499" in server.log)
    (tmp_path / "gate").touch()
    eventually(lambda: state(server, FILM) == "asleep")
    assert (job(running)["status"], job(stored)["status"]) == ("completed", "queued")
    assert server.http.get(f"/v1/videos/{running}/content").status_code == 200
    wake(server, [FILM])
    eventually(lambda: job(stored)["status"] == "completed")


def sleep_while_held(server, stage_ids, begin):
    """Asks for sleep while the transcriber is working on what `begin` has sent."""
    hold, heard = server.notes / "hold-ears", len(notes(server.notes, "ears"))
    hold.touch()
    with ThreadPoolExecutor(2) as threads:
        try:
            work = threads.submit(begin)
            eventually(lambda: len(notes(server.notes, "ears")) > heard)
            sleeping = threads.submit(sleep, server, stage_ids)
            eventually(lambda: state(server, stage_ids[0]) == "draining")
        finally:
            hold.unlink()
        assert sleeping.result().status_code == 200
        return work.result()


def test_a_chat_whose_recording_is_being_transcribed_gets_its_answer(server):
    sound = {"data": base64.b64encode(recording()).decode(), "format": "wav"}
    content = [{"type": "input_audio", "input_audio": sound}]
    answer = sleep_while_held(server, [WRITER], lambda: chat(server, "voice", content))
    assert answer.choices[0].message.content == f"{len(recording())} samples "


def test_a_live_session_finishes_its_turn_and_keeps_its_audio_and_history(server):
    with calling(server) as call:
        call.sdk.session.update(session={"type": "realtime", **BY_HAND})

        def turn():
            call.sdk.input_audio_buffer.commit()
            call.sdk.response.create()
            return call.until("response.done")["response"]

        call.append(b"\1\0" * 2400)
        assert sleep_while_held(server, [WRITER, EARS], turn)["status"] == "completed"

        call.append(b"\1\0" * 4800)
        call.sdk.input_audio_buffer.commit()
        assert call.until("error")["error"]["code"] == "stage_asleep"
        wake(server, SLEEPERS)
        assert turn()["status"] == "completed"
    said = [message["content"].strip() for message in notes(server.notes, "writer")[-1]]
    assert said == ["2400 samples", "2400 samples", "4800 samples"]


def test_a_language_model_answers_the_same_and_shuts_down_asleep(tmp_path):
    model = tiny.save_text_model(tmp_path)
    with serving(model, "--enable-sleep-mode", "--api-key", "secret") as server:

        def answer():
            return chat(server, server.model, seed=1, max_tokens=8).choices[0].message.content

        expected = answer()
        assert sleep(server, [0], {"Authorization": "Bearer wrong"}).status_code == 401
        for level in (1, 2):
            acks = sleep(server, [0], {"X-Forwarded-For": "192.0.2.1"}, level=level).json()["acks"]
            assert acks[0]["metadata"]["level"] == level
            probes = [server.http.get(path) for path in ("/health", "/health?ready=true")]
            assert [probe.status_code for probe in probes] == [200, 503]
            assert {probe.json()["status"] for probe in probes} == {"asleep"}
            assert wake(server, [0]).json()["status"] == "SUCCESS"
            assert answer() == expected
        assert server.http.post("/v1/omni/sleep", json={"level": 1}).status_code == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0
        assert "Traceback" not in server.log
