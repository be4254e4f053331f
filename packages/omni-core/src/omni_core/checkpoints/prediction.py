"""Reads what a single file says that its UNet predicts, which `from_single_file` passes over.

A model that predicts velocity gives only noise under a scheduler that expects noise.
"""

import inspect
from typing import Any

import yaml

from omni_core.api import InputError
from omni_core.checkpoints.weights_file import WeightsFile
from omni_core.plugin.errors import summarize

_PREDICTION_TYPES = {
    "v": "v_prediction",
    "v_prediction": "v_prediction",
    "eps": "epsilon",
    "epsilon": "epsilon",
}
_ZERO_SNR = "rescale_betas_zero_snr"


def stated_prediction(file: WeightsFile) -> str | None:
    """Returns diffusers' `prediction_type` for a file, or None if nothing states it."""
    if "v_pred" in file.tensors:
        return "v_prediction"
    if beside := _parameterization_beside(file):
        if beside not in _PREDICTION_TYPES:
            raise InputError(
                f"{file.beside['yaml']} says that {file.name} predicts {beside!r:.40}. Set its "
                "`parameterization` to v or eps."
            )
        return _PREDICTION_TYPES[beside]
    if file.metadata.get("ss_v_parameterization") == "True":  # kohya's trainer writes this.
        return "v_prediction"
    return _PREDICTION_TYPES.get(file.metadata.get("modelspec.prediction_type", ""))


def scheduler_for(file: WeightsFile, pipeline: Any, trusts_epsilon: bool = False) -> Any:
    """Returns the scheduler that a UNet's file asks for, or None if the pipeline's own serves.

    Args:
        trusts_epsilon: Tools write "epsilon" unasked, so it must not outrank a user's own base.
    """
    from diffusers import EulerDiscreteScheduler

    changes = _scheduler_changes(file, trusts_epsilon)
    config = getattr(getattr(pipeline, "scheduler", None), "config", {})
    is_flow = config.get("prediction_type") not in _PREDICTION_TYPES.values()
    if is_flow or all(config.get(key) == value for key, value in changes.items()):
        return None
    scheduler_class: Any = type(pipeline.scheduler)
    if not changes.keys() <= inspect.signature(scheduler_class).parameters.keys():
        scheduler_class = EulerDiscreteScheduler
    return scheduler_class.from_config(config, **changes)


def _scheduler_changes(file: WeightsFile, trusts_epsilon: bool) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    prediction = stated_prediction(file)
    if prediction == "v_prediction" or (prediction and trusts_epsilon):
        changes["prediction_type"] = prediction
    if "ztsnr" in file.tensors:
        # Such a model must start from the very last timestep, at which all is noise.
        changes |= {_ZERO_SNR: True, "timestep_spacing": "trailing"}
    return changes


def _parameterization_beside(file: WeightsFile) -> str | None:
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
    if content is None:
        raise InputError(
            f"{path} should say what {file.name} predicts, and is empty. Download it again, or "
            "remove it."
        )
    try:
        return str(content["model"]["params"].get("parameterization", "eps")).strip().lower()
    except (TypeError, KeyError, AttributeError):  # It is some other file, such as a deploy file.
        return None
