"""The stock modular pipeline, run in three parts that pass only tensors to one another."""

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
from omni_core.families.minimax_h3 import vae as h3
from omni_core.planning.work import Work
from omni_core.stages.diffusion.outputs import finite
from omni_core.stages.diffusion.progress import StepBar
from omni_core.vae.geometry import check_size

FPS = 24
DEFAULT_FRAMES, MAX_FRAMES = 124, 362
CANVAS = {
    "canvas_short_edge": 768,
    "canvas_max_pixels": 768 * 1344,
    "reference_image_short_edge": 2048,
}
_GEOMETRY = (
    "vae_spatial_compression_ratio",
    "vae_latent_channels",
    "vae_frames_per_chunk",
    "vae_latents_per_chunk",
    "audio_latent_channels",
    "audio_sampling_rate",
    "patch_size",
)
_USUAL_WORDS = 256
_ANCHORS, _KINDS = ("first", "last"), ("image", "video", "audio")
_LISTS = ("condition_latents", "audio_condition_latents")

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Clip(Work):
    tokens: int = 0  # type: ignore[misc]


class MiniMaxH3Pipeline(MiniMaxH3ModularPipeline):  # type: ignore[misc]
    # diffusers refuses both ends of the makers' 4 to 15 seconds, which are 107 and 362 frames.
    min_duration, max_duration = 0.0, MAX_FRAMES / FPS
    canvas: ClassVar[Mapping[str, int]] = CANVAS
    _execution_device = torch.device("cpu")  # The stock property walks every module at each use.

    @classmethod
    def shaped_like(cls, models: Mapping[str, nn.Module], index: Mapping[str, Any]) -> Any:
        """A class that knows a checkpoint's geometry before it loads, and in any of its parts."""
        holder = SimpleNamespace(**models)
        own = {name: getattr(MiniMaxH3ModularPipeline, name).fget(holder) for name in _GEOMETRY}
        canvas = {name: index.get(name, usual) for name, usual in CANVAS.items()}
        return type(cls.__name__, (cls,), own | {"canvas": canvas})

    def __init__(self) -> None:
        blocks = MiniMaxH3Blocks()
        super().__init__(blocks=blocks)
        self.update_components(**self.canvas)
        self._steps = blocks.sub_blocks
        self._defaults = {k: v for k, v in self.default_call_parameters.items() if v is not None}

    @classmethod
    def work_for(cls, options: Mapping[str, Any], like: tuple[int, int] = (16, 9)) -> Clip:
        """Refuses what the stock blocks would round. `like` gives the shape of a size left out."""
        spatial, patch = cls.vae_spatial_compression_ratio, cls.patch_size[-1]
        width, height, side = options.get("width"), options.get("height"), spatial * patch
        check_size(VaeGeometry(spatial=spatial), patch, width, height)
        if (width is None) != (height is None):
            raise InputError("MiniMax-H3 takes `width` and `height` together. Give both, or none.")
        if (ratio := options.get("aspect_ratio")) is not None:
            if not (match := re.fullmatch(r"([1-9]\d{0,3}):([1-9]\d{0,3})", str(ratio))):
                raise InputError(f"`aspect_ratio` must be like 16:9, not {ratio!r:.40}.")
            like = int(match[1]), int(match[2])
            if width and height and abs(width - height * like[0] / like[1]) >= 2 * side:
                raise InputError(f"{width}x{height} is not {ratio}. Leave `aspect_ratio` out.")
        if width is None or height is None:
            if not 1 / 4 <= like[0] / like[1] <= 4:
                raise InputError(f"{like[0]}:{like[1]} is beyond 4:1 or 1:4. Give a size.")
            limits = cls.canvas["canvas_short_edge"], cls.canvas["canvas_max_pixels"]
            height, width = stock.resolve_canvas_size(*like, side, *limits)
        frames, chunks = cls._frames(options), (cls.vae_frames_per_chunk, cls.vae_latents_per_chunk)
        tokens = stock.video_latent_num_frames(frames, *chunks) * (width * height // side**2)
        tokens += 2 * stock.audio_latent_num_frames(frames) + options.get("context", _USUAL_WORDS)
        return Clip(width=width, height=height, frames=frames, tokens=tokens)

    @classmethod
    def _frames(cls, options: Mapping[str, Any]) -> int:
        step, first = cls.vae_frames_per_chunk, cls.vae_latents_per_chunk
        possible = range(step + first, MAX_FRAMES + 1, step)
        frames: int = options.get("num_frames", DEFAULT_FRAMES)
        if (seconds := options.get("duration")) is not None:
            if not isinstance(seconds, Real) or not 0 < float(seconds) <= 15:
                raise InputError(f"`duration` must be up to 15 seconds, not {seconds!r:.40}.")
            least = round(float(seconds) * FPS)
            frames = next((count for count in possible if count >= least), least)
        if frames not in possible:
            near = sorted(sorted(possible, key=lambda count: abs(count - frames))[:2])
            raise InputError(
                f"MiniMax-H3 cannot make {frames} frames: it makes {step}n + {first}, from "
                f"{possible[0]} to {possible[-1]}. Try {near[0]} or {near[1]}."
            )
        return frames

    def encode(self, inputs: Mapping[str, Any], pause: Callable[[], None]) -> dict[str, Tensor]:
        """`inputs` are the stock pipeline's, with a size, and with media already decoded."""
        state = PipelineState(self._defaults | dict(inputs))
        for name in ("before_encode", "text_encoder", "vae_encoder"):
            pause()
            try:
                self._run(self._steps[name], state)
            except ValueError as error:  # The blocks word these for whoever sent the media.
                raise InputError(str(error)) from error
        kinds = [(_KINDS.index(r.kind), r.has_audio) for r in state.get("references") or ()]
        numbers = {
            "size": state.get(["width", "height", "num_frames"]).values(),
            "anchors": map(_ANCHORS.index, state.get("keyframe_anchors") or ()),
            "references": kinds,
        }
        tensors = {name: torch.tensor(list(own)) for name, own in numbers.items()}
        tensors |= state.get(["prompt_embeds", "text_token_tags"])
        tensors |= {f"{n}.{i}": own for n in _LISTS for i, own in enumerate(state.get(n) or ())}
        return {name: tensor.cpu() for name, tensor in tensors.items() if tensor.numel()}

    def __call__(
        self, given: Tensors, steps: int, generator: Any, report: Callable[[int, int], None]
    ) -> dict[str, Tensor]:
        """Denoises. A step cache looks for its pipeline in a method of this name."""
        numbers = {n: given[n].tolist() if n in given else [] for n in ("anchors", "references")}
        values = self._defaults | size_of(given) | {name: _listed(given, name) for name in _LISTS}
        values |= {
            "prompt_embeds": given["prompt_embeds"].to(self._execution_device),
            "text_token_tags": given["text_token_tags"],
            "keyframe_anchors": tuple(_ANCHORS[index] for index in numbers["anchors"]),
            "normalized_references": [
                SimpleNamespace(kind=_KINDS[kind], has_audio=bool(has_audio))
                for kind, has_audio in numbers["references"]
            ],
            "num_inference_steps": steps,
            "generator": generator,
        }
        block, state = self._steps["denoise"].sub_blocks[task_of(given)], PipelineState(values)
        block.sub_blocks["denoise"].progress_bar = partial(StepBar, report)
        self._run(block, state)
        made = {name: state.get(name).cpu() for name in ("latents", "audio_latents")}
        return made | {"size": given["size"], "steps": torch.tensor(len(state.get("timesteps")))}

    @property
    def _current_timestep(self) -> float:
        """Step caches expect one that falls from 1000, where this model's rises to 1."""
        return 1000 * float(self.scheduler.sigmas[self.scheduler.step_index or 0])

    def frames(self, given: Tensors, pause: Callable[[], None]) -> Iterator[Image.Image]:
        """A clip at a time. The stock block would hold the whole video in floats."""
        vae, device = self.vae, self._execution_device

        def by_channel(values: Any) -> Tensor:
            return torch.tensor(values, device=device).view(1, -1, 1, 1, 1)

        if hook := getattr(vae, "_hf_hook", None):
            hook.pre_forward(vae)
        latents = given["latents"].to(device) * by_channel(vae.config.latents_std)
        latents += by_channel(vae.config.latents_mean)
        for clip in h3.decode_frames(vae, latents.to(vae.post_quant_conv.weight.dtype)):
            pause()
            pixels = (clip * by_channel(self.pixel_std)).add_(by_channel(self.pixel_mean))
            finite(pixels.sum())
            # Each line's colours lie one after another, since interleaving them is slow in torch.
            levels = pixels[0].clamp_(0, 1).mul_(255).round_().byte().permute(1, 2, 0, 3)
            size = clip.shape[-1], clip.shape[-2]
            for lines in levels.contiguous().cpu().numpy():
                yield Image.frombytes("RGB", size, lines.data, "raw", "RGB;L")

    def sound(self, given: Tensors) -> Tensor:
        """[1, channels, samples]."""
        state = PipelineState({"audio_latents": given["audio_latents"].to(self._execution_device)})
        self._run(self._steps["decode"].sub_blocks["audio"], state)
        sound: Tensor = state.get("audio")
        return sound

    def _run(self, block: Any, state: PipelineState) -> None:
        block(self, state)

    def context_of(self, given: Tensors) -> int:
        """How many tokens the prompt, the keyframes and the references come to."""
        seen, heard = (_listed(given, name) for name in _LISTS)
        patches = sum(own[0, 0].numel() for own in seen) // math.prod(self.patch_size)
        return int(len(given.get("text_token_tags", ())) + patches + sum(map(len, heard)))


def size_of(given: Tensors) -> dict[str, int]:
    return dict(zip(("width", "height", "num_frames"), given["size"].tolist(), strict=True))


def task_of(given: Tensors) -> str:
    return "ref2va" if "references" in given else "fl2va" if "anchors" in given else "t2va"


def _listed(given: Tensors, name: str) -> list[Tensor]:
    return [given[f"{name}.{i}"] for i in range(sum(k.startswith(f"{name}.") for k in given))]
