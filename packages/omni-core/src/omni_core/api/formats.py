"""The int8, FP8 and NVFP4 weight formats. Each of their tensors has a row for each output."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from omni_core.api.weights import QuantizedWeight, TensorLayout, WeightFormat
from omni_core.plugin import InputError

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Int8Format(WeightFormat):
    """Holds `values` in int8, and a float32 `scale` for each row. The matrix is stored rotated.

    The rotation spreads a few large channels over their neighbours, so that one scale suits a whole
    row. It is orthogonal, so a kernel rotates its input alike and then needs only an int8 product.
    """

    ROTATIONS: ClassVar[tuple[int, ...]] = (1, 4, 16, 64, 256)
    rotation: int = 64
    """How many neighbouring inputs are rotated together. With 1, nothing is rotated."""

    def __post_init__(self) -> None:
        if self.rotation not in self.ROTATIONS:
            raise InputError(f"An int8 rotation is one of {self.ROTATIONS}, not {self.rotation}.")

    @property
    def name(self) -> str:
        return "int8"

    def layout(self, outputs: int, inputs: int) -> dict[str, TensorLayout]:
        self.require_multiple(inputs, self.rotation)
        return {
            "values": TensorLayout(torch.int8, (outputs, inputs)),
            "scale": TensorLayout(torch.float32, (outputs,)),
        }

    def dequantize(self, weight: QuantizedWeight, rows: slice | Tensor) -> Tensor:
        values = self.rotate(weight.tensors["values"][rows].float())
        return values * weight.tensors["scale"][rows][:, None]

    def rotate(self, x: Tensor) -> Tensor:
        """Multiplies each group of the last dimension by the regular Hadamard matrix.

        That matrix is a Kronecker power of the 4x4 one that has -1/2 on its antidiagonal and 1/2
        elsewhere. It is its own inverse.
        """
        if self.rotation == 1:
            return x
        base = 0.5 - torch.eye(4, dtype=x.dtype, device=x.device).flip(0)
        matrix = base
        while len(matrix) < self.rotation:
            matrix = torch.kron(matrix, base)
        return (torch.unflatten(x, -1, (-1, self.rotation)) @ matrix).flatten(-2)


@dataclass(frozen=True)
class Fp8Format(WeightFormat):
    """Holds `values` in FP8 (E4M3), and a float32 `scale` for each row or for each group of one."""

    product_tolerance: ClassVar[float] = 0.06
    group: int | None = None
    """How many neighbouring inputs share a scale. The last group of a row may be short."""

    @property
    def name(self) -> str:
        return "fp8" if self.group is None else "grouped_fp8"

    def layout(self, outputs: int, inputs: int) -> dict[str, TensorLayout]:
        scales = (outputs,) if self.group is None else (outputs, -(-inputs // self.group))
        return {
            "values": TensorLayout(torch.float8_e4m3fn, (outputs, inputs)),
            "scale": TensorLayout(torch.float32, scales),
        }

    def dequantize(self, weight: QuantizedWeight, rows: slice | Tensor) -> Tensor:
        values = _fp8_rows(weight.tensors["values"], rows)
        scale = weight.tensors["scale"][rows]
        if self.group is None:
            return values * scale[:, None]
        return values * scale.repeat_interleave(self.group, dim=1)[:, : weight.shape[1]]


@dataclass(frozen=True)
class Nvfp4Format(WeightFormat):
    """Holds FP4 (E2M1) `codes`, an FP8 `group_scale` for each 16, and a `scale` for each row.

    Two codes share a byte, and the even input is in the low half.
    """

    GROUP: ClassVar[int] = 16
    divides: bool = False
    """Whether a group's scale is divided by the row's. Otherwise it is multiplied."""

    @property
    def name(self) -> str:
        return "nvfp4"

    def layout(self, outputs: int, inputs: int) -> dict[str, TensorLayout]:
        self.require_multiple(inputs, self.GROUP)
        return {
            "codes": TensorLayout(torch.uint8, (outputs, inputs // 2)),
            "group_scale": TensorLayout(torch.float8_e4m3fn, (outputs, inputs // self.GROUP)),
            "scale": TensorLayout(torch.float32, (outputs,)),
        }

    def dequantize(self, weight: QuantizedWeight, rows: slice | Tensor) -> Tensor:
        packed = weight.tensors["codes"][rows]
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
        magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32, device=codes.device)
        values = torch.cat([magnitudes, -magnitudes])[codes.int()]
        group_scale = _fp8_rows(weight.tensors["group_scale"], rows)
        row_scale = weight.tensors["scale"][rows][:, None]
        scale = group_scale / row_scale if self.divides else group_scale * row_scale
        return (torch.unflatten(values, 1, (-1, self.GROUP)) * scale[..., None]).flatten(1)


def _fp8_rows(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    """Returns some rows in float32. They are taken as bytes, since not every device indexes FP8."""
    return tensor.view(torch.uint8)[rows].view(torch.float8_e4m3fn).float()
