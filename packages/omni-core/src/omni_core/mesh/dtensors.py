"""Moves tensors between the placements of torch's DTensor, over a `RankGroup`.

A tensor is a DTensor only while it moves. Models compute on plain local tensors, which kernels can
take, and which cost the host no dispatch in Python.
"""

from functools import lru_cache
from typing import Any

from torch import Tensor

from omni_core.mesh.rank_group import RankGroup


@lru_cache(maxsize=16)
def device_mesh(group: RankGroup, device_type: str) -> Any:
    """Returns the group as torch's `DeviceMesh`. Making one exchanges nothing."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group.process_group, device_type)


def sum_partial(group: RankGroup, term: Tensor) -> Tensor:
    """Returns the sum of each member's term: a `Partial` tensor, redistributed to `Replicate`."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    group.calls += 1
    mesh = device_mesh(group, term.device.type)
    partial = DTensor.from_local(term, mesh, [Partial()], run_check=False)
    return partial.redistribute(mesh, [Replicate()]).to_local()
