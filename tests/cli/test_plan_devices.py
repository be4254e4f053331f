"""`omni plan`'s estimates for each kind of stage, and whether a deployment fits its devices."""

import json
import re
from pathlib import Path

import pytest
import torch

from omni_core import load_quantized
from omni_core.checkpoints.headers import read_headers
from omni_core.cli import main
from omni_core.config.settings import Settings
from omni_core.families.omnivoice.seeded import save_omnivoice
from omni_core.families.pi05.checkpoint import Policy
from omni_core.families.pi05.seeded import save_pi05
from omni_core.families.qwen_omni.seeded import save_qwen2_5_omni, save_qwen3_omni
from support import tiny
from support.deploy import family_source, installing_families
from support.hub import mock_hub
from support.quantized_files import write_language_model

pytestmark = pytest.mark.filterwarnings("ignore")

GIB = 2**30
LLAMA_8B = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096}
LLAMA_8B |= {"intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
PARAMETERS_OF_8B = 8_030_261_248
TOKEN_BYTES = 128 * 1024

OTHER_STAGES = """
from omni_core.api import MemoryEstimate
from support.named_stages import Writes

class Measured(Writes):
    @classmethod
    def estimate_memory(cls, spec, platform):
        return MemoryEstimate(weight_bytes=spec.settings["engine_extras"]["bytes"])
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("8b").mkdir()
    Path("8b/config.json").write_text(json.dumps(LLAMA_8B))


@pytest.fixture
def plan(capsys):
    def plan(*stages, flags="--platform cuda --device-memory 24GiB", as_json=True):
        entries = [{"stage_id": index, **stage} for index, stage in enumerate(stages)]
        Path("a.yaml").write_text(json.dumps({"stages": entries}))
        assert main(["plan", "a.yaml", *flags.split(), *["--json"] * as_json]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return plan


def text(model="8b", **keys):
    return {"kind": "text", "model": str(model), "engine": "embedded", **keys}


def estimates(report):
    return [stage["memory_estimate"] or stage["memory_note"] for stage in report["stages"]]


def stored_values(folder, prefix=""):
    headers = read_headers(Path(folder).glob("model*.safetensors"))
    return sum(header.numel for name, header in headers.items() if name.startswith(prefix))


def test_a_text_model_is_estimated_from_its_configuration_on_both_engines(plan):
    stages = (
        text(),
        text(engine="vllm"),
        text(engine="vllm", tensor_parallel_size=2, max_model_len=4096),
    )
    embedded, vllm, halved, int8 = estimates(plan(*stages, text(quantization="int8")))
    assert embedded["weight_bytes"] == pytest.approx(2 * PARAMETERS_OF_8B, rel=1e-6)
    assert (embedded["cache_bytes"], vllm["cache_bytes"]) == (2048 * TOKEN_BYTES, 16 * GIB)
    assert halved["weight_bytes"] == vllm["weight_bytes"] // 2
    assert halved["cache_bytes"] == 4096 * TOKEN_BYTES // 2
    assert 0.5 < int8["weight_bytes"] / embedded["weight_bytes"] < 0.6
    assert embedded["working_bytes"] < vllm["working_bytes"]


def test_it_says_for_each_device_whether_it_fits_and_what_to_change(plan):
    stages = text(num_replicas=2), text(devices="1")
    alone, crowded = plan(*stages)["devices"]
    assert (alone["device"], alone["fits"], alone["remedy"]) == ("cuda:0", True, None)
    assert [(t["stage_id"], t["replica"]) for t in crowded["tenants"]] == [(0, 1), (1, 0)]
    assert crowded["needed_bytes"] == 2 * alone["needed_bytes"] + GIB // 2
    assert crowded["fits"] is False
    printed = plan(*stages, as_json=False)
    assert re.search(r"no: it needs 3[12].. GiB of 23.5 GiB. Stage 0 .* most: quantize it", printed)
    assert "move a stage to another device" in printed
    assert plan(*stages, flags="--platform cuda")["devices"][1]["fits"] is None

    greedy = text(gpu_memory_utilization=0.9), text(quantization="int4")
    assert "`gpu_memory_utilization`" in plan(*greedy)["devices"][0]["remedy"]


def test_a_lone_embedded_engine_is_shown_with_half_of_what_its_weights_leave(plan):
    flags = "--platform cuda --device-memory 80GiB"
    assert "KV cache will have 32.3 GiB" in plan(text(), flags=flags, as_json=False)
    small = text(max_model_len=1024, max_num_seqs=8)
    assert re.search(r"KV cache will have 1(\.0+)? GiB", plan(small, flags=flags, as_json=False))
    assert "will have" not in plan(text(engine="vllm"), flags=flags, as_json=False)


def test_the_scratch_of_the_reference_attention_grows_with_the_context_up_to_a_bound(plan):
    def scratch(**keys):  # CUDA has no paged attention kernel for float32.
        stages = (text(dtype=dtype, **keys) for dtype in ("float32", "float16"))
        wide, narrow = (each["working_bytes"] for each in estimates(plan(*stages)))
        return wide - narrow

    one_short_sequence = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 128}
    assert scratch(**one_short_sequence) < GIB // 16
    assert 1.5 * GIB < scratch(max_model_len=8192) < 2.5 * GIB


def test_replicas_and_ranks_on_a_cpu_all_count_against_the_host(plan, checkpoint):
    stage = {"kind": "diffusion", "model": str(checkpoint("wan21")), "num_replicas": 2}
    stage["parallel_config"] = {"vae_patch_parallel_size": 2}
    (host,) = plan(stage, flags="--size 32x32 --frames 1 --device-memory 2GiB")["devices"]
    assert (host["device"], len(host["tenants"]), host["fits"]) == ("host", 4, False)
    assert "`num_replicas`" in host["remedy"]


def test_a_diffusion_stage_is_planned_within_its_share(plan, checkpoint):
    pictures = {"kind": "diffusion", "model": str(checkpoint("wan21"))}
    flags = "--platform cuda --device-memory 18GiB --size 640x640 --frames 9"
    alone = plan(pictures, flags=flags)["stages"][0]
    shared = plan(text(gpu_memory_utilization=0.9), pictures, flags=flags)["stages"][1]
    assert alone["memory_share_bytes"] is None
    assert (
        shared["expected_peak_bytes"] <= shared["memory_share_bytes"] < alone["expected_peak_bytes"]
    )


def test_a_gguf_file_is_estimated_from_its_header_or_else_from_its_size(
    plan, tmp_path, monkeypatch
):
    Path("files").mkdir()
    file = write_language_model(tmp_path / "files/model-Q8_0.gguf")
    loaded = load_quantized(file, dtype=torch.bfloat16)
    (local,) = estimates(plan(text(file)))
    assert local["weight_bytes"] == pytest.approx(
        sum(p.nbytes for p in loaded.parameters()), abs=256
    )
    assert local["cache_bytes"] == 64 * (2 * 2 * 2 * 32 * 2)

    tiny.save_text_model(tmp_path / "fp8")
    tiny.edit_json(tmp_path / "fp8/config.json", quantization_config={"quant_method": "fp8"})
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("some/gguf", file.parent)
        hub.publish("some/fp8", tmp_path / "fp8")
        report = plan(text("some/gguf:Q8_0"), text("some/fp8"))
        assert hub.asked_for("*") == {"config.json"}
    sizes = [file.stat().st_size, Path("fp8/model.safetensors").stat().st_size]
    assert [estimate["weight_bytes"] for estimate in estimates(report)] == sizes
    assert "weights only" in report["stages"][0]["memory_note"]


def test_whisper_is_on_the_device_and_piper_on_the_host(capsys):
    assert main(["plan", "voice-chat", "--platform", "cuda", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert estimates(report)[0]["weight_bytes"] == 2 * 37_760_640
    stage_ids = {d["device"]: [t["stage_id"] for t in d["tenants"]] for d in report["devices"]}
    assert stage_ids == {"cuda:0": [0, 1], "host": [2]}


@pytest.mark.parametrize(
    ("save", "vocoder", "itemsize"),
    [(save_qwen3_omni, "code2wav", 2), (save_qwen2_5_omni, "token2wav", 4)],
)
def test_each_part_of_qwen_omni_counts_only_its_own_weights(
    plan, tmp_path, save, vocoder, itemsize
):
    folder = str(save(tmp_path / "model"))
    report = plan(*({"kind": kind, "model": folder} for kind in ("text", "talker", "vocoder")))
    expected = [2 * stored_values(folder, "thinker."), 2 * stored_values(folder, "talker.")]
    expected[0] += 2 * 1500 * 32  # The sound encoder's table of positions, which is not stored.
    expected.append(itemsize * stored_values(folder, vocoder))
    assert [each["weight_bytes"] for each in estimates(report)] == pytest.approx(expected, rel=0.02)
    assert report["devices"][0]["fits"] is True


def test_the_other_families_are_estimated(plan, tmp_path):
    policy, voice = save_pi05(tmp_path / "policy"), save_omnivoice(tmp_path / "voice")
    (action,) = estimates(plan({"kind": "action", "model": str(policy)}))
    loaded = Policy(str(policy), Settings(dtype="bfloat16")).model
    # The stage drops its last layer's MLP, which is a large part of a model with two layers.
    assert 1 <= action["weight_bytes"] / sum(weight.nbytes for weight in loaded.parameters()) < 1.3
    (speech,) = estimates(plan({"kind": "speech", "model": str(voice)}))
    codec = stored_values(voice / "audio_tokenizer")
    assert speech["weight_bytes"] == 2 * stored_values(voice) + 4 * codec


def test_another_packages_stage_gives_an_estimate_or_is_unknown(plan, tmp_path, monkeypatch):
    entry_points = "[omni.stages]\nmeasured = other_family:Measured\nplain = other_family:Writes\n"
    for install in installing_families(tmp_path, monkeypatch):
        install("other", family_source("other", OTHER_STAGES), more_entry_points=entry_points)
        measured = {"kind": "measured", "model": "8b", "engine_extras": {"bytes": GIB}}
        stages = measured, {"kind": "plain", "model": "8b"}
        report = plan(*stages)
        known, unknown = estimates(report)
        assert known["needed_bytes"] == GIB
        assert unknown == "the stage 'plain' of other-family gives no estimate"
        assert report["devices"][0]["fits"] is None
        assert f"unknown: {unknown}" in plan(*stages, as_json=False)
        measured["engine_extras"]["bytes"] = 30 * GIB
        assert plan(*stages)["devices"][0]["fits"] is False
