"""The Python programs that the docs show. A release promises that they keep working.

Each runs as it is written, on real weights where the model is small. Where it is large, a seeded
checkpoint takes the place of its name.
"""

import asyncio
import inspect
import json
import textwrap
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import openai
import pytest
import torch
from diffusers import ControlNetModel, DiffusionPipeline
from PIL import Image

import omni_core
from omni_core import Omni, optimize
from omni_core.api import Audio, CacheLayout, InputError, Limits
from omni_core.cli import main
from omni_core.distributed import tensor_plans
from omni_core.families.omnivoice import seeded as omnivoice_seeded
from omni_core.families.pi05 import seeded as pi05_seeded
from omni_core.families.qwen_omni import seeded as qwen_omni_seeded
from omni_core.families.z_image import seeded as z_image_seeded
from omni_core.internals import pipeline_traits
from omni_core.media.audio_writer import write_audio
from omni_core.options.http import http_rule_of
from omni_core.testing.seeded import save_pipeline
from omni_core.testing.suite import checks
from support import adapters, docs, python, single_files
from support.families import uri
from support.loras import save_lora
from support.quantized import formats
from support.quantized_files import write_gguf
from support.qwen import picture
from support.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")

TESTED = set()


def example(page, containing):
    """Gives the test the `source` of one example, and notes that the example has a test."""
    source = docs.block("python", page, containing)
    TESTED.add((page, source))
    return pytest.mark.parametrize("source", [source], ids=[page])


def run(source, replacements=None, **names):
    """Returns the program's variables. `names` are those that the page takes for granted."""
    for old, new in (replacements or {}).items():
        assert old in source
        source = source.replace(old, str(new))
    names = {"Omni": Omni, "optimize": optimize, "openai": openai} | names
    exec(source, names)
    return names


def address_of(server):
    return {"http://127.0.0.1:8000": server.url}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def voice_chat():
    with serving("voice-chat") as server:
        yield server


@pytest.fixture
def question(tmp_path):
    with Omni("rhasspy/piper-voices") as piper:
        piper.generate("What is the capital of France?", seed=0)[0].save(tmp_path / "question.wav")


@pytest.fixture
def pipe(checkpoint):
    return DiffusionPipeline.from_pretrained(checkpoint("stable_diffusion"))


def test_every_program_has_a_test():
    pages = {page for page, _ in set(docs.blocks("python")) - TESTED}
    assert pages <= {"docs/guides/clients.md"}  # The `clients` lane runs all of that page's.


@example("README.md", "optimize(pipe)")
def test_optimize_in_one_line(source, pipe, capsys):
    run(source, pipe=pipe)
    assert "unet" in capsys.readouterr().out.lower()


@example("docs/guides/run-a-model.md", "DiffusionPipeline")
def test_optimize_a_real_pipeline(source, capsys):
    run(source)
    assert Image.open("picture.png").size == (32, 32)
    assert "cpu.convolution" in capsys.readouterr().out


@example("docs/guides/run-a-model.md", 'result.save("out/")')
def test_generate_and_save(source, tmp_path):
    run(source)
    assert len(list(tmp_path.glob("out/*.png"))) == 5  # The last is the contact sheet.


@example("docs/reference/python.md", "AsyncOmni")
def test_stream_asynchronously(source, question):
    program, chunks = f"async def main():\n{textwrap.indent(source, '    ')}", []
    names = {"AsyncOmni": omni_core.AsyncOmni, "chunks": chunks}
    asyncio.run(run(program, {"...": "chunks.append(chunk)"}, **names)["main"]())
    assert any(isinstance(chunk, Audio) for chunk in chunks)


@example("docs/reference/simulated-device.md", "counting()")
def test_count_on_the_simulated_device(source):
    assert python(source).strip() == source.rpartition("# ")[2].strip()


@example("docs/guides/write-a-backend.md", "def stand_in")
def test_a_stand_in_on_the_simulated_device(source):
    ours = "from omni_core.api import Platform as MinePlatform"
    use = """
import torch
with stand_in() as platform:
    x = torch.ones(2, device=platform.device())
    print(platform.architecture(), sys.modules["mine_ops"].swiglu(x, x).device)
"""
    source = source.replace("from omni_mine.platform import MinePlatform", ours)
    assert python(source + use) == "mine-v1 sim:0\n"


@example("docs/reference/python.md", "attend(")
def test_the_signature_of_attend(source):
    shown = run(f"def {source.strip()}: ...")["attend"]

    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(shown) == parameters(omni_core.attend)


