"""Sets up omni and its peers on one model, in float32 on the CPU, with equally many threads.

It imports torch only where it is needed, so that an exported peer's memory does not include it.
"""

import os
import pkgutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from omni_core.bench.suite import Result
from omni_core.bench.worker import peak_memory, reset_peak_memory

if TYPE_CHECKING:
    from omni_core.bench.model_calls import ModelCall

PEERS = {"compile": "torch", "openvino": "openvino", "onnxruntime": "onnxruntime"}
"""Each peer, with the distribution that it needs. "eager" always runs: it is the reference."""
EXPORTED = ("openvino", "onnxruntime")
"""The peers that run a model after it has been exported to ONNX."""
ONNX_FILE = "model.onnx"
_INPUTS_FILE = "inputs.npz"


@dataclass(frozen=True)
class _Contender:
    start: Callable[[], Callable[[], Any]]
    """Optimizes or compiles the model, and returns the function to time."""
    notes: Callable[[], Result] = dict
    """Returns any further figures for the report."""


@dataclass
class ModelSession:
    """A ModelSession runs one contender on one model in a worker, and also times its set-up."""

    build: str
    """A reference to the function that returns the `ModelCall`."""
    contender: str
    platform: str
    threads: int
    folder: Path
    """Holds the exported model and its inputs."""

    def export(self) -> None:
        """Saves the model and its inputs for the exported peers."""
        import torch

        call = self._model_call()
        np.savez(self.folder / _INPUTS_FILE, *(tensor.numpy() for tensor in call.inputs))
        torch.onnx.export(call, call.inputs, self.folder / ONNX_FILE, verbose=False)

    def start(self) -> tuple[float, float, Any]:
        """Returns the seconds to set up, the seconds for the first call, and that call's output.

        Imports and loading are not part of the set-up time.
        """
        contender = self._load_exported() if self.contender in EXPORTED else self._load_in_torch()
        self._contender = contender
        started = time.perf_counter()
        self._function = contender.start()
        ready = time.perf_counter()
        output = np.array(self._function())
        first_call_seconds = time.perf_counter() - ready
        self._function()  # A second warm-up.
        reset_peak_memory()  # The peak should be the timed runs', not a compiler's.
        return ready - started, first_call_seconds, output

    def time(self) -> float:
        """Returns the seconds that one call takes."""
        started = time.perf_counter()
        self._function()
        return time.perf_counter() - started

    def finish(self) -> Result:
        """Returns the peak memory of the timed calls, and the contender's notes."""
        return {"peak_memory_bytes": peak_memory(), **self._contender.notes()}

    def _model_call(self) -> "ModelCall":
        import torch

        build = pkgutil.resolve_name(self.build)
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        call: ModelCall = build().eval()
        return call

    def _load_in_torch(self) -> _Contender:
        # An empty cache, so that the set-up time is a first run's.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder / "inductor")
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        import torch

        from omni_core.kernels.platforms import open_platform

        call = self._model_call()

        def start() -> Callable[[], Any]:
            function: Callable[..., Any] = call
            if self.contender == "omni":
                function = call.with_omni(self.platform)
            elif self.contender == "compile":
                function = torch.compile(call)
            return lambda: function(*call.inputs).numpy()

        def notes() -> Result:
            kernel_bytes, _ = open_platform(self.platform).platform.kernel_memory()
            return {"kernels": call.kernels(), "kernel_memory_bytes": kernel_bytes}

        return _Contender(start, notes) if self.contender == "omni" else _Contender(start)

    def _load_exported(self) -> _Contender:
        # Both report usage over the network unless they are stopped.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        inputs = list(np.load(self.folder / _INPUTS_FILE).values())
        load = _load_openvino if self.contender == "openvino" else _load_onnxruntime
        return load(str(self.folder / ONNX_FILE), inputs, self.threads)


def _load_openvino(model: str, inputs: list[Any], threads: int) -> _Contender:
    import openvino

    def start() -> Callable[[], Any]:
        config = {
            "INFERENCE_PRECISION_HINT": "f32",  # It would choose bfloat16 where it can.
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
        }
        request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    return _Contender(start)


def _load_onnxruntime(model: str, inputs: list[Any], threads: int) -> _Contender:
    import onnxruntime

    def start() -> Callable[[], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feed)[0]

    return _Contender(start)
