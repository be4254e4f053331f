"""Reads and supplies the private attributes of diffusers' models and pipelines."""

from collections.abc import Mapping
from typing import Any


class PipelineProperties:
    """Gives a pipeline the private properties that diffusers reads, from two public names."""

    compute_device: Any
    """The device that it runs on. The stock property walks every module at each use."""

    def step_cache_timestep(self) -> float:
        """Returns the current timestep as step caches expect it, falling from 1000 to 0."""
        raise NotImplementedError

    @property
    def _execution_device(self) -> Any:
        return self.compute_device

    @property
    def _current_timestep(self) -> float:
        return self.step_cache_timestep()


def packs_latents(pipeline_class: type | None) -> bool:
    """Returns whether the pipeline itself packs each 2x2 of latents into one token."""
    return hasattr(pipeline_class, "_pack_latents")


def context_parallel_plan(model: object) -> Mapping[str, Any]:
    """Returns where the model says to split and gather its tokens, by the path of a module."""
    return getattr(model, "_cp_plan", None) or {}


def causal_padding(layer: Any) -> tuple[int, int, int, int, int, int]:
    """Returns a causal Conv3d's padding: left, right, top, bottom, then before and after."""
    return layer._padding  # type: ignore[no-any-return]


def gates_with_silu(feed_forward: object) -> bool:
    """Returns whether a `FeedForward` is the kind that computes w2(silu(w1(x)) * w3(x))."""
    return hasattr(feed_forward, "_forward_silu_gating")


def chunks_feed_forward(block: Any) -> bool:
    """Returns whether a block was told to run its feed-forward layer in chunks, to save memory."""
    return block._chunk_size is not None
