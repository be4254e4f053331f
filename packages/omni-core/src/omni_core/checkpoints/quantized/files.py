"""Matches quantized files with a model whose configuration comes from elsewhere."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_core.api import InputError
from omni_core.checkpoints.quantized.declaration import Declaration
from omni_core.checkpoints.quantized.fill import check_fit
from omni_core.checkpoints.quantized.find import is_gguf
from omni_core.checkpoints.quantized.gguf_file import GgufFile, read_gguf
from omni_core.checkpoints.quantized.gguf_names import is_file_for, stock_tensors
from omni_core.checkpoints.quantized.names import (
    DENOISER_PREFIX,
    ConversionError,
    diffusers_names,
    transformers_names,
)
from omni_core.checkpoints.quantized.safetensors_file import read_safetensors
from omni_core.checkpoints.quantized.scaled import join_scales
from omni_core.checkpoints.quantized.stored import StoredTensor

_ADAPTER_TENSOR = re.compile(r"[._](lora[._](a|b|up|down)|lokr_w1|hada_w1_a)\b", re.IGNORECASE)


@dataclass(frozen=True)
class QuantizedFiles:
    """QuantizedFiles are one GGUF or safetensors file, or the shards in a model's own folder."""

    paths: list[Path]
    declaration: Declaration | None = None
    """What the folder says of them. A file that is given by itself has only its own header."""

    @property
    def are_downloaded(self) -> bool:
        """Whether their headers can be read."""
        return bool(self.paths) and all(path.is_file() for path in self.paths)

    def tensors_for(self, model: Any) -> dict[str, StoredTensor]:
        """Returns the tensors under a model's own names, or refuses them unless they fit it."""
        where = self.paths[0].parent if self.declaration else self.paths[0]
        problem = (
            f"{where} does not hold the weights of this {type(model).__name__}: {{}}. Check that "
            "it was made from the same model and component, and download it again."
        )
        is_transformers = hasattr(model, "base_model_prefix")
        gguf_file = read_gguf(where) if is_gguf(self.paths[0]) else None
        metadata: dict[str, str] = {}
        if gguf_file:
            tensors = gguf_file.tensors
        else:
            tensors, metadata = read_safetensors(self.paths)
        if is_adapter(tensors):
            raise InputError(f"{where} is a LoRA adapter, and no model. Give it as `lora`.")
        if gguf_file and "token_embd.weight" in tensors:  # These are llama.cpp's names.
            _check_architecture(gguf_file, model, is_transformers)
            tensors = stock_tensors(gguf_file, model)
        else:
            if not is_transformers:
                tensors = _denoiser_alone(tensors)
            if not gguf_file:
                tensors = join_scales(str(where), tensors, metadata, self.declaration)
            try:
                tensors = (transformers_names if is_transformers else diffusers_names)(
                    model, tensors
                )
            except ConversionError as error:
                raise InputError(problem.replace("{}", str(error).rstrip("."))) from error
        check_fit(model, tensors, problem)
        return tensors


def is_adapter(tensor_names: Iterable[str]) -> bool:
    """Returns whether these are a LoRA's tensors. A model may have a few such among its own."""
    matches = [bool(_ADAPTER_TENSOR.search(name)) for name in tensor_names]
    return 3 * sum(matches) > len(matches)


def drop_quantization(config: Any) -> Any:
    """Makes a transformers configuration say nothing of quantization, and returns it."""
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _denoiser_alone(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Leaves out the text encoders and the VAE of a file that holds a whole pipeline."""
    denoiser = {name: each for name, each in tensors.items() if name.startswith(DENOISER_PREFIX)}
    return denoiser or tensors


def _check_architecture(file: GgufFile, model: Any, is_transformers: bool) -> None:
    if not is_transformers:
        raise InputError(
            f"{file.path} is a language model or a text encoder ({file.architecture}), and no "
            f"{type(model).__name__}. Give it as the model itself, or under `text_encoder` in "
            "`quantization`."
        )
    if not is_file_for(file, model.config):
        raise InputError(
            f"{file.path} has the architecture {file.architecture!r:.40}, from which omni cannot "
            f"load a {type(model).__name__}. Check that it is for this component, or leave it out "
            "and quantize the component as it loads."
        )
