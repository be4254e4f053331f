"""The stage for image-text-to-text models, on tiny seeded stand-ins of the real classes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import peft
import pytest
import torch
from PIL import Image
from transformers import Qwen3VLModel

from omni_core import Omni
from omni_core.api import InputError, OmniError, Request, Text
from omni_core.cli import main
from omni_core.integrations.decoding.fused_decoder import FusedDecoder
from omni_core.plugin.errors import ContextLengthError
from support.command import generate
from support.models import ddpm_pipeline
from support.sight_models import (
    LENGTH,
    StockModel,
    answer,
    parts,
    picture,
    save_sight_model,
    sight_stage,
    text_chunks,
)
from support.text import StopError

QUESTION = "What is it?"
SMALL = {"kv_cache_memory_bytes": "16MiB", "max_model_len": 1024}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        dtype = torch.bfloat16 if name == "mistral3" else torch.float32
        return save_sight_model(tmp_path_factory.mktemp(name), name, dtype)

    return save


@pytest.fixture(scope="module")
def stock(saved):
    return cache(lambda name: StockModel(saved(name)))


@pytest.fixture(scope="module")
def stage(saved):
    with ExitStack() as stages:

        @cache
        def open_once(name):
            values = SMALL if name != "blip" else {}
            return stages.enter_context(sight_stage(saved(name), **values))

        yield open_once


@pytest.fixture
def calls(monkeypatch):
    """Returns a function that starts a list of the calls of an object's method."""

    def count(owner, name):
        made, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: made.append(a) or method(*a, **k))
        return made

    return count


def tower_of(stage):
    return stage.engine.model.model.vision_tower


@pytest.mark.parametrize("name", ["mistral3", "qwen3_vl", "gemma3"])
def test_chats_that_run_at_once_each_get_stock_generates_answer(stage, stock, name):
    earlier = [
        {"role": "user", "content": parts("Look.", [picture(1, (96, 56))])},
        {"role": "assistant", "content": parts("I do.", [])},
    ]
    chats = [([], []), ([picture(0)], []), ([picture(2), picture(3)], earlier), ([], earlier)]
    running = stage(name)
    with ThreadPoolExecutor(len(chats)) as threads:
        ours = threads.map(lambda c: answer(running, QUESTION, c[0], messages=c[1]), chats)
        assert list(ours) == [stock(name).answer(QUESTION, *chat) for chat in chats]


def test_positions_that_the_start_up_trial_did_not_see_are_not_dropped(saved, monkeypatch):
    stock_forward = Qwen3VLModel.forward

    def forward(self, input_ids=None, pixel_values=None, position_ids=None, **inputs):
        if pixel_values is None:
            position_ids = torch.arange(input_ids.shape[1])[None]
        inputs |= {"pixel_values": pixel_values, "position_ids": position_ids}
        return stock_forward(self, input_ids, **inputs)

    monkeypatch.setattr(Qwen3VLModel, "forward", forward)
    with sight_stage(saved("qwen3_vl"), **SMALL) as running, pytest.raises(OmniError, match="rope"):
        answer(running, QUESTION, [picture(0)])


def test_explain_says_where_pictures_and_text_run(stage):
    assert "go to the paged engine" in stage("mistral3").explain()[0]
    for name in ("mistral3", "qwen3_vl"):
        assert isinstance(stage(name).engine.paged.decoder, FusedDecoder)
    assert stage("mistral3").components["model"].lm_head.weight.dtype == torch.bfloat16
    lines = "\n".join(stage("gemma3").explain())
    assert "for text alone, text engine: paged" in lines
    assert "for pictures, text engine: unpaged" in lines
    assert "since it makes its own attention mask" in lines


@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_a_placeholder_in_the_users_text_stays_text(stage, stock, name):
    processor = stock(name).processor
    words = f"Is {processor.image_token} or </s> shown?"
    # Letters of the same number stand for it while the stock processor works.
    inputs = stock(name).inputs("~" * len(words), [picture(0)])
    is_words = inputs["input_ids"] == processor.tokenizer.convert_tokens_to_ids("~")
    letters = [processor.tokenizer.encode(letter, add_special_tokens=False)[0] for letter in words]
    inputs["input_ids"][is_words] = torch.tensor(letters)
    (prompt,) = text_chunks(stage(name), words, [picture(0)], prompt_only=True)
    assert list(prompt.tokens) == inputs["input_ids"][0].tolist()
    assert answer(stage(name), words, [picture(0)]) == stock(name).answer_to(inputs)


def test_the_prefix_cache_shares_only_the_same_picture(stage, stock):
    def cached_tokens(seed, **options):
        chunks = text_chunks(stage("mistral3"), QUESTION, [picture(seed, (224, 224))], **options)
        tokens = [token for chunk in chunks for token in chunk.tokens]
        assert tokens == stock("mistral3").answer(QUESTION, [picture(seed, (224, 224))])[0]
        return chunks[-1].cached_tokens

    assert cached_tokens(10) == cached_tokens(11) == cached_tokens(10, cache_salt="other") == 0
    assert cached_tokens(10) >= 64


