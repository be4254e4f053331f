"""Chat through the official SDK, on a real `voice-chat` server."""

import base64
import io
import json
import wave

import numpy as np
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from omni_core import Omni
from omni_core.api import Request
from support.live import calling
from support.runtime import eventually
from support.server import serving
from support.speech import encoded, heard, spoken, words

QUESTION = "What is the capital of France?"
ASKED = [{"role": "user", "content": QUESTION}]
SPEAKING = {"modalities": ["text", "audio"], "max_tokens": 24, "seed": 0}
COLOUR = [
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": "Name another."},
]


@pytest.fixture(scope="module")
def server():
    with serving("voice-chat", "--max-audio-seconds", 5) as server:
        yield server


@pytest.fixture
def chat(server):
    def chat(messages=ASKED, **options):
        answer = server.client.chat.completions.create(
            model="voice-chat", messages=messages, **options
        )
        if options.get("stream"):
            return [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in answer]
        return ChatCompletion.model_validate(answer.to_dict())

    return chat


def text_of(answer):
    return answer.choices[0].message.content


def recording(data):
    part = {"data": base64.b64encode(data).decode(), "format": "wav"}
    return {"type": "input_audio", "input_audio": part}


def test_the_answer_and_its_usage_are_those_of_the_same_pipeline_in_python(chat):
    with Omni("voice-chat") as omni:
        stage = omni._stages[1]
        expected = omni.generate(messages=COLOUR, temperature=2, seed=7, n=2, max_tokens=12)[0]
        count = len(stage._encode(Request(seed=0, prompt=QUESTION)))
    answer = chat(COLOUR, temperature=2, seed=7, n=2, max_completion_tokens=12)
    assert [choice.message.content for choice in answer.choices] == expected.texts
    assert len(set(expected.texts)) == 2
    cut = chat(max_tokens=3, n=2)
    assert [choice.finish_reason for choice in cut.choices] == ["length", "length"]
    usage = cut.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (count, 6)
    assert usage.total_tokens == count + 6
    assert 0 < chat(max_tokens=1).usage.prompt_tokens_details.cached_tokens < count


def test_the_fewest_arguments_give_text_alone(server, chat):
    speeches = server.metric(sample := 'omni_stage_seconds_count{kind="speech",stage="2"}')
    answer = chat()
    assert "Paris" in text_of(answer)
    assert answer.choices[0].message.audio is None
    assert server.metric(sample) == speeches


