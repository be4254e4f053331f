"""Opens ONNX Runtime sessions for voices, which are optional and so imported on first use."""

import os
from collections.abc import Mapping
from typing import Any

from omni_core.plugin.errors import OmniError, summarize


def require_piper(extra: str = "piper") -> None:
    """Imports Piper with ONNX Runtime's telemetry off, or says which extra installs it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    try:
        import onnx  # noqa: F401
        import onnxruntime
        import piper  # noqa: F401
    except ImportError as error:
        raise OmniError(
            f"Speech needs piper-tts, which is GPL-3.0 and so optional ({summarize(error)}). "
            f"Install `omni-core[{extra}]`."
        ) from error
    onnxruntime.disable_telemetry_events()


def open_session(model: bytes | str) -> Any:
    """Returns a session on the CPU for a graph or its path, with as many threads as torch has."""
    import onnxruntime
    import torch

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # It would keep a plan for every length of text.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session: Any, inputs: Mapping[str, Any], is_long: bool = False) -> list[Any]:
    """Returns a session's outputs. After a long call, it gives the call's memory back.

    Short calls reuse each other's memory, since getting it anew takes a tenth of their time.
    """
    import onnxruntime

    options = onnxruntime.RunOptions()
    if is_long:
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    outputs: list[Any] = session.run(None, inputs, options)
    return outputs


def describe_session(session: Any) -> dict[str, Any]:
    """Returns the settings in force in a session, for a stage's `effective`."""
    return {
        "dtype": {"tensor(float)": "float32"}.get(session.get_outputs()[0].type),
        "device": session.get_providers()[0].removesuffix("ExecutionProvider").lower(),
        "threads": session.get_session_options().intra_op_num_threads,
    }
