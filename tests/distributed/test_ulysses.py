"""Ulysses: real gloo ranks give what one rank does, each from a share of the tokens."""

import copy
import random
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves

from omni_core import Omni, optimize
from omni_core.api import InputError, Request
from omni_core.bench.diffusers_case import PROMPT
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.distributed import ulysses
from omni_core.distributed.ulysses_exchange import AttentionExchange, TokenStream, tokens_on_rank
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.ltx2 import seeded as ltx2_seeded
from omni_core.families.minimax_h3 import seeded as minimax_h3_seeded
from omni_core.families.qwen_image import seeded as qwen_image_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.families.z_image import seeded as z_image_seeded
from omni_core.integrations.fusions import base as fusion
from omni_core.integrations.routing import components
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import Mesh
from omni_core.plugin.families import family_table
from omni_core.stages.diffusion.model import LoadedModel
from omni_core.testing.seeded import picture, save_pipeline
from support import error, h3, models, oracle
from support.loras import save_lora
from support.ranks import World
from support.routes import calls_besides_linear

pytestmark = pytest.mark.ranks

TOLERANCE = 1e-5
KINDS = ("plain", "causal", "spans", "padding", "padded spans", "bool mask", "bias")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(
        lambda build: save_pipeline(build, tmp_path_factory.mktemp(build.__name__), size=3)
    )


# The exchange


