"""Helps a family to fuse a transformer block whose residuals are scaled."""

import torch
from torch import Tensor

from omni_core.api import ScaledResidual
from omni_core.integrations.fusions.base import Fusion, require
from omni_core.integrations.operators import OperatorRunner


class ScaledResidualFusion(Fusion):
    """The base of the fusions for blocks that scale and shift their tokens, or gate an update."""

    operator = "scaled_residual"
    uses = ("scaled_residual",)
    quiet = True


def add_scaled(
    ops: OperatorRunner, x: Tensor, update: Tensor, scale: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns x + update * scale, in the dtype that torch would give unless one is named."""
    if dtype is None:
        dtype = torch.promote_types(x.dtype, torch.promote_types(update.dtype, scale.dtype))
    x, update, scale = torch.broadcast_tensors(x, update, scale)
    return ops.apply(ScaledResidual(input=update, scale=scale, residual=x, dtype=dtype))


def require_tokens(x: Tensor) -> None:
    """Gives up on fusing the call unless its input is [batch, tokens, width], and not empty."""
    require(x.ndim == 3 and x.numel(), "its input is not a batch of tokens")
