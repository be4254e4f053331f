"""The stage that runs a Swirl model."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from omni_core.api import (
    Chunk,
    InputError,
    Options,
    Picture,
    Progress,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    option,
)
from omni_example_family.model import STYLE_SIZE, load_model

ROWS_PER_STEP = 32


class PaintOptions(Options):
    """Declares what a request may ask for. omni refuses anything else, and says why."""

    width: int = option("The picture's width in pixels", default=256, ge=1, le=2048)
    height: int = option("The picture's height in pixels", default=256, ge=1, le=2048)


class PaintStage(Stage):
    """Paints one picture for each sample, in the style that its seed draws."""

    takes = ()  # It reads nothing from an earlier stage.
    makes = Picture
    options_model = PaintOptions

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        if not Path(spec.model or "", "model.safetensors").is_file():
            raise InputError(f"Swirl needs a folder with model.safetensors, unlike {spec.model!r}.")

    def __init__(self, setup: StageSetup) -> None:
        self.check_model(setup)  # `omni plan` calls this too, but loading does not.
        self.setup = setup
        self.supersampling: int = setup.settings["supersampling"]
        self.device = setup.platform.device()
        self.dtype: torch.dtype = getattr(torch, setup.settings["dtype"])
        self.model = load_model(Path(setup.model or "")).to(self.device, self.dtype)

    def check(self, request: Request) -> None:
        if request.prompt or request.input is not None:
            raise InputError(
                "Swirl paints from its seed alone. Leave out the prompt and the input."
            )
        PaintOptions.parse(request.options)

    @torch.no_grad()  # omni does not turn gradients off for a stage.
    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        options = PaintOptions.parse(request.options)
        points = grid(options.width * self.supersampling, options.height * self.supersampling)
        bands = points.to(self.device, self.dtype).split(ROWS_PER_STEP)
        for sample in range(request.n):
            generator = torch.Generator("cpu").manual_seed(request.seed + sample)
            style = torch.randn(STYLE_SIZE, generator=generator).to(self.device, self.dtype)
            painted = []
            for step, band in enumerate(bands, start=sample * len(bands) + 1):
                with self.setup.cores.turn():  # Other stages may share this processor.
                    painted.append(self.model(band, style, self.setup.kernels))
                # This raises if the request has been cancelled, which ends the run.
                emit(Progress(step=step, total=request.n * len(bands)))
            pixels = (torch.cat(painted).float() * 255).round().to("cpu", torch.uint8)
            image = Image.fromarray(pixels.numpy()).reduce(self.supersampling)
            emit(Picture(sample=sample, image=image))

    def explain(self) -> Sequence[str]:
        return [f"Each pixel is the mean of {self.supersampling} by {self.supersampling} points."]

    def close(self) -> None:
        del self.model


def grid(columns: int, rows: int) -> Tensor:
    """Returns the coordinates, from -1 to 1, of each point in a picture, as [rows, columns, 2]."""
    y, x = torch.meshgrid(
        torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns), indexing="ij"
    )
    return torch.stack([x, y], dim=-1)
