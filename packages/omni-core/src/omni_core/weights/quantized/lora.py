"""Changes a model's LoRAs, which stay unmerged wherever its matrices are quantized."""

from collections.abc import Mapping

from torch import Tensor, nn

from omni_core.internals.torch_modules import parameters_by_name
from omni_core.weights.offload.edits import set_edits
from omni_core.weights.offload.weight import WeightEdit, is_elsewhere
from omni_core.weights.quantized.layers import QuantizedLinear


def set_loras(
    components: Mapping[str, nn.Module], edits: Mapping[str, Mapping[str, WeightEdit]], apply: bool
) -> None:
    """Gives each quantized layer its edit, and passes the other edits to `set_edits` to fuse."""
    layers: dict[Tensor, QuantizedLinear] = {
        layer.weight: layer
        for component in components.values()
        for layer in component.modules()
        if isinstance(layer, QuantizedLinear)
    }
    unmerged: dict[QuantizedLinear, WeightEdit] = {}
    fused: dict[str, dict[str, WeightEdit]] = {}
    for component, its_edits in edits.items():
        parameters = parameters_by_name(components[component])
        for name, edit in its_edits.items():
            if parameters[name] in layers:
                unmerged[layers[parameters[name]]] = edit
            else:
                fused.setdefault(component, {})[name] = edit
    set_edits(components, fused, apply)  # If this fails, nothing has changed.
    for layer in layers.values():
        layer.lora = None if is_elsewhere(layer.weight) else unmerged.get(layer)
