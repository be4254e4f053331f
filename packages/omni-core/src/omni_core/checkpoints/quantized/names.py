"""Gives a file's tensors the names that a stock model has for them, by its library's own rules."""

import re
from collections.abc import Callable, Mapping
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor

from omni_core.checkpoints.quantized.stored import StoredTensor
from omni_core.internals import loading

DENOISER_PREFIX = "model.diffusion_model."
"""A file that holds a whole pipeline has the denoiser under this name. Many others keep it too."""
_COMPUTED = re.compile(r"(rotary_emb\.inv_freq|\.position_ids)$")
# A matrix's stand-in has this many columns, and each row starts at a multiple of the stride.
_MARKER_COLUMNS, _MARKER_STRIDE = 2, 7
_MARKER_DTYPE = torch.complex128  # No tensor of a file has it.


class ConversionError(Exception):
    """diffusers' converter cannot make the model's tensors of these. The message says why."""


def without_prefix(name: str) -> str:
    """Returns a name as it is within the denoiser."""
    return name.removeprefix(DENOISER_PREFIX)


def transformers_names(model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Renames tensors as `from_pretrained` would, and leaves out those of another head."""
    rename = loading.transformers_renamer(model)
    ignored = loading.ignored_tensor_patterns(model)
    parts = {name.partition(".")[0] for name in model.state_dict()}
    renamed = {}
    for name in sorted(tensors):
        own_name = rename(name)
        is_unused = _COMPUTED.search(name) or any(re.search(each, name) for each in ignored)
        # Another model's layer past the end of ours keeps its prefix, and must still be refused.
        part = own_name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
        if not is_unused and (part in parts or own_name.partition(".")[0] in parts):
            renamed[own_name] = tensors[name]
    return renamed


def diffusers_names(model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Converts tensors from their makers' names, unless they have diffusers' own already.

    Raises:
        ConversionError: They have neither.
    """
    tensors = {without_prefix(name): stored for name, stored in tensors.items()}
    targets = model.state_dict()
    convert = loading.single_file_converter(model)
    if convert is not None and not tensors.keys() >= targets.keys():
        tensors = _best_conversion(convert, tensors, targets)
    ignored = loading.ignored_tensor_patterns(model)
    return {
        name: _with_shape_of(targets.get(name), stored)
        for name, stored in tensors.items()
        if name in targets or not any(re.search(pattern, name) for pattern in ignored)
    }


def _best_conversion(
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    tensors: dict[str, StoredTensor],
    targets: Mapping[str, Tensor],
) -> dict[str, StoredTensor]:
    """Returns the first conversion that has every tensor, or else the one that has the most."""
    quantized = {name for name, stored in tensors.items() if stored.format}
    matrices = {name for name, stored in tensors.items() if len(stored.shape) == 2}
    matrices = quantized | {name for name in matrices if name.endswith(".weight")}
    results, failures = [tensors], []
    # Some converters need the prefix, and some must see the values of a plain matrix.
    for traced in (matrices, quantized):
        for prefix in ("", DENOISER_PREFIX):
            try:
                results.append(_convert(convert, tensors, traced, prefix))
            except ConversionError as error:
                failures.append(error)
            if results[-1].keys() >= targets.keys():
                return results[-1]
    best = max(results, key=lambda result: len(result.keys() & targets.keys()))
    if failures and 2 * len(best.keys() & targets.keys()) < len(targets):
        raise failures[0]
    return best


def _convert(
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    tensors: dict[str, StoredTensor],
    traced: set[str],
    prefix: str,
) -> dict[str, StoredTensor]:
    """Runs a converter on stand-ins for some matrices, and does to their rows what it did.

    A stand-in holds each row's number, counted through all the matrices. So nothing is expanded or
    copied, and a converter that does more than to split and reorder rows is found out.
    """
    names = sorted(traced)
    counts = torch.tensor([tensors[name].shape[0] for name in names], dtype=torch.int64)
    starts = counts.cumsum(0) - counts
    given = {prefix + name: tensors[name].values() for name in tensors.keys() - traced}
    for name, start, count in zip(names, starts.tolist(), counts.tolist(), strict=True):
        given[prefix + name] = _markers(torch.arange(start, start + count))
    try:
        converted = convert(given)
    except KeyError as error:
        raise ConversionError(f"it lacks {error.args[0]}") from error
    except Exception as error:
        raise ConversionError(f"diffusers cannot convert its names and shapes: {error}") from error

    result = {}
    unused = set(names)
    for name, tensor in converted.items():
        if tensor.dtype != _MARKER_DTYPE:
            result[name] = StoredTensor.of(tensor)
            continue
        source, rows = _source_of(name, tensor, starts, counts)
        result[name] = tensors[names[source]].rows(rows)
        unused.discard(names[source])
    # A converter passes over what it does not know. Under their own names, those are refused.
    return {name: tensors[name] for name in unused} | result


def _markers(numbers: Tensor) -> Tensor:
    return (numbers[:, None] * _MARKER_STRIDE + torch.arange(_MARKER_COLUMNS)).to(_MARKER_DTYPE)


def _source_of(
    name: str, markers: Tensor, starts: Tensor, counts: Tensor
) -> tuple[int, slice | Tensor]:
    """Returns which matrix a converted stand-in came from, and which of its rows it has."""
    if markers.ndim == 2 and markers.numel():
        numbers = (markers[:, 0].real / _MARKER_STRIDE).long()
        source = int(torch.searchsorted(starts, numbers[0], right=True)) - 1
        rows = numbers - starts[source]
        is_one_matrix = source >= 0 and 0 <= rows.min() <= rows.max() < counts[source]
        if is_one_matrix and torch.equal(markers, _markers(numbers)):
            first = int(rows[0])
            is_range = torch.equal(rows, torch.arange(first, first + len(rows)))
            return source, slice(first, first + len(rows)) if is_range else rows
    raise ConversionError(f"{name} is not made of the rows of one of its quantized matrices")


def _with_shape_of(target: Tensor | None, stored: StoredTensor) -> StoredTensor:
    """Restores a shape that ggml changed: it drops leading ones, and folds a fifth dimension."""
    if target is None or stored.shape == target.shape:
        return stored
    shape = tuple(target.shape)
    folded = (shape[0] * shape[1], *shape[2:]) if len(shape) == 5 else shape
    is_same = _without_leading_ones(stored.shape) in map(_without_leading_ones, (shape, folded))
    return stored.reshaped(shape) if is_same else stored


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dropwhile(lambda size: size == 1, shape))
