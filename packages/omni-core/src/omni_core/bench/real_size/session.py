"""Sets up one contender in a worker, for each of a suite's models in turn."""

import gc
import os
import pkgutil
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from omni_core.bench.real_size import openvino_peer
from omni_core.bench.suite import Result

if TYPE_CHECKING:
    from omni_core.bench.model_calls import ModelCall


class SeededModel(NamedTuple):
    """A SeededModel is a workload that every process can build alike."""

    title: str
    build: str
    """A reference, "module:name", to a function that takes `small` and returns a `ModelCall`."""
    small: bool = False
    """Whether it is shrunk, which only shows that the suite works."""

    def call(self, threads: int) -> "ModelCall":
        """Builds the model and its inputs in float32, and sets torch up to run it."""
        import torch

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        build = pkgutil.resolve_name(self.build)
        torch.manual_seed(0)
        call: ModelCall = build(self.small).eval()
        return call


class Setup(NamedTuple):
    """A Setup is how one contender runs a model."""

    engine: Literal["torch", "omni", "openvino"]
    precision: str
    """One of "float32", "bfloat16", "int8" and "int8 in bfloat16", where the last word says how
    the work outside the products is done. OpenVINO also takes "int8 weights"."""


@dataclass
class ConversionSession:
    """A ConversionSession prepares a model for OpenVINO, which takes much memory for a while."""

    model: SeededModel
    precisions: Sequence[str]
    threads: int
    folder: Path

    def convert(self) -> None:
        """Saves the model in each precision."""
        openvino_peer.convert(self.model.call(self.threads), self.folder)
        gc.collect()
        openvino_peer.quantize(self.folder, self.precisions)


@dataclass
class SetupSession:
    """A SetupSession serves all of a suite's models, so that its imports are paid for once."""

    setup: Setup
    models: Sequence[SeededModel]
    platform: str
    threads: int
    folder: Path
    """Holds the current model, as OpenVINO has converted it."""
    environment: Mapping[str, str]
    """Variables that the libraries read as they are imported."""
    index: int = -1

    def advance(self) -> None:
        """Frees the current model, and moves on to the next."""
        os.environ.update(self.environment)
        self._run: Callable[[], Any] = list
        self._notes: Callable[[], Result] = dict
        gc.collect()
        self.index += 1

    def has_bfloat16(self) -> bool:
        """Returns whether the processor multiplies bfloat16 itself, and may be asked to."""
        if self.environment:
            return False
        import torch

        capabilities = torch.cpu.get_capabilities()
        names = ("avx512_bf16", "amx_bf16", "bf16")
        return any(capabilities.get(name) for name in names)

    def start(self) -> Any:
        """Loads the model, and returns the output of a first call, which warms it up."""
        if self.setup.engine == "openvino":
            self._run, weight_bytes = openvino_peer.load(
                self.folder, self.setup.precision, self.threads
            )
            self._notes = lambda: {"weight_bytes": weight_bytes}
        else:
            self._load_in_torch()
        gc.collect()
        return np.array(self._run())

    def time(self) -> float:
        """Returns the seconds that one call takes."""
        started = time.perf_counter()
        self._run()
        return time.perf_counter() - started

    def finish(self) -> Result:
        """Returns the size of the weights and, for omni, the kernels that ran."""
        return self._notes()

    def _load_in_torch(self) -> None:
        import torch

        from omni_core.integrations.optimize import optimize
        from omni_core.kernels.platforms import open_platform

        call, (engine, precision) = self.models[self.index].call(self.threads), self.setup
        inputs = call.inputs
        if precision.endswith("bfloat16"):
            call.to(torch.bfloat16)
            inputs = tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)
        if engine == "omni":
            quantization = "int8" if precision.startswith("int8") else None
            optimize(call.model, platform=self.platform, quantization=quantization)
        elif precision == "int8":
            _quantize_with_torch(call.model)
        self._run = lambda: call(*inputs).float().numpy()

        def notes() -> Result:
            row: Result = {"weight_bytes": _weight_bytes(call.model)}
            if engine == "omni":
                row["kernel_memory_bytes"] = open_platform(self.platform).platform.kernel_memory()[
                    0
                ]
                row["kernels"] = call.kernels()
            return row

        self._notes = notes


def _quantize_with_torch(model: Any) -> None:
    """Applies torch's dynamic int8, with a scale for each row of weights, as omni's has."""
    import torch
    from torch.ao import quantization

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        layers = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        quantization.quantize_dynamic(model, layers, inplace=True)


def _weight_bytes(model: Any) -> int:
    """Returns the size of a model's weights. torch's int8 layers keep theirs apart."""
    from torch.ao.nn.quantized.dynamic import Linear

    packed = [layer for layer in model.modules() if isinstance(layer, Linear)]
    tensors = [*model.parameters(), *(layer.weight() for layer in packed)]
    return sum(tensor.nbytes for tensor in tensors)
