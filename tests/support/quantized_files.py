"""Writes small quantized files, and says what values they stand for.

The `gguf` package writes and quantizes the GGUF files. The names and layouts are restated here, so
they are stand-ins for the makers' own exporters, which the `makers` lane runs.
"""

import re

import gguf
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from omni_core.weights.quantized.layers import QuantizedLayer

TOKENS = ["<|endoftext|>", "<|im_end|>", "<\uff5cUser\uff5c>", *sorted(ByteLevel.alphabet())]
TOKENS += ["ab", "12"]
TEMPLATE = "{% for m in messages %}<\uff5cUser\uff5c>{{ m.content }}<|im_end|>{% endfor %}"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
SIZES |= {"vocab_size": len(TOKENS), "initializer_range": 0.1, "pad_token_id": None}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def seeded_language_model(model_type="llama", **changes):
    """A stock model whose norms and biases are not at their neutral values."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def can_quantize(name, tensor):
    return name.endswith(".weight") and tensor.ndim == 2 and tensor.shape[1] % 32 == 0


def round_like_gguf(model, type_name):
    """Gives a stock model the values that a file will have, and returns its earlier state."""
    originals = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    kind = gguf.GGMLQuantizationType[type_name]
    for name, parameter in model.named_parameters():
        if can_quantize(name, parameter):
            blocks = gguf.quantize(parameter.detach().numpy(), kind)
            parameter.data = torch.from_numpy(gguf.dequantize(blocks, kind))
    return originals


def write_gguf(path, tensors, type_name="Q8_0", architecture="flux", metadata=(), **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    kind = gguf.GGMLQuantizationType[type_name]
    for name, tensor in tensors.items():
        values = tensor.contiguous().numpy()
        if can_quantize(name, tensor):
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_cpp_tensors(state, architecture, layers=2):
    """The tensors under llama.cpp's names, changed as its converter changes them."""
    (arch,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, layers)
    tensors = {}
    for name, tensor in state.items():
        if architecture == "llama" and re.search("[qk]_proj", name):
            pairs = tensor.unflatten(0, (-1, 2, SIZES["head_dim"] // 2)).transpose(1, 2)
            tensor = pairs.flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    return tensors


def write_language_model(
    path, model=None, architecture="llama", type_name="Q8_0", keys=(), tensors=(), **options
):
    """Writes a model, and leaves it with the file's values. A None removes a key or a tensor."""
    model = model or seeded_language_model()
    state = round_like_gguf(model, type_name)
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    described = {
        "block_count": 2,
        "context_length": 64,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.layer_norm_rms_epsilon": model.config.rms_norm_eps,
    }
    metadata = {f"{architecture}.{key}": value for key, value in described.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": TOKENS,
        # As in some real files, <|im_end|> is not marked as a control token.
        "tokenizer.ggml.token_type": [3, 1, 3] + [1] * (len(TOKENS) - 3),
        "tokenizer.ggml.merges": ["a b", "1 2"],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }
    stored = llama_cpp_tensors(state, architecture) | dict(tensors)
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    return write_gguf(path, stored, type_name, architecture, metadata | dict(keys), **options)


def formats_in(model):
    """The name of each quantized layer's format, by the layer's path."""
    layers = model.named_modules()
    return {name: layer.format.name for name, layer in layers if isinstance(layer, QuantizedLayer)}


def values_of(model):
    """The parameters of a model as the unquantized one has it."""
    parameters = model.named_parameters(remove_duplicate=False)
    state = {name: tensor for name, tensor in parameters if ".quantized_" not in name}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantizedLayer):
            state[f"{name}.weight"] = layer.quantized.dequantize()
    return state


def assert_same_values(model, expected, tolerance=0.0):
    torch.testing.assert_close(values_of(model), dict(expected), rtol=tolerance, atol=tolerance)
