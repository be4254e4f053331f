"""Adds the IP-Adapters and textual inversions that the settings name to a checkpoint."""

from functools import cached_property
from typing import Any, TypeVar, cast

from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints import textual_inversion
from omni_core.checkpoints.ip_adapter import ENCODER, IpAdapterFiles
from omni_core.checkpoints.pretrained import explaining_failures
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.checkpoints.stored_models import load_model
from omni_core.config.settings import Settings
from omni_core.integrations.routing import components

AnyCheckpoint = TypeVar("AnyCheckpoint")


def with_adapters(checkpoint: AnyCheckpoint, settings: Settings, weights: bool) -> AnyCheckpoint:
    """Returns a checkpoint whose models, skeletons and pipeline have the settings' adapters.

    Without `weights`, no large file is downloaded, and it is good only for planning.
    """
    if settings.ip_adapter_encoder is not None and not settings.ip_adapter:
        raise InputError("`ip_adapter_encoder` is for an IP-Adapter. Give `ip_adapter` too.")
    has_adapters = settings.ip_adapter or settings.textual_inversion
    if not has_adapters or isinstance(checkpoint, _AdaptedCheckpoint):
        return checkpoint
    return cast(AnyCheckpoint, _AdaptedCheckpoint(checkpoint, settings, weights))


class _AdaptedCheckpoint:
    """Has all the attributes of the checkpoint that it wraps."""

    def __init__(self, checkpoint: Any, settings: Settings, weights: bool) -> None:
        self._checkpoint = checkpoint
        self._words = textual_inversion.read_words(
            settings.textual_inversion, settings.allow_pickle
        )
        self._ip_adapters = None
        self._encoder = None
        self.models: dict[str, StoredModel] = dict(checkpoint.models)
        if settings.ip_adapter:
            has_encoder = ENCODER in checkpoint.models
            pipeline_class = checkpoint.pipeline_class
            self._ip_adapters = IpAdapterFiles(settings, pipeline_class, has_encoder, weights)
            self._encoder = self._ip_adapters.encoder
        if self._encoder is not None:
            self.models[ENCODER] = self._encoder

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_checkpoint"), name)

    @cached_property
    def skeletons(self) -> dict[str, nn.Module]:
        """Its models on the meta device, after refusing adapters that do not fit them."""
        skeletons: dict[str, nn.Module] = dict(self._checkpoint.skeletons)
        if skeletons.keys() == self._checkpoint.models.keys():
            textual_inversion.words_by_encoder(self._words, skeletons)
        if self._encoder and (encoder := self._encoder.skeleton(self.dtype)) is not None:
            skeletons[ENCODER] = encoder
        return self._ip_adapters.added_to_skeletons(skeletons) if self._ip_adapters else skeletons

    def load(self, defer_casts: bool = False) -> Any:
        """Loads the pipeline with its adapters."""
        skeletons = self.skeletons
        pipeline = self._checkpoint.load(defer_casts=defer_casts)
        models = components(pipeline)
        if self._encoder is not None:
            with explaining_failures(str(self._encoder.folder)):
                skeleton = skeletons.get(ENCODER) if defer_casts else None
                models[ENCODER] = load_model(self._encoder, skeleton, self.dtype)
        textual_inversion.teach(pipeline, models, self._words)
        if self._ip_adapters is not None:
            if skeletons.keys() != models.keys():  # Some model could not be checked earlier.
                self._ip_adapters.check_fit(models)
            self._ip_adapters.load_into(pipeline, models[ENCODER])
        return pipeline
