"""The work that is measured. Every process builds the same model and inputs from a seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.optimize import optimize
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.platforms import open_platform


class Workload(nn.Module):
    """The stock computation, from tensors to a tensor, so that peers can export it."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor], *inputs: Tensor) -> None:
        super().__init__()
        self.model, self.call, self.inputs = model.eval(), call, inputs

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.model, *inputs)

    def with_omni(self, platform: str) -> Callable[..., Tensor]:
        return optimize(self, platform=platform)

    def kernels(self) -> list[str]:
        return sorted(kernel_calls(self))


class SpanAttention(Workload):
    """Peers get the dense mask ready-made; omni gets the span."""

    def __init__(self, tokens: int) -> None:
        self.span = first, last = tokens * 3 // 8, tokens * 5 // 8
        mask = torch.ones(tokens, tokens, dtype=torch.bool).tril()
        mask[first:last, :last] = True
        inputs = (*torch.randn(3, 1, tokens, 8, 128), mask)
        super().__init__(nn.Identity(), _dense_attention, *inputs)
        self.ran: set[str] = set()

    def with_omni(self, platform: str) -> Callable[..., Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            request = AttentionRequest(q, k, v, spans=[[self.span]])
            output, choice = request.run(open_platform(platform), None)
            self.ran.add(choice.kernel.name)
            return output

        return attend

    def kernels(self) -> list[str]:
        return sorted(self.ran)


def _dense_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


def _decode(vae: Any, latents: Tensor) -> Any:
    return vae.decode(latents).sample


def _unet(batch: int) -> Workload:
    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", use_safetensors=True)
    inputs = torch.randn(batch, 3, 32, 32), torch.tensor([500])
    return Workload(unet, lambda model, x, t: model(x, t).sample, *inputs)


def _stable_diffusion_vae() -> Workload:
    from diffusers import AutoencoderKL

    # Seeded weights: speed does not depend on their values, and this needs no download.
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    return Workload(vae, _decode, torch.randn(1, 4, 32, 32))


def _wan_vae() -> Workload:
    from diffusers import AutoencoderKLWan

    return Workload(AutoencoderKLWan(), _decode, torch.randn(1, 16, 3, 16, 16))


@dataclass(frozen=True)
class Case:
    title: str
    make: Callable[[], Workload]
    rounds: int

    def build(self) -> Workload:
        torch.manual_seed(0)
        return self.make().eval()


CASES = {
    "unet-8": Case("ddpm-cifar10-32 UNet step, batch 8", partial(_unet, 8), 15),
    "unet-1": Case("ddpm-cifar10-32 UNet step, batch 1", partial(_unet, 1), 41),
    "vae": Case("Stable Diffusion VAE decode to 256x256", _stable_diffusion_vae, 7),
    "wan": Case("Wan VAE decode to 9x128x128", _wan_vae, 5),
    "attention": Case("span attention, 4,096 tokens", partial(SpanAttention, 4096), 11),
}
