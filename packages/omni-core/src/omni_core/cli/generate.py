"""`omni generate`."""

import json
import logging
import os
import re
import sys
import time
import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_core.cli.prompts import STDIN, read_prompts, require_prompt
from omni_core.cli.settings import is_alone, settings_of
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.config.settings import requested_platform
from omni_core.config.values import in_bytes
from omni_core.options.checks import MAX_SAMPLES, MAX_SEED, clean_options, whole_number
from omni_core.plugin import Backend, Host, InputError
from omni_core.plugin.choice import choose, record_of
from omni_core.plugin.discovery import discover
from omni_core.runtime.destination import Destination
from omni_core.runtime.input_files import deployment_files, input_files
from omni_core.runtime.recognition import kinds_of

if TYPE_CHECKING:
    from omni_core.runtime.omni import Omni

_KINDS = {
    "Picture": "image",
    "Video": "video",
    "Audio": "audio",
    "Text": "text",
    "Actions": "actions",
}


def run(arguments: Namespace) -> int:
    # Whatever can be refused without torch is refused first.
    settings = settings_of(arguments)
    options = clean_options(_options(arguments))
    whole_number("n", arguments.n, 1, MAX_SAMPLES)
    whole_number("seed", arguments.seed or 0, 0, MAX_SEED)
    for path in arguments.input or ():
        if not Path(path).is_file():
            raise InputError(f"The input {path!r} is not a file. Check its path.")
    given = arguments.input[0] if len(arguments.input or ()) == 1 else arguments.input
    prompts = read_prompts(arguments.prompt)
    stdin = "/dev/stdin" if STDIN in arguments.prompt else None
    inputs = input_files(given, options, settings, arguments.deploy, arguments.model, stdin)
    destination = Destination("out/" if arguments.output is None else arguments.output, inputs)
    is_single = arguments.n == 1 and len(prompts) <= 1
    if arguments.output is not None:
        destination.check(None, is_single)
    name = requested_platform(arguments.platform)
    may_be_remote = arguments.ray_address or arguments.stage_overrides or not is_alone(arguments)
    if name and may_be_remote:
        backend: Backend | None = record_of(name)
    else:
        backend = choose(discover(Host()), Host(), name).record
    if backend is not None and arguments.model is None:
        resolve_deployment(
            None, arguments.deploy, settings, backend, kinds_of=kinds_of, device_count=None
        )
    if not arguments.debug:
        quiet_libraries()

    from omni_core.api import Request
    from omni_core.cli.samples import Samples
    from omni_core.integrations.explain import explain, kernel_calls
    from omni_core.runtime.omni import Omni

    expected = Request(seed=0, n=arguments.n, input=given, options=options)

    def before_loading(deployment: Deployment) -> None:
        require_prompt(deployment, expected, prompts)
        destination.inputs |= deployment_files(deployment)
        if arguments.output is not None or deployment.stages[-1].kind == "diffusion":
            destination.check(None, is_single)

    with Omni._for_command(
        arguments.model, settings, expected, arguments.deploy, before_loading=before_loading
    ) as omni:
        _announce(omni)
        kinds = [_KINDS.get(pool.info.makes.__name__) for pool in omni._runtime.pools.values()]
        if "text" in kinds and destination.kind == "text":
            options.setdefault("modalities", ["text"])
        kind = "text" if options.get("modalities") in ("text", ["text"]) else kinds[-1]
        if kind == "video" and options.get("num_frames") == 1 and destination.kind == "image":
            kind = "image"
        is_saved = arguments.output is not None or kind != "text"
        if is_saved:
            destination.check(kind, is_single)
        seed, jobs = omni._prepare(prompts or None, given, arguments.n, arguments.seed, options)
        samples = Samples(jobs, seed, destination if is_saved else None)
        call, started = omni._runtime.call(samples.jobs), time.perf_counter()
        samples.run(call)
        seconds, timings = time.perf_counter() - started, call.timings[0]
        calls = ", ".join(f"{name} {n}" for name, n in kernel_calls(omni).most_common())
        platform = _platforms(omni)
        speaks = timings.keys() >= {"first_text", "first_audio"}
        first = f", first audio at {timings['first_audio']:.1f} s" if speaks else ""
        counted = f" Kernel calls: {calls or 'none'}." if omni._stages else ""
        print(f"{seconds:.1f} s on {platform}{first}.{counted}", file=sys.stderr)
        if arguments.explain:
            print(explain(omni) or "Its stages run elsewhere, or use no kernels.", file=sys.stderr)
    return 0


def _platforms(omni: "Omni") -> str:
    def where(stage: StageConfig) -> str:
        if stage.on_ray:
            return f"{stage.platform} (Ray)"
        is_open = stage.platform == omni._selector.backend.name
        return f"{stage.platform} ({omni._selector.architecture})" if is_open else stage.platform

    return " and ".join(dict.fromkeys(map(where, omni._runtime.deployment.stages)))


def _announce(omni: "Omni") -> None:
    for stage in omni._stages.values():
        plan = getattr(stage, "plan", None)
        if plan is not None and (plan.offload.mode != "none" or plan.tile):
            tiles = f"; the VAE decodes {plan.vae_method.describe()}" if plan.tile else ""
            peak = in_bytes(plan.peak)
            print(f"Offload: {plan.offload.mode}{tiles}. Expected peak: {peak}.", file=sys.stderr)


def _options(arguments: Namespace) -> dict[str, Any]:
    options = {
        "num_inference_steps": arguments.steps,
        "size": arguments.size,
        "num_frames": arguments.frames,
        "scheduler": arguments.scheduler,
        "max_tokens": arguments.max_tokens,
        "temperature": arguments.temperature,
        "voice": arguments.request_voice,
        "language": arguments.request_language,
    }
    for option in arguments.option:
        name, equals, value = option.partition("=")
        name = name.replace("-", "_")
        if not equals:
            raise InputError(f"--option takes NAME=VALUE, not {option!r}.")
        if options.get(name) is not None:
            raise InputError(f"`{name}` is given twice. Give it once.")
        is_text = re.fullmatch(r"(negative_)?prompt(_\d)?|ref_text", name)
        options[name] = value if is_text else _parse(value)
    return options


def _parse(value: str) -> Any:
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return value


def quiet_libraries() -> None:
    """Keeps download progress, and what pipelines say about a request, such as a cut prompt."""
    warnings.simplefilter("ignore")
    for variable in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    logging.getLogger("diffusers.pipelines").setLevel(logging.WARNING)
    for name in ("pipeline_utils", "pipeline_loading_utils"):
        logging.getLogger(f"diffusers.pipelines.{name}").setLevel(logging.ERROR)
    for name in ("models", "modular_pipelines"):  # Their errors are also raised.
        logging.getLogger(f"diffusers.{name}").setLevel(logging.CRITICAL)