def test_a_stream_joins_up_to_the_whole_answer(server, chat):
    whole = chat(max_tokens=12)
    *chunks, last = chat(max_tokens=12, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert len(choices) > 4
    assert "".join(choice.delta.content or "" for choice in choices) == text_of(whole)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == [
        whole.choices[0].finish_reason
    ]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_stop_system_and_extra_options_take_effect(chat):
    plain = text_of(chat(max_tokens=16))
    assert text_of(chat(max_tokens=16, stop=["Paris"])) == plain[: plain.index("Paris")]
    assert text_of(chat(max_tokens=16, temperature=2, extra_body={"top_k": 1})) == plain
    told = [[{"role": role, "content": "Be brief."}, *ASKED] for role in ("system", "developer")]
    counts = {chat(messages, max_tokens=1).usage.prompt_tokens for messages in told}
    assert len(counts) == 1
    assert counts != {chat(max_tokens=1).usage.prompt_tokens}


def test_a_spoken_question_gets_a_spoken_answer_that_the_next_turn_can_name(chat):
    question = [{"role": "user", "content": [recording(encoded(spoken(QUESTION)))]}]
    message = (
        chat(question, audio={"voice": "alloy", "format": "mp3"}, **SPEAKING).choices[0].message
    )
    assert "Paris" in message.content
    assert message.audio.transcript == message.content
    assert "paris" in words(heard(base64.b64decode(message.audio.data)))
    by_id = {"role": "assistant", "audio": {"id": message.audio.id}}
    by_words = {"role": "assistant", "content": message.content}
    follow = {"role": "user", "content": "And of Spain?"}
    answers = [chat([*ASKED, turn, follow], max_tokens=8) for turn in (message, by_id, by_words)]
    assert len({(text_of(reply), reply.usage.prompt_tokens) for reply in answers}) == 1


def test_vllm_omnis_clients_are_answered_aloud(server):
    url = f"data:audio/wav;base64,{base64.b64encode(encoded(spoken(QUESTION))).decode()}"
    stages = [{"max_tokens": 9, "seed": 42}, {"temperature": 0.0, "detokenize": True, "seed": 42}]
    body = said({"type": "audio_url", "audio_url": {"url": url}}) | {"modalities": ["audio"]}
    answer = server.http.post(
        "/v1/chat/completions", json=body | {"extra_body": {"sampling_params_list": stages}}
    ).json()
    assert (answer["seed"], answer["usage"]["completion_tokens"] <= 9) == (42, True)
    assert "Paris" in answer["choices"][0]["message"]["audio"]["transcript"]


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_is_not_spoken(chat, streams):
    tool = {"type": "function", "function": {"name": "wave"}}
    fields = SPEAKING | {"tools": [tool], "tool_choice": tool, "max_tokens": 60, "stream": streams}
    answer = chat(**fields)
    if streams:
        deltas = [chunk.choices[0].delta for chunk in answer]
        assert any(delta.tool_calls for delta in deltas)
        assert not any(d.audio and (d.audio.data or d.audio.transcript) for d in deltas)
    else:
        message = answer.choices[0].message
        assert (message.tool_calls[0].function.name, message.audio.transcript) == ("wave", "")
        with wave.open(io.BytesIO(base64.b64decode(message.audio.data))) as sound:
            assert sound.getnframes() == 0


def test_a_transcription_takes_the_fields_of_vllms_clients(server):
    fields = {"language": "", "seed": "-1", "stream": "true", "stream_include_usage": "true"}
    fields |= {"stream_continuous_usage_stats": "true"}
    files = {"file": ("question.wav", encoded(spoken(QUESTION)))}
    lines = server.http.post("/v1/audio/transcriptions", data=fields, files=files).text.split(
        "\n\n"
    )
    events = [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
    assert "france" in words(events[-1]["text"])
    assert all(event["usage"]["seconds"] > 1 for event in events)


def test_streamed_speech_joins_up_in_the_sdks_own_accumulator(server, chat):
    audio = {"voice": "alloy", "format": "pcm16"}
    whole = chat(audio=audio, **SPEAKING).choices[0].message.audio
    chunks = chat(audio=audio, stream=True, **SPEAKING)
    deltas = [chunk.choices[0].delta.audio for chunk in chunks if chunk.choices[0].delta.audio]
    sound = b"".join(base64.b64decode(delta.data or "") for delta in deltas)
    assert abs(len(sound) - len(base64.b64decode(whole.data))) <= 4
    assert "paris" in words(heard((np.frombuffer(sound, "<i2"), 24000)))
    arguments = {"model": "voice-chat", "messages": ASKED, "audio": audio, **SPEAKING}
    with server.client.chat.completions.stream(**arguments) as stream:
        stream.until_done()
        final = stream.current_completion_snapshot.choices[0].message.audio
    assert (final.transcript, final.id.count("audio_")) == (whole.transcript, 1)


def picture():
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("request_of", "message"),
    [
        (lambda: {"reasoning_effort": "high"}, "cannot honour `reasoning_effort"),
        (lambda: {"extra_body": {"topk": 1}}, "Did you mean 'top_k'"),
        (lambda: {"temperature": 3, "stream": True}, "`temperature` must be"),
        (lambda: {"n": 17}, "--max-n"),
        (lambda: {"audio": {"voice": "alloy", "format": "wav"}}, "`modalities`"),
        (lambda: {"modalities": ["image"]}, "It can do: chat"),
        (lambda: {"messages": [{"role": "user", "content": "a " * 9000}]}, "max_model_len"),
        (lambda: {"messages": [{"role": "assistant", "audio": {"id": "x"}}, *ASKED]}, "expired"),
        (lambda: said(picture()), "reads no pictures"),
        (lambda: said(recording(b"not a sound")), "not a sound"),
        (lambda: said(*[recording(encoded(spoken(QUESTION)))] * 4), "--max-audio-seconds"),
        (lambda: said({"type": "text", "text": " "}), "no words"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(chat, request_of, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(**request_of())
    assert message in refusal.value.body["message"]


def test_fields_that_ask_for_nothing_are_accepted(chat):
    idle = {"tools": [], "store": False, "user": "u", "response_format": {"type": "text"}}
    idle |= {"reasoning_effort": "none"}  # This model does not reason.
    assert text_of(chat(max_tokens=4, **idle)) == text_of(chat(max_tokens=4))


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_no_client_finds_anothers_prompt_in_the_cache(chat, field):
    def cached(value, **more):
        answer = chat(max_tokens=1, extra_body={field: value}, **more)
        return answer.usage.prompt_tokens_details.cached_tokens

    spoken = {"modalities": ["text", "audio"]} if field == "user" else {}
    assert [cached("ada"), cached("bob", **spoken), cached("ada", **spoken)] == [0, 0, 32]


def test_live_sessions_share_no_prefix(server):
    def cached(call):
        response = call.answer("Hi", max_output_tokens=1, output_modalities=["text"])
        return response["usage"]["input_token_details"]["cached_tokens"]

    with calling(server) as first, calling(server) as second:
        assert cached(first) == cached(second) == 0 < cached(first)


@pytest.mark.parametrize(
    ("content", "count"), [("word " * 19_760, 330), ("a " * 9000, 1)], ids=["huge", "long"]
)
def test_a_chat_that_cannot_fit_has_openais_code(server, content, count):
    body = {"messages": [{"role": "user", "content": content}] * count}
    refusal = server.http.post("/v1/chat/completions", json=body)
    error = refusal.json()["error"]
    assert (refusal.status_code, error["code"]) == (400, "context_length_exceeded")
    assert ("at least" in error["message"]) == (count > 1)


def test_a_route_that_the_stages_cannot_serve_says_what_they_can(server):
    for call in (server.client.images.generate, server.client.videos.create):
        with pytest.raises(openai.BadRequestError, match=r"/v1/chat.*/v1/audio/speech") as refusal:
            call(prompt="a cat")
        assert refusal.value.code == "unsupported_route"


def test_a_client_that_leaves_stops_the_real_engine(server):
    finished = server.metric(sample := 'omni_stage_seconds_count{kind="text",stage="1"}')
    endless = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}, "stream": True}
    with server.client.chat.completions.create(model="", messages=ASKED, **endless) as stream:
        next(stream)
    eventually(lambda: not server.stages()[1]["requests"])
    assert server.metric(sample) == finished


def test_first_token_and_first_audio_are_measured(server, chat):
    samples = "omni_first_token_seconds_count", "omni_first_audio_seconds_count"
    before = [server.metric(name) for name in samples]
    chat(max_tokens=2)
    chat(**SPEAKING | {"max_tokens": 4})
    assert [server.metric(name) - was for name, was in zip(samples, before, strict=True)] == [2, 1]


def test_a_picture_model_answers_with_pictures(checkpoint):
    folder, options = checkpoint("stable_diffusion"), {"num_inference_steps": 4}
    start = picture()
    with Omni(folder) as omni:
        expected = omni.generate("a cat", seed=3, n=2, **options)[0].images
        black = Image.new("RGB", (8, 8))
        edited = omni.generate("a cat", seed=3, input=black, **options)[0].images[0]

    def decoded(parts):
        (part,) = parts
        return np.array(Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"][22:]))))

    with serving(folder) as server:

        def chat(*parts, **more):
            asked = said({"type": "text", "text": "a cat"}, *parts) | more
            create = server.client.chat.completions.create
            return create(model=server.model, seed=3, extra_body=options, **asked)

        for choice, image in zip(chat(n=2).choices, expected, strict=True):
            assert np.array_equal(decoded(choice.message.content), image)
        assert np.array_equal(decoded(chat(start).choices[0].message.content), edited)
        (parts,) = filter(None, (chunk.choices[0].delta.content for chunk in chat(stream=True)))
        assert abs(decoded(parts).astype(int) - np.array(expected[0])).max() <= 1
        idle = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "logprobs": False}
        later = chat(messages=COLOUR, reasoning_effort="none", user="ada", **idle).to_dict()
        assert [notice["code"] for notice in later["notices"]] == ["earlier_messages_ignored"]
        with pytest.raises(openai.BadRequestError, match="system message"):
            chat(messages=[{"role": "system", "content": "Be bold."}, *ASKED])
