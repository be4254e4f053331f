"""The Thinker of both Qwen Omni models, on tiny seeded checkpoints, against transformers."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import av
import pytest
import torch
import yaml

from omni_core.api import Cores, InputError, Notice, Request, Tensors, Text
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni import parts, thinker
from omni_core.integrations.decoding.fused_decoder import FusedDecoder
from omni_core.integrations.explain import kernel_calls
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.stage_loading import open_stage
from omni_core.stages.text import loading
from omni_core.stages.text.engine import NotReplayableError, Prompt, Sampling, SequenceHandle
from support.qwen import LENGTH, QUESTION, StockThinker, picture, sound

MEDIA = {
    "text": [],
    "picture": [picture(0)],
    "sound": [sound(0)],
    "all": [sound(1), picture(1, (64, 160)), picture(2), sound(2, 0.7)],
}


class Model(StockThinker):
    def __init__(self, name, folder):
        super().__init__(name, folder)
        self.stages = []
        self.stage = self.open(max_num_batched_tokens=11)

    def open(self, **values):
        config = StageConfig(kind="text", model=str(self.folder), values=values)
        self.stages.append(open_stage(config, open_platform("cpu"), Cores(), None))
        return self.stages[-1]


@pytest.fixture(scope="module", params=["qwen3_omni", "qwen2_5_omni"])
def model(request, tmp_path_factory):
    model = Model(request.param, tmp_path_factory.mktemp("omni"))
    yield model
    for stage in model.stages:
        stage.close()


def ask(stage, media=None, prompt=QUESTION, speaks=True, **options):
    """The answer's tokens, the Talker's rows, and how many tokens were cached."""
    options = {"max_tokens": LENGTH, **options} | ({"modalities": ["audio"]} if speaks else {})
    request, chunks = Request(seed=0, prompt=prompt, input=media, options=options), []
    stage.check(request)
    stage.run(request, chunks.append)
    texts = [chunk for chunk in chunks if isinstance(chunk, Text)]
    handed = [chunk.tensors for chunk in chunks if isinstance(chunk, Tensors)]
    rows = {
        n: torch.cat([chunk[n] for chunk in handed])
        for n in ("ids", "embeddings", "hidden")
        if handed
    }
    return [token for text in texts for token in text.tokens], rows, texts[-1].cached_tokens


def film(path):
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", 24, width=64, height=96)
        file.mux(stream.encode(av.VideoFrame.from_image(picture(0))) + stream.encode(None))
    return path


def assert_same(found, expected):
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], rtol=1e-3, atol=1e-3)


def test_tokens_and_hidden_states_are_transformers_own_in_chunks_and_batches(model):
    with ThreadPoolExecutor(len(MEDIA)) as threads:
        found = list(threads.map(lambda media: ask(model.stage, media), MEDIA.values()))
    for answer, media in zip(found, MEDIA.values(), strict=True):
        assert_same(answer, model.expected(media))
    assert len({tuple(answer[0]) for answer in found}) == len(MEDIA)
    components = model.stage.components
    assert isinstance(model.stage.engine.decoder, FusedDecoder)
    assert {"cpu.paged_attention", "cpu.linear", "cpu.rope"} <= kernel_calls(
        components["model"]
    ).keys()
    assert kernel_calls(components["visual"])
    assert kernel_calls(components["audio_tower"])
    assert not hasattr(model.stage._thinker, "talker")


def test_the_stock_forward_gives_the_same(model, monkeypatch):
    proves = loading._matches_stock
    monkeypatch.setattr(
        loading,
        "_matches_stock",
        lambda decoder: not isinstance(decoder, FusedDecoder) and proves(decoder),
    )
    stage = model.open(max_num_batched_tokens=11)
    assert not isinstance(stage.engine.decoder, FusedDecoder)
    assert_same(ask(stage, MEDIA["all"]), model.expected(MEDIA["all"]))


@pytest.mark.parametrize("make", [picture, sound])
def test_a_cached_prefix_has_its_hidden_states_and_is_its_own_medias(model, make):
    tokens, rows, before = ask(model.stage, [make(10)], speaks=False)
    assert not rows
    again, other = ask(model.stage, [make(10)]), ask(model.stage, [make(11)])
    assert again[0] == tokens
    assert again[2] == (len(again[1]["ids"]) - LENGTH) // 16 * 16 > before
    assert_same(again, model.expected([make(10)]))
    assert other[1]["ids"][:-LENGTH].equal(again[1]["ids"][:-LENGTH])
    assert other[2] < again[2]
    assert_same(other, model.expected([make(11)]))


def test_a_request_that_is_recomputed_hands_on_each_row_once(model):
    size = 10 * model.stage.engine.decoder.block_bytes
    stage, asked = model.open(kv_cache_memory_bytes=size), [[picture(20)], [picture(21)]]
    start, started = stage.engine.start, []

    def start_both():
        with stage.engine._cores.turn():
            for arguments in started:
                start(*arguments)

    def together(*arguments):
        """The engine sees neither until it has both."""
        started.append(arguments)
        both.wait()
        return SequenceHandle(bool, bool)

    both = threading.Barrier(2, start_both, timeout=120)
    stage.engine.start, stage.engine._cores = together, Cores(shared=True)
    stage.engine.scheduler.blocks.forget_prefixes()
    question = "?" * (60 - len(model.expected(asked[0], "", 1)[1]["ids"]))
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda media: ask(stage, media, question, max_tokens=50), asked))
    assert stage.engine.scheduler.preemptions
    for answer, media in zip(found, asked, strict=True):
        assert_same(answer, model.expected(media, question, 50))


def test_a_stop_string_is_not_handed_on(model):
    tokens, rows, _ = ask(model.stage, max_tokens=40)
    letters = [model.processor.tokenizer.decode([token]) for token in tokens]
    whole = "".join(letters)
    at = next(
        i
        for i in range(1, 39)
        if (pair := letters[i] + letters[i + 1]).isascii()
        and all(letters[i : i + 2])
        and whole.find(pair) == len("".join(letters[:i]))
    )
    stopped = ask(model.stage, max_tokens=40, stop=letters[at] + letters[at + 1])
    assert stopped[0] == tokens[: at + 2]
    assert stopped[1]["ids"].equal(rows["ids"][: len(rows["ids"]) - 39 + at])


def test_media_in_messages_and_files(model, tmp_path):
    picture(0).save(path := tmp_path / "picture.png")
    content = [
        {"type": "input_audio", "input_audio": {"data": sound(0)}},
        {"type": "image_url", "image_url": {"url": path.read_bytes()}},
        {"type": "text", "text": QUESTION},
    ]
    found = ask(model.stage, prompt=None, messages=[{"role": "user", "content": content}])
    assert_same(found, model.expected([sound(0), picture(0)]))
    assert_same(ask(model.stage, str(path), None), model.expected([picture(0)], ""))


def test_what_it_would_not_honour_is_refused(model, tmp_path):
    def saying(part):
        return {"messages": [{"role": "user", "content": [part]}]}

    picture(0).save(path := tmp_path / "picture.png")
    stage = model.open(max_model_len=512)
    for message, arguments in {
        "string is not opened": saying({"type": "image_url", "image_url": {"url": str(path)}}),
        "Each part": saying({"type": "video_url"}),
        "cannot name": {"prompt": model.processor.image_token, "media": picture(0)},
        "too short": {"media": sound(0, 0.01)},
        "at most": {"media": [picture(0)] * 65},
        "refused this": {"media": picture(0, (1, 900))},
        "pictures come to": {"media": [picture(0, (500, 500))] * 9},
        "Video input": {"media": film(tmp_path / "film.mp4")},
        "Give a whole WAV": {"media": b"neither"},
    }.items():
        with pytest.raises(InputError, match=message):
            ask(stage, **arguments)
    if model.layer == -1:
        with pytest.raises(InputError, match="Cut it to 30 seconds"):
            ask(model.stage, sound(0, 31))
    else:
        with pytest.raises(InputError, match="beside one so long"):
            ask(model.stage, [sound(0, 160), *[sound(0, 0.1)] * 63])


def test_without_torchvision_the_error_names_the_extra(model, monkeypatch):
    monkeypatch.setattr(thinker, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"omni-core\[vision\]"):
        model.open()


def test_an_older_transformers_is_refused_before_the_weights_load(model, monkeypatch):
    monkeypatch.setattr(parts, "version", lambda name: "5.17.0")
    with pytest.raises(InputError, match=r"transformers 5\.25 or later, not 5\.17"):
        model.open()


def test_speech_without_the_system_prompt_that_it_needs_has_a_notice(model):
    recipe = resources.files("omni_core.families.qwen_omni") / "qwen2.5-omni.yaml"
    stage = model.open(
        system_prompt=yaml.safe_load(recipe.read_text())["stages"][0]["system_prompt"]
    )
    other = [{"role": "system", "content": "Be brief."}]

    def count_notices(**options):
        chunks = []
        stage.run(Request(seed=0, prompt="Hi", options={"max_tokens": 1, **options}), chunks.append)
        return sum(isinstance(chunk, Notice) for chunk in chunks)

    assert count_notices(modalities=["audio"]) == count_notices(messages=other) == 0
    assert count_notices(modalities=["audio"], messages=other) == (model.layer == -1)


def test_pictures_and_sounds_are_cached_for_one_salt_only(model):
    mm_hashes = "ada", "bob", "ada"
    cached = [
        ask(model.stage, MEDIA["all"], max_tokens=1, cache_salt=salt)[2] for salt in mm_hashes
    ]
    assert cached[:2] == [0, 0] != cached[1:]


def test_a_sequence_that_waits_for_its_input_holds_up_no_other_and_is_not_replayed(model):
    stage = model.open(kv_cache_memory_bytes=6 * model.stage.engine.decoder.block_bytes)
    engine, embed = stage.engine, model.stock.thinker.get_input_embeddings()
    tokens, rows = model.expected([], "Hi", 3)
    prompt = Prompt(
        tokens=[-1] * (len(rows["ids"]) - 2), embeddings=rows["embeddings"][:-2], is_fed=True
    )
    deliveries = queue.SimpleQueue()
    running = engine.start(prompt, Sampling(seed=0, max_tokens=3), deliveries.put)
    for token in tokens:
        assert deliveries.get(timeout=60).ids == (token,)
        assert ask(stage, prompt="Hi", max_tokens=3)[0] == tokens
        assert deliveries.empty()
        running.feed(embed(torch.tensor(token)))

    engine.start(prompt, Sampling(seed=0, max_tokens=1, suppressed=tokens[:1]), deliveries.put)
    assert deliveries.get(timeout=60).ids != tuple(tokens[:1])

    first = engine.start(
        Prompt(tokens=[5] * 80, is_fed=True), Sampling(seed=0, max_tokens=3), deliveries.put
    )
    engine.start(Prompt(tokens=[6], is_fed=True), Sampling(seed=0, max_tokens=3), deliveries.put)
    deliveries.get(timeout=60), deliveries.get(timeout=60)
    first.feed(embed(torch.tensor(5)))
    assert isinstance(deliveries.get(timeout=60), NotReplayableError)
