"""Chooses which layers a `Quantization` covers. It reads no weights, so skeletons will do."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from omni_core.api import InputError
from omni_core.config.quantization import DEFAULT, Quantization, Scheme
from omni_core.internals.loading import float32_module_names
from omni_core.internals.torch_modules import has_forward_hooks, unwrapped
from omni_core.plugin.errors import unknown
from omni_core.weights.offload.structure import blocks_of, role_of
from omni_core.weights.quantized.layers import QuantizedLinear
from omni_core.weights.quantized.methods import format_for

_SMALLEST_SHARE = 0.01  # Of its block's largest layer. A smaller one would save next to nothing.
_ROUTER = re.compile(r"(^|[._])(router($|\.)|gate$)")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_RELOAD = "Load the model again, from float weights"


class ChosenLayer(NamedTuple):
    """A ChosenLayer is a float layer that is to be quantized, by its place in its component."""

    component: str
    model: nn.Module
    name: str
    method: str


class _Layer(NamedTuple):
    component: str
    name: str
    """Its path in its component."""
    path: str
    """Its path as the setting spells it, which in a pipeline starts with the component."""
    module: nn.Linear
    is_spared: bool


def choose_layers(
    quantization: Quantization | None, components: Mapping[str, nn.Module]
) -> list[ChosenLayer]:
    """Returns the layers that are yet to be quantized, or refuses the setting.

    Every part of the setting must match some layer, and none may contradict a layer that is
    quantized already. None asks for float weights throughout.
    """
    layers = [layer for name in components for layer in _linear_layers(name, components[name])]
    if quantization is None:
        for layer in layers:
            _refuse_change(layer, None)
        return []
    if quantization.files:
        raise InputError(
            "A file in `quantization` is for a text or diffusion stage that has yet to load its "
            "model. For `optimize`, load the file with `omni_core.load_quantized`."
        )
    quantization.check_methods()
    _check_names(quantization, components, layers)

    chosen: dict[nn.Module, ChosenLayer] = {}  # A pipeline may list one model twice.
    used_prefixes = set()
    for layer in layers:
        prefix = _winning_prefix(quantization, layer, components)
        if prefix is None:
            continue
        scheme = quantization.main or quantization.by_prefix[prefix]
        method = None if scheme is None or _is_ignored(layer, scheme) else scheme.method
        _refuse_change(layer, method)
        if method is None:
            continue
        if isinstance(layer.module, QuantizedLinear):
            used_prefixes.add(prefix)
        elif not layer.is_spared and format_for(method, layer.module.in_features):
            _refuse_foreign_changes(layer)
            used_prefixes.add(prefix)
            model = unwrapped(components[layer.component])
            chosen[layer.module] = ChosenLayer(layer.component, model, layer.name, method)
    _refuse_idle_prefixes(quantization, used_prefixes)
    return list(chosen.values())


def _linear_layers(component: str, module: nn.Module) -> Iterator[_Layer]:
    """Yields a component's linear layers, and says which of them must keep their precision."""
    model = unwrapped(module)
    candidates = set(_large_layers_in_blocks(model))
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    float32_names = float32_module_names(model)
    for name, layer in model.named_modules(remove_duplicate=False):
        if not name or not isinstance(layer, nn.Linear):
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        is_spared = (
            layer not in candidates
            or type(layer) is not nn.Linear  # A subclass has a forward of its own.
            or type(layer.weight) is not nn.Parameter
            or not layer.weight.is_floating_point()
            or uses[layer.weight] > 1
            or _reads_childrens_weights(parent)
            or name.endswith(".dt_proj")  # A state-space mixer multiplies by its weight itself.
            or any(_has_run(name, kept) for kept in float32_names)
            or (bool(_ROUTER.search(name)) and layer.out_features < layer.in_features)
        )
        path = name if _stands_alone(component, module) else f"{component}.{name}"
        yield _Layer(component, name, path, layer, is_spared)


def _large_layers_in_blocks(model: nn.Module) -> Iterator[nn.Linear]:
    """Leaves out embedders, final projections and heads, which lie outside the repeated blocks.

    A module with no `config` is no whole model of a library, so it counts as one block.
    """
    for block in blocks_of(model) if hasattr(model, "config") else [model]:
        linear_layers = (layer for layer in block.modules() if isinstance(layer, nn.Linear))
        sizes = {layer: layer.in_features * layer.out_features for layer in linear_layers}
        smallest = _SMALLEST_SHARE * max(sizes.values(), default=0)
        yield from (layer for layer, size in sizes.items() if size > smallest)


