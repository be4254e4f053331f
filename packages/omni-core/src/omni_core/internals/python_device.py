"""Defines a torch device in Python, on the PrivateUse1 key, whose tensors lie in host memory."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

_C: Any = torch._C
_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset
_SHARING_STORAGE = ("aten::set_", "aten::is_set_to")

DISPATCH_KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"
AUTOCAST_KEY = "AutocastPrivateUse1"

without_function_modes = _C.DisableTorchFunction
below_autograd = _C._AutoDispatchBelowADInplaceOrView


@dataclass(frozen=True)
class AtenOperator:
    """An AtenOperator is one overload of a torch operator, and what its schema says."""

    overload: Any
    call: Callable[..., Any]
    """The same as calling `overload`, with less overhead."""
    name: str
    """Without its namespace or overload, such as "add"."""
    is_view: bool
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it writes to."""
    tensor_positions: tuple[int, ...]
    """Arguments that must be tensors. A kernel in Python may be given a number for one."""

    def on_any_device(self) -> Callable[..., Any]:
        """Returns the CPU's kernel for a view, which never reads the memory."""
        return partial(self.overload.redispatch, _CPU_KEYS)


def register_device(name: str, module: object) -> None:
    """Makes `name` a device type for the rest of this process, with `module` as `torch.NAME`."""
    backend_registration._setup_privateuseone_for_python_backend(name, module)


def custom_device_name() -> str | None:
    """Returns the device type that already has the PrivateUse1 key, if one has."""
    name: str = _C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def cpu_operators(others: Collection[str]) -> Iterator[AtenOperator]:
    """Yields each operator that has a CPU kernel, and the others named. torch composes the rest."""
    for full_name in _C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace != "aten":
            continue
        if name in others or _C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU"):
            yield aten_operator(name)


def aten_operator(name: str) -> AtenOperator:
    """Returns the operator with a name such as "add.Tensor"."""
    packet, _, overload_name = name.partition(".")
    overload = getattr(getattr(torch.ops.aten, packet), overload_name or "default")
    arguments = list(enumerate(overload._schema.arguments))
    tensor_positions = [i for i, argument in arguments if str(argument.type) == "Tensor"]
    return AtenOperator(
        overload=overload,
        call=overload._op,
        name=packet,
        is_view=overload.is_view or overload._schema.name in _SHARING_STORAGE,
        written=tuple((i, argument.name) for i, argument in arguments if argument.is_write),
        tensor_positions=(
            () if _C._should_allow_numbers_as_tensors(packet) else tuple(tensor_positions)
        ),
    )


def unbound_tensor(dtype: torch.dtype) -> Tensor:
    """Returns a tensor on the device that has no memory yet."""
    tensor: Tensor = _C._acc.create_empty_tensor((0,), dtype)
    return tensor


def bind_memory(tensor: Tensor, host: Tensor, device: torch.device) -> Any:
    """Gives a device tensor the memory and layout of a host tensor. Returns its new storage.

    That storage does not own the memory, so the caller must keep the host tensor alive.
    """
    memory = host.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    layout = host.storage_offset(), host.shape, host.stride()
    _SET_STORAGE.redispatch(_CPU_KEYS, tensor, storage, *layout)
    return storage


def without_autocast() -> Any:
    """Returns a context in which the device's autocast kernels are passed over."""
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1))


def replace_allocator_calls(device_type: str, host_alias: Callable[[Tensor], Tensor]) -> None:
    """Replaces the functions of torch that need a C++ allocator, without which they crash."""
    stock_clone, stock_is_cow = torch._lazy_clone, _C._is_cow_tensor
    stock_deepcopy: Callable[..., Any] = Tensor.__deepcopy__

    def lazy_clone(tensor: Tensor) -> Tensor:
        if tensor.device.type != device_type:
            return stock_clone(tensor)
        stock_clone(host_alias(tensor))  # The host's memory carries the copy-on-write mark.
        return tensor.to("meta")  # omni wants only the mark, and a real copy would take memory.

    def is_cow(tensor: Tensor) -> Any:
        return stock_is_cow(host_alias(tensor) if tensor.device.type == device_type else tensor)

    def deepcopy(tensor: Tensor, memo: dict[int, Any]) -> Any:
        if tensor.device.type != device_type:
            return stock_deepcopy(tensor, memo)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    for owner, name, replacement in (
        (torch, "_lazy_clone", lazy_clone),
        (_C, "_is_cow_tensor", is_cow),
        (Tensor, "__deepcopy__", deepcopy),
        (torch.accelerator, "empty_cache", lambda: None),
    ):
        setattr(owner, name, replacement)
