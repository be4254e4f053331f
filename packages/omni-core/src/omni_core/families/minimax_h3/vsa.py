"""Video sparse attention (VSA), with which FastVideo trains its sparse students of MiniMax-H3.

Tiles of tokens attend to each other by their means. That coarse attention chooses the video tiles
that each tile's tokens then attend to in full, and a learned gate adds its output to theirs.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import BlockSparseAttention, InputError, OmniError
from omni_core.families.minimax_h3.vsa_tiles import VsaLayout
from omni_core.integrations.fusions.rotary import RotaryTables
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.patch import Routing, parameter_names, patch_of
from omni_core.integrations.sdpa import AttentionScope

GATE = ".attn.to_gate_compress"
"""The end of the name of the layer that VSA adds to each block."""
_SCORES_AT_ONCE = 2**24
# The most elements in one tiled copy. On a CPU, a larger copy would be new memory each time, which
# takes longer to fault in than to fill. An accelerator wants few launches.
_CPU_TILED_ELEMENTS = 2**21
_DEVICE_TILED_ELEMENTS = 2**27


@dataclass(frozen=True)
class Sparsity:
    """A Sparsity says how many video tiles each video tile attends to."""

    fraction: float
    """The share of the video tiles that it leaves out."""
    tile_size: int = 64
    fixed_count: int | None = None
    """A number of tiles to keep whatever the video's size, in place of `fraction`."""

    def kept(self, video_tiles: int) -> int:
        """Returns how many of so many video tiles are kept."""
        count = self.fixed_count or math.ceil((1 - self.fraction) * video_tiles)
        return min(max(count, 1), video_tiles)


def gate_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Returns the name and the shape of each weight that `install` needs for a transformer."""
    return {
        f"transformer_blocks.{index}{GATE}.weight": tuple(block.attn.to_q.weight.shape)
        for index, block in enumerate(model.transformer_blocks)
    }


def install(model: Any, sparsity: Sparsity, gates: Mapping[str, Tensor] | None = None) -> None:
    """Makes a transformer's main blocks sparse, before it is routed. A skeleton takes no gates."""
    layouts = _RequestLayout(sparsity.tile_size)
    model.register_forward_pre_hook(layouts.read, with_kwargs=True)
    for block, (name, shape) in zip(
        model.transformer_blocks, gate_shapes(model).items(), strict=True
    ):
        attention = block.attn
        dtype = attention.to_q.weight.dtype
        gate = nn.Linear(shape[1], shape[0], bias=False, device="meta", dtype=dtype)
        if gates is not None:
            gate.weight = nn.Parameter(gates[name].to(dtype), requires_grad=False)
        attention.to_gate_compress = gate.train(attention.training)
        attention.set_processor(VsaProcessor(sparsity, layouts))
        _SparseScope(attention, "attn", Routing()).install()


