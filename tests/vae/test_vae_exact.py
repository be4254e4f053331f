"""Free memory decides where a VAE's activations live, and never what the result is."""

import copy
import json
import os
import resource
import stat
import warnings
from contextlib import closing, contextmanager
from dataclasses import replace

import diffusers
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from omni_core import Omni, explain, optimize
from omni_core.api import OmniError
from omni_core.cli import main
from omni_core.config.settings import resolve
from omni_core.integrations.explain import kernel_calls
from omni_core.mesh.rank_group import RankGroup
from omni_core.planning.planner import Planner
from omni_core.vae import adapters
from omni_core.vae.band_plan import plan_bands
from omni_core.vae.bands import BandKernels, BandRunner
from omni_core.vae.method import VaeMemory
from omni_core.vae.passes import passes_of
from omni_core.vae.router import is_router_method
from omni_core.vae.storage import ActivationFormat, Storage
from omni_core.vae.tiled import tiling_of
from omni_core.weights.offload.structure import declared_strategies
from support import error, models, python
from support.device import Device, device

GIB, MIB = 2**30, 2**20
ONE_STEP = {"seed": 0, "num_inference_steps": 1, "guidance_scale": 1}


def cramped(vae, room=0, **settings):
    """A copy that has so little room that every activation leaves the device."""
    vae = optimize(copy.deepcopy(vae), vae_tiling=True, **settings)
    tiling_of(vae).set_room(VaeMemory(usable=room, reserve=0))
    return vae


def encoded(vae, x):
    return vae.encode(x).latent_dist.parameters


def levels(first, second):
    return np.abs(np.asarray(first, np.int16) - np.asarray(second, np.int16)).max()


def save_pipeline(vae, folder):
    """Its denoiser is cheap at any size, so that the VAE decides the time and the memory."""
    pipeline = models.stable_diffusion_pipeline()
    pipeline.vae = vae
    pipeline.unet = diffusers.UNet2DConditionModel(
        sample_size=80,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        mid_block_type=None,
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=32,
        norm_num_groups=4,
    )
    pipeline.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32, 32, 16, 16),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=8,
    )
    return save_pipeline(models.shaken(vae), tmp_path_factory.mktemp("narrow"))


def test_768_pixels_in_400_mib_are_those_made_in_4_gib(narrow, tmp_path):
    source = """
import json, pathlib, psutil
from omni_core import Omni, explain
from omni_core.bench.worker import peak_memory
omni = Omni({folder!r}, max_memory={memory!r})
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = psutil.Process().memory_info().rss
(result,) = omni.generate("a", width=768, height=768, **{options})
result.images[0].save({file!r})
print(json.dumps([peak_memory() - before, explain(omni), len(result.notices)]))
"""

    def generate(memory):
        file = str(tmp_path / f"{memory}.bmp")
        script = source.format(folder=str(narrow), memory=memory, options=ONE_STEP, file=file)
        figures = json.loads(python(script))
        with Image.open(file) as image:
            return np.array(image), *figures

    whole, whole_peak, whole_report, _ = generate("4GiB")
    ours, peak, report, notices = generate("400MiB")
    assert levels(ours, whole) <= 1
    assert whole.std() > 20
    assert "vae: decoded whole" in whole_report
    assert "vae: decoded exactly in bands" in report
    assert "with activations on the disk" in report
    assert not notices
    assert peak < min(400 * MIB, 0.8 * whole_peak)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("room", [0, 3 * MIB])
def test_bands_equal_the_whole_at_sizes_that_divide_by_nothing(platform, room):
    vae, z, x = models.image_vae(), torch.randn(2, 4, 29, 23) + 1, torch.randn(1, 3, 119, 93)
    ours = cramped(vae, room, platform=platform)
    decoded = ours.decode(z).sample
    assert decoded.is_contiguous()
    assert error(decoded, vae.decode(z).sample) < 2e-5
    assert error(encoded(ours, x), encoded(vae, x)) < 2e-5
    assert tiling_of(ours).describe().count("exactly in bands") == 2
    fused = {"cpu.convolution", "cpu.attention"}
    assert (fused <= kernel_calls(ours).keys()) == (platform == "cpu")


