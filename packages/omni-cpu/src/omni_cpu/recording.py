"""Graphs for a CPU: a tape of calls to our kernels, replayed with no Python between them."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # torch has no public name for it.
from torch.utils.dlpack import to_dlpack

from omni_core.api import OmniError
from omni_cpu import _native

_RECORDING: ContextVar["_Recording | None"] = ContextVar("recording", default=None)


class _Recording:
    def __init__(self) -> None:
        self.tape = _native.Tape()
        self._outputs: dict[int, Tensor] = {}
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._inputs_kept_alive: list[Any] = []

    def output(self, shape: tuple[int, ...]) -> Tensor:
        """Reuses the memory of outputs that are no longer referred to, so it stays in cache."""
        free = self._free[math.prod(shape)]
        memory = free.pop() if free else torch.from_numpy(np.empty(math.prod(shape), np.float32))
        self._outputs[memory.data_ptr()] = memory
        lent = memory.numpy().reshape(shape)
        # When the last tensor made from `lent` dies, its memory goes back to the pool.
        weakref.finalize(lent, free.append, memory).atexit = False
        return torch.from_numpy(lent)

    def keep_alive(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() not in self._outputs:
            self._inputs_kept_alive.append(storage)

    def replay(self) -> None:
        self.tape.replay(torch.get_num_threads())


class _OnlyViews(TorchDispatchMode):
    """Refuses any torch operation but a view, since the tape would not replay it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise OmniError(f"cpu has no graphs for torch's operations, such as {func}")
        return func(*args, **(kwargs or {}))


def capture(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Records the kernel calls that `work` makes. Returns what replays them, and its output."""
    recording = _Recording()
    token = _RECORDING.set(recording)
    try:
        with _OnlyViews():  # type: ignore[no-untyped-call]
            return recording.replay, work()
    finally:
        _RECORDING.reset(token)


def is_recording() -> bool:
    """Returns whether calls are being recorded, in which case torch's operations cannot be used."""
    return _RECORDING.get() is not None


def launch(function: Any, isa: str, shape: tuple[int, ...], *arguments: object) -> Tensor:
    """Calls a native operator on a new float32 output, or records the call."""
    if (recording := _RECORDING.get()) is None:
        output, tape = torch.empty(shape, dtype=torch.float32, device="cpu"), None
    else:
        output, tape = recording.output(shape), recording.tape
    function(isa, torch.get_num_threads(), tape, to_dlpack(output), *_lend(arguments, recording))
    return output


def _lend(arguments: Sequence[object], recording: _Recording | None) -> list[object]:
    """Replaces each tensor by its DLPack capsule, in nested tuples too."""
    lent: list[object] = []
    for argument in arguments:
        if type(argument) is tuple:
            lent.append(_lend(argument, recording))
        elif isinstance(argument, Tensor):
            if recording is not None:
                recording.keep_alive(argument)
            lent.append(to_dlpack(argument))
        else:
            lent.append(argument)
    return lent


def dense_rows(x: Tensor | None) -> Any:
    """Returns the tensor with a dense last dimension, which it copies only if it must."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()
