"""Attention cases, and their answer in float64, which shares no code with the kernels' path."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Problem
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.selection import Choice, Selector
from omni_core.testing.case import Draw, Scenarios

_LENGTHS = (2, 5, 17, 33, 64, 67, 129, 200)
_LONG = 2311  # Past vendors' block sizes and fixed masks, and a multiple of none.


@dataclass
class AttentionCase:
    query: Tensor
    key: Tensor
    value: Tensor
    options: dict[str, Any] = field(default_factory=dict)

    def problem(self) -> Problem:
        return AttentionRequest(self.query, self.key, self.value, **self.options).problem()

    def run(self, selector: Selector, kernel: str | None) -> tuple[Tensor, Choice]:
        request = AttentionRequest(self.query, self.key, self.value, **self.options)
        return request.run(selector, kernel)

    def expected(self) -> tuple[Tensor, torch.dtype]:
        query, key, value = (
            x.cpu().double().nan_to_num().transpose(1, 2)
            for x in (self.query, self.key, self.value)
        )
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * (self.options["scale"] or query.shape[3] ** -0.5)
        mask, padding = self.options.get("mask"), self.options.get("padding")
        hidden = ~self.seen()
        if padding is not None:
            hidden = hidden | ~padding.cpu()[:, None, None]
        if mask is not None and self.options.get("spans") is None:
            if mask.dtype == torch.bool:
                hidden = hidden | ~mask.cpu()
            else:
                scores = scores + mask.cpu().double()
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num()
        return (weights @ value).transpose(1, 2), self.query.dtype

    def seen(self) -> Tensor:
        """The dense spelling of `causal` and `spans`."""
        (batch, queries), keys = self.query.shape[:2], self.key.shape[1]
        row, column = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
        spans = self.options.get("spans")
        causal = self.options.get("causal") or spans is not None
        seen = ((column <= row) | (not causal)).repeat(batch, 1, 1, 1)
        for sample, own in enumerate(spans or ()):
            for first, last in own:
                seen[sample, 0] |= (first <= row) & (row < last) & (column < last)
        return seen


def _head_dims(draw: Draw) -> list[int]:
    step, most = draw.limits.head_dim_multiple, draw.limits.max_head_dim
    sizes = {-(-size // step) * step for size in (3, 24, 40, 64, 72, 96, 128)}
    return sorted(size for size in sizes if size <= most) or [most]


def _plain(
    draw: Draw, lengths: str = "any", batch: int = 0, dim: int = 0, **options: Any
) -> AttentionCase:
    short, long = sorted(draw.shapes.sample(_LENGTHS, 2))
    queries, keys = {
        "any": draw.pick((short, long), (long, short), (long, long)),
        "square": (long, long),
        "fewer queries": (short, long),
        "more queries": (long, short),
        "one query": (1, long),
        "long": (_LONG, _LONG),
    }[lengths]
    key_heads = 1 if lengths == "long" else draw.pick(1, 2)
    heads = key_heads * (2 if lengths != "long" and draw.maybe("grouped_heads") else 1)
    batch, dim = batch or draw.pick(1, 2), dim or draw.pick(*_head_dims(draw))
    value_dim = draw.pick(*_head_dims(draw)) if draw.maybe("value_dim") else dim
    return AttentionCase(
        draw.tensor(batch, queries, heads, dim, gain=2.0),  # Sharp, so that each key matters.
        draw.tensor(batch, keys, key_heads, dim),
        draw.tensor(batch, keys, key_heads, value_dim),
        {"scale": draw.pick(None, 0.7 * dim**-0.5), **options},
    )


def _spans(draw: Draw, lengths: str, batch: int = 3, with_mask: bool = False) -> AttentionCase:
    case = _plain(draw, lengths, batch)
    keys = case.key.shape[1]
    spans = []
    for sample in range(batch):
        ends = sorted(draw.shapes.sample(range(keys + 1), 2 * min((sample + 2) % 3, keys // 2)))
        spans.append(list(zip(ends[::2], ends[1::2], strict=True)))
    case.options["spans"] = spans
    if with_mask:
        case.options["mask"] = draw.keep(case.seen())
    return case


def _padded(draw: Draw, kind: str) -> AttentionCase:
    case = _spans(draw, "any", 4) if kind == "spans" else _plain(draw, "any", 4)
    case.options.setdefault("causal", kind == "causal")
    keys = case.key.shape[1]
    column, cut = torch.arange(keys), draw.shapes.randrange(1, keys)
    holes = (column != cut) & (column != cut // 2 - 1)
    keep = torch.stack([column < cut, column >= cut, holes, column < 0])
    case.options["padding"] = keep = draw.keep(keep)
    for tensor in (case.key, case.value):
        tensor.masked_fill_(~keep[:, :, None, None], torch.nan)
    return case


def _masked(draw: Draw, kind: str, causal: bool = False) -> AttentionCase:
    additive = {"boolean": None, "additive": draw.dtype, "float32": torch.float32}[kind]
    case = _plain(draw, batch=2, causal=causal)
    batch, queries, heads, _ = case.query.shape
    shape = draw.pick(1, batch), draw.pick(1, heads), queries, case.key.shape[1]
    mask = torch.rand(shape) < 0.6
    mask[:, :, 0] = False  # A row that sees nothing.
    if additive:
        hidden = torch.where(torch.rand(shape) < 0.5, -1e4, -torch.inf)
        mask[:, :, 1:, 0], hidden[:, :, 0] = True, -torch.inf
        mask = torch.where(mask, torch.randn(shape), hidden).to(additive)
    case.options["mask"] = draw.keep(mask)
    return case


def _one_token(draw: Draw) -> AttentionCase:
    """Views into a fused projection, whose strides of size one are arbitrary."""
    dim = draw.pick(*_head_dims(draw))
    fused = draw.keep(torch.randn(1, 1, 1, 3 * dim + 1).to(draw.dtype))
    query, key, value = fused[..., 1:].chunk(3, dim=-1)
    return AttentionCase(query, key, value, {"scale": None})


def _wide(draw: Draw, dim: int) -> AttentionCase:
    dim = min(dim, draw.limits.max_head_dim)
    return _plain(draw, "square", 1, dim - dim % draw.limits.head_dim_multiple)


SCENARIOS: Scenarios = [
    ("full", _plain),
    *(
        (f"causal, {lengths}", partial(_plain, lengths=lengths, causal=True))
        for lengths in ("square", "fewer queries", "more queries", "one query")
    ),
    ("spans", partial(_spans, lengths="square")),
    ("spans, fewer queries", partial(_spans, lengths="fewer queries")),
    ("spans beside a mask", partial(_spans, lengths="any", with_mask=True)),
    *((f"padding, {kind}", partial(_padded, kind=kind)) for kind in ("full", "causal", "spans")),
    ("boolean mask", partial(_masked, kind="boolean")),
    ("boolean mask, causal", partial(_masked, kind="boolean", causal=True)),
    ("additive mask", partial(_masked, kind="additive")),
    ("additive mask, float32", partial(_masked, kind="float32")),
    ("one token", _one_token),
    ("a head of 384", partial(_wide, dim=384)),
    ("the widest head", partial(_wide, dim=1024)),
    ("long", partial(_plain, lengths="long", batch=1)),
    ("long, causal", partial(_plain, lengths="long", batch=1, causal=True)),
    ("long, spans", partial(_spans, lengths="long", batch=1)),
]
