"""Builds the stock language model that a GGUF file describes, over the file's own blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.quantized.fill import check_fit, fill
from omni_core.checkpoints.quantized.gguf_config import (
    ARCHITECTURES,
    ROPE_TENSORS,
    config_of,
    rope_factors,
)
from omni_core.checkpoints.quantized.gguf_file import GgufFile, read_gguf
from omni_core.checkpoints.quantized.mapping import damaged
from omni_core.checkpoints.quantized.stored import StoredTensor
from omni_core.plugin.errors import summarize

_ARCHITECTURE_IDS = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}


class GgufLanguageModel:
    """A GgufLanguageModel is a causal language model in a GGUF file, whose header is read."""

    def __init__(self, path: Path) -> None:
        from transformers import AutoConfig

        self.file = file = read_gguf(path)
        _check_is_language_model(file)
        arguments = config_of(file)
        try:
            self.config: Any = AutoConfig.for_model(**arguments)
        except Exception as error:
            raise damaged(path, f"its sizes do not agree: {summarize(error)}") from error

    @property
    def is_bfloat16(self) -> bool:
        """Whether all of its matrices are plain bfloat16."""
        matrices = [name for name, stored in self.file.tensors.items() if len(stored.shape) > 1]
        return all(self.file.type_names[name] == "BF16" for name in matrices)

    def check(self) -> None:
        """Refuses tensors that are not those of the model that the metadata describes."""
        self._build(torch.float32)

    def load(self, dtype: torch.dtype, vector_dtype: torch.dtype | None = None) -> Any:
        """Returns the model, on the host. `vector_dtype` is for its norms and biases."""
        model, tensors = self._build(dtype)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data = parameter.data.to(vector_dtype or dtype)
        fill(model, tensors)
        return model.eval().requires_grad_(False)

    def _build(self, dtype: torch.dtype) -> tuple[Any, dict[str, StoredTensor]]:
        """Returns the model without weights, and the file's tensors under the model's names."""
        from accelerate import init_empty_weights
        from transformers import AutoModelForCausalLM
        from transformers.initialization import no_init_weights

        file = self.file
        auto_class: Any = AutoModelForCausalLM
        try:
            with init_empty_weights(include_buffers=False), no_init_weights():
                model = auto_class.from_config(
                    self.config, dtype=dtype, attn_implementation="eager"
                )
        except Exception as error:
            raise damaged(file.path, f"its sizes do not agree: {summarize(error)}") from error
        model.tie_weights()

        tensors = stock_tensors(file, model, self.config)
        if "rope_freqs.weight" in file.tensors:  # This is how Llama 3's RoPE scaling is stored.
            frequencies = getattr(model.model.rotary_emb, "inv_freq", None)
            if frequencies is None or self.config.rope_parameters["rope_type"] == "longrope":
                raise damaged(file.path, "its architecture has no rope_freqs.weight")
            factors = rope_factors(file, "rope_freqs.weight", 2 * len(frequencies))
            frequencies /= torch.tensor(factors)
            del tensors["rope_freqs.weight"]
        if self.config.rope_parameters.get("rope_type") == "longrope":
            tensors = {name: tensors[name] for name in tensors if name not in ROPE_TENSORS}
        problem = (
            f"{file.path} is not the {file.architecture} model that its metadata describes: {{}}. "
            "Download it again, or give the model's original folder or id."
        )
        check_fit(model, tensors, problem)
        return model, tensors


def stock_tensors(file: GgufFile, model: nn.Module, config: Any) -> dict[str, StoredTensor]:
    """Undoes what llama.cpp's converter did to the tensors of a transformers model.

    A tensor that the model has no place for keeps the file's name.
    """
    architecture = ARCHITECTURES[file.architecture]
    file_names = gguf.get_tensor_name_map(
        _ARCHITECTURE_IDS[file.architecture], config.num_hidden_layers
    )
    stock_names: Mapping[str | None, str] = {
        file_names.get_name(name, try_suffixes=(".weight", ".bias")): name
        for name in model.state_dict()
    }
    tensors = {}
    for name, stored in file.tensors.items():
        if architecture.interleaves_rope and (".attn_q." in name or ".attn_k." in name):
            stored = _with_halves_apart(stored, config.head_dim)
        if architecture.norms_add_one and name.endswith("norm.weight"):
            stored = _less_one(stored)
        tensors[stock_names.get(name, name)] = stored
    return tensors


def _with_halves_apart(stored: StoredTensor, head_dim: int) -> StoredTensor:
    """Puts the even rows of each head before its odd ones, as transformers' RoPE pairs them."""
    if not stored.shape or stored.shape[0] % head_dim or head_dim % 2:
        return stored  # Its shape is refused later.
    order = torch.arange(stored.shape[0]).view(-1, head_dim // 2, 2).transpose(1, 2)
    return stored.rows(order.flatten())


def _less_one(stored: StoredTensor) -> StoredTensor:
    return StoredTensor(stored.shape, lambda: stored.values().float() - 1)


def _check_is_language_model(file: GgufFile) -> None:
    """Says what to do with the other things that GGUF files hold."""
    if file.metadata.get("general.type") == "adapter" or any(".lora_" in n for n in file.tensors):
        raise InputError(
            f"{file.path} is a LoRA adapter, and no model. Merge it into its model with "
            "llama.cpp's llama-export-lora, and give the result."
        )
    if file.architecture == "clip":
        raise InputError(
            f"{file.path} is a model's vision or audio tower (mmproj). Give the language model's "
            "own GGUF file."
        )
    if "tokenizer.ggml.model" not in file.metadata or file.architecture.startswith("t5"):
        raise InputError(
            f"{file.path} holds no causal language model with a tokenizer. If it is a part of a "
            "diffusion pipeline, give that pipeline as the model, and this file as "
            """--quantization '{"method": "gguf", "gguf_model": "FILE"}'."""
        )
