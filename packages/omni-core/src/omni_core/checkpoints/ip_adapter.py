"""Finds IP-Adapters and their image encoder, checks that they fit a pipeline, and loads them."""

import inspect
import math
import posixpath
import re
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.checkpoints.file_names import open_file
from omni_core.checkpoints.part_sources import open_folder
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.checkpoints.weights_file import WeightsFile, open_weights_file
from omni_core.config.settings import Settings
from omni_core.integrations import ip_adapters
from omni_core.internals.ip_adapters import (
    IpAdapterTensors,
    load_ip_adapters,
    takes_ip_adapters,
    takes_one_ip_adapter,
)
from omni_core.internals.torch_modules import unwrapped
from omni_core.plugin.errors import summarize

ENCODER = "image_encoder"
_GROUPS = {
    "image_proj": "image_proj",
    "ip_adapter": "ip_adapter",
    # These two are the names in XLabs' files.
    "ip_adapter_proj_model": "image_proj",
    "double_blocks": "ip_adapter",
}
_XLABS_PROJECTION = re.compile(r"(?:processor\.)?ip_adapter_double_stream_([kv])_proj")
_ENCODER_REMEDY = (
    "Name the one that it was trained with as --ip-adapter-encoder (ip_adapter_encoder), such as "
    "h94/IP-Adapter/models/image_encoder"
)


