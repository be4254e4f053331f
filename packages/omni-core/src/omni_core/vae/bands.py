"""Tiles a GroupNorm VAE exactly, by running one pass at a time, over bands of whole rows.

Each pass measures its output as it writes it, so the next GroupNorm has the statistics of the
whole picture. Attention takes its queries a band at a time, and all of the keys. Nothing is
approximated, and only an upsampler's context is computed twice.

Several ranks each keep a share of the rows. After a pass they exchange only their statistics and
their first and last rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.mesh.outcomes import exchange_outcomes, result_or_error
from omni_core.mesh.rank_group import RankGroup
from omni_core.vae.band_plan import BandPlan
from omni_core.vae.chain import Chain
from omni_core.vae.grid import Span, latents_of_first_rank
from omni_core.vae.passes import AttentionPass, ConvolutionPass, LocalPass, Pass
from omni_core.vae.statistics import Moments, channel_moments, group_moments, pooled, using_moments
from omni_core.vae.storage import ActivationFormat, ActivationStore, Storage, TensorStore
from omni_core.weights.memory.heap import HeapLimit

T = TypeVar("T")

_FEWEST_QUERIES = 64
# A device may have no fused kernel for so wide a head, and then holds float32 scores twice.
_BYTES_PER_SCORE = 8


class BandKernels:
    """Computes a band with the model's own layers. A subclass offers that work to our kernels."""

    def convolve(
        self, pass_: ConvolutionPass, x: Tensor, context: tuple[int, int], residual: Tensor | None
    ) -> Tensor:
        """Activates and convolves a band that is normalized already, and adds the residual.

        `context` counts the rows of `x` that lie above and below the band.
        """
        output: Tensor = pass_.module(pass_.activation(x))
        output = output[:, :, context[0] : output.shape[2] - context[1]]
        if residual is None:
            return output
        if pass_.block.conv_shortcut is not None:
            residual = pass_.block.conv_shortcut(residual)
        return (output + residual).div_(pass_.block.output_scale_factor)

    def attend(self, block: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Runs attention. The inputs and the result are [1, pixels, heads, channels]."""
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)


@dataclass(kw_only=True)
class _Activation:
    """Holds this rank's rows of a layer's output, and the nearest row of each neighbouring rank."""

    store: ActivationStore
    first_row: int
    """The row of the picture that the store begins with."""
    shares: Sequence[Span]
    """Each rank's rows."""
    moments: Moments | None = None
    """Of each channel, over the whole picture."""
    above: Tensor | None = None
    below: Tensor | None = None

    @property
    def height(self) -> int:
        return self.shares[-1][1]

    @property
    def width(self) -> int:
        return self.store.format.shape[1]

    def read(self, start: int, stop: int) -> Tensor:
        """Returns the picture's rows [start, stop), which may include a neighbour's nearest."""
        start -= self.first_row
        stop -= self.first_row
        stored = self.store.rows
        pieces = [self.store.read(max(start, 0), min(stop, stored))]
        if start < 0 and self.above is not None:
            pieces.insert(0, self.above.contiguous(memory_format=torch.channels_last))
        if stop > stored and self.below is not None:
            pieces.append(self.below.contiguous(memory_format=torch.channels_last))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2)

    def write(self, start: int, band: Tensor) -> None:
        self.store.write(start - self.first_row, band)

    def normalized(self, norm: Any, start: int, stop: int) -> Tensor:
        """Returns those rows after a GroupNorm that uses the whole picture's statistics."""
        assert self.moments is not None
        with using_moments([group_moments(self.moments, norm.num_groups)]):
            band: Tensor = norm(self.read(start, stop))
        return band


