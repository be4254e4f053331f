"""Reads the private modes of torch that decide whether a kernel may take a call."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.autograd import forward_ad


def in_forward_autodiff() -> bool:
    """Returns whether forward-mode differentiation is on, so that tensors may carry tangents."""
    return forward_ad._current_level >= 0


def operations_are_recorded() -> bool:
    """Returns whether a tracer, a functorch transform or a dispatch mode sees each operation."""
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


def is_exporting() -> bool:
    """Returns whether torch.export is tracing.

    In torch 2.8 to 2.11, at least, the public `is_exporting()` is true under torch.compile too.
    """
    return torch.compiler._is_exporting_flag


is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
"""Returns whether autocast is on for any device. It is faster than asking about a tensor's."""

without_function_modes: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
"""Hides torch calls from every `TorchFunctionMode`, under which even `x.shape` is slow."""
