"""The reference for the operators of a text model's step."""

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import Linear, PagedAttention

_BLOCK = PagedAttention.BLOCK


def linear(call: Linear) -> Tensor:
    output = functional.linear(call.input, call.weight.to(call.input.dtype), call.bias)
    return output if call.residual is None else output + call.residual


def paged_attention(call: PagedAttention) -> Tensor:
    positions, sequences = call.positions.long(), call.sequences.long()
    blocks, slots = call.blocks[sequences, positions // _BLOCK].long(), positions % _BLOCK
    call.key_cache[blocks, :, :, slots] = call.key
    call.value_cache[blocks, :, slots] = call.value
    on_host, counts = positions.tolist(), sequences.unique_consecutive(return_counts=True)
    outputs, first = [], 0
    for sequence, count in zip(*(x.tolist() for x in counts), strict=True):
        start = max(on_host[first] + 1 - call.window, 0) if call.window else 0
        stop = on_host[first] + count
        own = call.blocks[sequence, start // _BLOCK : -(-stop // _BLOCK)].long()
        seen = slice(start % _BLOCK, start % _BLOCK + stop - start)
        key = call.key_cache[own].permute(1, 0, 3, 2).flatten(1, 2)[:, seen]
        value = call.value_cache[own].transpose(0, 1).flatten(1, 2)[:, seen]
        keep = None
        if count > 1:
            distance = positions[first : first + count, None] - torch.arange(start, stop).to(own)
            keep = (distance >= 0) & (distance < (call.window or stop))
        query = call.input[first : first + count].transpose(0, 1)
        outputs.append(_attend(call, query, key, value, keep).transpose(0, 1))
        first += count
    return torch.cat(outputs)


def _attend(
    call: PagedAttention, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None
) -> Tensor:
    """Tensors are [heads, sequence, dim]."""
    if call.softcap is None:
        return functional.scaled_dot_product_attention(
            query[None], key[None], value[None], keep, scale=call.scale, enable_gqa=True
        )[0]
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.unflatten(0, (len(key), -1)).to(wide) @ key[:, None].mT.to(wide)
    scores = (scores * (call.scale / call.softcap)).tanh() * call.softcap
    if keep is not None:
        scores = scores.masked_fill(~keep, -torch.inf)
    return torch.flatten(scores.softmax(-1).to(value.dtype) @ value[:, None], 0, 1)
