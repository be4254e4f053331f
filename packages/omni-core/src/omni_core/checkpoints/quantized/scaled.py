"""Joins the FP8, NVFP4 and int8 tensors of safetensors files with their scales.

ModelOpt, compressed-tensors, transformers and ComfyUI each name and lay them out in their own way.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from omni_core.api import (
    Fp8Format,
    InputError,
    Int8Format,
    Nvfp4Format,
    QuantizedWeight,
    WeightFormat,
)
from omni_core.checkpoints.quantized.declaration import Declaration
from omni_core.checkpoints.quantized.names import without_prefix
from omni_core.checkpoints.quantized.stored import StoredTensor

_FP8_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
"""Each multiplies the values, whatever its name suggests."""
_WEIGHT_SCALES = (*_FP8_SCALES, "weight_scale_2", "weight_global_scale")
_ACTIVATION_SCALE = re.compile(
    r"\.(input_scale|input_global_scale|scale_input|activation_scale|output_scale|[qkv]_scale"
    r"|kv_scale|prob_scale|(input|output|softmax|[qkv]_bmm|bmm2_output)_quantizer\._amax)$"
)
"""These are calibrated for kernels that round activations by a fixed scale. omni's do not."""
_UNAPPLIED = re.compile(r"pre_quant_scale|svdquant")
_OLD_COMFY_MARKER = "scaled_fp8"
_COMFY_FORMATS = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "fp8": torch.float8_e4m3fn,  # As ModelOpt writes it.
    "float8_e5m2": torch.float8_e5m2,
    "int8_tensorwise": torch.int8,
    "nvfp4": torch.uint8,
}
_COMFY_KEYS = {"format", "convrot", "convrot_groupsize"}
_COMFY_KEYS |= {"full_precision_matrix_mult", "per_row", "group_size", "orig_dtype", "orig_shape"}
_COMFY_ROTATION = 256
_USUAL_BLOCK = (128, 128)
# cuBLAS reads NVFP4's scales in tiles of this many rows and columns.
_TILE_ROWS, _TILE_COLUMNS = 128, 4
_REMEDY = "Choose a file in FP8 (E4M3), NVFP4 or GGUF, or an unquantized one"


def join_scales(
    where: str,
    tensors: Mapping[str, StoredTensor],
    metadata: Mapping[str, str],
    declaration: Declaration | None,
) -> dict[str, StoredTensor]:
    """Returns the tensors that the unquantized model has, with each matrix in its format."""
    return _Joiner(where, tensors, metadata, declaration).join()


