"""Defines the entries of a family's `step_caches` table, whose keys name transformer classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class SeaCacheSupport:
    """Says that diffusers' `sea_cache` can read a transformer's latents."""

    title: str
    """Names these models in the message that refuses any other."""
    pipelines: tuple[str, ...]
    """The pipelines that put the step and its noise level in the cache context. Their subclasses
    are taken to do so too."""
    accepts: Callable[[Any], bool] | None = None
    """Returns whether it serves a given model, if it does not serve all of the class."""


@dataclass(frozen=True, kw_only=True)
class StepCacheTraits:
    """Holds what the step caches need to know of a transformer, beyond what its structure shows."""

    between_blocks: tuple[str, ...] = ()
    """The names of its children that change the hidden states between its blocks. A model that has
    one is refused by the caches that skip a run of blocks."""
    sea_cache: SeaCacheSupport | None = None
