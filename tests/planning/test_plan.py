"""`--offload auto` and `omni plan`."""

import copy
import json
import math
import re
import shutil

import diffusers
import pytest
import torch
import transformers

from omni_core import Omni, explain, optimize
from omni_core.api import InputError, Platform
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.integrations.routing import captured_components
from omni_core.kernels.platforms import open_platform
from omni_core.planning.margin import margin
from omni_core.planning.planner import Planner
from omni_core.planning.work import PipelineShapes
from omni_core.plugin.container import within_limits
from omni_core.weights.offload.structure import declared_strategies, parameter_bytes
from support import made_up_host, omni, pipelines, python
from support.device import Device
from support.loras import save_lora

pytestmark = pytest.mark.filterwarnings("ignore")

GIB, MIB = 2**30, 2**20
SMALL = {"width": 32, "height": 32, "num_frames": 5}


@pytest.fixture(scope="module")
def wan_14b():
    """The published sizes, in bfloat16, with no weights."""
    t5 = transformers.UMT5Config(
        vocab_size=256_384, d_model=4096, d_ff=10_240, num_layers=24, num_heads=64
    )
    with torch.device("meta"):
        parts = {
            "text_encoder": transformers.UMT5EncoderModel(t5),
            "transformer": diffusers.WanTransformer3DModel(),
            "vae": diffusers.AutoencoderKLWan(),
        }
    return {name: torch.nn.Module.to(part, torch.bfloat16) for name, part in parts.items()}


def planner(parts, available, declared=None, parallel=None, on=None, **settings):
    declared = declared_strategies(None, {"_offload_strategies": declared})
    settings = resolve({"offload": "auto", **settings})
    given = diffusers.WanPipeline, parts, settings, on or Device(0), available
    return Planner(*given, declared=declared, parallel=parallel)


