"""GGUF files as llama.cpp's own converter and quantizer write them. ci/makers runs these."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from omni_core import Omni, load_quantized
from omni_core.checkpoints.quantized.gguf_file import read_gguf
from omni_core.checkpoints.quantized.gguf_tokenizer import tokenizer_of
from omni_core.checkpoints.quantized_component import QuantizedComponent
from omni_core.checkpoints.text import open_text_model
from omni_core.config.settings import Settings
from support import error
from support.quantized_files import formats_in, seeded_language_model
from support.text import SMOL

pytestmark = pytest.mark.makers

IDS = torch.arange(3, 43)[None]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6}
GEMMA3_ROPE = {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 1e4}}


@pytest.fixture(scope="module")
def source():
    return Path(os.environ["LLAMA_CPP_SOURCE"])


@pytest.fixture(scope="module")
def convert(source):
    def convert(folder, file, out_type):
        script = source / "convert_hf_to_gguf.py"
        run(sys.executable, script, folder, "--outfile", file, "--outtype", out_type)
        return file

    return convert


def run(*command):
    result = subprocess.run(command, check=False, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def llama_cpp_tokens(file, text):
    (prompt := file.with_name("prompt")).write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape"))


@pytest.fixture(scope="module")
def smol_folder():
    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def smol(convert, smol_folder, tmp_path_factory):
    return convert(smol_folder, tmp_path_factory.mktemp("smol") / "smollm2-BF16.gguf", "bf16")


def vocabulary_cases(source, name):
    file = source / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{file}.out").read_text().split("\n")
    return file, {text: [*map(int, line.split())] for text, line in zip(texts, lines, strict=True)}


@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact", "starcoder"]
)
def test_tokens_are_those_of_llama_cpps_own_test_cases(source, name):
    file, cases = vocabulary_cases(source, name)
    tokenizer = tokenizer_of(read_gguf(file))
    assert {text: tokenizer.encode(text, add_special_tokens=False) for text in cases} == cases
    assert all(tokenizer.decode(ids) == text for text, ids in cases.items())


def test_smollm2s_tokens_are_the_originals_and_llama_cpps(source, smol, smol_folder):
    ours = open_text_model(str(smol), Settings()).tokenizer
    original = transformers.PreTrainedTokenizerFast.from_pretrained(smol_folder)
    chat = [{"role": "user", "content": "".join(vocabulary_cases(source, "gpt-2")[1])}]
    ids = ours.apply_chat_template(chat)["input_ids"]
    assert ids == original.apply_chat_template(chat)["input_ids"]
    assert ids == llama_cpp_tokens(smol, ours.apply_chat_template(chat, tokenize=False))


def test_smollm2_in_bfloat16_is_the_original(smol, smol_folder):
    original = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    assert error(load_quantized(smol)(IDS).logits, original(IDS).logits) < 1e-4


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "IQ4_XS"])
def test_smollm2_answers_from_each_type_with_the_values_that_gguf_reads(smol, tmp_path, type_name):
    file = tmp_path / "whole.gguf"
    run("llama-quantize", smol, file, type_name, "2")
    run("llama-gguf-split", "--split-max-tensors", "150", file, tmp_path / f"smollm2-{type_name}")
    with Omni(f"{tmp_path}:{type_name}") as omni:
        assert "Paris" in omni.generate("What is the capital of France?", max_tokens=10)[0].text
    ours = read_gguf(next(tmp_path.glob("*-00001-of-00002.gguf"))).tensors
    for tensor in gguf.GGUFReader(file).tensors:
        expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert torch.equal(ours.pop(tensor.name).values(), expected)
    assert not ours


@pytest.fixture(scope="module")
def sentencepiece_model(source, tmp_path_factory):
    import sentencepiece

    prefix = tmp_path_factory.mktemp("sentencepiece") / "tokenizer"
    sentencepiece.SentencePieceTrainer.train(
        input=source / "README.md",
        model_prefix=prefix,
        vocab_size=512,
        model_type="bpe",
        byte_fallback=True,
        user_defined_symbols=["<|endoftext|>", "<end_of_turn>", "\n"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


def save_seeded(folder, model_type, changes, sentencepiece_model, smol_folder):
    """Saves a model with whichever kind of tokenizer the converter expects of it."""
    is_byte_level = model_type in ("smollm3", "qwen3")
    stock = seeded_language_model(model_type, vocab_size=49152 if is_byte_level else 512, **changes)
    stock.save_pretrained(folder)
    if is_byte_level:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(smol_folder / name, folder)
    else:
        shutil.copy(sentencepiece_model, folder)
    return stock


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": None}),
        ("smollm3", {"num_hidden_layers": 4}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {}),
        ("phi3", {"head_dim": 16, "sliding_window": 8, "original_max_position_embeddings": 64}),
        (
            "phi3",
            {"head_dim": 16, "rope_parameters": LONGROPE, "original_max_position_embeddings": 48},
        ),
        ("gemma", {}),
        ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
        ("gemma3_text", GEMMA | {"rope_parameters": GEMMA3_ROPE}),
    ],
)
def test_each_architecture_gives_the_logits_of_its_original(
    convert, sentencepiece_model, smol_folder, tmp_path, model_type, changes
):
    folder = tmp_path / model_type  # llama.cpp knows Phi-3's tokenizer by the model's name.
    stock = save_seeded(folder, model_type, changes, sentencepiece_model, smol_folder)
    file = convert(folder, tmp_path / "f32.gguf", "f32")
    assert error(load_quantized(file)(IDS).logits, stock(IDS).logits) < 1e-5
    text = "The  quick <end_of_turn>\nfox ran 1234 miles \U0001f999."
    assert tokenizer_of(read_gguf(file)).encode(text) == llama_cpp_tokens(file, text)
    run("llama-quantize", file, tmp_path / "q8.gguf", "Q8_0", "1")
    quantized = load_quantized(tmp_path / "q8.gguf")
    assert "q8_0" in formats_in(quantized).values()
    assert error(quantized(IDS).logits, stock(IDS).logits) < 0.05


def test_a_real_t5_encoder_loads_as_a_pipelines_component(convert, tmp_path):
    original = snapshot_download("google/flan-t5-small", allow_patterns=["spiece.model"])
    stock = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small")
    stock.save_pretrained(folder := tmp_path / "model")
    shutil.copy(Path(original) / "spiece.model", folder)
    run(
        "llama-quantize", convert(folder, tmp_path / "f32.gguf", "f32"), tmp_path / "q.gguf", "Q8_0"
    )
    model = QuantizedComponent(type(stock), folder, [tmp_path / "q.gguf"]).load(torch.float32)
    assert len(formats_in(model)) > 50
    assert error(model(IDS)[0], stock(IDS)[0]) < 0.05
