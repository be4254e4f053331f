"""Fits a stage's dtype to the device that it runs on.

A deployment is resolved in the driver, whose device may be of another generation than a worker's,
or which may have none. So whichever process opens a stage asks its own device again.
"""

from dataclasses import replace

import torch

from omni_core.config.defaults import default_layers
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.keys import warn_once
from omni_core.config.layers import flattened
from omni_core.config.sources import SourceKind
from omni_core.config.values import Frozen
from omni_core.kernels.selection import Selector
from omni_core.plugin import InputError

_NARROW_RANGE = (
    "Some models overflow or clip their values in float16. If a result is refused for NaNs, or "
    "looks wrong, choose the dtype float32."
)


def fit_dtype(config: StageConfig, selector: Selector) -> StageConfig:
    """Returns the stage with this device's default dtype, unless someone chose one.

    Raises:
        InputError: The device cannot compute in the dtype that was chosen.
    """
    if not config.settings.was_given("dtype"):
        config = _with_default_dtype(config, selector)
    try:
        warning = selector.platform.check_dtype(getattr(torch, config.settings.dtype))
    except InputError as error:
        raise config.source_of("dtype").refusal(error) from error
    if warning is not None:
        warn_once(warning)
    return config


def _with_default_dtype(config: StageConfig, selector: Selector) -> StageConfig:
    device_default = selector.platform.default_dtype()
    if device_default is None and config.source_of("dtype").kind is not SourceKind.PLATFORM:
        return config
    if device_default is not None and device_default.value == "float16":
        warn_once(f"The default dtype here is float16: {device_default.reason}. {_NARROW_RANGE}")
    default = flattened(default_layers(selector.backend.defaults, config.kind, ["dtype"]))
    if not default:
        return config
    settings = replace(
        config.settings,
        dtype=default["dtype"],
        sources=Frozen({**config.settings.sources, **default.sources}),
    )
    return replace(
        config,
        settings=settings,
        values=Frozen({**config.values, **default}),
        sources=Frozen({**config.sources, **default.sources}),
    )
