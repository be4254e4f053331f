"""Fuses the RoPE of Qwen-Image, and its VAE, which has the design of Wan's."""

from torch import Tensor, nn

from omni_core.families.wan.fusions_vae import CausalConvolution, CausalResidualBlock, FrameResample
from omni_core.integrations.fusions.base import PatchChildren
from omni_core.integrations.fusions.rotary import RotaryReader, RotaryTables, StreamTables


class _ResidualBlock(CausalResidualBlock):
    convolution_class = "QwenImageCausalConv3d"
    norm_class = "QwenImageRMS_norm"


class _FrameResample(FrameResample):
    upsample_class = "QwenImageUpsample"


def _read_tables(angles: tuple[Tensor, Tensor], text: Tensor | None) -> StreamTables:
    """Reads a complex number for each pair of channels: the picture's, and then the text's."""
    image_tables, text_tables = (
        RotaryTables.from_pairs(stream.real[None], stream.imag[None]) for stream in angles
    )
    return image_tables, text_tables


FUSIONS = {
    "QwenDoubleStreamAttnProcessor2_0": RotaryReader("image_rotary_emb", _read_tables),
    "QwenImageCausalConv3d": CausalConvolution,
    "QwenImageResidualBlock": _ResidualBlock,
    "QwenImageResample": PatchChildren(nn.Sequential, _FrameResample),
}
