"""Finds the parameter for each tensor of an adapter, or refuses the adapter."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise

from torch import nn

from omni_core.plugin.errors import InputError, unknown
from omni_core.weights.lora.converters import Route, convert
from omni_core.weights.lora.edit import Term
from omni_core.weights.lora.files import Change
from omni_core.weights.lora.keys import some
from omni_core.weights.lora.layout import Layout

Placed = list[tuple[str, str, Term]]  # Component, parameter, and a term made of matrices.
_DENOISERS = ("unet", "transformer", "transformer_2")
_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
# Each prefix, and the components that it may mean. The first that has the layer takes it.
_PREFIXES = {
    r"lora_(unet|transformer)_|lycoris_|(model\.)?diffusion_model\.|(unet|transformer)\.": (),
    r"lora_te1?_|text_encoders\.clip_[lh]\.(transformer\.)?|text_encoder\.": _ENCODERS[:1],
    r"lora_te2_|text_encoders\.clip_g\.(transformer\.)?|text_encoder_2\.": _ENCODERS[1:2],
    r"lora_te3_|text_encoders\.(\w+\.transformer\.)?": _ENCODERS[::-1],
}
_REMEDY = "Check that it was made for this model."


def place(
    changes: Sequence[Change],
    chosen: str | None,
    components: Mapping[str, nn.Module],
    layouts: Mapping[str, Layout],
    converter: type | None,
) -> Placed:
    if chosen is not None and chosen not in layouts:
        raise unknown("component", chosen, layouts)
    main = chosen or _main({change.layer for change in changes}, layouts)
    routes: dict[str, tuple[str, Route]] = {}
    foreign: dict[str, str] = {}
    sizes: dict[str, tuple[int, int]] = {}
    for _, layer, _, (_, up, down) in changes:
        homes, rest = _address(layer, main, layouts)
        # A model may have a part of its own that is called `transformer`.
        for home, name in [*((home, rest) for home in homes), (main, _unwrap(layer))]:
            if names := layouts[home].find(name):
                ends = [0, *accumulate(layouts[home].slots[name].shape[0] for name in names[:-1])]
                spans = [slice(*span) for span in pairwise([*ends, None])]
                routes[layer] = home, list(zip(names, spans, strict=True))
                break
        else:
            if homes == [main] and up.dim():
                foreign[layer] = rest
                size = len(up), (up if down is None else down).shape[1:].numel()
                if sizes.setdefault(rest, size)[0] != len(up):
                    raise InputError(f"The tensors of {layer} differ in rows. Save it again.")
    if sizes:
        model = getattr(components[main], "_orig_mod", components[main])
        named = any(change.key.endswith(".default.weight") for change in changes)
        known = convert(sizes, model, layouts[main], converter, named)
        routes |= {layer: (main, known[rest]) for layer, rest in foreign.items() if rest in known}
    if lost := {change.layer for change in changes} - routes.keys():
        raise InputError(
            f"{len(lost)} of its {len(lost) + len(routes)} layers match no layer of the model, "
            f"with keys such as {some(c.key for c in changes if c.layer in lost)}. {_REMEDY}"
        )
    placed: Placed = []
    sources: dict[tuple[str, str], str] = {}
    for change in changes:
        home, route = routes[change.layer]
        for name, rows in route:
            if (other := sources.setdefault((home, name), change.layer)) != change.layer:
                raise InputError(f"{other} and {change.layer} both mean {name}. Keep only one.")
            up = change.term.up[rows] if change.term.up.dim() else change.term.up
            placed.append((home, *_fit(change, change.term._replace(up=up), name, layouts[home])))
    return placed


def _unwrap(layer: str) -> str:
    return layer.replace("base_model.model.", "")


def _main(layers: Collection[str], layouts: Mapping[str, Layout]) -> str:
    """The denoiser, unless the file names no component and fits another one better."""
    denoiser = next((name for name in _DENOISERS if name in layouts), None)
    bare = [name for name in map(_unwrap, layers) if not any(re.match(p, name) for p in _PREFIXES)]
    fits = {home: sum(bool(layout.find(name)) for name in bare) for home, layout in layouts.items()}
    best = [home for home in fits if fits[home] == max(fits.values())]
    if denoiser in best:
        return str(denoiser)
    if len(best) == 1 or (best and not fits[best[0]]):
        return best[0]
    raise InputError(f"It names no component. Set `component` to one of: {', '.join(best)}.")


def _address(layer: str, main: str, layouts: Mapping[str, Layout]) -> tuple[list[str], str]:
    """The components that may hold a layer, and its name there."""
    layer = _unwrap(layer)
    head, _, rest = layer.partition(".")
    lone_model = len(layouts) == 1 and not main.islower()  # It goes by the name of its class.
    for prefix, homes in _PREFIXES.items():
        if match := re.match(prefix, layer):
            present = [home for home in homes if home in layouts]
            return (present if homes and not lone_model else [main]), layer[match.end() :]
    return ([head], rest) if head in layouts else ([main], layer)


def _fit(change: Change, term: Term, name: str, layout: Layout) -> tuple[str, Term]:
    name = name.removesuffix("weight") + "bias" if change.bias else name
    if name not in layout.slots:
        raise InputError(f"{change.key} changes {name}, which the model lacks. {_REMEDY}")
    shape, transposed, obstacle = layout.slots[name]
    if obstacle:
        raise InputError(f"{name} {obstacle}.")
    gain, up, down = term
    if down is not None and transposed:
        up, down = down.flatten(1).T, up.flatten(1).T
    given = up.shape if down is None else (len(up), *down.shape[1:])
    # A linear layer stands in for a 1x1 convolution, and a kernel may come flattened.
    forms = [shape, (*shape[:1], shape[1:].numel())]
    if [n for n in given if n > 1] not in [[n for n in form if n > 1] for form in forms] or (
        down is not None and shape[:1] != (len(up),)
    ):
        raise InputError(
            f"{change.key} gives the shape {list(given)}, but {name} has {list(shape)}. {_REMEDY}"
        )
    up = up.reshape(shape[:1].numel(), -1)
    return name, Term(gain, up, None if down is None else down.flatten(1))
