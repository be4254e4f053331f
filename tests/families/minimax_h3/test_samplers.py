"""MiniMax-H3's samplers: their order of convergence, and their place in the stock loop."""

import math

import numpy as np
import pytest
import torch

from omni_core import Omni
from omni_core.api import InputError, Progress
from omni_core.families.minimax_h3 import seeded
from omni_core.families.minimax_h3.samplers import SCHEDULERS
from support import h3
from support.tiny import edit_json

pytestmark = pytest.mark.filterwarnings("ignore")

MEAN, SPREAD = 0.7, 0.6
NOISE = torch.linspace(-2, 2, 9, dtype=torch.float64)


def gaussian_velocity(x, sigma):
    """The exact velocity towards normally distributed data, whose flow ends at MEAN + SPREAD x."""
    variance = (1 - sigma) ** 2 * SPREAD**2 + sigma**2
    return MEAN + ((1 - sigma) * SPREAD**2 - sigma) / variance * (x - (1 - sigma) * MEAN)


def solve(sampler, steps, shift, share=1.0):
    """Returns the sample and its sigma after this share of the steps."""
    scheduler = SCHEDULERS[sampler](shift)
    scheduler.set_timesteps(steps + 1)
    taken = int(share * steps)
    x = NOISE.clone()
    for timestep in scheduler.timesteps[: 2 * taken if sampler == "heun" else taken]:
        velocity = gaussian_velocity(x, 1 - timestep.item())
        x[:] = scheduler.step(velocity, timestep, x, return_dict=False)[0]  # In place, as the loop.
    return x, scheduler.sigmas[taken].item()


def observed_order(sampler, shift, share):
    errors = []
    for steps in (128, 512):
        x, sigma = solve(sampler, steps, shift, share)
        exact = (1 - sigma) * MEAN + math.hypot((1 - sigma) * SPREAD, sigma) * NOISE
        errors.append((x - exact).abs().max())
    return math.log(errors[0] / errors[1], 4)


@pytest.mark.parametrize("shift", [3.0, 12.0])
@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("res_multistep", 2), ("heun", 2)])
def test_order_of_convergence(sampler, order, shift):
    assert observed_order(sampler, shift, share=7 / 8) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(("sampler", "least"), [("res_multistep", 1.5), ("heun", 1.9)])
def test_order_of_convergence_through_the_last_step(sampler, least):
    # RES steps in log(sigma), and near zero those steps stay long however many there are.
    assert observed_order(sampler, shift=3.0, share=1) > least


def test_res_multistep_has_the_published_coefficients():
    scheduler = SCHEDULERS["res_multistep"](3.0)
    scheduler.set_timesteps(5)
    sigmas = scheduler.sigmas.tolist()
    x, last = NOISE.clone(), None
    for i in range(4):
        denoised = x + sigmas[i] * gaussian_velocity(x, sigmas[i])
        r = sigmas[i + 1] / sigmas[i]
        if i in (0, 3):
            x = r * x + (1 - r) * denoised
        else:
            h = -math.log(r)
            c = math.log(sigmas[i] / sigmas[i - 1]) / h
            phi1 = (1 - r) / h
            phi2 = (1 - phi1) / h
            x = r * x + h * (phi1 - phi2 / c) * denoised + h * phi2 / c * last
        last = denoised
    torch.testing.assert_close(solve("res_multistep", 4, 3.0)[0], x, atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded.save(tmp_path_factory.mktemp("h3"), references=False)


def test_on_the_model_they_come_nearer_than_euler_to_its_own_limit(folder):
    with Omni(folder) as omni:

        def made(sampler, steps):
            options = h3.SMALL | {"flow_shift": 2, "num_inference_steps": steps, "sampler": sampler}
            return h3.made(omni.generate(h3.PROMPT, seed=1, input=h3.picture(1), **options)[0])

        limit = made("euler", 257)
        errors = {}
        for sampler in SCHEDULERS:
            pairs = zip(made(sampler, 17), limit, strict=True)
            errors[sampler] = np.array([np.abs(a.astype(float) - b).mean() for a, b in pairs])
        # Both the frames and the sound.
        assert (errors["res_multistep"] < 0.75 * errors["euler"]).all()
        assert (errors["heun"] < 0.5 * errors["euler"]).all()

        chunks = omni.stream(h3.PROMPT, sampler="heun", num_inference_steps=4, **h3.SMALL)
        last = [chunk for chunk in chunks if isinstance(chunk, Progress)][-1]
        assert (last.step, last.total) == (5, 5)
        with pytest.raises(InputError, match="res_multistep"):
            omni.generate(h3.PROMPT, sampler="dpm", **h3.SMALL)


def test_what_only_euler_suits_is_refused(folder, tmp_path):
    adapter = seeded.save_adapter(tmp_path / "fast.safetensors", seeded.adapter_tensors(folder))
    with Omni(folder, lora=adapter) as omni, pytest.raises(InputError, match="`sampler`"):
        omni.generate(h3.PROMPT, sampler="res_multistep", **h3.SMALL)
    with Omni(folder, cache="taylorseer_cache") as omni, pytest.raises(InputError, match="heun"):
        omni.generate(h3.PROMPT, sampler="heun", **h3.SMALL)

    edit_json(folder / "scheduler/scheduler_config.json", stochastic_sampling=True)
    try:
        with Omni(folder) as omni, pytest.raises(InputError, match="sampler"):
            omni.generate(h3.PROMPT, sampler="heun", **h3.SMALL)
    finally:
        edit_json(folder / "scheduler/scheduler_config.json", stochastic_sampling=False)
