"""Describes how one model is divided among ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

DEGREE_KEYS = {
    "ulysses": "ulysses_degree",
    "cfg": "cfg_parallel_size",
    "pipeline": "pipeline_parallel_size",
    "tensor": "tensor_parallel_size",
    "vae": "vae_patch_parallel_size",
}
"""Each degree's name in `parallel_config`, and as a key of a diffusion stage."""
HSDP_KEYS = ("use_hsdp", "hsdp_shard_size", "hsdp_replicate_size")
PARALLEL_KEYS = (*DEGREE_KEYS.values(), *HSDP_KEYS)
"""The keys of a diffusion stage that stand for an entry of its `parallel_config`."""


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """Parallel holds the degree of each kind of parallelism within one replica."""

    ulysses: int = 1
    cfg: int = 1
    pipeline: int = 1
    tensor: int = 1
    vae: int = 1
    hsdp_shards: int = 1
    """How many consecutive ranks hold one copy of the denoiser between them."""
    hsdp_copies: int = 1
    """How many such groups of ranks there are."""

    @classmethod
    def of_stage(cls, values: Mapping[str, Any]) -> Self:
        """Returns the degrees for which omni starts a stage's ranks. vLLM starts its own."""
        if values.get("kind") == "diffusion":
            return cls.of(values.get("parallel_config") or {})
        if values.get("kind") == "text" and values.get("engine") == "embedded":
            return cls(tensor=values.get("tensor_parallel_size") or 1)
        return cls()

    @classmethod
    def of(cls, parallel_config: Mapping[str, Any]) -> Self:
        """Returns the degrees that a `parallel_config` gives."""
        degrees = {name: parallel_config.get(key) or 1 for name, key in DEGREE_KEYS.items()}
        if not parallel_config.get("ulysses_degree"):
            degrees["ulysses"] = parallel_config.get("sequence_parallel_size") or 1
        if not parallel_config.get("use_hsdp"):
            return cls(**degrees)
        copies = parallel_config.get("hsdp_replicate_size") or 1
        shards = parallel_config.get("hsdp_shard_size") or -1
        if shards == -1:
            shards = max(cls(**degrees).size // copies, 1)
        return cls(**degrees, hsdp_shards=shards, hsdp_copies=copies)

    def as_config(self) -> dict[str, int]:
        """Returns the `parallel_config` that gives these degrees."""
        config = {
            key: getattr(self, name) for name, key in DEGREE_KEYS.items() if getattr(self, name) > 1
        }
        if self.hsdp_shards * self.hsdp_copies > 1:
            config |= dict(zip(HSDP_KEYS, (True, self.hsdp_shards, self.hsdp_copies), strict=True))
        return config

    @property
    def denoisers(self) -> int:
        """How many ranks divide the denoiser's work."""
        return self.ulysses * self.cfg * self.pipeline * self.tensor

    @property
    def size(self) -> int:
        """How many ranks a replica has. The VAE and HSDP use the denoiser's ranks."""
        return max(self.denoisers, self.vae, self.hsdp_shards * self.hsdp_copies)

    @property
    def weight_shares(self) -> int:
        """How many ranks need the same weights of the denoiser."""
        return self.size // (self.pipeline * self.tensor)


@dataclass(frozen=True, kw_only=True)
class RankAssignment:
    """A RankAssignment tells one rank its place in its replica, and where to meet the others."""

    rank: int
    rendezvous: str
    """file://PATH or tcp://HOST:PORT, where a store is already open."""
