"""Fuses the RoPE of Z-Image. Its feed-forward layers need only the core's own fusion."""

from torch import Tensor

from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables


def _read_tables(angles: Tensor, text: Tensor | None) -> StreamTables:
    """Reads a complex number for each pair of channels."""
    return RotaryTables.from_pairs(angles.real, angles.imag), None


FUSIONS = {"ZSingleStreamAttnProcessor": RotaryReader("freqs_cis", _read_tables)}
