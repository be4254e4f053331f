"""Runs llama.cpp as a peer of the text suite, on the same weights in float16."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_core.bench.pipeline_cases import PROMPTS, TOKENS, chat_inputs, stock_text_model
from omni_core.bench.suite import Result
from omni_core.bench.worker import Run

DISTRIBUTIONS = ("llama-cpp-python", "gguf")


def load(folder: Path) -> Run:
    """Converts the text model in this folder, and loads it to answer one prompt greedily."""
    import llama_cpp

    model, tokenizer = stock_text_model()
    path = folder / "model.gguf"
    _save_as_gguf(model, tokenizer, path)
    threads = torch.get_num_threads()
    shape = (model.config.vocab_size,)
    peer = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def run() -> Result:
        peer.reset()
        pending = chat_inputs(tokenizer, PROMPTS[:1])["input_ids"][0].tolist()
        tokens = []
        for _ in range(TOKENS):
            peer.eval(pending)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), shape)
            logits[tokenizer.eos_token_id] = -np.inf
            pending = [int(logits.argmax())]
            tokens += pending
        return {"output": [tokens]}

    return run


def _save_as_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # Its RoPE pairs neighbours, not halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        stored = weight.detach().half() if weight.ndim == 2 else weight.detach()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