class _Joiner:
    def __init__(
        self,
        where: str,
        tensors: Mapping[str, StoredTensor],
        metadata: Mapping[str, str],
        declaration: Declaration | None,
    ) -> None:
        self._where = where
        self._tensors = dict(tensors)
        self._declaration = declaration
        # ModelOpt writes this when it prepares a file for another program, and may then swizzle.
        self._is_reworked = "quantization_config" in metadata
        self._comfy_layers = self._take_comfy_layers(metadata)
        markers = [name for name in tensors if name.rpartition(".")[2] == _OLD_COMFY_MARKER]
        for name in markers:
            del self._tensors[name]
        is_declared = declaration or markers or self._comfy_layers or self._is_reworked
        # Without any of these, FP8 values are a plain cast, as in ComfyUI's first FP8 files.
        self._needs_scales = bool(is_declared) or any(
            name.endswith(_WEIGHT_SCALES) or _ACTIVATION_SCALE.search(name) for name in tensors
        )

    def join(self) -> dict[str, StoredTensor]:
        tensors = self._tensors
        for name in list(tensors):
            if _ACTIVATION_SCALE.search(name):
                del tensors[name]
        for name in [name for name in tensors if name.endswith((".weight", ".weight_packed"))]:
            layer = name.rpartition(".")[0]
            tensors[f"{layer}.weight"] = self._weight(layer, tensors.pop(name))
        # diffusers' converters drop names that they do not know, so these must be refused here.
        quantized = {name.removesuffix(".weight") for name in tensors if tensors[name].format}
        for name in tensors:
            layer, _, kind = name.rpartition(".")
            if _UNAPPLIED.search(name) or (layer in quantized and kind not in ("weight", "bias")):
                raise self._refusal(f"has {name}, which is for a step that omni does not apply")
        return tensors

    def _weight(self, layer: str, values: StoredTensor) -> StoredTensor:
        comfy = self._comfy_layers.get(layer)
        if comfy and values.dtype != _COMFY_FORMATS[comfy["format"]]:
            raise self._damaged(f"{layer} is said to be {comfy['format']}, and is {values.dtype}")
        if values.dtype == torch.float8_e4m3fn:
            return self._fp8(layer, values)
        if values.dtype == torch.uint8 and len(values.shape) == 2:
            return self._nvfp4(layer, values)
        if values.dtype == torch.int8 and len(values.shape) == 2 and comfy:
            return self._int8(layer, values, comfy)
        if values.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise self._refusal(f"stores {layer} as {values.dtype}, in a way that omni lacks")
        if f"{layer}.scale_weight" in self._tensors:  # ComfyUI applies it whatever the dtype.
            return _scaled(values, self._scalar(layer, "scale_weight"))
        return values

    def _fp8(self, layer: str, values: StoredTensor) -> StoredTensor:
        names = [name for name in _FP8_SCALES if f"{layer}.{name}" in self._tensors]
        if len(values.shape) != 2:  # It is a norm or a convolution, which has no quantized layer.
            has_scale = names or (self._needs_scales and len(values.shape) > 2)
            name = (names or _FP8_SCALES)[0]
            return _scaled(values, self._scalar(layer, name)) if has_scale else values
        if names or self._needs_scales:
            scale = self._scale(layer, (names or _FP8_SCALES)[0])
        else:
            scale = StoredTensor((), lambda: torch.ones(()))
        outputs, inputs = values.shape
        if _is_for_rows(scale, outputs):
            parts = {"values": values, "scale": _for_each_row(scale, outputs)}
            return self._matrix(layer, Fp8Format(), values.shape, parts)

        if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's blocks.
            scale = scale.reshaped(scale.shape[::2])
        blocks = self._declaration.blocks if self._declaration else ()
        fitting = [
            (rows, columns)
            for rows, columns in blocks or [_USUAL_BLOCK]
            if scale.shape == (math.ceil(outputs / rows), math.ceil(inputs / columns))
        ]
        if len(fitting) != 1:
            raise self._damaged(
                f"scales of the shape {list(scale.shape)} do not say which weights of {layer}, "
                f"which has {list(values.shape)}, each is for"
            )
        ((rows, columns),) = fitting
        grouped = StoredTensor(
            (outputs, scale.shape[1]),
            lambda: scale.values().float()[torch.arange(outputs) // rows],
        )
        parts = {"values": values, "scale": grouped}
        return self._matrix(layer, Fp8Format(columns), values.shape, parts)

    def _int8(self, layer: str, values: StoredTensor, comfy: Mapping[str, Any]) -> StoredTensor:
        rotation = comfy.get("convrot_groupsize", _COMFY_ROTATION) if comfy.get("convrot") else 1
        if type(rotation) is not int or rotation not in Int8Format.ROTATIONS:
            raise self._refusal(f"rotates {layer} in groups of {rotation!r:.20}, which omni cannot")
        scale = self._scale(layer, "weight_scale")
        if not _is_for_rows(scale, values.shape[0]):
            raise self._damaged(f"the scales of {layer} have the shape {list(scale.shape)}")
        parts = {"values": values, "scale": _for_each_row(scale, values.shape[0])}
        return self._matrix(layer, Int8Format(rotation), values.shape, parts)

    def _nvfp4(self, layer: str, codes: StoredTensor) -> StoredTensor:
        outputs, inputs = codes.shape[0], 2 * codes.shape[1]
        group_scale = self._tensors.pop(f"{layer}.weight_scale", None)
        if group_scale is None or group_scale.dtype != torch.float8_e4m3fn:
            raise self._refusal(f"packs {layer} in bytes, without the FP8 scales of NVFP4")
        divides = f"{layer}.weight_global_scale" in self._tensors  # It is compressed-tensors'.
        scale = self._scalar(layer, "weight_global_scale" if divides else "weight_scale_2")
        is_comfy = layer in self._comfy_layers
        is_modelopt = self._declaration is not None and self._declaration.maker == "ModelOpt"
        if not divides and (self._is_reworked or is_comfy == is_modelopt):
            raise InputError(
                f"{self._where} does not say how its NVFP4 weights are laid out. ModelOpt and "
                "ComfyUI use the same names for different orders of codes and scales, and a wrong "
                "guess gives noise. Use ModelOpt's export folder, made without swizzling or "
                "padding, or a file that ComfyUI's tools wrote."
            )
        if is_comfy and not divides:
            codes = _with_halves_swapped(codes)
            group_scale = self._untiled(layer, group_scale, outputs, inputs // Nvfp4Format.GROUP)
        parts = {"codes": codes, "group_scale": group_scale, "scale": _for_each_row(scale, outputs)}
        return self._matrix(layer, Nvfp4Format(divides), (outputs, inputs), parts)

    def _untiled(self, layer: str, scales: StoredTensor, rows: int, columns: int) -> StoredTensor:
        padded_shape = (rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS)
        untiled = untiled_scales(scales, rows, columns)
        if untiled is None or scales.shape != padded_shape:
            raise self._damaged(f"the scales of {layer} have the shape {list(scales.shape)}")
        return untiled

    def _matrix(
        self,
        layer: str,
        weight_format: WeightFormat,
        shape: tuple[int, ...],
        parts: Mapping[str, StoredTensor],
    ) -> StoredTensor:
        outputs, inputs = shape
        try:
            layout = weight_format.layout(outputs, inputs)
        except InputError as error:
            raise self._damaged(f"{layer}: {str(error).rstrip('.')}") from None
        for name, part in parts.items():
            if part.shape != layout[name].shape:
                raise self._damaged(f"the scales of {layer} have the shape {list(part.shape)}")

        def read() -> QuantizedWeight:
            tensors = {name: part.values() for name, part in parts.items()}
            return QuantizedWeight(weight_format, (outputs, inputs), tensors)

        return StoredTensor(shape, read, weight_format)

    def _scale(self, layer: str, name: str) -> StoredTensor:
        scale = self._tensors.pop(f"{layer}.{name}", None)
        if scale is None:
            raise self._damaged(f"{layer} is quantized, and its {name} is missing")
        if scale.dtype is None or not scale.dtype.is_floating_point:
            raise self._refusal(f"has {scale.dtype} scales for {layer}, as the MX formats do")
        return scale

    def _scalar(self, layer: str, name: str) -> StoredTensor:
        scale = self._scale(layer, name)
        if math.prod(scale.shape) != 1:
            raise self._damaged(f"the {name} of {layer} has the shape {list(scale.shape)}")
        return scale

    def _take_comfy_layers(self, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        """Returns ComfyUI's description of each layer, from the header or from tensors of JSON."""
        try:
            layers = dict(
                json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {})
            )
            for name in [name for name in self._tensors if name.endswith(".comfy_quant")]:
                text = self._tensors.pop(name).values().numpy().tobytes()
                layers[name.removesuffix(".comfy_quant")] = json.loads(text.rstrip(b"\0"))
            descriptions = {}
            for layer, given in layers.items():
                given = {"format": given} if isinstance(given, str) else dict(given)
                descriptions[layer] = dict(given.pop("params", {})) | given
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(
                "its description of the quantized layers is not the JSON that ComfyUI writes"
            ) from error
        for layer, description in descriptions.items():
            if str(description.get("format")) not in _COMFY_FORMATS:
                raise self._refusal(f"stores {layer} as {description.get('format')!r:.40}")
            if unknown := description.keys() - _COMFY_KEYS:
                raise self._refusal(
                    f"gives {layer} a {min(unknown)!r:.40}, which omni cannot honour"
                )
            if description.get("convrot") and description["format"] != "int8_tensorwise":
                raise self._refusal(f"rotates {layer}, which omni does only in int8")
        # The header may name a layer without the prefix that all tensors have, or with one more.
        names = [name.removesuffix(".weight") for name in self._tensors if name.endswith(".weight")]
        unprefixed = {without_prefix(layer): each for layer, each in descriptions.items()}
        return {
            name: unprefixed[key] for name in names if (key := without_prefix(name)) in unprefixed
        }

    def _refusal(self, what: str) -> InputError:
        return InputError(f"{self._where} {what}. {_REMEDY}.")

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._where} is damaged ({cause}). Download or export it again.")


def _is_for_rows(scale: StoredTensor, outputs: int) -> bool:
    return math.prod(scale.shape) == 1 or scale.shape in ((outputs,), (outputs, 1))


def _for_each_row(scale: StoredTensor, outputs: int) -> StoredTensor:
    return StoredTensor(
        (outputs,), lambda: scale.values().float().flatten().expand(outputs).contiguous()
    )


def _scaled(values: StoredTensor, scale: StoredTensor) -> StoredTensor:
    return StoredTensor(values.shape, lambda: values.values().float() * scale.values().item())


def _with_halves_swapped(codes: StoredTensor) -> StoredTensor:
    """ComfyUI puts the even input in the high half of a byte."""

    def read() -> Tensor:
        packed = codes.values()
        return (packed << 4).bitwise_or_(packed >> 4)

    return StoredTensor(codes.shape, read)


def untiled_scales(scales: StoredTensor, rows: int, columns: int) -> StoredTensor | None:
    """Undoes cuBLAS's swizzle, in which a tile interleaves four runs of 32 rows.

    It returns None unless the scales, of whatever shape, fill whole tiles for this size.
    """
    down, across = math.ceil(rows / _TILE_ROWS), math.ceil(columns / _TILE_COLUMNS)
    padded_shape = (down * _TILE_ROWS, across * _TILE_COLUMNS)
    if math.prod(scales.shape) != math.prod(padded_shape):
        return None

    def read() -> Tensor:
        tiles = scales.values().view(torch.uint8).view(down, across, 32, 4, _TILE_COLUMNS)
        padded = tiles.permute(0, 3, 2, 1, 4).reshape(padded_shape)
        return padded[:rows, :columns].contiguous().view(torch.float8_e4m3fn)

    return StoredTensor((rows, columns), read)