class BandRunner:
    """Runs one sample through a plan's passes, alone or with a group of ranks."""

    def __init__(
        self, plan: BandPlan, kernels: BandKernels, storage: Storage, group: RankGroup
    ) -> None:
        self._plan = plan
        self._kernels = kernels
        self._storage = storage
        self._group = group
        self._heap = HeapLimit(plan.peak_bytes - plan.working_bytes / 2)

    def run(self, x: Tensor, chain: Chain) -> Tensor:
        """Encodes or decodes one sample. Ranks' shares are cut between latents."""
        x = latents_of_first_rank(x, self._group) if chain.decodes else x
        self._device = x.device
        ranks = self._group.size
        latents = x.shape[2] // chain.input_scale
        cuts = [rank * latents // ranks * chain.input_scale for rank in range(ranks)]
        current = _Activation(
            store=TensorStore(x, x.device, "device"),
            first_row=0,
            shares=list(pairwise([*cuts, x.shape[2]])),
        )
        residual = None
        passes = self._plan.passes
        for pass_, following in zip(passes, [*passes[1:], None], strict=True):
            measures = following is not None and following.norm is not None
            output = self._run_pass(pass_, current, residual, measures)
            if residual is not None:
                self._storage.release(residual.store)
            residual = current if pass_.keeps_input else None
            if not pass_.keeps_input and not pass_.in_place:
                self._storage.release(current.store)
            current = output
        return self._whole(current)

    def _run_pass(
        self, pass_: Pass, source: _Activation, residual: _Activation | None, measures: bool
    ) -> _Activation:
        """Runs a pass on this rank's rows, and then exchanges statistics and edge rows.

        `measures` says that the next pass needs the output's statistics.
        """
        if isinstance(pass_, AttentionPass):
            compute = partial(self._attend, pass_, source, *self._keys_and_values(pass_, source))
        elif isinstance(pass_, ConvolutionPass):
            compute = partial(self._convolve, pass_, source, residual)
        else:
            assert isinstance(pass_, LocalPass)
            compute = partial(self._run_local, pass_, source)
        shares = [
            (int(start * pass_.zoom), int(stop * pass_.zoom)) for start, stop in source.shares
        ]
        outputs: list[_Activation] = []  # Kept apart, since the result below is sent to every rank.

        def run_share() -> tuple[Moments | None, list[Tensor]]:
            output = self._write_bands(pass_, source, shares, compute, measures)
            outputs.append(output)
            start, stop = shares[self._group.rank]
            edges = (start, stop - 1) if self._group.size > 1 else ()
            return output.moments, [output.read(row, row + 1) for row in edges]

        moments, edges = zip(*self._on_each_rank(run_share), strict=True)
        (output,) = outputs
        if measures:
            table = torch.stack([torch.stack(pair) for pair in moments])
            output.moments = pooled(table, [stop - start for start, stop in shares])
        rank = self._group.rank
        output.above = edges[rank - 1][1] if rank > 0 else None
        output.below = edges[rank + 1][0] if rank + 1 < len(edges) else None
        return output

    def _write_bands(
        self,
        pass_: Pass,
        source: _Activation,
        shares: Sequence[Span],
        compute: Callable[[int, int], Tensor],
        measures: bool,
    ) -> _Activation:
        """Computes this rank's rows. The result's moments are those of these rows alone."""
        bands = self._bands(pass_, source, shares[self._group.rank])
        output = None
        moments = None
        unwritten = None
        for index, (start, stop) in enumerate(bands):
            band = compute(start, stop)
            if output is None:
                output = source if pass_.in_place else self._allocate(band, shares)
            if measures:
                measured = torch.stack(channel_moments(band))
                if moments is None:  # Many small tensors that last would splinter the heap.
                    moments = measured.new_empty(len(bands), *measured.shape)
                moments[index] = measured
                del measured
            if unwritten is not None:
                output.write(*unwritten)
            if pass_.in_place and index + 1 < len(bands):
                unwritten = start, band  # The next band has yet to read a row that this replaces.
            else:
                output.write(start, band)
            del band
            self._heap.enforce()
        assert output is not None
        heights = [stop - start for start, stop in bands]
        output.moments = None if moments is None else pooled(moments, heights)
        return output

    def _bands(self, pass_: Pass, source: _Activation, share: Span) -> list[Span]:
        cuts = range(*share, self._plan.band_rows(pass_, source.width))
        return list(pairwise([*cuts, share[1]]))

    def _allocate(self, band: Tensor, shares: Sequence[Span]) -> _Activation:
        start, stop = shares[self._group.rank]
        shape = stop - start, band.shape[3], band.shape[1]
        store = self._storage.allocate(ActivationFormat(shape, band.dtype, band.device))
        return _Activation(store=store, first_row=start, shares=shares)

    def _run_local(self, pass_: LocalPass, source: _Activation, start: int, stop: int) -> Tensor:
        top = max(int(start / pass_.zoom) - pass_.context[0], 0)
        bottom = min(int(stop / pass_.zoom) + pass_.context[1], source.height)
        output: Tensor = pass_.module(source.read(top, bottom))
        skipped = start - int(top * pass_.zoom)
        return output[:, :, skipped : skipped + stop - start]

    def _convolve(
        self,
        pass_: ConvolutionPass,
        source: _Activation,
        residual: _Activation | None,
        start: int,
        stop: int,
    ) -> Tensor:
        top, bottom = max(start - 1, 0), min(stop + 1, source.height)
        x = source.normalized(pass_.norm, top, bottom)
        added = None if residual is None else residual.read(start, stop)
        return self._kernels.convolve(pass_, x, (start - top, bottom - stop), added)

    def _keys_and_values(self, pass_: AttentionPass, source: _Activation) -> tuple[Tensor, Tensor]:
        """Returns the whole picture's keys and values, which alone must be on the device whole."""
        block = pass_.module
        share = source.shares[self._group.rank]
        tables: list[Tensor] = []

        def project() -> None:
            for start, stop in self._bands(pass_, source, share):
                pixels = _pixels(source.normalized(pass_.norm, start, stop))
                key, value = block.to_k(pixels), block.to_v(pixels)
                if not tables:
                    shape = 1, source.height * source.width, key.shape[2]
                    tables.extend([key.new_empty(shape), value.new_empty(shape)])
                for table, projection in zip(tables, (key, value), strict=True):
                    table[:, start * source.width : stop * source.width] = projection

        list(self._on_each_rank(project))  # If it fails on one rank, all must raise.
        if self._group.size > 1:
            for rank, (start, stop) in enumerate(source.shares):
                for table in tables:
                    self._group.broadcast(
                        table[0, start * source.width : stop * source.width], rank
                    )
        key, value = (table.unflatten(2, (block.heads, -1)) for table in tables)
        return key, value

    def _attend(
        self,
        pass_: AttentionPass,
        source: _Activation,
        key: Tensor,
        value: Tensor,
        start: int,
        stop: int,
    ) -> Tensor:
        block = pass_.module
        query = block.to_q(_pixels(source.normalized(pass_.norm, start, stop)))
        query = query.unflatten(2, (block.heads, -1))
        fitting = self._plan.working_bytes // (_BYTES_PER_SCORE * block.heads * key.shape[1])
        chunks = [query] if query.is_cpu else query.split(max(fitting, _FEWEST_QUERIES), dim=1)
        attended = torch.cat([self._kernels.attend(block, q, key, value) for q in chunks], dim=1)
        projected = block.to_out[1](block.to_out[0](attended.flatten(2).to(query.dtype)))
        band: Tensor = projected.unflatten(1, (stop - start, source.width)).permute(0, 3, 1, 2)
        if block.residual_connection:
            band = band + source.read(start, stop)
        return band.div(block.rescale_output_factor)

    def _whole(self, output: _Activation) -> Tensor:
        """Gathers every rank's rows into one contiguous picture."""
        shares = self._on_each_rank(partial(output.read, *output.shares[self._group.rank]))
        (_, width, channels), dtype, device = output.store.format
        picture = torch.empty(1, channels, output.height, width, dtype=dtype, device=device)
        for (start, stop), rows in zip(output.shares, shares, strict=True):
            picture[:, :, start:stop] = rows
        return picture

    def _on_each_rank(self, work: Callable[[], T]) -> Iterator[T]:
        """Gives every rank's result. If one fails, all raise, so that none is left waiting."""
        if self._group.size == 1:
            return iter([work()])
        return exchange_outcomes(self._group, result_or_error(work), self._device)


def _pixels(band: Tensor) -> Tensor:
    """Returns a band as [1, pixels, channels]."""
    return band.permute(0, 2, 3, 1).flatten(1, 2)
