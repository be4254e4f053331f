"""`omni generate`."""

import json
import logging
import os
import re
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_core.cli.settings import settings_of
from omni_core.config.options import MAX_SAMPLES, MAX_SEED, clean_options, whole_number
from omni_core.config.settings import requested_platform
from omni_core.config.values import in_bytes
from omni_core.plugin import Host, InputError
from omni_core.plugin.choice import choose
from omni_core.plugin.discovery import discover
from omni_core.runtime.files import Destination

if TYPE_CHECKING:
    from omni_core import api
    from omni_core.runtime.omni import Omni


def run(arguments: Namespace) -> int:
    # Whatever can be refused without torch is refused first.
    settings = settings_of(arguments)
    options = clean_options(_options(arguments))
    whole_number("n", arguments.n, 1, MAX_SAMPLES)
    whole_number("seed", arguments.seed or 0, 0, MAX_SEED)
    if arguments.input is not None and not Path(arguments.input).is_file():
        raise InputError(f"The input {arguments.input!r} is not a file. Check its path.")
    destination = Destination(arguments.output)
    destination.check()
    choose(discover(Host()), Host(), requested_platform(arguments.platform))
    if not arguments.debug:
        quiet_libraries()

    from omni_core.api import Audio, Request, Video
    from omni_core.integrations.explain import explain, kernel_calls
    from omni_core.runtime.omni import Omni

    expected = Request(seed=0, n=arguments.n, input=arguments.input, options=options)
    with Omni._for_command(arguments.model, settings, expected) as omni:
        _announce(omni)
        destination.check({Video: "video", Audio: "audio"}.get(omni._stage.makes, "image"))
        (request,) = omni._requests(
            arguments.prompt, arguments.input, arguments.n, arguments.seed, options
        )
        seconds = _generate(omni, request, arguments.output)
        calls = ", ".join(f"{name} {n}" for name, n in kernel_calls(omni).most_common())
        platform = f"{omni._selector.backend.name} ({omni._selector.architecture})"
        print(f"{seconds:.1f} s on {platform}. Kernel calls: {calls or 'none'}.", file=sys.stderr)
        if arguments.explain:
            print(explain(omni), file=sys.stderr)
    return 0


def _announce(omni: "Omni") -> None:
    plan = omni._stage.plan
    if plan is not None and (plan.offload.mode != "none" or plan.tile):
        tiles = f", VAE tiles of {plan.tile}" if plan.tile else ""
        peak = in_bytes(plan.peak)
        print(f"Offload: {plan.offload.mode}{tiles}. Expected peak: {peak}.", file=sys.stderr)


def _generate(omni: "Omni", request: "api.Request", output: str) -> float:
    """Shows progress, and saves the finished samples even if a later one fails or is stopped."""
    from tqdm import tqdm

    from omni_core.api import Progress
    from omni_core.runtime.result import Result

    finished = Result(seed=request.seed)
    bar: Any = None

    def show(chunk: "api.Chunk") -> None:
        nonlocal bar
        finished._add(chunk)
        if isinstance(chunk, Progress):
            if bar is None:
                bar = tqdm(
                    desc=f"Generating from seed {request.seed}", total=chunk.total, unit="step"
                )
            bar.total = chunk.total
            bar.update(chunk.step - bar.n)

    try:
        return omni._run([request], show)[0].timings["total"]
    finally:
        if bar is not None:
            bar.close()
        if finished.images or finished.videos or finished.audios:
            print(*finished.save(output), sep="\n")


def _options(arguments: Namespace) -> dict[str, Any]:
    options = {
        "num_inference_steps": arguments.steps,
        "size": arguments.size,
        "num_frames": arguments.frames,
        "scheduler": arguments.scheduler,
    }
    for option in arguments.option:
        name, equals, value = option.partition("=")
        name = name.replace("-", "_")
        if not equals:
            raise InputError(f"--option takes NAME=VALUE, not {option!r}.")
        if options.get(name) is not None:
            raise InputError(f"`{name}` is given twice. Give it once.")
        options[name] = value if re.fullmatch(r"(negative_)?prompt(_\d)?", name) else _parse(value)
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
    logging.getLogger("diffusers.pipelines.pipeline_utils").setLevel(logging.ERROR)
    logging.getLogger("diffusers.models").setLevel(logging.CRITICAL)  # Its errors are also raised.