def test_attention_sees_every_pixel_however_large_the_picture(monkeypatch):
    monkeypatch.setattr(adapters, "_MAX_ATTENDED", 100)
    vae, z = models.image_vae(), torch.randn(1, 4, 24, 24)
    assert error(cramped(vae).decode(z).sample, vae.decode(z).sample) < 2e-5


def test_real_stable_diffusion_weights():
    vae = optimize(diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse"))
    z = 4 * torch.randn(1, 4, 14, 4)
    whole = vae.decode(z).sample
    tiling_of(optimize(vae, vae_tiling=True)).set_room(VaeMemory(usable=0, reserve=0))
    assert 127.5 * (vae.decode(z).sample - whole).abs().max() < 0.1
    assert "exactly in bands" in explain(vae)


def test_flux2s_vae_has_exact_tiles_too():
    vae = models.shaken(
        diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=4)
    )
    z = torch.randn(1, 32, 12, 5)
    ours = cramped(vae)
    assert error(ours.decode(z).sample, vae.decode(z).sample) < 2e-5
    assert "exactly in bands" in explain(ours)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
def test_half_precision_rounds_no_worse_in_bands(dtype):
    vae, z = models.image_vae(), torch.randn(1, 4, 20, 8)
    truth = vae.decode(z).sample
    if dtype != "autocast":
        vae, z = vae.to(dtype), z.to(dtype)
    banded = cramped(vae)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        whole, ours = vae.decode(z).sample, banded.decode(z).sample
    assert "exactly in bands" in explain(banded)
    assert ours.dtype == whole.dtype
    assert error(ours, truth) < 1.25 * error(whole, truth)


def test_an_offloaded_vae_on_a_device_keeps_its_activations_on_the_host(checkpoint):
    folder, z = checkpoint("stable_diffusion"), torch.randn(1, 4, 24, 24)
    expected = diffusers.AutoencoderKL.from_pretrained(folder / "vae").decode(z).sample
    settings = {"platform": "device", "enable_cpu_offload": True, "vae_tiling": True}
    with device() as platform, Omni(folder, **settings) as omni:
        vae = omni._stage.pipeline.vae
        assert not platform.holds(vae)
        tiling_of(vae).set_room(VaeMemory(usable=0, reserve=0))
        assert error(vae.decode(z).sample, expected) < 2e-5
        assert tiling_of(vae).describe().endswith("with activations on the host (1x)")


def test_hooked_layers_are_still_called_and_still_exact():
    vae, z = models.image_vae(), torch.randn(1, 4, 24, 9)
    block = vae.decoder.up_blocks[1].resnets[0]
    for layer in (block.norm1, block.conv1, block.conv_shortcut, block.nonlinearity):
        layer.register_forward_hook(lambda _, args, output: 1.5 * output + 0.1)
    ours = cramped(vae)
    assert error(ours.decode(z).sample, vae.decode(z).sample) < 2e-5
    assert "exactly in bands" in explain(ours)


@pytest.mark.parametrize("part", ["", "up_blocks.0.resnets.0"])
def test_a_hooked_network_or_block_is_approximated_last_and_says_so(part):
    vae, z = models.image_vae(), torch.randn(1, 4, 96, 96)
    vae.decoder.mid_block.attentions[0] = None  # For speed.
    vae.decoder.get_submodule(part).register_forward_hook(lambda _, args, output: 2 * output)
    ours = cramped(vae)
    with pytest.warns(RuntimeWarning, match="hooked or modified, and so has only approximate"):
        ours.decode(z)
    assert "decoded approximately in tiles of 128" in explain(ours)
    tiling_of(ours).set_room(VaeMemory(usable=0, reserve=GIB))
    assert error(ours.decode(z).sample, vae.decode(z).sample) < 2e-5