@example("docs/guides/speech.md", "question.srt")
def test_save_subtitles_and_list_the_words(source, question, capsys):
    run(source)
    assert "capital of France" in Path("question.srt").read_text()
    assert len(capsys.readouterr().out.splitlines()) == 6


@example("docs/guides/speech.md", "omni.stream")
def test_stream_a_pipeline(source, question, capsys):
    played = []
    run(source, play=lambda waveform, rate: played.append(waveform.shape[-1] / rate))
    assert "Paris" in capsys.readouterr().out
    assert sum(played) > 1


@example("docs/guides/build-a-pipeline.md", "class Shout")
def test_add_a_stage(source, tmp_path, monkeypatch):
    (info := tmp_path / "site/shouting-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: shouting\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[omni.stages]\nshout = shouting:Shout\n")
    (info.parent / "shouting.py").write_text(source)
    monkeypatch.syspath_prepend(info.parent)
    (tmp_path / "shout.yaml").write_text("stages: [{stage_id: 0, kind: shout}]")
    with Omni(deploy="shout.yaml") as omni:
        assert omni.generate("hello")[0].text == "HELLO!"


@example("docs/guides/serve.md", "chat.completions")
def test_chat(source, voice_chat, capsys):
    run(source, address_of(voice_chat))
    assert "Paris" in capsys.readouterr().out


@example("docs/reference/structured-output.md", "response_format")
def test_answer_in_json(source):
    assert run(source)["city"].name == "Paris"


@example("docs/reference/tools.md", "tool_choice")
def test_force_a_tool_call(source, capsys):
    run(source)
    assert capsys.readouterr().out.startswith("weather {'city': ")


@example("docs/guides/speech.md", "audio.transcriptions")
def test_speak_and_transcribe(source, voice_chat, capsys):
    run(source, address_of(voice_chat))
    assert "good morning" in capsys.readouterr().out.lower()


@example("docs/guides/speech.md", "realtime.connect")
def test_talk(source, voice_chat):
    answer = run(source, address_of(voice_chat))["answer"]
    assert np.abs(np.frombuffer(answer, "<i2")).max() > 1000


@example("docs/guides/serve.md", "videos.create_and_poll")
def test_pictures_and_videos(source, checkpoint):
    pictures, videos = source.split("# omni serve A_VIDEO_MODEL")
    with serving(checkpoint("ddpm")) as server:
        assert len(run(pictures, address_of(server))["answer"].data) == 2
    small = {"width": 32, "height": 16, "num_inference_steps": 1, "max_sequence_length": 16}
    overrides = json.dumps({"0": {"default_sampling_params": small}})
    with serving(checkpoint("wan"), "--stage-overrides", overrides) as server:
        run(videos, client=server.client)
    with av.open("cat.mp4") as clip:
        assert clip.duration / av.time_base == pytest.approx(4, abs=0.2)


@example("docs/guides/lora-and-caches.md", "style.safetensors")
def test_lora(source, pipe, checkpoint):
    stock = pipe.unet.conv_in.weight.clone()
    style = save_lora("style.safetensors", {"unet": pipe.unet}, seed=0)
    detail = save_lora("detail/", {"unet": pipe.unet}, seed=1, form="peft")
    save_lora("other.safetensors", {"unet": pipe.unet}, seed=2)
    overrides = {0: {"default_sampling_params": {"num_inference_steps": 1}}}
    with Omni(checkpoint("stable_diffusion"), stage_overrides=overrides) as omni:
        run(source, pipe=pipe, omni=omni)
    change = 0.8 * style["unet"]["conv_in.weight"] + detail["unet"]["conv_in.weight"]
    assert np.allclose(pipe.unet.conv_in.weight, stock + change, atol=1e-5)


QUICK = {0: {"default_sampling_params": {"num_inference_steps": 1, "width": 32, "height": 32}}}


@example("docs/guides/single-files.md", "components=")
def test_a_single_file_with_a_vae_and_a_controlnet(source, tmp_path):
    stock = DiffusionPipeline.from_pretrained(base := save_pipeline(single_files.sd15, tmp_path))
    single_files.save(single_files.whole_file(stock), "dreamshaper.safetensors")
    controlnet = single_files.ldm_unet(ControlNetModel.from_unet(stock.unet), "control_model.")
    single_files.save(controlnet, "control_canny.safetensors")
    picture(0).save("edges.png")
    offline = partial(Omni, base_model=str(base), stage_overrides=QUICK)
    replacements = {"stabilityai/sd-vae-ft-mse": base, "from omni_core import Omni": ""}
    run(source, replacements, Omni=offline)
    assert "controlnet: control_canny" in Image.open("fox.png").info["parameters"]


