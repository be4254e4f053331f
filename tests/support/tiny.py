"""Checkpoints that are small enough to copy, damage and download many times."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

_LETTERS = [*"abcdefghijklmnopqrstuvwxyz", "\u0120"]


def save_text_model(folder, name="llama", seed=0, **changes):
    torch.manual_seed(seed)
    words = ["<|endoftext|>", *_LETTERS]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "vocab_size": len(words), "initializer_range": 0.5}
    sizes |= {"max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **sizes | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def linked(source, folder):
    """A copy of a large checkpoint, whose weights are only links."""

    def copy(file, target):
        if file.endswith((".safetensors", ".onnx")):
            return (folder / target).symlink_to(file)
        return shutil.copyfile(file, target)

    return shutil.copytree(source, folder, copy_function=copy)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, change, target=None):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), target or file, {"format": "pt"})