@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_a_picture_is_processed_once_and_encoded_once_for_each_salt(stage, calls, name):
    running = stage(name)
    encoded = calls(tower_of(running), "forward")
    processed = calls(running._questions.processor, "_process")
    text_chunks(running, QUESTION, [picture(20)])
    assert (len(processed), len(encoded)) == (1, 1)
    text_chunks(running, "Another question.", [picture(20)])
    assert len(encoded) == 1
    text_chunks(running, QUESTION, [picture(20)], cache_salt="other")
    assert len(encoded) == 2


def test_a_request_is_cancelled_between_the_towers_layers(stage, calls):
    running = stage("mistral3")
    first, second = (calls(layer, "forward") for layer in tower_of(running).transformer.layers)

    def emit(chunk):
        if first:
            raise StopError

    with pytest.raises(StopError):
        running.run(Request(seed=0, prompt=QUESTION, input=picture(30)), emit)
    assert not second
    assert answer(running, QUESTION, [picture(30)])[0]


def in_message(part, role="user"):
    return {"messages": [{"role": role, "content": [part]}]}


@pytest.mark.parametrize(
    ("pictures", "options", "refusal"),
    [
        ([picture(0)] * 65, {}, "64 pictures at most"),
        ([Image.new("1", (8192, 8192))] * 5, {}, "pixels in all"),
        ([Image.new("1", (8200, 8))], {}, "8192 pixels a side"),
        ([Image.new("1", (0, 0))], {}, "1 to 8192 pixels"),
        ([picture(0, (1024, 1024))] * 2, {}, r"The pictures come to \d+ tokens"),
        ([b"not a picture"], {}, "Could not read the picture"),
        ([], in_message(parts("", [__file__])[0]), "A string is not opened"),
        ([], in_message({"type": "input_audio", "input_audio": {}}), "reads text and pictures"),
        ([], in_message("words"), "reads text and pictures"),
        ([picture(0)], {"raw_prompt": True}, "raw prompt can only be text"),
    ],
)
def test_check_refuses_before_any_picture_is_decoded(stage, calls, pictures, options, refusal):
    running = stage("mistral3")
    decoded = calls(Image.Image, "convert")
    with pytest.raises(InputError, match=refusal):
        running.check(Request(seed=0, prompt=QUESTION, input=pictures, options=options))
    assert not decoded


def test_text_and_a_picture_that_only_fit_apart_are_refused_before_the_tower(stage, calls):
    encoded = calls(tower_of(stage("mistral3")), "forward")
    with pytest.raises(ContextLengthError):
        text_chunks(stage("mistral3"), "a" * 900, [picture(0, (448, 448))])
    assert not encoded


def test_a_picture_that_the_template_leaves_out_is_refused(saved):
    template = (saved("mistral3") / "chat_template.jinja").read_text()
    users_only = template.replace("== 'image'", "== 'image' and message.role == 'user'")
    with sight_stage(saved("mistral3"), chat_template=users_only, **SMALL) as running:
        assert answer(running, QUESTION, [picture(0)])[0]
        with pytest.raises(InputError, match="leaves out some of the pictures"):
            answer(running, QUESTION, **in_message(parts("", [picture(0)])[0], "assistant"))
    text_alone = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with sight_stage(saved("mistral3"), chat_template=text_alone, **SMALL) as running:
        assert answer(running, QUESTION)[0]
        with pytest.raises(InputError, match="template does not write pictures"):
            answer(running, QUESTION, [picture(0)])


def test_a_model_without_a_template_reads_one_picture_and_any_text(stage, stock):
    for words in ("", "A photo of"):
        expected = stock("blip").answer(words, [picture(0)])
        assert answer(stage("blip"), words, [picture(0)]) == expected
    turn = {"role": "user", "content": parts("A photo of", [picture(0)])}
    assert answer(stage("blip"), "", messages=[turn]) == expected
    for pictures, options, refusal in [
        ([], {}, "only about a picture"),
        ([picture(0), picture(1)], {}, "one picture at a time"),
        ([], {"messages": [turn]}, "one message of the user's"),
        ([picture(0)], {"response_format": {"type": "json_object"}, "tools": TOOLS}, "template"),
    ]:
        with pytest.raises(InputError, match=refusal):
            answer(stage("blip"), QUESTION, pictures, **options)


SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "see", "parameters": SCHEMA, "strict": True}}]


