"""Refuses checkpoints that the libraries would load with only a warning, and then run wrongly."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from pathlib import PurePosixPath
from typing import Any

from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.repository import Repository, join
from omni_core.internals.loading import ignored_tensor_patterns
from omni_core.plugin.errors import summarize

_WHOLE_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.txt", ".model", ".tiktoken")
_VOCABULARY_PAIR = ("vocab.json", "merges.txt")
_PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_LISTS_SHOWN = 4


def check_vocabulary(repository: Repository, subfolder: str, class_name: str = "") -> None:
    """Refuses a tokenizer whose vocabulary files are missing.

    Without them, transformers makes a tokenizer that reads every word as unknown.
    """
    import transformers

    present = {PurePosixPath(name).name for name in repository.files(subfolder)}
    if any(name.endswith(_WHOLE_VOCABULARIES) for name in present if not name.startswith(".")):
        return
    if present.issuperset(_VOCABULARY_PAIR):
        return
    config = {}
    if "tokenizer_config.json" in present:
        config = repository.read_json(join(subfolder, "tokenizer_config.json"))
    if config.get("auto_map"):
        return  # Only the model's own code knows which files it reads.
    class_name = str(config.get("tokenizer_class") or class_name).removesuffix("Fast")
    declared = getattr(getattr(transformers, class_name, None), "vocab_files_names", None)
    if declared is None:
        missing = [name for name in _VOCABULARY_PAIR if name not in present]
    else:
        needed = [declared[key] for key in ("vocab_file", "merges_file") if key in declared]
        missing = [name for name in needed if name not in present]
        if not missing and (needed or "tokenizer_file" not in declared):
            return  # It has its class's own files, or needs none, as a tokenizer of bytes does.
    alternative = f" (or {' and '.join(missing)})" if missing else ""
    raise MissingFileError(
        f"{repository.describe(subfolder)} lacks its tokenizer's vocabulary, tokenizer.json"
        f"{alternative}. Download or copy it again."
    )


def check_quantization(where: str, config: Mapping[str, Any] | None, is_transformers: bool) -> None:
    """Refuses a `quantization_config` that the model's library cannot honour on this machine."""
    if not config:
        return
    try:
        if is_transformers:
            from transformers.quantizers import AutoHfQuantizer

            quantizers: Any = AutoHfQuantizer
            options: dict[str, Any] = {"weights_only": True}
        else:
            from diffusers.quantizers.auto import DiffusersAutoQuantizer

            quantizers = DiffusersAutoQuantizer
            options = {"torch_dtype": None}
        quantizer = quantizers.from_config(deepcopy(dict(config)), pre_quantized=True)
        quantizer.validate_environment(device_map=None, **options)
    except Exception as error:
        method = config.get("quant_method") or "a method that it does not name"
        raise InputError(
            f"{where} is quantized with {method}, which cannot be loaded here "
            f"({summarize(error)}). Install what it needs, or choose an unquantized checkpoint."
        ) from error


def check_loaded(where: str, model: nn.Module, report: Mapping[str, Any]) -> None:
    """Refuses a model for which `from_pretrained` reports missing tensors or surplus layers.

    The libraries fill missing tensors with noise, and only warn.
    """
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The weights in {where} lack {len(missing)} of the model's tensors, such as "
            f"{missing[0]}. Check that they belong with its config.json, or download them again."
        )
    check_layers(where, model, report["unexpected_keys"])


def check_layers(where: str, model: nn.Module, tensor_names: Iterable[str]) -> None:
    """Refuses tensors that lie past the end of one of the model's lists of layers.

    Other tensors that the model has no place for, such as another head's, change no result.
    """
    lengths = _list_lengths(model)
    surplus: dict[str, set[int]] = defaultdict(set)
    ignored = ignored_tensor_patterns(model)
    for name in tensor_names:
        for list_name, index in _list_positions(name):
            is_past_end = list_name in lengths and index >= lengths[list_name]
            if is_past_end and not any(re.search(pattern, name) for pattern in ignored):
                surplus[list_name].add(index)
    if not surplus:
        return
    ranges = []
    for list_name, indices in sorted(surplus.items()):
        first, last = f"{list_name}.{min(indices)}", f"{list_name}.{max(indices)}"
        ranges.append(first if first == last else f"{first} to {last}")
    more = f", and {len(ranges) - _LISTS_SHOWN} more" if len(ranges) > _LISTS_SHOWN else ""
    raise InputError(
        f"The weights in {where} have layers that its config.json leaves out: "
        f"{', '.join(ranges[:_LISTS_SHOWN])}{more}. Use the config.json that belongs with them."
    )


def _list_positions(tensor_name: str) -> Iterator[tuple[str, int]]:
    """Yields the name of each list that a tensor is in, and its index there."""
    levels = tensor_name.split(".")
    for depth, level in enumerate(levels):
        if level.isdecimal():
            yield ".".join(levels[:depth]), int(level)


def _list_lengths(model: nn.Module) -> dict[str, int]:
    """Returns how many layers each list may have in a checkpoint, by each name it may have."""
    base = getattr(model, "base_model_prefix", "")
    extra = _prediction_layers(getattr(model, "config", None))
    lengths = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.ModuleList):
            length = len(module) + (extra if name.rpartition(".")[2] == "layers" else 0)
            lengths[name] = length
            if base:  # A checkpoint may have been saved with a head, or without one.
                lengths.setdefault(name.removeprefix(f"{base}."), length)
                lengths.setdefault(f"{base}.{name}", length)
    return lengths


def _prediction_layers(config: Any) -> int:
    """Counts the multi-token prediction layers, which follow the model's own and are not run."""
    if not hasattr(config, "get_text_config"):
        return 0
    configs = (config, config.get_text_config())
    return max(getattr(each, key, None) or 0 for each in configs for key in _PREDICTION_LAYER_KEYS)
