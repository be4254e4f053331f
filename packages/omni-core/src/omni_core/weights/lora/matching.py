"""Finds the parameter for each tensor of a LoRA, or refuses the LoRA."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import nn

from omni_core.internals.torch_modules import unwrapped
from omni_core.plugin.errors import InputError, unknown
from omni_core.weights.lora.converters import LayerTargets, convert
from omni_core.weights.lora.edit import LoraTerm
from omni_core.weights.lora.files import LayerChange
from omni_core.weights.lora.keys import a_few
from omni_core.weights.lora.layout import ParameterLayout

Layouts = Mapping[str, ParameterLayout]

_DENOISERS = ("unet", "transformer", "transformer_2")
_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
# Each prefix, and the components that it may mean. The first that has the layer takes it. The
# denoiser's prefixes list none, since they mean the main component, whatever it is called.
_PREFIXES = {
    r"lora_(unet|transformer)_|lycoris_|(model\.)?diffusion_model\.|(unet|transformer)\.": (),
    r"lora_te1?_|text_encoders\.clip_[lh]\.(transformer\.)?|text_encoder\.": _ENCODERS[:1],
    r"lora_te2_|text_encoders\.clip_g\.(transformer\.)?|text_encoder_2\.": _ENCODERS[1:2],
    r"lora_te3_|text_encoders\.(\w+\.transformer\.)?": _ENCODERS[::-1],
}
_REMEDY = "Check that it was made for this model."


class MatchedTerm(NamedTuple):
    """A MatchedTerm is a term made of matrices, with the parameter to which it is added."""

    component: str
    parameter: str
    term: LoraTerm


def match_terms(
    changes: Sequence[LayerChange],
    chosen_component: str | None,
    components: Mapping[str, nn.Module],
    layouts: Layouts,
    pipeline_class: type | None,
) -> list[MatchedTerm]:
    """Returns a file's changes as terms of the model's parameters. Every one must have a place.

    The main component takes the denoiser's keys, and the keys that name no component. It is
    `chosen_component`, or else is guessed from the keys.
    """
    if chosen_component is not None and chosen_component not in layouts:
        raise unknown("component", chosen_component, layouts)
    layers = dict.fromkeys(change.layer for change in changes)
    main = chosen_component or _main_component(layers, layouts)
    places = {}
    for layer in layers:
        if place := _find_by_name(layer, main, layouts):
            places[layer] = place
    others = [change for change in changes if change.layer not in places]
    is_diffsynth = any(change.key.endswith(".default.weight") for change in changes)
    places |= _find_by_converter(others, main, components, layouts, pipeline_class, is_diffsynth)
    if unmatched := layers.keys() - places.keys():
        examples = a_few(change.key for change in changes if change.layer in unmatched)
        raise InputError(
            f"{len(unmatched)} of its {len(layers)} layers match no layer of the model, "
            f"with keys such as {examples}. {_REMEDY}"
        )

    matched = []
    layer_of_parameter: dict[tuple[str, str], str] = {}
    for change in changes:
        component, targets = places[change.layer]
        for name, rows in targets:
            first_layer = layer_of_parameter.setdefault((component, name), change.layer)
            if first_layer != change.layer:
                raise InputError(
                    f"{first_layer} and {change.layer} both mean {name}. Keep only one."
                )
            term = change.term
            if term.up.dim() > 0:
                term = term._replace(up=term.up[rows])
            parameter = name.removesuffix("weight") + "bias" if change.is_bias else name
            term = _as_matrices(term, change.key, parameter, layouts[component])
            matched.append(MatchedTerm(component, parameter, term))
    return matched


def _find_by_name(layer: str, main: str, layouts: Layouts) -> tuple[str, LayerTargets] | None:
    """Returns the component that has a layer under a name that we know, and its targets there."""
    possible_components, name = _split_component(layer, main, layouts)
    candidates = [(component, name) for component in possible_components]
    # What looked like a prefix may be none: a model may have a part called `transformer`.
    candidates.append((main, _without_peft_prefix(layer)))
    for component, name in candidates:
        layout = layouts[component]
        if parameters := layout.find(name):
            # The parameters of a fused layer take its rows in turn, and the last takes the rest.
            row_counts = [layout.parameters[parameter].shape[0] for parameter in parameters[:-1]]
            bounds = [0, *accumulate(row_counts), None]
            rows = [slice(start, end) for start, end in pairwise(bounds)]
            return component, list(zip(parameters, rows, strict=True))
    return None


def _find_by_converter(
    changes: Sequence[LayerChange],
    main: str,
    components: Mapping[str, nn.Module],
    layouts: Layouts,
    pipeline_class: type | None,
    is_diffsynth: bool,
) -> dict[str, tuple[str, LayerTargets]]:
    """Returns the places of the main component's layers that diffusers' converters know."""
    inner_names: dict[str, str] = {}
    sizes: dict[str, tuple[int, int]] = {}
    for change in changes:
        possible_components, name = _split_component(change.layer, main, layouts)
        up, down = change.term.up, change.term.down
        if possible_components != [main] or up.dim() == 0:
            continue
        inner_names[change.layer] = name
        columns = (up if down is None else down).shape[1:].numel()
        rows, _ = sizes.setdefault(name, (len(up), columns))
        if rows != len(up):
            raise InputError(f"The tensors of {change.layer} differ in rows. Save it again.")
    if not sizes:
        return {}
    model = unwrapped(components[main])
    targets = convert(sizes, model, layouts[main], pipeline_class, is_diffsynth)
    return {layer: (main, targets[name]) for layer, name in inner_names.items() if name in targets}


def _without_peft_prefix(layer: str) -> str:
    return layer.replace("base_model.model.", "")


def _main_component(layers: Collection[str], layouts: Layouts) -> str:
    """Returns the denoiser, unless the file names no component and fits another one better."""
    names = [_without_peft_prefix(layer) for layer in layers]
    unprefixed = [name for name in names if not any(re.match(p, name) for p in _PREFIXES)]
    match_counts = {
        component: sum(bool(layout.find(name)) for name in unprefixed)
        for component, layout in layouts.items()
    }
    most = max(match_counts.values(), default=0)
    best = [component for component, count in match_counts.items() if count == most]
    denoisers = [name for name in _DENOISERS if name in layouts]
    if denoisers and denoisers[0] in best:
        return denoisers[0]
    if len(best) == 1 or (best and most == 0):
        return best[0]
    raise InputError(f"It names no component. Set `component` to one of: {', '.join(best)}.")


def _split_component(layer: str, main: str, layouts: Layouts) -> tuple[list[str], str]:
    """Returns the components that may hold a layer, and its name inside them."""
    layer = _without_peft_prefix(layer)
    is_bare_model = len(layouts) == 1 and not main.islower()  # It goes by the name of its class.
    for prefix, encoders in _PREFIXES.items():
        if match := re.match(prefix, layer):
            name = layer[match.end() :]
            if is_bare_model or not encoders:
                return [main], name
            return [encoder for encoder in encoders if encoder in layouts], name
    head, _, rest = layer.partition(".")
    return ([head], rest) if head in layouts else ([main], layer)


def _as_matrices(term: LoraTerm, key: str, parameter: str, layout: ParameterLayout) -> LoraTerm:
    """Returns the term reshaped to have a row for each of the parameter's, if it fits that."""
    if parameter not in layout.parameters:
        raise InputError(f"{key} changes {parameter}, which the model lacks. {_REMEDY}")
    shape, is_transposed, obstacle = layout.parameters[parameter]
    if obstacle:
        raise InputError(f"{parameter} {obstacle}.")
    gain, up, down = term
    if down is not None and is_transposed:
        up, down = down.flatten(1).T, up.flatten(1).T
    term_shape = up.shape if down is None else (len(up), *down.shape[1:])
    # A linear layer stands in for a 1x1 convolution, and a kernel may come flattened.
    flattened = (*shape[:1], shape[1:].numel())
    has_same_sizes = _squeezed(term_shape) in (_squeezed(shape), _squeezed(flattened))
    has_same_rows = down is None or shape[:1] == (len(up),)
    if not (has_same_sizes and has_same_rows):
        raise InputError(
            f"{key} gives the shape {list(term_shape)}, but {parameter} has {list(shape)}. "
            f"{_REMEDY}"
        )
    up = up.reshape(shape[:1].numel(), -1)
    return LoraTerm(gain, up, None if down is None else down.flatten(1))


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size > 1]