def test_ranks_that_divide_the_blocks_fit_a_larger_model(wan_14b):
    def plan(ranks, gib, **settings):
        ranked = planner(wan_14b, gib * GIB, parallel=Parallel(pipeline=ranks), **settings)
        return ranked.for_request({}, 1)

    assert [plan(ranks, 42).offload.mode for ranks in (1, 2)] == ["layer", "none"]
    one, two, four = (plan(ranks, 200, offload="none").peak_bytes for ranks in (1, 2, 4))
    blocks = parameter_bytes(wan_14b["transformer"].blocks)
    assert (one - two, one - four) == (blocks // 2, 3 * blocks // 4)


def test_a_gathered_share_counts_only_where_the_host_is_the_device(wan_14b):
    def peak(ranks, on):
        settings = {"offload": {"mode": "layer", "layer_options": {"dit": shares}}}
        ranked = planner(wan_14b, 200 * GIB, parallel=Parallel(ulysses=ranks), on=on, **settings)
        return ranked.for_request({}, 1).peak_bytes

    shares, cpu = {"weight_transfer": "allgather"}, open_platform("cpu").platform
    assert peak(2, Device(0)) == peak(1, Device(0))
    assert peak(2, cpu) - peak(4, cpu) == parameter_bytes(wan_14b["transformer"].blocks) // 4


def test_a_device_that_torch_cannot_name_is_planned(wan_14b):
    class Absent(Platform):
        device_type = "absent"

    plans = [planner(wan_14b, 24 * GIB, on=on).for_request({}, 1) for on in (Absent(), Device(0))]
    assert plans[0].offload == plans[1].offload


def test_less_memory_gives_a_leaner_plan(wan_14b):
    plans = [planner(wan_14b, gib * GIB).for_request({}, 1) for gib in (80, 42, 24, 12)]
    chosen = [(plan.offload.mode, *plan.offload.components) for plan in plans]
    both = "dit", "text_encoder"
    assert chosen == [
        ("none",),
        ("layer", "text_encoder"),
        *[("layer", *both)] * 2,
    ]
    assert plans[2].offload.resident_layers > plans[3].offload.resident_layers
    experts = wan_14b | {"transformer_2": copy.deepcopy(wan_14b["transformer"])}
    assert planner(experts, 42 * GIB).for_request({}, 1).offload.mode == "module"
    assert all(plan.fits and str(plan.work) == "832x480, 81 frames" for plan in plans)


def test_a_plan_keeps_a_margin_unless_only_that_lets_it_run(wan_14b):
    resident = planner(wan_14b, 200 * GIB, vae_tiling=False).for_request({}, 1).peak_bytes
    just_enough = planner(wan_14b, resident + MIB, vae_tiling=False).for_request({}, 1)
    assert just_enough.offload.mode == "layer"
    assert just_enough.peak_bytes <= 0.95 * resident
    assert planner(wan_14b, resident + MIB, offload="none").for_request({}, 1).fits

    small = planner(wan_14b, 14 * GIB).for_request({}, 1)
    assert small.offload.resident_layers > 0
    assert small.peak_bytes <= 13 * GIB
    least = planner(wan_14b, 14 * GIB).memory_estimate(small.work).needed_bytes
    assert planner(wan_14b, least + MIB).for_request({}, 1).offload.resident_layers == 0

    sizes = 80 * GIB, 12 * GIB, 64 * MIB, math.inf
    assert [margin(size, is_accelerator=True) for size in sizes] == [4 * GIB, GIB, 16 * MIB, 0]
    assert margin(10 * GIB, is_accelerator=False) == GIB // 2


def test_captured_graphs_count_unless_their_model_is_offloaded():
    with torch.device("meta"):
        parts = {"unet": diffusers.UNet2DModel(sample_size=256)}
    assert captured_components(parts) == ["unet"]

    def peak(offload, captured):
        given = diffusers.DDPMPipeline, parts, resolve({"offload": offload}), Device(0), 80 * GIB
        return (
            Planner(*given, declared=declared_strategies(None, {}), captured=captured)
            .for_request({}, 1)
            .peak_bytes
        )

    activations = 256 * 256 * 224 * 12 * 4
    assert peak("none", ["unet"]) - peak("none", []) == activations
    assert peak("layer", ["unet"]) == peak("layer", [])


def test_stepping_down_gives_the_next_plan_and_refuses_nothing(wan_14b):
    stepping = planner(wan_14b, 80 * GIB)
    first = stepping.for_request({}, 1)
    assert stepping.has_thriftier(first)
    stepping.step_down(first.peak_bytes)
    second = stepping.for_request({}, 1, first)
    assert second.peak_bytes <= 0.95 * first.peak_bytes
    assert "dit" not in second.offload.components
    stepping.step_down(GIB)
    assert not stepping.has_thriftier(stepping.for_request({}, 1, second))


def test_what_cannot_fit_is_refused_with_both_figures(wan_14b):
    with pytest.raises(InputError, match=r"needs ([\d,]+) bytes .* there are 4,294,967,296 bytes"):
        planner(wan_14b, 4 * GIB).for_request({}, 1)
    assert planner(wan_14b, 6 * GIB).for_any_request().offload.mode == "layer"
    with pytest.raises(InputError, match=r"offload 'none'.*Try --offload auto"):
        planner(wan_14b, 24 * GIB, offload="none").for_request({}, 1)


def test_auto_keeps_to_what_the_model_declares(wan_14b):
    assert planner(wan_14b, 42 * GIB, ["module"]).for_request({}, 1).offload.mode == "module"
    assert planner(wan_14b, 24 * GIB, ["layer"]).for_request({}, 1).offload.strategy == "layer"
    with pytest.raises(InputError, match="offload 'module'"):
        planner(wan_14b, 24 * GIB, ["module"]).for_request({}, 1)


@pytest.mark.parametrize(
    "files",
    [
        {
            "/proc/self/cgroup": "0::/pod/box",
            "/sys/fs/cgroup/pod/box/memory.max": "max",
            "/sys/fs/cgroup/pod/memory.max": "1000",
            "/sys/fs/cgroup/pod/memory.current": "900",
            "/sys/fs/cgroup/pod/memory.stat": "anon 300\nactive_file 200\ninactive_file 400",
        },
        {
            "/proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
            "/sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "/sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "/sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 600",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limit_counts(tmp_path, files):
    assert within_limits(made_up_host(tmp_path, files), 5000, 8000) == (700, 1000)
    assert within_limits(made_up_host(tmp_path, files), 50, 80) == (50, 80)
    assert within_limits(made_up_host(tmp_path / "none"), 5000, 8000) == (5000, 8000)


@pytest.fixture
def never_loads(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", lambda *_, **__: pytest.fail("weights were loaded"))


@pytest.mark.parametrize(
    "spelling",
    [{"enable_layerwise_offload": True}, {"diffusion_offload_config": '{"mode": "layer"}'}],
)
@pytest.mark.parametrize("file", ["model_index.json", "transformer/config.json"])
def test_a_declared_refusal_comes_before_weights_load(
    checkpoint, tmp_path, never_loads, file, spelling
):
    folder = shutil.copytree(checkpoint("wan22"), tmp_path / "model")
    config = json.loads((folder / file).read_text()) | {"_offload_strategies": ["module"]}
    (folder / file).write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"Layer offload is refused.*auto, none, module\.$"):
        Omni(folder, **spelling)


def test_other_refusals_come_before_weights_load(checkpoint, tmp_path, never_loads):
    save_lora(wrong := tmp_path / "a.safetensors", {"transformer": pipelines.wan_transformer()})
    for settings, message in [
        ({"lora": wrong}, r"blocks\.0"),
        ({"cache": "first_block_cache"}, "UNet2DModel"),
        ({"vae_use_tiling": True}, "has no VAE"),
        ({"max_memory": "1MB"}, "--max-memory allows 1,000,000 bytes"),
    ]:
        with pytest.raises(InputError, match=message):
            Omni(checkpoint("ddpm"), **settings)


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """About 400 MB of weights, nearly all in 16 blocks."""
    torch.manual_seed(0)
    pipeline, folder = pipelines.wan21_pipeline(), tmp_path_factory.mktemp("heavy")
    pipeline.transformer = pipelines.wan_transformer(
        attention_head_dim=256, ffn_dim=4096, num_layers=16
    )
    pipeline.save_pretrained(folder)
    return folder


def test_a_model_over_the_limit_runs_within_it_and_near_the_plan(heavy):
    source = """
import hashlib, json, diffusers, psutil
from omni_core import Omni
from omni_core.bench.worker import peak_memory
diffusers.WanPipeline
before = psutil.Process().memory_info().rss
omni = Omni({!r}, max_memory={!r})
(result,) = omni.generate("a", seed=0, num_inference_steps=2, max_sequence_length=8, **{})
digest = hashlib.sha256(result.video.frames[-1].tobytes()).hexdigest()
plan = omni._stage.plan
print(json.dumps([plan.offload.mode, plan.peak_bytes, peak_memory() - before, digest]))
"""
    roomy, tight = (
        json.loads(python(source.format(str(heavy), m, SMALL))) for m in ("20G", "300M")
    )
    assert (roomy[0], tight[0]) == ("none", "layer")
    assert roomy[2] > 380 * MIB > 300 * MIB > tight[2]
    assert abs(roomy[1] / roomy[2] - 1) < 0.2
    assert roomy[3] == tight[3]


def test_a_larger_request_is_planned_again_or_refused(heavy):
    with Omni(heavy, max_memory="540MiB") as engine:
        options = {"num_inference_steps": 1, "guidance_scale": 1, "max_sequence_length": 8}
        engine.generate("a", **SMALL, **options)
        assert "offload" not in explain(engine)
        engine.generate("a", width=480, height=480, num_frames=1, **options)
        assert re.search("transformer: (module|layer) offload", explain(engine))
        with pytest.raises(InputError, match="At 512x512, 121 frames this model needs"):
            engine.generate("a", width=512, height=512, num_frames=121, **options)


def test_optimize_plans_too(heavy, monkeypatch):
    monkeypatch.setenv("OMNI_MAX_MEMORY", "300MiB")
    pipeline = optimize(diffusers.DiffusionPipeline.from_pretrained(heavy), offload="auto")
    assert "transformer: layer offload" in explain(pipeline)


def test_the_command_prints_the_plan_that_generate_follows(heavy, tmp_path):
    flags = heavy, "--size", "32x32", "--frames", 5, "--max-memory", "300MiB"
    done = omni("plan", *flags, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    (stage,) = report["stages"]
    assert (report["platform"], stage["offload"], stage["dtype"]) == ("cpu", "layer", "float32")
    assert (
        stage["expected_peak_bytes"]
        <= stage["available_bytes"]
        == 300 * MIB
        < stage["weight_bytes"]
    )
    assert stage["sources"]["offload"] == "the command line's default"
    kept = resolve({"offload": stage["diffusion_offload_config"]}).offload.resident_layers
    done = omni("generate", *flags, "--prompt", "a", "--steps", 1, "--explain", "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    assert f"transformer: layer offload of {16 - kept} blocks" in done.stderr
    assert "decoded frame by frame" in done.stderr


def test_another_platform_is_planned_without_its_hardware_or_the_weights(tmp_path):
    done = omni("plan", "google/ddpm-cifar10-32", "--platform", "rocm", HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"platform +rocm\n.*weights +136 MiB.*available +unknown", done.stdout, re.DOTALL
    )
    assert not list(tmp_path.rglob("*.safetensors"))


def test_sizes_are_read_as_each_pipeline_reads_them():
    with torch.device("meta"):
        video = {"transformer": diffusers.CogVideoXTransformer3DModel(num_layers=1)}
        video["vae"] = diffusers.AutoencoderKLCogVideoX()
        masked = {"transformer": diffusers.UVit2DModel(num_hidden_layers=1)}
    assert str(PipelineShapes(diffusers.CogVideoXPipeline, video).work({})) == "720x480, 49 frames"
    shapes = PipelineShapes(diffusers.AmusedPipeline, masked)
    assert shapes.values("dit", masked["transformer"], shapes.work({})) > 0
    assert PipelineShapes(diffusers.StableDiffusionPipeline, {}).follows_its_input
    assert not PipelineShapes(diffusers.FluxPipeline, {}).follows_its_input
