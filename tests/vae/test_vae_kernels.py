"""A vendor's VAE kernel, planted by the tests, on every path that a VAE call can take."""

import copy
import pickle
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from omni_core import Omni, explain, optimize
from omni_core.api import Kernel, Limits, VaeDecode, VaeEncode
from omni_core.config.settings import resolve
from omni_core.integrations.explain import routes
from omni_core.planning import vae_memory
from omni_core.planning.work import PipelineShapes, RequestSize
from omni_core.vae.method import VaeMemory
from omni_core.vae.tiled import tiling_of
from support import error, models, token_models
from support.planted import planted

NO_ROOM = VaeMemory(usable=0, reserve=0)
FEATURES = {"video", "audio", "conditioning", "autocast"}


def vae_kernels(function=lambda call: call.stock(), features=FEATURES, **fields):
    """Returns a decode and an encode kernel, and a list that gets each call's input size."""
    sizes = []

    def recording(call):
        sizes.append(tuple(call.input.shape[-2:]))
        return function(call)

    limits = Limits(dtypes={torch.float32}, features=features)
    kernels = [
        Kernel(name="whole", operator=operator, load=lambda: recording, limits=limits, **fields)
        for operator in ("vae_decode", "vae_encode")
    ]
    return kernels, sizes


def optimized(vae, **settings):
    return optimize(copy.deepcopy(vae), platform="planted", **settings)


def calls(model, operator="vae_decode"):
    counts = {}
    for route, count in routes(model).items():
        if route.operator == operator:
            counts[route.kernel] = counts.get(route.kernel, 0) + count
    return counts


def encoded(vae, x):
    (output,) = vae.encode(x, return_dict=False)
    return output if isinstance(output, torch.Tensor) else output.parameters


def tiny_autoencoder():
    widths = {f"{part}_block_out_channels": (4,) * 4 for part in ("encoder", "decoder")}
    depths = {f"num_{part}_blocks": (1,) * 4 for part in ("encoder", "decoder")}
    return models.shaken(diffusers.AutoencoderTiny(**widths, **depths))


def audio_vae():
    sizes = {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4}
    return diffusers.AutoencoderOobleck(**sizes, downsampling_ratios=[2], channel_multiples=[1])


# A builder, and the shapes of some latents and of some pixels.
VAES = {
    "image": (models.image_vae, (2, 4, 6, 5), (2, 3, 24, 20)),
    "wan": (models.video_vae, (1, 16, 2, 3, 2), (1, 3, 5, 24, 16)),
    "no inner methods": (tiny_autoencoder, (1, 4, 3, 2), (1, 3, 24, 16)),
    "quantized": (lambda: diffusers.VQModel(block_out_channels=(32,)), (1, 3, 8, 6), (1, 3, 8, 6)),
    "audio": (audio_vae, (1, 4, 8), (1, 2, 16)),
}


@pytest.mark.parametrize("name", VAES)
def test_any_vae_reaches_the_kernel_and_returns_its_output(name):
    build, latent_shape, pixel_shape = VAES[name]
    vae, z, x = build().eval(), torch.randn(latent_shape), torch.randn(pixel_shape)
    kernels, _ = vae_kernels(lambda call: call.stock() + 1, proven=True)
    with planted(*kernels):
        ours = optimized(vae)
        assert error(ours.decode(z).sample, vae.decode(z).sample + 1) < 1e-5
        assert error(ours.decode(z, return_dict=False)[0], vae.decode(z).sample + 1) < 1e-5
        assert error(encoded(ours, x), encoded(vae, x) + 1) < 1e-5
        assert (calls(ours), calls(ours, "vae_encode")) == ({"whole": 2}, {"whole": 1})
        assert "vae_decode\n    whole: 2 calls" in explain(ours)


@pytest.mark.parametrize("name", VAES)
def test_with_no_kernel_the_reference_gives_the_librarys_bits(name):
    build, latent_shape, _ = VAES[name]
    vae, z = build().eval(), torch.randn(latent_shape)
    with planted():
        ours = optimized(vae)
        assert torch.equal(ours.decode(z).sample, vae.decode(z).sample)
        assert calls(ours) == {"reference": 1}


