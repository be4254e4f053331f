"""Repacks the quantized layers that offload leaves on the device."""

from omni_core.api import Platform
from omni_core.internals.offload import diffusers_moves_weights
from omni_core.weights.offload.grouped import GroupedOffload
from omni_core.weights.offload.strategies import Components, strategy_of
from omni_core.weights.offload.weight import ordinary_tensors, weight_of
from omni_core.weights.quantized.layers import QuantizedLayer, repack_layers


def repack_resident(components: Components, platform: Platform) -> None:
    """Gives the quantized matrices that stay on the platform's device its fastest layout."""

    def is_resident(layer: QuantizedLayer) -> bool:
        weight = weight_of(layer.weight)
        is_on_device = layer.weight.device.type == platform.device_type
        return is_on_device and weight.group is None and not weight.is_elsewhere

    for component in components.values():
        # Only omni's own strategies say which weights they move.
        is_known = isinstance(strategy_of(component), GroupedOffload | None)
        if is_known and not any(map(diffusers_moves_weights, component.modules())):
            with ordinary_tensors():
                repack_layers(component, platform, only=is_resident)
