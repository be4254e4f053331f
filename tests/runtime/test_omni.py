"""`Omni`, on tiny checkpoints of real architectures, against diffusers itself."""

import wave
from concurrent.futures import ThreadPoolExecutor

import av
import diffusers
import numpy as np
import pytest
import torch
import tqdm
from PIL import Image

from omni_core import Omni, explain
from omni_core.api import Audio, InputError, OmniError, Picture, Progress, Video
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.settings import resolve
from omni_core.media.images import read_image
from omni_core.plugin import Default
from omni_core.runtime.result import Result

RED = Image.new("RGB", (8, 8), "red")
FAST = {"num_inference_steps": 2}


def generators(*seeds):
    return [torch.Generator("cpu").manual_seed(seed) for seed in seeds]


def assert_same_pictures(ours, theirs):
    assert np.abs(np.array(ours, dtype=int) - np.array(theirs, dtype=int)).max() <= 1


@pytest.fixture(scope="module")
def load(checkpoint):
    loaded = {}
    yield lambda name: loaded.get(name) or loaded.setdefault(name, Omni(checkpoint(name)))
    for omni in loaded.values():
        omni.close()


@pytest.fixture
def stock(checkpoint):
    return lambda name: diffusers.DiffusionPipeline.from_pretrained(checkpoint(name))


def test_each_sample_has_its_own_seed_in_any_batch(load, stock):
    omni, state = load("ddpm"), torch.get_rng_state()
    (result,) = omni.generate(n=18, seed=5, **FAST)
    assert torch.equal(torch.get_rng_state(), state)
    expected = stock("ddpm")(18, generators(*range(5, 23)), **FAST).images
    assert_same_pictures(result.images, expected)
    assert_same_pictures(load("ddpm").generate(seed=7, **FAST)[0].images, expected[2:3])


def test_a_drawn_seed_is_reported(load):
    (first,) = load("ddpm").generate(**FAST)
    assert first.images == load("ddpm").generate(seed=first.seed, **FAST)[0].images
    assert first.timings["total"] > 0


def test_a_scheduler_lasts_for_one_request(load, stock):
    pipeline = stock("ddpm")
    default = pipeline(1, generators(0), **FAST).images
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    swapped = pipeline(1, generators(0), **FAST).images
    assert_same_pictures(load("ddpm").generate(seed=0, scheduler="DDIM", **FAST)[0].images, swapped)
    assert_same_pictures(load("ddpm").generate(seed=0, **FAST)[0].images, default)


def test_text_to_image(load, stock):
    options = {"negative_prompt": "dog", "guidance_scale": 3, **FAST}
    prompts = ["a cat", "a red dog"]
    results = load("stable_diffusion").generate(
        prompts, n=2, seed=1, size="48x32", scheduler="euler", **options
    )
    pipeline = stock("stable_diffusion")
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    for prompt, result in zip(prompts, results, strict=True):
        expected = pipeline(
            prompt, 32, 48, num_images_per_prompt=2, generator=generators(1, 2), **options
        )
        assert_same_pictures(result.images, expected.images)


def test_image_to_image(load, stock, tmp_path):
    picture = Image.effect_noise((32, 32), 60).convert("RGB")
    picture.save(tmp_path / "in.png")
    options = {"strength": 0.5, "num_inference_steps": 4}
    (result,) = load("stable_diffusion").generate(
        "cat", input=tmp_path / "in.png", seed=1, **options
    )
    editor = diffusers.AutoPipelineForImage2Image.from_pipe(stock("stable_diffusion"))
    expected = editor("cat", picture, generator=generators(1)[0], **options)
    assert_same_pictures(result.images, expected.images)


def test_a_pipelines_own_required_argument(load, stock):
    (result,) = load("dit").generate(class_labels=[3], seed=1, **FAST)
    assert_same_pictures(
        result.images, stock("dit")([3], generator=generators(1)[0], **FAST).images
    )


def test_a_scheduler_is_seeded_even_if_the_pipeline_forgets(load):
    options = {"class_labels": 3, "seed": 1, "scheduler": "ddpm", "num_inference_steps": 4}
    assert load("dit").generate(**options)[0].images == load("dit").generate(**options)[0].images
    assert "cpu.attention" in explain(load("dit"))


