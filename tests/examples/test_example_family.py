"""examples/omni-example-family adds a model family, which every command then knows."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from support import omni, python


@pytest.fixture(autouse=True)
def seeded_checkpoint(install_example):
    install_example("omni-example-family")
    save = "from omni_example_family.seeded import *; save_checkpoint(Path('model'))"
    python(save)


def succeed(*arguments):
    done = omni(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_models_lists_it_without_torch(new_interpreters):
    listing = python(
        "import sys; from omni_core.cli import main; main(['models']); "
        "assert 'torch' not in sys.modules"
    )
    assert re.search(r"Swirl\n  swirl +Swirl: smooth abstract pictures", listing)


def test_plan_shows_its_stage_and_its_key():
    plan = succeed("plan", "model", "--deploy", "swirl").stdout
    assert "PaintStage, from the family 'swirl' of omni-example-family" in plan
    assert re.search(r"supersampling +2 .*swirl\.yaml", plan), plan


def test_generate_recognizes_it_honours_its_key_and_explains_it():
    request = ("--size", "48x40", "--seed", 0, "--platform", "cpu")
    succeed("generate", "model", *request, "-o", "plain.png")
    done = succeed(
        "generate", "model", "--deploy", "swirl", *request, "-o", "fine.png", "--explain"
    )
    assert "PaintStage, from the family 'swirl' of omni-example-family" in done.stderr
    assert "Each pixel is the mean of 2 by 2 points." in done.stderr
    assert "cpu.rms_norm: 9 calls" in done.stderr  # Three layers, for each of three bands.
    plain, fine = (np.asarray(Image.open(name), int) for name in ("plain.png", "fine.png"))
    assert plain.shape == (40, 48, 3)
    assert 0 < np.abs(plain - fine).mean() < plain.std()


def test_it_honours_the_dtype():
    for dtype in ("float32", "bfloat16"):
        succeed("generate", "model", "--seed", 0, "--dtype", dtype, "-o", f"{dtype}.png")
    one, other = (np.asarray(Image.open(name), int) for name in ("float32.png", "bfloat16.png"))
    assert 0 < np.abs(one - other).mean() < one.std()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--stage-overrides", '{"0": {"supersampling": 9}}'), "supersampling.*4"),
        (("--size", "4096x8"), "`width` must be .* 2048"),
        (("--prompt", "a cat"), "Leave out the prompt"),
        (("--steps", 2), "num_inference_steps"),
    ],
)
def test_bad_input_is_refused(flags, complaint):
    done = omni("generate", "model", *flags, "-o", "picture.png")
    assert done.returncode == 2
    assert re.search(complaint, done.stderr), done.stderr


def test_it_conforms():
    report = json.loads(succeed("conform", "--family", "swirl", "--json").stdout)
    assert [check["status"] for check in report["checks"]] == ["passed"] * 5
    assert report["versions"]["omni-example-family"] == "1.0.0"
