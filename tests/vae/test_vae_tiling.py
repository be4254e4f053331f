"""One tiler for every VAE that declares its geometry."""

import copy
from itertools import product

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from omni_core import explain, optimize
from omni_core.api import InputError
from omni_core.families.minimax_h3 import vae as h3
from omni_core.integrations.explain import kernel_calls
from omni_core.vae import adapters, grid, stepwise
from omni_core.vae.router import is_router_method
from omni_core.vae.tiled import tiling_of
from support import error, models, token_models

PATCHED = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
VIDEO_VAES = {
    "wan": models.video_vae,
    "wan 2.2": lambda: models.video_vae(**PATCHED, is_residual=True),
    "qwen-image": lambda: models.video_vae("AutoencoderKLQwenImage"),
}


def tiled(vae, platform="cpu", **tiling):
    return optimize(copy.deepcopy(vae), platform=platform, vae_tiling=tiling or True)


def stock_tiled(vae, latents):
    vae = copy.deepcopy(vae)
    vae.use_tiling, vae.tile_latent_min_size = True, latents
    vae.tile_sample_min_size = latents * adapters.adapter_of(vae).geometry().spatial
    return vae


def scene(channels, side):
    """Regions that differ, as a photograph's do."""
    regions = functional.interpolate(torch.randn(1, channels, 4, 4), (side, side), mode="bilinear")
    return regions + 0.3 * torch.randn(1, channels, side, side)


@given(st.integers(1, 300), st.integers(1, 64), st.data())
def test_tiles_cover_the_line_and_their_weights_sum_to_one(length, tile, data):
    overlap = data.draw(st.integers(0, tile - 1))
    line = grid.spans(length, tile, overlap)
    assert (line[0][0], line[-1][1]) == (0, length)
    assert all(0 < end - start <= tile for start, end in line)
    total = torch.zeros(length, dtype=torch.float64)
    for (start, end), weight in zip(line, grid.blend_weights(line), strict=True):
        total[start:end] += weight
    assert (total - 1).abs().max() < 1e-12


class Pointwise(nn.Module):
    def forward(self, z):
        return functional.interpolate(z[:, :3].tanh(), scale_factor=4)


@pytest.mark.parametrize("overlap", [None, 0, 12, 16])
def test_a_pointwise_decoder_is_exact_at_every_size(overlap):
    vae = models.image_vae()
    vae.decoder = Pointwise()
    ours = tiled(vae, tile=20, overlap=overlap)
    for height, width in product(range(1, 16), (1, 6, 15)):
        z = torch.randn(1, 4, height, width)
        assert error(ours.decode(z).sample, vae.decode(z).sample) < 1e-6
    assert "in tiles of 20, blended, since its network is not the stock one" in explain(ours)


def test_a_latent_that_diffusers_decodes_to_the_wrong_size():
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    vae = diffusers.AutoencoderKL(
        sample_size=40, block_out_channels=[8] * 4, norm_num_groups=4, **blocks
    )
    vae.enable_tiling()
    z = torch.randn(1, 4, 9, 9)
    assert vae.decode(z).sample.shape[-2:] != (72, 72)
    assert tiled(vae, tile=40).decode(z).sample.shape == (1, 3, 72, 72)


@pytest.mark.parametrize("size", [(4, 50), (33, 19), (41, 64)])
def test_an_encoder_takes_sides_that_are_not_whole_latents(size):
    vae, x = models.image_vae(), torch.randn(1, 3, *size)
    ours = tiled(vae, tile=16).encode(x).latent_dist.mean
    assert error(ours, vae.encode(x).latent_dist.mean) < 0.1


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("overlap", [None, 16])
def test_group_norm_tiles_have_under_half_of_diffusers_error(platform, overlap):
    vae, z = models.image_vae(), scene(4, 64)
    ours, theirs = tiled(vae, platform, tile=128, overlap=overlap), stock_tiled(vae, 32)
    whole = vae.decode(z).sample
    assert 0 < error(ours.decode(z).sample, whole) < error(theirs.decode(z).sample, whole) / 4
    means = [model.encode(whole).latent_dist.mean for model in (ours, theirs, vae)]
    assert error(means[0], means[2]) < error(means[1], means[2]) / 4
    assert ("cpu.convolution" in kernel_calls(ours)) == (platform == "cpu")
    assert explain(ours).count("approximately in tiles of 128 (1x)") == 2


