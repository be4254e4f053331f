"""The child process of `omni doctor`: computes on one backend, and compares with float64."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from omni_core.api import Convolution, GroupNorm, OmniError
from omni_core.config.settings import resolve
from omni_core.kernels import reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.convolution import convolution_problem
from omni_core.kernels.limits import outline
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.selection import FAILED_FIRST_USE, difference
from omni_core.plugin.errors import summarize


def self_test(name: str) -> str:
    selector = open_platform(name)
    platform, device = selector.platform, selector.platform.device()
    dtype = getattr(torch, resolve({}, selector.backend.defaults).dtype)
    torch.manual_seed(0)
    shapes = [(1, 256, 2, 64)] * 3 + [(1, 32, 32, 32), (32, 32, 3, 3)]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]

    def calls(*inputs: torch.Tensor) -> tuple[AttentionRequest, Convolution]:
        query, key, value, image, weight = inputs
        plain = Convolution(input=image, weight=weight, padding=(1, 1, 1, 1))
        fused = replace(plain, norm=GroupNorm(groups=8, epsilon=1e-5), silu=True)
        return AttentionRequest(query, key, value, spans=[[(64, 128)]]), fused

    attention, convolution = calls(*(tensor.to(device) for tensor in tensors))
    exact_attention, exact_convolution = calls(*(tensor.double() for tensor in tensors))
    problem = convolution_problem(convolution, outline("convolution", convolution.input))
    runs = [
        attention.run(selector, None),
        selector.run(problem, None, lambda kernel: convolution),
    ]
    platform.synchronize()
    exact = [
        reference.attention(exact_attention.prepare(reference.KERNELS["attention"])),
        reference.convolution(exact_convolution),
    ]
    for (output, choice), expected in zip(runs, exact, strict=True):
        # A GPU's float32 may be TF32, which is as coarse as float16.
        judged = torch.float16 if dtype == torch.float32 and device.type != "cpu" else dtype
        if fault := difference(output.cpu().to(judged), expected.to(judged)):
            raise OmniError(f"the {choice.kernel.operator} kernel {choice.kernel.name} {fault}")
        for kernel, reason in choice.route.refusals:
            if reason.startswith(FAILED_FIRST_USE):
                raise OmniError(f"{kernel}: {reason}")
    kernels = ", ".join(f"{c.kernel.operator} on {c.kernel.name}" for _, c in runs)
    free = platform.memory()[0] / 2**30
    return f"{kernels} ({selector.architecture}, {free:.0f} GiB free)"


if __name__ == "__main__":
    verdict = Path(sys.argv[2])
    try:
        verdict.write_text(self_test(sys.argv[1]))
    except Exception as error:
        verdict.write_text(summarize(error))
        sys.exit(1)