@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_omni_takes_formats_tools_and_sleep_beside_pictures(saved, name):
    json_schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    with Omni(saved(name), **SMALL) as omni:
        ask = {"input": picture(0), "max_tokens": 100, "temperature": 0}
        text = omni.generate(QUESTION, response_format=json_schema, **ask)[0].text
        assert json.loads(text) == {"a": 1}
        assert omni.sleep(level=1)[0].metadata["level"] == 1
        omni.wake_up()
        forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        (call,) = omni.generate(QUESTION, **forced, **ask)[0].tool_calls
        assert (call.name, json.loads(call.arguments)) == ("see", {"a": 1})


@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_a_quantized_model_stays_close(saved, stock, name):
    with sight_stage(saved(name), quantization="int8", **SMALL) as running:
        kinds = {type(module).__name__ for module in running.components["model"].modules()}
        assert "QuantizedLinear" in kinds
        _, logprobs = answer(running, QUESTION, [picture(0)])
    expected = stock(name).answer(QUESTION, [picture(0)])[1].expected
    assert logprobs[0] == pytest.approx(expected[0], abs=0.1)


@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_a_lora_of_the_language_model_applies_to_one_request(saved, stage, stock, tmp_path, name):
    adapted = StockModel(saved(name))

    def save_adapter(folder, layers):
        config = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False)
        model = peft.get_peft_model(adapted.model, config)
        model.save_pretrained(folder)
        model.merge_and_unload()
        return str(folder)

    lora = save_adapter(tmp_path / "words", r".*language_model.*\.(q|down)_proj")
    for pictures in ([picture(0)], []):
        ours = answer(stage(name), QUESTION, pictures, lora=lora)
        assert ours == adapted.answer(QUESTION, pictures)
        assert (
            ours
            != answer(stage(name), QUESTION, pictures)
            == stock(name).answer(QUESTION, pictures)
        )
    with pytest.raises(InputError, match="outside the language model"):
        answer(stage(name), QUESTION, lora=save_adapter(tmp_path / "sight", r".*vision.*q_proj"))


def test_it_reads_the_picture_that_an_earlier_stage_makes(saved, stock, tmp_path):
    ddpm_pipeline().save_pretrained(tmp_path / "painter")
    painter = {
        "model": str(tmp_path / "painter"),
        "default_sampling_params": {"num_inference_steps": 1},
    }
    stages = [{"stage_id": 0, **painter}, {"stage_id": 1, "model": str(saved("blip"))}]
    (tmp_path / "deploy.yaml").write_text(json.dumps({"stages": stages}))
    with Omni(tmp_path / "painter") as omni:
        painted = omni.generate(seed=0, num_inference_steps=1)[0].images[0]
    with Omni(deploy=tmp_path / "deploy.yaml") as omni:
        chunks = omni.stream(seed=0, max_tokens=LENGTH, temperature=0)
        tokens = [token for chunk in chunks if isinstance(chunk, Text) for token in chunk.tokens]
    assert tokens == stock("blip").answer("", [painted])[0]


def test_the_command_plans_and_answers_by_the_folder_alone(saved, stock, tmp_path, capsys):
    folder = saved("mistral3")
    assert main(["plan", str(folder)]) == 0
    assert "SightStage" in capsys.readouterr().out
    picture(0).save(photo := tmp_path / "photo.png")
    options = "--option", f"max_tokens={LENGTH}", "--option", "temperature=0"
    assert generate(folder, "--input", photo, "--prompt", QUESTION, *options) == 0
    tokens, _ = stock("mistral3").answer(QUESTION, [picture(0)])
    expected = stock("mistral3").processor.tokenizer.decode(tokens, skip_special_tokens=True)
    assert capsys.readouterr().out.strip() == expected.strip()


@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_a_model_without_its_processor_answers_text_and_names_the_file(saved, tmp_path, name):
    shutil.copytree(saved(name), tmp_path / name, ignore=shutil.ignore_patterns("*processor*"))
    with sight_stage(tmp_path / name, **SMALL) as running:
        assert answer(running, QUESTION)[0]
        with pytest.raises(InputError, match=r"preprocessor_config\.json"):
            answer(running, QUESTION, [picture(0)])


def test_what_cannot_work_is_refused_by_name_at_the_start(saved, capsys):
    with pytest.raises(InputError, match=r"mm_processor_kwargs.*Did you mean 'do_resize'"):
        sight_stage(saved("mistral3"), mm_processor_kwargs={"do_resiz": False})
    assert main(["plan", str(saved("mistral3")), "--tensor-parallel-size", "2"]) != 0
    assert "not read with a `tensor_parallel_size`" in "".join(capsys.readouterr())


def test_a_package_that_the_processor_lacks_is_named(saved, monkeypatch):
    def lacking(*arguments, **options):
        raise ImportError("\nPackage `num2words` is required to run this processor.")

    folder = saved("mistral3")
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lacking)
    with pytest.raises(InputError, match=r"`num2words`.*Install the package"):
        sight_stage(folder)
