"""Fuses the RoPE of Flux and Flux 2, and the SwiGLU of Flux 2."""

from torch import Tensor

from omni_core.api import SwiGlu
from omni_core.integrations.fusions.base import bypass, require
from omni_core.integrations.fusions.layers import SwiGluFusion
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables
from omni_core.integrations.operators import OperatorRunner


class Flux2SwiGlu(SwiGluFusion):
    """Fuses a SwiGLU whose input is the gate and then the value, side by side."""

    def fused(self, ops: OperatorRunner, x: Tensor) -> Tensor:
        bypass(self.module.gate_fn, "SiLU")
        require(x.numel() and x.shape[-1] % 2 == 0, "its input has no two halves")
        gate, value = x.chunk(2, dim=-1)
        return ops.apply(SwiGlu(input=value, gate=gate))


def _read_tables(cos_and_sin: tuple[Tensor, Tensor], text: Tensor | None) -> StreamTables:
    """Reads tables that cover the text's tokens and then the picture's."""
    tables = RotaryTables(cos_and_sin[0][None], cos_and_sin[1][None], interleaved=True)
    if text is None:  # A single-stream block has joined them already.
        return tables, None
    text_length = text.shape[1]
    return tables.for_tokens(slice(text_length, None)), tables.for_tokens(slice(text_length))


_ROTARY = RotaryReader("image_rotary_emb", _read_tables)

FUSIONS = {
    "FluxAttnProcessor": _ROTARY,
    "Flux2AttnProcessor": _ROTARY,
    "Flux2ParallelSelfAttnProcessor": _ROTARY,
    "Flux2SwiGLU": Flux2SwiGlu,
}
