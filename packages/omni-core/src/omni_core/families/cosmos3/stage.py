"""Cosmos3 as a diffusion stage, whose operator may turn the guardrail off."""

import logging

from omni_core.api import StageSetup
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.stages.diffusion.stage import DiffusionStage

log = logging.getLogger("omni_core")


class Cosmos3Stage(DiffusionStage):
    """A Cosmos3Stage runs Cosmos3, with its guardrail unless `model_config` says otherwise."""

    def __init__(self, setup: StageSetup) -> None:
        config = StageConfig.from_spec(setup)
        if config.settings.quantization:  # Before the weights download.
            self.check_model(setup)
        super().__init__(setup, _open_checkpoint(config, weights=True))
        if _wants_guardrail(config) is False and self._model.ranks.control.rank == 0:
            log.warning(
                "Cosmos3's guardrail is off, so prompts and videos go unchecked. Its makers' "
                "licence requires a guardrail. To turn it on, remove `guardrails` from "
                "`model_config`."
            )

    @classmethod
    def inspect_checkpoint(cls, config: StageConfig) -> tuple[Checkpoint, Settings]:
        return _open_checkpoint(config, weights=False), config.settings


def _wants_guardrail(config: StageConfig) -> bool | None:
    """Returns the operator's choice, or None if the checkpoint decides."""
    choice: bool | None = (config.values.get("model_config") or {}).get("guardrails")
    return choice


def _open_checkpoint(config: StageConfig, weights: bool) -> Checkpoint:
    arguments: dict[str, object] = {}
    if _wants_guardrail(config) is True:
        arguments = {"enable_safety_checker": True}
    elif _wants_guardrail(config) is False:
        arguments = {"enable_safety_checker": False, "safety_checker": None}
    return Checkpoint(config.model or "", config.settings, weights, arguments=arguments)
