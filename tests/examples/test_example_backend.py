"""examples/omni-example supplies every seam, and each command uses, shows or checks each one."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from support import omni

REQUEST = ("--prompt", "a cat", "--steps", 2, "--size", "32x32", "--seed", 3, "-n", 2)


@pytest.fixture(autouse=True)
def example(install_example):
    install_example("omni-example")


def succeed(*arguments):
    done = omni(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_generate_uses_each_seam_and_explain_shows_it(checkpoint, tmp_path):
    model = checkpoint("stable_diffusion")
    flags = ("--platform", "example", "--explain", "-o", "example/")
    ours = succeed("generate", model, *REQUEST, *flags)
    for shown in (
        r"example\.attention: [1-9]\d* calls",
        r"example\.vae_decode: 2 calls",
        r"unet: example\.swap offload, swaps so far: 4",  # The text encoder and the UNet, twice.
        r"OneSampleAtATime, from the backend 'example' of omni-example",
        r"Samples made one at a time: 2",
        r"offload.*its device holds one component at a time",
        r"step_timeout.*its kernels are plain",
    ):
        assert re.search(shown, ours.stderr), ours.stderr

    theirs = succeed("generate", model, *REQUEST, "--platform", "reference", "-o", "reference/")
    paths = list(zip(ours.stdout.split(), theirs.stdout.split(), strict=True))
    assert len(paths) == 3  # The last is the contact sheet.
    for pair in paths:
        actual, expected = (np.asarray(Image.open(path), int) for path in pair)
        assert np.abs(actual - expected).max() <= 1


def test_plan_shows_each_seam(checkpoint):
    plan = succeed("plan", checkpoint("stable_diffusion"), "--platform", "example").stdout
    for shown in (
        r"attention.*example\.attention",
        r"vae_decode.*example\.vae_decode",
        r"offload +example\.swap",
        r"OneSampleAtATime, from the backend 'example' of omni-example",
        r"offload.*its device holds one component at a time",
        r"step_timeout +3600.*its kernels are plain",
    ):
        assert re.search(shown, plan), plan


def test_conform_checks_each_seam(checkpoint):
    model = checkpoint("stable_diffusion")
    report = json.loads(succeed("conform", "example", "--model", model, "--json").stdout)
    passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
    assert passed >= {
        "attention/example.attention",
        "vae_decode/example.vae_decode",
        "vae_decode/tiled",
        "offload/example.swap",
        "stage/diffusion",
        f"stage/{model}",
        "contract/defaults",
    }
