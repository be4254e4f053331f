"""MiniMax-H3 on tiny seeded weights, beside diffusers' own pipeline."""

import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import references as stock_references
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from omni_core import Omni, explain
from omni_core.api import InputError, OmniError, Progress, Provenance
from omni_core.families.minimax_h3 import seeded as minimax_h3_seeded
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.routing import components
from support import error, h3
from support.device import device
from support.h3 import PROMPT, agree, expected, made, picture
from support.hub import mock_hub
from support.loras import save_lora
from support.quantized import formats

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = h3.SMALL | {"num_inference_steps": 3}
FIRST, LAST = picture(1), picture(2, (48, 48))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return minimax_h3_seeded.save(tmp_path_factory.mktemp("h3"))


@pytest.fixture(scope="module")
def native(folder, tmp_path_factory):
    return h3.save_native(folder, tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="module")
def stock(folder):
    return minimax_h3_seeded.load_stock(folder)


@pytest.fixture(scope="module")
def whole(folder):
    with Omni(folder, task_type="combined") as omni:
        yield omni


@pytest.fixture(scope="module")
def tasks(stock, tmp_path_factory):
    """For each, our arguments, and what diffusers makes of the same."""
    files = h3.save_references(tmp_path_factory.mktemp("references"))
    kinds = (
        getattr(stock_references, f"MiniMaxH3{k}Reference") for k in ("Image", "Video", "Audio")
    )
    decoded = [kind.from_file(file) for kind, file in zip(kinds, files, strict=True)]
    pairs = {
        "text": ({}, {}),
        "first": ({"input": FIRST}, {"image": FIRST}),
        # diffusers would stretch this square picture, which omni crops.
        "last": (
            {"last_image": LAST},
            {"last_image": ImageOps.fit(LAST, (64, 32), Image.Resampling.LANCZOS)},
        ),
        "both": ({"input": [FIRST, LAST]}, {"image": FIRST, "last_image": LAST}),
        "picture": ({"input": files[0], "task": "ref2va"}, {"references": decoded[:1]}),
        "references": ({"references": files}, {"references": decoded}),
    }
    return {
        name: (ours, expected(stock, **SMALL, **theirs)) for name, (ours, theirs) in pairs.items()
    }


def ask(omni, seed=1, **options):
    return omni.generate(PROMPT, seed=seed, **SMALL | options)[0]


def check_every_task(omni, tasks):
    for name, (options, _) in tasks.items():
        ours = made(ask(omni, **options))
        assert [other for other in tasks if agree(ours, tasks[other][1])] == [name]


def test_each_task_matches_diffusers_on_our_kernels(whole, tasks):
    check_every_task(whole, tasks)
    assert {"cpu.attention", "cpu.rms_norm", "cpu.rope", "cpu.linear"} <= {*kernel_calls(whole)}
    assert "no calls yet" not in explain(whole)


def test_a_native_snapshot_stays_native_beside_the_modular_index(folder, native, tasks, tmp_path):
    both = shutil.copytree(native, tmp_path / "both")
    shutil.copytree(folder, both, dirs_exist_ok=True)
    for file in both.glob("*/diffusion_pytorch_model.safetensors"):
        file.write_bytes(b"not to be read")
    with Omni(both, task_type="combined") as omni:
        check_every_task(omni, tasks)


def test_a_partition_runs_alone_and_only_its_own_tasks(native, tasks):
    with Omni(native / "Ref2VA") as omni:
        options, theirs = tasks["picture"]
        assert agree(made(ask(omni, input=options["input"])), theirs)
        with pytest.raises(InputError, match="--task-type t2va"):
            ask(omni)
    with pytest.raises(InputError, match="no folder Ref2VA"):
        Omni(native / "FL2VA", task_type="ref2va")


