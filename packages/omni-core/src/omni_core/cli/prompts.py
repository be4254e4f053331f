"""Reads the prompts and inputs of `omni generate`, and notices early when one is missing."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.config.values import format_bytes
from omni_core.options.checks import text
from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.plugin import InputError, OmniError

if TYPE_CHECKING:
    from omni_core.api import Request

STDIN = "-"
MAX_STDIN_BYTES = 2 * 2**30
"""`--input -` is held in memory. This is enough for 12 hours of 16 kHz mono WAV."""

_READ_BYTES = 2**20


def read_inputs(flags: Sequence[str], prompt_flags: Sequence[str]) -> list[str | bytes]:
    """Returns the path of each `--input`, with standard input's bytes in place of "-"."""
    if STDIN in flags and [*flags, *prompt_flags].count(STDIN) > 1:
        raise InputError("Standard input can be read only once. Give `-` to one flag.")
    for path in flags:
        if path != STDIN and not Path(path).is_file():
            raise InputError(
                f"The input {path!r} is not a file. Check its path, or pipe it to `--input -`."
            )
    return [_read_stdin_bytes() if path == STDIN else path for path in flags]


def _read_stdin_bytes() -> bytes:
    content = io.BytesIO()
    try:
        size = os.fstat(0).st_size  # A file that the shell redirects can be refused unread.
        with open(0, "rb", closefd=False) as stdin:
            while size <= MAX_STDIN_BYTES and (block := stdin.read(_READ_BYTES)):
                content.write(block)
                size = content.tell()
    except OSError as error:
        raise InputError(
            f"Cannot read standard input ({error.strerror}). Pipe a file in, or give its path."
        ) from error
    if size > MAX_STDIN_BYTES:
        raise InputError(
            f"Standard input has over {format_bytes(MAX_STDIN_BYTES)}. Save it as a file, and give "
            "its path."
        )
    if not size:
        raise InputError("Standard input is empty. Pipe a file in, or give its path.")
    return content.getvalue()


def read_prompts(flags: Sequence[str]) -> list[str]:
    """Returns the text of each `--prompt`, with standard input in place of "-"."""
    if flags.count(STDIN) > 1:
        raise InputError("Standard input holds only one prompt. Give `--prompt -` once.")
    return [_read_stdin() if prompt == STDIN else text("prompt", prompt) for prompt in flags]


def _read_stdin() -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as stdin:
            prompt = stdin.read(MAX_TEXT_LENGTH + 1)
            is_too_long = bool(stdin.read(1))
    except UnicodeDecodeError as error:
        raise InputError(
            f"Standard input is not UTF-8 text (it has the byte {error.object[error.start]:#04x}). "
            "Save it as UTF-8, or convert it with `iconv -f ENCODING -t utf-8`."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot read standard input ({error.strerror}). Pipe the prompt in, or give its text."
        ) from error
    prompt = prompt.rstrip("\n")  # As the shell's $(cat FILE) does.
    if is_too_long or len(prompt) > MAX_TEXT_LENGTH:
        raise InputError(
            f"Standard input has over {MAX_TEXT_LENGTH} characters. Shorten the prompt. A voice "
            "can read a longer text from `--input -`."
        )
    if "\0" in prompt:
        raise InputError("Standard input has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not prompt.strip():
        raise InputError("Standard input is empty. Pipe the prompt in, or give its text.")
    return prompt


def require_prompt(deployment: Deployment, request: "Request", prompts: Sequence[str]) -> None:
    """Refuses a missing prompt before any weights are downloaded or loaded.

    No stage has started, so this goes by the kinds of omni's own, and refuses only what is sure to
    fail. Each stage makes the full check once it has loaded.
    """
    stages = list(deployment.stages)
    if request.input is None and stages[0].kind == "transcribe":
        if len(stages) == 1:
            raise InputError("There is no sound to transcribe. Give it with --input FILE.")
        del stages[0]  # A request with no recording skips the stage that listens.
    running = {stage.stage_id for stage in stages}
    for stage in stages:
        is_given_the_prompt = running.isdisjoint(stage.inputs)
        if is_given_the_prompt and _lacks_prompt(stage, request, prompts):
            or_a_file = ", or a text file with --input" if stage.kind == "speech" else ""
            raise InputError(f"{stage.model} needs a prompt. Give one with --prompt{or_a_file}.")


def _lacks_prompt(stage: StageConfig, request: "Request", prompts: Sequence[str]) -> bool:
    options = {**(stage.values.get("default_sampling_params") or {}), **request.options}
    match stage.kind:
        case "speech":  # It may read its text from a file.
            if not prompts:
                return request.input is None
            return not all(prompt.strip() for prompt in prompts)
        case "action":
            return not prompts
        case "embed":
            return not prompts and "texts" not in options
        case "text":  # A model that sees or hears may be given only a picture or a recording.
            return not prompts and request.input is None and not options.get("messages")
        case "diffusion":  # An empty prompt is a real one here.
            return not prompts and "prompt_embeds" not in options and _takes_prompt(stage)
    return False


def _takes_prompt(stage: StageConfig) -> bool:
    """Returns whether a diffusion model reads a prompt, going by its configuration files alone."""
    from omni_core.runtime.stage_loading import diffusion_class_of

    try:
        return diffusion_class_of(stage).needs_prompt(stage)
    except OmniError:
        # The model may be on another machine. If it is really at fault, loading it says why.
        return False
