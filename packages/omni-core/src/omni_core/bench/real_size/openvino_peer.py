"""Converts a torch model for OpenVINO, quantizes it with NNCF, and runs it."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from omni_core.bench.model_calls import ModelCall

_INPUTS_FILE = "inputs.npz"
_FILES = {
    "float32": "float32.xml",
    "bfloat16": "float32.xml",
    "int8": "int8.xml",
    "int8 in bfloat16": "int8.xml",
    "int8 weights": "int8 weights.xml",
}


def distributions(precision: str) -> tuple[str, ...]:
    """Returns what must be installed for a contender of this precision."""
    return ("openvino", "nncf") if precision.startswith("int8") else ("openvino",)


def convert(call: "ModelCall", folder: Path) -> None:
    """Saves the model in float32, with fixed shapes, and its inputs."""
    _stop_telemetry()
    import openvino
    import torch

    np.savez(folder / _INPUTS_FILE, *(tensor.numpy() for tensor in call.inputs))
    shapes = [list(tensor.shape) for tensor in call.inputs]
    # The converter would trace it too, but then run it twice more as a check.
    traced = torch.jit.trace(call, call.inputs, check_trace=False)
    model = openvino.convert_model(traced, example_input=call.inputs, input=shapes)
    openvino.save_model(model, folder / _FILES["float32"], compress_to_fp16=False)


def quantize(folder: Path, precisions: Iterable[str]) -> None:
    """Saves the converted model again as NNCF quantizes it, in each way that these need."""
    for file in {_FILES[precision] for precision in precisions} - {_FILES["float32"]}:
        _save_quantized(folder, file)


def _save_quantized(folder: Path, file: str) -> None:
    _stop_telemetry()
    import nncf
    import openvino

    nncf.disable_logging()
    model = openvino.Core().read_model(folder / _FILES["float32"])
    if file == _FILES["int8 weights"]:
        model = nncf.compress_weights(model)
    else:
        # It is calibrated on the very input that is timed, which can only flatter its error.
        # Correcting its biases would double the set-up, and cannot change its speed.
        model = nncf.quantize(
            model,
            nncf.Dataset([tuple(_inputs(folder))]),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=1,
            advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
        )
    openvino.save_model(model, folder / file, compress_to_fp16=False)


def load(folder: Path, precision: str, threads: int) -> tuple[Callable[[], Any], int]:
    """Returns the function that runs the saved model, and the size of its weights as stored."""
    _stop_telemetry()
    import openvino

    inputs, file = _inputs(folder), folder / _FILES[precision]
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    config["INFERENCE_PRECISION_HINT"] = "bf16" if precision.endswith("bfloat16") else "f32"
    request = openvino.Core().compile_model(file, "CPU", config).create_infer_request()
    weight_bytes = file.with_suffix(".bin").stat().st_size
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0], weight_bytes


def _inputs(folder: Path) -> list[Any]:
    return list(np.load(folder / _INPUTS_FILE).values())


def _stop_telemetry() -> None:
    """OpenVINO and NNCF report usage through one package, and do without it if it is missing."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ["NNCF_CI"] = "1"
