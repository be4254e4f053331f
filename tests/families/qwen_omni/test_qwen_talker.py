"""Speech from both Qwen Omni models, on tiny seeded checkpoints, against transformers' own."""

import itertools
import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import yaml

from omni_core import Omni
from omni_core.api import Audio, InputError, Notice, Request, Tensors, Text
from omni_core.config.settings import Settings
from omni_core.families.qwen_omni import seeded as checkpoints
from omni_core.families.qwen_omni.parts import SpeechCheckpoint
from omni_core.integrations.explain import kernel_calls
from omni_core.stages.text.engine import NotReplayableError
from support.qwen import picture, sound
from support.runtime import WORKER, eventually, replicas

TOLERANCE = 1e-3
"""Of each sample, and of the waveform's norm. The models' pages state it."""
FRAMES, TOKENS = 40, 12
GREEDY = {"default_sampling_params": {"temperature": 0, "max_tokens": FRAMES}}
HELLO = [{"role": "user", "content": "Hello"}]
BOTH = pytest.mark.parametrize("model", ["qwen3_omni", "qwen2_5_omni"], indirect=True)
QWEN3 = pytest.mark.parametrize("model", ["qwen3_omni"], indirect=True)
QWEN2_5 = pytest.mark.parametrize("model", ["qwen2_5_omni"], indirect=True)


class Model:
    def __init__(self, name, folder):
        self.folder, self.is_qwen3 = getattr(checkpoints, f"save_{name}")(folder), "3" in name
        self.stock = checkpoints.load_stock(folder)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.penalty = 9.0 if self.is_qwen3 else 1.0  # Or its answer would repeat one token.
        self.omni, self.hello = self.open(), self.expected()

    def open(self, thinker=None, talker=None, vocoder=None, **settings):
        thinker = {"default_sampling_params": {"repetition_penalty": self.penalty}} | (
            thinker or {}
        )
        stages = {"0": thinker, "1": GREEDY | (talker or {}), "2": vocoder or {}}
        return Omni(self.folder, stage_overrides=stages, **{"dtype": "float32"} | settings)

    def expected(self, messages=HELLO, media=None, seed=0, **options):
        """The answer's tokens, its codec frames and its waveform."""
        usual = {"thinker_max_new_tokens": TOKENS, "talker_max_new_tokens": FRAMES}
        usual["thinker_repetition_penalty"] = self.penalty
        inputs = checkpoints.stock_inputs(self.processor, messages, **media or {})
        inputs.pop("num_audio_tokens", None)
        vocoder = self.stock.code2wav if self.is_qwen3 else self.stock.token2wav
        with mock.patch.object(vocoder, "forward", wraps=vocoder.forward) as decode:
            torch.manual_seed(seed)
            tokens, waveform = checkpoints.stock_generate(
                self.stock, inputs, **usual | {"talker_do_sample": False} | options
            )
        codes = decode.call_args.args[0]
        return tokens.tolist(), (codes[0] if self.is_qwen3 else codes).T.tolist(), waveform.numpy()


@pytest.fixture(scope="module")
def models():
    yield (opened := {})
    for model in opened.values():
        model.omni.close()


@pytest.fixture
def model(request, models, tmp_path_factory):
    if request.param not in models:
        models[request.param] = Model(request.param, tmp_path_factory.mktemp("omni"))
    return models[request.param]


@contextmanager
def frames_by_seed(omni):
    """What the Talker hands to the vocoder."""
    found, run = {}, omni._stages[1].run

    def noting(request, emit):
        def note(chunk):
            if isinstance(chunk, Tensors):
                found[request.seed] += chunk.tensors["codes"].tolist()
            emit(chunk)

        found[request.seed] = []
        run(request, note)

    with mock.patch.object(omni._stages[1], "run", noting):
        yield found


def say(omni, **options):
    usual = {"messages": HELLO, "max_tokens": TOKENS, "seed": 0}
    return omni.generate(**usual | options)[0].audio.waveform[0]


def assert_close(waveform, expected):
    assert waveform.shape == expected.shape
    assert expected.std() > 0.05
    assert (abs(expected) == 1).mean() < 0.05
    assert abs(waveform - expected).max() < TOLERANCE
    assert np.linalg.norm(waveform - expected) < TOLERANCE * np.linalg.norm(expected)


def turns(seen, heard):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [seen, {"type": "text", "text": "And this?"}]},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": [heard]},
    ]


