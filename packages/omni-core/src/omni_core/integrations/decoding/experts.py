"""Runs transformers' mixture-of-experts block on the `experts` operator."""

from typing import Any

import torch
from torch import Tensor

from omni_core.api import Experts
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.integrations.decoding.products import Product

_MAX_TOKENS = 4096
"""A kernel's scratch memory grows with its tokens times their choices, so more go in pieces."""


class Mixture:
    """A Mixture is a layer's norm, its router, its experts and any expert that all tokens share.

    The router is the model's own. Its choices stay on the device, so a step can be captured.
    """

    def __init__(self, block: Any, norm: Any) -> None:
        self._norm = norm
        self._router = block.gate
        self._gate_and_up = block.experts.gate_up_proj.detach().contiguous()
        self._down = block.experts.down_proj.detach().contiguous()
        self._shared = _SharedExpert(block) if hasattr(block, "shared_expert") else None

    def __call__(self, decoder: Decoder, x: Tensor) -> Tensor:
        """Returns [tokens, width] with the block's output added to it."""
        if len(x) > _MAX_TOKENS:
            return torch.cat([self(decoder, piece) for piece in x.split(_MAX_TOKENS)])
        normed = decoder.normalize(self._norm, x)
        _, weights, chosen = self._router(normed)
        residual = x if self._shared is None else self._shared(decoder, normed, x)
        call = Experts(
            input=normed,
            gate_and_up=self._gate_and_up,
            down=self._down,
            chosen=chosen,
            weights=weights,
            residual=decoder.division.on_first_rank(residual),
        )
        return decoder.apply(call)


class _SharedExpert:
    """A feed-forward layer that every token passes, scaled by a gate of its own."""

    def __init__(self, block: Any) -> None:
        expert = block.shared_expert
        self._gate_and_up = Product([expert.gate_proj, expert.up_proj], activation="swiglu")
        self._down = Product([expert.down_proj])
        self._gate = Product([block.shared_expert_gate])

    def __call__(self, decoder: Decoder, normed: Tensor, residual: Tensor) -> Tensor:
        output = self._down(decoder, self._gate_and_up(decoder, normed))
        return residual.addcmul(output, self._gate(decoder, normed).sigmoid())