def test_three_stages_each_load_their_part_and_give_the_same_bytes(folder, whole, tasks, tmp_path):
    with Omni(folder, deploy="minimax-h3-stages", task_type="combined") as omni:
        loaded = [
            {name for name, part in stage.components.items() if isinstance(part, torch.nn.Module)}
            for stage in omni._stages.values()
        ]
        vaes = {"vae", "audio_vae"}
        assert loaded == [{"text_encoder", *vaes}, {"transformer", "transformer_ref"}, vaes]
        check_every_task(omni, tasks)
        assert h3.mp4_of(ask(omni), tmp_path) == h3.mp4_of(ask(whole), tmp_path)
        pair = ask(omni, seed=0, n=2)
        assert agree(made(pair, sample=1), tasks["text"][1])
        prompts = {"prompt": PROMPT}
        assert pair.provenance == [
            Provenance(model=folder.name, seed=seed, steps=3, sampler="Euler", prompts=prompts)
            for seed in (0, 1)
        ]


def test_each_of_three_stages_quantizes_its_own_part(native, tasks, tmp_path):
    file = tmp_path / "deploy.yaml"
    recipe = Path(minimax_h3_seeded.__file__).with_name("minimax-h3-stages.yaml")
    file.write_text(f"base_config: {recipe}\nquantization: {{default: int8}}")
    with Omni(native, deploy=file) as omni:
        found = [formats(stage.pipeline) for stage in omni._stages.values()]
        assert found == [{"text_encoder": {"int8"}}, {"transformer": {"int8"}}, {}]
        for ours, theirs in zip(made(ask(omni)), tasks["text"][1], strict=True):
            assert 1e-5 < error(torch.as_tensor(ours), torch.as_tensor(theirs)) < 0.05
    overrides = {2: {"quantization": "int8"}}
    with pytest.raises(InputError, match="decoder has no use for this `quantization`"):
        Omni(native, deploy="minimax-h3-stages", stage_overrides=overrides)


def test_the_same_seed_gives_the_same_bytes(whole, tmp_path):
    first, other, again = (h3.mp4_of(ask(whole, seed), tmp_path) for seed in (1, 2, 1))
    assert first == again != other
    assert h3.described(first) == (64, 32, 22)
    assert ask(whole, seed=0, n=3).save(tmp_path / "three/")[1].read_bytes() == first


def test_the_bytes_do_not_depend_on_what_was_in_memory(whole, tmp_path):
    result, files, libc, perturb = ask(whole, width=96, height=64), set(), ctypes.CDLL(None), -6
    try:
        for filler in (1, 77, 128, 200):
            libc.mallopt(perturb, filler)
            files.add(h3.mp4_of(result, tmp_path))
    finally:
        libc.mallopt(perturb, 0)
    assert len(files) == 1


def test_a_video_of_several_tiles_and_clips_matches_diffusers(whole, stock):
    size = {"width": 288, "height": 288, "num_frames": 39, "num_inference_steps": 2}
    assert agree(made(ask(whole, **size)), expected(stock, **size))


def test_what_is_left_out_takes_the_models_default(whole, stock):
    assert agree(made(whole.generate(PROMPT, seed=1)[0]), expected(stock))
    tall = picture(1, (30, 60))
    for options, size in (({"input": tall}, (32, 64)), ({"aspect_ratio": "1:1"}, (32, 32))):
        (result,) = whole.generate(PROMPT, duration=1, num_inference_steps=2, **options)
        assert (result.video.frames[0].size, len(result.video.frames)) == (size, 39)


def test_the_longest_duration_is_not_cut_short(whole):
    options = {"width": 32, "height": 32, "num_inference_steps": 2, "references": [FIRST]}
    assert len(whole.generate(PROMPT, duration=15, **options)[0].video.frames) == 362


def test_shifts_last_for_one_request(stock, whole, tasks, monkeypatch):
    monkeypatch.setattr(stock.scheduler, "_shift", 5)
    monkeypatch.setattr(stock.audio_scheduler, "_shift", 7)
    assert agree(made(ask(whole, flow_shift=5, audio_flow_shift=7)), expected(stock, **SMALL))
    assert agree(made(ask(whole)), tasks["text"][1])


