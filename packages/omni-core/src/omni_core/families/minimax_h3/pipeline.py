"""Runs the stock modular pipeline in three parts, which pass only tensors to one another."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from diffusers import MiniMaxH3Blocks, MiniMaxH3ModularPipeline
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3 import modular_pipeline as stock
from PIL import Image
from torch import Tensor, nn

from omni_core.api import InputError, VaeGeometry
from omni_core.families.minimax_h3.vae import decode_frames
from omni_core.internals.diffusers_models import PipelineProperties
from omni_core.internals.offload import run_offload_hook
from omni_core.planning.work import RequestSize
from omni_core.stages.diffusion.outputs import finite
from omni_core.stages.diffusion.progress import StepBar
from omni_core.vae.geometry import check_size

FPS = 24
DEFAULT_FRAMES = 124
MAX_FRAMES = 362
_MAX_SECONDS = 15
_MAX_ASPECT_RATIO = 4
_DEFAULT_CANVAS = {
    "canvas_short_edge": 768,
    "canvas_max_pixels": 768 * 1344,
    "reference_image_short_edge": 2048,
}
_GEOMETRY_PROPERTIES = (
    "vae_spatial_compression_ratio",
    "vae_latent_channels",
    "vae_frames_per_chunk",
    "vae_latents_per_chunk",
    "audio_latent_channels",
    "audio_sampling_rate",
    "patch_size",
)
_TYPICAL_CONTEXT_TOKENS = 256
# Only tensors pass between the parts, so each of these names is sent as its index.
_ANCHORS = ("first", "last")
_REFERENCE_KINDS = ("image", "video", "audio")
_TENSOR_LISTS = ("condition_latents", "audio_condition_latents")
"""The state's lists of tensors, whose items pass between the parts as "name.0", "name.1"..."""

Handoff = Mapping[str, Tensor]
"""The tensors that one part of the model gives to the next."""


@dataclass(frozen=True, kw_only=True)
class Clip(RequestSize):
    """A Clip is the size of a request, with the number of tokens that the denoiser will see."""

    tokens: int = 0  # type: ignore[misc]


