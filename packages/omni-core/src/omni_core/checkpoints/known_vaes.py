"""Tells Stable Diffusion 1's VAE from SDXL's, whose files have the same header.

Each gives wrong colours in the other's place. Their fine-tunes barely change the decoder's first
layer, which has only 20 values.
"""

import math
from typing import NamedTuple

from omni_core.api import InputError
from omni_core.checkpoints.file_parts import FilePart
from omni_core.checkpoints.part_fit import full_config
from omni_core.checkpoints.skeleton import StoredModel


class KnownVae(NamedTuple):
    """A KnownVae is a published VAE, by the values of its `post_quant_conv`."""

    family: str
    scaling_factor: float
    """What the configuration of a pipeline that needs it says."""
    weight: list[float]
    bias: list[float]


# These were read from stabilityai/sd-vae-ft-mse and stabilityai/sdxl-vae.
# fmt: off
KNOWN_VAES = (
    KnownVae(
        "Stable Diffusion 1 and 2",
        scaling_factor=0.18215,
        weight=[-0.350, -0.281, 0.046, 0.389, -0.098, -0.029, 0.056, -0.339,
                -0.230, -0.033, -0.471, 0.260, 0.252, -0.275, -0.069, -0.217],
        bias=[0.032, -0.084, -0.243, 0.132],
    ),
    KnownVae(
        "SDXL",
        scaling_factor=0.13025,
        weight=[-0.302, -0.425, 0.145, 0.389, -0.247, 0.010, 0.101, -0.442,
                -0.285, -0.036, -0.592, 0.151, 0.319, -0.442, -0.218, -0.216],
        bias=[-0.058, 0.226, -0.111, 0.209],
    ),
)
# fmt: on
_MAX_DISTANCE = 0.2  # The two are 0.53 apart, and the fine-tune sd-vae-ft-ema is 0.12 from its own.


def check_latent_space(part: FilePart, own: StoredModel, problem: str) -> None:
    """Refuses a file that is one known VAE, in the place of the other. It passes any other file."""
    layer = [part.tensors.get(f"post_quant_conv.{name}") for name in ("weight", "bias")]
    if [each and each.shape for each in layer] != [(4, 4, 1, 1), (4,)]:
        return
    values = [value for each in layer if each for value in each.values().flatten().tolist()]
    scaling_factor = full_config(own).get("scaling_factor")
    needed = next((vae for vae in KNOWN_VAES if vae.scaling_factor == scaling_factor), None)
    for vae in KNOWN_VAES:
        is_this = math.dist(values, vae.weight + vae.bias) < _MAX_DISTANCE
        if is_this and needed not in (None, vae):
            raise InputError(problem.replace("{}", f"it is the VAE of {vae.family}"))
