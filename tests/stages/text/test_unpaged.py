"""Models that the paged engine cannot hold, with tiny seeded weights, against stock `generate`."""

import json
from contextlib import ExitStack, closing
from functools import cache

import pytest
import torch

import omni_core
from omni_core.api import InputError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import NotReplayableError
from omni_core.stages.text.memory import estimate_text_model
from omni_core.weights.quantized.layers import QuantizedLinear
from support.causal_models import (
    Pending,
    assert_same,
    load_stock,
    prompt_of,
    save_tiny,
    stock_answer,
)
from support.text import answer, text_stage

LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 24}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 8.0]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 32}
CHANGES = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24},
    "qwen2": {"rope_parameters": YARN, "max_position_embeddings": 32},
}
LONG, SHORT = prompt_of(37), prompt_of(5, seed=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        return save_tiny(tmp_path_factory.mktemp(name), name, **CHANGES.get(name, {}))

    return save


@pytest.fixture
def start(saved):
    with ExitStack() as stack:
        yield lambda name, **keys: stack.enter_context(closing(text_stage(saved(name), **keys)))


def held(engine):
    """While this is held, the engine takes no step, so that requests arrive together."""
    return engine._stepping


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("qwen3_5_text", "linear_attention layers"),
        ("lfm2", "conv layers"),
        ("gpt_oss", "sinks"),
        ("deepseek_v3", "latent attention"),
        ("mamba", "layers"),
        ("bloom", "attention interface"),
        ("recurrent_gemma", ""),  # It keeps its states on its modules.
    ],
)
def test_interleaved_requests_get_the_tokens_of_stock_generate(name, reason, saved, start):
    stage, stock = start(name, max_num_batched_tokens=16), load_stock(saved(name))
    (line,) = stage.explain()
    assert "transformers' own cache" in line
    assert reason in line
    with held(stage.engine):
        answers = [Pending(stage.engine, prompt, 8) for prompt in (LONG, SHORT)]
    for pending, prompt in zip(answers, (LONG, SHORT), strict=True):
        assert_same(pending.result(), stock_answer(stock, prompt, 8))
    config = StageConfig(kind="text", model=str(saved(name)), values={"dtype": "float32"})
    weights = sum(parameter.nbytes for parameter in stock.parameters())
    estimate = estimate_text_model(config, open_platform("cpu").platform)
    assert estimate.weight_bytes == pytest.approx(weights, rel=0.05)


def test_phi3_is_paged_up_to_its_original_length_and_goes_on_past_it(saved, start):
    stage, stock = start("phi3"), load_stock(saved("phi3"))
    assert stage.effective()["max_model_len"] == 128
    assert "over 24 tokens" in stage.explain()[1]
    prompts = [prompt_of(length) for length in (5, 20, 24, 25, 40)]
    answers = [Pending(stage.engine, prompt, 10) for prompt in prompts]
    for pending, prompt in zip(answers, prompts, strict=True):
        assert_same(pending.result(), stock_answer(stock, prompt, 10))

    stage.sleep()()
    Pending(stage.engine, prompt_of(20), 4).result()
    again = Pending(stage.engine, prompt_of(20), 4)
    again.result()
    assert again.last.cached == 16  # Only the paged engine caches prefixes.
    torch.manual_seed(3)
    ids = torch.tensor([prompt_of(20)])
    sampled = stock.generate(ids, max_new_tokens=12, do_sample=True, top_k=0, eos_token_id=None)
    crossing = Pending(stage.engine, prompt_of(20), 12, temperature=1.0, seed=3)
    assert crossing.result()[0] == sampled[0, 20:].tolist()


def test_a_request_is_aborted_after_it_has_changed_engines(start):
    engine, log = start("phi3").engine, []
    crossing = Pending(engine, prompt_of(24), 100, log)
    crossing.next()
    crossing.next()
    with engine._cores.turn():
        crossing.abort()
        delivered = len(log)
    Pending(engine, prompt_of(30), 4).result()
    assert len(log) == delivered


def fill_the_host(*args, **options):
    torch.empty(2**60, dtype=torch.uint8)


def test_a_failed_trial_of_paging_is_not_hidden(start, monkeypatch, caplog):
    monkeypatch.setattr(Decoder, "attend", fill_the_host)
    with pytest.raises(RuntimeError, match="allocate"):
        start("gpt2")
    monkeypatch.setattr(Decoder, "attend", lambda self, step, caches, query, *_, **__: query)
    start("gpt2")
    assert "unpaged engine, since in a batch" in caplog.text


def test_a_lack_of_memory_does_not_turn_chunked_prefill_off(start):
    stage, lengths = start("lfm2", max_num_batched_tokens=16), []
    embedding = stage.components["model"].get_input_embeddings()
    with embedding.register_forward_hook(fill_the_host), pytest.raises(RuntimeError):
        Pending(stage.engine, LONG, 1).result()
    embedding.register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape[1]))
    Pending(stage.engine, LONG, 1).result()
    assert lengths[-3:] == [16, 16, 5]


def test_vllms_processor_arguments_do_not_stop_a_model_that_has_no_processor(start, caplog):
    start("lfm2", mm_processor_kwargs={"max_pixels": 1000})
    assert "no use for mm_processor_kwargs" in caplog.text


