"""Sleep on the simulated device: its bytes fall to zero and come back, and results are the same."""

import gc
import json

import numpy as np
import pytest
import torch

from omni_core import Omni, WakeError
from omni_core.api import Audio, Captured
from omni_core.families.qwen_omni import seeded
from omni_core.integrations import parking
from support import tiny
from support.device_models import save_whisper
from support.loras import save_lora

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

MIB = 2**20
PICTURE = {"width": 16, "height": 16, "num_inference_steps": 2}
PROMPT = "abc " * 12


@pytest.fixture(autouse=True)
def without_garbage():
    """A sleep would collect what earlier tests have left, and count it as freed.

    At level 2 it also thaws the libraries' objects, which would slow every later collection.
    """
    gc.collect()
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return str(tiny.save_text_model(folder, tie_word_embeddings=True, max_position_embeddings=512))


def cycle(omni, simulated, before, level, reached=None):
    """Sleeps and wakes, and returns the device's bytes afterwards."""
    held = simulated.used - before
    acks = omni.sleep(level=level)
    assert [ack.metadata["level"] for ack in acks] == (reached or [level] * len(acks))
    assert simulated.used == before
    assert sum(ack.freed_bytes for ack in acks) == held
    omni.wake_up()
    return simulated.used - before


def last_piece(omni):
    pieces = list(omni.stream(PROMPT, max_tokens=8, min_tokens=8, temperature=1, seed=1))
    return [token for piece in pieces for token in piece.tokens], pieces[-1].cached_tokens


def picture(omni, **options):
    return np.asarray(omni.generate("a cat", seed=3, **PICTURE | options)[0].images[0])


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_text_stage_gives_up_its_weights_cache_and_graphs(simulated, llama, quantization):
    before = simulated.used
    with Omni(llama, quantization=quantization, kv_cache_memory_bytes=MIB) as omni:
        loaded = simulated.used - before
        tokens, _ = last_piece(omni)
        assert last_piece(omni) == (tokens, 32)
        held = simulated.used - before
        for level in (1, 1, 2):
            assert loaded <= cycle(omni, simulated, before, level) < held  # It has no graphs yet.
            with simulated.counting() as counts:
                assert last_piece(omni) == (tokens, 0)  # The prefix went with the KV cache.
            assert counts.launches["graph"] > 0
            assert counts.replayed["simulated.paged_attention"] > 0
            assert bool(counts.replayed["simulated.linear"]) == bool(quantization)


def test_a_wake_without_room_takes_nothing_and_can_be_repeated(simulated, llama):
    before = simulated.used
    with Omni(llama, kv_cache_memory_bytes=MIB) as omni:
        loaded, capacity = simulated.used - before, simulated.capacity
        expected = last_piece(omni)
        for level, room in ((1, 1000), (1, loaded - 1000), (2, 20_000)):
            omni.sleep(level=level)
            simulated.capacity = before + room
            with pytest.raises(WakeError, match="still asleep"):
                omni.wake_up()
            assert simulated.used == before
            assert omni.status()["stages"][0]["sleep_level"] == level
            simulated.capacity = capacity
            omni.wake_up()
            assert last_piece(omni) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"quantization": "int8"},
        {"offload": "module"},
        {"offload": "layer", "quantization": "fp8"},
        {"offload": "auto", "cache": "first_block_cache"},
    ],
    ids=str,
)
def test_a_diffusion_stage_keeps_its_pictures_and_loras(simulated, checkpoint, tmp_path, settings):
    from diffusers import FluxTransformer2DModel

    transformer = FluxTransformer2DModel.from_pretrained(
        checkpoint("flux"), subfolder="transformer"
    )
    save_lora(lora := tmp_path / "lora.safetensors", {"transformer": transformer})
    before = simulated.used
    with Omni(checkpoint("flux"), dtype="float32", **settings) as omni:
        plain, adapted = picture(omni), picture(omni, lora=str(lora))
        assert not np.array_equal(plain, adapted)
        held = simulated.used - before
        assert cycle(omni, simulated, before, 1) == held
        assert np.array_equal(picture(omni, lora=str(lora)), adapted)
        assert np.array_equal(picture(omni), plain)
        cycle(omni, simulated, before, 2)
        assert np.array_equal(picture(omni), plain)


def test_a_replayed_denoiser_is_captured_again(simulated, checkpoint):
    def sample():
        with simulated.counting() as counts:
            (result,) = omni.generate(seed=3, num_inference_steps=4)
        assert counts.launches["graph"] > 0
        return np.asarray(result.images[0])

    before = simulated.used
    with Omni(checkpoint("ddpm"), dtype="float32") as omni:
        expected = sample()
        cycle(omni, simulated, before, 1)
        assert np.array_equal(sample(), expected)


def test_unknown_graphs_or_a_full_host_make_it_level_2(simulated, llama, monkeypatch, caplog):
    before = simulated.used
    with Omni(llama, kv_cache_memory_bytes=MIB) as omni:
        expected = last_piece(omni)
        omni._stage.extra = Captured(torch.neg, simulated.platform)
        for _ in range(2):
            omni._stage.extra(torch.ones(2, device=simulated.device))
        omni.sleep(level=1)
        assert "level 2, since it has captured graphs" in caplog.text
        assert simulated.used == before
        omni.wake_up()

        monkeypatch.setattr(parking, "free_on_host", lambda: 1000)
        cycle(omni, simulated, before, 1, reached=[2])
        assert "level 2, since its weights take" in caplog.text
        assert last_piece(omni) == expected


def test_a_transcriber_keeps_its_weights_on_the_host(simulated, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, (1, 8000)).astype(np.float32)
    sound = Audio(sample=0, waveform=noise, sample_rate=16000)
    save_whisper(tmp_path)
    before = simulated.used
    with Omni(tmp_path, dtype="float32") as omni:
        expected = omni.generate(input=sound, vad=False)[0].text
        assert cycle(omni, simulated, before, 1) > 0
        assert omni.generate(input=sound, vad=False)[0].text == expected


def test_a_speaking_model_sleeps_with_all_its_stages(simulated, tmp_path):
    def speak():
        return omni.generate("Hello", max_tokens=3, seed=0)[0].audio.waveform

    cache = {"kv_cache_memory_bytes": MIB}
    stages = {"0": cache, "1": cache | {"default_sampling_params": {"max_tokens": 4}}}
    before = simulated.used
    with Omni(seeded.save_qwen3_omni(tmp_path), dtype="float32", stage_overrides=stages) as omni:
        expected = speak()
        cycle(omni, simulated, before, 1, reached=[1, 2, 2])
        assert np.array_equal(speak(), expected)
    gc.collect()
    assert simulated.used == before  # The Thinker was in use as the others were collected.


def test_a_stage_keeps_to_its_share_while_its_neighbour_sleeps(simulated, checkpoint, tmp_path):
    llama = tiny.save_text_model(tmp_path / "llama", max_position_embeddings=2**16)
    stages = [
        {"stage_id": index, "kind": "text", "model": str(llama), "inputs": []} for index in (0, 1)
    ]
    (file := tmp_path / "deploy.yaml").write_text(json.dumps({"stages": stages}))

    def caches():
        return [each["effective"]["kv_cache_memory_bytes"] for each in omni.status()["stages"]]

    simulated.capacity = 512 * MIB
    with Omni(deploy=file) as omni:
        shares, used = caches(), simulated.used
        omni.sleep()
        omni.wake_up([1])
        assert simulated.used < 0.6 * used
        omni.wake_up([0])
        assert (caches(), simulated.used) == (shares, used)
