"""Pipeline parallelism over blocks, on real gloo ranks."""

import json
from functools import cache
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from diffusers import FluxControlNetModel, FluxTransformer2DModel
from torch import nn

from omni_core import Omni
from omni_core.api import InputError, OmniError
from omni_core.cli import main
from omni_core.distributed import pipeline_parallel
from omni_core.families.cosmos3 import seeded as cosmos3_seeded
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.ltx2 import seeded as ltx2_seeded
from omni_core.families.minimax_h3 import seeded as minimax_h3_seeded
from omni_core.families.qwen_image import seeded as qwen_image_seeded
from omni_core.families.stable_diffusion import seeded as stable_diffusion_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.families.z_image import seeded as z_image_seeded
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.routing import components
from omni_core.testing.seeded import picture, save_pipeline
from omni_core.weights.offload.strategies import strategy_of
from omni_core.weights.offload.structure import blocks_of, role_of, split_blocks
from omni_core.weights.offload.weight import weight_of
from support import h3, models
from support.device import device
from support.divided import against_one_rank
from support.loaded import CLIP, STILL, ask, load
from support.loras import save_lora
from support.ranks import World
from support.single_files import reseeded

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore")]

FAMILIES = {
    "wan-2.2": (wan_seeded.two_transformers, CLIP | {"num_inference_steps": 4}),
    "qwen-image": (qwen_image_seeded.generation, STILL | {"negative_prompt": " "}),
    "z-image": (z_image_seeded.generation, STILL),
    "cosmos3": (cosmos3_seeded.generation, CLIP | {"enable_sound": True}),
    "sdxl": (stable_diffusion_seeded.sdxl, STILL),
    "flux": (flux_seeded.flux, STILL),
    "sd3": (
        stable_diffusion_seeded.sd3,
        STILL | {"skip_guidance_layers": [0], "num_inference_steps": 6},
    ),
    "ltx2": (
        ltx2_seeded.ltx2,
        CLIP | {"num_frames": 9, "height": 64, "max_sequence_length": 128},
    ),
}
SMALL = CLIP | {"width": 32, "max_sequence_length": 8}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda build: save_pipeline(build, tmp_path_factory.mktemp(build.__name__)))


def every_block(model):
    return {
        (name, index): block
        for name, component in components(model.pipeline).items()
        if role_of(name, component) == "dit"
        for index, block in enumerate(blocks_of(component))
    }


def has_weights(block):
    """Whether any of its weights has more than a placeholder's one value."""
    bases = (weight_of(parameter).base for parameter in block.parameters())
    return any(base.untyped_storage().nbytes() > base.itemsize for base in bases)


def watch(model):
    """The blocks in which a linear layer has run."""
    ran = set()
    for key, block in every_block(model).items():
        for layer in block.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda *_, key=key: ran.add(key))
    return ran


def _family(ranks, folder, options):
    model, alone = load(folder, ranks), load(folder)
    is_equal = np.array_equal(ask(model, options), ask(alone, options))
    kernels = [kernel_calls(loaded.pipeline) for loaded in (model, alone)]
    ran, wanted = watch(model), watch(alone)
    ask(model, options), ask(alone, options)
    holds = {key for key, block in every_block(model).items() if has_weights(block)}
    return is_equal, holds, ran, wanted, set(every_block(alone)), kernels


@pytest.mark.parametrize("name", FAMILIES)
def test_each_rank_holds_and_runs_its_own_blocks_and_gets_the_whole_result(two_ranks, saved, name):
    build, options = FAMILIES[name]
    results = two_ranks.run(_family, saved(build), options, pipeline=2)
    (_, first, _, wanted, everything, _), (_, second, *_) = results
    assert first | second == everything
    for denoiser in {owner for owner, _ in everything}:
        early, late = ([n for owner, n in holds if owner == denoiser] for holds in (first, second))
        assert max(early) < min(late)
    for is_equal, holds, ran, _, _, (kernels, kernels_alone) in results:
        assert is_equal
        assert ran == holds & wanted != set()
        assert kernels.keys() == kernels_alone.keys()


def _dit(ranks):
    torch.manual_seed(0)
    stock = models.dit_pipeline().transformer
    model = stock.from_config(stock.config, num_layers=2).eval()
    inputs = torch.randn(1, 4, 8, 8), torch.tensor([5]), torch.tensor([3])
    expected = model(*inputs).sample
    pipeline_parallel.install(None, {"transformer": model}, ranks)
    return torch.equal(model(*inputs).sample, expected)


