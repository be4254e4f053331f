"""Offload, LoRA, tiling, step caches and compile, in every combination and through `Omni`."""

import copy
import pickle
from functools import cache
from itertools import product

import diffusers
import numpy as np
import pytest
import torch

from omni_core import Omni, explain, optimize
from omni_core.api import InputError, Progress
from omni_core.integrations.routing import components
from omni_core.stages.diffusion.frames import FramesOnDisk
from omni_core.weights.offload.weight import Weight
from support import error, models, token_models
from support.device import device
from support.loras import save_lora

pytestmark = pytest.mark.filterwarnings("ignore")

CACHE = {"backend": "first_block_cache", "threshold": 0.4}
OPTIONS = {"width": 32, "height": 32, "num_inference_steps": 4}
REQUESTS = {
    "wan22": OPTIONS | {"num_frames": 5, "max_sequence_length": 8},
    "flux": OPTIONS | {"max_sequence_length": 8},
    "stable_diffusion": OPTIONS,
}
each_strategy = pytest.mark.parametrize("offload", ["none", "module", "layer"])


def denoisers(pipeline):
    return [
        m for name, m in components(pipeline).items() if name == "unet" or "transformer" in name
    ]


@pytest.fixture(scope="module")
def load(checkpoint):
    @cache
    def once(name):
        return diffusers.DiffusionPipeline.from_pretrained(checkpoint(name))

    def fresh(name):
        pipeline = copy.deepcopy(once(name))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    return fresh


@pytest.fixture(scope="module")
def adapter(load, tmp_path_factory):
    """A file, and the change that it stands for."""

    @cache
    def save(name, seed=0):
        path = tmp_path_factory.mktemp("lora") / f"{seed}.safetensors"
        wanted = ("unet", "transformer", "text_encoder")
        parts = {key: m for key, m in components(load(name)).items() if key in wanted}
        return path, save_lora(path, parts, seed)

    return save


def add(pipeline, deltas, scale=1.0):
    for name, by_parameter in deltas.items():
        for key, delta in by_parameter.items():
            getattr(pipeline, name).get_parameter(key).add_(scale * delta)
    return pipeline


def call(pipeline, name, output_type="pt"):
    generator = torch.Generator().manual_seed(3)
    return pipeline(prompt="a cat", generator=generator, output_type=output_type, **REQUESTS[name])[
        0
    ]


@pytest.fixture(scope="module")
def plain(load, adapter):
    """Stock diffusers, with the adapter added to its weights and its own cache."""

    @cache
    def result(name, lora, cached):
        pipeline = add(load(name), adapter(name)[1] if lora else {})
        for model in denoisers(pipeline) if cached else ():
            model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=CACHE["threshold"]))
        return call(pipeline, name)

    return result


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.compile)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("name", REQUESTS)
def test_every_combination_equals_the_plain_run_or_is_refused(load, adapter, plain, name, compiled):
    for offload, lora, tiling, cached in product(["none", "module", "layer"], *[[False, True]] * 3):
        combination = f"{offload=} {lora=} {tiling=} {cached=}"
        pipeline = load(name)
        features = {
            "offload": offload,
            "lora": lora and adapter(name)[0],
            "vae_tiling": tiling and {"tile": 16},
            "cache": cached and CACHE,
        }
        if cached and name == "stable_diffusion":
            with pytest.raises(InputError, match=r"first_block_cache.*UNet2DConditionModel"):
                optimize(pipeline, **features)
            continue
        optimize(pipeline, **features)
        for model in denoisers(pipeline) if compiled else ():
            model.compile_repeated_blocks(backend="eager", fullgraph=not cached)
        with torch._dynamo.config.patch(recompile_limit=64):
            output = call(pipeline, name)
        # GroupNorm VAEs are close in tiles, and the others exact.
        limit = 0.02 if tiling and name != "wan22" else 1e-4
        assert error(output, plain(name, lora, cached)) < limit, combination
        report = explain(pipeline)
        assert (f"{offload} offload" in report) == (offload != "none"), combination
        assert ("in tiles of 16" in report) == tiling, combination
        assert ("first_block_cache: reused" in report and "in 0 of" not in report) == cached
    assert error(plain(name, True, False), plain(name, False, False)) > 1e-3


