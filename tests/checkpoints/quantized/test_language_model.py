"""Language models from GGUF files: their results, their tokenizers, and what is refused."""

import json
import struct

import pytest
import torch

from omni_core import Omni, explain, load_quantized, optimize
from omni_core.api import InputError
from omni_core.checkpoints.text import check_text_model, open_text_model
from omni_core.cli import main
from omni_core.config.settings import Settings
from omni_core.weights.memory.pages import is_mapped
from support import error
from support.hub import mock_hub
from support.quantized_files import (
    TOKENS,
    formats_in,
    seeded_language_model,
    write_gguf,
    write_language_model,
)
from support.text import answer, text_stage
from support.tiny import save_text_model

IDS = torch.arange(3, 43)[None]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 16}
YARN_KEYS = {"rope.freq_base": 500.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN_KEYS |= {"rope.scaling.original_context_length": 16}
GEMMA3 = {"sliding_window": 8, "query_pre_attn_scalar": 32}
GEMMA3_KEYS = {"attention.sliding_window": 8, "rope.freq_base": 1e6}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_language_model(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf")


def check(model):
    check_text_model(str(model), Settings())


@pytest.mark.parametrize(
    ("model_type", "architecture", "type_name", "changes", "keys"),
    [
        ("llama", "llama", "Q4_0", {"tie_word_embeddings": True}, {}),
        ("llama", "llama", "Q5_1", {"attention_bias": True}, {}),
        ("qwen2", "qwen2", "Q8_0", {"rope_parameters": YARN}, YARN_KEYS),
        ("qwen3", "qwen3", "Q8_0", {}, {}),
        ("gemma3_text", "gemma3", "Q8_0", GEMMA3, GEMMA3_KEYS),
    ],
)
def test_logits_are_those_of_the_stock_model_with_the_files_values(
    tmp_path, model_type, architecture, type_name, changes, keys
):
    stock = seeded_language_model(model_type, **changes)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    path = write_language_model(tmp_path / "m.gguf", stock, architecture, type_name, keys)
    model = load_quantized(path)
    assert type(model) is type(stock)
    assert list(formats_in(model).values()) == [type_name.lower()] * 16
    assert error(model(IDS).logits, stock(IDS).logits) < 1e-5
    is_tied = model.lm_head.quantized_blocks is model.model.embed_tokens.quantized_blocks
    assert is_tied == stock.config.tie_word_embeddings


def test_llama_3s_rope_is_read_from_its_tensor(tmp_path):
    stock = seeded_language_model(rope_parameters=LLAMA3)
    unscaled = seeded_language_model().model.rotary_emb.inv_freq
    tensors = {"rope_freqs.weight": unscaled / stock.model.rotary_emb.inv_freq}
    model = load_quantized(write_language_model(tmp_path / "m.gguf", stock, tensors=tensors))
    assert error(model(IDS).logits, stock(IDS).logits) < 1e-5


def test_the_engine_and_optimize_run_a_file(tmp_path):
    stock = seeded_language_model()
    path = write_language_model(tmp_path / "m.gguf", stock, type_name="Q4_0")
    prompt = [2, TOKENS.index("ab"), 1]
    first_token = int(stock(torch.tensor([prompt])).logits[0, -1].argmax())
    stage = text_stage(path)
    try:
        assert answer(stage, "ab", max_tokens=1)[0] == [first_token]
        assert len(formats_in(stage.components["model"])) == 16
    finally:
        stage.close()
    optimized = optimize(load_quantized(path))
    assert error(optimized(IDS).logits, stock(IDS).logits) < 0.05
    assert "cpu.gguf_linear" in str(explain(optimized))


def test_a_file_of_floats_can_be_quantized_as_it_loads(tmp_path, whole):
    path = write_language_model(tmp_path / "m.gguf", type_name="F16")
    with Omni(str(path), quantization="int8") as omni:
        assert len(formats_in(omni._stage.components["model"])) == 14
        assert omni.generate("ab", max_tokens=2, ignore_eos=True)[0].text
    with pytest.raises(InputError, match="already quantized, as q8_0"):
        Omni(str(whole), quantization="int8")


def test_the_blocks_stay_mapped_until_something_replaces_them(tmp_path):
    def resident_kib():
        maps = open("/proc/self/smaps").read().split(str(path))[1:]  # noqa: PTH123, SIM115
        return sum(int(each.split("Rss:")[1].split()[0]) for each in maps)

    stock = seeded_language_model(vocab_size=2**15, tie_word_embeddings=False)
    path = write_language_model(tmp_path / "m.gguf", stock)
    model = load_quantized(path)
    assert is_mapped(model.lm_head.quantized_blocks)
    model(IDS)
    before = resident_kib()
    weight = model.lm_head.quantized
    copy = {"blocks": weight.tensors["blocks"].clone()}
    model.lm_head.set_quantized(type(weight)(weight.format, weight.shape, copy))
    size_kib = weight.nbytes // 1024
    del weight
    assert before - resident_kib() >= size_kib - 8


def test_the_tokenizer_and_the_end_tokens_are_the_files(tmp_path):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    opened = open_text_model(str(write_language_model(tmp_path / "m.gguf", keys=keys)), Settings())
    chat = opened.tokenizer.apply_chat_template([{"role": "user", "content": "ab12"}])
    # SmolLM splits digits, and a control token need not be ASCII.
    assert chat["input_ids"] == [2, *map(TOKENS.index, ["ab", "1", "2"]), 1]
    assert opened.eos_token_ids == {0, 1}
    generation = opened.generation_config
    assert (generation.do_sample, generation.temperature, generation.top_k) == (True, 0.7, 20)


def test_a_file_takes_its_tokenizer_and_configuration_from_a_folder_if_told_to(tmp_path):
    stock = seeded_language_model()
    file = write_language_model(tmp_path / "m.gguf", stock, keys={"tokenizer.ggml.pre": "next"})
    save_text_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    stock.config.save_pretrained(tmp_path)
    with Omni(str(tmp_path), quantization={"file": file}) as omni:
        model = omni._stage.components["model"]
        assert error(model(IDS).logits, stock(IDS).logits) < 0.05


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0x21>", "\u2581", "a", "b", "c", "ab", "bc"]
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3, 6, 1, 1, 1, 1, 1, 1],
        "tokenizer.ggml.scores": [0.0] * 8 + [-2.0, -1.0],
        "tokenizer.ggml.eos_token_id": 2,
    }
    path = write_language_model(tmp_path / "m.gguf", keys=keys)
    tokenizer = open_text_model(str(path), Settings()).tokenizer
    ids = tokenizer.encode("abc!")
    assert [tokens[index] for index in ids] == ["<s>", "\u2581", "a", "bc", "<0x21>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc!"


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"llama.expert_count": 8}, {}, "a mixture of experts"),
        ({"llama.logit_scale": 0.5}, {}, r"llama\.logit_scale = 0\.5, which omni cannot honour"),
        ({"llama.rope.dimension_count": 16}, {}, r"rope\.dimension_count = 16"),
        ({"llama.rope.scaling.type": "next"}, {}, "RoPE scaling of type 'next'"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "for each layer"),
        ({"llama.block_count": None}, {}, "block_count is missing"),
        ({"llama.block_count": 2**23}, {}, "claims 8,388,608 layers"),
        ({"llama.block_count": 1}, {}, "no place for 9 of its tensors"),
        ({"llama.feed_forward_length": 2**24}, {}, r"has the shape \[96, 64\], and must have"),
        ({"tokenizer.ggml.pre": "next"}, {}, "pre-tokenizer 'next', which omni does not know"),
        ({"tokenizer.ggml.merges": None}, {}, "merges is missing"),
        ({"tokenizer.ggml.eos_token_id": 999}, {}, "which is no token"),
        ({}, {"blk.1.ffn_up.weight": None}, r"lacks 1 of the model's tensors, such as .*up_proj"),
        ({}, {"blk.0.attn_q.scale": torch.ones(1)}, r"no place .* blk\.0\.attn_q\.scale"),
        ({}, {"rope_freqs.weight": torch.zeros(16)}, "not 16 positive numbers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, keys, tensors, message):
    with pytest.raises(InputError, match=message):
        check(write_language_model(tmp_path / "m.gguf", keys=keys, tensors=tensors))


@pytest.mark.parametrize(
    ("architecture", "name", "keys", "message"),
    [
        ("llama", "blk.0.attn_q.weight.lora_a", {}, "is a LoRA adapter"),
        ("clip", "v.patch_embd.weight", {}, "vision or audio tower"),
        ("flux", "img_in.weight", {}, "If it is a denoiser, give the pipeline"),
        ("t5encoder", "token_embd.weight", {}, "give that pipeline as the model"),
        ("mamba", "token_embd.weight", {"tokenizer.ggml.model": "gpt2"}, "omni runs these"),
    ],
)
def test_another_kind_of_file_is_refused_with_its_remedy(
    tmp_path, architecture, name, keys, message
):
    path = write_gguf(tmp_path / "m.gguf", {name: torch.ones(4, 32)}, "Q8_0", architecture, keys)
    with pytest.raises(InputError, match=message):
        Omni(str(path))


def overwritten(offset, value):
    return lambda data: data[:offset] + value + data[offset + len(value) :]


def after(name, skipped, value):
    return lambda data: overwritten(data.index(name) + len(name) + skipped, value)(data)


HUGE = struct.pack("<Q", 2**60)
EMBEDDING = b"token_embd.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:10], "ends within its header"),
        (lambda data: data[:2000], "ends within its header"),
        (lambda data: data[:-64], "lies past them"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (overwritten(0, b"<htm"), "is not a GGUF file"),
        (overwritten(4, struct.pack("<I", 1)), "GGUF version 1"),
        (overwritten(4, struct.pack(">I", 3)), "big-endian"),
        (overwritten(8, HUGE), "claims .* tensors"),
        (overwritten(16, HUGE), "claims .* metadata keys"),
        (overwritten(24, HUGE), "claims a string"),
        (after(b"tokenizer.ggml.tokens", 8, HUGE), "items in an array"),
        (after(b"llama.block_count", 0, b"\x63"), "value of type 99"),
        (after(EMBEDDING, 0, b"\xff"), "255 dimensions"),
        (after(EMBEDDING, 4, b"\x21"), r"has the shape \[261, 33\]"),
        (after(EMBEDDING, 12, HUGE), "lies past them"),
        (after(EMBEDDING, 20, b"\xc8"), "as type 200"),
        (after(EMBEDDING, 24, HUGE), "lies past them"),
        (after(EMBEDDING, 24, b"\x20"), "out of place"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, whole, damage, message):
    (path := tmp_path / "m.gguf").write_bytes(damage(whole.read_bytes()))
    with pytest.raises(InputError, match=message):
        check(path)


def test_vllm_and_a_variant_are_refused(whole):
    with pytest.raises(InputError, match="only the embedded engine loads"):
        text_stage(whole, engine="vllm")
    with pytest.raises(InputError, match="has no variants"):
        Omni(str(whole), variant="fp16")


@pytest.fixture
def hub(monkeypatch, tmp_path, whole):
    (folder := tmp_path / "repository").mkdir()
    for name in ("tiny-Q8_0.gguf", "tiny-Q4_K.gguf", "tiny-Q4_K_M.gguf", "mmproj-Q8_0.gguf"):
        (folder / name).write_bytes(whole.read_bytes())
    (folder / "Q4_0").mkdir()
    write_language_model(folder / "Q4_0/tiny-Q4_0.gguf", type_name="Q4_0", split_max_tensors=12)
    with mock_hub(monkeypatch, tmp_path / "cache") as running:
        running.publish("some/model", folder)
        yield running


SPLIT = {f"Q4_0/tiny-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)}


@pytest.mark.parametrize(
    ("reference", "files"),
    [
        ("some/model:Q8_0", {"tiny-Q8_0.gguf"}),
        ("some/model:q4_k", {"tiny-Q4_K.gguf"}),
        ("some/model/tiny-Q4_K_M.gguf", {"tiny-Q4_K_M.gguf"}),
        ("some/model:Q4_0", SPLIT),
    ],
)
def test_only_the_named_file_is_downloaded_and_it_then_needs_no_hub(hub, reference, files):
    assert len(formats_in(load_quantized(reference))) == 16
    assert hub.asked_for("*") == files
    hub.outage = 503
    assert len(formats_in(load_quantized(reference))) == 16


def test_a_plan_downloads_nothing(hub, capsys):
    assert not main(["plan", "some/model:Q8_0", "--json"])
    assert json.loads(capsys.readouterr().out)["stages"][0]["kind"] == "text"
    assert not hub.asked_for("*")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("some/model", r"holds GGUF files\. Name one"),
        ("some/model:Q2_K", r"has no Q2_K GGUF file\. Choose from: .*tiny-Q4_K_M\.gguf"),
        ("some/model/other.gguf", r"has no file other\.gguf"),
        ("models/missing.gguf", "There is no file"),
    ],
)
def test_a_name_that_is_no_one_file_is_refused(hub, reference, message):
    with pytest.raises(InputError, match=message):
        Omni(reference)
    assert not hub.asked_for("*.gguf")


def test_a_split_model_needs_all_its_parts(tmp_path):
    write_language_model(tmp_path / "m.gguf", split_max_tensors=12)
    first, second = sorted(tmp_path.glob("*.gguf"))
    check(second)
    second.unlink()
    with pytest.raises(InputError, match=f"lacks {second.name}"):
        check(first)
    with pytest.raises(InputError, match="one of a model's 2 parts"):
        check(first.rename(tmp_path / "renamed.gguf"))
