"""omni and its peers, each set up for float32 on the CPU with the same number of threads."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from omni_core.bench.cases import Workload

PEERS = {"compile": "torch", "openvino": "openvino", "onnxruntime": "onnxruntime"}
"""With the distribution that each needs. "eager" always runs: it is the reference."""
EXPORTED = ("openvino", "onnxruntime")


@dataclass(frozen=True)
class Job:
    case: str
    contender: str
    platform: str
    threads: int
    folder: Path
    """Holds the exported model and its inputs."""


@dataclass(frozen=True)
class Contender:
    start: Callable[[], Callable[[], Any]]
    """Optimizes or compiles, and returns the function to time."""
    notes: Callable[[], dict[str, Any]] = dict


def load(job: Job) -> Contender:
    """Does the imports and loading that are not part of the set-up time."""
    return _exported(job) if job.contender in EXPORTED else _in_torch(job)


def export(job: Job) -> None:
    import torch

    workload = _workload(job)
    np.savez(job.folder / "inputs.npz", *(tensor.numpy() for tensor in workload.inputs))
    torch.onnx.export(workload, workload.inputs, job.folder / "model.onnx", verbose=False)


def _workload(job: Job) -> "Workload":
    import torch

    from omni_core.bench.cases import CASES

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    return CASES[job.case].build()


def _in_torch(job: Job) -> Contender:
    # An empty cache, so that the set-up time is a first run's.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job.folder / "inductor")
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    import torch

    from omni_core.kernels.platforms import open_platform

    workload = _workload(job)

    def start() -> Callable[[], Any]:
        function: Callable[..., Any] = workload
        if job.contender == "omni":
            function = workload.with_omni(job.platform)
        elif job.contender == "compile":
            function = torch.compile(workload)
        return lambda: function(*workload.inputs).numpy()

    def notes() -> dict[str, Any]:
        held, _ = open_platform(job.platform).platform.kernel_memory()
        return {"kernels": workload.kernels(), "kernel_memory_bytes": held}

    return Contender(start, notes if job.contender == "omni" else dict)


def _exported(job: Job) -> Contender:
    # Both report usage over the network unless they are stopped.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    model = str(job.folder / "model.onnx")
    inputs = list(np.load(job.folder / "inputs.npz").values())
    if job.contender == "openvino":
        import openvino

        def start() -> Callable[[], Any]:
            config = {
                "INFERENCE_PRECISION_HINT": "f32",  # It would choose bfloat16 where it can.
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_NUM_THREADS": job.threads,
            }
            request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
            return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    else:
        import onnxruntime

        def start() -> Callable[[], Any]:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = job.threads
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
            return lambda: session.run(None, feed)[0]

    return Contender(start)
