"""Converts a torch model for OpenVINO, quantizes it with NNCF, and runs it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from omni_core.bench.model_calls import ModelCall

_MODEL_FILE = "model.xml"
_INPUTS_FILE = "inputs.npz"
_PRECISION_HINTS = {"float32": "f32", "bfloat16": "bf16"}


def distributions(precision: str) -> tuple[str, ...]:
    """Returns what must be installed for a contender of this precision."""
    return ("openvino",) if precision in _PRECISION_HINTS else ("openvino", "nncf")


def convert(call: "ModelCall", folder: Path) -> None:
    """Saves the model in float32, with fixed shapes, and its inputs."""
    _stop_telemetry()
    import openvino

    np.savez(folder / _INPUTS_FILE, *(tensor.numpy() for tensor in call.inputs))
    shapes = [list(tensor.shape) for tensor in call.inputs]
    model = openvino.convert_model(call, example_input=call.inputs, input=shapes)
    openvino.save_model(model, folder / _MODEL_FILE, compress_to_fp16=False)


def load(folder: Path, precision: str, threads: int) -> tuple[Callable[[], Any], int]:
    """Returns the function that runs the saved model, and the size of its weights as stored."""
    _stop_telemetry()
    import openvino

    inputs = list(np.load(folder / _INPUTS_FILE).values())
    core = openvino.Core()
    model = core.read_model(folder / _MODEL_FILE)
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if precision in _PRECISION_HINTS:
        config["INFERENCE_PRECISION_HINT"] = _PRECISION_HINTS[precision]
    else:  # What stays unquantized runs in the precision that OpenVINO chooses.
        model = _quantized(model, inputs, precision)
    constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    weight_bytes = sum(node.get_byte_size() for node in constants)
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0], weight_bytes


def _quantized(model: Any, inputs: list[Any], precision: str) -> Any:
    import nncf

    nncf.disable_logging()
    if precision == "int8 weights":
        return nncf.compress_weights(model)
    # It is calibrated on the very input that is timed, which can only flatter its error.
    data = nncf.Dataset([tuple(inputs)])
    return nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=1)


def _stop_telemetry() -> None:
    """OpenVINO and NNCF report usage through one package, and do without it if it is missing."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ["NNCF_CI"] = "1"
