"""Defines the suite for transformer blocks at their real widths, which families supply."""

from collections.abc import Iterator

from omni_core.bench.real_size.lineup import REFERENCE, compare, lineup_table, wrong_output
from omni_core.bench.real_size.session import Setup
from omni_core.bench.suite import Result, Suite, SuiteRun

SETUPS = {
    REFERENCE: Setup("torch", "float32"),
    "omni": Setup("omni", "float32"),
    "omni int8": Setup("omni", "int8"),
    "torch dynamic int8": Setup("torch", "int8"),
    "OpenVINO int8": Setup("openvino", "int8"),
    "OpenVINO int8 weights": Setup("openvino", "int8 weights"),
    "eager bfloat16": Setup("torch", "bfloat16"),
    "omni bfloat16": Setup("omni", "bfloat16"),
    "omni int8, bfloat16": Setup("omni", "int8 in bfloat16"),
    # This is OpenVINO's own choice, where the processor has bfloat16.
    "OpenVINO int8, bfloat16": Setup("openvino", "int8 in bfloat16"),
}
_ROUNDS = 3


def _run(run: SuiteRun) -> Iterator[Result]:
    return compare(SETUPS, run.workloads, run, _ROUNDS)


SUITE = Suite(run=_run, table=lineup_table, fault=wrong_output)
