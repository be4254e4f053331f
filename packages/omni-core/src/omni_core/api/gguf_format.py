"""The weight formats of GGUF files, whose rows are made of blocks that carry their own scales."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from omni_core.api.weights import QuantizedWeight, TensorLayout, WeightFormat


@dataclass(frozen=True)
class GgufFormat(WeightFormat):
    """Holds `blocks`, the bytes of each row exactly as a GGUF file has them.

    The common types are dequantized on the weight's device, and the others on the host, by the
    `gguf` package.
    """

    type_name: str
    """The type as GGUF names it, such as "Q4_K"."""

    @property
    def name(self) -> str:
        return self.type_name.lower()

    def block_sizes(self) -> tuple[int, int]:
        """Returns how many weights one block holds, and how many bytes it takes."""
        import gguf

        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type_name]]
        return weights, size

    def layout(self, outputs: int, inputs: int) -> dict[str, TensorLayout]:
        weights, size = self.block_sizes()
        self.require_multiple(inputs, weights)
        return {"blocks": TensorLayout(torch.uint8, (outputs, inputs // weights * size))}

    def dequantize(self, weight: QuantizedWeight, rows: slice | Tensor) -> Tensor:
        import gguf

        stored = weight.tensors["blocks"][rows]
        if self.type_name in _DEQUANTIZERS:
            blocks = stored.reshape(-1, self.block_sizes()[1])
            return _DEQUANTIZERS[self.type_name](blocks).view(len(stored), weight.shape[1])
        values = gguf.dequantize(stored.cpu().numpy(), gguf.GGMLQuantizationType[self.type_name])
        return torch.from_numpy(values).to(stored.device)


def _float16_at(blocks: Tensor, offset: int) -> Tensor:
    """Returns each block's float16 at this offset, as a column of float32."""
    return blocks[:, offset : offset + 2].contiguous().view(torch.float16).float()


def _bit_fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks fields of so many bits.

    Each run of bytes gives the lowest field of all its bytes, then the next field of all of them,
    and so on.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    runs = torch.unflatten(packed, 1, (-1, 1, run))
    mask: int = 2**bits - 1
    return ((runs >> shifts[:, None]) & mask).flatten(1)


def _q8_0(blocks: Tensor) -> Tensor:
    return _float16_at(blocks, 0) * blocks[:, 2:].view(torch.int8)


def _q4_0(blocks: Tensor) -> Tensor:
    return _float16_at(blocks, 0) * (_bit_fields(blocks[:, 2:], 4, run=16).float() - 8)


def _q4_k(blocks: Tensor) -> Tensor:
    return _scale_groups(blocks, _bit_fields(blocks[:, 16:], 4, run=32))


def _q5_k(blocks: Tensor) -> Tensor:
    high = _bit_fields(blocks[:, 16:48], 1, run=32)
    return _scale_groups(blocks, _bit_fields(blocks[:, 48:], 4, run=32) | (high << 4))


def _scale_groups(blocks: Tensor, codes: Tensor) -> Tensor:
    """Applies the 6-bit scale and minimum of each of the eight groups in a Q4_K or Q5_K block."""
    scale_bytes, minimum_bytes, shared = blocks[:, 4:16].split(4, dim=1)
    # The last four groups keep their low bits in `shared`, and their top two beside the first four.
    scales = torch.cat([scale_bytes & 63, (shared & 15) | (scale_bytes >> 6 << 4)], dim=1)
    minimums = torch.cat([minimum_bytes & 63, (shared >> 4) | (minimum_bytes >> 6 << 4)], dim=1)
    scale = _float16_at(blocks, 0) * scales
    minimum = _float16_at(blocks, 2) * minimums
    return (scale[..., None] * codes.view(-1, 8, 32) - minimum[..., None]).flatten(1)


def _q6_k(blocks: Tensor) -> Tensor:
    low = _bit_fields(blocks[:, :128], 4, run=64)
    high = _bit_fields(blocks[:, 128:192], 2, run=32)
    codes = (low | (high << 4)).float() - 32
    scale = _float16_at(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return (scale[..., None] * codes.view(-1, 16, 16)).flatten(1)


_DEQUANTIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
