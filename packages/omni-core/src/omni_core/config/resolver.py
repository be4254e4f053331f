"""Resolves layers of settings into one canonical value for each setting, with its source.

`optimize`, `Omni`, the command line and deploy files all come through here. Each layer's spellings,
vLLM-Omni's among them, are translated as it is applied, and no later code sees them:

    attention_backend     from `attention` and `diffusion_attention_backend`
    graph_capture         from `enforce_eager`, which is then made to agree with it
    parallel_config       from the degrees that are keys of their own
    `COMPOUND_SETTINGS`   from all of their spellings, as values of their own types
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from omni_core.config import parallel
from omni_core.config.adapters import (
    IpAdapter,
    parse_ip_adapters,
    parse_textual_inversions,
    with_ip_adapter_scales,
)
from omni_core.config.cache import StepCache, check_options, parse_cache
from omni_core.config.components import parse_components
from omni_core.config.layers import COMPOUND_SETTINGS, MODEL_NAMES, Layer, Precedence
from omni_core.config.lora import Lora, parse_loras, with_scales
from omni_core.config.offload import LEGACY, Offload, parse_offload
from omni_core.config.quantization import parse_quantization
from omni_core.config.sources import CORE, implied
from omni_core.config.table import SettingError, Table, located
from omni_core.config.tiling import Tiling, parse_tiling
from omni_core.config.values import agreed, byte_count, device_indices, environment_variables

SPELLINGS_BY_SETTING = {
    "dtype": ("dtype",),
    "attention_backend": ("attention", "attention_backend", "diffusion_attention_backend"),
    "graph_capture": ("graph_capture", "enforce_eager"),
    **{name: (name,) for name in MODEL_NAMES},
    **COMPOUND_SETTINGS,
}
"""The settings with rules of their own, and their keys. For any other, the highest layer wins."""

SETTING_OF_KEY = {key: name for name, keys in SPELLINGS_BY_SETTING.items() for key in keys}
_PARSERS: dict[str, Callable[[Any], object]] = {
    "devices": device_indices,
    "kv_cache_memory_bytes": lambda size: byte_count("kv_cache_memory_bytes", size),
    "env": environment_variables,
}
"""By key, what turns the value that won into its canonical form."""


def resolve_layers(
    layers: Iterable[Layer],
    *,
    plans_tiling: bool = False,
    degree_keys: Collection[str] = parallel.PARALLEL_KEYS,
) -> Table:
    """Returns the canonical value and the source of each setting that some layer gives.

    Args:
        layers: They have been validated against the schema, and hold no nulls.
        plans_tiling: Tiling follows the free memory unless a layer sets it, as on the command line.
        degree_keys: The keys that stand for an entry of `parallel_config`.
    """
    resolver = _Resolver(degree_keys)
    for layer in sorted(layers, key=lambda layer: layer.precedence):
        resolver.apply(layer)
    return resolver.finish(plans_tiling)


class _Resolver:
    """Applies layers from the lowest to the highest."""

    def __init__(self, degree_keys: Collection[str]) -> None:
        self._degree_keys = degree_keys
        self._values = Table()
        self._defaults = Table()
        """The values as the layers of defaults left them, for a layer that goes back to one."""
        # A layer may give a scale without its LoRA, or options without their cache. So the keys
        # that last gave each of these settings are kept, for the next layer to complete.
        self._lora_keys: dict[str, Any] = {}
        self._cache_keys: dict[str, Any] = {}
        self._is_tiling_set = False

    def apply(self, layer: Layer) -> None:
        """Puts a layer on top of those that were applied before."""
        keys = layer.values.keys()
        simple_keys = keys - {*SETTING_OF_KEY, *self._degree_keys}
        self._values = layer.only(simple_keys).on_top_of(self._values)
        self._apply_degrees(layer.values.only(self._degree_keys))
        for setting in dict.fromkeys(SETTING_OF_KEY[key] for key in keys if key in SETTING_OF_KEY):
            spelled = layer.values.only(SPELLINGS_BY_SETTING[setting])
            spelled.source = next(iter(spelled.sources.values()))
            with located(spelled.source, within=spelled):
                self._apply_setting(setting, spelled)
        if layer.precedence is Precedence.DEFAULT:
            self._defaults = self._values.only(self._values)

    def finish(self, plans_tiling: bool) -> Table:
        """Returns the values, with those that follow from others."""
        values = self._values
        if "env" in self._defaults:  # A file replaces its base's `env`, but not the platform's.
            values["env"] = self._defaults["env"].merged(values["env"])
        for key in values.keys() & _PARSERS.keys():
            with located(values.sources[key]):
                values[key] = _PARSERS[key](values[key])
        capture_source = values.sources.get("graph_capture", CORE)
        if capture_source.is_given:
            values.put("enforce_eager", not values["graph_capture"], capture_source)

        has_memory_limit = "max_memory" in values
        if has_memory_limit and "offload" not in values:
            values.put("offload", Offload(mode="auto"), implied("implied by max_memory"))
        plans_offload = values.get("offload", Offload()).mode == "auto"
        if (plans_tiling or plans_offload or has_memory_limit) and not self._is_tiling_set:
            tiling = replace(values.get("vae_tiling", Tiling()), tiles=True)
            values.put("vae_tiling", tiling, implied("the plan, as memory demands"))
        return values

    def _apply_degrees(self, degrees: Table) -> None:
        """Adds the degrees that are keys or flags of their own to `parallel_config`."""
        for key, source in degrees.sources.items():
            config = self._values.get("parallel_config", Table()).merged(degrees.only([key]))
            self._values.put("parallel_config", config, source)

    def _apply_setting(self, setting: str, spelled: Table) -> None:
        value: object
        match setting:
            case "dtype" if spelled["dtype"] == "auto":
                self._restore_default("dtype")
                return
            case "graph_capture":
                self._apply_graph_capture(spelled)
                return
            case "offload":
                value = self._offload(spelled)
                if value is None:  # It only turns off a switch that was not on.
                    return
            case "vae_tiling":
                self._is_tiling_set |= "vae_tiling" in spelled or "vae_use_tiling" in spelled
                value = parse_tiling(spelled, self._values.get("vae_tiling", Tiling()))
            case "max_memory":
                value = byte_count("max_memory", spelled["max_memory"])
            case "lora":
                value = self._loras(spelled)
            case "components":
                value = parse_components(spelled["components"], self._values.get("components", {}))
            case "ip_adapter":
                value = self._ip_adapters(spelled)
            case "textual_inversion":
                value = parse_textual_inversions(spelled["textual_inversion"])
            case "cache":
                value = self._step_cache(spelled)
            case "quantization":
                value = parse_quantization(spelled)
            case _:
                value = agreed(spelled, *SPELLINGS_BY_SETTING[setting])
        self._values.put(setting, value, spelled.source)

    def _restore_default(self, key: str) -> None:
        self._values.discard(key)
        if key in self._defaults:
            self._values.put(key, self._defaults[key], self._defaults.sources[key])

    def _apply_graph_capture(self, spelled: Table) -> None:
        """`enforce_eager: true` turns graph capture off, and false leaves it to the platform."""
        if "enforce_eager" in spelled:
            is_eager, source = spelled["enforce_eager"], spelled.sources["enforce_eager"]
            if spelled.get("graph_capture") is is_eager:  # They are opposites.
                problem = "`enforce_eager` and `graph_capture` disagree. Give only one."
                raise SettingError(problem, "enforce_eager")
            self._values.put("enforce_eager", is_eager, source)
            if is_eager:
                self._values.put("graph_capture", False, source)
            elif self._values.get("graph_capture") is False:
                self._restore_default("graph_capture")
        self._values = self._values.merged(spelled.only(["graph_capture"]))

    def _offload(self, spelled: Table) -> Offload | None:
        offload = parse_offload(spelled)
        if offload is not None:
            return offload
        # Every key here is a switch that is off. One of them may undo a lower layer's.
        below = self._values.get("offload")
        return Offload() if any(LEGACY[switch] == below for switch in spelled) else None

    def _loras(self, spelled: Table) -> tuple[Lora, ...]:
        """A scale alone applies to the LoRAs below, and a single path keeps a single scale."""
        below, keys = self._lora_keys, dict(spelled)
        paths = agreed(keys, "lora", "lora_path")
        if paths is None:
            keys = below | keys
            paths = agreed(keys, "lora", "lora_path")
        elif isinstance(paths, str) and isinstance(below.get("lora_scale"), int | float):
            keys.setdefault("lora_scale", below["lora_scale"])
        self._lora_keys = keys
        loras = () if paths is None else parse_loras(paths)
        return with_scales(loras, keys["lora_scale"]) if "lora_scale" in keys else loras

    def _ip_adapters(self, spelled: Table) -> tuple[IpAdapter, ...]:
        """A scale alone applies to the IP-Adapters below."""
        adapters: tuple[IpAdapter, ...] = self._values.get("ip_adapter", ())
        if "ip_adapter" in spelled:
            adapters = parse_ip_adapters(spelled["ip_adapter"])
        if "ip_adapter_scale" not in spelled:
            return adapters
        if "ip_adapter" in spelled and any(adapter.scale != 1 for adapter in adapters):
            problem = "Give an IP-Adapter's `scale` or `ip_adapter_scale`, and not both."
            raise SettingError(problem, "ip_adapter_scale")
        return with_ip_adapter_scales(adapters, spelled["ip_adapter_scale"])

    def _step_cache(self, spelled: Table) -> StepCache | None:
        """Options alone apply to the cache below, and naming that cache again keeps its options."""
        below, keys = self._cache_keys, dict(spelled)
        backend = agreed(keys, "cache", "cache_backend")
        if backend is None:
            keys = below | keys
            backend = agreed(keys, "cache", "cache_backend")
        elif self._values.get("cache") and backend == self._values["cache"].backend:
            keys.setdefault("cache_config", below.get("cache_config"))
        self._cache_keys = keys
        cache = parse_cache(backend, keys.get("cache_config"))
        if cache is not None:
            check_options(cache)
        return cache
