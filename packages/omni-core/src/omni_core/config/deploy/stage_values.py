"""Resolves the keys of one stage, and applies the rules of its kind, engine and platform."""

from collections.abc import Collection
from dataclasses import replace

from omni_core.config import keys, parallel
from omni_core.config.defaults import default_layers
from omni_core.config.deploy.resolved import uses_omni_kernels
from omni_core.config.family_spellings import with_family_spellings
from omni_core.config.family_values import resolve_family_keys
from omni_core.config.layers import (
    COMMAND_LINE_DEFAULTS,
    COMPOUND_SETTINGS,
    Layer,
    Precedence,
    flattened,
    variable_layer,
)
from omni_core.config.quantization import METHODS
from omni_core.config.resolver import SETTING_OF_KEY, resolve_layers
from omni_core.config.settings import Settings
from omni_core.config.sources import CORE, SourceKind, implied
from omni_core.config.table import Table, located, plain
from omni_core.config.validation import near_miss
from omni_core.options.checks import clean_options
from omni_core.plugin import Backend, Host
from omni_core.plugin.discovery import REFERENCE_NAME, known_backends

_OPTIONS = "default_sampling_params"
_NESTED_OPTIONS = "extra_args"
_ONE_TOKEN_OPTIONS = ("max_tokens", "temperature", "detokenize")
_OPTION_LIKENESS = 0.85
_VLLM_QUANTIZATION = "quantization_config"
_TOLERATED_ON_ANY_KIND = keys.VLLM_ARGUMENTS.union(keys.UnreadKeys.names())
"""vLLM-Omni's files carry these keys on stages of any kind."""


