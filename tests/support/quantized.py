"""Reads which layers are quantized, and makes the float model that they stand for."""

from omni_core.integrations.routing import components
from omni_core.weights.quantized.layers import QuantizedLinear


def quantized_layers(obj):
    """The quantized layers of a model by their paths, which in a pipeline name the component."""
    parts = components(obj)
    return {
        path if parts.get(name) is obj else f"{name}.{path}": layer
        for name, part in parts.items()
        for path, layer in part.named_modules()
        if isinstance(layer, QuantizedLinear)
    }


def formats(obj):
    """By the first name of their paths, the formats of the quantized layers."""
    found = {}
    for path, layer in quantized_layers(obj).items():
        found.setdefault(path.partition(".")[0], set()).add(layer.format_name)
    return found


def dequantize_into(stock, quantized):
    """Gives a stock pipeline the values that another's quantized layers stand for."""
    for path, layer in quantized_layers(quantized).items():
        name, _, inner = path.partition(".")
        getattr(stock, name).get_submodule(inner).weight.data = layer.quantized.dequantize()
    return stock
