"""Writes the benchmark's language models as float16 GGUF files, for llama.cpp to quantize."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from omni_core.bench.pipeline_cases import TEXT_MODEL, stock_text_model

# With SmolLM2's vocabulary, these make 1.57 billion weights.
_SEEDED_SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_SEEDED_LAYERS = 32


def save_real_model(path: Path) -> None:
    """Saves SmolLM2, with its published weights."""
    model, tokenizer = stock_text_model()
    _save(path, model.config, dict(model.named_parameters()), tokenizer)


def save_seeded_model(path: Path) -> None:
    """Saves a model of about 1.5 billion seeded weights, with SmolLM2's tokenizer.

    Every layer has the same values, which saves drawing them. The file holds a copy for each.
    """
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(
        TEXT_MODEL, **_SEEDED_SIZES, num_hidden_layers=1, initializer_range=0.02
    )
    torch.manual_seed(0)
    weights = dict(AutoModelForCausalLM.from_config(config, dtype=torch.float16).named_parameters())
    first_layer = {name: weight for name, weight in weights.items() if ".layers.0." in name}
    for index in range(1, _SEEDED_LAYERS):
        for name, weight in first_layer.items():
            weights[name.replace(".layers.0.", f".layers.{index}.")] = weight
    config.num_hidden_layers = _SEEDED_LAYERS
    _save(path, config, weights, AutoTokenizer.from_pretrained(TEXT_MODEL))


def _save(path: Path, config: Any, weights: Mapping[str, Tensor], tokenizer: Any) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in weights.items():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE pairs neighbours, not halves.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, tokenizer: Any, vocabulary: int) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(vocabulary))))
    kinds = [gguf.TokenType.NORMAL] * vocabulary
    for token in tokenizer.added_tokens_decoder:
        kinds[token] = gguf.TokenType.CONTROL
    writer.add_token_types(kinds)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
