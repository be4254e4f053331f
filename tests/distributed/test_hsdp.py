"""HSDP: real gloo ranks give what one rank does, each holding a shard of the denoiser."""

import pytest

from omni_core.api import InputError
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.integrations import features
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.routing import components
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import Mesh
from omni_core.stages.diffusion.planning import make_planner
from support import error
from support.divided import (
    CLIP,
    against_one_rank,
    denoisers,
    h3_against_one_rank,
    held_bytes,
    latents,
    share_held,
)
from support.loaded import load
from support.loras import save_dora, save_lora

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore")]

TOLERANCE = 2e-5
PICTURE = {"width": 32, "height": 32, "num_inference_steps": 2}
ENCODER_OFFLOAD = {"mode": "layer", "components": ["text_encoder"]}


def _held(ranks, folder, settings):
    alone, sharded, worst = against_one_rank(ranks, folder, [CLIP], offload="auto", **settings)
    kernels = [kernel_calls(model.pipeline.transformer) for model in (alone, sharded)]
    whole = sum(parameter.nbytes for parameter in alone.pipeline.transformer.parameters())
    planned = whole - alone._planner.weight_bytes + sharded._planner.weight_bytes
    return worst, share_held(alone, sharded), planned / whole, kernels, ranks.shards.calls


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # Its blocks then mix dtypes.
def test_each_rank_holds_half_of_the_denoiser_as_planned(two_ranks, deep_wan, dtype):
    results = two_ranks.run(_held, deep_wan, {"dtype": dtype}, hsdp_shards=2)
    for worst, share, planned, kernels, gathers in results:
        assert worst == 0
        assert 0.5 < share < 0.57
        assert planned == pytest.approx(share, abs=0.03)  # Tiny weights are padded.
        assert kernels[0] == kernels[1]
        assert kernels[1]["cpu.attention"]
        assert gathers == 12 * 4  # No block is gathered in vain.


def _gathered_at_once(ranks, folder):
    model, seen = load(folder, ranks), []
    transformer = model.pipeline.transformer
    resting = held_bytes(transformer)

    def look(*_):
        seen.append([not block.ffn.net[2].weight.isnan().any() for block in transformer.blocks])

    def fail(*_):
        raise ValueError("A block has failed.")

    expected = latents(model, CLIP)  # Without a hook, which would unfuse its block.
    with transformer.blocks[3].attn1.register_forward_pre_hook(look):
        latents(model, CLIP)
    with transformer.blocks[3].attn1.register_forward_pre_hook(fail), pytest.raises(ValueError):  # noqa: PT011
        latents(model, CLIP)
    return seen[0], held_bytes(transformer) - resting, error(latents(model, CLIP), expected)


def test_a_block_is_whole_only_while_it_runs_even_if_it_fails(two_ranks, deep_wan):
    for whole, growth, worst in two_ranks.run(_gathered_at_once, deep_wan, hsdp_shards=2):
        assert whole == [index == 3 for index in range(12)]
        assert (growth, worst) == (0, 0)


def _worst(ranks, folder, requests, settings=()):
    _, sharded, worst = against_one_rank(ranks, folder, requests, **dict(settings))
    assert ranks.shards.calls
    return worst, features.offload_in_force(components(sharded.pipeline))


@pytest.mark.parametrize(
    ("build", "options", "settings"),
    [
        (wan_seeded.two_transformers, CLIP, {}),
        (wan_seeded.two_transformers, CLIP, {"offload": ENCODER_OFFLOAD}),
        (wan_seeded.two_transformers, CLIP, {"quantization": "fp8", "platform": "reference"}),
        (stable_diffusion_seeded.sdxl, PICTURE, {}),
    ],
    ids=["two denoisers", "offload", "quantized", "unet"],
)
def test_loras_switch_for_each_request(two_ranks, seeded, tmp_path, build, options, settings):
    loras = [str(tmp_path / f"{seed}.safetensors") for seed in (1, 2)]
    models = denoisers(load(seeded(build)))
    for seed, lora in enumerate(loras):
        save_lora(lora, models, seed)
    save_dora(dora := str(tmp_path / "dora.safetensors"), next(iter(models.values())))
    requests = [options, options | {"lora": [loras[1], dora]}, options | {"lora": []}]
    arguments = seeded(build), requests, settings | {"lora": loras[0]}
    for worst, offload in two_ranks.run(_worst, *arguments, hsdp_shards=2):
        assert worst < TOLERANCE
        assert offload == ("layer" if "offload" in settings else "none")


