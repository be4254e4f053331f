"""Undoes what llama.cpp's converter does to the names and values of a transformers model."""

from typing import Any

import gguf
import torch

from omni_core.checkpoints.quantized.gguf_config import ARCHITECTURES, ROPE_TENSORS
from omni_core.checkpoints.quantized.gguf_file import GgufFile
from omni_core.checkpoints.quantized.stored import StoredTensor

_ARCHITECTURE_IDS = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
_ENCODERS = {"t5encoder": ("t5", "umt5", "mt5"), "t5": ("t5", "umt5", "mt5")}
"""The model types of the architectures that are no language models, and are stored unchanged."""


def is_file_for(file: GgufFile, config: Any) -> bool:
    """Returns whether a file's architecture is that of a transformers configuration."""
    architecture = ARCHITECTURES.get(file.architecture)
    if architecture is None:
        return config.model_type in _ENCODERS.get(file.architecture, ())
    model_type = "llama" if config.model_type == "mistral" else config.model_type
    return bool(model_type == architecture.model_type)


def stock_tensors(file: GgufFile, model: Any) -> dict[str, StoredTensor]:
    """Returns a file's tensors as the model has them. One that it lacks keeps the file's name.

    RoPE is left to the model's configuration, and a model without a head needs none.
    """
    config = model.config
    file_names = gguf.get_tensor_name_map(
        _ARCHITECTURE_IDS[file.architecture], config.num_hidden_layers
    )
    stock_names: dict[str, str] = {}
    for name in model.state_dict():
        for spelling in (f"model.{name}", name):  # A model without a head lacks the prefix.
            if file_name := file_names.get_name(spelling, try_suffixes=(".weight", ".bias")):
                stock_names.setdefault(file_name, name)
                break
    architecture = ARCHITECTURES.get(file.architecture)
    tensors = {}
    for name, stored in file.tensors.items():
        is_head = name == "output.weight" or name.startswith("dec.")
        if name in ROPE_TENSORS or (is_head and name not in stock_names):
            continue
        is_rotated = ".attn_q." in name or ".attn_k." in name
        if architecture and architecture.interleaves_rope and is_rotated:
            head_dim = getattr(config, "head_dim", None)
            head_dim = head_dim or config.hidden_size // config.num_attention_heads
            stored = _with_halves_apart(stored, head_dim)
        if architecture and architecture.norms_add_one and name.endswith("norm.weight"):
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
