"""Shards a block's weights among ranks with torch's FSDP2, for HSDP.

FSDP2 is given a block's bytes as one flat parameter, in a module of their own. So the block keeps
its class and its plain parameters, which kernels need, and may mix any dtypes, quantized ones too.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Platform
from omni_core.mesh.dtensors import device_mesh
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.offload import on_demand
from omni_core.weights.offload.group import WeightGroup
from omni_core.weights.offload.host import round_up
from omni_core.weights.offload.structure import blocks_of, private_parameters
from omni_core.weights.offload.weight import Weight, ordinary_tensors

BLOCKS_AT_ONCE = 2
"""The block that runs, and the one being gathered. FSDP2 copies that out once the first is free."""
_ALIGNMENT = 512  # What a device's allocator would give each weight.
_CARRIER = torch.float32  # FSDP2 takes only floats. It copies them, and so keeps their bits.


def sharded_parameters(model: nn.Module, has_step_cache: bool) -> dict[nn.Module, list[Tensor]]:
    """Returns a denoiser's sharded blocks, each with those parameters that only its call reads."""
    private_to = private_parameters({"": model})
    on_host = on_demand.parameters_of(model)
    # A step cache reads the first block's weights to decide whether to skip the others.
    blocks = blocks_of(model)[1 if has_step_cache else 0 :]
    parameters = {
        block: [each for each in private_to(block) if each not in on_host] for block in blocks
    }
    return {block: kept for block, kept in parameters.items() if kept}


class _FlatBlock(nn.Module):
    """Holds a block's bytes for FSDP2. It is never called."""

    def __init__(self, size: int) -> None:
        super().__init__()
        empty = torch.empty(size // _CARRIER.itemsize, dtype=_CARRIER, device="meta")
        self.flat = nn.Parameter(empty, requires_grad=False)


class ShardedGroup(WeightGroup):
    """A ShardedGroup keeps this rank's shard of some weights on the device, and no other copy.

    Their parameters hold NaN except while it is loaded. LoRAs are fused into each gathered copy.
    """

    def __init__(self, weights: Sequence[Weight], platform: Platform, ranks: RankGroup) -> None:
        from torch.distributed.fsdp import fully_shard

        super().__init__(weights, platform)
        self._ranks = ranks
        sizes = (round_up(weight.parameter.nbytes, _ALIGNMENT) for weight in weights)
        *self._offsets, total = accumulate(sizes, initial=0)
        self._gathering: Any = None
        with ordinary_tensors():
            self._block: Any = _FlatBlock(round_up(total, ranks.size * _ALIGNMENT))
            fully_shard(self._block, mesh=device_mesh(ranks, self.device.type))
            self._block.to_empty(device=self.device)
            flat: Any = self._block.flat  # `fully_shard` has made it a DTensor.
            self._fill_shard(flat.to_local().view(torch.uint8))
            for weight in weights:
                weight.leave_to_group()

    def prefetch(self, stream: AbstractContextManager[Any] | None) -> None:
        """Starts the all-gather, which runs on the collective library's own stream."""
        if self._gathering is None and not self.loaded:
            self._ranks.calls += 1
            with ordinary_tensors():
                self._gathering = self._block.unshard(async_op=True)

    def load(self) -> None:
        self.prefetch(None)
        with ordinary_tensors():
            self._finish_gathering()
            gathered = self._block.flat.data.view(torch.uint8)
            for weight, offset in zip(self.weights, self._offsets, strict=True):
                parameter = weight.parameter
                values = gathered[offset : offset + parameter.nbytes].view(parameter.dtype)
                weight.assign(weight.edited(values.view(parameter.shape)))
        self.loaded = True
        self.loads += 1

    @contextmanager
    def loaded_without_edits(self) -> Iterator[None]:
        """Puts the base values in the parameters for a while. Every rank must do so together."""
        self.evict()
        edits = [weight.edit for weight in self.weights]
        try:
            for weight in self.weights:
                weight.edit = None
            self.load()
            yield
        finally:
            for weight, edit in zip(self.weights, edits, strict=True):
                weight.edit = edit
            self.evict()

    def evict(self) -> None:
        self.loaded = False
        with ordinary_tensors():
            for weight in self.weights:  # FSDP2 is about to free the storage that they view.
                weight.assign(weight.base)
            self._finish_gathering()
            self._block.reshard()
        torch.clear_autocast_cache()  # It would keep a cast copy of every block.

    def _finish_gathering(self) -> None:
        gathering, self._gathering = self._gathering, None
        if gathering is not None:
            gathering.wait()

    def _fill_shard(self, shard: Tensor) -> None:
        """Copies in the weights' bytes that fall in this rank's shard, and reads no others."""
        shard_start = self._ranks.rank * len(shard)
        for weight, offset in zip(self.weights, self._offsets, strict=True):
            dtype = weight.parameter.dtype
            start = max(shard_start - offset, 0)
            end = min(shard_start + len(shard) - offset, weight.parameter.nbytes)
            if start < end:
                values = weight.base.reshape(-1)[start // dtype.itemsize : end // dtype.itemsize]
                position = offset + start - shard_start
                shard[position : position + end - start].view(dtype).copy_(values)
