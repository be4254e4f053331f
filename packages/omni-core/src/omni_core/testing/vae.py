"""Cases for the VAE operators, and a check of their kernels under the tiler."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, Platform, Problem, VaeDecode, VaeEncode
from omni_core.integrations.explain import routes
from omni_core.integrations.optimize import optimize
from omni_core.kernels import reference
from omni_core.kernels.platforms import substitute
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.kernels.selection import Choice, Selector
from omni_core.kernels.tolerances import difference
from omni_core.kernels.vae import running_vae_call, vae_problem
from omni_core.plugin.families import family_table
from omni_core.testing.case import Draw, Scenario
from omni_core.testing.models import ConformanceVae
from omni_core.testing.subject import Subject, counted, expect

OPERATORS = ("vae_decode", "vae_encode")

_STOCK_TILES = replace(REFERENCE, name="stock-tiles")
_TILING = {"tile": 32, "overlap": 8}
_TILED_INPUT_SHAPES = {"vae_decode": (1, 4, 21, 67), "vae_encode": (1, 3, 42, 134)}
"""Each has several tiles of one shape, and partial ones at the edges."""


def _image_vae() -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        block_out_channels=[8, 16],
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=2,
    )


def _audio_vae() -> Any:
    from diffusers import AutoencoderOobleck

    return AutoencoderOobleck(
        encoder_hidden_size=8,
        downsampling_ratios=[2, 2],
        channel_multiples=[1, 2],
        decoder_channels=8,
        decoder_input_channels=4,
    )


_GENERIC_VAES = {
    "image": ConformanceVae(
        build=_image_vae,
        latent_shapes=[(4, 8, 8), (4, 5, 11)],
        pixel_shapes=[(3, 16, 16), (3, 10, 22)],
    ),
    "audio": ConformanceVae(build=_audio_vae, latent_shapes=[(4, 13)], pixel_shapes=[(2, 52)]),
}


def tiny_vaes() -> dict[str, ConformanceVae]:
    """Returns the generic VAEs and those of the installed families, by name."""
    models = family_table("conformance_models").items()
    return _GENERIC_VAES | {name: vae for name, vae in models if isinstance(vae, ConformanceVae)}


def scenarios(operator: str) -> list[Scenario]:
    """Returns a scenario for each shape of input of each tiny VAE."""
    all_scenarios = []
    for name, vae in tiny_vaes().items():
        for shape in vae.latent_shapes if operator == "vae_decode" else vae.pixel_shapes:
            all_scenarios.append(Scenario(name, partial(_draw_case, operator, vae, shape)))
    return all_scenarios


def check_tiled(operator: str, subject: Subject) -> str:
    """Checks that a tiled image is the same as when the library's own code runs each tile."""
    torch.default_generator.manual_seed(0)
    stock = _seeded(_GENERIC_VAES["image"], subject.dtype)
    x = torch.randn(_TILED_INPUT_SHAPES[operator]).to(subject.dtype)
    with substitute(Selector(_STOCK_TILES, _StockTilesPlatform())):
        on_stock_tiles = optimize(
            copy.deepcopy(stock).float(), platform=_STOCK_TILES.name, vae_tiling=_TILING
        )
        expected = _run_vae(operator, on_stock_tiles, x.float()).to(subject.dtype)

    tiled = optimize(stock.to(subject.device), platform=subject.record.name, vae_tiling=_TILING)
    output = _run_vae(operator, tiled, x.to(subject.device)).cpu()
    calls = {route: count for route, count in routes(tiled).items() if route.operator == operator}
    kernels_run = sorted({route.kernel for route in calls if route.kernel})
    subject.require_exercised(kernels_run)
    fault = difference(output, expected, operator)
    expect(not fault, f"the tiled result {fault}")
    return f"{counted(sum(calls.values()), 'tile')} on {', '.join(kernels_run)}"


class _StockTilesPlatform(Platform):
    """Offers the library's own code as VAE kernels, to give the expected result of tiling.

    The tiler cuts differently for a platform that has no VAE kernel, so the reference cannot serve.
    """

    device_type = "cpu"

    def kernels(self) -> list[Kernel]:
        limits = Limits(dtypes={torch.float32})
        return [
            replace(reference.KERNELS[operator], name="stock", limits=limits)
            for operator in OPERATORS
        ]


@dataclass
class _VaeCase:
    operator: str
    vae: Any
    input: Tensor

    def problem(self) -> Problem:
        return vae_problem(self._call())

    def run(self, selector: Selector, kernel: str | None) -> tuple[Tensor, Choice]:
        with running_vae_call():
            return selector.run(self.problem(), kernel, lambda _: self._call())

    def expected(self) -> tuple[Tensor, torch.dtype]:
        exact_vae = torch.nn.Module.to(copy.deepcopy(self.vae), "cpu", torch.float64)
        return _run_vae(self.operator, exact_vae, self.input.cpu().double()), self.input.dtype

    def _call(self) -> VaeDecode | VaeEncode:
        stock = partial(_run_vae, self.operator, self.vae)
        if self.operator == "vae_decode":
            return VaeDecode(vae=self.vae, latents=self.input, stock=stock)
        return VaeEncode(vae=self.vae, pixels=self.input, stock=stock)


def _draw_case(operator: str, vae: ConformanceVae, shape: tuple[int, ...], draw: Draw) -> _VaeCase:
    model = _seeded(vae, draw.dtype).to(draw.device)
    draw.inputs.extend(model.parameters())
    return _VaeCase(operator, model, draw.tensor(draw.pick(2, 3), *shape))


def _seeded(vae: ConformanceVae, dtype: torch.dtype) -> Any:
    model = vae.build().eval()
    for weight in model.parameters():
        if weight.squeeze().dim() <= 1:  # Norms start as the identity, which hides a dropped one.
            weight.data += 0.1 * torch.randn_like(weight)
    return torch.nn.Module.to(model, dtype)  # diffusers' own `to` warns about a cast.


def _run_vae(operator: str, vae: Any, x: Tensor) -> Tensor:
    if operator == "vae_decode":
        pixels: Tensor = vae.decode(x).sample
        return pixels
    moments: Tensor = vae.encode(x).latent_dist.parameters
    return moments
