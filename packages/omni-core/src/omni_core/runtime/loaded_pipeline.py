"""Fits a deployment to a pipeline that its user has loaded, and that stays in this process."""

from dataclasses import replace
from typing import Any

from omni_core.api import InputError
from omni_core.config.deploy.resolved import Deployment, StageConfig

_REMEDIES = {
    "revision": "Give it to `from_pretrained`",
    "variant": "Give it to `from_pretrained`",
    "base_model": "Give it to `from_single_file`, as `config`",
    "components": "Give the parts to `from_pretrained` or `from_pipe`",
    "quantized_files": "Load the file with `load_quantized`",
    "ip_adapter": "Call the pipeline's `load_ip_adapter`",
    "textual_inversion": "Call the pipeline's `load_textual_inversion`",
}
"""By setting that applies only while a model loads, how to have its effect on a loaded one."""


def with_loaded_pipeline(deployment: Deployment, name: str, pipeline: Any) -> Deployment:
    """Returns the deployment, with the pipeline given to the stage whose model has its name."""
    takers = [stage for stage in deployment.stages if stage.model == name]
    if len(takers) != 1 or takers[0].kind != "diffusion":
        raise InputError(
            "A loaded pipeline runs as one diffusion stage. Leave the model out of that stage in "
            "the deploy file, and name one in every other."
        )
    _check_stage(takers[0], pipeline)
    stages = [
        replace(stage, loaded_pipeline=pipeline) if stage is takers[0] else stage
        for stage in deployment.stages
    ]
    return replace(deployment, stages=tuple(stages))


def _check_stage(stage: StageConfig, pipeline: Any) -> None:
    if not stage.in_process or len(stage.replicas) > 1:
        raise InputError(
            "A loaded pipeline can run only in this process, so it has no workers, replicas or "
            "ranks. For those, save it with `save_pretrained`, and give that folder."
        )
    for name, remedy in _REMEDIES.items():
        if getattr(stage.settings, name):
            raise InputError(f"`{name}` cannot change a pipeline that is loaded. {remedy}.")
    dtype = stage.settings.dtype
    if stage.settings.was_given("dtype") and str(pipeline.dtype) != f"torch.{dtype}":
        raise InputError(
            f"This pipeline is in {pipeline.dtype}, and `dtype` is {dtype}. Load it with "
            f"`torch_dtype=torch.{dtype}`, or leave `dtype` out."
        )