@BOTH
def test_greedy_frames_and_sound_are_transformers_own_in_a_batch(model):
    media = {"images": [picture(0)], "audio": [sound(0)[0]]}
    seen = {"type": "image_url", "image_url": {"url": picture(0)}}
    heard = {"type": "input_audio", "input_audio": {"data": sound(0)}}
    other = "Chelsie" if model.is_qwen3 else "Ethan"
    asked = [{}, {"messages": turns(seen, heard)}, {"voice": other.upper()}]
    expected = [
        model.hello,
        model.expected(turns({"type": "image"}, {"type": "audio"}), media, seed=1),
        model.expected(speaker=other, seed=2),
    ]
    with frames_by_seed(model.omni) as frames, ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda i: say(model.omni, seed=i, **asked[i]), range(3)))
    for seed, (_, codes, waveform) in enumerate(expected):
        assert frames[seed] == codes
        assert_close(found[seed], waveform)
    assert frames[1] != frames[0] != frames[2]
    talker, vocoder = model.omni._stages[1], model.omni._stages[2]
    assert len(talker.components) == 1 + model.is_qwen3
    for part in talker.components.values():
        assert {"cpu.paged_attention", "cpu.linear", "cpu.rope"} <= kernel_calls(part).keys()
    assert kernel_calls(vocoder.components["vocoder"])


@BOTH
def test_a_seed_gives_transformers_sampled_frames_alone_or_among_samples(model):
    talker = {"default_sampling_params": {"max_tokens": 12}}
    with model.open(talker=talker) as omni, frames_by_seed(omni) as frames:
        (together,) = omni.generate(messages=HELLO, max_tokens=TOKENS, seed=5, n=2)
        assert_close(together.audios[1].waveform[0], say(omni, seed=6))
    cut = [notice.sample for notice in together.notices if notice.code == "speech_truncated"]
    assert sorted(cut) == [0, 1]
    assert frames[6] == model.expected(seed=6, talker_do_sample=True, talker_max_new_tokens=12)[1]
    assert frames[5] != frames[6]


@BOTH
def test_the_text_and_the_speech_end_on_their_own_tokens(model):
    tokens = model.hello[0]
    assert len(set(tokens)) > TOKENS / 2
    stop = next(token for i, token in enumerate(tokens) if i > 2 and token not in tokens[:i])
    _, longer, _ = model.expected(thinker_eos_token_id=stop)
    assert longer != model.hello[1]
    ours, stock = model.omni._stages[1].components["talker"].lm_head, model.stock.talker.codec_head
    weight, end = stock.weight.detach().clone(), 2150 if model.is_qwen3 else 8294
    weight[end] = 1.01 * weight[longer[20][0]]
    with (
        changed(ours.weight, weight),
        changed(stock.weight, weight),
        frames_by_seed(model.omni) as frames,
    ):
        _, codes, waveform = model.expected(thinker_eos_token_id=stop)
        asked = {"messages": HELLO, "max_tokens": TOKENS, "seed": 0, "stop_token_ids": [stop]}
        (result,) = model.omni.generate(**asked)
        assert_close(result.audio.waveform[0], waveform)
    assert "speech_truncated" not in [notice.code for notice in result.notices]
    assert frames[0] == codes
    assert len(codes) <= 20
    assert len(say(model.omni, max_tokens=1)) == 0


@contextmanager
def changed(weight, value):
    before = weight.detach().clone()
    weight.detach().copy_(value)
    try:
        yield
    finally:
        weight.detach().copy_(before)


@BOTH
def test_sound_comes_while_the_rest_of_the_text_is_held_back(model):
    # The first chunk needs a row of text for each of its frames, and for those it looks ahead to.
    early, length, frames = (8, 30, 60) if model.is_qwen3 else (76, 90, 180)
    talker = {"default_sampling_params": {"temperature": 0, "max_tokens": frames}}
    heard, made, chunks = threading.Event(), queue.SimpleQueue(), []
    with model.open(talker=talker) as omni, ThreadPoolExecutor(1) as threads:
        start = omni._stages[0].engine.start

        def pass_on(deliver):
            for count in range(length):
                if count == early:
                    heard.wait(120)  # The limit only ends a test that has failed.
                deliver(made.get(timeout=120))

        def held(prompt, sampling, deliver):
            threads.submit(pass_on, deliver)
            return start(prompt, sampling, made.put)

        omni._stages[0].engine.start = held
        for chunk in omni.stream(messages=HELLO, max_tokens=length, seed=0):
            chunks.append(chunk)
            if isinstance(chunk, Audio) and not heard.is_set():
                assert (
                    sum(len(chunk.tokens) for chunk in chunks if isinstance(chunk, Text)) <= early
                )
                heard.set()
    tokens, _, waveform = model.expected(
        thinker_max_new_tokens=length, talker_max_new_tokens=frames
    )
    assert [
        token for chunk in chunks if isinstance(chunk, Text) for token in chunk.tokens
    ] == tokens
    pieces = [chunk.waveform[0] for chunk in chunks if isinstance(chunk, Audio)]
    assert_close(np.concatenate(pieces), waveform)
    assert {type(chunk) for chunk in chunks} == {Text, Notice, Audio}
    if model.is_qwen3:
        assert [round(len(piece) / 1920) for piece in pieces] == [4, 25, 25, 5]
    else:
        assert len(pieces) == 3


