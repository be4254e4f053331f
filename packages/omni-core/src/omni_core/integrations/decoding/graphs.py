"""Captures a decoder's decode steps as graphs, at a few batch sizes, and replays them.

A graph never holds a collective call. On several ranks, a step is a chain of graphs, with the sums
made between them. So a rank makes the same calls whether it replays, captures or runs eagerly.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from omni_core.api import CacheLayout, GraphGroup, OmniError
from omni_core.integrations.decoding.division import Division, Segments, resume, run_segments
from omni_core.integrations.decoding.steps import DecoderStep, SequenceChunk, StepTable, table_width
from omni_core.integrations.patch import Patch
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.internals.torch_pytree import tree_map
from omni_core.kernels.selection import Route, Selector
from omni_core.plugin.errors import summarize

log = logging.getLogger("omni_core")

REPLAYED = Route("graph", "replayed", ())

_LEAST_CONTEXT = 256
_TOLERANCE = 1e-2

_AddUp = Callable[[Tensor], Tensor]
"""Overwrites this rank's addend with the sum of all ranks', and returns it."""


class GraphedDecoder(Protocol):
    """What `DecodeGraphs` needs of a decoder."""

    selector: Selector
    division: Division
    layout: CacheLayout
    patch: Patch
    hidden: Any
    spare_block: int

    def segments(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Segments:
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
        if decoder.division.is_divided:
            self.addend = torch.empty_like(self.inputs[0])
            """Where an accelerator makes each sum. It has the shape of the embeddings."""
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
    hidden: Any
    """None, a tensor or a list of tensors, each with a row for every token."""


class _Segment(NamedTuple):
    replay: Callable[[], None]
    addend: Tensor | None
    """Where it leaves this rank's addend, and the next one reads the sum. The last has none."""


class _Graph(NamedTuple):
    buffers: _Buffers
    segments: Sequence[_Segment]
    outputs: _Outputs
    routes: Counter[Route]
    """The kernel calls that one replay stands for."""


