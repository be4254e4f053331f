"""Describes how one diffusion model is divided among ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

DEGREE_KEYS = {
    "ulysses": "ulysses_degree",
    "cfg": "cfg_parallel_size",
    "pipeline": "pipeline_parallel_size",
    "vae": "vae_patch_parallel_size",
}
"""Each degree's name in `parallel_config`, and as a key of a diffusion stage."""


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """Parallel holds the degree of each kind of parallelism within one replica."""

    ulysses: int = 1
    cfg: int = 1
    pipeline: int = 1
    vae: int = 1

    @classmethod
    def of(cls, parallel_config: Mapping[str, Any]) -> Self:
        """Returns the degrees that a `parallel_config` gives."""
        degrees = {name: parallel_config.get(key) or 1 for name, key in DEGREE_KEYS.items()}
        if not parallel_config.get("ulysses_degree"):
            degrees["ulysses"] = parallel_config.get("sequence_parallel_size") or 1
        return cls(**degrees)

    def as_config(self) -> dict[str, int]:
        """Returns the `parallel_config` that gives these degrees."""
        return {
            key: getattr(self, name) for name, key in DEGREE_KEYS.items() if getattr(self, name) > 1
        }

    @property
    def denoisers(self) -> int:
        """How many ranks run the denoiser."""
        return self.ulysses * self.cfg * self.pipeline

    @property
    def size(self) -> int:
        """How many ranks a replica has. The VAE uses the denoiser's ranks."""
        return max(self.denoisers, self.vae)

    @property
    def weight_shares(self) -> int:
        """How many ranks run the same blocks."""
        return self.size // self.pipeline


@dataclass(frozen=True, kw_only=True)
class RankAssignment:
    """A RankAssignment tells one rank its place in its replica, and where to meet the others."""

    rank: int
    rendezvous: str
    """file://PATH or tcp://HOST:PORT, where a store is already open."""