class MiniMaxH3Pipeline(PipelineProperties, MiniMaxH3ModularPipeline):  # type: ignore[misc]
    """Encodes with `encode`, denoises when called, and decodes with `frames` and `sound`."""

    # diffusers refuses both ends of the makers' 4 to 15 seconds, which are 107 and 362 frames.
    min_duration = 0.0
    max_duration = MAX_FRAMES / FPS
    canvas: ClassVar[Mapping[str, int]] = _DEFAULT_CANVAS
    compute_device = torch.device("cpu")

    @classmethod
    def shaped_like(cls, models: Mapping[str, nn.Module], index: Mapping[str, Any]) -> Any:
        """Returns a subclass that has a checkpoint's geometry as constants.

        The stock properties read it from components, which a stage may not have loaded.
        """
        stand_in = SimpleNamespace(**models)
        constants = {
            name: getattr(MiniMaxH3ModularPipeline, name).fget(stand_in)
            for name in _GEOMETRY_PROPERTIES
        }
        canvas = {name: index.get(name, default) for name, default in _DEFAULT_CANVAS.items()}
        return type(cls.__name__, (cls,), constants | {"canvas": canvas})

    def __init__(self) -> None:
        blocks = MiniMaxH3Blocks()
        super().__init__(blocks=blocks)
        self.update_components(**self.canvas)
        self._stock_blocks = blocks.sub_blocks
        self._defaults = {
            name: value for name, value in self.default_call_parameters.items() if value is not None
        }

    @classmethod
    def work_for(cls, options: Mapping[str, Any], like: tuple[int, int] = (16, 9)) -> Clip:
        """Returns the clip that the options ask for, and refuses what the blocks would round.

        If they give neither a size nor an aspect ratio, the clip has the shape of `like`.
        """
        token_side = cls.vae_spatial_compression_ratio * cls.patch_size[-1]
        width, height = cls._size(options, like, token_side)
        frames = cls._frame_count(options)
        latent_frames = stock.video_latent_num_frames(
            frames, cls.vae_frames_per_chunk, cls.vae_latents_per_chunk
        )
        video_tokens = latent_frames * (width * height // token_side**2)
        audio_tokens = 2 * stock.audio_latent_num_frames(frames)  # The sound is in stereo.
        tokens = video_tokens + audio_tokens + options.get("context", _TYPICAL_CONTEXT_TOKENS)
        return Clip(width=width, height=height, frames=frames, tokens=tokens)

    @classmethod
    def _size(
        cls, options: Mapping[str, Any], shape: tuple[int, int], token_side: int
    ) -> tuple[int, int]:
        width = options.get("width")
        height = options.get("height")
        geometry = VaeGeometry(spatial=cls.vae_spatial_compression_ratio)
        check_size(geometry, cls.patch_size[-1], width, height)
        if (width is None) != (height is None):
            raise InputError("MiniMax-H3 takes `width` and `height` together. Give both, or none.")
        ratio = options.get("aspect_ratio")
        if ratio is not None:
            shape = _parse_aspect_ratio(ratio)
            if width and height and abs(width - height * shape[0] / shape[1]) >= 2 * token_side:
                raise InputError(f"{width}x{height} is not {ratio}. Leave `aspect_ratio` out.")
        if width is None or height is None:
            if not 1 / _MAX_ASPECT_RATIO <= shape[0] / shape[1] <= _MAX_ASPECT_RATIO:
                raise InputError(f"{shape[0]}:{shape[1]} is beyond 4:1 or 1:4. Give a size.")
            height, width = stock.resolve_canvas_size(
                *shape, token_side, cls.canvas["canvas_short_edge"], cls.canvas["canvas_max_pixels"]
            )
        return width, height

    @classmethod
    def _frame_count(cls, options: Mapping[str, Any]) -> int:
        step = cls.vae_frames_per_chunk
        offset = cls.vae_latents_per_chunk
        possible = range(step + offset, MAX_FRAMES + 1, step)
        frames: int = options.get("num_frames", DEFAULT_FRAMES)
        seconds = options.get("duration")
        if seconds is not None:
            # Memory is planned from a stage's defaults before any request has been validated.
            if not isinstance(seconds, Real) or not 0 < float(seconds) <= _MAX_SECONDS:
                raise InputError(
                    f"`duration` must be up to {_MAX_SECONDS} seconds, not {seconds!r:.40}."
                )
            least = round(float(seconds) * FPS)
            frames = next((count for count in possible if count >= least), least)
        if frames not in possible:
            nearest = sorted(possible, key=lambda count: abs(count - frames))[:2]
            raise InputError(
                f"MiniMax-H3 cannot make {frames} frames: it makes {step}n + {offset}, from "
                f"{possible[0]} to {possible[-1]}. Try {min(nearest)} or {max(nearest)}."
            )
        return frames

    def encode(self, inputs: Mapping[str, Any], pause: Callable[[], None]) -> dict[str, Tensor]:
        """Encodes the prompt, the keyframes and the references for the denoiser.

        `inputs` are the stock pipeline's, with a size, and with media already decoded. It calls
        `pause` before each block.
        """
        state = PipelineState(self._defaults | dict(inputs))
        for name in ("before_encode", "text_encoder", "vae_encoder"):
            pause()
            try:
                self._run(self._stock_blocks[name], state)
            except ValueError as error:  # The blocks word these for whoever sent the media.
                raise InputError(str(error)) from error
        size = list(state.get(["width", "height", "num_frames"]).values())
        anchors = [_ANCHORS.index(anchor) for anchor in state.get("keyframe_anchors") or ()]
        references = [
            (_REFERENCE_KINDS.index(reference.kind), reference.has_audio)
            for reference in state.get("references") or ()
        ]
        tensors = {
            "size": torch.tensor(size),
            "anchors": torch.tensor(anchors),
            "references": torch.tensor(references),
            **state.get(["prompt_embeds", "text_token_tags"]),
        }
        for name in _TENSOR_LISTS:
            for index, tensor in enumerate(state.get(name) or ()):
                tensors[f"{name}.{index}"] = tensor
        return {name: tensor.cpu() for name, tensor in tensors.items() if tensor.numel()}

    def __call__(
        self, encoded: Handoff, steps: int, generator: Any, report: Callable[[int, int], None]
    ) -> dict[str, Tensor]:
        """Denoises one sample. A step cache looks for its pipeline in a method of this name."""
        anchors = encoded["anchors"].tolist() if "anchors" in encoded else []
        references = encoded["references"].tolist() if "references" in encoded else []
        values = {
            **self._defaults,
            **size_of(encoded),
            **{name: _tensor_list(encoded, name) for name in _TENSOR_LISTS},
            "prompt_embeds": encoded["prompt_embeds"].to(self.compute_device),
            "text_token_tags": encoded["text_token_tags"],
            "keyframe_anchors": tuple(_ANCHORS[index] for index in anchors),
            "normalized_references": [
                SimpleNamespace(kind=_REFERENCE_KINDS[kind], has_audio=bool(has_audio))
                for kind, has_audio in references
            ],
            "num_inference_steps": steps,
            "generator": generator,
        }
        state = PipelineState(values)
        block = self._stock_blocks["denoise"].sub_blocks[task_of(encoded)]
        block.sub_blocks["denoise"].progress_bar = partial(StepBar, report)
        self._run(block, state)
        return {
            "latents": state.get("latents").cpu(),
            "audio_latents": state.get("audio_latents").cpu(),
            "size": encoded["size"],
            "steps": torch.tensor(len(state.get("timesteps"))),
        }

    def step_cache_timestep(self) -> float:
        # This model's own timestep rises to 1, but its sigma falls from there.
        return 1000 * float(self.scheduler.sigmas[self.scheduler.step_index or 0])

    def frames(self, denoised: Handoff, pause: Callable[[], None]) -> Iterator[Image.Image]:
        """Decodes the video a few frames at a time. The stock block holds it all, in floats."""
        vae = self.vae

        def by_channel(values: Any) -> Tensor:
            return torch.tensor(values, device=self.compute_device).view(1, -1, 1, 1, 1)

        run_offload_hook(vae)
        latents = denoised["latents"].to(self.compute_device) * by_channel(vae.config.latents_std)
        latents += by_channel(vae.config.latents_mean)
        for clip in decode_frames(vae, latents.to(vae.post_quant_conv.weight.dtype)):
            pause()
            pixels = (clip * by_channel(self.pixel_std)).add_(by_channel(self.pixel_mean))
            finite(pixels.sum())  # One NaN or infinity spoils the sum, and is refused.
            # Each line's colours lie one after another, since interleaving them is slow in torch.
            levels = pixels[0].clamp_(0, 1).mul_(255).round_().byte().permute(1, 2, 0, 3)
            size = clip.shape[-1], clip.shape[-2]
            for lines in levels.contiguous().cpu().numpy():
                yield Image.frombytes("RGB", size, lines.data, "raw", "RGB;L")

    def sound(self, denoised: Handoff) -> Tensor:
        """Decodes the sound, as [1, channels, samples]."""
        state = PipelineState({"audio_latents": denoised["audio_latents"].to(self.compute_device)})
        self._run(self._stock_blocks["decode"].sub_blocks["audio"], state)
        sound: Tensor = state.get("audio")
        return sound

    def _run(self, block: Any, state: PipelineState) -> None:
        """Runs a block. It is a method so that the benchmark can wrap it."""
        block(self, state)

    def context_of(self, encoded: Handoff) -> int:
        """Returns how many tokens the prompt, the keyframes and the references come to."""
        text_tokens = len(encoded.get("text_token_tags", ()))
        pictures = _tensor_list(encoded, "condition_latents")
        picture_latents = sum(latents[0, 0].numel() for latents in pictures)
        sounds = _tensor_list(encoded, "audio_condition_latents")
        audio_tokens = sum(len(latents) for latents in sounds)
        return int(text_tokens + picture_latents // math.prod(self.patch_size) + audio_tokens)


def size_of(tensors: Handoff) -> dict[str, int]:
    """Returns the `width`, `height` and `num_frames` of the clip that the tensors are for."""
    return dict(zip(("width", "height", "num_frames"), tensors["size"].tolist(), strict=True))


def task_of(encoded: Handoff) -> str:
    """Returns the name of the task that the encoder's output is for."""
    if "references" in encoded:
        return "ref2va"
    return "fl2va" if "anchors" in encoded else "t2va"


def _tensor_list(tensors: Handoff, name: str) -> list[Tensor]:
    length = sum(key.startswith(f"{name}.") for key in tensors)
    return [tensors[f"{name}.{index}"] for index in range(length)]


def _parse_aspect_ratio(ratio: object) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,3}):([1-9]\d{0,3})", str(ratio))
    if not match:
        raise InputError(f"`aspect_ratio` must be like 16:9, not {ratio!r:.40}.")
    return int(match[1]), int(match[2])
