"""Steps and passes restate diffusers' code, so before their first use they are compared with it,
on a corner of the input."""

import math
from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.band_plan import BandPlan, plan_bands
from omni_core.vae.bands import BandKernels, BandRunner
from omni_core.vae.chain import Chain, start_whole
from omni_core.vae.storage import Storage

_TOLERANCE = 0.02  # Wide enough for TF32. Code that differs is wrong by far more.


class Verifier:
    def __init__(
        self,
        stock: Callable[[Tensor, bool], Tensor],
        from_each_rank: Callable[[Chain, bool], list[bool]],
        kernels: BandKernels,
    ) -> None:
        """`stock` takes an input and whether to decode it, and runs the VAE's own method."""
        self._stock, self._from_each_rank, self._kernels = stock, from_each_rank, kernels
        self._verdicts: dict[tuple[str, bool], bool] = {}

    def steps_match(self, chain: Chain, x: Tensor) -> bool:
        def run(corner: Tensor) -> Tensor:
            return torch.cat(list(map(start_whole(chain.steps), chain.chunks(corner))), dim=2)

        return self._matches("steps", run, chain, x)

    def bands_match(self, chain: Chain, bands: BandPlan, x: Tensor) -> bool:
        def run(corner: Tensor) -> Tensor:
            size = corner.shape[2], corner.shape[3]
            thinnest = plan_bands(bands.passes, size, x.itemsize, room=0, ranks=1, on_cpu=x.is_cpu)
            with closing(Storage(device_bytes=math.inf, host_bytes=0)) as storage:
                return BandRunner(thinnest, self._kernels, storage, RankGroup()).run(corner, chain)

        return self._matches("bands", run, chain, x)

    def _matches(self, name: str, run: Callable[[Tensor], Tensor], chain: Chain, x: Tensor) -> bool:
        if (name, chain.decodes) not in self._verdicts:
            geometry = chain.geometry
            side, frames = (2, 2) if chain.decodes else (2 * geometry.spatial, geometry.frames(2))
            sample = x[:1, :, :frames] if chain.is_video else x[:1]
            corner = sample[..., :side, :side].contiguous()
            expected, ours = self._stock(corner, chain.decodes), run(corner)
            limit = max(torch.finfo(ours.dtype).eps ** 0.5, _TOLERANCE) * expected.float().norm()
            same = ours.shape == expected.shape and not (ours - expected).norm() > limit
            self._verdicts[name, chain.decodes] = all(self._from_each_rank(chain, same))
        return self._verdicts[name, chain.decodes]
