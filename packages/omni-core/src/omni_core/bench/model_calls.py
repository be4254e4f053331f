"""Defines the model calls that `models.py` times. Every process builds the same one from a seed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.optimize import optimize
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.platforms import open_platform


class ModelCall(nn.Module):
    """A ModelCall is a stock model and its inputs, as a module that peers can export."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor], *inputs: Tensor) -> None:
        super().__init__()
        self.model = model.eval()
        self.call = call
        self.inputs = inputs

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.model, *inputs)

    def with_omni(self, platform: str) -> Callable[..., Tensor]:
        """Returns the same computation, on omni's kernels."""
        return optimize(self, platform=platform)

    def kernels(self) -> list[str]:
        """Returns the names of omni's kernels that have run."""
        return sorted(kernel_calls(self))


class _SpanAttention(ModelCall):
    """Causal attention with one bidirectional span. Peers get the dense mask ready-made."""

    def __init__(self, tokens: int) -> None:
        span, mask = span_and_mask(tokens)
        super().__init__(nn.Identity(), _masked_attention, *torch.randn(3, 1, tokens, 8, 128), mask)
        self._span = span
        self._kernels_run: set[str] = set()

    def with_omni(self, platform: str) -> Callable[..., Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            request = AttentionRequest(q, k, v, spans=[[self._span]])
            output, choice = request.run(open_platform(platform), None)
            self._kernels_run.add(choice.kernel.name)
            return output

        return attend

    def kernels(self) -> list[str]:
        return sorted(self._kernels_run)


def span_and_mask(
    tokens: int, device: torch.device | None = None
) -> tuple[tuple[int, int], Tensor]:
    """Returns the middle quarter of the tokens, and a causal mask that is bidirectional there."""
    start, stop = tokens * 3 // 8, tokens * 5 // 8
    mask = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril()
    mask[start:stop, :stop] = True
    return (start, stop), mask


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Runs torch's attention on tensors in omni's layout: batch, tokens, heads, head size."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def vae_decode_call(vae: nn.Module, latents: Tensor) -> ModelCall:
    """Returns the call in which a diffusers VAE decodes these latents."""
    return ModelCall(vae, lambda model, inputs: model.decode(inputs).sample, latents)


def _masked_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return sdpa(q, k, v, attn_mask=mask)


def _unet_step(batch: int) -> ModelCall:
    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", use_safetensors=True)
    inputs = torch.randn(batch, 3, 32, 32), torch.tensor([500])
    return ModelCall(unet, lambda model, sample, timestep: model(sample, timestep).sample, *inputs)


unet_8 = partial(_unet_step, 8)
unet_1 = partial(_unet_step, 1)
span_attention = partial(_SpanAttention, 4096)
