"""A backend on the CPU whose kernels the test chooses."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_core.api import Kernel, Limits
from omni_core.kernels import reference
from omni_core.kernels.linear import FUSED_FEATURES
from omni_core.kernels.platforms import substitute
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.kernels.selection import Selector
from omni_core.plugin import Default

FUSED = ("rms_norm", "rope", "swiglu", "scaled_residual", "group_norm_silu")


def fused_kernels():
    for name in FUSED:
        features = ("norm", "interleaved", "partial", "sample_tables") if name == "rope" else ()
        dtypes = {torch.float32, torch.float16, torch.bfloat16}
        limits = Limits(dtypes=dtypes, features={"mixed_dtypes", *features})
        yield replace(reference.KERNELS[name], name=name, limits=limits)


def linear_kernel():
    """A kernel that takes all of the linear operator's fused work, and does it with torch."""
    features = {*FUSED_FEATURES, "int8_weight"}
    limits = Limits(dtypes={torch.float32, torch.bfloat16}, features=features)
    return replace(reference.KERNELS["linear"], name="planted", limits=limits)


def attention_kernel(function, **limits):
    declared = {"dtypes": {torch.float32}, "max_head_dim": 64} | limits
    return Kernel(
        name="planted",
        operator="attention",
        load=lambda: function,
        limits=Limits(**declared),
        proven=True,
    )


class Recorder(TorchDispatchMode):
    """As a device's graph does, it keeps the operations and their buffers, and no Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        output = function(*args, **kwargs or {})
        if not function.is_view:
            self.steps.append((function, args, kwargs or {}, output))
        return output

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for function, args, kwargs, output in self.steps:
                fresh = tree_leaves(function(*args, **kwargs))
                for buffer, new in zip(tree_leaves(output), fresh, strict=True):
                    if buffer is not new:
                        buffer.data.copy_(new)


class PlantedPlatform(reference.ReferencePlatform):
    def __init__(self, *kernels):
        self.planted = kernels
        self.strategies = {}

    def offload_strategies(self):
        return {**super().offload_strategies(), **self.strategies}

    def kernels(self):
        return self.planted

    def capture(self, work):
        with Recorder() as recorder:
            output = work()
        return recorder.replay, output


@contextmanager
def planted(*kernels, **defaults):
    """Serves `optimize(platform="planted")`."""
    reasoned = {name: Default(value, "a test says so") for name, value in defaults.items()}
    record = replace(REFERENCE, name="planted", defaults=reasoned)
    selector = Selector(record, PlantedPlatform(*kernels))
    with substitute(selector):
        yield selector
