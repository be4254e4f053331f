"""Runs a batch again under a thriftier plan, if an automatic one runs out of memory."""

from collections.abc import Callable

from omni_core.api import InputError, OmniError
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.plugin.errors import summarize
from omni_core.stages.diffusion.batching import Batch
from omni_core.stages.diffusion.classify_error import free_tensors_of, out_of_memory_error
from omni_core.stages.diffusion.model import LoadedModel

_AGAIN = "again, after stepping down to a thriftier plan"
_REMEDY = (
    "Ask for a smaller size, quantize the model, stop other programs on the device, or give a "
    "lower --max-memory."
)


def serve_stepping_down(serve: Callable[[Batch], None], batch: Batch, model: LoadedModel) -> None:
    """Serves a batch, and steps down at most once for any request.

    No member gets any of its chunks twice.
    """
    has_stepped_down = any(member.has_stepped_down for member in batch.members)
    try:
        serve(batch)
    except RuntimeError as error:
        # A batch that has company runs again alone first.
        if not (is_out_of_memory(error) and model.is_automatic and batch.is_alone()):
            raise
        failure = _explained(error, _AGAIN if has_stepped_down else "under the thriftiest plan")
        free_tensors_of(error)
    else:
        return
    if not has_stepped_down and model.can_step_down:
        batch.steps_down = True
        for member in batch.members:
            member.has_stepped_down = True
        try:
            serve(batch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            failure = _explained(error, _AGAIN)
            free_tensors_of(error)
        else:
            return
    # It is raised apart from its cause, whose traceback would keep the model for as long as the
    # caller keeps the error, and so get in the way of loading a smaller one.
    raise failure


def _explained(error: Exception, when: str) -> OmniError:
    # An error that blames the request only wraps the device's own.
    cause = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
    message = f"The device ran out of memory {when} ({summarize(cause).rstrip('.')}). {_REMEDY}"
    return out_of_memory_error(message, isinstance(error, InputError))
