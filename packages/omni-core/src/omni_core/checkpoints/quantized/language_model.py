"""Builds a stock causal language model over the bytes of a GGUF file or of a quantized folder."""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from omni_core.api import InputError
from omni_core.checkpoints.quantized.files import QuantizedFiles, drop_quantization, is_adapter
from omni_core.checkpoints.quantized.fill import check_fit, fill
from omni_core.checkpoints.quantized.gguf_config import config_of, rope_factors
from omni_core.checkpoints.quantized.gguf_file import GgufFile
from omni_core.checkpoints.quantized.gguf_names import stock_tensors
from omni_core.checkpoints.quantized.mapping import damaged
from omni_core.checkpoints.quantized.stored import StoredTensor
from omni_core.plugin.errors import summarize


@dataclass(frozen=True)
class QuantizedLanguageModel:
    """A QuantizedLanguageModel is a model whose files' headers have been read, and no weights."""

    path: Path
    config: Any
    """Its transformers configuration, which says nothing of quantization."""
    tensors_for: Callable[[Any], dict[str, StoredTensor]]
    """Given the model without weights, returns its tensors, or refuses them unless they fit."""
    trust_remote_code: bool = False

    @classmethod
    def from_gguf(cls, file: GgufFile) -> "QuantizedLanguageModel":
        """Returns the model that a GGUF file describes by itself."""
        from transformers import AutoConfig

        _check_is_language_model(file)
        arguments = config_of(file)
        try:
            config = AutoConfig.for_model(**arguments)
        except Exception as error:
            raise damaged(file.path, f"its sizes do not agree: {summarize(error)}") from error
        return cls(file.path, config, partial(_gguf_tensors, file))

    @classmethod
    def from_files(
        cls, files: QuantizedFiles, config: Any, trust_remote_code: bool
    ) -> "QuantizedLanguageModel":
        """Returns the model that has this configuration, and the weights in these files."""
        config = drop_quantization(deepcopy(config))
        return cls(files.paths[0], config, files.tensors_for, trust_remote_code)

    def skeleton(self) -> Any:
        """Returns the model on the meta device, after refusing tensors that do not fit it."""
        model = self._build_empty(torch.float32)
        fill(model, self.tensors_for(model), on_meta=True)
        return model

    def load(self, dtype: torch.dtype, unwidened: Collection[torch.dtype] = ()) -> Any:
        """Returns the model, on the host.

        If all its unquantized matrices are stored in one dtype of `unwidened`, they stay so.
        """
        model = self._build_empty(dtype)
        tensors = self.tensors_for(model)
        plain = {
            name: stored.dtype
            for name, stored in tensors.items()
            if stored.format is None and len(stored.shape) == 2
        }
        if len(dtypes := set(plain.values())) == 1 and dtypes <= set(unwidened):
            for name, parameter in model.named_parameters(remove_duplicate=False):
                if name in plain:
                    parameter.data = parameter.data.to(plain[name])
        fill(model, tensors)
        return model.eval().requires_grad_(False)

    def _build_empty(self, dtype: torch.dtype) -> Any:
        from accelerate import init_empty_weights
        from transformers import AutoModelForCausalLM
        from transformers.initialization import no_init_weights

        auto_class: Any = AutoModelForCausalLM
        try:
            with init_empty_weights(include_buffers=False), no_init_weights():
                model = auto_class.from_config(
                    deepcopy(self.config),
                    dtype=dtype,
                    attn_implementation="eager",
                    trust_remote_code=self.trust_remote_code,
                )
        except Exception as error:
            raise InputError(
                f"transformers cannot make the language model of {self.path} ({summarize(error)})."
                " Check that it is the right model, and download it again."
            ) from error
        model.tie_weights()
        return model


def _gguf_tensors(file: GgufFile, model: Any) -> dict[str, StoredTensor]:
    """Returns a file's tensors, and gives the model Llama 3's RoPE, which is stored as one."""
    tensors = stock_tensors(file, model)
    problem = (
        f"{file.path} is not the {file.architecture} model that its metadata describes: {{}}. "
        "Download it again, or give the model's original folder or id."
    )
    check_fit(model, tensors, problem)
    is_longrope = model.config.rope_parameters.get("rope_type") == "longrope"
    if "rope_factors_long.weight" in file.tensors and not is_longrope:
        raise InputError(problem.replace("{}", "the model has no place for its RoPE factors"))
    if "rope_freqs.weight" in file.tensors:
        frequencies = getattr(model.model.rotary_emb, "inv_freq", None)
        if frequencies is None or is_longrope:
            raise InputError(problem.replace("{}", "the model has no place for rope_freqs.weight"))
        frequencies /= torch.tensor(rope_factors(file, "rope_freqs.weight", 2 * len(frequencies)))
    return tensors


def _check_is_language_model(file: GgufFile) -> None:
    """Says what to do with the other things that GGUF files hold."""
    if is_adapter(file.tensors):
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