def test_more_pictures_as_options(stock, tmp_path):
    parts = stock("stable_diffusion").components
    parts["controlnet"] = diffusers.ControlNetModel.from_unet(
        parts["unet"], conditioning_embedding_out_channels=(4, 8, 8)
    )
    pipeline = diffusers.StableDiffusionControlNetImg2ImgPipeline(**parts)
    pipeline.save_pretrained(tmp_path)
    picture = RED.resize((32, 32))
    picture.save(tmp_path / "edges.png")
    with Omni(tmp_path) as omni:
        with pytest.raises(InputError, match="control picture as the option `control_image`"):
            omni.generate("cat", input=picture)
        edges = str(tmp_path / "edges.png")
        (result,) = omni.generate("cat", input=picture, control_image=edges, seed=1, **FAST)
    expected = pipeline("cat", picture, picture, generator=generators(1)[0], **FAST)
    assert_same_pictures(result.images, expected.images)


def test_bfloat16_gives_way_only_as_a_platforms_default(checkpoint):
    with pytest.raises(InputError, match="cannot run in bfloat16"):
        Omni(checkpoint("ddpm"), dtype="bfloat16")
    default = resolve({}, {"dtype": Default("bfloat16", "it is fast")})
    assert Checkpoint(str(checkpoint("ddpm")), default).load().dtype == torch.float32
    with Omni(checkpoint("stable_diffusion"), dtype="bfloat16") as omni:
        assert omni.generate("cat", **FAST)[0].images[0].size == (32, 32)
        assert "the dtype is bfloat16" in explain(omni)


def test_video(load, stock, tmp_path):
    options = {"num_frames": 5, "width": 32, "height": 16, "max_sequence_length": 8, **FAST}
    (result,) = load("wan").generate("a cat", seed=3, fps=8, **options)
    expected = stock("wan")("a cat", generator=generators(3), output_type="pil", **options)
    assert_same_pictures(result.video.frames, expected.frames[0])
    (path,) = result.save(tmp_path / "clip.mp4")
    with av.open(path) as container:
        assert container.streams.video[0].average_rate == 8
        assert [(f.width, f.height) for f in container.decode(video=0)] == [(32, 16)] * 5


def test_sound(load, stock, tmp_path):
    (result,) = load("stable_audio").generate("a cat", seed=3, **FAST)
    expected = stock("stable_audio")("a cat", generator=generators(3)[0], **FAST).audios[0]
    np.testing.assert_allclose(result.audio.waveform, expected, atol=1e-4)
    with wave.open(str(result.save(tmp_path)[0])) as file:
        assert (file.getnchannels(), file.getframerate(), file.getnframes()) == (2, 8000, 256)


