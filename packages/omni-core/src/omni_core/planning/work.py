"""Describes the size of a request, and estimates the activations that each component needs."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from omni_core.api import VaeGeometry
from omni_core.internals import pipeline_source
from omni_core.internals.diffusers_models import packs_latents
from omni_core.internals.pipeline_calls import whole_call
from omni_core.internals.pipeline_traits import PipelineTraits, declared_defaults, declared_traits
from omni_core.internals.torch_modules import unwrapped
from omni_core.options.media_arguments import makes_sound, makes_video
from omni_core.vae.adapters import adapter_of
from omni_core.weights.offload.structure import blocks_of, role_of

_USUAL_SIDE = 1024  # Pixels, for a pipeline that has no default size.
_USUAL_PROMPT_TOKENS = 77
_BATCH_PIXELS = 512 * 512  # Smaller pictures are batched up to this area.
_MAX_BATCH = 16
_LATENTS_IN_A_PACKED_TOKEN = 4
# A UNet's peak, in tensors the size of its first block's, with and without attention there.
_UNET_COPIES_WITH_ATTENTION = 36
_UNET_COPIES = 12
_UNET_RESIDUAL_COPIES = 6  # What a ControlNet adds to all of a UNet's skip connections.
_MODULATION = re.compile("norm|mod|ada", re.IGNORECASE)  # These layers see one row a sample.


@dataclass(frozen=True, kw_only=True)
class RequestSize:
    """Work is the size of what a pipeline makes in one call, in pixels and frames."""

    width: int
    height: int
    frames: int = 1
    batch: int = 1
    tokens: ClassVar[int] = 0
    """The denoiser's tokens. Only a pipeline that counts them itself sets this, in a subclass."""

    def __str__(self) -> str:
        frames = f", {self.frames} frames" if self.frames > 1 else ""
        batch = f", {self.batch} at a time" if self.batch > 1 else ""
        return f"{self.width}x{self.height}{frames}{batch}"


