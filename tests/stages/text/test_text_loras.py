"""A LoRA for each request of a text stage, against PEFT. The models are tiny and seeded."""

import weakref
from contextlib import ExitStack, closing
from functools import cache

import openai
import peft
import pytest
import torch
from diffusers import UNet2DConditionModel

import omni_core
from omni_core.api import InputError
from omni_core.weights.quantized.layers import QuantizedLinear
from support import loras
from support.causal_models import (
    Pending,
    assert_same,
    load_stock,
    prompt_of,
    save_tiny,
    stock_answer,
    word_tokenizer,
)
from support.server import serving
from support.text import answer, text_stage

PROMPT = prompt_of(37)
WORDS = " ".join(f"w{token}" for token in PROMPT)
CHANGES = {"llama": {"hidden_size": 128, "head_dim": 32, "attention_bias": True}}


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


def save_lora(base, folder, seed=0, config_class=peft.LoraConfig, **settings):
    """Saves a seeded adapter with PEFT, and returns PEFT's model with it."""
    torch.manual_seed(seed)
    config = config_class(**{"r": 4, "target_modules": "all-linear", **settings})
    model = peft.get_peft_model(load_stock(base), config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def ask(stage, lora, prompt=PROMPT):
    return Pending(stage.engine, prompt, 6, lora=stage._loras.adapter_for(lora))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        ),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj"], "lora_bias": True}),
        ("llama", {"target_modules": ["lm_head", "down_proj"]}),
        ("llama", {"config_class": peft.LoHaConfig, "target_modules": ["v_proj"], "alpha": 40}),
        ("gpt2", {"use_dora": True}),  # The paged engine, on the stock forward.
        ("qwen3_5_text", {}),  # The unpaged engine.
    ],
)
def test_requests_with_different_loras_run_together(name, settings, saved, start, tmp_path):
    models = {None: load_stock(saved(name))}
    models[tmp_path / "a"] = save_lora(saved(name), tmp_path / "a", **settings)
    models[tmp_path / "b"] = save_lora(saved(name), tmp_path / "b", seed=1)
    stage = start(name, max_num_batched_tokens=32)
    cases = [(lora, prompt) for lora in models for prompt in (PROMPT, PROMPT[:5])]
    with stage.engine._stepping:
        answers = [ask(stage, lora and str(lora), prompt) for lora, prompt in cases]
    expected = [stock_answer(models[lora], prompt, 6) for lora, prompt in cases]
    for pending, its_own in zip(answers, expected, strict=True):
        assert_same(pending.result(), its_own)
    assert expected[0][1] != pytest.approx(expected[2][1], abs=0.01)


def test_the_prefix_cache_keeps_adapters_scales_and_versions_apart(saved, start, tmp_path):
    save_lora(saved("llama"), tmp_path)
    stage = start("llama")

    def cached(lora):
        pending = ask(stage, lora)
        pending.result()
        return pending.last.cached

    half = {"path": str(tmp_path), "scale": 0.5}
    assert [cached(lora) for lora in (None, str(tmp_path), half) * 2] == [0, 0, 0, 32, 32, 32]
    retrained = save_lora(saved("llama"), tmp_path, seed=1)
    assert_same(ask(stage, str(tmp_path)).result(), stock_answer(retrained, PROMPT, 6))
    assert_same(ask(stage, [half, half]).result(), stock_answer(retrained, PROMPT, 6))


def test_large_adapters_are_shared_while_in_use_and_the_last_is_kept(
    saved, start, tmp_path, monkeypatch
):
    monkeypatch.setattr("omni_core.stages.text.loras.MAX_BYTES", 64)
    save_lora(saved("llama"), tmp_path)
    adapter_for = start("llama")._loras.adapter_for
    whole, half = str(tmp_path), {"path": str(tmp_path), "scale": 0.5}
    in_use = adapter_for(whole)
    last = weakref.ref(adapter_for(half))
    assert last() is adapter_for(half)
    assert adapter_for(whole) is in_use
    assert last() is None


def test_a_quantized_base_takes_a_lora(saved, start, tmp_path):
    save_lora(saved("llama"), tmp_path)
    stage = start("llama", quantization="fp8")
    # PEFT gets the quantized values, as floats.
    base = load_stock(saved("llama"))
    layers = stage.components["model"].named_modules()
    quantized = {name: layer for name, layer in layers if isinstance(layer, QuantizedLinear)}
    assert quantized
    for name, layer in quantized.items():
        base.get_submodule(name).weight.data = layer.quantized.dequantize().float()
    expected = stock_answer(peft.PeftModel.from_pretrained(base, tmp_path), PROMPT, 6)
    assert_same(ask(stage, str(tmp_path)).result(), expected, 0.02)


