"""Decides which samples may share a call of a pipeline, and which requests may take turns on it."""

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import proxy

from torch import Tensor

from omni_core.api import Picture, Request
from omni_core.integrations import features
from omni_core.integrations.routing import components
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.kernels.thread_state import ThreadState
from omni_core.planning.work import best_batch_size
from omni_core.stages.diffusion.arguments import COUNT_ARGUMENTS, pipeline_call
from omni_core.stages.diffusion.batching import JoinTerms
from omni_core.stages.diffusion.calling import uses_global_generator
from omni_core.stages.diffusion.denoiser_calls import merging_denoiser
from omni_core.stages.diffusion.joining import allows_joining, expected_steps, has_stock_denoisers
from omni_core.stages.diffusion.modalities import output_kind
from omni_core.stages.diffusion.model import LoadedModel
from omni_core.stages.diffusion.signature import (
    native_size,
    parameters_of,
    working_options,
)

_JOINABLE_OFFLOADS = ("none", "module", "layer")
"""A backend's own strategy may count on each request running from its start to its end."""


class Sharing:
    """Sharing lets requests use a model together, wherever that changes none of their samples."""

    def __init__(self, model: LoadedModel, is_modified: bool, takes_several: bool) -> None:
        """In a pipeline that `is_modified` by its user, each sample runs alone.

        A stage that `takes_several` runs more than one request at a time.
        """
        self._model = model
        self._pipeline = model.pipeline
        self._is_modified = is_modified
        self._takes_several = takes_several
        is_one_rank = model.ranks.control.size == 1
        self._allows_joining = takes_several and is_one_rank and has_stock_denoisers(model.pipeline)

    def batch_size(self, pipeline: Any, request: Request) -> int:
        """Returns how many of a request's samples one call of the pipeline or a sibling makes."""
        return self._best_batch_size(request) if self._can_batch(pipeline) else 1

    def batch_key(self, pipeline: Any, request: Request) -> object:
        """Returns what is equal for requests that may share a call, or None if it runs alone."""
        is_plain = request.input is None and all(
            isinstance(value, str | int | float) for value in request.options.values()
        )
        if not (self._takes_several and is_plain and self._can_batch(pipeline)):
            return None
        return dict(request.options), request.prompt is None, ThreadState.here()

    def join_terms(self, pipeline: Any, request: Request) -> JoinTerms | None:
        """Returns the terms on which a request may run beside others, or None if it may not."""
        # A video or a sound is slow to read.
        is_clip = request.input is not None and output_kind(pipeline) is not Picture
        # A callback may do anything, and `*_kwargs` may rescale the model's PEFT layers.
        reaches_model = any("callback" in name or "_kwargs" in name for name in request.options)
        is_allowed = self._allows_joining and allows_joining(pipeline) and self._is_stateless()
        if is_clip or reaches_model or not is_allowed:
            return None
        if features.offload_in_force(components(self._pipeline)) not in _JOINABLE_OFFLOADS:
            return None
        call = pipeline_call(pipeline, request)
        options = working_options(pipeline, call.sized(request))
        size = [options.get(name) for name in ("width", "height", "num_frames")]
        return JoinTerms(
            key=(size, self._model.state_for(request), ThreadState.here()),
            steps=expected_steps(pipeline, call.arguments),
            # A request outlives the stage if its caller keeps its error.
            capacity=partial(Sharing._capacity, proxy(self), call.sized(request)),
        )

    def _capacity(self, sized: Request) -> int:
        """Returns how many samples of this size one call of the denoiser may serve."""
        if merging_denoiser(self._pipeline) is None:
            return 1
        return self._model.samples_that_fit(replace(sized, n=self._best_batch_size(sized)))

    def _can_batch(self, pipeline: Any) -> bool:
        takes_count = any(name in parameters_of(pipeline) for name in COUNT_ARGUMENTS)
        # Without a generator for each sample, a batch has one seed.
        return takes_count and not uses_global_generator(pipeline) and self._is_stateless()

    def _is_stateless(self) -> bool:
        """A step cache, which `optimize` may add at any time, decides for a whole batch."""
        return not self._is_modified and step_cache.installed(self._pipeline) is None

    def _best_batch_size(self, request: Request) -> int:
        # Pipelines differ in how they pair one input picture with several generators.
        has_picture = request.input is not None or any(
            name.endswith("_image") or isinstance(value, Tensor)
            for name, value in request.options.items()
        )
        native = native_size(self._pipeline)
        if output_kind(self._pipeline) is not Picture or has_picture or native is None:
            return 1
        options: Any = request.options
        return best_batch_size(options.get("width", native[0]), options.get("height", native[1]))
