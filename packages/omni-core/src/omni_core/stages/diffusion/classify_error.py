"""Decides whether a pipeline's failure is the request's fault, or the stage's."""

import traceback
from collections.abc import Mapping
from typing import Any

import torch

from omni_core.api import InputError, OmniError, Request
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.plugin.errors import summarize
from omni_core.stages.diffusion.arguments import how_to_give
from omni_core.stages.diffusion.outputs import NotFiniteError
from omni_core.stages.diffusion.prompts import texts_of
from omni_core.stages.diffusion.signature import parameters_of

_SIZE_OPTIONS = {"width", "height", "num_frames", "max_sequence_length"}
_CHECKED_OPTIONS = {
    *_SIZE_OPTIONS,
    *("num_inference_steps", "fps", "negative_prompt", "mask_image", "partial_images"),
    *("guidance_scale", "true_cfg_scale", "strength"),
}
"""The options whose values omni checks. Any other reaches the pipeline as the client wrote it."""
_PICTURE_ARGUMENTS = {"image", "control_image", "mask_image"}
_LONGEST_ORDINARY_WORD = 12  # A shorter prompt of one word may be in a message by chance.
_MAX_QUOTED_CHARACTERS = 500
_MACHINE_FAULTS = (OSError, getattr(torch, "AcceleratorError", OSError))
"""The machine's own failures, which a restart may cure."""


# Callers that catch a lack of memory, to ask for less, must still be able to.
class _OverHostMemoryError(InputError, MemoryError):
    pass


class _OverDeviceMemoryError(InputError, torch.OutOfMemoryError):
    pass


class _OutOfDeviceMemoryError(OmniError, torch.OutOfMemoryError):
    pass


def out_of_memory_error(message: str, is_requests_fault: bool) -> OmniError:
    """Returns an error for a device's lack of memory, which is also torch's own class for that."""
    return (_OverDeviceMemoryError if is_requests_fault else _OutOfDeviceMemoryError)(message)


def free_tensors_of(error: BaseException) -> None:
    """Drops the local variables that the tracebacks of an error and of its causes keep alive."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        traceback.clear_frames(cause.__traceback__)
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__


def client_error_for(
    error: Exception, request: Request, pipeline: Any, arguments: Mapping[str, Any], stepped: bool
) -> InputError | None:
    """Returns the error for the client if the request caused this failure, and otherwise None.

    `request` has only the options that its sender chose. `stepped` says whether the pipeline had
    finished a denoising step.
    """
    if isinstance(error, OmniError) and not isinstance(error, NotFiniteError):
        return None
    if isinstance(error, _MACHINE_FAULTS) and not is_out_of_memory(error):
        return None
    cause = _summary_without_prompts(error, arguments)
    message = f"{type(pipeline).__name__} refused the request ({cause})."
    if isinstance(error, ValueError) and "unsafe" in str(error):
        return InputError(message)  # A guardrail has refused the prompt or the result.

    suspects = _suspects(error, request, stepped)
    missing_pictures = (_PICTURE_ARGUMENTS & parameters_of(pipeline).keys()) - arguments.keys()
    failed_a_check = not stepped and _looks_like_argument_check(error, bool(missing_pictures))
    if not suspects and not failed_a_check:
        return None
    if missing_pictures and not stepped:
        remedies = [how_to_give(name) for name in sorted(missing_pictures)]
        message += f" It may need {', '.join(remedies)}."
    if suspects:
        message += f" Check {', '.join(suspects)}."

    if is_out_of_memory(error):
        return _OverDeviceMemoryError(message)
    if isinstance(error, MemoryError):
        return _OverHostMemoryError(message)
    return InputError(message)


def _suspects(error: Exception, request: Request, stepped: bool) -> list[str]:
    """Returns the things in the request that could have caused the error."""
    suspects = [f"`{name}`" for name in sorted(request.options.keys() - _CHECKED_OPTIONS)]
    # A size that does not suit the model fails in the first step, and one too large at any time.
    if not stepped or is_out_of_memory(error) or isinstance(error, MemoryError):
        suspects += [f"`{name}`" for name in sorted(request.options.keys() & _SIZE_OPTIONS)]
        if request.input is not None:
            suspects.append("the input's size")
    return suspects


def _looks_like_argument_check(error: Exception, lacks_a_picture: bool) -> bool:
    """Returns whether the error is like an argument check's, or comes from a picture of None."""
    if isinstance(error, ValueError | TypeError | IndexError):
        return True
    return lacks_a_picture and isinstance(error, AttributeError) and error.obj is None


def _summary_without_prompts(error: Exception, arguments: Mapping[str, Any]) -> str:
    """Returns one line about an error. Some pipelines quote the prompt, and errors get logged."""
    if isinstance(error, OmniError):
        return summarize(error)
    message = str(error)
    for name, text in texts_of(arguments):
        if len(text.split()) > 1 or len(text) > _LONGEST_ORDINARY_WORD:
            message = message.replace(text, f"<{name}>")
    line = f"{type(error).__name__}: {message[:_MAX_QUOTED_CHARACTERS]}".removesuffix(": ")
    return summarize(OmniError(line))
