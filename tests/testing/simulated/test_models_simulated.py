"""Whole models on the simulated device give the CPU's results, on that device's kernels."""

import diffusers
import numpy as np
import pytest
import torch
import transformers

from omni_core import Omni, optimize
from omni_core.config.settings import requested_platform
from omni_core.families.flux import seeded as flux
from omni_core.families.qwen_omni import seeded as qwen_omni
from omni_core.families.stable_diffusion import seeded as stable_diffusion
from omni_core.families.wan import seeded as wan
from omni_core.integrations.explain import routes
from omni_core.kernels.platforms import open_platform
from omni_core.plugin.families import installed_families
from omni_core.testing.seeded import save_pipeline
from support import error, qwen, speech
from support.device_models import save_whisper
from support.loras import save_lora
from support.runtime import WORKER
from support.text import SMOL, save_model

pytestmark = pytest.mark.simulated

ON_THE_CPU = {"platform": "reference", "dtype": "float32"}
GREEDY = {"temperature": 0, "max_tokens": 8}
PICTURE = {"width": 32, "height": 32, "num_inference_steps": 3}
PIPELINES = {
    "flux": (flux.flux, PICTURE | {"max_sequence_length": 16}, {"attention", "rope"}),
    "sdxl": (stable_diffusion.sdxl, PICTURE, {"attention"}),
    "wan": (
        wan.text_to_video,
        PICTURE | {"num_frames": 5, "max_sequence_length": 16},
        {"attention", "rope"},
    ),
}
COMPARED = {"flux", "stable-diffusion", "wan", "qwen3-omni", "qwen2.5-omni"}
ON_THE_HOST = {"kokoro"}  # ONNX Runtime runs it, on any platform.
OTHER_FAMILIES = {
    family.record.name: family
    for family in installed_families()
    if family.record.seeded_checkpoint and family.record.name not in COMPARED | ON_THE_HOST
}


def kernels_in(counts):
    names = counts.launches + counts.replayed
    return {name.removeprefix("simulated.") for name in names if name.startswith("simulated.")}


def generate(model, settings, *prompt, **options):
    with Omni(model, **settings) as omni:
        results = omni.generate(*prompt, seed=0, **options)
        assert not open_platform(requested_platform(settings.get("platform"))).retired()
    return results


def texts(results):
    return [result.text for result in results]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


def test_smollm2_writes_what_it_does_on_the_cpu(simulated):
    prompts = ["The capital of France is", "Count to five."]
    expected = texts(generate(SMOL, ON_THE_CPU, prompts, **GREEDY))
    settings = {"dtype": "float32", "max_num_seqs": 2}
    with simulated.counting() as counts:
        assert texts(generate(SMOL, settings, prompts, **GREEDY)) == expected
    assert "Paris" in expected[0]
    assert kernels_in(counts) >= {"paged_attention", "rms_norm", "rope", "swiglu"}
    assert counts.replayed["simulated.paged_attention"]


def test_text_needs_no_kernels_but_the_reference(simulated, llama):
    expected = texts(generate(llama, ON_THE_CPU, ["a", "b c d"], **GREEDY))
    with simulated.reference_only(), simulated.counting() as counts:
        assert texts(generate(llama, {"dtype": "float32"}, ["a", "b c d"], **GREEDY)) == expected
    assert counts.launches["mm"]
    assert not kernels_in(counts)


def test_a_worker_has_a_simulated_device_of_its_own(simulated, llama):
    expected = texts(generate(llama, ON_THE_CPU, "a", **GREEDY))
    with simulated.counting() as counts, Omni(llama, dtype="float32", **WORKER) as omni:
        assert texts(omni.generate("a", **GREEDY)) == expected
        assert "simulated.paged_attention" in {route.kernel for route in routes(omni)}
    assert not counts.launches


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}])
def test_whisper_hears_and_times_what_it_does_on_the_cpu(simulated, settings):
    request = {"input": speech.spoken("The weather is lovely today."), "beam_size": 3}
    (expected,) = generate(speech.WHISPER, ON_THE_CPU, **request)
    with simulated.counting() as counts:
        (found,) = generate(speech.WHISPER, {"dtype": "float32", **settings}, **request)
    assert "weather" in expected.text
    assert found.text == expected.text
    starts = [[word.start for word in each.segments[0].words] for each in (found, expected)]
    assert starts[0] == pytest.approx(starts[1], abs=0.05)
    assert kernels_in(counts) == {"attention", "paged_attention", *(["linear"] if settings else [])}
    assert counts.replayed["simulated.paged_attention"] >= 4 * 2 * 4, "steps, calls and layers"


def test_whisper_needs_no_kernels_but_the_reference(simulated, tmp_path):
    save_whisper(tmp_path)
    request = {"input": (np.sin(np.arange(48000) / 10), 16000), "vad": False}
    expected = texts(generate(tmp_path, ON_THE_CPU, **request))
    with simulated.reference_only(), simulated.counting() as counts:
        assert texts(generate(tmp_path, {"dtype": "float32"}, **request)) == expected
    assert len(expected[0]) > 3
    assert counts.replayed
    assert not kernels_in(counts)


