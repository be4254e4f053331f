"""`load_quantized` gives a Python user a stock model whose weights come from quantized files."""

from typing import Any

import torch

from omni_core.checkpoints.lone_components import open_component
from omni_core.checkpoints.pretrained import check_model_quantization, load_weights
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.stored_models import load_model
from omni_core.checkpoints.text import open_quantized, open_text_model
from omni_core.config.quantization import MAIN, Quantization
from omni_core.config.settings import Settings


def load_quantized(
    model: str,
    component: str | None = None,
    *,
    file: str | None = None,
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
) -> Any:
    """Loads a quantized language model, or one component of a pipeline, ready for `optimize`.

    The result is the stock class, on the CPU, with quantized layers over the files' own bytes.
    Weights that are in none of omni's formats are loaded as their own library loads them.

    Args:
        model: A folder or an id. A language model may also be a GGUF file, or "repo:Q4_K_M".
        component: The name of one of the pipeline's models, such as "transformer".
        file: A GGUF or safetensors file whose weights replace the model's own, which are then not
            downloaded. It is a path, "owner/repo/file.gguf" or "owner/repo:Q4_K_M".
        dtype: The dtype in which it computes, and of its unquantized weights.
        revision: The revision of `model`.
    """
    from transformers import AutoModelForCausalLM

    quantization = Quantization(files={component or MAIN: str(file)}) if file else None
    dtype_name = str(dtype).removeprefix("torch.")
    settings = Settings(dtype=dtype_name, revision=revision, quantization=quantization)
    if component is not None:
        return load_model(open_component(str(model), component, settings), None, dtype)
    text_model = open_text_model(str(model), settings)
    quantized = open_quantized(text_model.folder, settings)
    if quantized is None:
        check_model_quantization(Repository.local(text_model.folder))
        return load_weights(AutoModelForCausalLM, text_model.folder, None, settings, dtype, None)
    loaded = quantized.load(dtype)
    loaded.generation_config = text_model.generation_config
    return loaded