class StageValues:
    """StageValues resolves every key of one stage, from the layers that the user gave it."""

    def __init__(
        self,
        identity: Table,
        user_layers: list[Layer],
        backend: Backend,
        *,
        keys_in_use: Collection[str],
        command_line: bool,
    ) -> None:
        """Resolves the stage.

        Args:
            identity: Its `kind` and `model`. The table's own source is where the stage is declared.
            keys_in_use: The keys that apply to some stage of the deployment.
        """
        self._kind: str | None = identity.get("kind")
        self._backend = backend
        self._keys = keys.keys_of(self._kind)
        self.not_applying: list[str] = []
        """The keys that the user gave, and that its engine has no use for. Some may repeat."""
        user_layers = [self._with_own_quantization(layer, keys_in_use) for layer in user_layers]
        if self._kind == "text" and "offload" in keys_in_use:  # Then there is a diffusion stage.
            # A LoRA fits only one model.
            user_layers = _without_shared(user_layers, COMPOUND_SETTINGS["lora"])
        if self._kind == "embed" and "engine" in keys_in_use:  # Then there is a text stage.
            # A chat's context is far past most encoders', and would change where a text is cut.
            user_layers = _without_shared(user_layers, ["max_model_len"])
        for layer in user_layers:
            self._note_foreign_keys(layer, keys_in_use)

        plans_memory = command_line and self._kind == "diffusion"
        layers = self._with_defaults_and_variables(user_layers, plans_memory)
        layers = with_family_spellings(layers, self._kind)
        if self._kind == "diffusion":
            layers = [_with_flat_options(layer) for layer in layers]
        core_keys = keys.core_keys_of(self._kind)
        self._resolved = resolve_layers(
            [layer.only(core_keys) for layer in layers],
            plans_tiling=plans_memory,
            degree_keys=self._degree_keys(),
        )
        self.values = self._core_defaults().merged(identity)
        """Every key that applies to its kind, with a value that JSON can hold."""
        for key in self.values.keys() & self._resolved.keys() - {"kind", "model"}:
            self.values.put(key, plain(self._resolved[key]), self._resolved.sources[key])

        self._add_settings()
        self._add_engine_arguments()
        self._drop_one_token_options()
        self._check_sampling_options()
        self._apply_kind_rules()
        self._add_family_keys(layers, identity)

    def _with_own_quantization(self, layer: Layer, keys_in_use: Collection[str]) -> Layer:
        """Sorts out the two spellings of quantization that may be meant for vLLM instead."""
        values = layer.values
        if self._kind == "diffusion" and values.get(_VLLM_QUANTIZATION) is not None:
            # On a diffusion stage, it is vLLM-Omni's name for the whole setting.
            respelled = values.without([_VLLM_QUANTIZATION])
            source = values.sources[_VLLM_QUANTIZATION]
            if "diffusion_quantization_config" in values:
                raise source.refusal(
                    f"Give only one of `{_VLLM_QUANTIZATION}` and `diffusion_quantization_config`."
                )
            respelled.put("diffusion_quantization_config", values[_VLLM_QUANTIZATION], source)
            return replace(layer, values=respelled)
        is_shared_with_text = layer.is_for_all_stages and "engine" in keys_in_use
        method = values.get("quantization")
        is_vllms = isinstance(method, str) and "{" not in method and method not in METHODS
        has_only_our_methods = self._kind in ("transcribe", "embed")
        if has_only_our_methods and is_shared_with_text and is_vllms and method != "none":
            self.not_applying.append("quantization")  # The text stage takes it, or refuses it.
            return layer.only(values.keys() - {"quantization"})
        return layer

    def _note_foreign_keys(self, layer: Layer, keys_in_use: Collection[str]) -> None:
        """Refuses the keys of other kinds, or lists them as not applying if they are vLLM's."""
        is_argument = layer.precedence is Precedence.ARGUMENT
        for key, source in layer.values.without(self._keys).sources.items():
            if layer.is_for_all_stages and key in keys_in_use:
                continue
            if key in _TOLERATED_ON_ANY_KIND and not is_argument:
                self.not_applying.append(key)
                continue
            kinds = [kind for kind in keys.kinds_with_models() if key in keys.keys_of(kind)]
            use = f"is for {' and '.join(kinds)} stages" if kinds else "is read by no kind of stage"
            here = "there is none here" if is_argument else f"this is a {self._kind} stage"
            raise source.refusal(f"`{key}` {use}, and {here}. Remove it.")

    def _with_defaults_and_variables(self, layers: list[Layer], plans_memory: bool) -> list[Layer]:
        # Most variables are for diffusion stages, and a stage of no kind may not be one.
        variables = self._keys if self._kind else keys.core_keys_of("text")
        above_variables = [layer for layer in layers if layer.precedence > Precedence.VARIABLE]
        if "enforce_eager" in flattened(above_variables):
            variables -= {"graph_capture"}  # False sets nothing, but still beats the variable.
        return [
            *([COMMAND_LINE_DEFAULTS] if plans_memory else []),
            *default_layers(self._backend.defaults, self._kind, self._keys),
            *layers,
            variable_layer(variables),
        ]

    def _degree_keys(self) -> set[str]:
        """Returns the keys that join `parallel_config`. Other kinds read two of them."""
        degrees = set(parallel.PARALLEL_KEYS)
        if self._kind == "diffusion":
            return degrees
        return degrees - {"tensor_parallel_size", "pipeline_parallel_size"}

    def _core_defaults(self) -> Table:
        """Returns the defaults of the keys that need no translation, the common ones first."""
        translated = {*SETTING_OF_KEY, *self._degree_keys(), "pipeline_parallel_size"}
        values = Table()
        for key in dict.fromkeys([*keys.CommonKeys.names(), *keys.StageKeys.names()]):
            if key in keys.core_keys_of(self._kind) and key not in translated:
                values.put(key, keys.default_of(key), CORE)
        if self._kind == "text":
            engine, reason = _default_engine(self._backend)
            values.put("engine", engine, implied(reason))
        return values

    def _add_settings(self) -> None:
        """Adds the keys that `Settings` holds, in their canonical spellings."""
        resolved = self._resolved
        if "attention_backend" in resolved and uses_omni_kernels(self.values):
            has_one_kernel = self.values.get("engine") == "embedded"
            if has_one_kernel and not resolved.sources["attention_backend"].is_given:
                resolved.discard("attention_backend")
            else:
                resolved["attention_backend"] = self._attention_kernel()
        settings = Settings.from_resolved(resolved).to_keys(keys.core_keys_of(self._kind))
        settings.put("enforce_eager", None, CORE)
        self.values = self.values.merged(settings).merged(resolved.only(["enforce_eager"]))

    def _attention_kernel(self) -> str:
        """Returns the kernel for `attention_backend`. vLLM-Omni's names are those in capitals."""
        name: str = self._resolved["attention_backend"]
        platform = self._backend.name
        kernels = {"TORCH_SDPA": REFERENCE_NAME}
        kernels |= known_backends().get(platform, {}).get("attention", {})
        if name.upper() in kernels:
            return kernels[name.upper()]
        is_another_platforms = any(
            name.upper() in known.get("attention", ()) for known in known_backends().values()
        )
        if name.isupper() or is_another_platforms:
            raise self._resolved.sources["attention_backend"].refusal(
                f"The attention backend {name} has no kernel on {platform}. Choose "
                f"{', '.join(kernels)} or a kernel's own name, or leave it out."
            )
        return name

    def _add_engine_arguments(self) -> None:
        """Gathers the keys that only vLLM reads into `engine_args`."""
        engine = self.values.get("engine")
        arguments = self._resolved.only(keys.ONLY_FOR_VLLM)
        if self._kind in keys.KINDS:  # Another package's kind reads its `engine_extras` itself.
            extras = self._resolved.get("engine_extras", Table())
            for_vllm = keys.ONLY_FOR_VLLM | {"mm_processor_kwargs"}  # It is a stage's key too.
            forwarded = extras.only(for_vllm if engine == "vllm" else ())
            self._note_unused(extras.without(forwarded), prefix="engine_extras.")
            arguments = forwarded.merged(arguments)
        if engine == "embedded":
            self._note_unused(arguments)
            arguments = Table()
        if "engine" not in self.values:  # Only a stage that may be text has `engine_args`.
            return
        source = CORE
        if arguments:
            listed = "; ".join(f"{key}: {source}" for key, source in arguments.sources.items())
            source = next(reversed(arguments.sources.values())).reworded(listed)
        self.values.put("engine_args", plain(arguments), source)

    def _drop_one_token_options(self) -> None:
        """vLLM-Omni runs an encoder as a language model whose one token nothing reads."""
        options = self._resolved.get(_OPTIONS, Table())
        if self._kind != "diffusion" or options.get("max_tokens") != 1:
            return
        self._note_unused(options.only(_ONE_TOKEN_OPTIONS), prefix=f"{_OPTIONS}.")
        options = options.without(_ONE_TOKEN_OPTIONS)
        self._resolved[_OPTIONS] = options
        self.values[_OPTIONS] = plain(options)

    def _check_sampling_options(self) -> None:
        """Refuses near misses. Only the running stage knows every option that its model has."""
        if self._kind is not None and self._kind not in keys.KINDS:
            return
        for name, source in self._resolved.get(_OPTIONS, Table()).sources.items():
            nearest = near_miss(name, keys.COMMON_OPTIONS, _OPTION_LIKENESS)
            # A name such as guidance_scale_2 extends a common one, and does not misspell it.
            if nearest and f"_{nearest}" not in name and f"{nearest}_" not in name:
                raise source.refusal(f"Unknown option {name!r}. Did you mean {nearest!r}?")
        if self._kind == "diffusion":
            with located(self.values.sources[_OPTIONS]):
                self.values[_OPTIONS] = clean_options(self.values[_OPTIONS])

    def _apply_kind_rules(self) -> None:
        rules, resolved = keys.rules_of(self._kind), self._resolved
        for key in rules.always_off:
            was_turned_off = resolved.get(key) is False and resolved.sources[key].is_given
            if not was_turned_off:
                self._note_unused(resolved.only([key]))
                self.values.put(key, False, implied(f"always, for a {self._kind}"))
        if rules.only_options is not None:
            options = resolved.get(_OPTIONS, Table())
            self._note_unused(options.without(rules.only_options), prefix=f"{_OPTIONS}.")
            self.values[_OPTIONS] = plain(options.only(rules.only_options))
        share = "gpu_memory_utilization"
        if share in resolved and self._kind is not None and self._backend.device_type == "cpu":
            self._note_unused(resolved.only([share]))
            self.values.put(share, None, CORE)

    def _add_family_keys(self, layers: list[Layer], identity: Table) -> None:
        family_keys = keys.family_keys(self._kind)
        written = flattened(layer.only(family_keys) for layer in layers)
        written.source = identity.source
        values = resolve_family_keys(self._kind, written)
        # A family may also declare one of the core's keys, to narrow it. The core's value stands.
        self.values = self.values.merged(values.without(self.values))

    def _note_unused(self, values: Table, prefix: str = "") -> None:
        """Lists keys as not applying, unless they are only a backend's defaults."""
        for key, source in values.sources.items():
            if source.kind is not SourceKind.PLATFORM:
                self.not_applying.append(f"{prefix}{key}")