def test_dit_reads_its_first_blocks_embedding_on_every_rank(two_ranks):
    assert two_ranks.run(_dit, pipeline=2) == [True, True]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.runs = nn.Linear(4, 4), 0

    def forward(self, x, how=None, notes=None):
        self.runs += 1
        y = self.layer(x).tanh()
        match how:
            case "tuple":
                return None, {"y": y.T, "signs": y > 0, "sum": y.sum()}, 7
            case "in place":
                x += y
                return None
            case "fail":
                raise ValueError("No such size.")
            case "odd failure":
                raise ValueError(lambda: "No pickle takes this.")
            case "note":
                notes.append(y)
            case "object":
                return Box(y)
            case "unbox":
                return y + notes.content
        return y


class Box:
    def __init__(self, content):
        self.content = content


def chain(count):
    torch.manual_seed(0)
    model = nn.Module()
    model.blocks = nn.ModuleList(Block() for _ in range(count))
    return model


def divided(ranks, count=4):
    pipeline_parallel.install(None, {"transformer": (model := chain(count))}, ranks)
    return model.blocks


def straight(blocks):
    x = torch.ones(2, 4)
    for block in blocks:
        x = block(x)
    return x + 1


def winding(blocks):
    x = torch.ones(2, 4)
    skipped = blocks[0](x)
    blocks[3](x, "in place")
    nothing, outputs, number = blocks[0](blocks[3](blocks[3](x)), how="tuple")
    y = blocks[1](outputs["y"].T * outputs["signs"] + outputs["sum"])
    y = blocks[1](blocks[1](y))
    blocks[1](y, "in place")
    return torch.cat([skipped, skipped, x, y]) * number, nothing, outputs["y"].stride()


def _straight(ranks, count):
    sent, broadcast = [], ranks.pipeline.broadcast
    ranks.pipeline.broadcast = lambda x, source: sent.append(source) or broadcast(x, source)
    blocks = divided(ranks, count)
    is_equal = torch.equal(straight(blocks), straight(chain(count).blocks))
    return is_equal, sent, [block.runs for block in blocks]


def test_activations_are_sent_only_where_the_owner_changes(two_ranks):
    assert two_ranks.run(_straight, 6, pipeline=2) == [
        (True, [0, 1], [1, 1, 1, 0, 0, 0]),
        (True, [0, 1], [0, 0, 0, 1, 1, 1]),
    ]


def _winding(ranks):
    ours, theirs = winding(blocks := divided(ranks)), winding(chain(4).blocks)
    return torch.equal(ours[0], theirs[0]) and ours[1:] == theirs[1:], [b.runs for b in blocks]


def test_blocks_may_run_in_any_order_and_number_and_return_any_nest(two_ranks):
    assert two_ranks.run(_winding, pipeline=2) == [(True, [2, 4, 0, 0]), (True, [0, 0, 0, 3])]


def _failing(ranks):
    blocks, x = divided(ranks), torch.ones(2, 4)
    for block in (blocks[0], blocks[3]):
        with pytest.raises(ValueError, match="No such size"):
            block(blocks[1](x), "fail")
        with pytest.raises(Exception, match="lambda"):
            block(x, "odd failure")
        for how in ("note", "object"):
            with pytest.raises(OmniError, match="`pipeline_parallel_size` out"):
                block(x, how, [])
    with pytest.raises(OmniError, match="another rank's output"):
        blocks[3](x, "unbox", Box(blocks[0](x)))
    blocks[0](x, "unbox", Box(blocks[1](x)))
    return torch.equal(straight(blocks), straight(chain(4).blocks)), ranks.pipeline.calls


def test_a_blocks_error_reaches_every_rank_and_the_next_call_is_right(two_ranks):
    first, second = two_ranks.run(_failing, pipeline=2)
    assert first == second
    assert first[0]


def _adapted(ranks, folder, loras, platform, offload):
    with device() as gpu:
        alone = load(folder, platform=platform)
        model = load(folder, ranks, platform, offload=offload)
        expected = [ask(alone, SMALL, lora) for lora in (*loras, None)]
        assert len({output.tobytes() for output in expected}) == 3
        for lora, output in zip((*loras, None), expected, strict=True):
            assert np.array_equal(ask(model, SMALL, lora), output)
    transformer = model.pipeline.transformer
    groups = strategy.groups[transformer] if (strategy := strategy_of(transformer)) else []
    moved = {weight.parameter for group in groups if group.loads for weight in group.weights}
    return (
        [n for n, block in enumerate(transformer.blocks) if has_weights(block)],
        [n for n, block in enumerate(transformer.blocks) if moved & set(block.parameters())],
        any(gpu.is_pinned(weight_of(p).base) for p in transformer.parameters()),
    )


RESIDENT = {"mode": "layer", "layer_options": {"dit": {"resident_layers": 1}}}


