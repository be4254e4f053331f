"""`omni generate`."""

import json
import logging
import os
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from omni_core.config.options import MAX_SAMPLES, MAX_SEED, clean_options, whole_number
from omni_core.config.settings import requested_platform
from omni_core.plugin import Host, InputError
from omni_core.plugin.choice import choose
from omni_core.plugin.discovery import discover
from omni_core.runtime.files import Destination

_SETTINGS = ("platform", "dtype", "attention", "trust_remote_code", "allow_pickle")


def run(arguments: Namespace) -> int:
    # Whatever can be refused without torch is refused first.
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

    from tqdm import tqdm

    from omni_core.api import Audio, Chunk, Progress, Video
    from omni_core.integrations.explain import explain, kernel_calls
    from omni_core.runtime.omni import Omni

    with Omni(arguments.model, **{name: getattr(arguments, name) for name in _SETTINGS}) as omni:
        stage, selector = omni._stage, omni._selector
        destination.check({Video: "video", Audio: "audio"}.get(stage.makes, "image"))
        requests = omni._requests(
            arguments.prompt, arguments.input, arguments.n, arguments.seed, options
        )
        bar: Any = None

        def show(chunk: Chunk) -> None:
            nonlocal bar
            if isinstance(chunk, Progress):
                if bar is None:
                    bar = tqdm(desc="Generating", total=chunk.total, unit="step")
                bar.total = chunk.total
                bar.update(chunk.step - bar.n)

        try:
            (result,) = omni._run(requests, show)
        finally:
            if bar is not None:
                bar.close()
        for path in result.save(arguments.output):
            print(path)
        calls = ", ".join(f"{name} {n}" for name, n in kernel_calls(stage.pipeline).most_common())
        print(
            f"Seed {result.seed}, {result.timings['total']:.1f} s on {selector.backend.name} "
            f"({selector.architecture}). Kernel calls: {calls or 'none'}.",
            file=sys.stderr,
        )
        if arguments.explain:
            print(explain(stage.pipeline), file=sys.stderr)
    return 0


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
        try:
            options[name] = value if "prompt" in name else json.loads(value)
        except (ValueError, RecursionError):
            options[name] = value
    return options


def quiet_libraries() -> None:
    """Keeps download progress, and what pipelines say about a request, such as a cut prompt."""
    warnings.simplefilter("ignore")
    for variable in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    logging.getLogger("diffusers.pipelines").setLevel(logging.WARNING)
    logging.getLogger("diffusers.pipelines.pipeline_utils").setLevel(logging.ERROR)
    logging.getLogger("diffusers.models").setLevel(logging.CRITICAL)  # Its errors are also raised.
