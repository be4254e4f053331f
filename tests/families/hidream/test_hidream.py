"""HiDream-I1, laid out as its makers publish it, with its Llama in another repository."""

import json
import shutil
from functools import cache

import diffusers
import pytest
import torch
import transformers
from PIL import Image

from omni_core import Omni, explain
from omni_core.api import InputError
from omni_core.bench.diffusers_case import PROMPT, stock_output
from omni_core.cli import main
from omni_core.families.hidream import seeded
from omni_core.families.hidream.keys import MAKERS_LLAMA
from omni_core.families.wan import seeded as wan_seeded
from omni_core.weights.offload.strategies import strategy_of
from omni_core.weights.quantized.layers import QuantizedLinear
from support.families import distance, http, ours, pictures_in
from support.hub import mock_hub
from support.loras import save_lora

STILL = {"num_inference_steps": 2, "max_sequence_length": 16}
FAST = STILL | {"guidance_scale": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("hidream")
    seeded.move_llama_out(seeded.save_checkpoint(root / "model"), root / "llama")
    return root / "model"


@pytest.fixture(scope="module")
def llama(folder):
    return str(folder.parent / "llama")


@pytest.fixture(scope="module")
def load_stock(folder, llama):
    """As diffusers' documentation loads it."""
    return lambda: diffusers.HiDreamImagePipeline.from_pretrained(
        folder,
        tokenizer_4=transformers.AutoTokenizer.from_pretrained(llama),
        text_encoder_4=transformers.LlamaForCausalLM.from_pretrained(llama),
    )


@pytest.fixture(scope="module")
def stock(load_stock):
    return cache(lambda prompt=PROMPT, **options: stock_output(load_stock(), prompt, 3, **options))


@pytest.fixture(scope="module")
def omni(folder, llama):
    with Omni(folder, deploy="hidream", auxiliary_text_encoder=llama, platform="cpu") as omni:
        yield omni


def test_it_equals_diffusers_in_python_and_over_http(omni, stock, tmp_path):
    assert distance(ours(omni, **STILL), stock(**STILL)) <= 1
    assert distance(ours(omni, prompt_4="blue sky", **STILL), stock(**STILL)) > 1
    for component in ("transformer", "text_encoder_4"):
        report = explain(omni).partition(f"{component}: platform")[2].partition(": platform")[0]
        assert "cpu.attention" in report, report
    with http(omni, tmp_path) as client:
        body = {"prompt": PROMPT, "seed": 3, "size": "192x336", **FAST}
        served = pictures_in(client.post("/v1/images/generations", json=body))
    assert distance(served, stock(width=192, height=336, **FAST)) <= 1


def test_the_command_runs_dev_with_its_scheduler(folder, llama, load_stock, tmp_path):
    dev = shutil.copytree(folder, tmp_path / "dev")
    pipeline = load_stock()
    pipeline.scheduler = diffusers.FlowMatchLCMScheduler(shift=6.0)
    pipeline.scheduler.save_pretrained(dev / "scheduler")
    index = json.loads((dev / "model_index.json").read_text())
    index["scheduler"][1] = "FlowMatchLCMScheduler"
    (dev / "model_index.json").write_text(json.dumps(index))
    # The pipeline gives its scheduler no generator, so it draws from torch's own.
    expected = pipeline(PROMPT, generator=torch.manual_seed(3), **FAST).images

    command = ["generate", dev, "--deploy", "hidream-dev", "--auxiliary-text-encoder", llama]
    command += ["--prompt", PROMPT, "--seed", 3, "--steps", 2, "-o", tmp_path / "made.png"]
    assert main([*map(str, command), "--option", "max_sequence_length=16"]) == 0
    assert distance([Image.open(tmp_path / "made.png")], expected) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "128x128"}, "ask for 256x256"),
        ({"size": "96x168"}, "ask for 192x336"),
        ({"sigmas": [1.0, 0.5]}, "ignores `sigmas`"),
        ({"prompt": "a red cat " * 20}, "reads only 128.*raise `max_sequence_length`"),
    ],
)
def test_what_would_be_changed_or_dropped_is_refused(omni, options, message):
    with pytest.raises(InputError, match=message):
        ours(omni, num_inference_steps=2, **options)


def test_a_long_prompt_is_read_whole_if_asked(omni, stock):
    options = FAST | {"prompt": "a red cat " * 25, "max_sequence_length": 256}
    assert distance(ours(omni, **options), stock(**options)) <= 1


