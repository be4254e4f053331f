"""Reads what a single file says that its UNet predicts, which `from_single_file` passes over.

A model that predicts velocity gives only noise under a scheduler that expects noise.
"""

import inspect
from typing import Any

import yaml

from omni_core.api import InputError
from omni_core.checkpoints.weights_file import WeightsFile
from omni_core.plugin.errors import summarize

_PREDICTION_TYPES = {"v": "v_prediction", "epsilon": "epsilon", "eps": "epsilon"}
_ZERO_SNR = "rescale_betas_zero_snr"


def stated_prediction(file: WeightsFile) -> str | None:
    """Returns diffusers' `prediction_type` for a file, or None if nothing states it."""
    if "v_pred" in file.tensors:
        return "v_prediction"
    stated = _parameterization_beside(file) or file.metadata.get("modelspec.prediction_type")
    return _PREDICTION_TYPES.get(str(stated))


def scheduler_changes(file: WeightsFile, trusts_epsilon: bool) -> dict[str, Any]:
    """Returns the keys of a scheduler's configuration that a denoiser's file sets.

    Args:
        trusts_epsilon: Tools write "epsilon" unasked, so it must not outrank a user's own base.
    """
    changes: dict[str, Any] = {}
    prediction = stated_prediction(file)
    if prediction == "v_prediction" or (prediction and trusts_epsilon):
        changes["prediction_type"] = prediction
    if "ztsnr" in file.tensors:
        # Such a model must start from the very last timestep, at which all is noise.
        changes |= {_ZERO_SNR: True, "timestep_spacing": "trailing"}
    return changes


def change_scheduler(pipeline: Any, changes: dict[str, Any]) -> None:
    """Gives a pipeline the scheduler that its denoiser's file asks for."""
    from diffusers import EulerDiscreteScheduler

    config = getattr(getattr(pipeline, "scheduler", None), "config", {})
    is_flow = config.get("prediction_type") not in _PREDICTION_TYPES.values()
    if is_flow or all(config.get(key) == value for key, value in changes.items()):
        return
    scheduler_class: Any = type(pipeline.scheduler)
    if not changes.keys() <= inspect.signature(scheduler_class).parameters.keys():
        scheduler_class = EulerDiscreteScheduler
    pipeline.register_modules(scheduler=scheduler_class.from_config(config, **changes))


def _parameterization_beside(file: WeightsFile) -> object:
    """Reads the training configuration that model sites offer beside a file, under its name."""
    path = file.beside.get("yaml")
    if path is None:
        return None
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{path} may say what {file.name} predicts, and is damaged ({summarize(error)}). "
            "Download it again, or remove it."
        ) from error
    try:
        return content["model"]["params"].get("parameterization", "eps")
    except (TypeError, KeyError, AttributeError):  # It is some other file, such as a deploy file.
        return None
