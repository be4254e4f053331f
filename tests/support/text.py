"""Tiny language models, and a text stage with no runtime around it."""

from functools import cache

import torch
import transformers

from omni_core.api import Cores, Request, Text
from omni_core.checkpoints.quantized.gguf_file import read_gguf
from omni_core.checkpoints.quantized.gguf_tokenizer import tokenizer_of
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.stage_loading import open_stage
from omni_core.runtime.stage_providers import plugin_provider
from support.quantized_files import seeded_language_model, write_language_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}


class StopError(Exception):
    pass


@cache
def tokenizer():
    loaded = transformers.AutoTokenizer.from_pretrained(SMOL)
    loaded.chat_template = None
    return loaded


def save_model(folder, name, dtype=torch.bfloat16, **changes):
    """A tiny seeded model of that architecture."""
    torch.manual_seed(0)
    usual = {"vocab_size": 49152, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, **SIZES | usual | changes)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_language_model(folder, model_type="llama", **changes):
    """A seeded model, whose tokenizer is so small that it opens at once."""
    tokenizer_of(read_gguf(write_language_model(folder / "words.gguf"))).save_pretrained(folder)
    (folder / "words.gguf").unlink()
    seeded_language_model(model_type, **changes).save_pretrained(folder)
    return folder


def text_stage(model, platform="cpu", **values):
    config = StageConfig(kind="text", model=str(model), values={"dtype": "float32", **values})
    return open_stage(config, open_platform(platform), Cores(), None, plugin_provider("text"))


def pieces(stage, prompt, seed=0, n=1, **options):
    chunks = []
    stage.run(Request(prompt=prompt, seed=seed, n=n, options=options), chunks.append)
    return [chunk for chunk in chunks if isinstance(chunk, Text)]


def answer(stage, prompt, **options):
    chunks = pieces(stage, prompt, **options)
    return [token for c in chunks for token in c.tokens], "".join(c.text for c in chunks)