def test_gradients_are_those_of_the_whole():
    vae, z = models.image_vae(), torch.randn(1, 4, 24, 9, requires_grad=True)
    with torch.enable_grad():
        ours, whole = (
            torch.autograd.grad(model.decode(z).sample.square().sum(), z)[0]
            for model in (cramped(vae), vae)
        )
    assert error(ours, whole) < 1e-4


def files_in(folder):
    """The paths in /proc of this process's open files there, named or not."""
    paths = (entry.path for entry in list(os.scandir("/proc/self/fd")))
    return [path for path in paths if os.path.realpath(path).startswith(str(folder))]


def test_activations_on_disk_have_no_name_and_only_their_owners_permissions(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    vae, seen = cramped(models.image_vae()), set()

    def look(*_):
        for status in map(os.stat, files_in(tmp_path)):
            seen.add((stat.S_IMODE(status.st_mode), status.st_nlink))

    vae.decoder.conv_out.register_forward_hook(look)
    vae.decode(torch.randn(1, 4, 24, 9))
    assert seen == {(0o600, 0)}  # With no link, a file goes when its process does, however it ends.
    assert not files_in(tmp_path)
    assert not any(str(tmp_path) in mapping.path for mapping in psutil.Process().memory_maps())


@contextmanager
def room_on_disk(size):
    """The system then refuses a write past that size, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_up_is_a_clear_error_and_is_given_back(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    vae, z = models.image_vae(), torch.randn(1, 4, 24, 24)
    ours = cramped(vae)
    message = f"temporary file in {tmp_path} .*Free some disk space, or set TMPDIR"
    with pytest.raises(OmniError, match=message) as caught, room_on_disk(300_000):
        ours.decode(z)
    assert caught.tb is not None
    assert not files_in(tmp_path)
    assert error(ours.decode(z).sample, vae.decode(z).sample) < 2e-5


def test_activations_wait_in_the_fastest_place_that_has_room():
    format = ActivationFormat((4, 4, 4), torch.float32, torch.device("cpu"))
    with closing(Storage(device_bytes=300, host_bytes=300)) as storage:
        stores = [storage.allocate(format) for _ in range(3)]
        assert [store.place for store in stores] == ["device", "host", "disk"]
        storage.release(stores[0])
        assert storage.allocate(format) is stores[0]


@pytest.fixture(scope="module")
def tiny_autoencoder(tmp_path_factory):
    """A pipeline whose VAE has only diffusers' own tiles. Its default size is 640x640."""
    torch.manual_seed(0)
    widths = {f"{part}_block_out_channels": (4,) * 4 for part in ("encoder", "decoder")}
    depths = {f"num_{part}_blocks": (1,) * 4 for part in ("encoder", "decoder")}
    vae = models.shaken(diffusers.AutoencoderTiny(**widths, **depths))
    return save_pipeline(vae, tmp_path_factory.mktemp("tiny-autoencoder"))


def test_approximate_tiles_come_after_offload():
    with torch.device("meta"):
        components = {"unet": diffusers.UNet2DConditionModel(), "vae": diffusers.AutoencoderTiny()}

    def plan(gib):
        arguments = (
            diffusers.StableDiffusionPipeline,
            components,
            resolve({"offload": "auto"}),
            Device(0),
        )
        planner = Planner(*arguments, gib * GIB, declared=declared_strategies(None, {}))
        return planner.for_request({"width": 1024, "height": 1024}, 1)

    assert (plan(12).offload.mode, plan(12).tile) == ("none", None)
    assert plan(5.5).offload.mode != "none"
    assert plan(5.5).tile is None
    assert plan(2.4).vae_method.is_approximate


def test_a_result_in_approximate_tiles_says_so_and_the_next_is_exact(tiny_autoencoder):
    with Omni(tiny_autoencoder, max_memory="1GiB") as omni:
        (large,) = omni.generate("a", n=2, **ONE_STEP)
        assert [notice.code for notice in large.notices] == ["approximate_tiles"]
        assert "AutoencoderTiny has only approximate tiles" in large.notices[0].message
        assert "vae: decoded approximately in its own tiles (2x)" in explain(omni)
        (small,) = omni.generate("a", width=528, height=528, **ONE_STEP)
        assert not small.notices
        assert "approximately in its own tiles (2x)" in explain(omni)
    with Omni(tiny_autoencoder, vae_tiling=True) as omni:
        assert not omni.generate("a", **ONE_STEP)[0].notices, "these tiles were asked for"


def test_optimize_warns_of_approximate_tiles_only_for_the_calls_that_use_them(
    tiny_autoencoder, monkeypatch
):
    monkeypatch.setenv("OMNI_MAX_MEMORY", "1GiB")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny_autoencoder)
    fitting = torch.randn(2, 4, 66, 66)
    whole = pipeline.vae.decode(fitting).sample
    optimize(pipeline, offload="auto")
    with pytest.warns(RuntimeWarning, match="only approximate tiles"):
        pipeline("a", num_inference_steps=1, guidance_scale=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert error(pipeline.vae.decode(fitting).sample, whole) < 1e-5
    assert "decoded one by one whole (1x)" in explain(pipeline)
    optimize(pipeline, vae_tiling=False)
    assert "_tiled_decode" not in vars(pipeline.vae)
    assert all(map(is_router_method, (pipeline.vae.decode, pipeline.vae.encode)))


def test_the_plan_says_whether_tiles_are_exact(narrow, tiny_autoencoder, capsys):
    def plan(folder, *flags):
        assert main(["plan", str(folder), "--size", "768x768", *flags]) == 0
        return capsys.readouterr().out

    assert "decodes exactly in bands" in plan(narrow, "--max-memory", "400MiB")
    assert "decodes approximately in tiles of 256" in plan(narrow, "--vae-tiling", "256")
    assert "decodes approximately in tiles" in plan(tiny_autoencoder, "--max-memory", "1GiB")
    (stage,) = json.loads(plan(tiny_autoencoder, "--max-memory", "1GiB", "--json"))["stages"]
    assert stage["vae_tiles_approximate"] is True


def test_a_step_cache_never_decides_for_a_batch_that_memory_sized(checkpoint):
    with Omni(checkpoint("flux"), offload="auto", cache="first_block_cache") as omni:
        batches = set()
        vae = omni._stage.pipeline.vae
        vae.decoder.conv_in.register_forward_pre_hook(lambda _, args: batches.add(len(args[0])))
        omni.generate("a", n=2, width=32, height=32, max_sequence_length=8, **ONE_STEP)
    assert batches == {1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_an_accelerators_statistics_and_split_queries_give_the_same_picture(monkeypatch, dtype):
    torch.manual_seed(0)
    vae = models.image_vae().to(dtype)
    latents = torch.randn(1, vae.config.latent_channels, 14, 24, dtype=dtype)
    expected, chain = vae.decode(latents).sample, adapters.adapter_of(vae).chain(True)
    plan = plan_bands(passes_of(vae, chain), (14, 24), dtype.itemsize, 0, ranks=1, on_cpu=False)
    queries = []

    class CountingKernels(BandKernels):
        def attend(self, block, query, key, value):
            queries.append(query.shape[1])
            return super().attend(block, query, key, value)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with closing(Storage(device_bytes=0, host_bytes=GIB)) as storage:
        runner = BandRunner(replace(plan, working_bytes=0), CountingKernels(), storage, RankGroup())
        made = runner.run(latents, chain)
    monkeypatch.undo()
    assert queries == [64, 64, 16, 64, 64, 16, 48]  # Bands of 6, 6 and 2 rows.
    assert error(made, expected) < (2e-5 if dtype == torch.float32 else 0.05)
