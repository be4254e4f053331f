"""Runs `omni generate`."""

import json
import logging
import os
import re
import sys
import time
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from omni_core.cli.flags import OPTION_FLAGS
from omni_core.cli.outputs import (
    check_before_loading,
    options_for_output,
    result_kind,
    wants_timed_lines,
)
from omni_core.cli.prompts import STDIN, read_inputs, read_prompts, require_prompt
from omni_core.cli.settings import runs_on_flags_alone, settings_of
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.config.settings import requested_platform
from omni_core.config.values import format_bytes
from omni_core.options.checks import clean_options
from omni_core.options.request import RequestOptions
from omni_core.plugin import Backend, Host, InputError
from omni_core.plugin.choice import choose, record_of
from omni_core.plugin.discovery import discover
from omni_core.runtime.destination import Destination
from omni_core.runtime.input_files import deployment_files, input_files
from omni_core.runtime.recognition import kinds_of

if TYPE_CHECKING:
    from omni_core.runtime.pipeline import Pipeline

_TEXT_OPTION = re.compile(
    r"(negative_)?prompt(_\d)?|ref_text|lyrics|transcription|instruction|timesignature"
)
"""Matches the options whose value stays text even if it looks like JSON, as 1984 does."""


def run(arguments: Namespace) -> int:
    """Loads a model, runs one request for each prompt or recording, and returns the exit status."""
    # Whatever can be refused without torch is refused first.
    settings = settings_of(arguments)
    options = clean_options(request_options(arguments))
    RequestOptions.parse({"n": arguments.n, "seed": arguments.seed})
    sources = read_inputs(arguments.input, arguments.prompt)
    request_input = sources[0] if len(sources) == 1 else sources or None
    prompts = read_prompts(arguments.prompt)
    stdin = "/dev/stdin" if STDIN in (*arguments.prompt, *arguments.input) else None
    inputs = input_files(request_input, options, settings, arguments.deploy, arguments.model, stdin)
    has_output = arguments.output is not None or arguments.format is not None
    output = "out/" if arguments.output is None else arguments.output
    destination = Destination(output, inputs, arguments.format)
    is_single = arguments.n == 1 and len(prompts) <= 1
    if has_output:
        destination.check(None, is_single)
    _check_platform_and_deploy_file(arguments, settings)
    if not arguments.debug:
        quiet_libraries()

    from omni_core.api import Request
    from omni_core.cli.samples import Samples
    from omni_core.integrations.explain import explain, kernel_calls
    from omni_core.runtime.omni import CommandOmni, pipeline_of
    from omni_core.runtime.several_inputs import output_stems

    expected = Request(seed=0, n=arguments.n, input=request_input, options=options)

    def before_loading(deployment: Deployment) -> None:
        require_prompt(deployment, expected, prompts)
        check_before_loading(deployment, destination, expected, prompts)
        destination.inputs |= deployment_files(deployment)
        if has_output or deployment.stages[-1].kind == "diffusion":
            destination.check(None, is_single)

    with CommandOmni(
        arguments.model, settings, expected, arguments.deploy, before_loading=before_loading
    ) as omni:
        pipeline = pipeline_of(omni)
        _print_memory_plans(pipeline)
        shows_times = wants_timed_lines(pipeline.deployment, options)
        kind = result_kind(pipeline, destination, options)
        options = options_for_output(kind, pipeline, destination, options, shows_times)
        is_saved = has_output or kind != "text"
        if is_saved:
            destination.check(kind, is_single)
        seed, runs = pipeline.prepare_prompts(
            prompts or None, request_input, arguments.n, arguments.seed, options
        )
        # A lone input's output is named by its seed, unless it is asked for as a batch's would be.
        is_batch = len(sources) > 1 or (arguments.format is not None and len(prompts) <= 1)
        stems = output_stems(runs) if is_batch else {}
        if stems and STDIN in arguments.input:
            stems[arguments.input.index(STDIN)] = "stdin"
        saved_to = destination if is_saved else None
        samples = Samples(runs, seed, saved_to, stems, shows_times, arguments.provenance)
        group = pipeline.create_group(samples.runs)
        started = time.perf_counter()
        samples.run(group)
        seconds = time.perf_counter() - started
        _print_summary(pipeline, seconds, group.timings[0], kernel_calls(omni))
        if arguments.explain:
            print(explain(omni) or "Its stages use no kernels.", file=sys.stderr)
    return 0