class _RememberedSums:
    """Keeps the sums of one step, so that a rank can repeat that step without the others."""

    def __init__(self, add_up: _AddUp) -> None:
        self._add_up = add_up
        self._addends_and_sums: list[tuple[Tensor, Tensor]] = []

    def add_up(self, addend: Tensor) -> Tensor:
        self._addends_and_sums.append((addend.clone(), self._add_up(addend).clone()))
        return addend

    def repeat(self) -> _AddUp:
        """Returns what makes the same sums again. An addend that differs changes its sum."""
        remaining = iter(self._addends_and_sums)

        def add_up(addend: Tensor) -> Tensor:
            earlier_addend, earlier_sum = next(remaining)
            return addend.sub_(earlier_addend).add_(earlier_sum)

        return add_up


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
        add_up = partial(self._add_up, rows)
        size = next((size for size in self._sizes if size >= rows), None)
        if size is None:
            return run_segments(decoder.segments(step, inputs), add_up)
        shape = size, self._width(step)
        if graph := self._graphs.get(shape):
            graph.buffers.load(step.pieces, inputs)
            _replay(graph.segments, add_up)
            decoder.patch.routes.update(graph.routes)
            logits, hidden = graph.outputs
        elif shape in self._graphs or self._has_failed:
            return run_segments(decoder.segments(step, inputs), add_up)
        else:
            logits, hidden = self._run_and_capture(_Buffers(decoder, *shape, inputs), step, inputs)
        decoder.hidden = None if hidden is None else tree_map(lambda x: x[:rows], hidden)
        return logits[:rows]

    def _add_up(self, rows: int, addend: Tensor) -> Tensor:
        """Leaves out the padding, which a rank that runs eagerly does not have."""
        self._decoder.division.ranks.sum(addend[:rows])
        return addend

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
        sums = _RememberedSums(partial(self._add_up, len(step.pieces)))
        eager = self._run(buffers, sums.add_up)
        routes_after = decoder.patch.routes.copy()
        routes = routes_after - routes_before
        if not all(can_capture(decoder.selector, route) for route in routes):
            return eager
        try:
            segments, outputs = self._capture(buffers, inputs, eager)
            buffers.load(step.pieces, inputs)
            _replay(segments, sums.repeat())  # It writes the same keys and values again.
            if not _agree(outputs.logits, eager.logits):
                raise OmniError("its replay differed from an eager step")
            self._graphs[shape] = _Graph(buffers, segments, outputs, routes + Counter([REPLAYED]))
        except RuntimeError as error:
            log.warning("Graph capture failed, so this runs eagerly: %s", summarize(error))
            # Another shape may still find room, but any other fault would only be met again.
            self._has_failed = not is_out_of_memory(error)
            buffers.load(step.pieces, inputs)
            self._run(buffers, sums.repeat())  # A wrong replay spoils the KV cache.
        finally:
            decoder.patch.routes = routes_after  # The capture has counted them again.
        return eager

    def _run(self, buffers: _Buffers, add_up: _AddUp) -> _Outputs:
        logits = run_segments(self._decoder.segments(buffers.step(), buffers.inputs), add_up)
        return _Outputs(logits, self._decoder.hidden)

    def _capture(
        self, buffers: _Buffers, inputs: Sequence[Tensor], eager: _Outputs
    ) -> tuple[list[_Segment], _Outputs]:
        # It is captured on padding alone, so that its check fails if it has kept any host value.
        buffers.load((), [torch.zeros_like(x) for x in inputs])
        running = self._decoder.segments(buffers.step(), buffers.inputs)
        run_next: Callable[[Tensor | None], tuple[Tensor, bool]] = partial(resume, running)
        if not self._is_cpu:
            # Logits are large, so the graphs of one batch size all write to the same tensors.
            if buffers.rows not in self._outputs_by_rows:
                hidden = None if eager.hidden is None else tree_map(torch.empty_like, eager.hidden)
                logits = torch.empty_like(eager.logits)
                self._outputs_by_rows[buffers.rows] = _Outputs(logits, hidden)
            run_next = partial(self._resume_in_buffers, running, buffers)

        segments = []
        addend = None
        with self._group.joined():
            while True:
                replay, (result, is_last) = self._platform.capture(partial(run_next, addend))
                addend = None if is_last else result
                segments.append(_Segment(replay, addend))
                if is_last:
                    break
        if self._is_cpu:
            return segments, _Outputs(result, self._decoder.hidden)
        return segments, self._outputs_by_rows[buffers.rows]

    def _resume_in_buffers(
        self, running: Segments, buffers: _Buffers, total: Tensor | None
    ) -> tuple[Tensor, bool]:
        """Does as `resume` does, and keeps none of the memory that the graphs share."""
        outputs = self._outputs_by_rows[buffers.rows]
        self._decoder.hidden = None
        result, is_last = resume(running, total)
        # The hidden states may be this segment's sum, which its own addend is about to replace.
        if outputs.hidden is not None and self._decoder.hidden is not None:
            tree_map(Tensor.copy_, outputs.hidden, self._decoder.hidden)
        return (outputs.logits if is_last else buffers.addend).copy_(result), is_last


def _replay(segments: Sequence[_Segment], add_up: _AddUp) -> None:
    for replay, addend in segments:
        replay()
        if addend is not None:
            add_up(addend)


def can_capture(selector: Selector, route: Route) -> bool:
    """Returns whether a graph can hold the call that took this route."""
    if route.kernel in (None, "reference"):
        return selector.platform.device_type != "cpu"  # A CPU's graphs hold no torch operations.
    return selector.named(route.operator, route.kernel or "").limits.capturable


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    """Compares logits. One request's NaNs say nothing about the graph."""
    replayed, eager = (x.float().nan_to_num(0, 0, 0) for x in (replayed, eager))
    return bool((replayed - eager).norm() <= _TOLERANCE * eager.norm())
