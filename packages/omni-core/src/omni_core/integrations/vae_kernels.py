"""Offers a VAE's work to the platform's kernels: whole, tile by tile, or as the bands' layers."""

from typing import Any

from torch import Tensor, nn

from omni_core.integrations.fusions.base import UnfusableError, bypass, conv2d
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.patch import Patch, patch_of
from omni_core.integrations.sdpa import routed_attention
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.selection import Selector
from omni_core.vae.bands import BandKernels
from omni_core.vae.passes import ConvolutionPass
from omni_core.vae.router import VaeRouter


class VaePatch(Patch):
    """Sends a VAE's encodes and decodes to the VAE operators, and counts them for `explain`."""

    operator = "vae_decode"

    @staticmethod
    def fits(module: nn.Module) -> bool:
        """Returns whether a module is one of diffusers' VAEs, or of a subclass of one."""
        if not (hasattr(type(module), "decode") and hasattr(type(module), "register_to_config")):
            return False
        packages = (base.__module__ for base in type(module).__mro__)
        return any(package.startswith("diffusers.models.autoencoders.") for package in packages)

    def install(self) -> None:
        # Pipelines call `encode` and `decode`, so `forward` is left alone.
        self.attach()
        VaeRouter(self.module, self).install()

    def selector(self, x: Tensor) -> Selector:
        """Returns the selector whose kernels serve this tensor."""
        return self.routing.selector(x)


class FusedBandKernels(BandKernels):
    """Runs the convolutions and attention of exact bands on the platform's kernels."""

    def convolve(
        self, pass_: ConvolutionPass, x: Tensor, context: tuple[int, int], residual: Tensor | None
    ) -> Tensor:
        patch = patch_of(pass_.module if pass_.block is None else pass_.block)
        if patch is not None:
            run = OperatorRunner(patch, x)
            try:
                if run.serves_any(("convolution",)):
                    return _fused(run, pass_, x, context, residual)
            except UnfusableError as reason:
                if pass_.block is not None:  # A lone convolution still reaches a kernel.
                    patch.not_routed(str(reason), "convolution")
        return super().convolve(pass_, x, context, residual)

    def attend(self, block: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        patch = patch_of(block)
        if patch is None:
            return super().attend(block, query, key, value)
        return routed_attention(patch, AttentionRequest(query, key, value))


def _fused(
    run: OperatorRunner,
    pass_: ConvolutionPass,
    x: Tensor,
    context: tuple[int, int],
    residual: Tensor | None,
) -> Tensor:
    bypass(pass_.activation, "SiLU")
    # Zeros stand only for the rows beyond the picture, so no row is computed twice.
    padding = (1, 1, 1 - context[0], 1 - context[1])
    call = conv2d(bypass(pass_.module, "Conv2d"), x, silu=True, padding=padding)
    if residual is not None:
        if (shortcut := pass_.block.conv_shortcut) is not None:
            residual = run.convolve(conv2d(bypass(shortcut, "Conv2d"), residual))
        call.residual, call.output_scale = residual, 1 / pass_.block.output_scale_factor
    return run.convolve(call)
