"""Stock pipelines that need special care, beyond the one request each that the sweep makes."""

import base64
import io
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from omni_core import Omni
from omni_core.api import InputError, Progress
from support.command import generate
from support.server import serving
from sweep import stock
from sweep.case import picture
from sweep.cases import all_cases
from sweep.parts import IMAGE_VAE, Part

CASES = {case.name: case for case in all_cases()}
HALVING_VAE = Part("AutoencoderKL", **{k: v[:2] for k, v in IMAGE_VAE.items() if "block_" in k})


@pytest.fixture
def saved(tmp_path):
    def save(name, **parts):
        stock.save(CASES[name].variant(name, parts=parts), tmp_path / name)
        return str(tmp_path / name)

    return save


def steps_before_refusal(omni, words, **request):
    chunks = []
    with pytest.raises(InputError, match=words):
        chunks.extend(omni.stream(**request))
    return [chunk for chunk in chunks if isinstance(chunk, Progress)]


@pytest.mark.parametrize(
    ("name", "parts", "words"),
    [
        ("Lumina2Pipeline", {"vae": HALVING_VAE}, "would make 16x8 in place of 64x32"),
        ("HunyuanDiTPipeline", {}, r"would make 1280x768 .* `use_resolution_binning` to false"),
        ("Kandinsky5T2IPipeline", {}, "would make 1408x640 in place of 64x32. Ask for that size"),
        ("JoyImageEditPipeline", {}, r"would make 14\d\dx7\d\d in place of 64x32"),
    ],
)
def test_a_size_that_would_be_replaced_is_refused_before_any_step(saved, name, parts, words):
    with Omni(saved(name, **parts)) as omni:
        assert not steps_before_refusal(omni, words, prompt="a cat", width=64, height=32)


def test_a_combined_pipeline_reports_both_loops_and_keeps_its_schedulers(saved, capfd):
    request = {**CASES["KandinskyV22CombinedPipeline"].request(), "num_inference_steps": 3}
    with Omni(saved("KandinskyV22CombinedPipeline")) as omni:
        capfd.readouterr()
        chunks = [chunk for chunk in omni.stream(**request) if isinstance(chunk, Progress)]
        assert [chunk.step for chunk in chunks] == [0, 1, 2, 0, 1, 2, 3]
        assert "%|" not in capfd.readouterr().err
        assert not steps_before_refusal(omni, "their own schedulers", **request, scheduler="ddim")


def test_a_scheduler_that_would_drop_zero_terminal_snr_is_refused(saved):
    trained = Part("DDIMScheduler", rescale_betas_zero_snr=True, prediction_type="v_prediction")
    request = CASES["StableDiffusionPipeline"].request()
    with Omni(saved("StableDiffusionPipeline", scheduler=trained)) as omni:
        assert not steps_before_refusal(
            omni, "zero terminal SNR.*euler", **request, scheduler="pndm"
        )
        assert omni.generate(**request, scheduler="euler")[0].images


def test_a_checkpoints_watermark_is_kept(saved):
    case = CASES["IFPipeline"]
    unmarked = case.variant(case.name, parts={"watermarker": None})
    marked, plain = (
        stock.sample(each, each.build(), case.stock_arguments(), 1) for each in (case, unmarked)
    )
    with Omni(saved(case.name)) as omni:
        [made] = stock.samples_of(omni.generate(**case.request(), seed=1)[0], 1)
    assert stock.distance(marked, made) <= 1 < stock.distance(marked, plain)


def test_a_part_that_diffusers_has_deprecated_is_not_taken_for_foreign_code(saved):
    index = Path(saved("StableCascadeCombinedPipeline"), "model_index.json")
    published = {**json.loads(index.read_text()), "vqgan": ["wuerstchen", "PaellaVQModel"]}
    index.write_text(json.dumps(published))
    with pytest.raises(ValueError, match="wuerstchen is not one of the libraries"):
        CASES["StableCascadeCombinedPipeline"].load(index.parent)
    with pytest.raises(InputError, match="diffusers has deprecated PaellaVQModel"):
        Omni(str(index.parent))


def test_a_users_own_step_and_encoding_outlast_a_request():
    pipeline = CASES["StableDiffusionPipeline"].build()
    stock_step, timesteps = pipeline.scheduler.step, []

    def step(model_output, timestep, *args, **kwargs):
        timesteps.append(int(timestep))
        return stock_step(model_output, timestep, *args, **kwargs)

    pipeline.scheduler.step = step
    encode = pipeline.encode_prompt = partial(pipeline.encode_prompt)
    with Omni(pipeline) as omni:
        for _ in range(2):
            omni.generate("cat " * 100, num_inference_steps=2, width=32, height=32)
    assert (pipeline.scheduler.step, pipeline.encode_prompt) == (step, encode)
    assert timesteps == [501, 1] * 2


def test_the_command_saves_every_picture_of_each_sample(saved, tmp_path):
    picture().save(tmp_path / "room.png")
    model = saved("MarigoldIntrinsicsPipeline")
    output = tmp_path / "out"
    flags = ["--input", tmp_path / "room.png", "--steps", 2, "--seed", 5, "-n", 2]
    assert not generate(model, *flags, "-o", f"{output}/")
    images = [Image.open(path) for path in sorted(output.glob("*[56]*.png"))]
    assert [image.info["parameters"].count("Seed: 5,") for image in images] == [1, 1, 0, 0]
    assert len({image.tobytes() for image in images}) == 4


def test_the_server_returns_a_depth_map(saved):
    case = CASES["MarigoldDepthPipeline"]
    expected = stock.sample(case, case.build(), case.stock_arguments(), 3)["images"]
    upload = io.BytesIO()
    picture().save(upload, "PNG")
    with serving(saved(case.name)) as server:
        answer = server.client.images.edit(
            image=("room.png", upload.getvalue()),
            prompt="",
            extra_body={"seed": 3, "num_inference_steps": 2},
        )
    depth = Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json)))
    assert np.abs(np.asarray(depth, int) - expected.squeeze()).max() <= 1