def test_llama_and_the_experts_are_offloaded_and_quantized(folder, llama, stock):
    made = []
    for offload in ("none", "module", "layer"):
        settings = {"offload": offload, "quantization": {"default": "int8"}}
        with Omni(folder, auxiliary_text_encoder=llama, **settings) as omni:
            made.append(ours(omni, **FAST))
            (stage,) = omni._stages.values()
            encoder, transformer = stage.pipeline.text_encoder_4, stage.pipeline.transformer
            experts = transformer.single_stream_blocks[0].block.ff_i.experts
            assert all(isinstance(expert.w2, QuantizedLinear) for expert in experts)
            assert isinstance(encoder.model.layers[0].mlp.up_proj, QuantizedLinear)
            assert (strategy_of(encoder) is None) == (offload == "none")
    assert distance(made[1], made[0]) == distance(made[2], made[0]) == 0
    assert 0 < distance(made[0], stock(**FAST)) < 60


def test_a_lora_reaches_the_experts(omni, load_stock, stock, tmp_path):
    pipeline, path = load_stock(), tmp_path / "a.safetensors"
    for key, delta in save_lora(path, {"transformer": pipeline.transformer})["transformer"].items():
        pipeline.transformer.get_parameter(key).add_(delta)
    made = ours(omni, lora=path, **FAST)
    assert distance(made, stock_output(pipeline, PROMPT, 3, **FAST)) <= 1
    assert distance(made, stock(**FAST)) > 1


def test_two_ranks_share_the_blocks(folder, llama, stock):
    with Omni(folder, auxiliary_text_encoder=llama, pipeline_parallel_size=2) as omni:
        assert distance(ours(omni, **FAST), stock(**FAST)) <= 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ulysses-degree", "2"], "Ulysses cannot divide a HiDream"),
        (["--cfg-parallel-size", "2"], "no classifier-free guidance that omni can divide"),
        (["--cache-backend", "first_block_cache"], "no step cache for a HiDream"),
    ],
)
def test_other_modes_are_refused_by_name(folder, llama, flags, message, capsys):
    assert main(["plan", str(folder), "--auxiliary-text-encoder", llama, *flags]) == 2
    assert message in "".join(capsys.readouterr())


def changed_llama(llama, destination, **changes):
    """Only its configuration, which is all that a plan reads."""
    config = transformers.LlamaConfig.from_pretrained(llama, **changes)
    config.save_pretrained(destination)
    return str(destination)


def test_the_plan_counts_llama(folder, llama, tmp_path, capsys):
    def weight_bytes(encoder):
        command = ["plan", str(folder), "--auxiliary-text-encoder", encoder, "--offload", "none"]
        assert main([*command, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["weight_bytes"]

    larger = changed_llama(llama, tmp_path, vocab_size=272 + 2**20)
    embeddings_and_head = 2 * 2**20 * 32 * 4
    assert weight_bytes(larger) - weight_bytes(llama) == embeddings_and_head


def test_an_unfit_llama_or_another_familys_model_is_refused(folder, llama, tmp_path):
    shallow = changed_llama(llama, tmp_path / "shallow", num_hidden_layers=1)
    with pytest.raises(InputError, match="reads 2 layers of a Llama that is 32 wide"):
        Omni(folder, auxiliary_text_encoder=shallow)
    with pytest.raises(InputError, match="`auxiliary_text_encoder` is only for HiDream-I1"):
        Omni(wan_seeded.save_checkpoint(tmp_path / "wan"), auxiliary_text_encoder=llama)


def test_the_makers_llama_comes_from_the_hub_unless_it_is_gated(
    folder, llama, stock, tmp_path, monkeypatch
):
    with mock_hub(monkeypatch, tmp_path) as hub:
        hub.publish("makers/hidream", folder, branch="tuned")
        hub.publish(MAKERS_LLAMA, folder.parent / "llama")
        hub.failing["tokenizer.json"] = 401  # At the top of a repository, only Llama has one.
        with pytest.raises(InputError, match=r"needs Llama.*is gated.*--auxiliary-text-encoder"):
            Omni("makers/hidream", revision="tuned")
        assert not hub.asked_for("*.safetensors")
        hub.failing.clear()
        with Omni("makers/hidream", revision="tuned") as omni:
            assert distance(ours(omni, **FAST), stock(**FAST)) <= 1
        hub.outage = 503
        Omni("makers/hidream", revision="tuned").close()
