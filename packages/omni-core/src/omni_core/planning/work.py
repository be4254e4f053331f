"""The size of a request, and the activations that each component needs for it."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

from torch import nn

from omni_core.api import VaeGeometry
from omni_core.vae.adapters import adapter_of
from omni_core.weights.offload.structure import blocks_of, role_of, unwrapped

_USUAL_SIDE = 1024  # Of the pipelines that state none.
_BATCH_PIXELS = 512 * 512
_MAX_BATCH = 16
_MODULATION = re.compile("norm|mod|ada", re.IGNORECASE)  # These layers see one row a sample.
_FILLED_IN = re.compile(r"^ +(width|height|num_frames) = (?:\1 or )?(\d+)$", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Work:
    width: int
    height: int
    frames: int = 1
    batch: int = 1
    tokens: ClassVar[int] = 0
    """The denoiser's, in the work of a pipeline that counts its own."""

    def __str__(self) -> str:
        frames = f", {self.frames} frames" if self.frames > 1 else ""
        batch = f", {self.batch} at a time" if self.batch > 1 else ""
        return f"{self.width}x{self.height}{frames}{batch}"


def batch_for(width: int, height: int) -> int:
    return min(max(_BATCH_PIXELS // (width * height), 1), _MAX_BATCH)


@lru_cache(64)
def source_of(pipeline_class: type) -> str:
    """Of its `__call__`. Empty if that cannot be read."""
    with suppress(OSError, TypeError):
        return inspect.getsource(pipeline_class.__call__)
    return ""


def defaults_of(pipeline_class: type) -> dict[str, Any]:
    """Its arguments' defaults, with the sizes that its first lines put in place of None."""
    parameters = inspect.signature(pipeline_class.__call__).parameters
    found = {name: parameter.default for name, parameter in parameters.items()}
    filled = _FILLED_IN.findall(source_of(pipeline_class))
    return found | {name: int(number) for name, number in filled if found.get(name, 0) is None}


class Shapes:
    """Reads a pipeline's class and its components' configurations, and never a weight."""

    def __init__(self, pipeline_class: type | None, components: Mapping[str, nn.Module]) -> None:
        names = sorted(components, key="vae".__ne__)  # Another may be listed first, for sound.
        roles = {role_of(n, components[n]): unwrapped(components[n]) for n in reversed(names)}
        self.vae, self._dit = roles.get("vae"), roles.get("dit")
        self.geometry = _geometry(self.vae)
        self._defaults = defaults_of(pipeline_class) if pipeline_class else {}
        source = source_of(pipeline_class) if pipeline_class else ""
        self._passes = 2 if re.search(r"cat\(\[\w+\] \* 2", source) else 1  # Guidance in one batch.
        self.decodes_whole = bool(re.search(r"vae\.decode\(\w+\)\.sample", source))
        self._class = pipeline_class
        self._packs = hasattr(pipeline_class, "_pack_latents") and self.geometry.temporal == 1

    @property
    def follows_its_input(self) -> bool:
        return self._class is not None and _follows_its_input(self._class)

    def work(self, options: Mapping[str, Any]) -> Work:
        """What the options leave out takes the pipeline's default."""
        if own := getattr(self._class, "work_for", None):
            work: Work = own(options)
            return work
        size = self._config.get("sample_size") or _USUAL_SIDE // self.geometry.spatial
        height, width = (size, size) if isinstance(size, int) else (1, *size)[-2:]
        height, width = (
            self._config.get(f"sample_{name}") or side
            for name, side in (("height", height), ("width", width))
        )
        if "num_frames" not in self._defaults and any("audio_" in n for n in self._defaults):
            return Work(width=width, height=1)

        def number(name: str, otherwise: int) -> int:
            values = (options.get(name), self._defaults.get(name), otherwise)
            return next(value for value in values if isinstance(value, int))

        frames = self._config.get("sample_frames") or self._config.get("num_frames") or 1
        return Work(
            width=number("width", width * self.geometry.spatial),
            height=number("height", height * self.geometry.spatial),
            frames=number("num_frames", number("frames", frames)),
        )

    def best_batch(self, work: Work) -> int:
        """Small pictures are faster in batches. Large ones gain nothing."""
        pictures = "num_frames" not in self._defaults and work.height > 1 and not work.tokens
        return batch_for(work.width, work.height) if pictures else 1

    def latents(self, work: Work) -> tuple[int, int, int]:
        sides = (math.ceil(side / self.geometry.spatial) for side in (work.height, work.width))
        return self.geometry.latent_frames(work.frames), next(sides), next(sides)

    def values(self, role: str | None, model: nn.Module, work: Work) -> int:
        """Activations at the peak of one call, with the allocator's slack as measured on a CPU."""
        config: Any = getattr(unwrapped(model), "config", None)
        if role == "text_encoder":
            scores = 3 * getattr(config, "num_heads", 0) * self._words  # T5 adds a bias to them.
            return self._words * (_values_of_a_token(model) + scores)
        if role != "dit":
            return 0
        if channels := getattr(config, "block_out_channels", None):
            attends = "CrossAttn" in str(getattr(config, "down_block_types", [""])[0])
            pixels = work.batch * self._passes * math.prod(self.latents(work))
            first = channels if isinstance(channels, int) else channels[0]
            return int(pixels * first * (36 if attends else 12))
        return self._tokens(work) * _values_of_a_token(model)

    def hidden_values(self, model: nn.Module, work: Work) -> int:
        """The size of what passes from block to block."""
        return self._tokens(work) * _widths(model)[0]

    @property
    def _config(self) -> Mapping[str, Any]:
        config = getattr(self._dit, "config", None)
        return config if isinstance(config, Mapping) else {}

    @property
    def _words(self) -> int:
        length = self._defaults.get("max_sequence_length")
        return length if isinstance(length, int) else 77

    def _tokens(self, work: Work) -> int:
        if work.tokens:
            return work.tokens
        patch = self._config.get("patch_size") or self._config.get("latent_patch_size")
        patch = patch or self._config.get("all_patch_size", [1])[0]
        latents = patch**2 if isinstance(patch, int) else math.prod(patch)
        tokens = math.prod(self.latents(work)) // max(latents, 4 if self._packs else 1)
        joint = any(key in self._config for key in ("joint_attention_dim", "cap_feat_dim"))
        return work.batch * self._passes * (tokens + self._words * joint)


def _follows_its_input(kind: type) -> bool:
    """Whether the pipeline that takes a picture, this or its sibling, has no size of its own."""
    from diffusers.pipelines import auto_pipeline as auto

    for name, own in auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items():
        if own is kind:
            kind = auto.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING.get(name, own)
    return "width" not in inspect.signature(kind.__call__).parameters


def _widths(model: nn.Module) -> tuple[int, int]:
    """Of the blocks' hidden states, and of their widest layer."""
    layers = [
        layer
        for block in blocks_of(model) or [model]
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and not _MODULATION.search(name)
    ]
    if not layers:
        return 0, 0
    usual = Counter(layer.in_features for layer in layers).most_common(1)[0][0]
    return usual, max(max(layer.in_features, layer.out_features) for layer in layers)


def _values_of_a_token(model: nn.Module) -> int:
    hidden, widest = _widths(model)
    return 12 * hidden + 3 * widest


def _geometry(vae: Any) -> VaeGeometry:
    if vae is None:
        return VaeGeometry(spatial=1)
    return adapter_of(vae).geometry()
