"""Draws attention cases, and computes their answers with none of the kernels' own code."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Problem
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.selection import Choice, Selector
from omni_core.testing.case import Draw, Scenario

_LENGTHS = (2, 5, 17, 33, 64, 67, 129, 200)
_HEAD_DIMS = (3, 24, 40, 64, 72, 96, 128)
_LONG = 2311  # Past vendors' block sizes and fixed masks, and a multiple of none.


@dataclass
class _AttentionCase:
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
        hidden = ~self.visible_keys()
        if padding is not None:
            hidden = hidden | ~padding.cpu()[:, None, None]
        if mask is not None and self.options.get("spans") is None:
            if mask.dtype == torch.bool:
                hidden = hidden | ~mask.cpu()
            else:
                scores = scores + mask.cpu().double()
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num()
        return (weights @ value).transpose(1, 2), self.query.dtype

    def visible_keys(self) -> Tensor:
        """Returns `causal` and `spans` as a dense mask, [batch, 1, queries, keys]."""
        batch, queries = self.query.shape[:2]
        keys = self.key.shape[1]
        row = torch.arange(keys - queries, keys)[:, None]
        column = torch.arange(keys)
        spans = self.options.get("spans")
        if not self.options.get("causal") and spans is None:
            return torch.ones(batch, 1, queries, keys, dtype=torch.bool)
        visible = (column <= row).repeat(batch, 1, 1, 1)
        for sample, sample_spans in enumerate(spans or ()):
            for start, stop in sample_spans:
                visible[sample, 0] |= (start <= row) & (row < stop) & (column < stop)
        return visible


def _head_dims(draw: Draw) -> list[int]:
    """Returns some head sizes that the kernel takes."""
    multiple, largest = draw.limits.head_dim_multiple, draw.limits.max_head_dim
    sizes = {math.ceil(size / multiple) * multiple for size in _HEAD_DIMS}
    return sorted(size for size in sizes if size <= largest) or [largest]


def _plain(
    draw: Draw,
    lengths: str = "any",
    batch: int | None = None,
    dim: int | None = None,
    **options: Any,
) -> _AttentionCase:
    """Returns a case with no spans, padding or mask. It draws the sizes that are not given."""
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
    batch = batch or draw.pick(1, 2)
    dim = dim or draw.pick(*_head_dims(draw))
    value_dim = draw.pick(*_head_dims(draw)) if draw.maybe("value_dim") else dim
    return _AttentionCase(
        draw.tensor(batch, queries, heads, dim, gain=2.0),  # Sharp, so that each key matters.
        draw.tensor(batch, keys, key_heads, dim),
        draw.tensor(batch, keys, key_heads, value_dim),
        {"scale": draw.pick(None, 0.7 * dim**-0.5), **options},
    )


def _spans(draw: Draw, lengths: str, batch: int = 3, with_mask: bool = False) -> _AttentionCase:
    """Returns a case whose samples have two spans, none and one. A mask repeats what they say."""
    case = _plain(draw, lengths, batch)
    keys = case.key.shape[1]
    spans = []
    for sample in range(batch):
        span_count = min((2, 0, 1)[sample % 3], keys // 2)
        ends = sorted(draw.shapes.sample(range(keys + 1), 2 * span_count))
        spans.append(list(zip(ends[::2], ends[1::2], strict=True)))
    case.options["spans"] = spans
    if with_mask:
        case.options["mask"] = draw.as_input(case.visible_keys())
    return case


def _padded(draw: Draw, pattern: str) -> _AttentionCase:
    """Returns four samples, padded with NaN: on the right, on the left, in holes, and all over."""
    case = _spans(draw, "any", 4) if pattern == "spans" else _plain(draw, "any", 4)
    case.options.setdefault("causal", pattern == "causal")
    keys = case.key.shape[1]
    column = torch.arange(keys)
    cut = draw.shapes.randrange(1, keys)
    holes = (column != cut) & (column != cut // 2 - 1)
    is_token = draw.as_input(torch.stack([column < cut, column >= cut, holes, column < 0]))
    case.options["padding"] = is_token
    for tensor in (case.key, case.value):
        tensor.masked_fill_(~is_token[:, :, None, None], torch.nan)
    return case


def _masked(draw: Draw, form: str, causal: bool = False) -> _AttentionCase:
    additive_dtype = {"boolean": None, "additive": draw.dtype, "float32": torch.float32}[form]
    case = _plain(draw, batch=2, causal=causal)
    batch, queries, heads, _ = case.query.shape
    shape = draw.pick(1, batch), draw.pick(1, heads), queries, case.key.shape[1]
    mask = torch.rand(shape) < 0.6
    mask[:, :, 0] = False  # A row that sees nothing.
    if additive_dtype:
        hidden = torch.where(torch.rand(shape) < 0.5, -1e4, -torch.inf)
        mask[:, :, 1:, 0] = True  # Every other row sees a key.
        hidden[:, :, 0] = -torch.inf
        mask = torch.where(mask, torch.randn(shape), hidden).to(additive_dtype)
    case.options["mask"] = draw.as_input(mask)
    return case


def _one_token(draw: Draw) -> _AttentionCase:
    """Returns views into a fused projection, whose strides of size one are arbitrary."""
    dim = draw.pick(*_head_dims(draw))
    fused = draw.as_input(torch.randn(1, 1, 1, 3 * dim + 1).to(draw.dtype))
    query, key, value = fused[..., 1:].chunk(3, dim=-1)
    return _AttentionCase(query, key, value, {"scale": None})


def _wide(draw: Draw, dim: int) -> _AttentionCase:
    """Returns a case with the largest head size, up to `dim`, that the kernel takes."""
    dim = min(dim, draw.limits.max_head_dim)
    return _plain(draw, "square", 1, dim - dim % draw.limits.head_dim_multiple)


SCENARIOS = [
    Scenario("full", _plain),
    Scenario("causal, square", partial(_plain, lengths="square", causal=True)),
    Scenario("causal, fewer queries", partial(_plain, lengths="fewer queries", causal=True)),
    Scenario("causal, more queries", partial(_plain, lengths="more queries", causal=True)),
    Scenario("causal, one query", partial(_plain, lengths="one query", causal=True)),
    Scenario("spans", partial(_spans, lengths="square")),
    Scenario("spans, fewer queries", partial(_spans, lengths="fewer queries")),
    Scenario("spans beside a mask", partial(_spans, lengths="any", with_mask=True)),
    Scenario("padding, full", partial(_padded, pattern="full")),
    Scenario("padding, causal", partial(_padded, pattern="causal")),
    Scenario("padding, spans", partial(_padded, pattern="spans")),
    Scenario("boolean mask", partial(_masked, form="boolean")),
    Scenario("boolean mask, causal", partial(_masked, form="boolean", causal=True)),
    Scenario("additive mask", partial(_masked, form="additive")),
    Scenario("additive mask, float32", partial(_masked, form="float32")),
    Scenario("one token", _one_token),
    Scenario("a head of 384", partial(_wide, dim=384)),
    Scenario("the widest head", partial(_wide, dim=1024)),
    Scenario("long", partial(_plain, lengths="long", batch=1), is_slow=True),
    Scenario("long, causal", partial(_plain, lengths="long", batch=1, causal=True), is_slow=True),
    Scenario("long, spans", partial(_spans, lengths="long", batch=1), is_slow=True),
]