def _drawn(seed, ranks):
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    torch.manual_seed(seed)
    lengths = [draw.choice([1, 2, 3, draw.randint(4, 40)]) for _ in range(draw.randint(0, 2))]
    keys = [TokenStream(n, draw.random() < 0.6) for n in lengths]
    keys.insert(draw.randint(0, len(keys)), TokenStream(draw.choice([1, *range(16, 50)]), True))
    split = [stream for stream in keys if stream.is_split]
    queries = draw.choice([keys, keys, split, [TokenStream(draw.randint(1, 30), False)]])
    rows, columns = (sum(stream.length for stream in layout) for layout in (queries, keys))
    batch, key_heads, per_key = draw.randint(1, 3), draw.randint(1, 4), draw.choice([1, 1, 2, 3])
    heads, options = key_heads * per_key, {}
    if kind == "causal":
        options["causal"] = True
    if "spans" in kind:
        ends = (draw.sample(range(columns + 1), columns + 1) for _ in range(batch))
        ends = [sorted(row[: 2 * draw.randint(0, min(2, len(row) // 2))]) for row in ends]
        options["full_attn_spans"] = [list(zip(e[::2], e[1::2], strict=True)) for e in ends]
    if "pad" in kind:
        options["key_padding"] = torch.rand(batch, columns) < 0.7
    if kind in ("bool mask", "bias"):
        bias = torch.randn(*(draw.choice([1, n, n]) for n in (batch, heads, rows)), columns)
        options["mask"] = bias if kind == "bias" else bias > -0.5
    shapes = (rows, heads, 16), (columns, key_heads, 16), (columns, key_heads, draw.choice([16, 8]))
    return kind, queries, keys, [torch.randn(batch, *shape) for shape in shapes], options


def _share(x, layout, group):
    streams = x.split([stream.length for stream in layout], 1)
    pairs = zip(streams, tokens_on_rank(layout, group.size, group.rank), strict=True)
    return torch.cat([stream[:, span] for stream, span in pairs], 1)


def _exchanges(ranks, seeds):
    group, selector, kernels = ranks.ulysses, open_platform("cpu"), Counter()
    for seed in seeds:
        kind, queries, keys, tensors, options = _drawn(seed, group.size)
        heads = []

        def attend(q, k, v, mask, kind=kind, options=options, heads=heads):
            masks = (options.get(name) for name in ("full_attn_spans", "key_padding"))
            call = AttentionRequest(q, k, v, "causal" in options, *masks, mask)
            output, choice = call.run(selector, None)
            heads.append(q.shape[2])
            if q.shape[1] >= 16 and call.padding is options.get("key_padding"):
                kernels[kind, choice.route.kernel] += 1
            return output

        calls, layouts = group.calls, (queries, keys, keys)
        local = (_share(*pair, group) for pair in zip(tensors, layouts, strict=True))
        output = AttentionExchange(group, queries, keys).run(attend, *local, options.get("mask"))
        assert group.calls - calls == 2
        assert sum(heads) == len(range(group.rank, tensors[0].shape[2], group.size))
        expected = _share(oracle.attention(*tensors, **options), queries, group)
        torch.testing.assert_close(output.double(), expected, atol=2e-5, rtol=0, msg=f"seed {seed}")
    return set(kernels)


def test_the_exchange_equals_the_oracle_on_our_kernel(two_ranks):
    expected = {(kind, "cpu.attention") for kind in KINDS[:5]}
    expected |= {(kind, "reference") for kind in KINDS[5:]}  # Ours takes no dense mask.
    assert two_ranks.run(_exchanges, range(350), ulysses=2) == [expected] * 2


# Pipelines


def _outputs(pipeline, ask):
    """What each call to a denoiser gave."""
    outputs = []

    def keep(module, inputs, output):
        outputs.extend(x.clone() for x in tree_leaves(output) if torch.is_tensor(x))

    denoisers = [model for name, model in components(pipeline).items() if "transformer" in name]
    hooks = [model.register_forward_hook(keep) for model in denoisers]
    ask(pipeline)
    for hook in hooks:
        hook.remove()
    return outputs


def _tokens_seen(model, path):
    """How many go into this layer, at each call."""
    seen = []
    layer = model.get_submodule(path)
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-2]))
    return seen


def _against_one_rank(ranks, folder, layer, requests, settings=()):
    """The largest error, the tokens in `layer` alone and divided, and the divided model's calls."""
    platform, runs, tokens = open_platform("cpu").platform, [], []
    for mesh in (Mesh(), ranks):
        model = LoadedModel(
            str(folder), resolve({"platform": "cpu", **dict(settings)}), platform, None, mesh
        )
        model.pipeline.set_progress_bar_config(disable=True)
        tokens.append(_tokens_seen(model.pipeline.transformer, layer))
        runs.append([])
        for options in requests:
            # Z-Image's pipeline rewrites the list of prompts that it is given.
            options = {"prompt": PROMPT, "output_type": "latent", **copy.deepcopy(options)}
            lora = {"lora": options.pop("lora")} if "lora" in options else {}
            options["generator"] = torch.Generator().manual_seed(0)
            with model.serving(Request(seed=0, options=lora)):
                runs[-1] += _outputs(model.pipeline, lambda call, options=options: call(**options))
    worst = max(error(ours, whole) for whole, ours in zip(*runs, strict=True))
    calls = calls_besides_linear(model.pipeline.transformer)  # The hook above unfuses a branch.
    return worst, *tokens, calls, runs[1][-1].float().numpy()


def agree(results, tolerance=TOLERANCE):
    errors, wholes, shares, _, outputs = zip(*results, strict=True)
    assert max(errors) < tolerance
    assert all((output == outputs[0]).all() for output in outputs)
    assert wholes[0]
    for whole, *by_rank in zip(wholes[0], *shares, strict=True):
        assert sum(by_rank) == whole
        assert max(by_rank) - min(by_rank) <= 2


STILL = {"width": 112, "height": 80, "num_inference_steps": 2}  # 35 tokens
CLIP = STILL | {"num_frames": 9}
COARSE = CLIP | {"width": 160, "height": 96}
PROMPTS = {"prompt": [PROMPT, "a much longer prompt, so that the other has padding" * 2]}
WAN, JOINT = "blocks.1.ffn", "transformer_blocks.1.ff"
FAMILIES = {
    "wan": (wan_seeded.text_to_video, WAN, CLIP | PROMPTS),
    "wan-i2v": (wan_seeded.image_to_video, WAN, CLIP | {"image": picture()}),
    "wan-2.2": (wan_seeded.two_transformers, WAN, CLIP | {"num_inference_steps": 3}),
    "qwen-image": (qwen_image_seeded.generation, "transformer_blocks.1.img_mlp", STILL | PROMPTS),
    "z-image": (z_image_seeded.generation, "layers.1.feed_forward", STILL | PROMPTS),
    "cosmos3": (cosmos3_seeded.generation, "layers.1.mlp_moe_gen", COARSE | {"enable_sound": True}),
    "flux": (
        flux_seeded.flux,
        "single_transformer_blocks.1.proj_mlp",
        STILL | {"max_sequence_length": 33},
    ),
    "sd3": (stable_diffusion_seeded.sd3, JOINT, STILL | {"max_sequence_length": 32}),
    "ltx2": (ltx2_seeded.ltx2, JOINT, COARSE | {"num_frames": 17, "max_sequence_length": 128}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pipeline_equals_one_rank(two_ranks, saved, family):
    build, layer, options = FAMILIES[family]
    results = two_ranks.run(_against_one_rank, saved(build), layer, [options], ulysses=2)
    agree(results)
    for *_, kernels, _ in results:
        assert kernels["cpu.attention"]
        assert not kernels["not routed"]


RATIOS = {"mag_ratios": [1.0] * 6, "retention_ratio": 0.2}
TAYLOR = {"disable_cache_before_step": 2, "cache_identifiers": ["blocks.[0-9]+.attn1"]}
BROADCAST = {"spatial_attention_timestep_skip_range": [0, 1000]}


@pytest.mark.parametrize(
    "settings",
    [
        {"offload": "layer"},
        {"offload": "module"},
        {"platform": "reference"},
        {"dtype": "bfloat16"},
        {"cache": {"backend": "mag_cache", **RATIOS}},
        {"cache": {"backend": "taylorseer_cache", **TAYLOR}},
        {"cache": {"backend": "pyramid_attention_broadcast", **BROADCAST}},
    ],
    ids=str,
)
def test_other_settings_still_apply(two_ranks, saved, settings):
    requests = [CLIP | {"num_inference_steps": 6, "num_frames": 1, "guidance_scale": 1}]
    arguments = saved(wan_seeded.text_to_video), "blocks.1.attn1.to_q", requests, settings
    results = two_ranks.run(_against_one_rank, *arguments, ulysses=2)
    agree(results, 2e-2 if "dtype" in settings else TOLERANCE)
    assert (len(results[0][2]) < 6) == ("cache" in settings)


def test_sizes_and_adapters_change_between_requests(two_ranks, saved, tmp_path):
    folder, lora = saved(wan_seeded.text_to_video), tmp_path / "lora.safetensors"
    model = diffusers.WanTransformer3DModel.from_pretrained(folder / "transformer")
    save_lora(lora, {"transformer": model})
    requests = [CLIP, COARSE | {"lora": str(lora)}, CLIP]
    agree(two_ranks.run(_against_one_rank, folder, WAN, requests, ulysses=2))


# Calls that those pipelines do not make


def _wan(frames=3, height=6, width=10, by_token=False):
    model = wan_seeded._transformer(3)
    timestep = torch.rand(2, frames * height * width // 4) if by_token else torch.rand(2)
    return model, [torch.randn(2, 16, frames, height, width), 999 * timestep, torch.randn(2, 7, 32)]


def _qwen(text=7):
    """An edit, whose input picture has a timestep of its own."""
    model = diffusers.QwenImageTransformer2DModel(
        **qwen_image_seeded._components(3)["transformer"].config | {"zero_cond_t": True}
    )
    mask = torch.rand(2, text) < 0.6
    inputs = torch.randn(2, 29, 64), torch.randn(2, text, 32), mask, torch.rand(2)
    return model, [*inputs, [[(1, 3, 3), (1, 4, 5)]] * 2]


def _flux(text=5):
    model = flux_seeded.flux(3).transformer
    inputs = torch.randn(2, 21, 64), torch.randn(2, text, 32), torch.randn(2, 32), torch.rand(2)
    mask = {"attention_mask": torch.randn(2, 3, 21 + text, 21 + text)}
    return model, [*inputs, 9 * torch.rand(21, 3), 9 * torch.rand(text, 3), torch.rand(2), mask]


def _flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=3,
        joint_attention_dim=16,
        axes_dims_rope=(8, 8, 8, 8),
    )
    inputs = torch.randn(2, 21, 8), torch.randn(2, 5, 16), torch.rand(2)
    return model, [*inputs, 9 * torch.rand(2, 21, 4), 9 * torch.rand(2, 5, 4), torch.rand(2)]


def _sd3():
    model = stable_diffusion_seeded.sd3(3).transformer
    inputs = torch.randn(2, 16, 6, 10), torch.randn(2, 5, 32), torch.randn(2, 32), torch.rand(2)
    return model, [*inputs, None, None, True, [0]]


def _z_image():
    """Its mode for edits, in which tokens are clean or noisy."""
    pictures = [[torch.randn(16, 1, 6, 2 * n), torch.randn(16, 1, 10, 14)] for n in (3, 12)]
    captions = [[torch.randn(n, 32), torch.randn(5, 32)] for n in (4, 40)]
    inputs = pictures, torch.rand(2), captions, True, None, [None, None], [[0, 1]] * 2
    return z_image_seeded.generation(3).transformer, inputs


def _ltx2():
    """A timestep for each token, a mask among them, and guidance that skips an attention."""
    config = ltx2_seeded.ltx2(3).transformer.config
    changes = {"rope_type": "interleaved", "perturbed_attn": True, "gated_attn": True}
    return diffusers.LTX2VideoTransformer3DModel(**config | changes), {
        "hidden_states": torch.randn(2, 27, 16),
        "audio_hidden_states": torch.randn(2, 5, 32),
        "encoder_hidden_states": torch.randn(2, 6, 32),
        "audio_encoder_hidden_states": torch.randn(2, 6, 32),
        "timestep": 999 * torch.rand(2, 27),
        "audio_timestep": 999 * torch.rand(2),
        "video_self_attention_mask": torch.rand(2, 27, 27) < 0.6,
        "spatio_temporal_guidance_blocks": [0],
        **dict.fromkeys(["num_frames", "height", "width"], 3),
        "audio_num_frames": 5,
    }


CALLS = {
    "wan, a timestep for each token": (lambda: _wan(by_token=True), 5),
    "wan, two tokens": (lambda: _wan(1, 2, 4, by_token=True), 5),
    "wan, one token": (lambda: _wan(1, 2, 2, by_token=True), 0),
    "qwen-image, an edit": (_qwen, 5),
    "qwen-image, one word": (lambda: _qwen(text=1), 5),
    "flux, a bias for each head": (_flux, 7),
    "flux, one word": (lambda: _flux(text=1), 7),
    "flux 2": (_flux2, 7),
    "sd3, without its first block": (_sd3, 3),
    "z-image, an edit": (_z_image, 8),
    "ltx2": (_ltx2, 7),
}


def _divided(ranks, name):
    """The model, a call to make of it, and what the stock model gives."""
    torch.manual_seed(0)
    model, inputs = CALLS[name][0]()
    models.shaken(model)

    def call():
        return tree_leaves((model(**inputs) if isinstance(inputs, dict) else model(*inputs))[:])

    expected = call()
    ulysses.install(None, {"transformer": optimize(model, platform="cpu")}, ranks)
    return model, call, expected


def _called(ranks, name):
    _, call, expected = _divided(ranks, name)
    return max(error(*pair) for pair in zip(call(), expected, strict=True)), ranks.ulysses.calls


@pytest.mark.parametrize("name", CALLS)
def test_a_call_equals_the_stock_models(two_ranks, name):
    for worst, collectives in two_ranks.run(_called, name, ulysses=2):
        assert worst < TOLERANCE
        assert collectives == CALLS[name][1]


def _with_another_mode(ranks, folder, options):
    platform, outputs = open_platform("cpu").platform, []
    for mesh in (Mesh(), ranks):
        pipeline = LoadedModel(str(folder), resolve({}), platform, None, mesh).pipeline
        generator = torch.Generator().manual_seed(0)
        outputs.append(pipeline(PROMPT, generator=generator, output_type="latent", **options)[0])
    return error(*outputs), sum(
        group.calls > 0 for group in (ranks.ulysses, ranks.cfg, ranks.pipeline)
    )


def test_four_ranks_alone_and_with_another_mode(saved, tmp_path):
    world = World(4, tmp_path)
    try:
        world.run(_exchanges, range(70), ulysses=4)
        for name in CALLS:
            assert all(worst < TOLERANCE for worst, _ in world.run(_called, name, ulysses=4)), name
        for build, options in (
            (wan_seeded.text_to_video, CLIP),
            (z_image_seeded.generation, STILL),
        ):
            for other in ({"cfg": 2}, {"pipeline": 2}):
                results = world.run(_with_another_mode, saved(build), options, ulysses=2, **other)
                assert all(worst < TOLERANCE and groups == 2 for worst, groups in results), other
    finally:
        world.close()


# Refusals


def _misused(ranks, how):
    model, call, expected = _divided(ranks, "wan, a timestep for each token")
    attention = model.blocks[1].attn1
    stock = attention.processor
    attention.processor = copy.copy(stock)
    if how == "processor":
        attention.processor.__class__ = type("Mine", (type(stock),), {})
    else:
        attention.processor._attention_backend = "flex"
    with pytest.raises(InputError) as refusal:
        call()
    attention.processor = stock
    assert error(call()[0], expected[0]) < TOLERANCE
    return str(refusal.value)


@pytest.mark.parametrize(
    ("how", "message"), [("processor", "processor Mine"), ("backend", "native attention backend")]
)
def test_attention_that_may_miss_the_exchange_is_refused_on_every_rank(two_ranks, how, message):
    assert all(message in refusal for refusal in two_ranks.run(_misused, how, ulysses=2))


def _on_another_release(ranks):
    name, plans = "wan, a timestep for each token", family_table("ulysses_plans")
    plan = plans["WanTransformer3DModel"]
    with patch.object(fusion, "DIFFUSERS_IS_TESTED", False):
        model, call, expected = _divided(ranks, name)
        tokens = _tokens_seen(model, "proj_out")
        assert max(error(call()[0], expected[0]) for _ in range(2)) < TOLERANCE
        with patch.dict(plans, WanTransformer3DModel=replace(plan, attention={})):
            call = _divided(ranks, name)[1]
        for _ in range(2):
            with pytest.raises(InputError, match=r"release of diffusers, a divided Wan.* differed"):
                call()
    return tokens


def test_another_release_of_diffusers_is_compared_with_one_rank_once(two_ranks):
    assert two_ranks.run(_on_another_release, ulysses=2) == [[45, 23, 23], [45, 22, 22]]


@pytest.mark.parametrize(
    ("pipeline", "model", "settings", "message"),
    [
        ("StableDiffusionXL", "UNet2DConditionModel", {}, "divide a UNet2DConditionModel"),
        ("LTX", "LTXVideoTransformer3DModel", {}, "divide a LTXVideo.* It takes Cosmos3"),
        ("FluxControlNet", "FluxTransformer2DModel", {}, "divide a FluxControlNetPipeline"),
        ("StableDiffusion3PAG", "SD3Transformer2DModel", {}, "divide a StableDiffusion3PAG"),
        ("Flux2KleinKV", "Flux2Transformer2DModel", {}, "divide a Flux2KleinKV"),
        ("Wan", "WanTransformer3DModel", {"cache": "first_block_cache"}, "from mag_cache"),
    ],
)
def test_refused_without_weights(pipeline, model, settings, message):
    with torch.device("meta"):
        denoisers = {"unet" if "UNet" in model else "transformer": getattr(diffusers, model)()}
    pipeline_class = getattr(diffusers, f"{pipeline}Pipeline")
    with pytest.raises(InputError, match=message):
        ulysses.check(Parallel(ulysses=2), resolve(settings), pipeline_class, denoisers)


def test_minimax_h3_through_omni(tmp_path):
    folder, outputs = minimax_h3_seeded.save(tmp_path, references=False), []
    for degree in (1, 2):
        with Omni(folder, ulysses_degree=degree, dtype="float32") as omni:
            (result,) = omni.generate(h3.PROMPT, seed=1, num_inference_steps=3, **h3.SMALL)
            outputs.append(h3.made(result))
    assert h3.agree(*outputs)