def test_a_stream_reports_steps_and_stops_when_closed(load):
    omni = load("ddpm")
    chunks = list(omni.stream(n=17, seed=0, **FAST))
    steps = [(chunk.step, chunk.total) for chunk in chunks if isinstance(chunk, Progress)]
    assert steps == [(0, 4), (1, 4), (2, 4), (2, 4), (3, 4), (4, 4)]
    assert [chunk.sample for chunk in chunks if isinstance(chunk, Picture)] == list(range(17))

    calls = []
    hook = omni._stage.pipeline.unet.register_forward_hook(lambda *_: calls.append(1))
    stream = omni.stream(num_inference_steps=1000)
    next(stream)
    stream.close()
    hook.remove()
    assert len(calls) < 1000
    assert omni.status()["stages"][0]["requests"] == 0
    assert len(omni.generate(**FAST)[0].images) == 1


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("ddpm", {"size": "64x64"}, "makes only 16x16"),
        ("ddpm", {"size": "big"}, "WIDTHxHEIGHT"),
        ("ddpm", {"size": "99999x8"}, "from 1 to 8192"),
        ("ddpm", {"prompt": "a cat"}, "takes no prompt"),
        ("ddpm", {"input": "cat.png"}, "takes no input"),
        ("ddpm", {"n": 0}, "`n` must be"),
        ("ddpm", {"seed": -1}, "`seed` must be"),
        ("ddpm", {"num_frames": 5}, "'num_frames'"),
        ("ddpm", {"inference_steps": 5}, "Did you mean 'num_inference_steps'"),
        ("ddpm", {"num_inference_steps": 1001}, "only 1000 timesteps"),
        ("ddpm", {"scheduler": "dim"}, "Did you mean 'ddim'"),
        ("ddpm", {"scheduler": "euler"}, "input scaled.*Choose from: ddim"),
        ("ddpm", {"scheduler": "pndm"}, "passes it generator"),
        ("ddpm", {"scheduler": "flow-euler"}, "another kind"),
        ("stable_diffusion", {}, "needs a prompt"),
        ("stable_diffusion", {"prompt": ["a", 3]}, "must be text"),
        ("stable_diffusion", {"prompt": "a", "size": "30x32"}, "cannot make a width of 30"),
        ("stable_diffusion", {"prompt": "a", "size": "36x32"}, "divisible by 8"),
        ("stable_diffusion", {"prompt": "a", "input": __file__}, "Could not read the picture"),
        ("wan", {"prompt": "a", "size": "24x32"}, "multiples of 16. Try 16 or 32"),
        ("wan", {"prompt": "a", "num_frames": 7}, "Try 5 or 9"),
        ("wan", {"prompt": "a", "scheduler": "ddim"}, "another kind"),
        ("dit", {}, "needs the option `class_labels`"),
        ("dit", {"class_labels": [1, 2]}, "one class label"),
        ("stable_diffusion", {"prompt": "a", "clip_skip": "two"}, "takes int.*not the text"),
        ("stable_diffusion", {"prompt": "a", "num_inference_steps": 1000}, "only 999"),
        (
            "stable_diffusion",
            {"prompt": "a", "negative_prompt": "b", "guidance_scale": 1},
            "no effect",
        ),
        ("stable_diffusion", {"prompt": "a", "input": RED, "num_inference_steps": 1}, "leave none"),
    ],
)
def test_bad_requests_are_refused_before_the_first_step(load, model, arguments, message):
    chunks = []
    with pytest.raises(InputError, match=message):
        chunks.extend(load(model).stream(**arguments))
    assert chunks == []


def test_a_nan_is_an_error_and_a_closed_omni_says_so(checkpoint):
    with Omni(checkpoint("ddpm")) as omni:
        omni._stage.pipeline.unet.conv_out.bias[0] = torch.nan
        with pytest.raises(OmniError, match="NaNs"):
            omni.generate(**FAST)
    with pytest.raises(OmniError, match="closed"):
        omni.generate()


def test_pictures_as_cameras_and_editors_save_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotated a quarter turn.
    Image.new("CMYK", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "turned.jpg").size == (2, 4)
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("count", "target", "names"),
    [
        (1, "cat.JPG", ["cat.JPG"]),
        (1, "run-1.5", ["run-1.5/image-0007.png"]),
        (2, "a.b/", ["a.b/image-0007.png", "a.b/image-0008.png", "a.b/contact-sheet.png"]),
        (
            2,
            "new/cat.webp",
            ["new/cat-0007.webp", "new/cat-0008.webp", "new/cat-contact-sheet.webp"],
        ),
    ],
)
def test_saved_names(tmp_path, count, target, names):
    paths = Result(seed=7, images=[RED] * count).save(f"{tmp_path}/{target}")
    assert paths == [tmp_path / name for name in names]
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(paths)
    assert Image.open(paths[0]).getpixel((4, 4))[0] > 250


def test_a_video_keeps_its_sound(tmp_path):
    sound = Audio(sample=0, waveform=np.zeros((2, 16000), np.float32), sample_rate=16000)
    result = Result(seed=0, videos=[Video(sample=0, frames=[RED] * 4, fps=4)], audios=[sound])
    with av.open(result.save(tmp_path)[0]) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
        assert sum(frame.samples for frame in container.decode(audio=0)) >= 16000


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError(28, "Full"), OmniError)]
)
def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch, fault, raised):
    def half_write(image, path, format, **options):
        path.write_bytes(b"half")
        raise fault

    (tmp_path / "cat.png").write_bytes(b"old")
    monkeypatch.setattr(Image.Image, "save", half_write)
    with pytest.raises(raised):
        Result(seed=0, images=[RED]).save(tmp_path / "cat.png")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"cat.png": b"old"}


def test_a_request_runs_while_tqdms_lock_is_held_as_ctrl_c_can_leave_it(checkpoint):
    with Omni(checkpoint("ddpm")) as omni, ThreadPoolExecutor(1) as thread, tqdm.tqdm.get_lock():
        (result,) = thread.submit(omni.generate, num_inference_steps=2).result(120)
    assert len(result.images) == 1
