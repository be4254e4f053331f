"""Tensor parallelism: real gloo ranks give what one rank does, each from a part of the layers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_core.api import InputError
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.ltx2 import seeded as ltx2_seeded
from omni_core.families.qwen_image import seeded as qwen_image_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.families.z_image import seeded as z_image_seeded
from omni_core.integrations.explain import kernel_calls, routes
from omni_core.integrations.routing import components
from omni_core.kernels.platforms import open_platform
from omni_core.stages.diffusion.planning import make_planner
from omni_core.testing.seeded import picture
from omni_core.weights.parts import parts_of
from support import error
from support.divided import CLIP, STILL, against_one_rank, h3_against_one_rank, latents, share_held
from support.loaded import load
from support.loras import save_dora, save_lora
from support.quantized import quantized_layers
from support.quantized_files import write_gguf

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore")]

TOLERANCE = 2e-5
FAMILIES = {
    "wan-i2v": (wan_seeded.image_to_video, CLIP | {"image": picture()}, ["text_encoder"]),
    "qwen-image": (qwen_image_seeded.generation, STILL, ["text_encoder"]),
    "z-image": (z_image_seeded.generation, STILL, ["text_encoder"]),
    "flux": (flux_seeded.flux, STILL, ["text_encoder_2"]),
    "sd3": (stable_diffusion_seeded.sd3, STILL, ["text_encoder_3"]),
    "cosmos3": (
        cosmos3_seeded.generation,
        {"width": 64, "height": 32, "num_frames": 5, "num_inference_steps": 2},
        [],
    ),
}


def _family(ranks, folder, options):
    alone, divided, worst = against_one_rank(ranks, folder, [options])
    cut = sorted(name for name, model in components(divided.pipeline).items() if parts_of(model))
    kernels = [set(kernel_calls(model.pipeline.transformer)) for model in (alone, divided)]
    unfused = [
        route
        for route in routes(divided.pipeline.transformer)
        if route.kernel is None and route not in routes(alone.pipeline.transformer)
    ]
    return worst, cut, kernels, unfused


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pipeline_equals_one_rank_on_the_same_kernels(two_ranks, seeded, family):
    build, options, encoders = FAMILIES[family]
    for worst, cut, kernels, unfused in two_ranks.run(_family, seeded(build), options, tensor=2):
        assert worst < TOLERANCE
        assert cut == [*encoders, "transformer"]
        # Wan's only RMSNorms span the ranks, so no kernel can take them.
        assert kernels[0] - kernels[1] == ({"cpu.rms_norm"} if family == "wan-i2v" else set())
        assert "cpu.attention" in kernels[1]
        assert not unfused


def _h3(ranks, folder, arguments):
    return h3_against_one_rank(ranks, folder, encoder_ranks=ranks, **arguments)


def test_h3s_encoder_stage_and_sparse_denoiser_are_divided(two_ranks, sparse_h3):
    for worst, encoder, denoiser in two_ranks.run(_h3, *sparse_h3, tensor=2):
        assert worst < TOLERANCE
        assert "text_encoder: 357 layers divided among 2 tensor ranks" in encoder
        assert "transformer: 22 layers divided among 2 tensor ranks" in denoiser
        assert "8 hits, 8 misses, with the weights on the host" in denoiser


def _held(ranks, folder):
    alone, divided, worst = against_one_rank(ranks, folder, [CLIP], offload="auto")
    held = sum(p.nbytes for m in components(divided.pipeline).values() for p in m.parameters())
    return worst, share_held(alone, divided), held, divided._planner.weight_bytes


def test_each_rank_holds_half_of_the_denoiser_as_planned(two_ranks, deep_wan):
    for worst, share, held, planned in two_ranks.run(_held, deep_wan, tensor=2):
        assert worst < TOLERANCE
        assert 0.5 < share < 0.56
        assert planned == held


def _switching_loras(ranks, folder, loras, settings):
    requests = [STILL | {"lora": lora} for lora in loras] + [STILL]
    alone, _, worst = against_one_rank(ranks, folder, requests, **settings)
    return worst, error(latents(alone, requests[0]), latents(alone, STILL))


@pytest.fixture(scope="module")
def flux_loras(seeded, tmp_path_factory):
    """The first stack has a DoRA on top of a LoRA. The other adds to matrices and to biases."""
    folder, pipeline = tmp_path_factory.mktemp("loras"), load(seeded(flux_seeded.flux)).pipeline
    save_lora(folder / "low.safetensors", {"transformer": pipeline.transformer})
    differences = {}
    for path in ("single_transformer_blocks.0.proj_out", "transformer_blocks.0.attn.to_v"):
        layer = pipeline.transformer.get_submodule(path)
        differences[f"diffusion_model.{path}.diff"] = torch.randn_like(layer.weight) / 8
        differences[f"diffusion_model.{path}.diff_b"] = torch.randn_like(layer.bias)
    save_file(differences, folder / "dense.safetensors")
    save_dora(folder / "dora.safetensors", pipeline.transformer)
    low, dora, dense = (str(folder / f"{name}.safetensors") for name in ("low", "dora", "dense"))
    return [[low, dora], dense]


@pytest.mark.parametrize("offload", ["none", "layer", "module"])
def test_loras_switch_under_each_offload(two_ranks, seeded, flux_loras, offload):
    arguments = seeded(flux_seeded.flux), flux_loras, {"offload": offload}
    for worst, effect in two_ranks.run(_switching_loras, *arguments, tensor=2):
        assert worst < TOLERANCE < effect / 100


def _quantized(ranks, folder, lora, settings):
    alone, divided, worst = against_one_rank(ranks, folder, [STILL | {"lora": lora}], **settings)
    sizes = [
        {path: layer.quantized.nbytes for path, layer in quantized_layers(model.pipeline).items()}
        for model in (alone, divided)
    ]
    return worst, *sizes


@pytest.mark.parametrize("source", ["int8", "file"])
def test_quantized_layers_are_divided(two_ranks, seeded, flux_loras, tmp_path, source):
    folder = seeded(flux_seeded.flux)
    # The reference does not round its inputs, so a file's weights give one rank's result.
    settings = {"quantization": source, "offload": "layer", "platform": "reference"}
    if source == "file":
        stored = load_file(folder / "transformer" / "diffusion_pytorch_model.safetensors")
        write_gguf(tmp_path / "flux.gguf", stored)
        settings["quantization"] = {"file": str(tmp_path / "flux.gguf")}
    results = two_ranks.run(_quantized, folder, flux_loras[0], settings, tensor=2)
    for worst, whole, local in results:
        assert worst < (TOLERANCE if source == "file" else 0.01)
        assert local.keys() == whole.keys()
        packed = "transformer.single_transformer_blocks.0.proj_out"
        assert local[packed] == pytest.approx(whole[packed] / 2, rel=0.05)


def _worst(ranks, folder, options, settings):
    return against_one_rank(ranks, folder, [options], **settings)[2]


@pytest.mark.parametrize("other", ["ulysses", "cfg", "pipeline"])
def test_it_combines_with_other_parallelism(four_ranks, seeded, other):
    arguments = seeded(wan_seeded.two_transformers), CLIP, {}
    assert max(four_ranks.run(_worst, *arguments, tensor=2, **{other: 2})) < TOLERANCE


def test_deferred_casts_and_a_step_cache_apply(two_ranks, seeded):
    cache = {"backend": "mag_cache", "mag_ratios": [1.0] * 4, "retention_ratio": 0.2}
    arguments = CLIP | {"num_inference_steps": 4}, {"dtype": "bfloat16", "cache": cache}
    errors = two_ranks.run(_worst, seeded(wan_seeded.text_to_video), *arguments, tensor=2)
    assert max(errors) < 0.03


@pytest.mark.parametrize(
    ("build", "ranks", "settings", "message"),
    [
        (flux_seeded.flux, 4, {}, r"not divide the heads of its .*to_q \(2\). Choose another"),
        (ltx2_seeded.ltx2, 2, {}, "no plan for a LTX2.*Model. Leave it out.*`use_hsdp`"),
        (flux_seeded.flux, 2, {"cache": "first_block_cache"}, "ranks might skip different blocks"),
    ],
)
def test_what_it_cannot_divide_is_refused_without_weights(seeded, build, ranks, settings, message):
    settings = resolve({"platform": "cpu", **settings})
    checkpoint = Checkpoint(str(seeded(build)), settings, weights=False)
    platform = open_platform("cpu").platform
    with pytest.raises(InputError, match=message):
        make_planner(
            checkpoint, checkpoint.skeletons, settings, platform, 2**40, Parallel(tensor=ranks)
        )
