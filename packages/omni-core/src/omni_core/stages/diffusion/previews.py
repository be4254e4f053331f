"""Makes rough images of a batch while it is denoised, without running its VAE's decoder."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from omni_core.api import Chunk, InputError, Notice, Picture, Preview
from omni_core.stages.diffusion.latent_colors import LatentColors, unpacked
from omni_core.stages.diffusion.outputs import picture
from omni_core.stages.diffusion.sizes import Canvas
from omni_core.vae.geometry import geometry_of

OPTION = "partial_images"
_NO_PREVIEWS = Notice(
    code="ignored_option",
    message=f"omni cannot read this model's latents, so `{OPTION}` gave no previews.",
)


def check_previews(pipeline: Any, makes: type[Chunk]) -> None:
    """Refuses previews from a pipeline whose latents omni knows that it cannot show."""
    title = type(pipeline).__name__
    if makes is not Picture:
        raise InputError(f"{title} makes no images to preview. Leave `{OPTION}` out.")
    has_vae = hasattr(getattr(pipeline, "vae", None), "encode")
    has_other_decoder = not has_vae and any(
        hasattr(component, "decode") and isinstance(component, torch.nn.Module)
        for component in pipeline.components.values()
    )
    # Pipelines without an image processor call their checkers in other ways.
    cannot_check = _has_safety_checker(pipeline) and not hasattr(pipeline, "image_processor")
    if has_other_decoder or cannot_check or getattr(pipeline, "scheduler", None) is None:
        raise InputError(f"omni has no previews for {title}. Leave `{OPTION}` out.")


def colors_of(pipeline: Any, device: torch.device) -> LatentColors | None:
    """Fits the colors of a pipeline's latents. It returns None if the pipeline denoises pixels."""
    vae = getattr(pipeline, "vae", None)
    if vae is None:
        return None
    is_video_vae = any(isinstance(module, torch.nn.Conv3d) for module in vae.modules())
    return LatentColors(vae, _latent_side(pipeline), is_video_vae, device)


class Previewer:
    """A Previewer watches one call of a pipeline, and shows it at evenly spaced steps."""

    def __init__(
        self, pipeline: Any, count: int, colors: LatentColors | None, canvas: Canvas | None
    ) -> None:
        self._pipeline = pipeline
        self._count = count
        self._colors = colors
        self._canvas = canvas
        self._size = (0, 0)
        """The height and width that the pipeline prepared its latents for."""
        self._made = 0
        self._is_due = False
        self._estimate: Tensor | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Learns the image's size, which latents do not show once they are packed into tokens."""
        stock = getattr(self._pipeline, "prepare_latents", None)
        if stock is None:
            yield
            return

        def prepare_latents(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
            self._size = arguments.get("height") or 0, arguments.get("width") or 0
            return stock(*args, **kwargs)

        earlier = vars(self._pipeline).get("prepare_latents")
        self._pipeline.prepare_latents = prepare_latents
        try:
            yield
        finally:
            del self._pipeline.prepare_latents
            if earlier is not None:
                self._pipeline.prepare_latents = earlier

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a scheduler's `step` that also notes the clean latents when a preview is due."""

        @wraps(step)  # Pipelines read its signature.
        def noting_step(*args: Any, **kwargs: Any) -> Any:
            if self._is_due:
                arguments = inspect.signature(step).bind(*args, **kwargs).arguments
                output, timestep, sample = list(arguments.values())[:3]
                self._estimate = _clean_latents(self._pipeline.scheduler, output, timestep, sample)
            return step(*args, **kwargs)

        return noting_step

    def after_step(self, step: int, total: int, samples: int) -> list[Preview | Notice]:
        """Returns a preview of each sample in the call, if one was due at this step."""
        estimate, self._estimate = self._estimate, None
        # A pipeline may keep its latents twice over, for guidance.
        chunks = [] if estimate is None else self._previews(estimate[:samples])
        next_due = math.ceil(total * (self._made + 1) / (self._count + 1))
        # The last step gives the image itself.
        self._is_due = self._made < self._count and min(next_due, total - 1) <= step + 1 < total
        return chunks

    def _previews(self, estimate: Tensor) -> list[Preview | Notice]:
        index = self._made
        self._made += 1
        pixels = self._pixels(estimate.float().cpu())
        if pixels is None:
            return [_NO_PREVIEWS]
        # A NaN is reported when the image is finished.
        pixels = pixels.nan_to_num().clamp(-1, 1)
        return [
            Preview(sample=sample, index=index, image=self._image(pixels[sample]))
            for sample, is_flagged in enumerate(self._flags(pixels, estimate))
            if not is_flagged
        ]

    def _pixels(self, latents: Tensor) -> Tensor | None:
        """Returns [batch, channels, height, width] from -1 to 1, at the result's size."""
        if self._colors is None:
            return latents if latents.ndim == 4 and latents.shape[1] in (1, 3) else None
        side = _latent_side(self._pipeline)
        height, width = self._size
        grid = unpacked(latents, self._colors.channels, height // side, width // side)
        if grid is None:
            return None
        return functional.interpolate(self._colors.pixels(grid), scale_factor=side, mode="bicubic")

    def _flags(self, pixels: Tensor, latents: Tensor) -> list[bool]:
        """Has the model's safety checker judge the previews, as it will judge the images."""
        if not _has_safety_checker(self._pipeline):
            return [False] * len(pixels)
        _, flags = self._pipeline.run_safety_checker(pixels.clone(), latents.device, latents.dtype)
        return list(flags)

    def _image(self, pixels: Tensor) -> Image.Image:
        return picture(pixels.permute(1, 2, 0) / 2 + 0.5, {}, self._canvas)


def _has_safety_checker(pipeline: Any) -> bool:
    return getattr(pipeline, "safety_checker", None) is not None


def _latent_side(pipeline: Any) -> int:
    """Returns how many pixels wide one of its VAE's latents is."""
    halvings = len(pipeline.vae.config.get("block_out_channels") or [1]) - 1
    return max(geometry_of(pipeline).spatial, 1 << halvings)


def _clean_latents(scheduler: Any, output: Tensor, timestep: Any, sample: Tensor) -> Tensor:
    """Returns what the denoiser now expects the last step to give. Its input is mostly noise."""
    config = scheduler.config
    timestep = torch.as_tensor(timestep)
    output = output[:, : sample.shape[1]]  # Some models also predict a variance.
    if type(scheduler).__name__.startswith("FlowMatch") or config.get("use_flow_sigmas"):
        return sample - float(timestep.max()) / config.num_train_timesteps * output
    alphas = getattr(scheduler, "alphas_cumprod", None)
    if alphas is None:
        return sample
    alpha = float(alphas[min(int(timestep.max()), len(alphas) - 1)])
    sample = scheduler.scale_model_input(sample, timestep)
    if config.get("prediction_type") == "v_prediction":
        return math.sqrt(alpha) * sample - math.sqrt(1 - alpha) * output
    if config.get("prediction_type") == "sample" or not alpha:
        return output
    return (sample - math.sqrt(1 - alpha) * output) / math.sqrt(alpha)
