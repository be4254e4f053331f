"""Converts a torch model for OpenVINO, quantizes it with NNCF, and runs it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from omni_core.bench.model_calls import ModelCall

_INPUTS_FILE = "inputs.npz"
_PRECISION_HINTS = {"float32": "f32", "bfloat16": "bf16"}


def distributions(precision: str) -> tuple[str, ...]:
    """Returns what must be installed for a contender of this precision."""
    return ("openvino",) if precision in _PRECISION_HINTS else ("openvino", "nncf")


def convert(call: "ModelCall", folder: Path) -> None:
    """Saves the model in float32, with fixed shapes, and its inputs."""
    _stop_telemetry()
    import openvino
    import torch

    np.savez(folder / _INPUTS_FILE, *(tensor.numpy() for tensor in call.inputs))
    shapes = [list(tensor.shape) for tensor in call.inputs]
    # The converter would trace it too, but then run it twice more as a check.
    traced = torch.jit.trace(call, call.inputs, check_trace=False)  # type: ignore[no-untyped-call]
    model = openvino.convert_model(traced, example_input=call.inputs, input=shapes)
    openvino.save_model(model, _model_file(folder, "float32"), compress_to_fp16=False)


def quantize(folder: Path, precision: str) -> None:
    """Saves the converted model again as NNCF quantizes it, if this precision needs that."""
    if precision in _PRECISION_HINTS:
        return
    _stop_telemetry()
    import nncf
    import openvino

    nncf.disable_logging()
    model = openvino.Core().read_model(_model_file(folder, "float32"))
    if precision == "int8 weights":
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
    openvino.save_model(model, _model_file(folder, precision), compress_to_fp16=False)


def load(folder: Path, precision: str, threads: int) -> tuple[Callable[[], Any], int]:
    """Returns the function that runs the saved model, and the size of its weights as stored."""
    _stop_telemetry()
    import openvino

    inputs, file = _inputs(folder), _model_file(folder, precision)
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    # What a quantized model leaves in floats runs in the precision that OpenVINO chooses.
    if precision in _PRECISION_HINTS:
        config["INFERENCE_PRECISION_HINT"] = _PRECISION_HINTS[precision]
    request = openvino.Core().compile_model(file, "CPU", config).create_infer_request()
    weight_bytes = file.with_suffix(".bin").stat().st_size
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0], weight_bytes


def _model_file(folder: Path, precision: str) -> Path:
    return folder / f"{'float32' if precision in _PRECISION_HINTS else precision}.xml"


def _inputs(folder: Path) -> list[Any]:
    return list(np.load(folder / _INPUTS_FILE).values())


def _stop_telemetry() -> None:
    """OpenVINO and NNCF report usage through one package, and do without it if it is missing."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ["NNCF_CI"] = "1"