def test_real_stable_diffusion_weights_have_under_half_of_diffusers_error():
    vae = optimize(diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse"))
    picture = scene(3, 32).clamp(-1, 1).repeat_interleave(8, 2).repeat_interleave(8, 3)
    z = vae.encode(picture).latent_dist.mean
    whole = vae.decode(z).sample
    theirs = error(stock_tiled(vae, 16).decode(z).sample, whole)
    assert 0 < error(tiled(vae, tile=128).decode(z).sample, whole) < theirs / 2


def test_attention_over_a_large_picture_runs_on_lattices(monkeypatch):
    vae, z = models.image_vae(), scene(4, 47)
    monkeypatch.setattr(adapters, "_MAX_ATTENDED", 600)
    ours, seen = tiled(vae, tile=96), []
    attention = ours.decoder.mid_block.attentions[0]
    attention.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, 0].numel()))
    assert error(ours.decode(z).sample, vae.decode(z).sample) < 0.15
    assert seen[-4:] == [576, 552, 552, 529]


@pytest.mark.parametrize("frames", [1, 5, 9])
@pytest.mark.parametrize("name", VIDEO_VAES)
def test_video_tiles_equal_the_whole(name, frames):
    vae = VIDEO_VAES[name]()
    spatial = adapters.adapter_of(vae).geometry().spatial
    ours, x = tiled(vae, tile=3 * spatial), torch.randn(1, 3, frames, 4 * spatial, 7 * spatial)
    z = vae.encode(x).latent_dist.mean
    assert error(ours.encode(x).latent_dist.mean, z) < 1e-5
    whole = vae.decode(z).sample
    assert error(ours.decode(z, return_dict=False)[0], whole) < 1e-5
    assert error(torch.cat(list(tiling_of(ours).frames(z)), dim=2), whole) < 1e-5
    assert f"encoded in tiles of {3 * spatial} (1x); decoded in tiles" in explain(ours)


def test_an_untiled_video_is_decoded_only_as_far_as_it_is_read():
    vae, z = tiled(models.video_vae()), torch.randn(1, 16, 4, 2, 2)
    calls = []
    vae.decoder.conv_out.register_forward_hook(lambda *_: calls.append(1))
    whole, chunks = vae.decode(z).sample, tiling_of(vae).frames(z)
    calls.clear()
    first = next(chunks)
    assert len(calls) == 1
    assert error(torch.cat([first, *chunks], dim=2), whole) < 1e-6


def test_a_hooked_video_decoder_is_still_called_with_a_fresh_past_for_each_tile():
    vae, z = VIDEO_VAES["wan 2.2"](), torch.randn(1, 16, 2, 2, 2).repeat(1, 1, 1, 1, 2)
    ours, calls = tiled(vae, tile=32, overlap=0), []
    ours.decoder.register_forward_hook(lambda *_: calls.append(1))
    half = vae.decode(z[..., :2]).sample
    assert error(ours.decode(z).sample, half.repeat(1, 1, 1, 1, 2)) < 1e-5
    assert len(calls) == 4


def test_a_decoder_that_the_steps_do_not_describe_is_noticed(monkeypatch):
    vae, z = models.image_vae(), torch.randn(1, 4, 12, 12)
    stock = type(vae.decoder).forward
    monkeypatch.setattr(type(vae.decoder), "forward", lambda *args: stock(*args) + 100)
    assert tiled(vae, tile=32).decode(z).sample.mean() > 90


def test_tile_size_and_slicing_follow_free_memory(monkeypatch):
    vae, z = models.image_vae(), torch.randn(2, 4, 128, 128)
    vae.decoder.mid_block.attentions[0] = None
    reports = []
    for free in (2**30, 140 * 2**20, 60 * 2**20):
        monkeypatch.setattr(stepwise, "free_on_host", lambda free=free: free)
        ours = tiled(vae)
        assert ours.decode(z).sample.shape == (2, 3, 512, 512)
        reports.append(tiling_of(ours).describe())
    assert reports[:2] == ["decoded whole (1x)", "decoded one by one whole (1x)"]
    assert reports[2].startswith("decoded one by one exactly in bands of ")


def test_a_sample_is_tiled_alike_alone_and_in_a_batch():
    vae, z = tiled(models.image_vae(), tile=64), torch.randn(2, 4, 40, 24)
    assert torch.equal(vae.decode(z).sample[1:], vae.decode(z[1:]).sample)


@pytest.mark.parametrize("dtype", [torch.bfloat16, "autocast"])
def test_half_precision(dtype):
    vae, z = models.image_vae(), scene(4, 40)
    if dtype != "autocast":
        vae, z = vae.to(dtype), z.to(dtype)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        whole, ours = vae.decode(z).sample, tiled(vae, tile=96).decode(z).sample
    assert ours.dtype == whole.dtype
    assert error(ours, whole) < 0.1


def test_turning_it_off_gives_the_stock_methods_back():
    vae = tiled(models.image_vae(), tile=16)
    optimize(vae, attention="reference")
    assert tiling_of(vae).tiling.tile == 16
    optimize(vae, vae_tiling=False)
    assert tiling_of(vae) is None
    assert all(map(is_router_method, (vae._decode, vae._encode)))


@pytest.fixture(scope="module")
def h3_vae():
    torch.manual_seed(0)
    return token_models.h3_vae()[0]


