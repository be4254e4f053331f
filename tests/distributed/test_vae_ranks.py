"""A VAE's tiles, dealt to ranks: real processes, on gloo."""

import json
from functools import partial

import diffusers
import numpy as np
import pytest
import torch

from omni_core import Omni
from omni_core.api import InputError, Kernel, Limits
from omni_core.cli import main
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.config.tiling import Tiling
from omni_core.distributed import parallel, vae_parallel
from omni_core.families.minimax_h3 import seeded as minimax_h3_seeded
from omni_core.families.wan import seeded as wan_seeded
from omni_core.integrations import features
from omni_core.integrations.routing import route
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.world import Mesh
from omni_core.testing.seeded import save_pipeline
from omni_core.vae import adapters, grid
from omni_core.vae.method import VaeMemory, costs_of
from omni_core.vae.tiled import tiling_of
from support import error, h3, models
from support.families import distance, ours, stock
from support.planted import planted

pytestmark = pytest.mark.ranks

PATCHED = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
# A builder, and the shapes of some latents and of some pixels. Most sides divide by nothing.
VAES = {
    "image": (models.image_vae, (2, 4, 27, 31), (1, 3, 110, 125)),
    "wan": (models.video_vae, (1, 16, 3, 9, 11), (1, 3, 5, 72, 88)),
    "wan 2.2": (
        partial(models.video_vae, **PATCHED, is_residual=True),
        (1, 16, 2, 7, 8),
        (1, 3, 5, 112, 128),
    ),
    "qwen-image": (
        partial(models.video_vae, "AutoencoderKLQwenImage"),
        (1, 16, 1, 9, 11),
        (1, 3, 1, 72, 88),
    ),
    "h3": (
        lambda: minimax_h3_seeded._autoencoders(32, 1)["vae"].eval(),
        (1, 24, 7, 7, 7),
        (1, 3, 1, 112, 112),
    ),
}


def _prepared(ranks, name, tiling):
    """The VAE, and a list that gets the batch of each run of a layer at full resolution."""
    torch.manual_seed(0)
    vae, runs = VAES[name][0](), []
    settings = resolve({"platform": "cpu"} | ({"vae_tiling": tiling} if tiling else {}))
    route(vae, settings)
    vae_parallel.install(None, {"vae": vae}, ranks)
    features.install_tiling({"vae": vae}, settings, open_platform("cpu").platform)
    for layer in (vae.encoder.conv_in, getattr(vae.decoder, "conv_out", vae.decoder)):
        layer.register_forward_hook(lambda _, args, output: runs.append(len(output)))
    return vae, runs


def _run(ranks, name, verb, tiling, shape=None, rooms=None):
    vae, runs = _prepared(ranks, name, tiling)
    x = torch.randn(shape or VAES[name][2 if verb == "encode" else 1])
    if rooms:
        tiling_of(vae).set_room(VaeMemory(usable=rooms[ranks.control.rank], reserve=0))

    @torch.no_grad()
    def run():
        runs.clear()
        if verb == "frames":
            return torch.cat(list(tiling_of(vae).frames(x)), dim=2)
        return vae.decode(x).sample if verb == "decode" else vae.encode(x).latent_dist.parameters

    run()  # The first also checks a corner.
    return run().numpy(), list(runs), tiling_of(vae) and tiling_of(vae).describe()


def is_close(ours, expected, tolerance=1e-5):
    pair = map(torch.from_numpy, (ours, expected))
    return ours.shape == expected.shape and error(*pair) < tolerance


@pytest.mark.parametrize(
    ("name", "verb"),
    [(name, verb) for name in VAES for verb in ("encode", "decode")]
    + [("wan", "frames"), ("h3", "frames")],
)
def test_ranks_share_the_tiles_and_equal_one_rank(two_ranks, name, verb):
    # Nine tiles, so the last round has fewer tiles than ranks.
    tiling = {"image": 44, "wan 2.2": 48, "h3": {"tile": 48, "overlap": 16}}.get(name, 32)
    expected, alone, _ = _run(Mesh(), name, verb, tiling)
    (first, many, report), (second, few, _) = two_ranks.run(_run, name, verb, tiling, vae=2)
    assert np.array_equal(first, second)
    assert is_close(first, expected)
    assert "over 2 ranks" in report
    tiles = [runs.count(1) for runs in (many, few, alone)]
    assert [9 * count / tiles[2] for count in tiles] == [5, 4, 9]
    assert sum(many) + sum(few) == sum(alone)  # So the survey's patches are shared too.
    assert abs(sum(many) - tiles[0] - sum(few) + tiles[1]) <= 2


