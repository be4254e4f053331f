"""On real weights, int8 stays close to float32, and int4 is no worse than llama.cpp's Q4_0."""

from dataclasses import replace

from omni_core.bench import accuracy


def test_smollm2_keeps_the_promised_accuracy():
    contenders = ("int8", "int4", accuracy.PLAIN_Q4_0)
    case = replace(accuracy.language_case(passages=1), contenders=contenders)
    result = accuracy.measure(case, "cpu")
    rows = result["methods"]
    assert 0 < rows["int8"]["kl"] < 0.005
    assert rows["int4"]["kl"] < rows[accuracy.PLAIN_Q4_0]["kl"]
    assert all(kernel.startswith("cpu.") for row in rows.values() for kernel in row["kernels"])
    assert accuracy.fault("SmolLM2", result) is None

    rows["int4"]["kl"] = 1
    assert "less accurate" in accuracy.fault("SmolLM2", result)
    rows["int8"]["kl"] = float("nan")
    assert "over 0.005" in accuracy.fault("SmolLM2", result)