def test_h3_keeps_its_own_tiling_unless_asked(h3_vae):
    z, x = torch.randn(1, 24, 12, 17, 19), torch.randn(1, 3, 1, 272, 304)
    ours, whole = tiled(h3_vae), h3_vae.decode(z).sample
    assert error(ours.decode(z).sample, whole) < 1e-5
    assert error(ours.encode(x).latent_dist.mean, h3_vae.encode(x).latent_dist.mean) < 1e-5
    chunks = list(tiling_of(ours).frames(z))
    assert [chunk.shape[2] for chunk in chunks] == [17, 17, 5]
    assert error(torch.cat(chunks, dim=2), whole) < 1e-5
    seamless = tiled(h3_vae, blend="seamless").decode(z).sample
    assert error(seamless, whole) > 1e-4
    assert error(seamless[..., :16, :48], whole[..., :16, :48]) < 1e-5


def test_seamless_blending_has_no_step_where_overlaps_cross(h3_vae):
    tiles = [[torch.full((1, 256, 256), level)] * 2 for level in (0.0, 1.0)]

    def largest_step(stitch):
        picture = stitch(tiles, [64], [64])
        assert picture.shape == (1, 448, 448)
        return max(picture.diff(dim=dim).abs().max() for dim in (1, 2))

    assert largest_step(h3_vae._stitch_tiles) > 0.9
    assert largest_step(h3.stitch) <= 1 / 64 + 1e-6


def test_another_vae_uses_its_own_tiling_and_takes_no_sizes():
    vae = diffusers.AutoencoderTiny()
    assert optimize(vae, vae_tiling=True).use_tiling
    assert not optimize(vae, vae_tiling=False).use_tiling
    with pytest.raises(InputError, match="AutoencoderTiny declares no geometry"):
        optimize(vae, vae_tiling={"tile": 64})


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        ({"tile": 3}, "works in steps of 4. Give at least 4"),
        ({"tile": 16, "overlap": 16}, "fills a tile"),
        ({"tile": 19, "overlap": 16}, "at least 20"),
        ({"tiles": 64}, "Did you mean 'tile'"),
        ({"tile": 0}, "whole number from 1"),
        ({"blend": "soft"}, "Unknown blend"),
        ([512], "must be like"),
    ],
)
def test_bad_tilings_are_refused(tiling, message):
    with pytest.raises(InputError, match=message):
        optimize(models.image_vae(), vae_tiling=tiling)


def test_a_vae_that_wraps_around_is_not_tiled_wrongly():
    vae = models.image_vae()
    vae.decoder.conv_out.padding_mode = "circular"
    with pytest.raises(InputError, match="wraps around"):
        tiled(vae, tile=16).decode(torch.randn(1, 4, 8, 8))


def test_a_flat_background_is_encoded_with_its_edges_told_apart():
    vae, x = models.image_vae(), torch.ones(1, 3, 400, 400)
    x[..., 150:190, 140:200] = -1
    ours, norms = tiled(vae, tile=64), []
    ours.encoder.down_blocks[0].resnets[0].register_forward_hook(lambda *_: norms.append(1))
    means = [m.encode(x).latent_dist.mean for m in (ours, stock_tiled(vae, 16), vae)]
    assert len(norms) > 49, "the GroupNorms did not run in tiles"
    assert error(means[0], means[2]) < error(means[1], means[2]) / 2


def test_a_users_changes_are_honoured_or_refused():
    z = torch.randn(1, 4, 12, 12)
    scaled, wrapped, compiled = (models.image_vae() for _ in range(3))
    scaled.decoder = nn.Sequential(scaled.decoder, nn.Upsample(scale_factor=2))
    with pytest.raises(InputError, match="scale is not its configuration's"):
        tiled(scaled, tile=32).decode(z)

    stock = wrapped._decode
    wrapped._decode = lambda z, return_dict=True: type(out := stock(z))(out.sample + 100)
    assert optimize(wrapped, vae_tiling=True).decode(z).sample.mean() > 90
    with pytest.raises(InputError, match="`_decode` was replaced"):
        optimize(wrapped, vae_tiling={"tile": 32}).decode(z)

    compiled.decoder = torch.compile(compiled.decoder, backend="eager", disable=False)
    compiled.decoder.register_forward_hook(lambda *args: args[2] + 100)
    assert adapters.adapter_of(compiled).chain(decodes=True).is_opaque


def test_diffusers_tiler_does_not_come_back_and_float64_is_stock():
    vae, z = models.image_vae().double(), scene(4, 40).double()
    ours = tiled(vae)
    ours.use_tiling, ours.tile_latent_min_size = True, 8
    assert error(ours.decode(z).sample, vae.decode(z).sample) < 1e-9
    optimize(ours, vae_tiling={"tile": 96}).decode(z)
    assert "blended" not in explain(ours)
