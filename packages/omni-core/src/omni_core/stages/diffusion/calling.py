"""Calls a diffusers pipeline once, with a seed for each sample and each prompt read whole."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from omni_core.stages.diffusion import prompts
from omni_core.stages.diffusion.clip_chunks import long_prompts_in_chunks
from omni_core.stages.diffusion.infinities import clamps_its_prediction, exposing_infinities
from omni_core.stages.diffusion.progress import StepBar
from omni_core.stages.diffusion.signature import parameters_of


def with_prompts(
    arguments: dict[str, Any], texts: list[str | None], count: str | None
) -> dict[str, Any]:
    """With a prompt for each sample, a pipeline wants its other prompts as lists too."""
    if len(set(texts)) == 1:
        shared = {} if texts[0] is None else {"prompt": texts[0]}
        return arguments | shared | ({count: len(texts)} if count else {})
    names = (name for name in arguments if "prompt" in name and isinstance(arguments[name], str))
    lists = {name: [arguments[name]] * len(texts) for name in names}
    return arguments | lists | {"prompt": texts, str(count): 1}


def call_pipeline(
    pipeline: Any, arguments: dict[str, Any], seeds: list[int], report: Callable[[int, int], None]
) -> Any:
    """Gives the pipeline's output, or stops before the first step if a prompt's end went unread.

    If the pipeline can read more than it does by default, it then starts again and does so.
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

            pipeline.progress_bar = partial(StepBar, check_and_report)
            return _call(pipeline, arguments, seeds)
    except prompts.PromptTooLongError:
        longer = prompts.with_longest_length(pipeline, arguments)
        # More padding would change a batch's other pictures, so its requests run one by one.
        if longer is None or isinstance(arguments.get("prompt"), list):
            raise
    return call_pipeline(pipeline, longer, seeds, report)


def _call(pipeline: Any, arguments: dict[str, Any], seeds: list[int]) -> Any:
    generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    generator = generators if len(seeds) > 1 else generators[0]
    with torch.no_grad(), ExitStack() as stack:
        if "generator" in parameters_of(pipeline):
            arguments = dict(arguments, generator=generator)
        else:  # The only way to seed it.
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seeds[0])
        if (scheduler := getattr(pipeline, "scheduler", None)) is not None:
            stack.callback(vars(scheduler).pop, "step", None)
            if "generator" in inspect.signature(scheduler.step).parameters:
                # Some pipelines do not pass theirs on, and the scheduler's noise would be unseeded.
                scheduler.step = partial(scheduler.step, generator=generator)
            if clamps_its_prediction(scheduler):
                scheduler.step = exposing_infinities(scheduler.step)
        return pipeline(**arguments)
