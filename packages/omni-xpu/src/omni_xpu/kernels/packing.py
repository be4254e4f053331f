"""Lays a batch's sequences end to end, which is the only form that Intel's flash kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from omni_core.api import Attention


class Packed(NamedTuple):
    """Holds sequences that lie end to end, with the offset at which each starts."""

    tokens: Tensor
    offsets: Tensor
    longest: int


def queries_and_keys(call: Attention) -> tuple[Packed, Packed]:
    """Returns a call's queries and its keys, each packed end to end."""
    if (packing := call.packing) is None:
        return _dense(call.query), _dense(call.key)
    return (
        Packed(call.query[0], packing.query_offsets, packing.longest_query),
        Packed(call.key[0], packing.key_offsets, packing.longest_key),
    )


def _dense(x: Tensor) -> Packed:
    batch, length = x.shape[:2]
    offsets = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=x.device)
    return Packed(x.flatten(0, 1), offsets, length)
