"""An embed stage gives the vectors that sentence-transformers does, or refuses by name."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from omni_core import Omni, explain
from omni_core.api import Cores, InputError
from omni_core.bench.embeddings import mixed_texts
from omni_core.cli import main
from omni_core.runtime.recognition import kinds_of
from omni_core.stages.embed.batcher import EmbeddingBatcher
from omni_core.stages.embed.tokens import TokenizedText
from support.embedding_models import E5, MINILM, tiny_encoder, write_json, write_modules

TEXTS = [
    "A cat.",
    "Is it Raining?",
    "",
    "A dog.",
    "one [SEP] two [PAD] x",
    "The Longest of them all",
]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def ours(omni, texts=TEXTS, **options):
    return omni.generate(texts=texts, **options)[0].embeddings


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, atol=2e-5 * abs(expected).max())


def assert_as_stock(folder, **settings):
    with Omni(folder, **settings) as omni:
        assert_close(ours(omni), SentenceTransformer(str(folder), device="cpu").encode(TEXTS))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def old_layout(encoder, tmp_path):
    """As the library's first versions saved a model, with the encoder in a folder of its own."""
    shutil.copytree(encoder, tmp_path / "0_Transformer")
    write_json(
        tmp_path / "0_Transformer/sentence_bert_config.json", max_seq_length=40, do_lower_case=True
    )
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    write_json(tmp_path / "1_Pooling/config.json", word_embedding_dimension=32, **switches)
    write_modules(tmp_path, ("Transformer", "0_Transformer"), ("Pooling", "1_Pooling"))
    return tmp_path


@pytest.mark.parametrize("model", [MINILM, E5])
def test_real_weights(model):
    stock = SentenceTransformer(model, device="cpu")
    texts = [*mixed_texts(6), "\ufeff  Grüße, cafe\u0301\u00a0世界 👋\x00\r\n", ""]
    too_long = ["word " * 600]
    with Omni(model) as omni:
        assert_close(ours(omni, texts), stock.encode(texts))
        shortened = stock.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
        assert_close(ours(omni, dimensions=64), shortened)
        with pytest.raises(InputError, match=f"Text 1 has 602 tokens.* {stock.max_seq_length}\\."):
            ours(omni, ["short", *too_long])
        (cut,) = omni.generate(too_long[0], truncate=True)
        assert_close(cut.embeddings, stock.encode(too_long))
        assert [notice.code for notice in cut.notices] == ["input_truncated"]
        for _ in range(3):  # The later ones run on the kernels that the first has chosen.
            assert_close(ours(omni, TEXTS[:1]), stock.encode(TEXTS[:1]))
        assert "no padding" in explain(omni)
        assert "cpu.linear" in explain(omni)


@pytest.mark.parametrize("class_name", ["BertModel", "LlamaModel"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_prompts_and_dense_layers(tmp_path, class_name, include_prompt):
    transformer = modules.Transformer(tiny_encoder(tmp_path / "encoder", class_name))
    steps = [
        transformer,
        modules.Pooling(32, MODES, include_prompt=include_prompt),
        modules.Dense(6 * 32, 24),
        modules.Dropout(),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    prompts = {"query": "Ask: ", "title": "Its name is "}
    stock = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="title")
    stock.save(str(tmp_path / "saved"), create_model_card=False)
    with Omni(tmp_path / "saved") as omni:
        for name in (None, "query", "document"):
            assert_close(ours(omni, prompt_name=name), stock.encode(TEXTS, prompt_name=name))


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("BertForMaskedLM", {}),
        ("BertModel", {"hidden_act": "relu"}),
        ("XLMRobertaModel", {}),
        ("MPNetModel", {}),
        ("ModernBertModel", {"local_attention": 8}),
        ("T5EncoderModel", {"d_ff": 48}),
    ],
)
def test_a_plain_encoder_is_recognized_and_gets_mean_pooling(tmp_path, class_name, changes):
    assert_as_stock(tiny_encoder(tmp_path, class_name, **changes))


def test_a_language_model_that_is_told_to_embed_pools_its_last_token(tmp_path):
    folder = tiny_encoder(tmp_path, "LlamaForCausalLM")
    assert kinds_of(folder) == ("text",)
    assert_as_stock(folder, kind="embed")


def test_the_old_layout_with_its_lower_casing_and_its_limit(old_layout):
    texts = [*TEXTS, "Long " * 20]
    expected = SentenceTransformer(str(old_layout), device="cpu").encode(texts)
    with Omni(old_layout) as omni:
        assert_close(ours(omni, texts, truncate=True), expected)
        ours(omni, ["a" * 38])
        with pytest.raises(InputError, match="41 tokens, and the model reads 40"):
            ours(omni, ["a" * 39])


def test_robertas_limit_allows_for_its_offset_positions(tmp_path):
    folder = tiny_encoder(tmp_path, "RobertaModel")
    with Omni(folder) as omni:
        assert ours(omni, ["a" * 90], truncate=True).shape == (1, 32)
    with pytest.raises(InputError, match="from 3 to 63 tokens"):
        Omni(folder, max_model_len=64)


