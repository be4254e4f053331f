"""Captures a decoder's decode steps as graphs, at a few batch sizes, and replays them."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from omni_core.api import CacheLayout, GraphGroup, OmniError
from omni_core.integrations.decoding.steps import DecoderStep, SequenceChunk, StepTable, table_width
from omni_core.integrations.patch import Patch
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.kernels.selection import Route, Selector
from omni_core.plugin.errors import summarize

log = logging.getLogger("omni_core")

REPLAYED = Route("graph", "replayed", ())

_LEAST_CONTEXT = 256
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


class _Outputs(NamedTuple):
    logits: Tensor
    hidden: Tensor | None


class _Graph(NamedTuple):
    buffers: _Buffers
    replay: Callable[[], None]
    outputs: _Outputs
    routes: Counter[Route]
    """The kernel calls that one replay stands for."""


class DecodeGraphs:
    """DecodeGraphs keeps a graph for each padded batch size and width of the block table.

    Each is captured when it is first needed. On an accelerator, they all share their memory.
    """

    def __init__(self, decoder: GraphedDecoder) -> None:
        self._decoder = decoder
        self._platform = decoder.selector.platform
        self._sizes = self._platform.decoding_sizes().graph_batch_sizes
        self._is_cpu = self._platform.device_type == "cpu"
        self._group = GraphGroup()
        self._graphs: dict[tuple[int, int], _Graph | None] = {}
        """By rows and width. None marks a shape that runs eagerly."""
        self._outputs_by_rows: dict[int, _Outputs] = {}
        self._has_failed = False

    def __call__(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Tensor:
        """Runs a decode step, and returns logits that are valid until the next call."""
        decoder = self._decoder
        rows = len(step.pieces)
        size = next((size for size in self._sizes if size >= rows), None)
        if size is None:
            return decoder.run(step, inputs)
        shape = size, self._width(step)
        if graph := self._graphs.get(shape):
            graph.buffers.load(step.pieces, inputs)
            graph.replay()
            decoder.patch.routes.update(graph.routes)
            logits, hidden = graph.outputs
        elif shape in self._graphs or self._has_failed:
            return decoder.run(step, inputs)
        else:
            logits, hidden = self._run_and_capture(_Buffers(decoder, *shape, inputs), step, inputs)
        decoder.hidden = None if hidden is None else hidden[:rows]
        return logits[:rows]

    def _width(self, step: DecoderStep) -> int:
        """Returns the width of a graph's block table, with which an accelerator's work grows."""
        if self._is_cpu:
            return self._decoder.spare_block  # That is as many blocks as the cache has.
        block_tokens = self._decoder.layout.block_tokens
        return max(table_width(step.pieces, block_tokens), math.ceil(_LEAST_CONTEXT / block_tokens))

    def _run_and_capture(
        self, buffers: _Buffers, step: DecoderStep, inputs: Sequence[Tensor]
    ) -> _Outputs:
        """Runs a padded step eagerly, which chooses and checks its kernels, and captures it."""
        decoder = self._decoder
        shape = buffers.rows, buffers.width
        self._graphs[shape] = None
        routes_before = decoder.patch.routes.copy()
        buffers.load(step.pieces, inputs)
        eager = self._run(buffers.step(), buffers)
        routes_after = decoder.patch.routes.copy()
        routes = routes_after - routes_before
        if not all(can_capture(decoder.selector, route) for route in routes):
            return eager
        try:
            replay, outputs = self._capture(buffers, inputs, eager)
            buffers.load(step.pieces, inputs)
            replay()  # It writes the same keys and values again.
            if not _agree(outputs.logits, eager.logits):
                raise OmniError("its replay differed from an eager step")
            self._graphs[shape] = _Graph(buffers, replay, outputs, routes + Counter([REPLAYED]))
        except RuntimeError as error:
            log.warning("Graph capture failed, so this runs eagerly: %s", summarize(error))
            # Another shape may still find room, but any other fault would only be met again.
            self._has_failed = not is_out_of_memory(error)
            buffers.load(step.pieces, inputs)
            self._run(buffers.step(), buffers)  # A wrong replay spoils the KV cache.
        finally:
            decoder.patch.routes = routes_after  # The capture has counted them again.
        return eager

    def _run(self, step: DecoderStep, buffers: _Buffers) -> _Outputs:
        logits = self._decoder.run(step, buffers.inputs)
        return _Outputs(logits, self._decoder.hidden)

    def _capture(
        self, buffers: _Buffers, inputs: Sequence[Tensor], eager: _Outputs
    ) -> tuple[Callable[[], None], _Outputs]:
        # It is captured on padding alone, so that its check fails if it has kept any host value.
        buffers.load((), [torch.zeros_like(x) for x in inputs])
        step = buffers.step()
        if self._is_cpu:
            return self._platform.capture(lambda: self._run(step, buffers))

        # Logits are large, so the graphs of one batch size all write to the same tensors.
        if buffers.rows not in self._outputs_by_rows:
            hidden = None if eager.hidden is None else torch.empty_like(eager.hidden)
            self._outputs_by_rows[buffers.rows] = _Outputs(torch.empty_like(eager.logits), hidden)
        outputs = self._outputs_by_rows[buffers.rows]

        def work() -> None:
            for kept, new in zip(outputs, self._run(step, buffers), strict=True):
                if kept is not None and new is not None:
                    kept.copy_(new)

        with self._group.joined():
            replay, _ = self._platform.capture(work)
        return replay, outputs


def can_capture(selector: Selector, route: Route) -> bool:
    """Returns whether a graph can hold the call that took this route."""
    if route.kernel in (None, "reference"):
        return selector.platform.device_type != "cpu"  # A CPU's graphs hold no torch operations.
    return selector.named(route.operator, route.kernel or "").limits.capturable


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    """Compares logits. One request's NaNs say nothing about the graph."""
    replayed, eager = (x.float().nan_to_num(0, 0, 0) for x in (replayed, eager))
    return bool((replayed - eager).norm() <= _TOLERANCE * eager.norm())
