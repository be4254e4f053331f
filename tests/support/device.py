"""A stand-in for an accelerator: memory of its own, and a stream that copies only when awaited."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_core.kernels import reference
from omni_core.kernels.platforms import substitute
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.kernels.selection import Selector

aten = torch.ops.aten


class LazyStream(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.owner = device

    def __enter__(self):
        self.owner.streaming, self.owner.ordered = True, False
        return super().__enter__()

    def __exit__(self, *error):
        self.owner.streaming = False
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        while function.namespace == "c10d" and self.owner.queued:  # It follows its stream's copies.
            torch.Tensor.copy_(*self.owner.queued.pop())
            self.owner.prefetched += 1
        if function is not aten.copy_.default:
            return function(*args, **kwargs or {})
        target, source, non_blocking = args
        assert non_blocking
        assert self.owner.is_pinned(source)
        assert self.owner.ordered, "it could overwrite memory that the compute stream still reads"
        self.owner.queued.append((target, source))
        return target.fill_(torch.nan if target.is_floating_point() else 255)


class Event:
    def __init__(self, device):
        self.device, self.copies = device, []
        if device.streaming:
            self.copies, device.queued = device.queued, []

    def wait(self):
        self.device.ordered = True
        for target, source in self.copies:
            target.copy_(source)
        self.device.prefetched += len(self.copies)
        self.copies = []

    def synchronize(self):
        self.wait()


class Device(reference.ReferencePlatform):
    """torch copies a tensor that is moved to "cpu:0"."""

    def __init__(self, memory):
        self.capacity, self.pinned, self.queued = memory, [], []
        self.streaming, self.prefetched = False, 0

    def device(self):
        return torch.device("cpu", 0)

    def memory(self):
        return self.capacity, self.capacity

    def stream(self):
        return LazyStream(self)

    def event(self):
        return Event(self)

    def pin(self, tensor):
        self.pinned.append(tensor.clone())
        return self.pinned[-1]

    def is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(address == slab.data_ptr() for slab in self.pinned)

    def holds(self, model):
        """The names of the parameters that are on the device. It must pin the others."""
        named = model.named_parameters()
        return [n for n, p in named if not self.is_pinned(p) and not p.isnan().any()]


class Strict(TorchDispatchMode):
    """As a device does, it refuses to compute with what lies on the host, or to write there."""

    def __init__(self, device):
        super().__init__()
        self.owner = device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if function is aten.copy_.default:
            tensors = tensors[:1]
        if not function.is_view and function not in (
            aten._to_copy.default,
            aten.empty_like.default,
        ):
            assert not any(map(self.owner.is_pinned, tensors)), f"{function} got a host tensor"
        return function(*args, **kwargs or {})


@contextmanager
def device(memory=2**34):
    """Serves `platform="device"`."""
    platform = Device(memory)
    with substitute(Selector(replace(REFERENCE, name="device"), platform)):
        yield platform
