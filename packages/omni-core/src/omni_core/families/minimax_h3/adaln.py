"""Reuses the outputs of the blocks' AdaLN projections, and lets their weights stay on the host.

Those projections are two fifths of the denoiser's weights, and they read only the timestep
embedding. So every request with the same schedule gets the same small tables from them.
"""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Platform
from omni_core.config.values import format_bytes
from omni_core.internals.torch_tensors import address_of, write_count
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.group import has_device_memory
from omni_core.weights.offload.weight import tracked
from omni_core.weights.quantized.layers import QuantizedLinear

CACHE_BYTES = 2**28
OFFLOADED_CACHE_BYTES = 2**31
"""With the offload a miss is slow, so this holds a whole schedule of 50 steps at full size."""
_PARTS = 6  # A shift, a scale and a gate, for attention and for the feed-forward layers.


def offload(model: Any) -> None:
    """Has a transformer's AdaLN projections stay on the host. It may be a skeleton."""
    for block in model.transformer_blocks:
        on_demand.mark(block.adaln_proj)


@dataclass
class _StepTables:
    """The outputs of all blocks for one embedding, in host memory."""

    tables: Tensor
    """[blocks, rows, width]. Only the blocks in `filled` have values."""
    nbytes: int
    filled: set[int] = field(default_factory=set)


class AdalnCache:
    """An AdalnCache stands in for the `forward` of each AdaLN projection of one transformer.

    Its tables are in host memory, so it takes none of the device's. It is used only inside
    `serving`, since that is where it checks that the weights are still the same.
    """

    def __init__(self, model: Any, platform: Platform, max_bytes: int, ranks: RankGroup) -> None:
        """`ranks` are those that compute each projection together."""
        self.hits = 0
        self.misses = 0
        self._platform = platform
        self._max_bytes = max_bytes
        self._ranks = ranks
        self._projections = [block.adaln_proj for block in model.transformer_blocks]
        self._steps: OrderedDict[bytes, _StepTables] = OrderedDict()
        """By a digest of the embedding, with the least recently used first."""
        self._used_by_request: set[bytes] = set()
        self._weights_stamp: object = None
        self._is_active = False
        self._latest: tuple[Tensor, bytes] | None = None
        for index, projection in enumerate(self._projections):
            projection.forward = partial(self._forward, index, projection.forward)

    @property
    def nbytes(self) -> int:
        """The host memory that its tables take."""
        return sum(step.nbytes for step in self._steps.values())

    def describe(self) -> str:
        """Returns what `explain` says about it."""
        text = f"AdaLN cache of {format_bytes(self.nbytes)}, {self.hits} hits, {self.misses} misses"
        if on_demand.modules_of(self._projections[0]):
            text += ", with the weights on the host"
        return text

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Uses the cache for one sample, whose LoRAs must be in place already."""
        if self._stamp() != self._weights_stamp:
            self._steps.clear()
        if self._ranks.size > 1:
            # After a failure, one rank might skip a projection whose sum the others wait for.
            contents = [(key.hex(), sorted(step.filled)) for key, step in self._steps.items()]
            everyones = self._ranks.all_gather_values(contents)
            if any(other != everyones[0] for other in everyones):
                self._steps.clear()
        self._used_by_request.clear()
        self._is_active = self._max_bytes > 0 and all(map(_is_stock, self._projections))
        try:
            yield
        finally:
            self._is_active = False
            self._latest = None
            # It is taken afterwards, since a first call may move an unmerged LoRA to the device.
            self._weights_stamp = self._stamp()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, index: int, stock_forward: Any, temb: Tensor) -> Any:
        key = self._key_of(temb) if self._is_active else None
        step = None if key is None else self._steps.get(key)
        if step is not None and index in step.filled:
            self.hits += 1
            table = step.tables[index].to(temb.device, non_blocking=True)
            return table.chunk(_PARTS, dim=-1)
        self.misses += 1
        with on_demand.loaded(self._projections[index]):
            outputs = stock_forward(temb)
        if key is not None:
            self._keep(key, index, torch.cat(outputs, dim=-1))
        return outputs

    def _key_of(self, temb: Tensor) -> bytes:
        """Digests an embedding. All blocks get the same tensor, so a step waits for it once."""
        if self._latest is None or self._latest[0] is not temb:
            key = hashlib.sha256(temb.cpu().contiguous().view(torch.uint8).numpy().data).digest()
            self._latest = temb, key
            self._used_by_request.add(key)
            if key in self._steps:
                self._steps.move_to_end(key)
        return self._latest[1]

    def _keep(self, key: bytes, index: int, table: Tensor) -> None:
        if key not in self._steps:
            nbytes = len(self._projections) * table.nbytes
            if has_device_memory(self._platform):  # torch rounds pinned memory up in this way.
                nbytes = 1 << (nbytes - 1).bit_length()
            if not self._make_room(nbytes):
                return
            tables = torch.empty(len(self._projections), *table.shape, dtype=table.dtype)
            self._steps[key] = _StepTables(self._platform.pin(tables), nbytes)
        step = self._steps[key]
        step.tables[index].copy_(table, non_blocking=True)
        step.filled.add(index)

    def _make_room(self, nbytes: int) -> bool:
        """Drops the steps of other schedules until so many bytes fit, and says whether they do.

        The running schedule's own steps stay. If they went too, one that is longer than the cache
        would lose each step just before its next use.
        """
        while self.nbytes + nbytes > self._max_bytes:
            oldest = next(iter(self._steps), None)
            if oldest is None or oldest in self._used_by_request:
                return False
            del self._steps[oldest]
        return True

    def _stamp(self) -> list[object]:
        """Returns a value that changes with the projections' weights and LoRAs."""
        stamp: list[object] = []
        for projection in self._projections:
            stamp.append(_identity(getattr(projection.linear, "lora", None)))
            records = {weight.parameter: weight for weight in tracked(projection)}
            for parameter in projection.parameters():
                record = records.get(parameter)
                base = record.base if record else parameter.data
                address = address_of(base) if type(base) is Tensor else None
                edit = _identity(record.edit if record else None)
                stamp.append((id(parameter), address, write_count(parameter), edit))
        return stamp


def _identity(edit: object) -> object:
    """Returns a value that is equal only for the same LoRA edit, and does not keep it alive."""
    return None if edit is None else weakref.ref(edit)


def _is_stock(projection: Any) -> bool:
    """Another layer, such as PEFT's, may change its output through state that we cannot see."""
    return type(projection.linear) in (nn.Linear, QuantizedLinear)
