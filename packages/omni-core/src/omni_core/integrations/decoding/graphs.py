"""Captures a decoder's decode steps as graphs, at a few batch sizes, and replays them."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from omni_core.api import CacheLayout, OmniError
from omni_core.integrations.decoding.steps import DecoderStep, SequenceChunk, StepTable, table_width
from omni_core.integrations.patch import Patch
from omni_core.kernels.selection import Route, Selector
from omni_core.plugin.errors import summarize

log = logging.getLogger("omni_core")

REPLAYED = Route("graph", "replayed", ())

_LEAST_CONTEXT = 256
# A kernel's work may grow with the width of the block table, however little of it is in use.
_MAX_EXCESS_WIDTH = 4
_TOLERANCE = 1e-2


class GraphedDecoder(Protocol):
    """What `DecodeGraphs` needs of a decoder."""

    selector: Selector
    layout: CacheLayout
    patch: Patch
    hidden: Any
    spare_block: int

    def run(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Tensor:
        """Runs a step on its prepared inputs, and returns its logits."""


class _Buffers:
    """Holds the inputs of a graph, which stay in place while their values change.

    Rows beyond a step's own are padding: sequences of one token, in a block that no request has.
    """

    def __init__(
        self, decoder: GraphedDecoder, rows: int, width: int, inputs: Sequence[Tensor]
    ) -> None:
        self.rows = rows
        self.width = width
        self.inputs = [x.new_zeros(rows, *x.shape[1:]) for x in inputs]
        self._platform = decoder.selector.platform
        self._block_tokens = decoder.layout.block_tokens
        self._padding = SequenceChunk([0], 0, [decoder.spare_block], is_last=True)
        self._host_table = self._padded(())
        self._table = torch.empty_like(self._host_table.tensor, device=self._platform.device())

    def load(self, pieces: Sequence[SequenceChunk], inputs: Sequence[Tensor]) -> None:
        self._host_table = self._padded(pieces)
        self._table.copy_(self._platform.pin(self._host_table.tensor), non_blocking=True)
        for buffer, x in zip(self.inputs, inputs, strict=True):
            buffer[: len(x)].copy_(x)

    def step(self) -> DecoderStep:
        """Returns the step that was last loaded. It shares nothing that kernels have derived."""
        return self._host_table.step_in(self._table)

    def _padded(self, pieces: Sequence[SequenceChunk]) -> StepTable:
        padding = [self._padding] * (self.rows - len(pieces))
        return StepTable([*pieces, *padding], self._block_tokens, self.width)


class _Graph(NamedTuple):
    buffers: _Buffers
    replay: Callable[[], None]
    logits: Tensor
    hidden: Tensor | None
    routes: Counter[Route]
    """The kernel calls that one replay stands for."""


class DecodeGraphs:
    """DecodeGraphs keeps one graph for each of the platform's batch sizes, made on first use.

    A graph is captured again when its block table is too narrow for a step, or far too wide.
    """

    def __init__(self, decoder: GraphedDecoder) -> None:
        self._decoder = decoder
        self._sizes = decoder.selector.platform.decoding_sizes().graph_batch_sizes
        self._graphs: dict[int, _Graph] = {}
        self._eager_sizes: set[int] = set()

    def __call__(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Tensor:
        """Runs a decode step, and returns logits that are valid until the next call."""
        decoder = self._decoder
        rows = len(step.pieces)
        size = next((size for size in self._sizes if size >= rows), None)
        if size is None or size in self._eager_sizes:
            return decoder.run(step, inputs)

        block_tokens = decoder.layout.block_tokens
        least_width = math.ceil(_LEAST_CONTEXT / block_tokens)
        width = max(table_width(step.pieces, block_tokens), least_width)
        graph = self._graphs.get(size)
        if graph is not None and width <= graph.buffers.width <= width * _MAX_EXCESS_WIDTH:
            graph.buffers.load(step.pieces, inputs)
            graph.replay()
            decoder.patch.routes.update(graph.routes)
            logits, hidden = graph.logits, graph.hidden
        else:
            del graph  # The new graph can then have the old one's memory.
            self._graphs.pop(size, None)
            buffers = _Buffers(decoder, size, width, inputs)
            logits, hidden = self._run_and_capture(buffers, step, inputs)
        decoder.hidden = None if hidden is None else hidden[:rows]
        return logits[:rows]

    def _run_and_capture(
        self, buffers: _Buffers, step: DecoderStep, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Runs a padded step eagerly, which chooses and checks its kernels, and captures it."""
        decoder = self._decoder
        routes_before = decoder.patch.routes.copy()
        buffers.load(step.pieces, inputs)
        logits, hidden = decoder.run(buffers.step(), buffers.inputs), decoder.hidden
        routes_after = decoder.patch.routes.copy()
        routes = routes_after - routes_before
        if not all(can_capture(decoder.selector, route) for route in routes):
            self._eager_sizes.add(buffers.rows)
            return logits, hidden
        try:
            graph = self._capture(buffers, inputs, routes)
            buffers.load(step.pieces, inputs)
            graph.replay()  # It writes the same keys and values again.
            if not _agree(graph.logits, logits):
                raise OmniError("its replay differed from an eager step")
            self._graphs[buffers.rows] = graph
        except RuntimeError as error:
            log.warning("Graph capture failed, so this runs eagerly: %s", summarize(error))
            self._eager_sizes.update(size for size in self._sizes if size not in self._graphs)
            buffers.load(step.pieces, inputs)
            decoder.run(buffers.step(), buffers.inputs)  # A wrong replay spoils the KV cache.
        finally:
            decoder.patch.routes = routes_after
        return logits, hidden

    def _capture(
        self, buffers: _Buffers, inputs: Sequence[Tensor], routes: Counter[Route]
    ) -> _Graph:
        decoder = self._decoder
        # It is captured on padding alone, so that its check fails if it has kept any host value.
        buffers.load((), [torch.zeros_like(x) for x in inputs])
        step = buffers.step()
        replay, logits = decoder.selector.platform.capture(
            lambda: decoder.run(step, buffers.inputs)
        )
        return _Graph(buffers, replay, logits, decoder.hidden, routes + Counter([REPLAYED]))


def can_capture(selector: Selector, route: Route) -> bool:
    """Returns whether a graph can hold the call that took this route."""
    if route.kernel in (None, "reference"):
        return selector.platform.device_type != "cpu"  # A CPU's graphs hold no torch operations.
    return selector.named(route.operator, route.kernel or "").limits.capturable


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    """Compares logits. One request's NaNs say nothing about the graph."""
    replayed, eager = (x.float().nan_to_num(0, 0, 0) for x in (replayed, eager))
    return bool((replayed - eager).norm() <= _TOLERANCE * eager.norm())
