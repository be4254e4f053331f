"""Finds the parameter for each tensor of a LoRA, or refuses the LoRA."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor, nn

from omni_core.internals.torch_modules import unwrapped
from omni_core.plugin.errors import InputError, unknown
from omni_core.weights.lora.converters import LayerTargets, convert
from omni_core.weights.lora.files import LayerChange
from omni_core.weights.lora.formats import lora_formats
from omni_core.weights.lora.keys import a_few
from omni_core.weights.lora.layout import ParameterLayout
from omni_core.weights.lora.terms import LoraTerm, Magnitude, ProductTerm, Term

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
    layer: str
    """The file's name for the layer."""
    term: Term
    magnitude: Magnitude | None


def match_terms(
    changes: Sequence[LayerChange],
    chosen_component: str | None,
    components: Mapping[str, nn.Module],
    layouts: Layouts,
    pipeline_class: type | None,
) -> tuple[list[MatchedTerm], list[str]]:
    """Returns a file's changes as terms of the model's parameters, and notes on those left out.

    Every change must have a place, unless a family says that only some of its models have one.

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
    unmatched = layers.keys() - places.keys()
    notes = []
    for description, absent in _optional_layers(unmatched, main, layouts).items():
        if places:  # Otherwise nothing of the file would be left.
            unmatched -= absent
            notes.append(_note_on_absent(absent, description))
    if unmatched:
        examples = a_few(change.key for change in changes if change.layer in unmatched)
        raise InputError(
            f"{len(unmatched)} of its {len(layers)} layers match no layer of the model, "
            f"with keys such as {examples}. {_REMEDY}"
        )

    matched = []
    layer_of_parameter: dict[tuple[str, str], str] = {}
    for change in changes:
        if change.layer not in places:
            continue
        component, targets = places[change.layer]
        for name, rows in targets:
            first_layer = layer_of_parameter.setdefault((component, name), change.layer)
            if first_layer != change.layer:
                raise InputError(
                    f"{first_layer} and {change.layer} both mean {name}. Keep only one."
                )
            term = change.term.take(rows, dim=0) if change.term.shape else change.term
            parameter = name.removesuffix("weight") + "bias" if change.is_bias else name
            term = _as_matrices(term, change.key, parameter, layouts[component])
            magnitude = _fitted_magnitude(change, rows, parameter, layouts[component])
            matched.append(MatchedTerm(component, parameter, change.layer, term, magnitude))
    return matched, notes


def _optional_layers(layers: Collection[str], main: str, layouts: Layouts) -> dict[str, set[str]]:
    """Returns those of the layers that a model may lack, by their family's description of them."""
    optional: dict[str, set[str]] = {}
    for lora_format in lora_formats():
        for pattern, description in lora_format.optional_layers.items():
            for layer in layers:
                _, name = _split_component(layer, main, layouts)
                if re.fullmatch(pattern, name.replace(".", "_")):
                    optional.setdefault(description, set()).add(layer)
    return optional


def _note_on_absent(layers: Collection[str], description: str) -> str:
    kinds = sorted({re.sub(r"(?<=blocks[._])\d+", "N", layer) for layer in layers})
    return f"{len(layers)} layers that this model lacks, {description}: {', '.join(kinds):.1000}"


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
        shape = change.term.shape
        if possible_components != [main] or not shape:
            continue
        inner_names[change.layer] = name
        rows, _ = sizes.setdefault(name, (shape[0], math.prod(shape[1:])))
        if rows != shape[0]:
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


def _as_matrices(term: Term, key: str, parameter: str, layout: ParameterLayout) -> Term:
    """Returns the term reshaped to have a row for each of the parameter's, if it fits that."""
    if parameter not in layout.parameters:
        raise InputError(f"{key} changes {parameter}, which the model lacks. {_REMEDY}")
    shape, is_transposed, obstacle = layout.parameters[parameter]
    if obstacle:
        raise InputError(f"{parameter} {obstacle}.")
    flattened = (*shape[:1], shape[1:].numel())
    if isinstance(term, ProductTerm):
        if is_transposed:
            raise InputError(f"{parameter} is stored transposed, so it takes no LoHa or LoKr.")
        if term.shape != flattened:
            raise _wrong_shape(key, term.shape, parameter, shape)
        return term
    gain, up, down = term
    if down is not None and is_transposed:
        up, down = down.flatten(1).T, up.flatten(1).T
    term_shape = up.shape if down is None else (len(up), *down.shape[1:])
    # A linear layer stands in for a 1x1 convolution, and a kernel may come flattened.
    has_same_sizes = _squeezed(term_shape) in (_squeezed(shape), _squeezed(flattened))
    has_same_rows = down is None or shape[:1] == (len(up),)
    if not (has_same_sizes and has_same_rows):
        raise _wrong_shape(key, term_shape, parameter, shape)
    up = up.reshape(shape[:1].numel(), -1)
    return LoraTerm(gain, up, None if down is None else down.flatten(1))


def _fitted_magnitude(
    change: LayerChange, rows: Tensor | slice, parameter: str, layout: ParameterLayout
) -> Magnitude | None:
    """Returns a parameter's share of a DoRA's norms, which must be one for each output or input."""
    if change.magnitude is None:
        return None
    norms, dim, blends = change.magnitude
    shape, is_transposed, _ = layout.parameters[parameter]
    outputs = change.term.shape[0]
    inputs = shape[0] if is_transposed else shape[1:2].numel()
    # diffusers exports a convolution's norms by output in the shape of kohya's norms by input.
    if blends and len(norms) == outputs != inputs:
        dim = 0
    if len(norms) != (inputs if dim else outputs):
        raise InputError(
            f"{change.layer} has {len(norms)} DoRA magnitudes, but {outputs} outputs and {inputs} "
            "inputs. Save it again."
        )
    return Magnitude(norms if dim else norms[rows], 1 - dim if is_transposed else dim, blends)


def _wrong_shape(
    key: str, term_shape: Sequence[int], parameter: str, shape: Sequence[int]
) -> InputError:
    return InputError(
        f"{key} gives the shape {list(term_shape)}, but {parameter} has {list(shape)}. {_REMEDY}"
    )


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size > 1]
