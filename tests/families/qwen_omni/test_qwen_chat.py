"""Qwen3-Omni's three stages through the server, `Omni` and the command, on a tiny checkpoint."""

import base64
import io
import wave

import numpy as np
import openai
import pytest

from omni_core import Omni
from omni_core.api import Audio, InputError, Notice, Text
from omni_core.cli import main
from support.deploy import FIXTURES
from support.live import calling
from support.qwen import LENGTH, QUESTION, StockThinker, picture, sound
from support.server import serving

SHORT = '{"1": {"default_sampling_params": {"max_tokens": 6, "min_tokens": 6}}}'
LATER = [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Are you sure?"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return StockThinker("qwen3_omni", tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def omni(model):
    with Omni(model.folder, stage_overrides=SHORT) as omni:
        yield omni


@pytest.fixture(scope="module")
def server(model):
    arguments = "--deploy", "qwen3-omni", "--stage-overrides", SHORT, "--max-pixels", 10_000
    with serving(model.folder, *arguments) as server:
        yield server


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def wav(samples, rate):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def part(media, **more):
    if isinstance(media, tuple):
        data = base64.b64encode(wav(*media)).decode()
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    url = f"data:image/png;base64,{base64.b64encode(png(media)).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}


def chat(server, parts, later=(), **options):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}, *later]
    return server.client.chat.completions.create(
        model=server.model, messages=messages, max_tokens=LENGTH, **options
    )


def served(server):
    labels = (f'kind="{stage["kind"]}",stage="{stage["stage_id"]}"' for stage in server.stages())
    return [server.metric(f"omni_stage_seconds_count{{{label}}}") for label in labels]


def test_chat_sees_and_hears_in_any_turn_and_text_alone_skips_the_audio_stages(server, model):
    media, before = [picture(0), sound(0), picture(1)], served(server)
    first, second = (chat(server, map(part, media), later) for later in ((), LATER))
    assert first.choices[0].message.content == model.text(media)
    assert first.choices[0].message.audio is None
    assert first.usage.prompt_tokens == len(model.expected(media)[1]["ids"]) - LENGTH + 1
    assert second.choices[0].message.content == model.text(media, later=LATER)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens // 16 * 16
    assert np.subtract(served(server), before).tolist() == [2, 0, 0]


def test_chat_speaks_as_python_does_whole_and_streamed(server, omni, model):
    media, before = [sound(3), picture(3)], served(server)
    asked = {"modalities": ["text", "audio"], "audio": {"voice": "aiden", "format": "pcm16"}}
    (direct,) = omni.generate(QUESTION, input=media, max_tokens=LENGTH, voice="aiden", seed=5)
    whole = chat(server, map(part, media), seed=5, **asked).choices[0].message
    assert whole.content == whole.audio.transcript == direct.text == model.text(media)
    samples = np.frombuffer(base64.b64decode(whole.audio.data), "<i2") / 32767
    assert np.abs(samples).max() > 0.01
    np.testing.assert_allclose(samples, direct.audio.waveform[0], atol=1e-3)

    events = chat(server, map(part, media), seed=5, stream=True, **asked)
    pieces = [event.to_dict()["choices"][0]["delta"].get("audio", {}) for event in events]
    assert "".join(piece.get("transcript", "") for piece in pieces) == direct.text
    data = b"".join(base64.b64decode(piece.get("data", "")) for piece in pieces)
    np.testing.assert_allclose(np.frombuffer(data, "<i2") / 32767, samples, atol=1e-3)
    assert np.subtract(served(server), before).tolist() == [2, 2, 2]


def test_speech_that_was_cut_is_reported_though_its_text_ended_by_itself(server, model):
    tokens = model.expected([])[0]
    ends = {"extra_body": {"stop_token_ids": [max(tokens, key=tokens.index)]}}
    written = chat(server, [], **ends).to_dict()
    assert (written["choices"][0]["finish_reason"], "notices" in written) == ("stop", False)

    asked = {"modalities": ["text", "audio"], "seed": 5, **ends}
    whole = chat(server, [], **asked).to_dict()
    *_, last = (event.to_dict() for event in chat(server, [], stream=True, **asked))
    for answer in (whole, last):
        assert answer["choices"][0]["finish_reason"] == "length"
        assert [notice["code"] for notice in answer["notices"]] == ["speech_truncated"]


