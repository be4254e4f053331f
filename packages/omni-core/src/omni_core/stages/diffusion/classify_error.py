"""Decides whether a pipeline's failure is the request's fault, or the stage's."""

from collections.abc import Mapping
from typing import Any

import torch

from omni_core.api import InputError, OmniError, Request
from omni_core.plugin.errors import summarize
from omni_core.stages.diffusion.arguments import how_to_give
from omni_core.stages.diffusion.outputs import NotFiniteError
from omni_core.stages.diffusion.prompts import texts_of
from omni_core.stages.diffusion.signature import parameters_of

_SIZES = {"width", "height", "num_frames", "max_sequence_length"}
_CHECKED = {
    *_SIZES,
    *("num_inference_steps", "fps", "negative_prompt", "mask_image"),
    *("guidance_scale", "true_cfg_scale", "strength"),
}
_LONGEST_ORDINARY_WORD = 12  # A shorter prompt of one word may be in a message by chance.
# The machine's own failures, which a restart may cure.
_FAULTS = (OSError, getattr(torch, "AcceleratorError", OSError))


# Callers that catch a lack of memory, to ask for less, must still be able to.
class _OverHostMemoryError(InputError, MemoryError):
    pass


class _OverDeviceMemoryError(InputError, torch.OutOfMemoryError):
    pass


def refusal(
    error: Exception, request: Request, pipeline: Any, arguments: Mapping[str, Any], stepped: bool
) -> InputError | None:
    """None if the stage is at fault. `request` has only the options that its sender chose."""
    if isinstance(error, (OmniError, *_FAULTS)) and not isinstance(error, NotFiniteError):
        return None
    cause = _without_prompts(error, arguments)
    if isinstance(error, ValueError) and "unsafe" in str(error):  # A guardrail, at either end.
        return InputError(f"{type(pipeline).__name__} refused the request ({cause}).")
    suspects = [f"`{name}`" for name in sorted(request.options.keys() - _CHECKED)]
    # A size that does not suit the model fails in the first step, and one too large at any time.
    if not stepped or isinstance(error, torch.OutOfMemoryError | MemoryError):
        suspects += [f"`{name}`" for name in sorted(request.options.keys() & _SIZES)]
        suspects += ["the input's size"] * (request.input is not None)
    pictures = {"image", "control_image", "mask_image"} & parameters_of(pipeline).keys()
    absent = ", ".join(map(how_to_give, sorted(pictures - arguments.keys())))
    # Pipelines check their arguments before their first step, or trip over a picture of None.
    is_checking = isinstance(error, ValueError | TypeError | IndexError)
    is_checking |= isinstance(error, AttributeError) and error.obj is None and bool(absent)
    if not (suspects or (is_checking and not stepped)):
        return None
    hints = f" It may need {absent}." if absent and not stepped else ""
    hints += f" Check {', '.join(suspects)}." if suspects else ""
    kind = _OverHostMemoryError if isinstance(error, MemoryError) else InputError
    kind = _OverDeviceMemoryError if isinstance(error, torch.OutOfMemoryError) else kind
    return kind(f"{type(pipeline).__name__} refused the request ({cause}).{hints}")


def _without_prompts(error: Exception, arguments: Mapping[str, Any]) -> str:
    """One line about an error. Some pipelines quote the prompt, and errors get logged."""
    if isinstance(error, OmniError):
        return summarize(error)
    message = str(error)
    for name, text in texts_of(arguments):
        if len(text.split()) > 1 or len(text) > _LONGEST_ORDINARY_WORD:
            message = message.replace(text, f"<{name}>")
    return summarize(OmniError(f"{type(error).__name__}: {message[:500]}".removesuffix(": ")))