def _in_bands(ranks, verb, shape, room):
    """The result, and how many rows of pixels this rank read or made."""
    vae, _ = _prepared(ranks, "image", None if room is None else True)
    if room is not None:
        tiling_of(vae).set_room(VaeMemory(usable=room, reserve=0))
    x, rows = torch.randn(shape), []
    layer = vae.decoder.conv_out if verb == "decode" else vae.encoder.conv_in
    layer.register_forward_hook(lambda _, args, output: rows.append(output.shape[2]))
    for _ in range(2):  # The first also checks a corner.
        rows.clear()
        made = vae.decode(x).sample if verb == "decode" else vae.encode(x).latent_dist.parameters
    return made.numpy(), sum(rows), tiling_of(vae) and tiling_of(vae).describe()


@pytest.mark.parametrize("room", [None, 0])
@pytest.mark.parametrize(
    ("verb", "shape"),
    [("decode", (1, 4, 27, 11)), ("decode", (2, 4, 2, 5)), ("encode", (1, 3, 111, 45))],
)
def test_ranks_share_an_image_vaes_rows_and_equal_the_untiled_result(two_ranks, verb, shape, room):
    expected, all_rows, _ = _in_bands(Mesh(), verb, shape, None)
    for made, rows, report in two_ranks.run(_in_bands, verb, shape, room, vae=2):
        assert is_close(made, expected, 2e-5)
        assert "exactly in bands" in report
        assert "over 2 ranks" in report
        assert ("on the disk" in report) == (room == 0)
        assert rows < 0.75 * all_rows * shape[0]


@pytest.mark.parametrize(("name", "verb", "tile"), [("wan", "decode", 72), ("wan", "encode", 72)])
def test_with_no_tiling_asked_for_each_rank_has_one_large_tile(two_ranks, name, verb, tile):
    expected, alone, _ = _run(Mesh(), name, verb, tile)
    for made, runs, report in two_ranks.run(_run, name, verb, None, vae=2):
        assert f"in tiles of {tile}, over 2 ranks" in report
        assert 2 * runs.count(1) == alone.count(1)
        assert is_close(made, expected)
        assert is_close(made, _run(Mesh(), name, verb, None)[0])


@pytest.mark.parametrize("ranks", [2, 3, 4, 5, 8, 16])
@pytest.mark.parametrize("latents", [(128, 128), (60, 104), (33, 200)])
def test_the_layout_keeps_the_ranks_busy_with_few_tiles(ranks, latents):
    chain = adapters.adapter_of(models.image_vae()).chain(True)
    costs = costs_of(chain, latents, torch.float32, open_platform("cpu").platform)
    layout = costs.choose_layout(Tiling(), 0, ranks)
    rows, columns = (grid.spans(side, layout.tile, layout.overlap) for side in latents)
    count = len(rows) * len(columns)
    assert ranks <= count <= 3 * ranks
    assert count / ranks / -(-count // ranks) >= 0.8


@pytest.mark.parametrize(("verb", "degree"), [("decode", "vae"), ("encode", "ulysses")])
def test_the_rank_with_least_memory_decides(two_ranks, verb, degree):
    shape = (1, 4, 96, 96) if verb == "decode" else (1, 3, 384, 384)
    arguments = "image", verb, True, shape, (2**40, 2**20)
    (first, _, report), (second, _, also) = two_ranks.run(_run, *arguments, **{degree: 2})
    assert "exactly in bands of 6 rows" in report
    assert report == also
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    ("name", "tiling", "shape"),
    [("image", None, (1, 4, 1, 3)), ("image", 512, (1, 4, 9, 9)), ("h3", None, (1, 24, 7, 2, 4))],
)
def test_a_picture_of_one_tile(two_ranks, name, tiling, shape):
    expected, _, _ = _run(Mesh(), name, "decode", tiling, shape)
    for made, _, _ in two_ranks.run(_run, name, "decode", tiling, shape, vae=2):
        assert is_close(made, expected)


def _drifting(ranks, name, tiling):
    vae, _ = _prepared(ranks, name, tiling)
    latents = torch.randn(VAES[name][1])
    return torch.equal(vae.decode(latents + ranks.vae.rank).sample, vae.decode(latents).sample)


