"""Decides whether requests may take turns on a pipeline, and gives each a copy of it to run."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from omni_core.api import Request
from omni_core.integrations.class_names import is_stock
from omni_core.integrations.routing import components
from omni_core.internals.pipeline_state import leaves_denoisers_alone
from omni_core.internals.pipeline_traits import declared_traits
from omni_core.stages.diffusion.calling import uses_global_generator
from omni_core.stages.diffusion.denoiser_calls import (
    DenoiserCall,
    PausingDenoiser,
    merging_denoiser,
)
from omni_core.stages.diffusion.model import LoadedModel
from omni_core.stages.diffusion.progress import inner_pipelines
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.weights.offload.structure import role_of


def allows_joining(pipeline: Any) -> bool:
    """Returns whether a call of the pipeline keeps all its state in itself and its scheduler."""
    pipeline_class: Any = type(pipeline)
    if not is_stock(pipeline_class) or declared_traits(pipeline_class).call is not None:
        return False
    if inner_pipelines(pipeline):  # A copy would still share those.
        return False
    return leaves_denoisers_alone(pipeline_class) and not uses_global_generator(pipeline)


def has_stock_denoisers(pipeline: Any) -> bool:
    """Returns whether its denoisers and their attention processors are all diffusers' own."""
    return all(
        is_stock(type(part))
        for name, model in components(pipeline).items()
        if role_of(name, model) == "dit"
        for part in (model, *getattr(model, "attn_processors", {}).values())
    )


def expected_steps(pipeline: Any, arguments: Mapping[str, Any]) -> float:
    """Returns how many steps a call should take, or infinity if only the pipeline can tell."""
    values = {name: parameter.default for name, parameter in parameters_of(pipeline).items()}
    values |= arguments
    steps, strength = values.get("num_inference_steps"), values.get("strength")
    for schedule in (values.get("timesteps"), values.get("sigmas")):
        if isinstance(schedule, list | tuple):
            steps = len(schedule)
    if not isinstance(steps, int):
        return math.inf
    return steps * strength if isinstance(strength, int | float) else steps


def private_copy(pipeline: Any, pause: Callable[[DenoiserCall], None]) -> Any:
    """Returns a pipeline with the same models, and its own scheduler, guider and processors.

    If calls of its denoiser can be merged, it calls `pause` before each.
    """
    from diffusers import ConfigMixin

    duplicate = copy.copy(pipeline)
    for name, value in vars(pipeline).items():
        if isinstance(value, ConfigMixin) and not isinstance(value, nn.Module):
            vars(duplicate)[name] = copy.deepcopy(value)
    if name := merging_denoiser(pipeline):
        vars(duplicate)[name] = PausingDenoiser(getattr(pipeline, name), pause)
    return duplicate


class SharedServing:
    """SharedServing keeps the model as the first batch set it, until the last joiner has ended."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._state = ExitStack()
        self._batches = 0

    @contextmanager
    def serving(self, request: Request) -> Iterator[int]:
        """Does as `LoadedModel.serving` does. A joiner needs the state that is already in force."""
        with ExitStack() as stack:
            if self._batches:
                samples_that_fit = self._model.samples_that_fit(request)
            else:
                samples_that_fit = self._state.enter_context(self._model.serving(request))
            self._batches += 1
            try:
                yield samples_that_fit
            finally:
                self._batches -= 1
                if not self._batches:
                    stack.push(self._state.pop_all())