def _without_shared(layers: list[Layer], names: Collection[str]) -> list[Layer]:
    """Leaves these keys to the other stages, where they are given for all stages."""
    return [
        layer.only(layer.values.keys() - set(names)) if layer.is_for_all_stages else layer
        for layer in layers
    ]


def _with_flat_options(layer: Layer) -> Layer:
    """Unnests `extra_args`, in which vLLM-Omni keeps the options that only some models have."""
    options = layer.values.get(_OPTIONS)
    if not options or _NESTED_OPTIONS not in options:
        return layer
    nested = options[_NESTED_OPTIONS]
    if nested is None:
        nested = Table()
    if not isinstance(nested, Table):
        problem = f"`{_NESTED_OPTIONS}` must be a mapping, such as {{flow_shift: 6}}."
        raise options.sources[_NESTED_OPTIONS].refusal(problem)
    for name, value in nested.items():
        if options.get(name, value) != value:
            problem = f"`{name}` is given twice, with different values. Give it once."
            raise nested.sources[name].refusal(problem)
    values = layer.values.only(layer.values)
    values[_OPTIONS] = options.without([_NESTED_OPTIONS]).merged(nested)
    return replace(layer, values=values)


def _default_engine(backend: Backend) -> tuple[str, str]:
    """Returns the engine of a text stage that names none, and the reason for it."""
    if backend.device_type == "cpu":
        return "embedded", "the default on a CPU; `omni-core[vllm]` is for accelerators"
    if Host().version("vllm"):
        return "vllm", "the default on an accelerator, as `omni-core[vllm]` is installed"
    return "embedded", "the default without vLLM; `omni-core[vllm]` is better on an accelerator"