def request_options(arguments: Namespace) -> dict[str, Any]:
    """Returns the options that the flags give, with None for a flag that was not typed."""
    options = {name: getattr(arguments, flag.dest) for name, flag in OPTION_FLAGS.items()}
    for option in arguments.option:
        name, equals, value = option.partition("=")
        name = name.replace("-", "_")
        if not equals:
            raise InputError(f"--option takes NAME=VALUE, not {option!r}.")
        if options.get(name) is not None:
            raise InputError(f"`{name}` is given twice. Give it once.")
        options[name] = value if _TEXT_OPTION.fullmatch(name) else _parse_value(value)
    return options


def _parse_value(value: str) -> Any:
    """Reads a value as JSON, with true and false in any case, or else keeps it as text."""
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return value


def _check_platform_and_deploy_file(arguments: Namespace, settings: dict[str, Any]) -> None:
    name = requested_platform(arguments.platform)
    # A stage that runs on another machine needs its backend's record here, and not its device.
    may_be_remote = (
        arguments.ray_address or arguments.stage_overrides or not runs_on_flags_alone(arguments)
    )
    if name and may_be_remote:
        backend: Backend | None = record_of(name)
    else:
        backend = choose(discover(Host()), Host(), name).record
    if backend is not None and arguments.model is None:
        resolve_deployment(
            None, arguments.deploy, settings, backend, kinds_of=kinds_of, device_count=None
        )


def _print_memory_plans(pipeline: "Pipeline") -> None:
    """Tells the user of any offload or tiling, since either makes a run slower."""
    for stage in pipeline.local_stages().values():
        plan = getattr(stage, "plan", None)
        if plan is not None and (plan.offload.mode != "none" or plan.tile):
            tiles = f"; the VAE decodes {plan.vae_method.describe()}" if plan.tile else ""
            peak = format_bytes(plan.peak_bytes)
            print(f"Offload: {plan.offload.mode}{tiles}. Expected peak: {peak}.", file=sys.stderr)


def _print_summary(
    pipeline: "Pipeline", seconds: float, timings: Mapping[str, float], calls: Counter[str]
) -> None:
    places = dict.fromkeys(_place_of(pipeline, stage) for stage in pipeline.deployment.stages)
    summary = f"{seconds:.1f} s on {' and '.join(places)}"
    if "first_text" in timings and "first_audio" in timings:
        summary += f", first audio at {timings['first_audio']:.1f} s"
    counts = ", ".join(f"{kernel} {count}" for kernel, count in calls.most_common())
    print(f"{summary}. Kernel calls: {counts or 'none'}.", file=sys.stderr)


def _place_of(pipeline: "Pipeline", stage: StageConfig) -> str:
    if stage.on_ray:
        return f"{stage.platform} (Ray)"
    if stage.platform == pipeline.selector.backend.name:
        return f"{stage.platform} ({pipeline.selector.architecture})"
    return stage.platform


def quiet_libraries() -> None:
    """Silences the libraries, but for download progress and what pipelines say of a request."""
    warnings.simplefilter("ignore")
    for variable in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    logging.getLogger("diffusers.pipelines").setLevel(logging.WARNING)
    for name in ("pipeline_utils", "pipeline_loading_utils"):
        logging.getLogger(f"diffusers.pipelines.{name}").setLevel(logging.ERROR)
    for name in ("models", "modular_pipelines"):  # Their errors are also raised.
        logging.getLogger(f"diffusers.{name}").setLevel(logging.CRITICAL)
