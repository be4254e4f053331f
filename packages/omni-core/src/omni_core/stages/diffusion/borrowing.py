"""Readies a pipeline that its user has loaded for a stage, and gives it back afterwards."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from omni_core.api import InputError
from omni_core.integrations.optimize import ADAPTERS
from omni_core.integrations.routing import components
from omni_core.internals.step_cache import stateful_hooks
from omni_core.weights.offload.structure import role_of

_denoisers_in_use: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@contextmanager
def borrowing(pipeline: Any) -> Iterator[None]:
    """Keeps the pipeline's denoisers from any other stage, and its models out of training mode."""
    models = components(pipeline)
    denoisers = [model for name, model in models.items() if role_of(name, model) == "dit"]
    if any(denoiser in _denoisers_in_use for denoiser in denoisers):
        raise InputError(
            "Another Omni is running this pipeline's denoiser, and each would change the other's "
            "results. Close that one first."
        )
    adapters = vars(pipeline).get(ADAPTERS)
    loras = tuple(adapters.active) if adapters else ()
    # Dropout draws from torch's own generator, so a seed would not give the same result again.
    training = [part for model in models.values() for part in model.modules() if part.training]
    _denoisers_in_use.update(denoisers)
    for part in training:
        part.training = False
    try:
        yield
    except Exception:  # The stage failed to start, perhaps after it had taken the LoRAs out.
        if adapters:
            vars(pipeline)[ADAPTERS].switch(loras)
        raise
    finally:
        for part in training:
            part.training = True
        _denoisers_in_use.difference_update(denoisers)


def forget_cached_steps(pipeline: Any) -> None:
    """Empties a cache from `enable_cache`, which a pipeline does only if its call ends well."""
    from diffusers.hooks import HookRegistry

    for model in components(pipeline).values():
        if stateful_hooks(model):
            HookRegistry.check_if_exists_or_initialize(model).reset_stateful_hooks()