def sparse_attention(
    run: Callable[[BlockSparseAttention], Tensor],
    layout: VsaLayout,
    kept: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
) -> Tensor:
    """Returns VSA over [batch, rows, heads, head size]. `run` runs the operator's call."""
    if query.shape[1] != len(layout.slot_of_row):
        raise OmniError(f"VSA has tiles for {len(layout.slot_of_row)} rows, not {query.shape[1]}.")
    most_elements = _CPU_TILED_ELEMENTS if query.device.type == "cpu" else _DEVICE_TILED_ELEMENTS
    heads_at_once = max(most_elements // query[:, :, 0].numel(), 1)
    output = query.new_empty(query.shape)
    for first in range(0, query.shape[2], heads_at_once):
        heads = slice(first, first + heads_at_once)
        tiled = (layout.tiled(x[:, :, heads]) for x in (query, key, value))
        fine, coarse = _fine_and_coarse(run, layout, kept, *tiled)
        torch.addcmul(fine, gate[:, :, heads], coarse, out=output[:, :, heads])
    return output


def _fine_and_coarse(
    run: Callable[[BlockSparseAttention], Tensor],
    layout: VsaLayout,
    kept: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> tuple[Tensor, Tensor]:
    """Takes some heads in tiles, and returns both of their outputs in the order of the rows."""
    scale = query.shape[3] ** -0.5
    coarse, chosen = _coarse_attention(
        layout.means(query) * scale, layout.means(key), layout.means(value), layout, kept
    )
    call = BlockSparseAttention(
        input=query,
        key=key,
        value=value,
        scale=scale,
        block_size=layout.tile_size,
        block_lengths=layout.lengths,
        global_blocks=layout.prefix_tiles,
        chosen=chosen,
    )
    fine = run(call).index_select(1, layout.slot_of_row)
    return fine, coarse.transpose(1, 2).to(fine.dtype).index_select(1, layout.tile_of_row)


def _coarse_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: VsaLayout, kept: int
) -> tuple[Tensor, Tensor]:
    """Attends among tiles, and returns the output and the best video tiles for each video tile.

    It takes a few query tiles at a time, since all the scores together grow quadratically.
    """
    batch, heads, tiles, _ = query.shape
    first_video = layout.prefix_tiles
    outputs, choices = [], []
    for some_queries in query.split(max(_SCORES_AT_ONCE // (batch * heads * tiles), 1), dim=2):
        scores = some_queries @ key.mT
        choices.append(scores[..., first_video:].topk(kept, sorted=False).indices.int())
        outputs.append(scores.softmax(-1) @ value)
    chosen = torch.cat(choices, 2)[:, :, first_video:] + first_video
    return torch.cat(outputs, 2), chosen.contiguous()


class _RequestLayout:
    """Keeps the running request's tile layout, so that only its first step waits for the device."""

    def __init__(self, tile_size: int) -> None:
        self._tile_size = tile_size
        self._layout: VsaLayout | None = None
        self._positions: weakref.ref[Tensor] | None = None

    def read(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Is the transformer's hook. Every step of a request passes the same `position_ids`."""
        given = dict(zip(parameter_names(type(model).forward), args, strict=False)) | kwargs
        positions = given["position_ids"]
        if self._positions is None or self._positions() is not positions:
            self._layout = VsaLayout.of_sequence(
                positions, given["text_indices"], given["audio_indices"], self._tile_size
            )
            self._positions = weakref.ref(positions, self._forget)

    def on(self, device: torch.device) -> VsaLayout:
        """Returns the layout, with its tensors on the device."""
        if self._layout is None:
            raise OmniError("A block with VSA was called from outside its transformer.")
        if self._layout.lengths.device != device:
            self._layout = self._layout.to(device)
        return self._layout

    def _forget(self, _: object) -> None:
        self._layout = None


class _SparseScope(AttentionScope):
    """Gives a `VsaProcessor` its kernels and its ranks. There is no dense attention to catch."""

    operator = "block_sparse_attention"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)


class VsaProcessor:
    """A VsaProcessor takes the place of the stock processor in each of the main blocks.

    The fused block does not list it, so that block gives it the same input as the stock one does.
    """

    def __init__(self, sparsity: Sparsity, layouts: _RequestLayout) -> None:
        self.sparsity = sparsity
        self._layouts = layouts

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> Any:
        if attention_mask is not None:
            raise InputError("Video sparse attention takes no mask. Leave it out.")
        scope = patch_of(attn)
        assert isinstance(scope, _SparseScope)
        ops = OperatorRunner(scope, hidden_states)
        tables = RotaryTables(rotary_emb[0][None], rotary_emb[1][None], interleaved=False)
        tables.require_fit(hidden_states, attn.head_dim)

        def project(layer: nn.Module) -> Tensor:
            by_head: Tensor = layer(hidden_states).unflatten(2, (-1, attn.head_dim))
            return by_head

        query = ops.apply(tables.rope(project(attn.to_q), attn.norm_q))
        key = ops.apply(tables.rope(project(attn.to_k), attn.norm_k))
        value, gate = project(attn.to_v), project(attn.to_gate_compress)
        layout = self._layouts.on(hidden_states.device)
        attend = partial(
            sparse_attention, ops.apply, layout, self.sparsity.kept(layout.video_tiles)
        )
        if scope.across_ranks is None:
            output = attend(query, key, value, gate)
        else:
            # The gate travels as the second half of each query, in the same message.
            query = torch.cat((query, gate), 3)
            heads_first = (x.transpose(1, 2) for x in (query, key, value))
            output = scope.across_ranks.attend(0, partial(_attend_gathered, attend), *heads_first)
            output = output.transpose(1, 2)
        return attn.to_out[0](output.flatten(2))


def _attend_gathered(
    attend: Callable[..., Tensor], query_and_gate: Tensor, key: Tensor, value: Tensor, mask: None
) -> Tensor:
    """Attends over the heads that Ulysses gave this rank, which come before the tokens."""
    query, gate = query_and_gate.transpose(1, 2).chunk(2, dim=3)
    return attend(query, key.transpose(1, 2), value.transpose(1, 2), gate).transpose(1, 2)
