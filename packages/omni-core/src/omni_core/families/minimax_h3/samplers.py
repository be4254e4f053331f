"""Second-order samplers for MiniMax-H3, whose stock scheduler has only Euler's method.

Each is a scheduler that the stock loop steps, so the video and the audio keep their own sigmas and
their own history. The model predicts a velocity v that points towards the data, so its estimate of
the clean sample is x + sigma * v.
"""

import math
from typing import Any

import torch
from diffusers import MiniMaxH3Scheduler
from torch import Tensor


class _SecondOrderScheduler(MiniMaxH3Scheduler):  # type: ignore[misc]
    """Keeps the stock schedule, and leaves each update to a subclass's `advance`."""

    def set_timesteps(self, *args: Any, **kwargs: Any) -> None:
        super().set_timesteps(*args, **kwargs)
        self.schedule: list[float] = self.sigmas.tolist()
        """The sigmas on the host, so that no step waits for the device."""
        self.passes = 0

    @property
    def step_index(self) -> int:
        """How many of the model's passes have been used, which is the place in `timesteps`."""
        return self.passes

    def step(self, velocity: Tensor, timestep: Tensor, sample: Tensor, **_: Any) -> tuple[Tensor]:
        """Returns the sample for the model's next pass."""
        dtype = torch.promote_types(sample.dtype, torch.float32)
        result = self.advance(sample.to(dtype), velocity.to(dtype))
        self.passes += 1
        return (result.to(sample.dtype),)

    def advance(self, sample: Tensor, velocity: Tensor) -> Tensor:
        """Computes one update. The loop overwrites `sample` afterwards, so it must not be kept."""
        raise NotImplementedError


class ResMultistepScheduler(_SecondOrderScheduler):
    """The multistep form of RES (arXiv 2308.02157), which needs one pass for each step.

    It integrates exactly, as if the clean estimate were linear in log(sigma). The first step has no
    history and the last ends at zero, so those two are Euler's.
    """

    def advance(self, sample: Tensor, velocity: Tensor) -> Tensor:
        index = self.passes
        sigma, next_sigma = self.schedule[index : index + 2]
        ratio = next_sigma / sigma
        denoised = sample + sigma * velocity
        result = ratio * sample + (1 - ratio) * denoised
        if index > 0 and next_sigma > 0:
            step = -math.log(ratio)
            last_step = math.log(self.schedule[index - 1] / sigma)
            slope_weight = (step + math.expm1(-step)) / last_step
            result += slope_weight * (denoised - self._last_denoised)
        self._last_denoised: Tensor = denoised
        return result


class HeunScheduler(_SecondOrderScheduler):
    """Heun's method, which averages the velocities at the start of a step and at Euler's proposal.

    Every step but the last takes two passes, so each timestep but the first is listed twice.
    """

    def set_timesteps(self, *args: Any, **kwargs: Any) -> None:
        super().set_timesteps(*args, **kwargs)
        self.timesteps: Tensor = self.timesteps.repeat_interleave(2)[1:]

    def advance(self, sample: Tensor, velocity: Tensor) -> Tensor:
        index, is_correction = divmod(self.passes, 2)
        step = self.schedule[index] - self.schedule[index + 1]
        if is_correction:
            return sample + step / 2 * (velocity - self._first_velocity)
        # A replayed graph writes its next output in the same place.
        self._first_velocity: Tensor = velocity.clone()
        return sample + step * velocity


SCHEDULERS: dict[str, Any] = {
    "euler": MiniMaxH3Scheduler,
    "res_multistep": ResMultistepScheduler,
    "heun": HeunScheduler,
}
"""The scheduler class of each value of the option `sampler`."""
