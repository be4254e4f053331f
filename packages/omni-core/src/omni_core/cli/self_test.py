"""This child process of `omni doctor` computes on one backend, and compares with float64."""

import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from omni_core.api import Convolution, GroupNorm, OmniError
from omni_core.config.settings import resolve
from omni_core.kernels import reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.convolution import convolution_problem
from omni_core.kernels.limits import general_problem
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.tolerances import difference
from omni_core.plugin.errors import summarize

_ATTENTION_SHAPE = (1, 256, 2, 64)
_IMAGE_SHAPE = (1, 32, 32, 32)
_FILTER_SHAPE = (32, 32, 3, 3)


def self_test(name: str) -> str:
    """Runs an attention and a fused convolution, and returns which kernels ran them.

    Raises:
        OmniError: A result is wrong, or a kernel was retired on its first use.
    """
    selector = open_platform(name)
    device = selector.platform.device()
    dtype_name = resolve({}, selector.backend.defaults).dtype
    dtype = getattr(torch, dtype_name)
    torch.manual_seed(0)
    shapes = [_ATTENTION_SHAPE] * 3 + [_IMAGE_SHAPE, _FILTER_SHAPE]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]

    attention, convolution = _calls(tensor.to(device) for tensor in inputs)
    problem = convolution_problem(convolution, general_problem("convolution", convolution.input))
    runs = [attention.run(selector, None), selector.run(problem, None, lambda kernel: convolution)]
    selector.platform.synchronize()

    exact_attention, exact_convolution = _calls(tensor.double() for tensor in inputs)
    exact_outputs = [
        reference.attention(exact_attention.prepare(reference.KERNELS["attention"])),
        reference.convolution(exact_convolution),
    ]
    # A GPU's float32 may be TF32, which is as coarse as float16.
    precision = torch.float16 if dtype == torch.float32 and device.type != "cpu" else dtype
    for (output, choice), exact in zip(runs, exact_outputs, strict=True):
        if fault := difference(output.cpu().to(precision), exact.to(precision)):
            raise OmniError(f"the {choice.kernel.operator} kernel {choice.kernel.name} {fault}")
    if retired := selector.retired():
        raise OmniError("; ".join(f"{kernel}: {fault}" for kernel, fault in retired.items()))

    kernels = ", ".join(f"{choice.kernel.operator} on {choice.kernel.name}" for _, choice in runs)
    free_bytes, _ = selector.platform.memory()
    summary = f"{kernels} ({selector.architecture}, {free_bytes / 2**30:.0f} GiB free)"
    device_default = selector.platform.default_dtype()
    if device_default is not None:
        summary += f"; the default dtype is {dtype_name}: {device_default.reason}"
    return summary


def _calls(inputs: Iterable[Tensor]) -> tuple[AttentionRequest, Convolution]:
    query, key, value, image, weight = inputs
    norm = GroupNorm(groups=8, epsilon=1e-5)
    return (
        AttentionRequest(query, key, value, spans=[[(64, 128)]]),
        Convolution(input=image, weight=weight, padding=(1, 1, 1, 1), norm=norm, silu=True),
    )


if __name__ == "__main__":
    backend_name, verdict = sys.argv[1], Path(sys.argv[2])
    try:
        verdict.write_text(self_test(backend_name))
    except Exception as error:
        verdict.write_text(summarize(error))
        sys.exit(1)