@example("docs/guides/adapters.md", "ip_adapter_image")
def test_an_ip_adapter(source, pipe, checkpoint, tmp_path):
    adapters.save_unet_adapter(tmp_path / "ip-adapter_sdxl.safetensors", pipe.unet)
    adapters.save_encoder(tmp_path / "image_encoder")
    picture(0).save("style.png")
    quick = partial(Omni, stage_overrides=QUICK)
    run(source, Omni=quick, model=checkpoint("stable_diffusion"))["omni"].close()


@example("docs/guides/adapters.md", "textual_inversion=")
def test_textual_inversions(source, pipe, checkpoint):
    for name in ("EasyNegative", "v2"):
        vectors = torch.ones(2, pipe.text_encoder.config.hidden_size)
        single_files.save({"emb_params": vectors}, f"{name}.safetensors")
    with run(f"omni = {source}", model=checkpoint("stable_diffusion"))["omni"] as omni:
        words = ("ink", "easynegative")  # They have the same vectors.
        first, second = (adapters.omni_pictures(omni, word) for word in words)
    assert adapters.distance(first, second) == 0


@example("docs/guides/lora-and-caches.md", "first_block_cache")
def test_a_step_cache(source, checkpoint):
    run(source, pipe=(pipe := DiffusionPipeline.from_pretrained(checkpoint("wan21"))))
    assert "first_block_cache" in str(omni_core.explain(pipe))


@example("docs/guides/quantization.md", "optimize")
def test_quantization(source, pipe):
    run(source, pipe=pipe)
    assert formats(pipe) == {"unet": {"int8"}}


@example("docs/reference/quantized-files.md", "load_quantized")
def test_load_a_quantized_component(source, tmp_path):
    folder = z_image_seeded.save_checkpoint(tmp_path / "model")
    stock = DiffusionPipeline.from_pretrained(folder).transformer
    write_gguf("z-image-turbo-Q8_0.gguf", stock.state_dict())
    pipe = run(source, {"Tongyi-MAI/Z-Image-Turbo": folder})["pipe"]
    assert "layers in q8_0" in str(omni_core.explain(pipe))


@example("docs/guides/fit-in-memory.md", "offload=")
def test_offload(source, checkpoint):
    pipe = DiffusionPipeline.from_pretrained(checkpoint("wan"))
    run(source, {"Wan-AI/Wan2.1-T2V-14B-Diffusers": checkpoint("wan")}, pipe=pipe)
    assert "layer" in str(omni_core.explain(pipe))


@example("docs/reference/models/pi05.md", "robot.apply")
def test_robot_actions(source, tmp_path):
    applied, (top, wrist) = [], pi05_seeded.views()
    model = {"lerobot/pi05_libero_finetuned_v044": pi05_seeded.save_pi05(tmp_path / "pi05")}
    robot = SimpleNamespace(apply=applied.append)
    run(source, model, top=top, wrist=wrist, joints=pi05_seeded.STATE, robot=robot)
    assert {action.shape for action in applied} == {(len(pi05_seeded.STATE),)}


@pytest.fixture(scope="module")
def qwen3_omni(tmp_path_factory):
    """A seeded model never ends its answer, so each stage gets a short limit."""
    short = {stage: {"default_sampling_params": {"max_tokens": 6}} for stage in "01"}
    return qwen_omni_seeded.save_qwen3_omni(tmp_path_factory.mktemp("qwen")), json.dumps(short)


def hum(path):
    waveform = np.asarray(omnivoice_seeded.hum(2), np.float32).reshape(1, -1)
    write_audio(Audio(sample=0, waveform=waveform, sample_rate=24000), Path(path))


@example("docs/reference/models/qwen3-omni.md", "with Omni(")
def test_pictures_and_sound_as_inputs(source, qwen3_omni):
    folder, short = qwen3_omni
    picture(0).save("chart.png")
    picture(1).save("photo.jpg")
    hum("claim.wav")
    names = run(source, {'"qwen3-omni"': f"{str(folder)!r}, stage_overrides={short!r}"})
    assert names["spoken"].audios
    assert names["written"].text
    assert not names["written"].audios


@example("docs/reference/models/qwen3-omni.md", "chat.completions")
def test_a_spoken_answer_about_a_picture(source, qwen3_omni):
    folder, short = qwen3_omni
    flags = "--served-model-name", "qwen3-omni", "--stage-overrides", short
    with serving(folder, *flags) as server:
        answer = run(source, client=server.client, data_uri=uri(picture(0)))["answer"]
    assert answer.choices[0].message.audio.data


