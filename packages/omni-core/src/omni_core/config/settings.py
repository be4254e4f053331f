"""Defines the typed view of the settings with which one model is loaded and run."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Self

from omni_core.config import layers
from omni_core.config.adapters import IpAdapter, TextualInversion
from omni_core.config.cache import StepCache
from omni_core.config.components import ComponentSources, compact_components
from omni_core.config.defaults import default_layers
from omni_core.config.layers import COMPOUND_SETTINGS, MODEL_NAMES, Layer, Precedence
from omni_core.config.lora import Lora
from omni_core.config.offload import Offload
from omni_core.config.quantization import Quantization
from omni_core.config.resolver import resolve_layers
from omni_core.config.sources import CORE, Source, SourceKind
from omni_core.config.table import Table
from omni_core.config.tiling import Tiling
from omni_core.config.values import Frozen
from omni_core.plugin import Default
from omni_core.plugin.errors import unknown

DTYPES = ("float32", "bfloat16", "float16")
_SIMPLE_SETTINGS = (
    "dtype",
    "graph_capture",
    "trust_remote_code",
    "allow_pickle",
    "revision",
    "variant",
)
SPELLINGS = (
    "platform",
    "attention",
    *MODEL_NAMES,
    *_SIMPLE_SETTINGS,
    *(key for spellings in COMPOUND_SETTINGS.values() for key in spellings),
)
"""The arguments that `resolve` takes."""

_FIELD_OF_SETTING = {
    **{name: name for name in ("platform", *MODEL_NAMES, *_SIMPLE_SETTINGS, *COMPOUND_SETTINGS)},
    "attention_backend": "attention",
}
_KEYS_OF_DEFAULTS = frozenset({*SPELLINGS, "attention_backend", "enforce_eager"})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings say how one model is loaded and run, and where each value came from."""

    platform: str | None = None
    dtype: str = "float32"
    attention: str | None = None
    """The name of the attention kernel that must be used."""
    graph_capture: bool = False
    trust_remote_code: bool = False
    allow_pickle: bool = False
    revision: str | None = None
    """A branch, tag or commit of the model's repository. None means its main branch."""
    variant: str | None = None
    """Which weight files to load, such as "fp16". None chooses by the dtype."""
    base_model: str | None = None
    """The pipeline from which a single-file checkpoint takes its configurations and tokenizers."""
    components: ComponentSources = field(default_factory=Frozen)
    """By name, the sources of the components that replace the checkpoint's or are added to it."""
    ip_adapter: tuple[IpAdapter, ...] = ()
    ip_adapter_encoder: str | None = None
    textual_inversion: tuple[TextualInversion, ...] = ()
    offload: Offload = field(default_factory=Offload)
    vae_tiling: Tiling = field(default_factory=Tiling)
    max_memory: int | None = None
    lora: tuple[Lora, ...] = ()
    cache: StepCache | None = None
    quantization: Quantization | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)
    """By field, where each value that is not the core's default came from."""

    def was_argument(self, name: str) -> bool:
        """Returns whether an argument or a deploy file asked for a setting."""
        return self.sources.get(name, CORE).is_stated

    def was_given(self, name: str) -> bool:
        """Returns whether an argument, a deploy file or a variable asked for a setting."""
        return self.sources.get(name, CORE).is_given

    @classmethod
    def from_resolved(cls, resolved: Table) -> Self:
        """Returns the settings in a table from `resolve_layers`. Other keys are passed over."""
        fields, sources = {}, {}
        for setting, source in resolved.only(_FIELD_OF_SETTING).sources.items():
            name = _FIELD_OF_SETTING[setting]
            fields[name] = resolved[setting]
            if source.kind is not SourceKind.CORE:
                sources[name] = source
        return cls(**fields, sources=Frozen(sources))

    @property
    def quantization_on_load(self) -> Quantization | None:
        """`quantization` without its files, which are quantized already."""
        return self.quantization and self.quantization.on_load

    @property
    def quantized_files(self) -> Mapping[str, str]:
        """The files that `quantization` names, by component."""
        return self.quantization.files if self.quantization else {}

    def to_keys(self, stage_keys: Collection[str]) -> Table:
        """Returns every setting except the platform as a deploy file's keys, with JSON values.

        `omni plan` shows these keys, and a `StageSpec` carries them.

        Args:
            stage_keys: The keys of the stage's kind, which say what compound settings it has.
        """
        values = Table()

        def put(setting: str, **keys: object) -> None:
            """Adds the keys that spell one setting, with that setting's source."""
            for key, value in keys.items():
                values.put(key, value, self.sources.get(setting, CORE))

        for name in _SIMPLE_SETTINGS:
            put(name, **{name: getattr(self, name)})
        put("attention", attention_backend=self.attention)
        if "quantization" in stage_keys:
            put("quantization", quantization=self.quantization and self.quantization.compact())
        if "lora" in stage_keys:
            put("lora", lora=[asdict(lora) for lora in self.lora])
        if "offload" not in stage_keys:  # Then it has no tiling or step cache either.
            return values
        put("offload", offload=self.offload.mode, diffusion_offload_config=self.offload.compact())
        if "vae" in self.offload.components:  # Only this switch can ask for that.
            put("offload", enable_cpu_offload=True)
        put("max_memory", max_memory=self.max_memory)
        put(
            "vae_tiling",
            vae_tiling=self.vae_tiling.compact(),
            vae_use_tiling=self.vae_tiling.tiles and self.was_argument("vae_tiling"),
            vae_use_slicing=self.vae_tiling.slices,
        )
        put("base_model", base_model=self.base_model)
        put("components", components=compact_components(self.components))
        put("ip_adapter", ip_adapter=[asdict(adapter) for adapter in self.ip_adapter])
        put("ip_adapter_encoder", ip_adapter_encoder=self.ip_adapter_encoder)
        put("textual_inversion", textual_inversion=[asdict(x) for x in self.textual_inversion])
        if self.cache is None:
            put("cache", cache_backend="none", cache_config={})
        else:
            put("cache", cache_backend=self.cache.backend, cache_config=dict(self.cache.options))
        return values

    @classmethod
    def from_keys(cls, values: Table) -> Self:
        """Returns the settings that `to_keys` wrote. Other keys are passed over."""
        keys: set[str] = {*SPELLINGS, "attention_backend"}
        keys.discard("vae_use_tiling")  # It only says whether `vae_tiling` was asked for.
        if values.get("enable_cpu_offload"):  # The other two cannot name the VAE.
            keys -= {"offload", "diffusion_offload_config"}
        written = values.only({key for key in keys if values.get(key) is not None})
        return cls.from_resolved(resolve_layers([Layer(written, Precedence.FILE)]))


def resolve(
    arguments: Mapping[str, object],
    defaults: Mapping[str, Default] | None = None,
    *,
    command_line: bool = False,
) -> Settings:
    """Returns the settings for a model that runs with no deploy file, as with `optimize`.

    Args:
        arguments: Any of `SPELLINGS`. They beat the environment, which beats the defaults.
        defaults: A backend's. Those for one kind of stage do not apply.
        command_line: Offload and tiling follow the free memory, unless they are set.
    """
    for name in arguments:
        if name not in SPELLINGS:
            raise unknown("setting", name, SPELLINGS)
    stack = [layers.COMMAND_LINE_DEFAULTS] if command_line else []
    stack += default_layers(defaults or {}, None, _KEYS_OF_DEFAULTS)
    stack += [layers.variable_layer(SPELLINGS), layers.argument_layer(arguments)]
    return Settings.from_resolved(resolve_layers(stack, plans_tiling=command_line))


def requested_platform(argument: object) -> str | None:
    """Returns the platform that an argument or the environment names, if either does.

    It is resolved alone and first, since its defaults are one of the layers.
    """
    stack = [layers.variable_layer(["platform"]), layers.argument_layer({"platform": argument})]
    return layers.flattened(stack).get("platform")