def test_each_stage_takes_its_entry_of_a_sampling_params_list(server):
    def speech(**talker):
        vocoder = {"temperature": 0.0, "top_k": -1, "max_tokens": 65536, "detokenize": True}
        stages = {"sampling_params_list": [{"seed": 5}, {"seed": 5, **talker}, vocoder]}
        answer = chat(server, [], modalities=["text", "audio"], extra_body=stages)
        return answer.choices[0].message.audio.data

    usual = speech()
    assert len(speech(max_tokens=3, detokenize=False)) < len(usual)
    assert speech(temperature=2, top_k=0) != usual == speech()


def test_chat_refuses_what_it_would_not_honour(server, tmp_path):
    picture(0).save(path := tmp_path / "picture.png")
    tool = {"type": "function", "function": {"name": "look"}}
    forced_call = {"tools": [tool], "tool_choice": "required"}
    misspelt = {"sampling_params_list": [{}, {"topp": 1}]}
    for message, (parts, options) in {
        "data URI": ([{"type": "image_url", "image_url": {"url": str(path)}}], {}),
        "--max-pixels": ([part(picture(0, (101, 100)))], {}),
        "16 pictures": ([part(picture(0, (8, 8)))] * 17, {}),
        "'top_p'": ([], {"modalities": ["audio"], "extra_body": misspelt}),
        "speak the model's tool calls": ([], {"modalities": ["audio"], **forced_call}),
        "too short": ([part(sound(0, 0.01))], {}),
        "`language`": ([part(sound(0))], {"extra_body": {"language": "en"}}),
        "no words": ([], {"later": [{"role": "user", "content": " "}]}),
        "chelsie": ([], {"modalities": ["audio"], "audio": {"voice": "x", "format": "wav"}}),
    }.items():
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, parts, **options)
    assert server.client.models.list().data[0].abilities == ["chat", "spoken chat"]


def test_a_live_session_has_its_typed_turn_answered_aloud(server, model):
    with calling(server) as call:
        response = call.answer(QUESTION, max_output_tokens=LENGTH)
    (item,) = response["output"]
    assert [notice["code"] for notice in response["notices"]] == ["speech_truncated"]
    assert item["content"][0]["transcript"] == model.text([])
    assert call.sound()


def test_python_asks_for_text_alone_with_modalities(omni, model):
    def kinds(**options):
        chunks = omni.stream(QUESTION, input=picture(0), max_tokens=LENGTH, **options)
        return {(type(chunk), chunk.stage) for chunk in chunks}

    assert kinds() == kinds(modalities=["text", "audio"]) == {(Text, 0), (Notice, 1), (Audio, 2)}
    assert kinds(modalities=["text"]) == {(Text, 0)}
    (result,) = omni.generate(QUESTION, max_tokens=LENGTH, modalities=["text"])
    assert (result.text, result.audio) == (model.text([]), None)
    for options in ({"modalities": ["image"]}, {"modalities": []}):
        with pytest.raises(InputError, match="`modalities` must be"):
            kinds(**options)
    with pytest.raises(InputError, match="voice"):
        kinds(modalities=["text"], voice="aiden")


def test_the_command_runs_vllm_omnis_keys_and_its_output_decides_on_speech(model, tmp_path):
    (seen := tmp_path / "seen.png").write_bytes(png(picture(0)))
    (heard := tmp_path / "heard.wav").write_bytes(wav(*sound(0)))
    command = ["generate", model.folder, "--omni", "--deploy-config", FIXTURES / "qwen-omni.yaml"]
    command += ["--input", seen, "--input", heard, "--prompt", QUESTION, "--debug", "-o"]
    for name in ("answer.txt", "answer.wav"):
        assert main([*map(str, command), str(tmp_path / name)]) == 0
    written = (tmp_path / "answer.txt").read_bytes().decode()
    assert written.removesuffix("\n") == model.text([picture(0), sound(0)])
    with wave.open(str(tmp_path / "answer.wav")) as spoken:
        assert spoken.getframerate() == 24000
        assert 4 * 1920 < spoken.getnframes() <= 6 * 1920  # The Talker's own `max_tokens`.


def test_more_ranks_than_the_thinker_has_heads_are_refused_by_the_plan(model, capsys):
    overrides = '{"0": {"tensor_parallel_size": 8}}'
    assert main(["plan", str(model.folder), "--stage-overrides", overrides]) == 2
    assert "`tensor_parallel_size: 8` cannot divide this model" in capsys.readouterr().out