def test_yarn_lengthens_the_context_on_the_paged_engine(saved, start):
    stage = start("qwen2")
    assert isinstance(stage.engine, EmbeddedEngine)
    assert stage.effective()["max_model_len"] == 128
    expected = stock_answer(load_stock(saved("qwen2")), prompt_of(100), 6)
    assert_same(Pending(stage.engine, prompt_of(100), 6).result(), expected)


def test_a_short_request_waits_for_neither_many_samples_nor_a_long_prompt(start):
    engine, log = start("lfm2", max_num_seqs=3, max_num_batched_tokens=8).engine, []
    with held(engine):
        samples = [Pending(engine, SHORT, 4, log, "sample") for _ in range(6)]
        long = Pending(engine, prompt_of(100), 1, log, "long")
        short = Pending(engine, prompt_of(4), 3, log, "short")
    for pending in (*samples, long, short):
        pending.result()
    assert log[:6] == ["sample", "short"] * 3


def test_an_aborted_request_stops_and_a_failed_one_harms_no_other(saved, start):
    engine, log = start("mamba").engine, []
    with held(engine):
        aborted = Pending(engine, SHORT, 2000, log)
        failed = [Pending(engine, [10**6 + i], 4) for i in range(4)]
        good = Pending(engine, LONG, 4)
    aborted.next()
    with held(engine):
        aborted.abort()
        delivered = len(log)
    for pending in failed:
        with pytest.raises(IndexError):
            pending.result()
    assert_same(good.result(), stock_answer(load_stock(saved("mamba")), LONG, 4))
    Pending(engine, SHORT, 4).result()
    assert len(log) == delivered
    assert engine.alive


@pytest.mark.parametrize("name", ["gpt_oss", "mamba"])
def test_caches_that_outgrow_the_memory_are_computed_again(name, saved, start):
    stock = load_stock(saved(name))
    # Mamba's states have one size, whatever the length. gpt-oss's cache grows.
    engine = start(name, kv_cache_memory_bytes={"mamba": 20_000, "gpt_oss": 45_000}[name]).engine
    prompts = [prompt_of(5, seed) for seed in range(3)]
    with held(engine):
        answers = [Pending(engine, prompt, 30) for prompt in prompts]
    for pending, prompt in zip(answers, prompts, strict=True):
        assert_same(pending.result(), stock_answer(stock, prompt, 30))
    assert engine.turns.preemptions


def test_a_stage_that_may_not_replay_fails_the_preempted_request(start):
    engine = start("mamba", kv_cache_memory_bytes=12_000, replayable=False).engine
    with held(engine):
        first, second = Pending(engine, SHORT, 8), Pending(engine, LONG, 8)
    first.result()
    with pytest.raises(NotReplayableError):
        second.result()


def test_a_cache_that_training_left_off_is_used(tmp_path):
    folder = save_tiny(tmp_path, "lfm2", use_cache=False, **CHANGES["lfm2"])
    with closing(text_stage(folder)) as stage:
        lengths = []
        embedding = stage.components["model"].get_input_embeddings()
        embedding.register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape[1]))
        assert_same(
            Pending(stage.engine, SHORT, 3).result(), stock_answer(load_stock(folder), SHORT, 3)
        )
    assert lengths == [5, 1, 1]


def test_a_model_that_states_no_length_takes_any(start):
    assert start("mamba").effective()["max_model_len"] == 2048
    assert start("mamba", max_model_len=10**6).effective()["max_model_len"] == 10**6
    with pytest.raises(InputError, match="Lower it to this model's 128"):
        start("lfm2", max_model_len=129)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba"])
def test_it_is_quantized_and_sleeps(name, saved, start):
    stage = start(name, quantization="int8")
    assert any(isinstance(each, QuantizedLinear) for each in stage.components["model"].modules())
    stock = omni_core.optimize(load_stock(saved(name)), quantization="int8")
    stage.sleep()()
    assert_same(Pending(stage.engine, SHORT, 4).result(), stock_answer(stock, SHORT, 4), 0.05)


def test_the_stages_sampling_options_apply(start):
    stage = start("lfm2")
    assert answer(stage, "w7 w8", max_tokens=3, logit_bias={77: 100})[1].split() == ["w77"] * 3
    drawn = [answer(stage, "w7", seed=seed, temperature=1.5, max_tokens=8) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


def test_trusted_code_without_the_attention_interface_runs(tmp_path):
    folder = save_tiny(tmp_path, "bloom")
    (folder / "modeling_own.py").write_text(
        "from transformers import BloomConfig, BloomForCausalLM\n"
        "class OwnConfig(BloomConfig):\n    model_type = 'own'\n"
        "class OwnModel(BloomForCausalLM):\n    config_class = OwnConfig\n"
    )
    expected = stock_answer(load_stock(folder), SHORT, 4)
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "OwnConfig", "AutoModelForCausalLM": "OwnModel"}
    config["auto_map"] = {auto: f"modeling_own.{name}" for auto, name in classes.items()}
    config |= {"model_type": "own", "architectures": ["OwnModel"]}
    (folder / "config.json").write_text(json.dumps(config))
    with closing(text_stage(folder, trust_remote_code=True)) as stage:
        assert type(stage.components["model"]).__name__ == "OwnModel"
        assert_same(Pending(stage.engine, SHORT, 4).result(), expected)