def _reads_childrens_weights(module: nn.Module) -> bool:
    """Returns whether it is one of torch's own layers, whose fast paths bypass their children."""
    return type(module).__module__.startswith("torch.") and type(module) not in (
        nn.Module,
        *_CONTAINERS,
    )


def _stands_alone(name: str, component: nn.Module) -> bool:
    """Returns whether it is in no pipeline, in which case it goes by the name of its class."""
    return name == type(component).__name__


def _winning_prefix(
    quantization: Quantization, layer: _Layer, components: Mapping[str, nn.Module]
) -> str | None:
    """Returns the prefix that decides for a layer, or None. A bare scheme's is `DEFAULT`."""
    matching = [prefix for prefix in quantization.by_prefix if _starts_with(layer.path, prefix)]
    if matching:
        return max(matching, key=len)
    if quantization.main is not None:
        roles = ["dit"]
    elif DEFAULT in quantization.by_prefix:
        roles = ["dit", "text_encoder"]
    else:
        return None
    component = components[layer.component]
    is_covered = role_of(layer.component, component) in roles
    return DEFAULT if is_covered or _stands_alone(layer.component, component) else None


def _starts_with(path: str, prefix: str) -> bool:
    """Compares whole names, except that "transformer" covers "transformer_2" too."""
    patterns = [prefix, f"{prefix}.*"] if "." in prefix else [prefix, f"{prefix}[._]*"]
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def _has_run(path: str, run: str) -> bool:
    """Returns whether some neighbouring names of a path are these, as "attn.to_q" or "ff"."""
    return fnmatchcase(f".{path}.", f"*.{run}.*")


def _is_ignored(layer: _Layer, scheme: Scheme) -> bool:
    return any(_has_run(layer.path, ignored) for ignored in scheme.ignored_layers)


def _check_names(
    quantization: Quantization, components: Mapping[str, nn.Module], layers: list[_Layer]
) -> None:
    """Refuses a prefix or an ignored layer that matches nothing, since it is likely misspelt."""
    paths = [layer.path for layer in layers]
    paths += [name for name in components if not _stands_alone(name, components[name])]
    for prefix in quantization.by_prefix:
        if prefix != DEFAULT and not any(_starts_with(path, prefix) for path in paths):
            depth = prefix.count(".") + 1
            choices = _distinct(_starred(".".join(path.split(".")[:depth])) for path in paths)
            raise unknown("component or layer in `quantization`:", prefix, [*choices, DEFAULT])
    for scheme in quantization.schemes:
        for ignored in scheme.ignored_layers:
            if not any(_has_run(layer.path, ignored) for layer in layers):
                names = (_starred(layer.name) for layer in layers if not layer.is_spared)
                raise unknown("layer in `ignored_layers`:", ignored, _distinct(names))


def _starred(path: str) -> str:
    """Returns the pattern for the same layer in every block."""
    return re.sub(r"\.\d+\b", ".*", path)


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _refuse_change(layer: _Layer, method: str | None) -> None:
    """Refuses to make a quantized layer anything else, since its float weights are gone."""
    if not isinstance(layer.module, QuantizedLinear):
        return
    wanted = format_for(method, layer.module.in_features) if method else None
    if wanted is None or wanted.name != layer.module.format_name:
        raise InputError(
            f"{layer.path} is already quantized, as {layer.module.format_name}, so it cannot be "
            f"{method or 'unquantized'}. {_RELOAD}, or leave `quantization` out."
        )


def _refuse_foreign_changes(layer: _Layer) -> None:
    """Refuses a layer that would lose, by being replaced, what someone else has added to it."""
    if layer.name.endswith(".base_layer"):
        raise InputError(
            f"{layer.path} is wrapped by PEFT, so it cannot be quantized. Call "
            "unload_lora_weights() or unload() first, and give the LoRA as `lora`."
        )
    if has_forward_hooks(layer.module):
        raise InputError(
            f"{layer.path} has a hook, which quantizing it would lose. Add the hook afterwards, or "
            "list the layer in `ignored_layers`."
        )


def _refuse_idle_prefixes(quantization: Quantization, used_prefixes: set[str]) -> None:
    """Refuses a scheme that would quantize nothing. Others may leave `default` nothing to do."""
    named = [prefix for prefix, scheme in quantization.by_prefix.items() if scheme]
    idle = [prefix for prefix in named if prefix not in used_prefixes and prefix != DEFAULT]
    if idle or not used_prefixes:
        where = repr(idle[0]) if idle else "this model"
        raise InputError(
            f"`quantization` finds no layer to quantize in {where}. It takes the plain float "
            "nn.Linear layers of a model's blocks, and int4 only those whose inputs are a multiple "
            "of 32. Leave it out."
        )
