"""Reads FastVideo's NVFP4 video decoder, which takes the place of the VAE's own.

The file has the tensors of `decoder` and `post_quant_conv`, under diffusers' names. The linear
layers of its blocks are packed, and it may have fewer blocks than the model's own decoder.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError, Nvfp4Format, QuantizedWeight
from omni_core.checkpoints.find import local_folder
from omni_core.checkpoints.quantized.fill import check_fit, fill
from omni_core.checkpoints.quantized.find import find_file
from omni_core.checkpoints.quantized.safetensors_file import read_safetensors
from omni_core.checkpoints.quantized.scaled import untiled_scales
from omni_core.checkpoints.quantized.stored import StoredTensor

FORMAT = "fastvideo_h3_decoder_nvfp4_packed_v1"
FILE_NAME = "decoder-nvfp4.safetensors"
_CODES = ".packed_weight"


def find_decoder(source: str | Mapping[str, Any], download: bool) -> "Nvfp4Decoder | None":
    """Opens the file that `video_vae_decoder` names, or returns None if it is not downloaded."""
    revision = None
    if not isinstance(source, str):
        revision = source.get("revision")
        source = str(PurePosixPath(source["model"], source.get("subfolder") or "", FILE_NAME))
    elif folder := local_folder(source):
        source = str(folder / FILE_NAME)
    path = find_file(source, revision, download)
    return Nvfp4Decoder(path) if path.is_file() else None


class Nvfp4Decoder:
    """An Nvfp4Decoder is a decoder file whose header has been checked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        tensors, metadata = read_safetensors([path])
        self._check_description(metadata)
        for name in [name for name in tensors if name.endswith(_CODES)]:
            layer = name.removesuffix(_CODES)
            tensors[f"{layer}.weight"] = self._take_matrix(layer, tensors)
        self._tensors = tensors

    def install(self, vae: Any) -> None:
        """Gives a VAE this decoder. A skeleton gets only its layers, for planning."""
        blocks = vae.decoder.transformer_blocks
        depth = sum(name.endswith(".scale1") for name in self._tensors)
        del blocks[max(depth, 1) :]
        replaced = nn.ModuleDict({"decoder": vae.decoder, "post_quant_conv": vae.post_quant_conv})
        problem = (
            f"{self._path} is no decoder for this model's VAE: {{}}. Check that it was made for "
            "this model, and download it again."
        )
        check_fit(replaced, self._tensors, problem)
        fill(replaced, self._tensors, on_meta=vae.post_quant_conv.weight.is_meta)
        vae.register_to_config(decoder_num_layers=depth)

    def _check_description(self, metadata: Mapping[str, str]) -> None:
        if metadata.get("format") != FORMAT:
            raise InputError(
                f"{self._path} is not in the format {FORMAT}. Give `video_vae_decoder` FastVideo's "
                f"{FILE_NAME}."
            )
        try:
            description = dict(json.loads(metadata["nvfp4_metadata"]))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged("its `nvfp4_metadata` is missing, or is no JSON object") from error
        # Rotated weights need their inputs rotated in the same way.
        if description.get("rotation_group"):
            raise InputError(
                f"{self._path} has a `rotation_group`, which omni does not apply. Use a decoder "
                "that was exported without one."
            )

    def _take_matrix(self, layer: str, tensors: dict[str, StoredTensor]) -> StoredTensor:
        """Removes a packed layer's tensors from `tensors`, and returns them as one matrix."""
        codes = tensors.pop(layer + _CODES)
        tiled_scales = tensors.pop(f"{layer}.weight_inv_scale", None)
        divisor = tensors.pop(f"{layer}.weight_global_sf", None)
        tensors.pop(f"{layer}.input_amax", None)  # It is for kernels that round the input too.
        if tiled_scales is None or divisor is None:
            raise self._damaged(f"{layer} lacks one of its scales")
        if codes.dtype != torch.uint8 or len(codes.shape) != 2:
            raise self._damaged(f"the codes of {layer} are no matrix of bytes")

        outputs, inputs = codes.shape[0], 2 * codes.shape[1]
        groups, remainder = divmod(inputs, Nvfp4Format.GROUP)
        group_scale = untiled_scales(tiled_scales, outputs, groups)
        are_bytes = tiled_scales.dtype in (torch.uint8, torch.float8_e4m3fn)
        if group_scale is None or remainder or not are_bytes or math.prod(divisor.shape) != 1:
            raise self._damaged(f"the scales of {layer} do not fit its codes")
        scale = divisor.values().item()
        if not 0 < scale < math.inf:
            raise self._damaged(f"the `weight_global_sf` of {layer} is {scale}")
        weight_format = Nvfp4Format(divides=True)

        def read() -> QuantizedWeight:
            parts = {
                "codes": codes.values(),
                "group_scale": group_scale.values(),
                "scale": torch.full((outputs,), scale, dtype=torch.float32),
            }
            return QuantizedWeight(weight_format, (outputs, inputs), parts)

        return StoredTensor((outputs, inputs), read, weight_format)

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path} is damaged ({cause}). Download or export it again.")
