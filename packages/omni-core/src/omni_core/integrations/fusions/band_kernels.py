"""Offers the bands of exact VAE tiling to the platform's kernels."""

from typing import Any

from torch import Tensor

from omni_core.integrations.fusions.base import UnfusableError, bypass, conv2d
from omni_core.integrations.operators import Operators
from omni_core.integrations.patch import patch_of
from omni_core.integrations.sdpa import routed_attention
from omni_core.kernels.attention import AttentionRequest
from omni_core.vae.bands import BandKernels
from omni_core.vae.passes import ConvolutionPass


class FusedBandKernels(BandKernels):
    def convolve(
        self, step: ConvolutionPass, x: Tensor, context: tuple[int, int], residual: Tensor | None
    ) -> Tensor:
        patch = patch_of(step.module if step.block is None else step.block)
        if patch is not None:
            run = Operators(patch, x)
            try:
                if run.serves_any(("convolution",)):
                    return _fused(run, step, x, context, residual)
            except UnfusableError as reason:
                if step.block is not None:  # A lone convolution still reaches a kernel.
                    patch.not_routed(str(reason), "convolution")
        return super().convolve(step, x, context, residual)

    def attend(self, block: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        patch = patch_of(block)
        if patch is None:
            return super().attend(block, query, key, value)
        return routed_attention(patch, AttentionRequest(query, key, value))


def _fused(
    run: Operators,
    step: ConvolutionPass,
    x: Tensor,
    context: tuple[int, int],
    residual: Tensor | None,
) -> Tensor:
    bypass(step.activation, "SiLU")
    # Zeros stand only for the rows beyond the picture, so no row is computed twice.
    padding = (1, 1, 1 - context[0], 1 - context[1])
    call = conv2d(bypass(step.module, "Conv2d"), x, silu=True, padding=padding)
    if residual is not None:
        if (shortcut := step.block.conv_shortcut) is not None:
            residual = run.convolve(conv2d(bypass(shortcut, "Conv2d"), residual))
        call.residual, call.output_scale = residual, 1 / step.block.output_scale_factor
    return run.convolve(call)
