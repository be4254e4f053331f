"""How one diffusion model is divided among ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

KEYS = {
    "ulysses": "ulysses_degree",
    "cfg": "cfg_parallel_size",
    "pipeline": "pipeline_parallel_size",
    "vae": "vae_patch_parallel_size",
}
"""Each degree's name in `parallel_config`, and as a key of a diffusion stage."""


@dataclass(frozen=True, kw_only=True)
class Parallel:
    ulysses: int = 1
    cfg: int = 1
    pipeline: int = 1
    vae: int = 1

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        degrees = {name: given.get(key) or 1 for name, key in KEYS.items()}
        degrees["ulysses"] = given.get("ulysses_degree") or given.get("sequence_parallel_size") or 1
        return cls(**degrees)

    @property
    def denoisers(self) -> int:
        return self.ulysses * self.cfg * self.pipeline

    @property
    def size(self) -> int:
        """The VAE uses the denoiser's ranks."""
        return max(self.denoisers, self.vae)

    @property
    def weight_shares(self) -> int:
        """How many ranks run the same blocks."""
        return self.size // self.pipeline


@dataclass(frozen=True, kw_only=True)
class RankAssignment:
    """One rank's place in its replica."""

    rank: int
    rendezvous: str
    """file://PATH or tcp://HOST:PORT, where a store is already open."""
