"""`omni serve A B C` answers each request with the model that it names, and embeds texts."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer
from starlette.testclient import TestClient

import omni_core
from omni_core.config.deploy.several import SeveralModels
from omni_core.config.server import ServerSettings
from omni_core.server.app import build_app
from omni_core.server.errors import ApiError, shutting_down
from omni_core.server.service import Service
from support import jobs, live
from support.embedding_models import MINILM, tiny_encoder
from support.server import serving
from support.speech import VOICES, WHISPER
from support.text import SMOL

TEXTS = ["The cat sat on the mat.", "What is the capital of France?", "Hi"]
serve = jobs.serve  # It installs the stand-in for a video model.


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def server(tiny):
    """The tiny encoder runs in a worker process."""
    models = {"voice": VOICES, "chat": SMOL, "minilm": MINILM, "tiny": tiny, "ears": WHISPER}
    names = [f"--served-model-name={name}" for name in models]
    in_worker = json.dumps({"3": {"distributed_executor_backend": "mp"}})
    with serving(*models.values(), *names, "--stage-overrides", in_worker) as server:
        yield server


def vectors(answer):
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return np.array([entry.embedding for entry in answer.data])


def test_exactly_the_named_models_are_listed(server):
    assert [(model.id, model.abilities) for model in server.client.models.list()] == [
        ("voice", ["speech"]),
        ("chat", ["chat", "spoken chat"]),
        ("minilm", ["embeddings"]),
        ("tiny", ["embeddings"]),
        ("ears", ["transcription"]),
    ]


def test_the_chat_model_hears_and_speaks_through_the_others(server):
    question = server.client.audio.speech.create(
        model="voice", input=TEXTS[1], voice="default", response_format="wav"
    )
    heard = server.client.audio.transcriptions.create(model="ears", file=question.content)
    assert "capital of france" in heard.text.lower()
    sound = {"data": base64.b64encode(question.content).decode(), "format": "wav"}
    answer = server.client.chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": [{"type": "input_audio", "input_audio": sound}]}],
        modalities=["text", "audio"],
        audio={"voice": "default", "format": "wav"},
        temperature=0,
        max_tokens=10,
    )
    audio = answer.choices[0].message.audio
    assert (answer.model, "Paris" in audio.transcript) == ("chat", True)
    assert len(base64.b64decode(audio.data)) > 20_000


def test_a_live_session_hears_and_speaks_through_the_others(server):
    with server.client.realtime.connect(model="chat") as sdk:
        call = live.Call(sdk)
        assert call.until("session.created")["session"]["model"] == "chat"
        sdk.session.update(session={"type": "realtime", **live.BY_HAND})
        call.append(live.pcm(live.speech(TEXTS[1])))
        sdk.input_audio_buffer.commit()
        sdk.response.create(response={"max_output_tokens": 2})
        (item,) = call.until("response.done")["response"]["output"]
    assert "France" in call.of("transcription.completed")[0]["transcript"]
    assert item["content"][0]["transcript"].strip()
    assert call.sound()


def test_a_request_gets_the_model_that_it_names_or_the_only_one_that_can_answer(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert server.http.post("/v1/chat/completions", json=body).json()["model"] == "chat"
    error = server.http.post("/v1/embeddings", json={"input": "Hi"}).json()["error"]
    assert error["code"] == "model_required"
    assert "'minilm' or 'tiny'" in error["message"]
    with pytest.raises(openai.BadRequestError, match="chat cannot do embeddings"):
        server.client.embeddings.create(model="chat", input="Hi")
    with pytest.raises(openai.BadRequestError, match=r"tiny cannot do chat.*ask for 'chat'"):
        server.client.chat.completions.create(model="tiny", **body)
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="text-embedding-3-small", input="Hi")


def test_embeddings_are_sentence_transformers(server):
    stock = SentenceTransformer(MINILM, device="cpu")
    tokens = sum(map(len, stock.tokenizer(TEXTS)["input_ids"]))
    for format in ({}, {"encoding_format": "float"}):  # The SDK asks for base64, and decodes it.
        answer = server.client.embeddings.create(model="minilm", input=TEXTS, user="a", **format)
        np.testing.assert_allclose(vectors(answer), stock.encode(TEXTS), atol=1e-5)
        assert (answer.model, answer.usage.prompt_tokens) == ("minilm", tokens)
    short = server.client.embeddings.create(model="minilm", input=TEXTS[0], dimensions=32)
    expected = stock.encode(TEXTS[:1], truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(short), expected, atol=1e-5)


def test_the_largest_request_and_small_ones_beside_it_keep_their_own_vectors(server, tiny):
    texts = [str(number**2) for number in range(2048)]
    expected = SentenceTransformer(tiny, device="cpu").encode(texts, batch_size=512)

    def embed(input):
        return vectors(server.client.embeddings.create(model="tiny", input=input))

    with ThreadPoolExecutor(8) as pool:
        whole, *singles = pool.map(embed, [texts, *texts[:24]])
    np.testing.assert_allclose(whole, expected, atol=1e-4)
    np.testing.assert_allclose(np.concatenate(singles), expected[:24], atol=1e-4)


def test_a_long_text_is_refused_unless_it_may_be_cut(server):
    request = {"model": "tiny", "input": ["a", "b " * 100]}
    with pytest.raises(openai.BadRequestError, match="Text 1 has 102 tokens") as refusal:
        server.client.embeddings.create(**request)
    assert refusal.value.code == "context_length_exceeded"
    answer = server.client.embeddings.create(**request, extra_body={"truncate": True})
    assert answer.usage.total_tokens == 3 + 64
    assert [notice["code"] for notice in answer.notices] == ["input_truncated"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ({"input": [9906, 1917]}, "token ids"),
        ({"input": []}, "0 texts"),
        ({"input": ["a"] * 2049}, "2049 texts"),
        ({"input": ["a" * 100_000] * 41}, "4100000 characters"),
        ({"input": "\ud83d"}, "input"),
        ({"dimensions": 33}, "vectors have 32"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"prompt_name": "passage"}, "prompt_name"),
        ({"texts": ["b"]}, "called `input`"),
        ({"input_type": "query"}, "input_type"),
    ],
)
def test_refusals(server, fields, message):
    body = json.dumps({"model": "tiny", "input": "a", **fields})
    headers = {"Content-Type": "application/json"}
    answer = server.http.post("/v1/embeddings", content=body, headers=headers)
    assert answer.status_code == 400
    assert message in answer.json()["error"]["message"]


def test_a_request_needs_no_name_for_the_only_able_model_in_a_deploy_file(
    tiny, checkpoint, tmp_path
):
    models = [tiny, str(checkpoint("ddpm"))]
    stages = [{"stage_id": i, "model": model, "inputs": []} for i, model in enumerate(models)]
    (file := tmp_path / "two.yaml").write_text(json.dumps({"stages": stages}))
    with omni_core.Omni(SeveralModels([file, checkpoint("ddpm")])) as omni:
        service = Service(omni, ServerSettings(), None, None)
        assert tiny in service.models
        assert service.model(None, "embeddings").name == str(file)
        with pytest.raises(ApiError, match="Several models here can do images"):
            service.model(None, "images")


@pytest.mark.usefixtures("serve")
def test_a_job_survives_a_restart_with_other_models_in_another_order(tiny, tmp_path, monkeypatch):
    for name in "ab":
        stage = {"stage_id": 0, "kind": "film", "model": f"acme/film-{name}"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"stages": [stage]}))

    @contextmanager
    def videos_of(service):
        with TestClient(build_app(service), "http://127.0.0.1") as http:
            yield jobs.Videos(http)
            http.portal.call(service.draining.set)
            service.pipeline.stop_requests(shutting_down())

    def served(models, use):
        """Calls `use` in place of uvicorn, which would run until a signal came."""
        results = []

        def run(service, *_, **__):
            with videos_of(service) as videos:
                results.append(use(videos))

        monkeypatch.setattr("omni_core.server.lifetime.serve", run)
        omni_core.serve(models, port=0)
        return results[0]

    job = served(["a.yaml", "b.yaml"], lambda videos: videos.held(model="b.yaml"))
    (tmp_path / "gate").touch()
    video = served(["b.yaml", tiny, "a.yaml"], lambda videos: videos.ended(job))
    assert (video["status"], jobs.maker_of(video)) == ("completed", "acme/film-b")