@pytest.mark.parametrize(
    ("name", "tiling"), [("image", None), ("wan", None), ("h3", {"tile": 64, "overlap": 16})]
)
def test_all_tiles_come_from_the_first_ranks_latents(two_ranks, name, tiling):
    assert two_ranks.run(_drifting, name, tiling, vae=2) == [True, True]


def test_the_plan_counts_the_ranks_tiles(checkpoint, capsys):
    def plan(ranks):
        flags = f"--json --size 512x256 --vae-patch-parallel-size {ranks}".split()
        assert main(["plan", str(checkpoint("wan21")), *flags]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["vae_tile"]

    assert [plan(1), plan(2)] == [None, 256]


def _failing(ranks, name):
    def fail(*_):
        raise MemoryError("no room")

    vae, _ = _prepared(ranks, name, None)
    expected = vae.decode(latents := torch.randn(VAES[name][1])).sample
    hook = vae.decoder.conv_out.register_forward_hook(fail if ranks.vae.rank else lambda *_: None)
    with pytest.raises(MemoryError, match="no room"):
        vae.decode(latents)
    hook.remove()
    return torch.equal(vae.decode(latents).sample, expected)


@pytest.mark.parametrize("name", ["image", "wan"])
def test_a_tile_that_fails_ends_the_call_on_every_rank(two_ranks, name):
    assert two_ranks.run(_failing, name, vae=2) == [True, True]


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (diffusers.AutoencoderTiny, {}, "AutoencoderTiny declares no geometry"),
        (models.unet, {}, "has no VAE"),
        (models.image_vae, {"vae_tiling": False}, "tiling is off"),
    ],
)
def test_refusals(make, settings, message):
    with pytest.raises(InputError, match=f"{message}.*Leave `vae_patch_parallel_size` out"):
        parallel.check(Parallel(vae=2), resolve(settings), object, {"vae": make()})


def test_omni_encodes_and_streams_a_video_over_ranks_with_an_offloaded_vae(tmp_path):
    folder = save_pipeline(wan_seeded.image_to_video, tmp_path)
    options = {"width": 96, "height": 64, "num_frames": 9, "num_inference_steps": 2}
    options["input"] = h3.picture(0)
    settings = {"enable_cpu_offload": True, "vae_tiling": True, "vae_patch_parallel_size": 2}
    with Omni(folder, **settings) as omni:
        assert distance(ours(omni, **options), stock(folder, **options)) <= 1


@pytest.mark.filterwarnings("ignore")
def test_omni_runs_minimax_h3s_own_tiles_over_ranks(tmp_path):
    folder = minimax_h3_seeded.save(tmp_path)
    options = {"width": 288, "height": 32, "num_frames": 22, "num_inference_steps": 2}
    picture = h3.picture(0).resize((288, 32))
    expected = h3.expected(minimax_h3_seeded.load_stock(folder), image=picture, **options)
    with Omni(folder, vae_patch_parallel_size=2) as omni:
        (result,) = omni.generate(h3.PROMPT, seed=1, input=picture, **options)
    assert h3.agree(h3.made(result), expected)


def _on_a_vae_kernel(ranks, name, tiling):
    """The result, and how many tiles this rank's kernel took."""
    tiles = []

    def decode(call):
        tiles.append(call.latents)
        return call.stock()

    limits = Limits(dtypes={torch.float32}, features={"video"})
    kernel = Kernel(name="whole", operator="vae_decode", load=lambda: decode, limits=limits)
    torch.manual_seed(0)
    vae, latents = VAES[name][0](), torch.randn(1, *VAES[name][1][1:])
    with planted(kernel) as selector, torch.no_grad():
        settings = resolve({"platform": "planted", "vae_tiling": tiling})
        route(vae, settings)
        vae_parallel.install(None, {"vae": vae}, ranks)
        features.install_tiling({"vae": vae}, settings, selector.platform)
        return vae.decode(latents).sample.numpy(), len(tiles)


@pytest.mark.parametrize(("name", "tiling"), [("image", 80), ("h3", {"tile": 64, "overlap": 16})])
def test_ranks_share_the_tiles_of_a_vae_kernel(two_ranks, name, tiling):
    expected, all_tiles = _on_a_vae_kernel(Mesh(), name, tiling)
    assert all_tiles == 4
    for made, tiles in two_ranks.run(_on_a_vae_kernel, name, tiling, vae=2):
        assert is_close(made, expected)
        assert tiles == 2
