"""Calls a diffusers pipeline once, with a seed for each sample and each prompt read whole."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any

import torch

from omni_core.internals.pipeline_state import samples_without_generator
from omni_core.internals.pipeline_traits import declared_traits
from omni_core.stages.diffusion import prompts
from omni_core.stages.diffusion.clip_chunks import long_prompts_in_chunks
from omni_core.stages.diffusion.infinities import clamps_its_prediction, exposing_infinities
from omni_core.stages.diffusion.overrides import overriding
from omni_core.stages.diffusion.progress import reporting_steps
from omni_core.stages.diffusion.signature import parameters_of

StepWrapper = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Given a scheduler's `step`, returns the function to call in its place."""


def with_prompts(
    arguments: dict[str, Any], texts: list[str | None], count_argument: str | None
) -> dict[str, Any]:
    """Returns the arguments for a batch that has one sample for each of `texts`.

    `count_argument` is the pipeline's name for the number of samples to make of each prompt.
    """
    batched = dict(arguments)
    if len(set(texts)) == 1:
        if texts[0] is not None:
            batched["prompt"] = texts[0]
        if count_argument:
            batched[count_argument] = len(texts)
        return batched
    # With a prompt for each sample, a pipeline wants its other prompts as lists too.
    for name, value in arguments.items():
        if "prompt" in name and isinstance(value, str):
            batched[name] = [value] * len(texts)
    batched["prompt"] = texts
    batched[str(count_argument)] = 1
    return batched


def call_pipeline(
    pipeline: Any,
    arguments: dict[str, Any],
    seeds: list[int],
    report: Callable[[int, int], None],
    wrap_step: StepWrapper | None = None,
) -> Any:
    """Returns the pipeline's output, calling `report(step, total)` as it goes.

    It stops before the first step if the end of a prompt went unread. If the pipeline can read more
    than it does by default, it then starts again and does so.
    """
    try:
        with (
            long_prompts_in_chunks(pipeline, arguments),
            prompts.reading_whole(pipeline, arguments) as check_prompts,
        ):

            def check_and_report(step: int, total: int) -> None:
                if step == 0:
                    check_prompts()
                report(step, total)

            with reporting_steps(pipeline, check_and_report):
                return call_seeded(pipeline, arguments, seeds, wrap_step)
    except prompts.PromptTooLongError:
        longer = prompts.with_longest_length(pipeline, arguments)
        # More padding would change a batch's other pictures, so its requests run one by one.
        if longer is None or isinstance(arguments.get("prompt"), list):
            raise
    return call_pipeline(pipeline, longer, seeds, report, wrap_step)


def uses_global_generator(pipeline: Any) -> bool:
    """Returns whether some of its noise can be seeded only through torch's own generator."""
    return "generator" not in parameters_of(pipeline) or samples_without_generator(
        pipeline.__class__
    )


def call_seeded(
    pipeline: Any, arguments: dict[str, Any], seeds: list[int], wrap_step: StepWrapper | None = None
) -> Any:
    """Calls the pipeline with all of its randomness drawn from these seeds."""
    generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    generator = generators if len(seeds) > 1 else generators[0]
    with torch.no_grad(), ExitStack() as stack:
        if "generator" in parameters_of(pipeline):
            arguments = dict(arguments, generator=generator)
        if uses_global_generator(pipeline):
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.manual_seed(seeds[0])
        scheduler: Any = getattr(pipeline, "scheduler", None)
        if hasattr(scheduler, "step"):
            clamps = clamps_its_prediction(scheduler)
            step = _Step(scheduler, scheduler.step, generator, clamps, wrap_step)
            stack.enter_context(overriding(scheduler, "step", step))
        call = declared_traits(type(pipeline)).call
        return pipeline(**arguments) if call is None else call(pipeline, arguments)


class _Step:
    """A scheduler's `step` that draws from the request's generator, and hides no infinity."""

    def __init__(
        self,
        scheduler: Any,
        step: Callable[..., Any],
        generator: Any,
        clamps: bool,
        wrap: StepWrapper | None = None,
    ) -> None:
        update_wrapper(self, step, updated=())  # Pipelines read its signature.
        self._scheduler = scheduler
        self._generator = generator
        self._clamps = clamps
        if "generator" in inspect.signature(step).parameters:
            step = _with_generator(step, generator)
        if clamps:
            step = exposing_infinities(step)
        self._step = step if wrap is None else wrap(step)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Some pipelines copy their scheduler, as for sound, and the copy must step itself."""
        duplicate = memo.get(id(self._scheduler))
        if duplicate is None:  # Only the scheduler's attributes are being copied, to be put back.
            return self
        step = MethodType(type(duplicate).step, duplicate)
        return _Step(duplicate, step, self._generator, self._clamps)


def _with_generator(step: Callable[..., Any], generator: Any) -> Callable[..., Any]:
    """Gives a step the generator where its pipeline does not, and its noise would be unseeded."""
    position = list(inspect.signature(step).parameters).index("generator")

    @wraps(step)  # Pipelines read its signature.
    def seeded_step(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= position and kwargs.get("variance_noise") is None:
            kwargs.setdefault("generator", generator)
        return step(*args, **kwargs)

    return seeded_step
