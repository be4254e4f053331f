"""Tiny seeded embedding models, and the two real ones."""

import json
import string

import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LETTERS = [*string.ascii_letters, *string.digits, *".,:?"]
_VOCABULARY = [*_SPECIAL, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny_encoder(folder, class_name="BertModel", seed=0, **changes):
    """A model with no modules.json, which reads up to 64 tokens: one for each letter."""
    model_class = getattr(transformers, class_name)
    sizes = _SIZES | {"intermediate_size": 48, "max_position_embeddings": 64, "pad_token_id": 0}
    config = model_class.config_class(vocab_size=len(_VOCABULARY), **sizes | changes)
    torch.manual_seed(seed)
    model = model_class(config)
    with torch.no_grad():  # Fresh biases and norms are neutral, and would hide a missing one.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(_VOCABULARY)}
    tokenizer = transformers.BertTokenizer(vocabulary, do_lower_case=False)
    if "Bert" not in class_name or "Modern" in class_name:
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_modules(folder, *modules):
    """Writes modules.json in its older layout, from pairs of a class's name and its folder."""
    entries = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))


def write_json(file, **content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