@QWEN3
def test_chunks_of_other_sizes_join_up_past_transformers_own_seam(model, tmp_path):
    extra = {"initial_codec_chunk_frames": 1, "codec_chunk_frames": 110}
    file = {
        "connectors": {"mine": {"name": "SharedMemoryConnector", "extra": extra}},
        "stages": [{"stage_id": 2, "input_connectors": {"from_stage_1": "mine"}}],
    }
    (path := tmp_path / "deploy.yaml").write_text(yaml.safe_dump(file))
    codes, chunks = torch.randint(2048, (340, 4), generator=torch.Generator().manual_seed(0)), []
    with model.open(deploy=path) as omni, torch.no_grad():
        upstream = [Tensors(sample=0, tensors={"codes": frames}) for frames in codes.split(7)]
        omni._stages[2].run(Request(seed=0, upstream=upstream), chunks.append)
        expected = model.stock.code2wav.chunked_decode(codes.T[None]).flatten().numpy()
    pieces = [chunk.waveform[0] for chunk in chunks if isinstance(chunk, Audio)]
    assert [round(len(piece) / 1920) for piece in pieces] == [1, 110, 110, 110, 9]
    assert_close(np.concatenate(pieces), expected)


@BOTH
def test_a_preempted_request_fails_clearly_and_alone(model):
    # Either request fills the cache by its end, and neither goes on until both have begun.
    blocks = 4 if model.is_qwen3 else 6
    size = blocks * model.omni._stages[1].engine.decoder.block_bytes
    with model.open(talker={"kv_cache_memory_bytes": size}) as omni:
        effective = omni.status()["stages"][1]["effective"]
        assert (effective["engine"], effective["replayable"]) == ("embedded", False)
        engine, both = omni._stages[1].engine, threading.Barrier(2, timeout=120)
        start = engine.start

        def together(*arguments):
            running = start(*arguments)
            both.wait()
            return running

        with mock.patch.object(engine, "start", together), ThreadPoolExecutor(2) as threads:
            calls = [threads.submit(say, omni) for _ in range(2)]
        served, failed = sorted(calls, key=lambda call: call.exception() is not None)
        with pytest.raises(NotReplayableError, match=r"cannot replay.*kv_cache_memory_bytes"):
            failed.result()
        assert_close(served.result(), model.hello[2])
        assert_close(say(omni), model.hello[2])
        assert omni.status()["healthy"]


def leave_at_the_first_sound(omni):
    stream = omni.stream(messages=HELLO, max_tokens=TOKENS, seed=0)
    next(chunk for chunk in stream if isinstance(chunk, Audio))
    stream.close()
    eventually(lambda: not any(stage["requests"] for stage in omni.status()["stages"]))


@BOTH
def test_a_reader_that_leaves_stops_the_talker_and_frees_its_cache(model):
    endless = {"default_sampling_params": {"temperature": 0, "max_tokens": 10**6}}
    with model.open(talker=endless) as omni, frames_by_seed(omni) as frames:
        scheduler = omni._stages[1].engine.scheduler
        for _ in range(2):
            leave_at_the_first_sound(omni)
            eventually(lambda: not scheduler.running)
            assert len(frames[0]) < 20_000  # Queues keep it short, however slow we are.
            assert frames[0][:4] == model.hello[1][:4]


@QWEN3
def test_requests_share_batches_and_one_that_stalls_or_leaves_harms_no_other(model):
    talker, stalled = model.omni._stages[1], threading.Event()
    run, start, all_begun = talker.run, talker.engine.start, threading.Barrier(3, timeout=120)

    def together(*arguments):
        running = start(*arguments)
        all_begun.wait()
        return running

    def disturbed(request, emit):
        frames = itertools.count()

        def emit_or_fail(chunk):
            if request.seed and isinstance(chunk, Tensors) and next(frames) == FRAMES // 2:
                if request.seed == 2:
                    stalled.wait(120)  # The limit only ends a test that has failed.
                raise InputError("The reader has left.")
            emit(chunk)

        run(request, emit_or_fail)

    with (
        mock.patch.object(talker, "run", disturbed),
        mock.patch.object(talker.engine, "start", together),
        mock.patch.object(talker._script, "frames", wraps=talker._script.frames) as frames,
        ThreadPoolExecutor(3) as threads,
    ):
        served, leaving, stalling = (threads.submit(say, model.omni, seed=i) for i in range(3))
        assert_close(served.result(), model.hello[2])
        assert not stalling.done()
        stalled.set()
    assert all(isinstance(call.exception(), InputError) for call in (leaving, stalling))
    assert max(len(call.args[0]) for call in frames.call_args_list) == 3
    eventually(lambda: not talker.engine.scheduler.running)


