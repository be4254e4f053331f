"""Keeps the weights of modules that seldom run on the host, under any of omni's offloads or none.

A family marks such a module, on its skeleton too, and calls it only inside `loaded`. The mark is on
the module and not on its parameters, so it outlasts the quantization of the layers inside.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from omni_core.api import Platform
from omni_core.weights.offload.group import WeightGroup
from omni_core.weights.offload.host import keep_on_host
from omni_core.weights.offload.weight import is_elsewhere, ordinary_tensors, weight_of

_ATTRIBUTE = "_omni_on_demand"


def mark(module: nn.Module) -> None:
    """Has a module's weights stay on the host, once the model's weights are placed."""
    vars(module)[_ATTRIBUTE] = None  # `install` puts its group here.


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Returns the marked modules of a model."""
    return [module for module in model.modules() if _ATTRIBUTE in vars(module)]


def parameters_of(*models: nn.Module) -> set[Tensor]:
    """Returns the parameters of the models' marked modules, which nothing else may move."""
    marked = [module for model in models for module in modules_of(model)]
    return {parameter for module in marked for parameter in module.parameters()}


def bytes_of(model: nn.Module) -> int:
    """Returns the bytes of a model's weights that stay on the host."""
    return sum(parameter.nbytes for parameter in parameters_of(model))


def install(components: Mapping[str, nn.Module], platform: Platform) -> None:
    """Leaves the marked modules' weights on the host. It comes before any strategy is installed."""
    weights = []
    for component in components.values():
        for module in modules_of(component):
            if vars(module)[_ATTRIBUTE] is None:
                local = [weight_of(each) for each in module.parameters() if not is_elsewhere(each)]
                vars(module)[_ATTRIBUTE] = WeightGroup(local, platform)
                weights += local
    if weights:
        with ordinary_tensors():
            # They are copied too seldom to be worth memory that the host cannot reclaim.
            keep_on_host(weights, platform, pin=False)


@contextmanager
def loaded(module: nn.Module) -> Iterator[None]:
    """Puts a marked module's weights on the device for a while. It does nothing for any other."""
    group: WeightGroup | None = vars(module).get(_ATTRIBUTE)
    if group is None:
        yield
        return
    group.load()
    try:
        yield
    finally:
        group.evict()