class IpAdapterFiles:
    """IpAdapterFiles are the adapters that the settings name, and the encoder that they need."""

    def __init__(
        self, settings: Settings, pipeline_class: Any, has_encoder: bool, download: bool
    ) -> None:
        """Without `download`, only the files' headers are fetched.

        Args:
            has_encoder: Whether the pipeline has an image encoder of its own.
        """
        _check_pipeline(pipeline_class)
        self._files = [
            open_weights_file(adapter.path, None, settings.allow_pickle, download)
            for adapter in settings.ip_adapter
        ]
        for file in self._files:
            _check_kind(file)
        self.encoder: StoredModel | None = None
        """The image encoder to load, or None if the pipeline's own serves."""
        source = settings.ip_adapter_encoder
        if has_encoder and source is not None:
            raise InputError(
                f"This pipeline has an {ENCODER} already. Remove `ip_adapter_encoder`, and to "
                f"replace it give --component {ENCODER}=SOURCE."
            )
        if not has_encoder:
            source = source or open_file(self._files[0].name, None, _encoder_beside)
            encoder_class = _encoder_class(pipeline_class)
            self.encoder = open_folder(
                ENCODER,
                source,
                lambda config: _checked_class(config, encoder_class, source),
                settings,
                download,
            )

    def added_to_skeletons(self, skeletons: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """Returns a pipeline's models on the meta device as they will be with the adapters."""
        name = ip_adapters.denoiser_name(skeletons)
        if name is None:
            return dict(skeletons)
        return {
            **skeletons,
            name: self._tried_on(deepcopy(skeletons[name]), skeletons.get(ENCODER)),
        }

    def check_fit(self, models: Mapping[str, Any]) -> None:
        """Refuses adapters that do not fit a pipeline's loaded models. It changes none of them."""
        denoiser = unwrapped(models[ip_adapters.denoiser_name(models) or "unet"])
        with torch.device("meta"):
            twin = type(denoiser).from_config(denoiser.config)
        self._tried_on(twin, models.get(ENCODER))

    def load_into(self, pipeline: Any, encoder: Any) -> None:
        """Adds the adapters to a pipeline that they fit, with the encoder if it lacks one."""
        import transformers

        denoiser = unwrapped(ip_adapters.denoiser_of(pipeline))
        if self.encoder is not None:
            pipeline.register_modules(image_encoder=encoder)
        if pipeline.feature_extractor is None:
            side = pipeline.image_encoder.config.image_size
            if takes_one_ip_adapter(denoiser):
                processor = transformers.SiglipImageProcessor(size={"height": side, "width": side})
            else:
                processor = transformers.CLIPImageProcessor(size=side, crop_size=side)
            pipeline.register_modules(feature_extractor=processor)
        load_ip_adapters(denoiser, [_tensors_of(file) for file in self._files], strict=False)
        denoiser.eval()

    def _tried_on(self, skeleton: Any, encoder: Any) -> nn.Module:
        """Adds the adapters to a denoiser on the meta device, and refuses any that does not fit."""
        title = type(skeleton).__name__
        if not takes_ip_adapters(skeleton):
            raise InputError(f"{title} takes no IP-Adapter. Remove `ip_adapter`.")
        if takes_one_ip_adapter(skeleton) and len(self._files) > 1:
            raise InputError(f"{title} takes one IP-Adapter at a time. Give only one.")
        own, dtype = set(skeleton.parameters()), skeleton.dtype
        # Each load replaces the one before it, and the first to fail names the file at fault.
        for count, file in enumerate(self._files, start=1):
            try:
                _load_without_values(skeleton, self._files[:count], own)
            except Exception as error:  # diffusers raises anything from KeyError to RuntimeError.
                raise InputError(
                    f"The IP-Adapter {file.name} does not fit this model's {title} "
                    f"({summarize(error)}). Choose one that was made for this model."
                ) from error
        for parameter in set(skeleton.parameters()) - own:
            parameter.data = parameter.data.to(dtype)
        if encoder is not None:
            projections = ip_adapters.projections_of(skeleton)
            for file, projection in zip(self._files, projections, strict=True):
                _check_encoder(file, projection, encoder.config)
        model: nn.Module = skeleton.eval()
        return model


def _check_pipeline(pipeline_class: Any) -> None:
    title = getattr(pipeline_class, "__name__", "This pipeline")
    is_able = (
        pipeline_class is not None
        and {ENCODER, "feature_extractor"} <= inspect.signature(pipeline_class).parameters.keys()
        and "ip_adapter_image" in inspect.signature(pipeline_class.__call__).parameters
    )
    if not is_able:
        raise InputError(f"{title} takes no IP-Adapter. Remove `ip_adapter`.")


def _check_kind(file: WeightsFile) -> None:
    """Refuses a file that is no IP-Adapter, or one that reads no picture."""
    groups = {_GROUPS.get(name.partition(".")[0]) for name in file.tensors}
    if groups != set(_GROUPS.values()):
        raise InputError(
            f"{file.name} is not an IP-Adapter, whose tensors are all under `image_proj` and "
            "`ip_adapter`. Check the file, and give a LoRA as --lora."
        )
    if {"image_proj.norm.weight", "image_proj.proj.0.weight"} <= file.tensors.keys():
        raise InputError(
            f"{file.name} is a FaceID adapter, which reads a face recognizer's embeddings and not "
            "a picture. Choose one that reads pictures, such as ip-adapter-plus-face."
        )


def _encoder_beside(repository: Repository, name: str) -> str:
    """Returns the folder `image_encoder` that lies beside an adapter's file."""
    subfolder = posixpath.join(posixpath.dirname(name), ENCODER)
    if not repository.has(f"{subfolder}/config.json"):
        raise InputError(
            f"The IP-Adapter {repository.describe(name)} needs an image encoder, and has no folder "
            f"{ENCODER} beside it. {_ENCODER_REMEDY}."
        )
    return repository.describe(subfolder)


def _encoder_class(pipeline_class: Any) -> Any:
    import transformers
    from diffusers.loaders import SD3IPAdapterMixin

    if issubclass(pipeline_class, SD3IPAdapterMixin):
        return transformers.SiglipVisionModel
    return transformers.CLIPVisionModelWithProjection


def _checked_class(config: Mapping[str, Any], encoder_class: Any, source: str) -> Any:
    """Returns the class, if the configuration is of its vision model or of a whole model."""
    needed = encoder_class.config_class.model_type
    if config.get("model_type") not in (needed, needed.removesuffix("_vision_model")):
        raise InputError(
            f"{source} is a model of the type {config.get('model_type')!r}, and this pipeline's "
            f"IP-Adapters read a {encoder_class.__name__}. {_ENCODER_REMEDY}."
        )
    return encoder_class


def _check_encoder(file: WeightsFile, projection: nn.Module, config: Any) -> None:
    from diffusers.models import ImageProjection

    is_pooled = isinstance(projection, ImageProjection)  # The others read the encoder's tokens.
    given = getattr(config, "projection_dim", None) if is_pooled else config.hidden_size
    needed = ip_adapters.input_width(projection)
    if given != needed:
        raise InputError(
            f"The IP-Adapter {file.name} reads embeddings of width {needed}, and the image encoder "
            f"gives {given}. {_ENCODER_REMEDY}."
        )


def _load_without_values(skeleton: Any, files: Sequence[WeightsFile], own: set[Any]) -> None:
    """Loads the adapters' shapes into a model, and raises unless each value has a place there."""
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        load_ip_adapters(skeleton, [_tensors_of(file, on_meta=True) for file in files], strict=True)
    placed = sum(parameter.numel() for parameter in set(skeleton.parameters()) - own)
    stored = sum(math.prod(tensor.shape) for file in files for tensor in file.tensors.values())
    if placed != stored:
        raise ValueError(f"it has {stored} values, and the model has room for {placed}")


def _tensors_of(file: WeightsFile, on_meta: bool = False) -> IpAdapterTensors:
    groups: dict[str, dict[str, Tensor]] = {"image_proj": {}, "ip_adapter": {}}
    for key, stored in file.tensors.items():
        prefix, _, name = key.partition(".")
        tensor = torch.empty(stored.shape, device="meta") if on_meta else stored.values()
        groups[_GROUPS[prefix]][_XLABS_PROJECTION.sub(r"to_\1_ip", name)] = tensor
    return groups
