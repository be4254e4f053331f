"""The embedded engine on tiny seeded models of real architectures, against their own `generate`."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers

from omni_core import Omni
from omni_core.api import InputError, OmniError
from omni_core.integrations.decoding.fused_decoder import FusedDecoder
from omni_core.integrations.explain import kernel_calls
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.sampler import Sampler
from omni_core.stages.text.scheduler import Sequence
from support.runtime import eventually
from support.text import answer, save_model, text_stage, tokenizer

MODELS = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 1.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {},
}
PROMPT = "The lighthouse keeper counted the ships that passed, one by one, all through the night."
BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name, dtype=torch.bfloat16, **changes):
        folder = tmp_path_factory.mktemp(name)
        return save_model(folder, name, dtype, **MODELS.get(name, {}) | changes)

    return save


@pytest.fixture
def open_stage():
    stages = []
    yield lambda *args, **values: stages.append(text_stage(*args, **values)) or stages[-1]
    for stage in stages:
        stage.close()


def stock(folder, prompt=PROMPT, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    inputs = tokenizer()(prompt, return_tensors="pt")
    torch.manual_seed(3)
    ids = model.generate(**inputs, max_new_tokens=20, pad_token_id=2, **options)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_gives_its_own_tokens_in_chunks_and_batches(saved, open_stage, name):
    stage = open_stage(saved(name), max_num_batched_tokens=7)
    prompts = [PROMPT, PROMPT + " Then the fog came.", "Hi"]
    with ThreadPoolExecutor(3) as threads:
        found = threads.map(lambda prompt: answer(stage, prompt, max_tokens=20)[0], prompts)
    assert list(found) == [stock(saved(name), prompt) for prompt in prompts]
    calls, fused = kernel_calls(stage.components["model"]), name in list(MODELS)[:4]
    assert isinstance(stage.engine.decoder, FusedDecoder) == fused
    assert ("cpu.paged_attention" in calls) == (name != "gemma2")
    if fused:
        operators = {"linear", "paged_attention", "rope"}  # The products take the norms and SwiGLU.
        assert calls.keys() == {"replayed", *(f"cpu.{operator}" for operator in operators)}
        assert stage.components["model"].lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.float32, {}),
        (torch.float16, {"enforce_eager": True, "enable_chunked_prefill": False}),
        (torch.bfloat16, {"platform": "reference", "enable_prefix_caching": False}),
    ],
)
def test_other_checkpoints_and_settings(saved, open_stage, dtype, values):
    stage = open_stage(saved("llama", dtype), max_num_batched_tokens=7, **values)
    assert answer(stage, PROMPT, max_tokens=20)[0] == stock(saved("llama", dtype))
    assert ("replayed" in kernel_calls(stage.components["model"])) == (not values)


def test_a_seed_draws_what_transformers_draws(saved, open_stage):
    options = {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.5}
    found = answer(open_stage(saved("llama")), PROMPT, seed=3, max_tokens=20, **options)[0]
    assert found == stock(saved("llama"), do_sample=True, **options)


def crowd(stage):
    """Three requests that start together, and cannot all finish in six blocks."""
    deliveries, engine = [[], [], []], stage.engine
    sampling = Sampling(seed=1, max_tokens=40, temperature=1.0)
    sequences = [
        Sequence([10 + i] * 5, 5, Sampler(sampling), received.append)
        for i, received in enumerate(deliveries)
    ]
    engine.scheduler.waiting.extend(sequences)
    engine._wake.set()
    eventually(
        lambda: all(sequence.ended for sequence in sequences) and not engine.scheduler.running
    )
    return deliveries


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_when_the_cache_runs_out(saved, open_stage, enable_prefix_caching):
    small = {
        "kv_cache_memory_bytes": 6 * BLOCK_BYTES,
        "enable_prefix_caching": enable_prefix_caching,
    }
    expected = crowd(open_stage(saved("llama")))
    replaying = open_stage(saved("llama"), **small)
    assert crowd(replaying) == expected
    assert replaying.engine.scheduler.preemptions > 0
    assert replaying.engine.scheduler.blocks.free == 6

    *whole, (*partial, failure) = crowd(open_stage(saved("llama"), replayable=False, **small))
    assert whole == expected[:2]
    assert partial == expected[2][: len(partial)]
    assert "cannot replay" in str(failure)


def test_a_failed_step_leaves_no_false_prefix(saved, open_stage, monkeypatch):
    stage = open_stage(saved("llama"))
    with monkeypatch.context() as patch:
        patch.setattr(stage.engine.decoder, "_layers", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            answer(stage, PROMPT)
    assert answer(stage, PROMPT, max_tokens=20)[0] == stock(saved("llama"))


def test_a_nan_fails_its_own_request_and_poisons_no_other(saved, open_stage):
    stage, (bad,) = open_stage(saved("llama")), tokenizer().encode(" fog")
    stage.components["model"].model.embed_tokens.weight[bad] = torch.nan
    with pytest.raises(OmniError, match="NaNs"):
        answer(stage, " fog" * 15)
    assert answer(stage, "Hi", max_tokens=20)[0] == stock(saved("llama"), "Hi")


def test_what_it_cannot_run_is_refused_at_start_up(saved):
    with pytest.raises(InputError, match="Lower it to this model's 256"):
        text_stage(saved("llama"), max_model_len=257)
    with pytest.raises(InputError, match="Raise `kv_cache_memory_bytes`"):
        text_stage(saved("llama"), max_model_len=200, kv_cache_memory_bytes=BLOCK_BYTES)


def test_a_fusion_that_no_longer_matches_gives_way_to_the_stock_forward(
    saved, open_stage, monkeypatch
):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "forward", lambda self, x, stock=mlp.forward: 2 * stock(self, x))
    stage = open_stage(saved("llama"))
    assert not isinstance(stage.engine.decoder, FusedDecoder)
    assert answer(stage, PROMPT, max_tokens=20)[0] == stock(saved("llama"))


def test_the_models_own_generation_settings_are_applied(tmp_path, open_stage):
    folder = save_model(tmp_path, "llama")
    config = transformers.GenerationConfig(do_sample=True, temperature=1.5, eos_token_id=2)
    config.save_pretrained(folder)
    assert answer(open_stage(folder), PROMPT, seed=3, max_tokens=20)[0] == stock(folder)


def test_a_request_beats_its_stages_defaults(saved):
    defaults = {"max_completion_tokens": 12, "min_tokens": 8, "detokenize": False}
    with Omni(saved("llama"), default_sampling_params=defaults) as omni:
        short = list(omni.stream(PROMPT, max_tokens=2))
        assert [len(chunk.tokens) for chunk in short] == [1, 1]
        assert len(list(omni.stream(PROMPT, stop=short[1].text))) > 8
    with pytest.raises(InputError, match=r"defaults fail every request\. `temperature` must"):
        Omni(saved("llama"), default_sampling_params={"temperature": 5})


def test_an_engine_whose_steps_keep_failing_is_started_again(saved):
    with Omni(saved("llama")) as omni:
        omni._stage.engine.decoder._layers = lambda *_: 1 / 0
        for _ in range(3):
            with pytest.raises((ZeroDivisionError, OmniError)):
                omni.generate("Hi")
        assert omni.generate("Hi", max_tokens=1)[0].finish_reason == "length"
        assert omni.status()["stages"][0]["replicas"][0]["restarts"] == 1