@QWEN2_5
def test_the_flow_stops_within_one_evaluation(model):
    vocoder, timbre = model.omni._stages[2], model.stock.speaker_map["Ethan"]
    tensors = {"codes": torch.ones(9, 1, dtype=int), **timbre}
    request = Request(seed=0, upstream=[Tensors(sample=0, tensors=tensors)])
    with (
        mock.patch.object(vocoder._codec, "velocity", wraps=vocoder._codec.velocity) as velocity,
        pytest.raises(TimeoutError),
    ):
        vocoder.run(request, mock.Mock(side_effect=[None, None, TimeoutError]))
    assert velocity.call_count == 2
    assert_close(say(model.omni), model.hello[2])


@pytest.mark.parametrize(
    ("model", "apart"), [("qwen3_omni", [0, 1, 2]), ("qwen2_5_omni", [1])], indirect=["model"]
)
def test_stages_in_worker_processes_say_the_same(model, apart):
    with model.open(*(WORKER if stage in apart else {} for stage in range(3))) as omni:
        assert len({replicas(omni, stage)[0]["pid"] for stage in range(3)}) == min(
            len(apart) + 1, 3
        )
        leave_at_the_first_sound(omni)
        assert_close(say(omni), model.hello[2])
        with pytest.raises(InputError, match="voice"):
            say(omni, voice="nobody")


@BOTH
def test_voices_are_listed_and_a_stage_may_have_its_own_in_bfloat16(model):
    effective = model.omni.status()["stages"][1]["effective"]
    names = ["aiden", "chelsie", "ethan"] if model.is_qwen3 else ["Chelsie", "Ethan"]
    assert (effective["voices"], effective["voice"]) == (names, names[2 * model.is_qwen3])
    with pytest.raises(InputError, match=r"(?i)'ethen'.*ethan"):
        say(model.omni, voice="ethen")
    with model.open(talker={"voice": names[1]}, dtype="bfloat16") as omni:
        dtypes = [stage["effective"]["dtype"] for stage in omni.status()["stages"]]
        assert dtypes[1:] == ["bfloat16", "bfloat16" if model.is_qwen3 else "float32"]
        script = omni._stages[1]._script
        with mock.patch.object(script, "prompt", wraps=script.prompt) as prompt:
            assert not np.array_equal(say(omni), say(omni, voice=names[0]))
        assert [call.args[2] for call in prompt.call_args_list] == [names[1], names[0]]


@BOTH
def test_how_the_thinkers_rows_are_grouped_changes_no_bit(model):
    hidden = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    talker, rows = model.omni._stages[1], {"embeddings": hidden.flip(0), "hidden": hidden}

    def text(size):
        chunks = ({n: x[at : at + size] for n, x in rows.items()} for at in range(0, 9, size))
        with mock.patch.object(talker._script, "answer_rows_in_prompt", return_value=[]):
            return torch.stack(list(talker._text_rows({}, chunks)))

    assert text(1).equal(text(9))


@QWEN2_5
def test_what_cannot_speak_is_refused_at_start_up(model, checkpoint, tmp_path):
    for message, stages in {
        "'nobody'": {"talker": {"voice": "nobody"}},
        "temprature": {"talker": {"default_sampling_params": {"temprature": 1}}},
        "`top_p` must": {"talker": {"default_sampling_params": {"top_p": 2}}},
    }.items():
        with pytest.raises(InputError, match=message):
            model.open(**stages)
    for kind in ("talker", "vocoder"):
        with pytest.raises(InputError, match=f"A {kind} reads"):
            Omni(model.folder, stage_overrides={"0": {"kind": kind}})
    with pytest.raises(InputError, match="needs Qwen3-Omni or"):
        SpeechCheckpoint(str(checkpoint("llama")), Settings())
    folder = shutil.copytree(model.folder, tmp_path / "copy")
    torch.save({"Ethan": queue.Empty()}, folder / "spk_dict.pt")
    with pytest.raises(InputError, match="only tensors and plain data"):
        Omni(folder)
