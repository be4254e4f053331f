"""Fusions for transformer blocks whose residuals are scaled."""

from typing import Any

import torch
from torch import Tensor

from omni_core.api import ScaledResidual
from omni_core.integrations.fusions.base import Fusion, bypass, require, stock_name
from omni_core.integrations.fusions.layers import rms_norm
from omni_core.integrations.fusions.rotary import Tables
from omni_core.integrations.operators import Operators
from omni_core.integrations.sdpa import AttentionScope
from omni_core.kernels.limits import autocast_dtype


def _add(
    run: Operators, x: Tensor, update: Tensor, scale: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """x + update * scale, in the dtype that torch would give unless one is named."""
    dtype = dtype or torch.promote_types(x.dtype, torch.promote_types(update.dtype, scale.dtype))
    x, update, scale = torch.broadcast_tensors(x, update, scale)
    return run.apply(ScaledResidual(input=update, scale=scale, residual=x, dtype=dtype))


def _check_tokens(x: Tensor) -> None:
    require(x.ndim == 3 and x.numel(), "its input is not a batch of tokens")


class _Block(Fusion):
    operator, uses, quiet = "scaled_residual", ("scaled_residual",), True


class H3DecoderBlock(_Block):
    def fused(self, run: Operators, x: Tensor, rotary_emb: Any = None) -> Tensor:
        block = self.module
        _check_tokens(x)
        norms = bypass(block.norm1, "RMSNorm"), bypass(block.norm2, "RMSNorm")
        # The norms write the dtype in which the projections will read them.
        dtype = autocast_dtype(bypass(block.attn.to_q, "Linear").weight)
        first, second = (rms_norm(norm, x, dtype) for norm in norms)
        second.input = x = _add(run, x, block.attn(run.apply(first), rotary_emb), block.scale1)
        return _add(run, x, block.ff(run.apply(second)), block.scale2)


class H3DecoderAttention(Fusion, AttentionScope):
    """Restated, since the stock forward copies queries and keys to float32 and back."""

    operator, uses = "attention", ("rope",)

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        return AttentionScope.forward(self, *args, **kwargs)

    def fused(self, run: Operators, x: Tensor, rotary_emb: Any = None) -> Any:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        block, processor = self.module, self.module.processor
        stock = stock_name(type(processor)) == "MiniMaxH3VideoAttnProcessor"
        require(stock and rotary_emb is not None, "it has another processor, or no rotary tables")
        norms = bypass(block.norm_q, "RMSNorm"), bypass(block.norm_k, "RMSNorm")
        tables = Tables(rotary_emb[0].squeeze(2), rotary_emb[1].squeeze(2), interleaved=False)
        tables.check(x, block.dim_head)
        query, key, value = (
            layer(x).unflatten(2, (block.heads, block.dim_head))
            for layer in (block.to_q, block.to_k, block.to_v)
        )
        query, key = run.apply(tables.rope(query, norms[0])), run.apply(tables.rope(key, norms[1]))
        chosen = {
            "backend": processor._attention_backend,
            "parallel_config": processor._parallel_config,
        }
        attended = self.catching(dispatch_attention_fn, query, key, value, **chosen)
        return block.to_out[0](attended.flatten(2))


class H3Block(_Block):
    def fused(
        self,
        run: Operators,
        x: Tensor,
        temb: Tensor,
        adaln_indices: Tensor,
        rotary_emb: Any,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        block = self.module
        _check_tokens(x)
        modulation = block.adaln_proj(temb)

        def modulated(norm: Any, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return _add(run, shift[adaln_indices], norm(x), (1.0 + scale)[adaln_indices])

        update = block.attn(modulated(block.norm1, x, *modulation[:2]), rotary_emb, attention_mask)
        x = _add(run, x, update, modulation[2][adaln_indices])
        update = block.ff(modulated(block.norm2, x, *modulation[3:5]))
        return _add(run, x, update, modulation[5][adaln_indices])


class WanBlock(_Block):
    def fused(
        self,
        run: Operators,
        x: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: Any,
    ) -> Tensor:
        block = self.module
        _check_tokens(x)
        by_token = temb if temb.ndim == 4 else temb[:, None]
        modulation = (block.scale_shift_table + by_token.float()).unbind(2)

        def modulated(norm: Any, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return _add(run, shift, norm(x.float()), 1 + scale, x.dtype)

        update = block.attn1(modulated(block.norm1, x, *modulation[:2]), None, None, rotary_emb)
        x = _add(run, x, update, modulation[2], x.dtype)
        x = x + block.attn2(block.norm2(x.float()).type_as(x), encoder_hidden_states, None, None)
        update = block.ffn(modulated(block.norm3, x, *modulation[3:5]))
        return _add(run, x, update, modulation[5], x.dtype)
