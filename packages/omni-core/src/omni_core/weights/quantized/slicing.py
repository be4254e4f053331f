"""Takes a run of a quantized matrix's outputs or inputs, whose values stay exactly as they were.

It is for omni's own formats, before a platform has repacked them. The results are copies.
"""

from torch import Tensor, contiguous_format

from omni_core.api import (
    Fp8Format,
    GgufFormat,
    Int8Format,
    Nvfp4Format,
    QuantizedWeight,
    WeightFormat,
)


def input_multiple(format: WeightFormat) -> int:
    """Returns how many neighbouring inputs are stored together, and so cannot be parted."""
    match format:
        case Int8Format():
            return format.rotation
        case Fp8Format():
            return format.group or 1
        case Nvfp4Format():
            return format.GROUP
        case GgufFormat():
            return format.block_sizes()[0]
    raise ValueError(f"A matrix in {format.name} cannot be sliced.")


def slice_outputs(weight: QuantizedWeight, outputs: range) -> QuantizedWeight:
    """Returns these rows of the matrix."""
    rows = slice(outputs.start, outputs.stop)
    tensors = {name: _copy(tensor[rows]) for name, tensor in weight.tensors.items()}
    return QuantizedWeight(weight.format, (len(outputs), weight.shape[1]), tensors)


def slice_inputs(weight: QuantizedWeight, inputs: range) -> QuantizedWeight:
    """Returns these columns of the matrix. They must start at a multiple of `input_multiple`."""
    if inputs.start % input_multiple(weight.format):
        raise ValueError(f"A {weight.format.name} matrix cannot be cut at input {inputs.start}.")
    before, through = (weight.format.layout(1, count) for count in (inputs.start, inputs.stop))
    tensors = {}
    for name, tensor in weight.tensors.items():
        if tensor.ndim > 1:  # The others hold one scale for each whole row.
            tensor = tensor[:, before[name].shape[1] : through[name].shape[1]]
        tensors[name] = _copy(tensor)
    return QuantizedWeight(weight.format, (weight.shape[0], len(inputs)), tensors)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=contiguous_format)