def test_a_cancelled_request_leaves_nothing_behind(whole, tasks):
    stream = whole.stream(PROMPT, **SMALL | {"num_inference_steps": 500, "flow_shift": 2})
    next(chunk for chunk in stream if isinstance(chunk, Progress) and chunk.step)
    stream.close()
    assert agree(made(ask(whole)), tasks["text"][1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_frames": 100}, "Try 90 or 107"),
        ({"width": 48}, "32"),
        ({"height": None}, "together"),
        ({"aspect_ratio": "9:1"}, "is not 9:1"),
        ({"duration": 2}, "56 frames, unlike `num_frames`"),
        ({"fps": 30}, "only 24 frames"),
        ({"guidance_scale": 5}, "guidance built in"),
        ({"negative_prompt": "dull"}, "negative_prompt"),
        ({"num_inference_steps": 1}, "2 or more"),
        ({"audio_flow_shift": 0}, "over 0"),
        ({"task": "fl2va"}, "the inputs make it t2va"),
        ({"input": [FIRST] * 3}, "a first and a last frame"),
        ({"references": [FIRST], "last_image": LAST}, "not both"),
        ({"references": [FIRST] * 10}, "10 image references"),
        ({"references": [FIRST] * 13}, "13 references. Give at most 12"),
        ({"references": [b"junk"]}, "Could not read a reference"),
        ({"references": ["missing.mp4"]}, "Could not read a reference"),
        ({"references": [picture(0, (200, 20))]}, "4:1"),
    ],
)
def test_bad_requests_are_refused(whole, options, message):
    with pytest.raises(InputError, match=message):
        ask(whole, **options)


@pytest.fixture(scope="module")
def loras(folder, tmp_path_factory):
    edited, wanted, home = (
        minimax_h3_seeded.load_stock(folder),
        [],
        tmp_path_factory.mktemp("loras"),
    )
    base = {name: weight.clone() for name, weight in edited.transformer.state_dict().items()}
    for seed in (1, 2):
        parts = {"transformer": edited.transformer}
        deltas = save_lora(file := home / f"{seed}.safetensors", parts, seed)["transformer"]
        edited.transformer.load_state_dict({n: w + deltas.get(n, 0) for n, w in base.items()})
        wanted.append(({"lora": file}, expected(edited, **SMALL)))
    return wanted


@pytest.mark.parametrize("offload", [{"enable_cpu_offload": True}, {"offload": "layer"}])
def test_offload_and_loras_work_together(folder, tasks, loras, offload):
    with device(), Omni(folder, platform="device", task_type="combined", **offload) as omni:
        for options, theirs in (*loras, tasks["text"], tasks["references"]):
            assert agree(made(ask(omni, **options)), theirs)
        assert "transformer_ref: " in explain(omni).partition(" offload")[2]


def test_a_lora_goes_to_the_denoiser_that_runs(folder, whole, tasks, loras):
    (options, plain), file = tasks["picture"], loras[0][0]["lora"]
    wanted = made(ask(whole, **options, lora={"path": file, "component": "transformer_ref"}))
    assert not agree(wanted, plain)
    assert agree(made(ask(whole, **options, lora=file)), wanted)
    with Omni(folder, task_type="ref2va", lora=file) as omni:
        assert agree(made(ask(omni, **options)), wanted)


@pytest.mark.parametrize("cache", ["taylorseer_cache", "pyramid_attention_broadcast"])
def test_a_step_cache_acts_and_starts_afresh_for_each_request(folder, whole, cache):
    options = {"num_inference_steps": 8, "flow_shift": 1}
    with Omni(folder, cache=cache) as omni:
        first, _, again = (made(ask(omni, width=width, **options)) for width in (64, 32, 64))
    assert agree(first, again)
    assert not agree(first, made(ask(whole, **options)))


