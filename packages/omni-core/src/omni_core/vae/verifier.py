"""Compares steps and passes with the diffusers code that they restate, before their first use."""

import math
from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.band_plan import BandPlan, plan_bands
from omni_core.vae.bands import BandKernels, BandRunner
from omni_core.vae.chain import Chain, Function, start_whole
from omni_core.vae.storage import Storage

_TOLERANCE = 0.02  # Wide enough for TF32. Code that differs is wrong by far more.
_CORNER_LATENTS = 2  # Along each side, and in time.


class Verifier:
    """Checks each way of running one VAE once, on a corner of an input, and keeps the verdict."""

    def __init__(
        self,
        stock: Callable[[Tensor, bool], Tensor],
        from_each_rank: Callable[[Chain, bool], list[bool]],
        kernels: BandKernels,
    ) -> None:
        """`stock` takes an input and whether to decode it, and runs the VAE's own method."""
        self._stock = stock
        self._from_each_rank = from_each_rank
        self._kernels = kernels
        self._verdicts: dict[tuple[str, bool], bool] = {}

    def steps_match(self, chain: Chain, x: Tensor) -> bool:
        """Returns whether the chain's steps give what the VAE does, on every rank."""

        def run(corner: Tensor) -> Tensor:
            run_chunk = start_whole(chain.steps)
            return torch.cat([run_chunk(chunk) for chunk in chain.chunks(corner)], dim=2)

        return self._matches("steps", run, chain, x)

    def bands_match(self, chain: Chain, bands: BandPlan, x: Tensor) -> bool:
        """Returns whether the plan's passes give what the VAE does, on every rank."""

        def run(corner: Tensor) -> Tensor:
            size = corner.shape[2], corner.shape[3]
            thinnest = plan_bands(bands.passes, size, x.itemsize, room=0, ranks=1, on_cpu=x.is_cpu)
            with closing(Storage(device_bytes=math.inf, host_bytes=0)) as storage:
                return BandRunner(thinnest, self._kernels, storage, RankGroup()).run(corner, chain)

        return self._matches("bands", run, chain, x)

    def _matches(self, name: str, run: Function, chain: Chain, x: Tensor) -> bool:
        key = name, chain.decodes
        if key not in self._verdicts:
            corner = _corner(chain, x)
            expected = self._stock(corner, chain.decodes)
            is_close = _is_close(run(corner), expected)
            self._verdicts[key] = all(self._from_each_rank(chain, is_close))
        return self._verdicts[key]


def _corner(chain: Chain, x: Tensor) -> Tensor:
    side = _CORNER_LATENTS * chain.input_scale
    frames = _CORNER_LATENTS if chain.decodes else chain.geometry.frames(_CORNER_LATENTS)
    sample = x[:1, :, :frames] if chain.is_video else x[:1]
    return sample[..., :side, :side].contiguous()


def _is_close(output: Tensor, expected: Tensor) -> bool:
    if output.shape != expected.shape:
        return False
    limit = max(torch.finfo(output.dtype).eps ** 0.5, _TOLERANCE) * expected.float().norm()
    differs = (output - expected).norm() > limit  # A NaN in the input shows no difference.
    return not differs