@pytest.mark.parametrize("name", ["qwen3_omni", "qwen2_5_omni"])
def test_qwen_omni_sees_hears_and_speaks_as_on_the_cpu(simulated, tmp_path, name):
    folder = getattr(qwen_omni, f"save_{name}")(tmp_path)
    talker = {"stage_overrides": {"1": {"default_sampling_params": GREEDY}}}
    request = {"input": [qwen.picture(0), qwen.sound(0)], **GREEDY}
    (expected,) = generate(folder, ON_THE_CPU | talker, qwen.QUESTION, **request)
    with simulated.counting() as counts:
        (result,) = generate(folder, {"dtype": "float32"} | talker, qwen.QUESTION, **request)
    assert result.text == expected.text
    assert expected.audio.waveform.std() > 0.01
    np.testing.assert_allclose(result.audio.waveform, expected.audio.waveform, atol=1e-3)
    assert kernels_in(counts) >= {"attention", "paged_attention", "rms_norm"}


class Diffusion:
    """A seeded checkpoint and a LoRA for it, with what stock diffusers makes of them on the CPU."""

    def __init__(self, name, folder):
        build, self.options, self.kernels = PIPELINES[name]
        self.folder, self.lora = save_pipeline(build, folder / name), folder / "lora.safetensors"
        stock = self.load()
        self.plain = self.run(stock)
        role = "unet" if hasattr(stock, "unet") else "transformer"
        denoiser = getattr(stock, role)
        for parameter, delta in save_lora(self.lora, {role: denoiser})[role].items():
            denoiser.get_parameter(parameter).add_(delta)
        self.adapted = self.run(stock)
        assert error(self.adapted, self.plain) > 0.02

    def load(self):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(self.folder)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def run(self, pipeline):
        generator = torch.Generator().manual_seed(0)
        output = pipeline("a red cat", generator=generator, output_type="np", **self.options)
        return torch.from_numpy(output[0][0])

    def through_omni(self, **settings):
        (result,) = generate(self.folder, settings, "a red cat", **self.options)
        pixels = result.video.frames if result.videos else result.images[0]
        return torch.tensor(np.array(pixels)) / 255


@pytest.fixture(scope="module", params=PIPELINES)
def diffusion(request, tmp_path_factory):
    with torch.no_grad():
        return Diffusion(request.param, tmp_path_factory.mktemp("diffusion"))


@pytest.mark.parametrize("offload", [None, "module", "layer"])
def test_an_optimized_pipeline_takes_a_lora_and_drops_it(simulated, diffusion, offload):
    pipeline = diffusion.load()
    optimize(pipeline if offload else pipeline.to(simulated.device), offload=offload)
    with simulated.counting() as counts:
        optimize(pipeline, lora=diffusion.lora)
        assert error(diffusion.run(pipeline), diffusion.adapted) < 1e-4
    optimize(pipeline, lora=False)
    assert error(diffusion.run(pipeline), diffusion.plain) < 1e-4
    assert kernels_in(counts) >= diffusion.kernels


def test_omni_runs_a_pipeline_in_its_default_dtype(simulated, diffusion):
    with simulated.counting() as counts:
        assert error(diffusion.through_omni(), diffusion.plain) < 0.05
    assert kernels_in(counts) >= diffusion.kernels


def test_omni_offloads_a_pipeline_that_has_a_lora(simulated, diffusion):
    settings = {"dtype": "float32", "offload": "layer", "lora": diffusion.lora}
    with simulated.counting() as counts:
        assert error(diffusion.through_omni(**settings), diffusion.adapted) < 0.005  # 8-bit pixels.
    assert kernels_in(counts) >= diffusion.kernels


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_an_optimized_transformers_model_agrees_with_the_cpu(simulated, llama, quantization):
    def logits(platform, device):
        model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
        optimize(model.to(device), platform=platform, quantization=quantization)
        return model(torch.arange(9, device=device)[None]).logits.cpu()

    with simulated.counting() as counts:
        assert error(logits("simulated", simulated.device), logits("reference", "cpu")) < 1e-4
    assert "attention" in kernels_in(counts)
    assert ("linear" in kernels_in(counts)) == bool(quantization)


@pytest.mark.parametrize("name", sorted(OTHER_FAMILIES))
def test_no_other_family_misplaces_a_tensor(simulated, tmp_path, name):
    family = OTHER_FAMILIES[name]
    checkpoint = family.load(family.record.seeded_checkpoint)(tmp_path)
    sample = family.load(family.record.sample_request)()
    settings = getattr(sample, "settings", {})
    with simulated.counting() as counts:
        generate(checkpoint, settings, sample.prompt, input=sample.input, **sample.options)
    assert "attention" in kernels_in(counts)
