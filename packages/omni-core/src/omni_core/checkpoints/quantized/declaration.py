"""Reads what a model's folder says about its quantization, and decides who can load it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omni_core.checkpoints.repository import Repository, join
from omni_core.plugin.errors import InputError

MODELOPT_FILE = "hf_quant_config.json"
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "nvfp4-pack-quantized")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Declaration:
    """A Declaration is a folder's word that its weights are FP8 or NVFP4, as omni reads them."""

    maker: str
    """Whose layout it is: ModelOpt's, compressed-tensors' or transformers'."""
    blocks: frozenset[tuple[int, int]] = frozenset()
    """The rows and columns that may share an FP8 scale, besides a row and a whole matrix."""


def declaration_of(repository: Repository, subfolder: str = "") -> Declaration | None:
    """Returns None for a model that is not quantized, or is left to its own library to load.

    Raises:
        InputError: ModelOpt exported it in a way that neither can load.
    """
    config = repository.read_json(join(subfolder, "config.json"))
    text_config = config.get("text_config") or {}
    quantization = config.get("quantization_config") or text_config.get("quantization_config")
    if not quantization and repository.has(join(subfolder, MODELOPT_FILE)):
        quantization = repository.read_json(join(subfolder, MODELOPT_FILE))
    if not quantization:
        return None
    where = repository.describe(subfolder)
    # transformers stacks a layer's experts in one tensor, which no quantized layer can hold.
    has_experts = any(each.get(key) for each in (config, text_config) for key in _EXPERT_KEYS)
    try:
        details = quantization.get("quantization") or quantization
        if details.get("quant_algo"):
            return _modelopt(where, details, has_experts)
        if has_experts:
            return None
        if quantization.get("quant_method") == "compressed-tensors":
            return _compressed_tensors(quantization)
        if quantization.get("quant_method") == "fp8":
            return Declaration("transformers", _blocks([quantization.get("weight_block_size")]))
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"The quantization config of {where} is damaged ({error}). Download or copy it again."
        ) from error
    return None


def _modelopt(where: str, details: Mapping[str, Any], has_experts: bool) -> Declaration:
    schemes = [details]
    if details["quant_algo"] == "MIXED_PRECISION":
        schemes = list((details.get("quantized_layers") or {}).values())
    others = {str(scheme.get("quant_algo")) for scheme in schemes} - set(_MODELOPT_ALGORITHMS)
    if others or has_experts:
        what = f"as {min(others)}" if others else "and has a mixture of experts"
        raise InputError(
            f"{where} is quantized by ModelOpt {what}, which omni cannot load. It reads dense "
            f"models in {', '.join(_MODELOPT_ALGORITHMS)}. Choose such a checkpoint, or an "
            "unquantized one."
        )
    sides = [each.get("group_size") or 128 for each in schemes if each["quant_algo"] == "FP8_PB_WO"]
    return Declaration("ModelOpt", _blocks([[side, side] for side in sides]))


def _compressed_tensors(config: Mapping[str, Any]) -> Declaration | None:
    is_sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    # Early releases left the status at "frozen". Then only the format says that it is compressed.
    is_compressed = config.get("quantization_status") in ("compressed", "frozen")
    groups = list((config.get("config_groups") or {}).values())
    if config.get("transform_config") or is_sparse or not is_compressed or not groups:
        return None
    blocks = []
    for group in groups:
        weights = group.get("weights") or {}
        is_plain = weights.get("type") == "float" and weights.get("symmetric", True)
        is_reordered = weights.get("actorder") in ("group", "dynamic", True)
        stored_as = group.get("format") or config.get("format")
        if not is_plain or is_reordered or stored_as not in _COMPRESSED_FORMATS:
            return None
        if weights.get("num_bits") == 8:
            group_size = weights.get("group_size")
            is_grouped = weights.get("strategy") == "group"
            blocks.append([1, group_size] if is_grouped else weights.get("block_structure"))
    return Declaration("compressed-tensors", _blocks(blocks))


def _blocks(sizes: list[Any]) -> frozenset[tuple[int, int]]:
    blocks = frozenset((int(rows), int(columns)) for rows, columns in filter(None, sizes))
    if any(min(block) < 1 for block in blocks):
        raise ValueError("it has an empty block")
    return blocks
