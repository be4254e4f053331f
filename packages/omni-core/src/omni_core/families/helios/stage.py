"""Helios as a diffusion stage, with its makers' defaults for each of its three checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from omni_core.api import Chunk, InputError, Request, StageSetup, StageSpec
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.helios.options import (
    STEPS_BY_LEVEL,
    makers_defaults,
    translate,
    with_references,
)
from omni_core.stages.diffusion.stage import DiffusionStage

_CHECKED_OPTIONS = {STEPS_BY_LEVEL, "is_amplify_first_chunk"}


class HeliosStage(DiffusionStage):
    """A HeliosStage runs Helios Base, Mid or Distilled, for any number of frames."""

    def __init__(self, setup: StageSetup) -> None:
        self._check_ulysses(StageConfig.from_spec(setup))
        super().__init__(setup)
        self.options_model = with_references(self.options_model)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        super().check_model(spec)
        cls._check_ulysses(StageConfig.from_spec(spec))

    @classmethod
    def _check_ulysses(cls, config: StageConfig) -> None:
        if config.parallel.ulysses == 1:
            return
        checkpoint, _ = cls.inspect_checkpoint(config)
        transformer: Any = checkpoint.skeletons.get("transformer")
        if transformer is not None and transformer.config.is_amplify_history:
            raise InputError(
                "This checkpoint sets `is_amplify_history`, which finds the history among all the "
                "tokens, and Ulysses gives each rank only some. Leave `ulysses_degree` out."
            )

    def effective(self) -> Mapping[str, Any]:
        effective = super().effective()
        defaults = makers_defaults(self.pipeline) | effective["default_sampling_params"]
        return {**effective, "default_sampling_params": defaults, "frame_step": 1}

    def check(self, request: Request) -> None:
        super().check(translate(self.pipeline, request, self._default_options))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        super().run(translate(self.pipeline, request, self._default_options), emit)

    def _without_defaults(self, request: Request) -> Request:
        """Also leaves out what `translate` has added or checked, which cannot cause a failure."""
        chosen = super()._without_defaults(request).options
        options = {name: chosen[name] for name in chosen.keys() - _CHECKED_OPTIONS}
        return replace(request, options=options)