def pixels(result):
    return np.array(list(result.video.frames) if result.videos else result.images, dtype=int)


def assert_like_stock(result, pipeline, name):
    expected = np.array(call(pipeline, name, "np")).squeeze() * 255
    assert np.abs(pixels(result).squeeze() - expected).max() < 0.6


def generate(omni, name, **options):
    return omni.generate("a cat", seed=3, **REQUESTS[name] | options)[0]


@pytest.mark.parametrize("platform", ["cpu", "device"])
@each_strategy
def test_adapters_are_stacked_scaled_and_switched_for_each_request(
    checkpoint, load, adapter, offload, platform
):
    name = "wan22"
    (a, first), (b, second) = adapter(name), adapter(name, 1)
    with device(), Omni(checkpoint(name), platform=platform, offload=offload, lora=a) as omni:
        default = generate(omni, name)
        assert_like_stock(default, add(load(name), first), name)
        stack = [{"path": a, "scale": 0.5}, {"path": b, "scale": -1, "name": "second"}]
        both = add(add(load(name), first, 0.5), second, -1)
        assert_like_stock(generate(omni, name, lora=stack), both, name)
        assert "at 0.5, second at -1" in explain(omni)
        assert_like_stock(generate(omni, name, lora=[]), load(name), name)
        assert (pixels(generate(omni, name)) == pixels(default)).all()


def state(omni):
    parts = components(omni).values()
    return torch.cat([x.flatten() for part in parts for x in part.state_dict().values()])


@each_strategy
def test_a_failure_leaves_the_weights_as_they_were(
    checkpoint, adapter, tmp_path, monkeypatch, offload
):
    name = "flux"
    a, b = adapter(name)[0], adapter(name, 1)[0]
    with Omni(checkpoint(name), offload=offload, lora=a, cache=CACHE) as omni:
        expected, before = pixels(generate(omni, name)), state(omni)

        (corrupt := tmp_path / "cut.safetensors").write_bytes(b.read_bytes()[:-100])
        with pytest.raises(InputError, match=r"cut\.safetensors"):
            generate(omni, name, lora=[b, corrupt])
        assert torch.equal(state(omni), before)

        stream = omni.stream("a cat", lora=b, **REQUESTS[name] | {"num_inference_steps": 900})
        assert next(chunk for chunk in stream if isinstance(chunk, Progress) and chunk.step == 2)
        stream.close()
        assert torch.equal(state(omni), before)

        stock, calls = Weight.edited, iter(range(10**6))

        def fails_midway(weight, copy):
            if next(calls) == 20:
                raise MemoryError
            return stock(weight, copy)

        monkeypatch.setattr(Weight, "edited", fails_midway)
        with pytest.raises(MemoryError):
            generate(omni, name, lora=b)
        assert torch.equal(state(omni), before)
        assert (pixels(generate(omni, name)) == expected).all()


def test_a_size_too_large_for_the_device_is_bad_input_and_still_torchs_error(checkpoint):
    def overflow(*_):
        raise torch.OutOfMemoryError("no room")

    with Omni(checkpoint("flux")) as omni:
        omni._stages[0].pipeline.transformer.register_forward_pre_hook(overflow)
        with pytest.raises(torch.OutOfMemoryError, match="`width`") as caught:
            generate(omni, "flux")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), InputError)


@each_strategy
def test_a_cached_request_after_one_of_another_size_equals_a_fresh_one(checkpoint, offload):
    settings = {"offload": offload, "cache_backend": "sea_cache", "cache_config": {"threshold": 2}}
    with device():
        used, fresh = (Omni(checkpoint("wan22"), platform="device", **settings) for _ in "ab")
        generate(used, "wan22")
        wide = [generate(omni, "wan22", width=48, num_inference_steps=8) for omni in (used, fresh)]
        assert (pixels(wide[0]) == pixels(wide[1])).all()
        assert "in 0 of" not in explain(fresh)