@pytest.mark.parametrize(
    ("platform", "offload", "moved"),
    [
        ("cpu", "none", [[], []]),
        ("device", "none", [[], []]),
        ("cpu", "layer", [[0, 1], [2]]),
        ("device", "module", [[0, 1], [2]]),
        ("device", RESIDENT, [[1], []]),
    ],
    ids=str,
)
def test_loras_switch_and_a_ranks_own_blocks_offload(
    two_ranks, checkpoint, tmp_path, platform, offload, moved
):
    folder, loras = checkpoint("wan21", torch.bfloat16), []
    for seed in (1, 2):
        loras.append(str(tmp_path / f"{seed}.safetensors"))
        save_lora(loras[-1], {"transformer": load(folder).pipeline.transformer}, seed)
    assert two_ranks.run(_adapted, folder, loras, platform, offload, pipeline=2) == [
        (holds, loads, platform == "device" and bool(loads))
        for holds, loads in zip([[0, 1], [2]], moved, strict=True)
    ]


def _four(ranks, folder, settings):
    model = load(folder, ranks, **settings)
    gap = abs(ask(model, SMALL) - ask(load(folder), SMALL)).max()
    holds = [n for n, block in enumerate(model.pipeline.transformer.blocks) if has_weights(block)]
    return gap, holds, ranks.weights.calls > 0


def test_four_ranks_alone_and_with_other_modes(checkpoint, tmp_path):
    world, folder = World(4, tmp_path), checkpoint("wan21")
    try:
        for rank, result in enumerate(world.run(_straight, 4, pipeline=4)):
            assert result == (True, [0, 1, 2, 3], [n == rank for n in range(4)])
        guided = world.run(_four, folder, {}, pipeline=2, cfg=2)
        assert guided == [(0, [0, 1], False), (0, [2], False)] * 2
        gathering = {"enable_distributed_layerwise_offload": True}
        gathered = world.run(_four, folder, gathering, pipeline=2, vae=4)
        assert [result[1:] for result in gathered] == [([0, 1], True), ([2], True)] * 2
        assert max(result[0] for result in gathered) <= 1
    finally:
        world.close()


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (9, 1, 1, 1), (1, 1, 1, 9), (4, 4, 2, 2, 2, 2)])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_runs_are_as_even_as_can_be(sizes, count):
    blocks = [nn.Linear(size, 1, bias=False) for size in sizes]
    runs = split_blocks(blocks, count)
    best = min(
        max(sum(sizes[a:b]) for a, b in pairwise((0, *cuts, len(sizes))))
        for cuts in combinations(range(1, len(sizes)), count - 1)
    )
    assert [block for run in runs for block in run] == blocks
    assert len(runs) == count
    assert max(sum(block.in_features for block in run) for run in runs) == best


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["4"], "is 4, and transformer has 3 blocks. Use at most 3"),
        (["2", "--cache-backend", "first_block_cache"], "cannot be combined with a step cache"),
    ],
)
def test_the_plan_refuses_what_cannot_be_divided(checkpoint, capsys, flags, message):
    assert main(["plan", str(checkpoint("wan21")), "--pipeline-parallel-size", *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_plan_counts_the_largest_share(checkpoint, capsys):
    def plan(size):
        folder = str(checkpoint("wan21"))
        assert main(["plan", folder, "--json", "--pipeline-parallel-size", size]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["weight_bytes"]

    block = load(checkpoint("wan21")).pipeline.transformer.blocks[0]
    size = sum(parameter.nbytes for parameter in block.parameters())
    assert [plan("1") - plan(ranks) for ranks in "23"] == [size, 2 * size]


def test_minimax_h3_through_omni(tmp_path):
    folder, options = (
        minimax_h3_seeded.save(tmp_path),
        h3.SMALL | {"num_inference_steps": 2, "seed": 1},
    )
    with Omni(folder) as omni:
        expected = h3.made(omni.generate(h3.PROMPT, **options)[0])
    with Omni(folder, pipeline_parallel_size=2) as omni:
        assert h3.agree(h3.made(omni.generate(h3.PROMPT, **options)[0]), expected)
        with pytest.raises(InputError):
            omni.generate(h3.PROMPT, **options, lora=str(tmp_path / "absent.safetensors"))
        assert h3.agree(h3.made(omni.generate(h3.PROMPT, **options)[0]), expected)


def _error_with_a_controlnet(ranks, folder):
    request = {"control_image": picture(0, 32, 32), "width": 32, "height": 32}
    request |= {"num_inference_steps": 2, "max_sequence_length": 16}
    components = {"controlnet": str(folder / "net")}
    return against_one_rank(ranks, folder / "model", [request], components=components)[-1]


def test_a_controlnet_runs_whole_beside_a_divided_denoiser(two_ranks, tmp_path):
    save_pipeline(flux_seeded.flux, tmp_path / "model", size=2)
    config = FluxTransformer2DModel.load_config(tmp_path / "model/transformer")
    reseeded(FluxControlNetModel.from_config(config)).save_pretrained(tmp_path / "net")
    for degree in ("pipeline", "tensor", "hsdp_shards"):
        assert max(two_ranks.run(_error_with_a_controlnet, tmp_path, **{degree: 2})) < 1e-4