def test_stock_takes_other_latents_and_a_kernel_may_call_the_vae_itself():
    def by_halves(call):
        first, second = call.latents.split(1)
        return torch.cat([call.stock(first), call.vae.decode(second).sample])

    vae, z = models.image_vae(), torch.randn(2, 4, 6, 5)
    kernels, sizes = vae_kernels(by_halves)
    with planted(*kernels) as selector:
        for ours in (optimized(vae), optimized(vae, vae_tiling=True)):
            assert error(ours.decode(z).sample, vae.decode(z).sample) < 1e-5
        assert (len(sizes), selector.retired()) == (2, {})


@pytest.mark.parametrize(
    ("function", "fault"),
    [(lambda call: 1.01 * call.stock(), "differed"), (lambda call: 1 / 0, "raised")],
)
def test_a_faulty_kernel_is_retired_on_first_use(function, fault):
    vae, z = models.image_vae(), torch.randn(1, 4, 6, 5)
    with planted(*vae_kernels(function)[0]) as selector:
        ours = optimized(vae)
        assert torch.equal(ours.decode(z).sample, vae.decode(z).sample)
        assert fault in selector.retired()["whole"]
        assert f"whole refused: on first use it {fault}" in explain(ours)


def test_a_kernel_declines_by_class_feature_and_hook():
    def declines(problem):
        return "it is not for tiny ones" if problem.shape.vae_class == "AutoencoderTiny" else None

    kernels, sizes = vae_kernels(features=(), declines=declines)
    with planted(*kernels):
        tiny, video, hooked = map(
            optimized, (tiny_autoencoder(), models.video_vae(), models.image_vae())
        )
        hooked.decoder.conv_in.register_forward_hook(lambda *_: None)
        for vae, shape, reason in (
            (tiny, (1, 4, 2, 2), "it is not for tiny ones"),
            (video, (1, 16, 1, 2, 2), "it does not support video"),
            (hooked, (1, 4, 2, 2), "it does not support hooks"),
        ):
            vae.decode(torch.randn(shape))
            assert f"whole refused: {reason}" in explain(vae)
    assert not sizes


def test_other_arguments_arrive_as_conditioning():
    vae = diffusers.AutoencoderKLTemporalDecoder(block_out_channels=(32,)).eval()
    z, seen = torch.randn(2, 4, 3, 3), []
    kernels, _ = vae_kernels(lambda call: seen.append(call.conditioning) or call.stock())
    with planted(*kernels):
        ours = optimized(vae).decode(z, num_frames=2).sample
    assert error(ours, vae.decode(z, num_frames=2).sample) < 1e-5
    assert seen[0]["num_frames"] == 2


def test_an_infinite_pixel_from_a_kernel_cannot_be_clamped_away():
    kernels, _ = vae_kernels(lambda call: call.stock().fill_(torch.inf), proven=True)
    with planted(*kernels):
        assert optimized(models.image_vae()).decode(torch.randn(1, 4, 2, 2)).sample.isnan().all()


def test_a_given_tile_size_sends_each_tile_to_the_kernel():
    vae, z, x = models.image_vae(), torch.randn(1, 4, 14, 8), torch.randn(1, 3, 56, 32)
    blended = copy.deepcopy(vae)
    for network in (blended.encoder, blended.decoder):  # Hooked networks run in the same tiles.
        network.register_forward_hook(lambda *_: None)
    kernels, sizes = vae_kernels()
    with planted(*kernels):
        ours = optimized(vae, vae_tiling={"tile": 32})
        blended = optimize(blended, platform="reference", vae_tiling={"tile": 32})
        assert error(ours.decode(z).sample, blended.decode(z).sample) < 1e-5
        assert error(encoded(ours, x), encoded(blended, x)) < 1e-5
        assert sizes == [(8, 8), (8, 8), (32, 32), (32, 32)]
        uneven = torch.randn(1, 3, 58, 33)
        assert encoded(ours, uneven).shape == encoded(vae, uneven).shape
        assert "in tiles of 32, blended, since a kernel takes each tile whole" in explain(ours)


