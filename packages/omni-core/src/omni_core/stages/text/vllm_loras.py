"""Writes a stack of LoRAs as one plain PEFT folder, which is all that vLLM is given.

So vLLM never reads a user's file. It takes one LoRA at a time, with no scale, and passes over some
of PEFT's settings without a word.
"""

import json
import tempfile
import weakref
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from shutil import rmtree
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import InputError
from omni_core.stages.text.vllm_adapter import LoraFolder, VllmAdapter
from omni_core.weights.lora.dora import PendingEdit
from omni_core.weights.lora.edit import LoraEdit

_numbers = count(1)


def export_for_vllm(
    title: str,
    digest: bytes,
    edits: Mapping[str, LoraEdit | PendingEdit],
    model: Any,
    largest_rank: int | None,
) -> VllmAdapter:
    """Writes the edits of a model's parameters, or refuses what vLLM would not apply.

    `largest_rank` is vLLM's `max_lora_rank`, or None if it was started without LoRA.
    """
    if largest_rank is None:
        raise InputError(
            "This stage's vLLM was started without LoRA. Give the stage `enable_lora: true`."
        )
    factors = {
        parameter.removesuffix(".weight"): _factors(title, parameter, edit, model)
        for parameter, edit in edits.items()
    }
    rank = max(len(down) for _, down in factors.values())
    if rank > largest_rank:
        raise InputError(
            f"The LoRA {title} has rank {rank}, and this stage's vLLM takes {largest_rank}. Raise "
            "the stage's `max_lora_rank`."
        )
    tensors = {}
    for layer, (up, down) in factors.items():
        padding = rank - len(down)
        prefix = f"base_model.model.{layer}"
        tensors[f"{prefix}.lora_A.weight"] = functional.pad(down, (0, 0, 0, padding)).contiguous()
        tensors[f"{prefix}.lora_B.weight"] = functional.pad(up, (0, padding)).contiguous()
    targets = sorted({layer.rpartition(".")[2] for layer in factors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}

    folder = Path(tempfile.mkdtemp(prefix="omni-lora-"))
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    adapter = VllmAdapter(LoraFolder(digest.hex(), next(_numbers), str(folder)), nbytes)
    weakref.finalize(adapter, rmtree, folder, ignore_errors=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return adapter


def _factors(
    title: str, parameter: str, edit: LoraEdit | PendingEdit, model: Any
) -> tuple[Tensor, Tensor]:
    """Returns the factors of [outputs, rank] and [rank, inputs] that are all of an edit."""
    layer = model.get_submodule(parameter.rpartition(".")[0])
    if isinstance(edit, PendingEdit):
        feature = "DoRA"
    elif layer is model.get_output_embeddings():
        feature = "a change to the output head"
    elif edit.products:
        feature = "LoHa or LoKr"
    elif edit.up is None or edit.down is None or edit.dense is not None:
        feature = "a bias or a whole difference"
    else:
        return (edit.up, edit.down) if isinstance(layer, nn.Linear) else (edit.down.T, edit.up.T)
    raise InputError(
        f"The LoRA {title} has {feature} ({parameter}), which is not applied on vLLM. Set "
        "`engine: embedded`, or merge it into the model."
    )
