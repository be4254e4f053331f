"""Gives the simulated device torch's operators. Each runs the CPU's kernel on host aliases."""

import mmap
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from omni_core.internals import python_device
from omni_core.internals.python_device import AtenOperator, without_function_modes
from omni_core.internals.torch_pytree import tree_leaves
from omni_core.testing.simulated.arithmetic import histogram, product, shapes_of
from omni_core.testing.simulated.graphs import SimulatedGraph, this_thread
from omni_core.testing.simulated.launches import Launch
from omni_core.testing.simulated.memory import (
    DEVICE_TYPE,
    HOST,
    adopt,
    host_alias,
    is_on_device,
    is_pinned,
    mark_pinned,
)
from omni_core.testing.simulated.transfers import download, upload, wait

# torch would compose these of several operators, where a GPU has one kernel.
_ONE_KERNEL = ("convolution", "scaled_dot_product_attention", "_grouped_mm", "_fused_rms_norm")
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "scaled_dot_product_attention"}
_NO_KERNEL = {"empty", "empty_strided", "resize_"}
_INDEXING = {"index", "_index_put_impl_"}
# The host needs the result of each of these, or its size.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_AUTOCAST = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d"),
)
_LAZY_ZEROS_BYTES = 2**22

_libraries: list[torch.library.Library] = []  # A library's kernels last only as long as it does.


def register_operators() -> None:
    """Registers the device's kernels with torch, for the rest of this process."""
    aten, every_namespace = (torch.library.Library(name, "IMPL") for name in ("aten", "_"))
    _libraries.extend((aten, every_namespace))
    key = python_device.DISPATCH_KEY
    for operator in python_device.cpu_operators(_ONE_KERNEL):
        kernel = operator.on_any_device() if operator.is_view else _kernel_for(operator)
        aten.impl(operator.overload, kernel, key)
    aten.impl("copy_", _copy, key)
    aten.impl("_to_copy", _to_copy, key)
    aten.impl("zeros", _zeros, key)
    aten.impl("scalar_tensor", _scalar_tensor, key)
    aten.impl("record_stream", lambda tensor, stream: None, key)
    aten.impl("_pin_memory", lambda tensor, device=None: mark_pinned(tensor.clone()), "CPU")
    aten.impl("is_pinned", is_pinned, "CPU")
    # `parameter.data = tensor` may cross between the host and a GPU.
    for any_key in (key, python_device.AUTOGRAD_KEY):
        aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, any_key)
    every_namespace.fallback(torch.library.fallthrough_kernel, python_device.AUTOCAST_KEY)
    for name in _AUTOCAST:
        overload = python_device.aten_operator(name).overload
        aten.impl(overload, partial(_autocast, overload), python_device.AUTOCAST_KEY)


def _kernel_for(operator: AtenOperator) -> Callable[..., Any]:
    name, compute = operator.name, operator.call
    if name in _PRODUCTS and not operator.written:
        compute = partial(product, compute)
    elif name == "histc" and not operator.written:
        compute = partial(histogram, compute)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        launch = Launch(name, takes_host_scalars=True)
        with without_function_modes():
            if name in _INDEXING:
                args = _with_device_indices(*args)
            elif name == "cat":  # It passes over an empty vector, wherever that is.
                args = (
                    [adopt(x) if x.is_cpu and x.shape == (0,) else x for x in args[0]],
                    *args[1:],
                )
            elif name in _WAITING and kwargs.get("output_size") is None:
                wait("item" if name == "_local_scalar_dense" else name)
            host_args = list(map(launch.to_host, args))
            for position in operator.tensor_positions:
                if position < len(args) and isinstance(args[position], int | float):
                    host_args[position] = torch.tensor(args[position], device=HOST)
            host_kwargs = {key: launch.to_host(value) for key, value in kwargs.items()}
            work = partial(compute, *host_args, **host_kwargs)
            if name in _NO_KERNEL:
                return launch.to_device(work())
            written = [args[i] if i < len(args) else kwargs.get(k) for i, k in operator.written]
            if any(isinstance(x, Tensor) and x.is_cpu for x in written):
                raise RuntimeError(f"{name} cannot write a result on {DEVICE_TYPE}:0 to the host.")
            graph = this_thread.capturing
            if graph is None:
                return launch.run(work)
            return launch.record(graph, work, _sample(graph, operator, work, launch, written))

    return kernel


