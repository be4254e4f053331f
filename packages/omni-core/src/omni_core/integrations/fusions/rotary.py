"""Fuses RoPE into the QK norms of diffusers' transformers, without restating their attention.

Each processor rotates queries and keys just after it normalizes them. So the stock forward is
called with no tables, and the norms rotate instead.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from omni_core.api import OmniError, Rope
from omni_core.integrations.fusions.base import Fusion, UnfusableError, bypass, require, stock_name
from omni_core.integrations.operators import Operators
from omni_core.integrations.patch import is_ours
from omni_core.integrations.sdpa import AttentionScope


class Tables(NamedTuple):
    """[batch or 1, sequence, rotated channels]"""

    cos: Tensor
    sin: Tensor
    interleaved: bool

    def rows(self, rows: slice) -> "Tables":
        return self._replace(cos=self.cos[:, rows], sin=self.sin[:, rows])

    def check(self, x: Tensor, head_dim: int) -> None:
        """Kernels trust these sizes. The stock forward reports or broadcasts any others."""
        cos, sin = self.cos, self.sin
        alike = cos.ndim == x.ndim == 3 and cos.shape == sin.shape and cos.device == x.device
        require(alike and x.numel(), "its rotary tables are unusual")
        batch, length, width = cos.shape
        fits = batch in (1, len(x)) and length == x.shape[1] and width % 2 == 0
        require(fits and 0 < width <= head_dim, "its rotary tables do not fit its input")

    def rope(self, x: Tensor, norm: Any) -> Rope:
        epsilon, weight = (None, None) if norm is None else (norm.eps, norm.weight)
        return Rope(input=x, **self._asdict(), epsilon=epsilon, weight=weight)


@dataclass(frozen=True)
class Rotation:
    run: Operators
    tables: Tables
    heads: int
    fuses_norm: bool
    """False where the norm spans all heads, and comes before they are split."""

    def apply(self, x: Tensor, norm: Any) -> Tensor:
        heads = x if self.fuses_norm else x.unflatten(2, (self.heads, -1))
        return self.run.apply(self.tables.rope(heads, norm)).reshape(x.shape)


ROTATIONS: ContextVar[dict[nn.Module, Rotation]] = ContextVar("rotations", default={})  # noqa: B039
"""What each norm owes the attention module that is running."""

Streams = tuple[Tables, Tables | None]
"""For the main tokens, and for the text tokens of joint attention."""


def _per_pair(cos: Tensor, sin: Tensor) -> Tables:
    cos, sin = (x[..., None].expand(*x.shape, 2).flatten(-2) for x in (cos, sin))
    return Tables(cos, sin, interleaved=True)


def _h3(given: Any, text: Tensor | None) -> Streams:
    return Tables(given[0][None], given[1][None], interleaved=False), None


def _wan(given: Any, text: Tensor | None) -> Streams:
    require(text is None and given[0].shape[2:3] == (1,), "it is not plain self-attention")
    return _per_pair(given[0][:, :, 0, 0::2], given[1][:, :, 0, 1::2]), None


def _z_image(given: Any, text: Tensor | None) -> Streams:
    return _per_pair(given.real, given.imag), None


def _qwen_image(given: Any, text: Tensor | None) -> Streams:
    image, words = (_per_pair(turns.real[None], turns.imag[None]) for turns in given)
    return image, words


def _flux(given: Any, text: Tensor | None) -> Streams:
    tables = Tables(given[0][None], given[1][None], interleaved=True)
    if text is None:
        return tables, None
    return tables.rows(slice(text.shape[1], None)), tables.rows(slice(text.shape[1]))


FAMILIES: dict[str | None, tuple[str, Callable[[Any, Tensor | None], Streams]]] = {
    "MiniMaxH3AttnProcessor": ("rotary_emb", _h3),
    "WanAttnProcessor": ("rotary_emb", _wan),
    "ZSingleStreamAttnProcessor": ("freqs_cis", _z_image),
    "QwenDoubleStreamAttnProcessor2_0": ("image_rotary_emb", _qwen_image),
    "FluxAttnProcessor": ("image_rotary_emb", _flux),
    "Flux2AttnProcessor": ("image_rotary_emb", _flux),
    "Flux2ParallelSelfAttnProcessor": ("image_rotary_emb", _flux),
}
"""By processor: the argument that holds its tables, and how to read them."""


@cache
def _positional_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


class RotaryAttention(Fusion, AttentionScope):
    operator, uses = "attention", ("rope",)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args and "hidden_states" in kwargs:
            args = (kwargs.pop("hidden_states"),)
        return super().forward(*args, **kwargs)

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        return AttentionScope.forward(self, *args, **kwargs)

    def fused(self, run: Operators, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        block = self.module
        kwargs |= zip(_positional_names(self._stock)[1:], args, strict=False)
        family = FAMILIES.get(stock_name(type(block.processor)))
        if family is None:
            raise UnfusableError(f"its processor is {type(block.processor).__name__}")
        argument, read = family
        if kwargs.get(argument) is None:
            return self.unfused(x, **kwargs)
        text = kwargs.get("encoder_hidden_states")
        main, added = read(kwargs.pop(argument), text)
        rotations = {}
        for tables, tokens, prefix in ((main, x, "norm_"), (added, text, "norm_added_")):
            if tables is None or tokens is None:
                continue
            for name in ("q", "k"):
                norm, width = _norm(getattr(block, prefix + name, None))
                per_head = read is not _wan
                tables.check(tokens, width if per_head else width // block.heads)
                rotations[norm] = Rotation(run, tables, block.heads, per_head)
        token = ROTATIONS.set(rotations)
        try:
            output = self.unfused(x, **kwargs)
        finally:
            ROTATIONS.reset(token)
        if rotations:
            raise OmniError(f"{type(block).__name__} skipped a norm that was to apply its RoPE.")
        return output


def _norm(layer: Any) -> tuple[nn.Module, int]:
    bypass(layer, "RMSNorm")
    require(is_ours(layer.forward), "its QK norms are not optimized")
    plain = layer.eps is not None and getattr(layer, "bias", None) is None
    require(plain, "its norm has a bias, or no epsilon")
    return layer, (layer.normalized_shape if isinstance(layer, nn.RMSNorm) else layer.dim)[-1]
