"""Computes products for the simulated device, whose rules differ from the CPU's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omni_core.internals.torch_pytree import tree_map_only
from omni_core.testing.simulated.memory import HOST

_HALF = (torch.float16, torch.bfloat16)
_HOLLOW_VALUE = 0.01


@dataclass
class Arithmetic:
    """Arithmetic says whether products are computed."""

    is_hollow: bool = False


arithmetic = Arithmetic()


def product(operator: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a matrix product, a convolution or attention. Half precision adds up in float32."""
    dtypes = {x.dtype for x in args[:3] if isinstance(x, Tensor)}
    if len(dtypes) > 1:
        raise RuntimeError(f"Expected one dtype in a product, but got {sorted(map(str, dtypes))}.")
    if arithmetic.is_hollow:
        return hollow_like(shapes_of(operator, *args, **kwargs))
    dtype = args[0].dtype
    if dtype not in _HALF:
        return operator(*args, **kwargs)
    # Most CPUs are also very slow in half precision.
    wide = [x.float() if isinstance(x, Tensor) and x.dtype == dtype else x for x in args]
    return operator(*wide, **kwargs).to(dtype)


def hollow_like(tensor: Tensor) -> Tensor:
    """Returns what stands for a product that was not computed."""
    return torch.full_like(tensor, _HOLLOW_VALUE, device=HOST)


def shapes_of(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns zeros in the shapes of an operator's results, without running it."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
    results = operator(*args, **kwargs)
    return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=HOST), results)


def histogram(operator: Callable[..., Tensor], /, values: Tensor, *args: Any) -> Tensor:
    """Runs `histc`, which on a GPU also counts integers."""
    return operator(values.double(), *args).to(values.dtype)