@pytest.mark.parametrize("name", ["image", "no inner methods"])
def test_diffusers_own_tiles_each_go_to_the_kernel(name):
    vae = VAES[name][0]()
    vae.enable_tiling()
    vae.tile_latent_min_size, vae.tile_sample_min_size = 16, 64 if name == "image" else 128
    z = torch.randn(1, 4, 24, 16)
    x = vae.decode(z).sample
    kernels, sizes = vae_kernels()
    with planted(*kernels) as selector:
        ours = optimized(vae)
        assert error(ours.decode(z).sample, x) < 1e-5
        assert (len(sizes), sizes[0]) == (4, (16, 16))
        assert error(encoded(ours, x), encoded(vae, x)) < 1e-5
        assert (len(sizes), selector.retired()) == (8, {})
    assert not vars(ours).keys() & {"encoder", "decoder", "quant_conv", "tiled_decode"}


def test_own_tiles_that_carry_frames_pass_the_kernel_over_only_when_they_are_cut():
    vae, z = models.video_vae(), torch.randn(1, 16, 2, 5, 2)
    vae.enable_tiling(32, 32, 24, 24)
    with planted(*vae_kernels()[0]):
        ours = optimized(vae)
        assert torch.equal(ours.decode(z).sample, vae.decode(z).sample)
        assert "whole refused: this VAE runs its network in pieces" in explain(ours)
        ours.decode(z[..., :4, :])
        assert calls(ours) == {"reference": 1, "whole": 1}


@pytest.mark.parametrize("tiles", [False, True])
def test_first_use_does_not_disturb_a_vae_whose_layers_remember_frames(tiles):
    sizes = {"latent_channels": 4, "block_out_channels": (8,) * 4, "layers_per_block": 1}
    vae = diffusers.AutoencoderKLMagvit(**sizes, norm_num_groups=2).eval()
    if tiles:
        vae.enable_tiling(32, 32, None, 24, 24)
    x = torch.randn(1, 3, 5, 48, 16)
    moments = encoded(vae, x)
    with planted(*vae_kernels()[0]) as selector:
        ours = optimized(vae)
        assert error(encoded(ours, x), moments) < 1e-5
        assert error(ours.decode(moments[:, :4]).sample, vae.decode(moments[:, :4]).sample) < 1e-5
        assert calls(ours) == {"reference" if tiles else "whole": 1}
        assert not selector.retired()


def test_a_vae_that_was_trained_on_tiles_gives_the_kernel_each_tile_of_each_clip():
    vae, z = token_models.h3_vae()[0], torch.randn(1, 24, 12, 17, 2)
    kernels, sizes = vae_kernels()
    with planted(*kernels):
        ours = optimized(vae, vae_tiling=True)
        streamed = torch.cat(list(tiling_of(ours).frames(z)), dim=2)
    assert error(streamed, vae.decode(z).sample) < 1e-5
    assert sizes == [(16, 2)] * 4


@pytest.mark.parametrize(
    ("name", "tiling", "shape", "reason"),
    [
        ("image", True, (1, 4, 24, 9), "the sample does not fit in memory whole, and exact bands"),
        ("wan", {"tile": 16}, (1, 16, 2, 4, 2), "this VAE's tiles are exact"),
    ],
)
def test_exact_tiling_is_never_given_up_for_a_kernel(name, tiling, shape, reason):
    vae, z = VAES[name][0](), torch.randn(shape)
    kernels, sizes = vae_kernels()
    with planted(*kernels):
        ours = optimized(vae, vae_tiling=tiling)
        tiling_of(ours).set_room(NO_ROOM)
        assert error(ours.decode(z).sample, vae.decode(z).sample) < 2e-5
        assert f"reference: 1 call\n      whole refused: {reason}" in explain(ours)
    assert not sizes


def test_a_video_goes_to_the_kernel_whole_if_it_fits_and_is_streamed_if_not():
    vae, z = models.video_vae(), torch.randn(1, 16, 3, 2, 2)
    with planted(*vae_kernels()[0]):
        ours = optimized(vae, vae_tiling=True)
        for room in (None, NO_ROOM):
            tiling_of(ours).set_room(room)
            chunks = list(tiling_of(ours).frames(z))
            assert error(torch.cat(chunks, dim=2), vae.decode(z).sample) < 1e-5
        assert calls(ours) == {"whole": 1, "reference": 1}
        assert "whole refused: the video does not fit in memory whole" in explain(ours)


def test_a_method_that_its_user_replaced_is_kept_and_reported():
    vae = models.image_vae()
    vae._decode = lambda z: diffusers.models.autoencoders.vae.DecoderOutput(sample=z)
    with planted(*vae_kernels()[0]):
        z = torch.randn(1, 4, 2, 2)
        assert optimize(vae, platform="planted").decode(z).sample is z
        assert "had already replaced the VAE's `_decode`" in explain(vae)