def _sample(
    graph: SimulatedGraph, operator: AtenOperator, work: Any, launch: Launch, written: list[Any]
) -> Any:
    """Returns a result for a capture, leaving alone all memory that is older than the graph."""
    targets = [x for x in tree_leaves(written) if x is not None]
    if not all(map(graph.owns, targets)):
        aliases = dict(zip(map(id, launch.tensors), launch.aliases, strict=True))
        returned = tuple(aliases[id(x)] for x in written if isinstance(x, Tensor))
        return returned[0] if len(returned) == 1 else returned or None
    try:
        return work()
    except (IndexError, RuntimeError):
        if targets:
            raise
        # Its inputs need not make sense yet. A fault in their shapes is raised again here.
        return shapes_of(operator.call, *work.args, **work.keywords)


def _with_device_indices(tensor: Tensor, indices: Sequence[Any], *rest: Any) -> tuple[Any, ...]:
    """Returns the arguments of an indexing operator, after the waits that a GPU has for them."""
    if not is_on_device(tensor):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    given = [index for index in indices if index is not None]
    is_number = bool(rest) and (not isinstance(rest[0], Tensor) or _is_number(rest[0]))
    masks = [index for index in given if index.dtype == torch.bool and is_on_device(index)]
    if not (is_number and len(given) == len(masks) == 1):  # That case becomes `masked_fill_`.
        for _ in masks:
            wait("indexing by a mask")
        if is_number:
            wait("assigning a number by index")
    moved = [index if index is None else index.to(tensor.device) for index in indices]
    return tensor, moved, *rest


def _is_number(value: Tensor) -> bool:
    return value.dim() == 0 and (value.is_cpu or hasattr(value.untyped_storage(), "is_number"))


def _scalar_tensor(number: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """Makes a tensor of a number, and notes that it was one.

    torch calls this for `x[index] = 1`. For a GPU it leaves the number on the host, and the
    assignment has to upload it.
    """
    tensor = torch.empty((), dtype=dtype, device=DEVICE_TYPE).fill_(number)
    storage: Any = tensor.untyped_storage()
    storage.is_number = True
    return tensor


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    with without_function_modes():
        if not isinstance(source, Tensor):
            source = torch.tensor(source, device=HOST)
        if target.numel() == 0:
            return target
        if source.is_cpu:
            upload(target, source, non_blocking)
        elif target.is_cpu:
            download(target, source, non_blocking)
        else:
            launch = Launch("copy", takes_host_scalars=False)
            work = partial(launch.to_host(target).copy_, launch.to_host(source))
            graph = this_thread.capturing
            if graph is None:
                launch.run(work)
            else:
                launch.record(graph, work, work() if graph.owns(target) else None)
    return target


def _to_copy(
    source: Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **defaults: Any,
) -> Tensor:
    device = device or source.device
    with without_function_modes():
        like = source if source.is_cpu or source.is_meta else host_alias(source)
        target = torch.empty_like(
            like,
            dtype=dtype,
            device=HOST if device.type == DEVICE_TYPE else device,
            memory_format=memory_format or torch.preserve_format,
        )
        if target.is_meta:
            return target
        if source.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if device.type == DEVICE_TYPE:
            target = adopt(target)
        elif non_blocking:
            mark_pinned(target)
    return _copy(target, source, non_blocking)


def _zeros(size: Sequence[int], *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    size_in_bytes = prod(size) * dtype.itemsize
    if size_in_bytes < _LAZY_ZEROS_BYTES or this_thread.capturing is not None:
        return torch.empty(size, dtype=dtype, device=DEVICE_TYPE).zero_()
    # A KV cache may fill the device. Fresh pages are zeros, and cost the host nothing until used.
    pages = mmap.mmap(-1, size_in_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    launch = Launch("zero_", takes_host_scalars=False)
    zeros: Tensor = launch.run(lambda: torch.frombuffer(pages, dtype=dtype).view(size))
    return zeros


def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    return not (tensor.is_meta or other.is_meta)


def _autocast(overload: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(DEVICE_TYPE)
    with python_device.without_autocast():
        cast = [x.to(dtype) if is_on_device(x) and x.is_floating_point() else x for x in args]
        return overload(*cast, **kwargs)