@pytest.mark.parametrize("other", ["ulysses", "cfg"])
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (wan_seeded.two_transformers, CLIP),
        (cosmos3_seeded.generation, {"width": 64, "height": 64, "num_inference_steps": 2}),
    ],
    ids=["wan", "cosmos3"],
)
def test_it_shares_the_ranks_of_other_parallelism(two_ranks, seeded, build, options, other):
    options = options | {"num_frames": 5}
    requests = [options, options | {"guidance_scale": 1}]  # Then only one branch has a call.
    results = two_ranks.run(_worst, seeded(build), requests, hsdp_shards=2, **{other: 2})
    assert max(worst for worst, _ in results) < TOLERANCE


@pytest.mark.parametrize(("shards", "copies"), [(2, 2), (4, 1)])
def test_groups_of_shards_may_be_replicated(four_ranks, seeded, shards, copies):
    arguments = seeded(wan_seeded.two_transformers), [CLIP, CLIP | {"guidance_scale": 1}]
    degrees = {"hsdp_shards": shards, "hsdp_copies": copies, "cfg": 2, "ulysses": 2}
    assert max(worst for worst, _ in four_ranks.run(_worst, *arguments, **degrees)) < TOLERANCE


def _h3(ranks, folder, arguments):
    return h3_against_one_rank(ranks, folder, encoder_ranks=Mesh(), **arguments)


def test_h3s_sparse_denoiser_is_sharded_under_ulysses(two_ranks, sparse_h3):
    for worst, _, denoiser in two_ranks.run(_h3, *sparse_h3, hsdp_shards=2, ulysses=2):
        assert worst < TOLERANCE
        assert "transformer: blocks sharded among 2 ranks" in denoiser
        assert "8 hits, 8 misses, with the weights on the host" in denoiser


def _cached(ranks, folder):
    cache = {"backend": "mag_cache", "mag_ratios": [1.0] * 6, "retention_ratio": 0.2}
    options = CLIP | {"num_inference_steps": 6, "guidance_scale": 1}
    return against_one_rank(ranks, folder, [options], cache=cache)[2], ranks.shards.calls


def test_blocks_that_a_step_cache_skips_are_not_gathered(two_ranks, deep_wan):
    for worst, gathers in two_ranks.run(_cached, deep_wan, hsdp_shards=2):
        assert worst < TOLERANCE
        assert 0 < gathers < 6 * 11


@pytest.mark.parametrize(
    ("settings", "degrees", "message"),
    [
        ({"offload": "layer"}, {}, r"Layer offload is refused: `use_hsdp`.*\[text_encoder\]"),
        ({"offload": "module"}, {}, "Module offload is refused: `use_hsdp`"),
        ({"cache": "first_block_cache"}, {}, "first_block_cache cannot be used with `use_hsdp`"),
        ({"cache": "pyramid_attention_broadcast"}, {"cfg": 2}, "may run different blocks"),
    ],
)
def test_settings_that_do_not_go_with_it_are_refused(deep_wan, settings, degrees, message):
    settings = resolve({"platform": "cpu", **settings})
    checkpoint = Checkpoint(str(deep_wan), settings, weights=False)
    platform, parallel = open_platform("cpu").platform, Parallel(hsdp_shards=2, **degrees)
    with pytest.raises(InputError, match=message):
        make_planner(checkpoint, checkpoint.skeletons, settings, platform, 2**40, parallel)