def test_an_optimized_vae_pickles_and_compiles_as_one_graph():
    vae, z = tiny_autoencoder(), torch.randn(1, 4, 2, 2)
    for model in (vae, models.image_vae()):
        ours = pickle.loads(pickle.dumps(optimize(copy.deepcopy(model), platform="reference")))
        assert torch.equal(ours.decode(z).sample, model.decode(z).sample)
        assert calls(ours) == {"reference": 1}
        compiled = torch.compile(ours.decode, backend="eager", fullgraph=True)
        assert error(compiled(z, return_dict=False)[0], model.decode(z).sample) < 1e-5


@pytest.mark.parametrize("settings", [{}, {"enable_cpu_offload": True}])
def test_omni_generates_through_the_kernel(checkpoint, settings):
    folder, options = checkpoint("stable_diffusion"), {"seed": 0, "num_inference_steps": 1}
    kernels, _ = vae_kernels(lambda call: torch.ones_like(call.stock()), proven=True)
    with planted(*kernels), Omni(folder, platform="planted", **settings) as omni:
        (result,) = omni.generate("a", **options)
        assert "whole: 1 call" in explain(omni)
    assert np.asarray(result.images[0]).min() == 255


def test_the_plan_names_the_kernel_or_says_why_it_is_passed_over():
    with torch.device("meta"):
        shapes = PipelineShapes(None, {"vae": models.image_vae()})
    work = RequestSize(width=512, height=512)

    def route(selector, tiling, room):
        arguments = shapes, resolve({"vae_tiling": tiling}), work, room
        method = vae_memory.decode_method(*arguments, selector.platform, 1, 4)
        return vae_memory.decode_route(*arguments, method, selector)

    with planted(*vae_kernels()[0]) as selector:
        assert route(selector, True, replace(NO_ROOM, usable=2**40)).kernel == "whole"
        assert route(selector, 128, NO_ROOM).kernel == "whole"
        in_bands = route(selector, True, NO_ROOM)
    assert in_bands.kernel == "reference"
    assert "exact bands" in dict(in_bands.refusals)["whole"]


@pytest.mark.parametrize(
    ("build", "work", "latent_shape"),
    [
        (models.image_vae, RequestSize(width=20, height=24), (1, 4, 6, 5)),
        (models.video_vae, RequestSize(width=16, height=24, frames=5), (1, 16, 2, 3, 2)),
        (audio_vae, RequestSize(width=24, height=1), (1, 4, 24)),
        (
            lambda: token_models.h3_vae()[0],
            RequestSize(width=32, height=272, frames=45),
            (1, 24, 12, 17, 2),
        ),
    ],
    ids=["image", "video", "audio", "trained tiles"],
)
def test_the_plan_offers_a_kernel_the_problem_that_a_run_does(build, work, latent_shape):
    vae, problems = build().eval(), []
    kernels, _ = vae_kernels(declines=problems.append, proven=True)
    arguments = (
        PipelineShapes(None, {"vae": vae}),
        resolve({}),
        work,
        replace(NO_ROOM, usable=2**40),
    )
    with planted(*kernels) as selector:
        method = vae_memory.decode_method(*arguments, selector.platform, 1, 4)
        vae_memory.decode_route(*arguments, method, selector)
        selector.choose.cache_clear()
        optimized(vae).decode(torch.randn(latent_shape))
    planned, run = problems
    assert planned == run


def test_a_stage_applies_vae_calls_of_its_own():
    kernels, sizes = vae_kernels()
    with planted(*kernels) as selector:
        vae, z = optimized(models.image_vae()), torch.randn(1, 4, 3, 2)
        x = selector.apply(VaeDecode(vae=vae, latents=z, stock=lambda z: vae.decode(z).sample))
        selector.apply(VaeEncode(vae=vae, pixels=x, stock=lambda x: encoded(vae, x)))
    assert sizes == [(3, 2), (12, 8)]
    assert {(r.operator, r.kernel): n for r, n in selector.direct_routes.items()} == {
        ("vae_decode", "whole"): 1,
        ("vae_encode", "whole"): 1,
    }