@example("docs/reference/models/omnivoice.md", "ref_audio")
def test_clone_a_voice(source, question, tmp_path):
    (tmp_path / "question.wav").rename("me.m4a")
    folder = omnivoice_seeded.save_omnivoice(tmp_path / "omnivoice")
    with serving(folder, "--deploy", "omnivoice", "--served-model-name", "omnivoice") as server:
        run(source, address_of(server))
    with av.open("morning.mp3") as speech:
        assert speech.duration > 0


@example("docs/guides/write-a-backend.md", "BackendConformance")
def test_the_conformance_class_names_a_check_that_exists(source):
    expected_failures = run(source)["TestMine"].expected_failures
    assert expected_failures.keys() <= {check.name for check in checks("reference")}


@example("docs/reference/extensions.md", "PosterOptions")
def test_declare_the_options_of_a_stage(source):
    model = run(source)["PosterOptions"]
    assert model.parse({"coats": 2}).coats == 2
    with pytest.raises(InputError, match=r"`coats`.* from 1 to 99"):
        model.parse({"coats": 0})
    rules = {name: http_rule_of(field) for name, field in model.declared().items()}
    assert (rules["coats"].counts, rules["backdrop"].upload) == ("steps", "image")
    assert not rules["stencil"].forms


@example("docs/reference/extensions.md", "PIPELINE_TRAITS")
def test_the_traits_that_match_a_pipeline_are_merged(source, monkeypatch):
    table = run(source)["PIPELINE_TRAITS"]
    monkeypatch.setattr(pipeline_traits, "family_table", lambda name: table)
    traits = pipeline_traits.traits_by_name("AcmeEditPipeline")
    assert (traits.combines_pictures, traits.max_sequence_length) == (True, 1024)


@example("docs/reference/extensions.md", "TENSOR_PLANS")
def test_a_tensor_plan_gives_a_rank_its_parts(source, monkeypatch):
    table = run(source)["TENSOR_PLANS"]
    monkeypatch.setattr(tensor_plans, "family_table", lambda name: table)
    attention = type("Attention", (torch.nn.Module,), {"__module__": "acme.model"})()
    attention.heads, attention.to_q = 4, torch.nn.Linear(8, 8)
    attention.to_out = torch.nn.Sequential(torch.nn.Linear(8, 8))
    division = tensor_plans.division_of(torch.nn.Sequential(attention), rank=1, ranks=2)
    assert division.styles == {"0.to_q": "colwise", "0.to_out.0": "rowwise"}
    assert division.divisors == {"0.heads": 2}


@example("docs/reference/extensions.md", "estimate_memory")
def test_a_stage_estimates_its_memory(source, tmp_path, monkeypatch, capsys):
    (info := tmp_path / "measured/measured-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: measured\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[omni.stages]\nmeasured = measured_stage:Measured\n")
    (info.parent / "measured_stage.py").write_text(
        "from omni_core.api import MemoryEstimate\n"
        "from support.named_stages import Writes\n"
        f"class Measured(Writes):\n{textwrap.indent(source, '    ')}"
    )
    monkeypatch.syspath_prepend(info.parent)
    (tmp_path / "a.yaml").write_text("stages: [{stage_id: 0, kind: measured, model: measured}]")
    assert main(["plan", "a.yaml"]) == 0
    assert "needs 3.5 GiB" in capsys.readouterr().out


@example("docs/guides/write-a-backend.md", "cache_layout")
def test_a_kernel_declares_its_cache(source):
    limits = run(f"limits = {source}", Limits=Limits, CacheLayout=CacheLayout, torch=torch)[
        "limits"
    ]
    shapes = limits.cache_layout.shapes(10, 2, 32)
    assert [tuple(shape) for shape in shapes] == [(10, 64, 2, 32)] * 2


@example("docs/reference/embeddings.md", "texts=")
def test_embed_texts(source):
    vectors = run(source)["vectors"]
    assert vectors[0] @ vectors[1] > 0.3 > vectors[0] @ vectors[2]


@example("docs/reference/python.md", "serve(pipe")
def test_serving_a_loaded_pipeline(source, pipe, monkeypatch):
    served = []

    def stand_in_for_uvicorn(service, *_, **__):  # It would run until a signal came.
        served.append((service.name, list(service.routes), service.pipeline.status()["healthy"]))

    monkeypatch.setattr("omni_core.server.lifetime.serve", stand_in_for_uvicorn)
    run(source, {"8000": 0}, pipe=pipe, serve=omni_core.serve)
    [(name, abilities, is_healthy)] = served
    assert (name, is_healthy) == ("my-model", True)
    assert "images" in abilities
