"""The reference kernel for block-sparse attention."""

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import BlockSparseAttention


def block_sparse_attention(call: BlockSparseAttention) -> Tensor:
    """Gathers the keys that each block of queries sees, and attends to them with torch's kernel."""
    batch, _, heads, _ = call.input.shape
    size, device = call.block_size, call.input.device
    is_token = torch.arange(size, device=device) < call.block_lengths[:, None]

    def in_blocks(x: Tensor) -> Tensor:
        """Returns [batch, heads, blocks, block size, head size], with zeros for padding."""
        blocks = x.transpose(1, 2).unflatten(2, (-1, size))
        return blocks.masked_fill(~is_token[..., None], 0)

    query, key, value = in_blocks(call.input), in_blocks(call.key), in_blocks(call.value)
    every_block = torch.arange(len(is_token), device=device).expand(batch, heads, -1)
    samples = torch.arange(batch, device=device)[:, None, None]
    every_head = torch.arange(heads, device=device)[:, None]
    output = torch.empty_like(query)
    for block in range(len(is_token)):
        seen = every_block
        if block >= call.global_blocks:
            chosen = call.chosen[:, :, block - call.global_blocks]
            seen = torch.cat([every_block[..., : call.global_blocks], chosen], dim=-1)
        output[:, :, block] = functional.scaled_dot_product_attention(
            query[:, :, block],
            key[samples, every_head, seen].flatten(2, 3),
            value[samples, every_head, seen].flatten(2, 3),
            attn_mask=is_token[seen].flatten(2)[:, :, None],
            scale=call.scale,
        )
    return output.masked_fill_(~is_token[..., None], 0).flatten(2, 3).transpose(1, 2)