def best_batch_size(width: int, height: int) -> int:
    """Returns how many pictures of this size are worth making at once."""
    return min(max(_BATCH_PIXELS // (width * height), 1), _MAX_BATCH)


def defaults_of(pipeline_class: type) -> dict[str, Any]:
    """Returns the defaults of a pipeline's arguments, with the sizes that it uses for None."""
    parameters = inspect.signature(whole_call(pipeline_class)).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    for name, size in pipeline_source.default_sizes(pipeline_class).items():
        if name in defaults and defaults[name] is None:
            defaults[name] = size
    return defaults


class PipelineShapes:
    """Works out a pipeline's tensor sizes from its class and configurations, with no weights."""

    def __init__(self, pipeline_class: type | None, components: Mapping[str, nn.Module]) -> None:
        self._pipeline_class = pipeline_class
        self.vae = _component_with_role("vae", components)
        self._denoiser = _component_with_role("dit", components)
        self._controlnet = components.get("controlnet")
        self.geometry = VaeGeometry(spatial=1)
        if self.vae is not None:
            self.geometry = adapter_of(self.vae).geometry()
        self._packs_latents = packs_latents(pipeline_class) and self.geometry.temporal == 1
        self._traits = declared_traits(pipeline_class) if pipeline_class else PipelineTraits()
        self._defaults: dict[str, Any] = {}
        self._rows_per_sample = 1  # Two if guidance doubles the denoiser's batch.
        self.decodes_whole = False
        """Whether the pipeline needs all of a video's frames at once."""
        if pipeline_class is not None:
            self._defaults = defaults_of(pipeline_class)
            self._rows_per_sample = 2 if pipeline_source.batches_guidance(pipeline_class) else 1
            self.decodes_whole = pipeline_source.decodes_whole_video(pipeline_class)

    @property
    def pipeline_class(self) -> type | None:
        """The class whose sizes these are, if it is known."""
        return self._pipeline_class

    @property
    def follows_its_input(self) -> bool:
        """Whether a result that starts from a picture takes that picture's size."""
        return self._pipeline_class is not None and _follows_its_input(self._pipeline_class)

    def work(self, options: Mapping[str, Any]) -> RequestSize:
        """Returns the size of a request. The pipeline's defaults fill in the options."""
        work_for = getattr(self._pipeline_class, "work_for", None)
        if work_for is not None:
            work: RequestSize = work_for(options)
            return work
        if self._pipeline_class is not None:
            options = {**declared_defaults(self._pipeline_class, self._config, options), **options}
        latent_height, latent_width = self._default_latent_size()
        if makes_sound(self._defaults):  # Its length stays in latents.
            return RequestSize(width=latent_width, height=1)

        def option(name: str, otherwise: int) -> int:
            values = (options.get(name), self._defaults.get(name), otherwise)
            return next(value for value in values if isinstance(value, int))

        frames = self._config.get("sample_frames") or self._config.get("num_frames") or 1
        frames = option("num_frames", option("frames", option("video_length", frames)))
        return RequestSize(
            width=option("width", latent_width * self.geometry.spatial),
            height=option("height", latent_height * self.geometry.spatial),
            frames=self._traits.chunk_frames or frames,
        )

    def best_batch(self, work: RequestSize) -> int:
        """Returns the fastest batch size. Only small pictures gain from batches."""
        makes_pictures = not makes_video(self._defaults) and work.height > 1 and not work.tokens
        return best_batch_size(work.width, work.height) if makes_pictures else 1

    def latents(self, work: RequestSize) -> tuple[int, int, int]:
        """Returns the frames, height and width of one sample's latents."""
        return (
            self.geometry.latent_frames(work.frames),
            math.ceil(work.height / self.geometry.spatial),
            math.ceil(work.width / self.geometry.spatial),
        )

    def values(self, role: str | None, model: nn.Module, work: RequestSize) -> int:
        """Returns how many activation values a component holds at the peak of one call.

        The count includes the allocator's slack, as measured on a CPU.
        """
        config: Any = getattr(unwrapped(model), "config", None)
        if role == "text_encoder":
            # T5 holds its attention scores, since it adds a bias to them.
            scores = 3 * getattr(config, "num_heads", 0) * self._prompt_tokens
            return self._prompt_tokens * (_values_per_token(model) + scores)
        if model is self._controlnet and self._denoiser is not None:
            return self.values("dit", self._denoiser, work)  # It is a copy of the denoiser's start.
        if role != "dit":
            return 0
        unet_channels = getattr(config, "block_out_channels", None)
        nets = self._controlnets
        # Several ControlNets' outputs are summed as they come, which takes two sets and the sum.
        residual_sets = 3 if len(nets) > 1 else len(nets)
        if not unet_channels:
            factor = self._traits.activation_factor or 1
            residuals = residual_sets * max((len(blocks_of(net)) for net in nets), default=0)
            own = int(factor * self._tokens(work) * _values_per_token(model))
            return own + residuals * self.hidden_values(model, work)
        channels = unet_channels if isinstance(unet_channels, int) else unet_channels[0]
        attends = "CrossAttn" in str(getattr(config, "down_block_types", [""])[0])
        copies = _UNET_COPIES_WITH_ATTENTION if attends else _UNET_COPIES
        copies += residual_sets * _UNET_RESIDUAL_COPIES
        pixels = work.batch * self._rows_per_sample * math.prod(self.latents(work))
        return int(pixels * channels * copies)

    def hidden_values(self, model: nn.Module, work: RequestSize) -> int:
        """Returns how many values pass from one of the denoiser's blocks to the next."""
        hidden_size, _ = _widths(model)
        return self._tokens(work) * hidden_size

    @property
    def _controlnets(self) -> list[nn.Module]:
        if self._controlnet is None:
            return []
        return list(getattr(self._controlnet, "nets", [self._controlnet]))

    @property
    def _config(self) -> Mapping[str, Any]:
        config = getattr(self._denoiser, "config", None)
        return config if isinstance(config, Mapping) else {}

    @property
    def _prompt_tokens(self) -> int:
        length = self._defaults.get("max_sequence_length")
        return length if isinstance(length, int) else _USUAL_PROMPT_TOKENS

    def _default_latent_size(self) -> tuple[int, int]:
        config = self._config
        size = config.get("sample_size") or _USUAL_SIDE // self.geometry.spatial
        height, width = (size, size) if isinstance(size, int) else (1, *size)[-2:]
        return config.get("sample_height") or height, config.get("sample_width") or width

    def _tokens(self, work: RequestSize) -> int:
        """Returns the tokens in one call of the denoiser, over its whole batch."""
        if work.tokens:
            return work.tokens
        config = self._config
        patch = config.get("patch_size") or config.get("latent_patch_size")
        patch = patch or config.get("all_patch_size", [1])[0]
        latents_per_token = patch**2 if isinstance(patch, int) else math.prod(patch)
        if self._packs_latents:
            latents_per_token = max(latents_per_token, _LATENTS_IN_A_PACKED_TOKEN)
        tokens: int = math.prod(self.latents(work)) // max(latents_per_token, 1)
        if "joint_attention_dim" in config or "cap_feat_dim" in config:
            tokens += self._prompt_tokens  # The prompt goes through the same blocks.
        return work.batch * self._rows_per_sample * tokens


def _component_with_role(role: str, components: Mapping[str, nn.Module]) -> nn.Module | None:
    # The component named "vae" comes first, since one for sound may be listed before it.
    for name in sorted(components, key=lambda name: name != "vae"):
        if role_of(name, components[name]) == role:
            return unwrapped(components[name])
    return None


def _follows_its_input(pipeline_class: type) -> bool:
    """Returns whether the pipeline that takes a picture, this or its sibling, has no `width`."""
    from diffusers.pipelines import auto_pipeline

    for name, text_to_image in auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items():
        if text_to_image is pipeline_class:
            siblings = auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING
            pipeline_class = siblings.get(name, text_to_image)
    return "width" not in inspect.signature(whole_call(pipeline_class)).parameters


def _widths(model: nn.Module) -> tuple[int, int]:
    """Returns the width of the blocks' hidden states, and that of their widest layer."""
    layers = []
    for block in blocks_of(model) or [model]:
        for name, layer in block.named_modules():
            if isinstance(layer, nn.Linear) and not _MODULATION.search(name):
                layers.append(layer)
    if not layers:
        return 0, 0
    hidden_size, _ = Counter(layer.in_features for layer in layers).most_common(1)[0]
    return hidden_size, max(max(layer.in_features, layer.out_features) for layer in layers)


def _values_per_token(model: nn.Module) -> int:
    hidden_size, widest = _widths(model)
    return 12 * hidden_size + 3 * widest
