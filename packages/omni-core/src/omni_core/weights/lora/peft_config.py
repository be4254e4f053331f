"""Reads PEFT's settings, from adapter_config.json or from the metadata that diffusers saves."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from omni_core.plugin.errors import InputError, summarize
from omni_core.weights.lora.keys import MERGE_REMEDY

MAX_BYTES = 2**22
_MAX_REPEATS_IN_PATTERN = 4
_LYCORIS_TYPES = ("LOHA", "LOKR")
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, re.error)
_UNSUPPORTED_METHODS = {
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "modules_to_save": "whole weights",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "factors of bare parameters",
}
# The others, such as PiSSA, train against base weights that they have changed.
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


def parse(text: str | bytes) -> dict[str, dict[str, Any]]:
    """Returns the settings of each component, and under "" those that name none."""
    configs: dict[str, dict[str, Any]] = {}
    if len(text) > MAX_BYTES:
        raise InputError(f"Its configuration is over {MAX_BYTES >> 20} MiB. Save it again.")
    try:
        items = json.loads(text).items()
    except (ValueError, RecursionError, AttributeError) as error:
        raise _damaged(error) from error
    for key, value in items:
        component, _, name = key.rpartition(".")
        configs.setdefault(component, {})[name] = value
        if name in _UNSUPPORTED_METHODS and value:
            raise InputError(f"It uses {_UNSUPPORTED_METHODS[name]} (`{name}`). {MERGE_REMEDY}")
        is_other_type = name == "peft_type" and value not in ("LORA", *_LYCORIS_TYPES, None)
        changes_base = name == "init_lora_weights" and value not in _PLAIN_INITIALIZATIONS
        if is_other_type or changes_base:
            raise InputError(f"Its `{name}` is {value!r}. {MERGE_REMEDY}")
    return configs


class LayerConfig:
    """A LayerConfig is what PEFT's settings say about one layer. They may say nothing."""

    def __init__(self, configs: Mapping[str, Mapping[str, Any]], layer: str) -> None:
        component, _, rest = layer.partition(".")
        if component == "diffusion_model":
            component = "unet" if "unet" in configs else "transformer"
        if component in configs:
            layer = rest
        self._config = configs.get(component, configs.get("", {}))
        self._layer = layer.removeprefix("base_model.model.")
        self.uses_dora = bool(self._config.get("use_dora"))
        self.is_lokr = self._config.get("peft_type") == "LOKR"

    def gain(self, rank: int | None) -> float:
        """Returns what PEFT multiplies the layer's factors by. Full matrices have no `rank`."""
        config, layer = self._config, self._layer
        if not config:
            return 1.0
        alpha_key = "alpha" if config.get("peft_type") in _LYCORIS_TYPES else "lora_alpha"
        try:
            configured_rank = _look_up(config.get("rank_pattern"), layer, config.get("r", rank))
            alpha = float(_look_up(config.get("alpha_pattern"), layer, config[alpha_key]))
            divisor = rank or float(configured_rank)
            gain = alpha / (math.sqrt(divisor) if config.get("use_rslora") else divisor)
        except _DAMAGE as error:
            raise _damaged(error) from error
        if rank not in (None, configured_rank):
            raise InputError(
                f"{layer} has rank {rank}, but the configuration says {configured_rank!r}. Use "
                "the configuration that was saved with these weights."
            )
        return gain


def _look_up(patterns: Any, layer: str, default: Any) -> Any:
    """Returns the value of the first pattern that matches the end of the layer's name."""
    for pattern, value in (patterns or {}).items():
        # Some files list each of a thousand layers, which is more than `re` keeps compiled.
        # So a plain name is compared as text.
        if pattern.removeprefix("^").replace(".", "_").isidentifier():
            if pattern == f"^{layer}" or f".{layer}".endswith(f".{pattern}"):
                return value
        elif _may_backtrack(pattern):
            raise ValueError(f"the pattern {pattern} repeats too much to be matched quickly")
        elif re.search(rf"(^|\.)({pattern})$", layer):
            return value
    return default


def _may_backtrack(pattern: str) -> bool:
    """Returns whether a pattern repeats a group, or has many repeats."""
    repeats = sum(map(pattern.count, "*+{"))
    return repeats > _MAX_REPEATS_IN_PATTERN or bool(re.search(r"\)[*+{]", pattern))


def _damaged(error: Exception) -> InputError:
    return InputError(f"Its configuration is damaged ({summarize(error)}). Save or copy it again.")
