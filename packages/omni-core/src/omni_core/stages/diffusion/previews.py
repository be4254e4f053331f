"""Makes rough images of a batch while it is denoised, without running its VAE's decoder.

Previews are a courtesy. Whatever goes wrong with them, the request goes on, and gets a notice.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from omni_core.api import Chunk, InputError, Notice, Picture, Preview, Request
from omni_core.config.private_log import describe_error
from omni_core.stages.diffusion.arguments import PipelineCall, first_input
from omni_core.stages.diffusion.latent_colors import LatentColors, unpacked
from omni_core.stages.diffusion.outputs import picture
from omni_core.stages.diffusion.signature import working_options
from omni_core.stages.diffusion.sizes import Canvas

log = logging.getLogger("omni_core")

OPTION = "partial_images"
_UNREADABLE = "omni cannot show this model's latents"
_TOO_FEW_STEPS = "Only a step before the last has a preview"
_FLAGGED = "The model's safety checker flagged every preview"


def check_previews(pipeline: Any, makes: type[Chunk], request: Request) -> None:
    """Refuses previews of anything but images."""
    if request.options.get(OPTION) and makes is not Picture:
        title = type(pipeline).__name__
        raise InputError(f"{title} makes no images to preview. Leave `{OPTION}` out.")


class Previews:
    """Previews makes the previewers of one model, which share the colors fitted to its VAE."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._colors: LatentColors | None = None

    def previewer(self, pipeline: Any, call: PipelineCall, request: Request) -> "Previewer | None":
        """Returns a previewer for one call of the pipeline, if the request asks for previews."""
        count: Any = request.options.get(OPTION)
        if not count:
            return None
        previewer = Previewer(pipeline, count, _working_size(call, request), call.canvas)
        if not _can_be_shown(pipeline):
            previewer.give_up()
        elif getattr(pipeline, "vae", None) is not None:
            with previewer.giving_up_on_failure():
                self._colors = self._colors or LatentColors.of(pipeline, self._device)
                previewer.colors = self._colors
        return previewer


class Previewer:
    """A Previewer watches one call of a pipeline, and shows it at evenly spaced steps."""

    def __init__(
        self, pipeline: Any, count: int, size: tuple[int, int], canvas: Canvas | None
    ) -> None:
        """`size` is the width and height that the pipeline works at, or at least their ratio."""
        self.colors: LatentColors | None = None
        """It stays None for a pipeline that denoises pixels."""
        self._pipeline = pipeline
        self._count = count
        self._size = size
        self._canvas = canvas
        self._made = 0
        self._is_due = False
        self._estimate: Tensor | None = None
        self._reason_for_none: str | None = _UNREADABLE
        """Why it has shown nothing, until it shows something."""

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a scheduler's `step` that also notes the clean latents when a preview is due."""

        @wraps(step)  # Pipelines read its signature.
        def noting_step(*args: Any, **kwargs: Any) -> Any:
            if self._is_due:
                with self.giving_up_on_failure():
                    arguments = inspect.signature(step).bind(*args, **kwargs).arguments
                    output, timestep, sample = list(arguments.values())[:3]
                    scheduler = self._pipeline.scheduler
                    self._estimate = _clean_latents(scheduler, output, timestep, sample)
            return step(*args, **kwargs)

        return noting_step

    def after_step(self, step: int, total: int, samples: int) -> list[Preview]:
        """Returns a preview of each sample in the call, if one was due at this step."""
        estimate, self._estimate = self._estimate, None
        previews = []
        if estimate is not None:
            with self.giving_up_on_failure():
                # A pipeline may keep its latents twice over, for guidance.
                previews = self._previews(estimate[:samples])
        if total == 1 and self._count and not self._made:
            self._reason_for_none = _TOO_FEW_STEPS
        next_due = math.ceil(total * (self._made + 1) / (self._count + 1))
        # The last step gives the image itself.
        self._is_due = self._made < self._count and min(next_due, total - 1) <= step + 1 < total
        return previews

    def notices(self) -> list[Notice]:
        """Returns, once the call has ended, a notice if it had no previews."""
        if self._reason_for_none is None:
            return []
        message = f"{self._reason_for_none}, so `{OPTION}` gave none."
        return [Notice(code="ignored_option", message=message)]

    def give_up(self) -> None:
        """Makes no more previews."""
        self._count = 0
        self._is_due = False

    @contextmanager
    def giving_up_on_failure(self) -> Iterator[None]:
        """Lets an error in the block end the previews, and not the request."""
        try:
            yield
        except Exception as error:
            log.debug("A preview failed: %s", describe_error(error))
            self.give_up()

    def _previews(self, estimate: Tensor) -> list[Preview]:
        # A NaN is reported when the image is finished.
        pixels = self._pixels(estimate.float().cpu()).nan_to_num().clamp(-1, 1)
        previews = [
            Preview(sample=sample, index=self._made, image=self._image(pixels[sample]))
            for sample, is_flagged in enumerate(self._flags(pixels, estimate))
            if not is_flagged
        ]
        self._made += 1
        if self._reason_for_none is not None:
            self._reason_for_none = None if previews else _FLAGGED
        return previews

    def _pixels(self, latents: Tensor) -> Tensor:
        """Returns [batch, channels, height, width] from -1 to 1, at the result's size."""
        colors = self.colors
        if colors is None:
            if latents.ndim != 4 or latents.shape[1] not in (1, 3):
                raise ValueError("These are not pixels.")
            return latents
        width, height = (side / colors.side for side in self._size)
        grid = unpacked(latents, colors.channels, height, width)
        return functional.interpolate(colors.pixels(grid), scale_factor=colors.side, mode="bicubic")

    def _flags(self, pixels: Tensor, latents: Tensor) -> list[bool]:
        """Has the model's safety checker judge the previews, as it will judge the images."""
        if not _has_safety_checker(self._pipeline):
            return [False] * len(pixels)
        _, flags = self._pipeline.run_safety_checker(pixels.clone(), latents.device, latents.dtype)
        return list(flags)

    def _image(self, pixels: Tensor) -> Image.Image:
        return picture(pixels.permute(1, 2, 0) / 2 + 0.5, {}, self._canvas)


def _working_size(call: PipelineCall, request: Request) -> tuple[int, int]:
    """Returns a call's width and height. Where the pipeline chooses them, only the ratio holds."""
    sized = call.sized(request)
    source = first_input(call.arguments.get("image"))
    if "width" not in sized.options and isinstance(source, Image.Image):
        return source.size
    options = working_options(call.pipeline, sized)
    return options.get("width", 1), options.get("height", 1)


def _can_be_shown(pipeline: Any) -> bool:
    """Returns whether it denoises pixels or a VAE's latents, and omni can call its checker."""
    has_other_decoder = not hasattr(getattr(pipeline, "vae", None), "encode") and any(
        hasattr(component, "decode") and isinstance(component, torch.nn.Module)
        for component in pipeline.components.values()
    )
    # Pipelines without an image processor call their checkers in other ways.
    cannot_check = _has_safety_checker(pipeline) and not hasattr(pipeline, "image_processor")
    return not (has_other_decoder or cannot_check)


def _has_safety_checker(pipeline: Any) -> bool:
    return getattr(pipeline, "safety_checker", None) is not None


def _clean_latents(scheduler: Any, output: Tensor, timestep: Any, sample: Tensor) -> Any:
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