ENCODER_SETTINGS = "0_Transformer/sentence_bert_config.json"
DENSE = {"in_features": 64, "out_features": 8}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median' as its `pooling_mode`"),
        ("1_Pooling/config.json", {"tomorrows": 1}, "sets `tomorrows`"),
        ("1_Pooling/config.json", None, "lacks 1_Pooling/config.json"),
        (ENCODER_SETTINGS, {"transformer_task": "fill-mask"}, "sets `transformer_task`"),
        (ENCODER_SETTINGS, {"modality_config": {"message": {}}}, "sets `modality_config`"),
        (ENCODER_SETTINGS, {"tokenizer_args": {"add_eos_token": True}}, "sets `tokenizer_args`"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "CrossEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "has no prompt"),
        ("modules.json", [{"path": "", "type": "theirs.Pooling"}], "are theirs.Pooling"),
        ("modules.json", [{"path": "../x", "type": "a"}], "outside the model"),
        ("modules.json", {}, "is damaged"),
    ],
)
def test_what_could_change_a_vector_is_refused_by_name(old_layout, file, content, message):
    if content is None:
        (old_layout / file).unlink()
    else:
        (old_layout / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        Omni(old_layout)


def test_a_dense_modules_pickle_and_activation_run_no_code_unasked(old_layout):
    write_json(old_layout / "2_Dense/config.json", **DENSE)
    weights = {"linear.weight": torch.randn(8, 64) / 8, "linear.bias": torch.randn(8)}
    torch.save(weights, old_layout / "2_Dense/pytorch_model.bin")
    steps = ("Transformer", "0_Transformer"), ("Pooling", "1_Pooling"), ("Dense", "2_Dense")
    write_modules(old_layout, *steps)
    with pytest.raises(InputError, match="allow-pickle"):
        Omni(old_layout)
    assert_as_stock(old_layout, allow_pickle=True)
    write_json(old_layout / "2_Dense/config.json", **DENSE, activation_function="theirs.Swish")
    with pytest.raises(InputError, match=r"`activation_function` is 'theirs\.Swish'"):
        Omni(old_layout, allow_pickle=True)


def test_bad_requests_are_refused_and_leave_the_stage_usable(encoder):
    with Omni(encoder) as omni:
        for arguments, message in [
            ({}, "no text to embed"),
            ({"prompt": "a", "texts": ["b"]}, "Give only one"),
            ({"prompt": "a", "n": 2}, "Leave out `n`"),
            ({"prompt": "a", "input": b"x"}, "reads only text"),
            ({"prompt": "a", "dimensions": 33}, "vectors have 32"),
            ({"prompt": "a", "prompt_name": "qury"}, "query"),
            ({"texts": ["a", "\ud83d"]}, "`texts`|surrogate"),
            ({"texts": []}, "`texts`"),
        ]:
            with pytest.raises(InputError, match=message):
                omni.generate(**arguments)
        each = np.concatenate([result.embeddings for result in omni.generate(TEXTS)])
        assert_close(each, ours(omni))


def test_sleep_and_quantization(encoder):
    with Omni(encoder) as omni, Omni(encoder, quantization="int8") as quantized:
        expected = ours(omni)
        for level in (1, 2):
            omni.sleep(level=level)
            omni.wake_up()
            assert_close(ours(omni), expected)
        assert 1e-4 < abs(ours(quantized) - expected).max() < 0.05


def test_the_command_line_plans_it_and_saves_its_vectors(encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    expected = SentenceTransformer(encoder, device="cpu").encode(TEXTS)
    assert main(["plan", encoder, "--json"]) == 0
    (stage,) = json.loads(capsys.readouterr().out)["stages"]
    assert stage["kind"] == "embed"
    assert stage["memory_estimate"]["weight_bytes"] > 0
    assert main(["generate", encoder, "--option", f"texts={json.dumps(TEXTS)}", "-o", "a.npy"]) == 0
    assert_close(np.load("a.npy"), expected)
    assert main(["generate", encoder, "--prompt", TEXTS[0], "-o", "b.json"]) == 0
    assert_close(np.float32(json.loads(Path("b.json").read_text())), expected[:1])


def test_steps_are_shared_and_a_fault_or_a_departure_costs_others_nothing():
    steps, has_begun, may_go_on = [], threading.Event(), threading.Event()

    def stand_in_model(texts):
        has_begun.set()
        assert may_go_on.wait(60)
        steps.append([text.ids[0] for text in texts])
        if "faulty" in steps[-1]:
            raise RuntimeError("a fault")
        return np.zeros((len(texts), 1), np.float32)

    def texts(name, count):
        return [TokenizedText([name, name], None, 0, False)] * count

    batcher = EmbeddingBatcher(stand_in_model, Cores(), step_tokens=8)
    with batcher.running(texts("long", 100)) as long:
        assert has_begun.wait(60)
        with batcher.running(texts("left", 100)):
            pass
        with (
            batcher.running(texts("short", 1)) as short,
            batcher.running(texts("faulty", 1)) as bad,
        ):
            may_go_on.set()
            assert short.outcomes.get(timeout=60)[0] == 0
            assert isinstance(bad.outcomes.get(timeout=60), RuntimeError)
        assert sorted(long.outcomes.get(timeout=60)[0] for _ in range(100)) == list(range(100))
    batcher.close()
    assert steps[:2] == [["long"] * 4, ["long", "short", "faulty", "long"]]
    assert not any("left" in step for step in steps)