def test_the_stages_lora_applies_unless_a_request_names_others(saved, tmp_path):
    adapted = save_lora(saved("llama"), tmp_path)
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    with omni_core.Omni(str(saved("llama")), lora=str(tmp_path), dtype="float32") as omni:
        with_it = omni.generate(WORDS, **options)[0].text
        without = omni.generate(WORDS, lora=[], **options)[0].text
    assert tokens_of(with_it) == stock_answer(adapted, PROMPT, 6)[0]
    assert tokens_of(without) == stock_answer(load_stock(saved("llama")), PROMPT, 6)[0]


def tokens_of(text):
    return word_tokenizer().convert_tokens_to_ids(text.split())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*only linear layers"),
        ({"bias": "all", "target_modules": ["q_proj"]}, r"neither LoRA factors.*\.bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(settings, message, saved, start, tmp_path):
    save_lora(saved("llama"), tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        answer(start("llama"), WORDS, lora=str(tmp_path))


def test_a_lora_of_another_model_is_refused_at_start_up(saved, start, tmp_path):
    save_lora(saved("gpt2"), tmp_path)
    with pytest.raises(InputError, match="match no layer"):
        start("llama", lora=str(tmp_path))


def test_a_pipelines_lora_stays_with_its_diffusion_stage(saved, checkpoint, tmp_path):
    painter = checkpoint("stable_diffusion")
    style = tmp_path / "style.safetensors"
    loras.save_lora(style, {"unet": UNet2DConditionModel.from_pretrained(painter / "unet")})
    deploy = tmp_path / "deploy.yaml"
    deploy.write_text(
        f"stages:\n- {{stage_id: 0, model: {saved('llama')}}}\n- {{stage_id: 1, model: {painter}}}"
    )
    options = {"max_tokens": 2, "ignore_eos": True, "seed": 0}
    options |= {"num_inference_steps": 1, "width": 32, "height": 32}
    with omni_core.Omni(str(deploy), lora=str(style)) as omni:
        shared, named, plain = (
            omni.generate("w7", **options, **lora)[0].images[0].tobytes()
            for lora in ({}, {"lora": str(style)}, {"lora": []})
        )
    assert shared == named != plain


def test_the_sdk_names_a_lora_for_a_hybrid_model_in_a_worker(tmp_path):
    folder = save_tiny(tmp_path / "model", "qwen3_5_text")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    adapted = save_lora(folder, tmp_path / "loras/poet")
    deploy = tmp_path / "deploy.yaml"
    deploy.write_text(
        f"stages:\n- {{stage_id: 0, model: {folder}, distributed_executor_backend: mp}}"
    )
    with serving(deploy, "--dtype", "float32", "--lora-dir", tmp_path / "loras") as server:

        def chat(**extras):
            reply = server.client.chat.completions.create(
                model=server.model,
                messages=[{"role": "user", "content": WORDS}],
                max_tokens=6,
                temperature=0,
                logprobs=True,
                extra_body={"ignore_eos": True, **extras},
            ).choices[0]
            return tokens_of(reply.message.content), [x.logprob for x in reply.logprobs.content]

        assert_same(chat(lora="poet"), stock_answer(adapted, PROMPT, 6))
        assert_same(chat(), stock_answer(load_stock(folder), PROMPT, 6))
        with pytest.raises(openai.BadRequestError, match="has no LoRA"):
            chat(lora=str(folder))


@pytest.mark.vllm
def test_vllm_applies_each_requests_lora(saved, start, tmp_path):
    folder = saved("llama")
    models = {None: load_stock(folder)}
    models[str(tmp_path / "a")] = save_lora(folder, tmp_path / "a", rank_pattern={"v_proj": 2})
    models[str(tmp_path / "b")] = save_lora(folder, tmp_path / "b", seed=1, use_rslora=True)
    save_lora(folder, tmp_path / "dora", use_dora=True)
    save_lora(folder, tmp_path / "wide", r=32)
    keys = {"engine": "vllm", "enforce_eager": True, "kv_cache_memory_bytes": 2**22}
    stage = start("llama", engine_args={"enable_lora": True}, max_num_batched_tokens=128, **keys)
    for _ in range(2):  # The second round finds each one's prefix in the cache.
        answers = {lora: ask(stage, lora) for lora in models}
        for lora, pending in answers.items():
            assert_same(pending.result(), stock_answer(models[lora], PROMPT, 6), 0.01)
    with pytest.raises(InputError, match="has DoRA"):
        ask(stage, str(tmp_path / "dora"))
    with pytest.raises(InputError, match="`max_lora_rank`"):
        ask(stage, str(tmp_path / "wide"))