@pytest.mark.parametrize("name", REQUESTS)
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.bfloat16, "float32"), (torch.float16, "float32"), (torch.float32, "bfloat16")],
    ids=str,
)
def test_a_checkpoint_in_another_dtype_is_cast_block_by_block(checkpoint, name, stored, dtype):
    folder = checkpoint(name, stored)
    with Omni(folder, dtype=dtype) as loaded:
        expected, weights = pixels(generate(loaded, name)), state(loaded)
    for offload in ("none", "layer"):
        with Omni(folder, dtype=dtype, offload=offload) as omni:
            assert (pixels(generate(omni, name)) == expected).all()
            assert torch.equal(state(omni), weights)
            held = sum(
                p.untyped_storage().nbytes() == p.itemsize for p in denoisers(omni)[0].parameters()
            )
            assert (held > 10) == (offload == "layer")


@pytest.mark.parametrize("tiling", [True, {"tile": 16}], ids=str)
def test_video_is_decoded_and_written_frame_by_frame(checkpoint, load, tmp_path, tiling):
    import av

    with (
        device(),
        Omni(
            checkpoint("wan22"), platform="device", vae_tiling=tiling, enable_cpu_offload=True
        ) as omni,
    ):
        result = generate(omni, "wan22")
        assert "vae: decoded frame by frame" in explain(omni)
        assert "vae: module offload, 1 loads" in explain(omni)
    assert isinstance(result.video.frames, FramesOnDisk)
    assert_like_stock(result, load("wan22"), "wan22")
    assert copy.deepcopy(result.video.frames)[-2:] == result.video.frames[-2:]
    with av.open(str(*result.save(tmp_path / "a.mp4"))) as file:
        assert len(list(file.decode(video=0))) == 5


def test_a_pipeline_that_works_on_its_decoded_video_gets_all_of_it(checkpoint, load):
    with Omni(checkpoint("wan22"), vae_tiling=True) as omni:
        expected, stock = pixels(generate(omni, "wan22")), type(omni._stage.pipeline)

        class Mirrored(stock):
            def __call__(self, prompt, generator=None, output_type=None, num_frames=5):
                options = REQUESTS["wan22"] | {"generator": generator, "output_type": "latent"}
                latents = super().__call__(prompt, **options).frames
                mean, std = (torch.tensor(self.vae.config[f"latents_{k}"]) for k in ("mean", "std"))
                latents = latents * std.view(-1, 1, 1, 1) + mean.view(-1, 1, 1, 1)
                video = self.vae.decode(latents, return_dict=False)[0].flip(-1)
                frames = self.video_processor.postprocess_video(video, output_type=output_type)
                return diffusers.pipelines.wan.pipeline_output.WanPipelineOutput(frames)

        omni._stage.pipeline.__class__ = Mirrored
        (result,) = omni.generate("a cat", seed=3, num_frames=5)
    assert np.abs(pixels(result) - expected[:, :, ::-1]).max() <= 1


def test_an_adapter_follows_a_model_through_casts_and_notices_other_writes(tmp_path):
    model, run = token_models.wan()
    stock = copy.deepcopy(model)
    save_lora(path := tmp_path / "a.safetensors", {"transformer": model})
    with torch.autocast("cpu"):
        plain = run(optimize(model))
        assert error(run(optimize(model, lora=path)), plain) > 0.01
        assert torch.equal(run(optimize(model, lora=[])), plain)
    fused = copy.deepcopy(optimize(model, lora=path))
    assert torch.equal(run(fused), run(model))
    optimize(model.double(), lora=[])
    assert all(map(torch.equal, model.parameters(), stock.double().parameters()))
    optimize(model, lora=path).load_state_dict(models.wan_transformer().state_dict())
    with pytest.raises(InputError, match="written while a LoRA was fused"):
        optimize(model, lora=[])