def test_an_id_downloads_only_what_is_loaded(folder, native, tasks, tmp_path, monkeypatch):
    files = shutil.copytree(native, tmp_path / "files")
    shutil.copytree(folder, files, dirs_exist_ok=True)
    (files / "FL2VA/video_vae/model.py").touch()
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("MiniMaxAI/MiniMax-H3", files)
        with Omni("minimax-h3") as omni:
            assert agree(made(ask(omni)), tasks["text"][1])
        assert {name.split("/")[0] for name in hub.asked_for("*.safetensors")} == {"FL2VA"}
        assert not hub.asked_for("*.py")
        hub.outage = "drop"
        Omni("minimax-h3").close()

        hub.outage, hub.requests = None, []
        (files / "fastvideo_inference.json").write_text("{}")
        hub.publish("MiniMaxAI/MiniMax-H3", files, "student")
        with pytest.raises(InputError, match="is distilled"):
            Omni("minimax-h3", revision="student")
        assert not hub.asked_for("*.safetensors")


def test_bfloat16_is_close_in_both_layouts(folder, native, tasks):
    dtypes = []
    for model in (folder, native):
        with Omni(model, dtype="bfloat16", offload="auto") as omni:
            frames, _ = made(ask(omni, input=FIRST))
            assert np.abs(frames.astype(int) - tasks["first"][1][0]).mean() < 2
            parts = torch.nn.ModuleDict(components(omni._stage.pipeline))
            dtypes.append(
                {n: t.dtype for n, t in (*parts.named_parameters(), *parts.named_buffers())}
            )
    assert dtypes[0] == dtypes[1]
    assert dtypes[1]["transformer.proj_in.weight"] == torch.float32
    assert dtypes[1]["transformer.context_embedder.weight"] == torch.bfloat16


def test_a_video_with_nans_is_an_error(whole):
    layer = whole._stage.pipeline.vae.post_quant_conv
    spoil = layer.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    with spoil, pytest.raises(OmniError, match="NaNs"):
        ask(whole)


def test_checkpoints_that_would_run_wrongly_are_refused(folder, native, tmp_path):
    sparse, partition = shutil.copytree(folder, tmp_path / "a"), tmp_path / "b"
    file = sparse / "transformer/diffusion_pytorch_model.safetensors"
    gate = {"transformer_blocks.0.attn.to_gate_compress.weight": torch.ones(32, 32)}
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | gate, file)
    with pytest.raises(InputError, match="is VSA FastH3"):
        Omni(sparse)
    save_file({"second_clock.weight": torch.ones(1)}, file)
    with pytest.raises(InputError, match="such as second_clock"):
        Omni(sparse)

    shutil.copytree(native / "FL2VA", partition)
    next(partition.glob("transformer/*.safetensors")).unlink()
    with pytest.raises(InputError, match="missing or unknown"):
        Omni(partition)

    index = json.loads((partition / "model_index.json").read_text())
    index["_minimax_h3"]["base_schedule"] = [1, 0.5, 0]
    (partition / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="`base_schedule`"):
        Omni(partition)


def test_its_keys_are_refused_where_they_mean_nothing(folder, checkpoint):
    with pytest.raises(InputError, match="`task_type` is only for MiniMax-H3"):
        Omni(checkpoint("wan"), task_type="fl2va")
    with pytest.raises(InputError, match="needs the encoder before it"):
        Omni(folder, model_stage="denoiser")
    with pytest.raises(InputError, match="takes neither `components`"):
        Omni(folder, components={"vae": folder / "vae"})


def test_a_missing_torchvision_names_its_extra(folder, monkeypatch):
    monkeypatch.setattr("omni_core.families.minimax_h3.checkpoint.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"omni-core\[vision\]"):
        Omni(folder)
