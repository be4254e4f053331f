"""Compiles each kernel's usual launches for the architecture in argv, with no device."""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import omni_triton.launch
from omni_core import api
from omni_core.testing.linear_cases import random_weight
from omni_core.testing.paged_steps import PagedChunk, paged_call
from omni_cuda.platform import CudaPlatform
from omni_rocm.platform import RocmPlatform


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def calls():
    tokens, weight, dtype = empty(2, 300, 2048), empty(2048), torch.bfloat16
    intervals = api.KeyIntervals(*empty(2, 2, 300, dtype=torch.int32))
    for dim, half in ((64, torch.float16), (128, dtype), (256, dtype)):
        x = empty(2, 300, 8, dim, dtype=half)
        yield "attention", api.Attention(query=x, key=x, value=x, scale=1.0, intervals=intervals)
    yield "rms_norm", api.RmsNormalization(input=tokens, epsilon=1e-5, weight=weight, dtype=dtype)
    for width, interleaved in ((96, False), (128, True)):
        cos, sin = empty(2, 1, 300, width, dtype=torch.float32)
        x, norm = tokens.view(2, 300, 16, 128), {"epsilon": 1e-5, "weight": weight[:128]}
        yield "rope", api.Rope(input=x, cos=cos, sin=sin, interleaved=interleaved, **norm)
    yield "swiglu", api.SwiGlu(input=tokens[..., :1024], gate=tokens[..., 1024:])
    parts = {"input": tokens, "scale": weight.expand_as(tokens), "residual": tokens.float()}
    yield "scaled_residual", api.ScaledResidual(**parts, dtype=torch.float32)
    norm = api.GroupNorm(groups=32, epsilon=1e-5, weight=weight[:128], bias=weight[:128])
    for image in (empty(1, 128, 64, 64), empty(1, 64, 64, 128).movedim(3, 1)):
        yield "group_norm_silu", api.GroupNormSilu(input=image, norm=norm, dtype=dtype)
    matrices = {"gate_and_up": empty(128, 1536, 2048), "down": empty(128, 2048, 768)}
    for x in (tokens[0, :1], tokens[0]):
        routing = {"chosen": empty(len(x), 8, dtype=torch.int64), "weights": empty(len(x), 8)}
        yield "experts", api.Experts(input=x, residual=x, **matrices, **routing)
    yield from block_sparse_calls()
    yield from paged_calls()
    yield from linear_calls(tokens.flatten(0, 1))


def block_sparse_calls():
    """FastH3's sizes at two lengths, which must share one compilation, and the largest tiles."""
    for blocks, global_blocks, choices, size, dim in (
        (5, 1, 1, 64, 128),
        (48, 16, 7, 64, 128),
        (5, 1, 2, 128, 128),
        (5, 1, 2, 64, 256),
    ):
        x = empty(1, blocks * size, 2, dim)
        call = api.BlockSparseAttention(
            input=x,
            key=x,
            value=x,
            scale=1.0,
            block_size=size,
            block_lengths=empty(blocks, dtype=torch.int32),
            global_blocks=global_blocks,
            chosen=empty(1, 2, blocks - global_blocks, choices, dtype=torch.int32),
        )
        yield "block_sparse_attention", call


def paged_calls():
    """Two models. The first takes steps whose sizes Triton would specialize on, if it were let."""
    layout, mixed = api.CacheLayout(tokens_first=True), [PagedChunk(40, 1), PagedChunk(3, 9)]
    for chunks, window in (
        (mixed, None),
        ([PagedChunk(0, 2)], 1),
        ([PagedChunk(250, 1)] * 16, 100),
    ):
        call = paged_call(chunks, layout, (8, 2, 128), torch.bfloat16, window=window)
        yield "paged_attention", call
    call.batch.lengths = torch.ones(17, dtype=torch.int32)[1:]  # As a slice of one upload.
    yield "paged_attention", call
    yield "paged_attention", paged_call(mixed, layout, (8, 4, 256), torch.float16, softcap=50.0)


def linear_calls(x):
    norm = api.InputNorm(epsilon=1e-6, centered=True, scale=x[:2], shift=x[:2])
    fused = {"norm": norm, "activation": "gelu_tanh", "gate": x[:2]}
    for name, weight_format in (("int8", api.Int8Format(256)), ("fp8", api.Fp8Format())):
        weight = random_weight(weight_format, 2048, 2048)
        yield f"{name}_linear", api.Linear(input=x[:2], weight=weight)
        yield f"{name}_linear", api.Linear(input=x.repeat(8, 1), weight=weight, **fused)
    for weight_format, rows in ((api.Fp8Format(), 2), (api.GgufFormat("Q4_K"), 600)):
        weight = random_weight(weight_format, 16, 2048)
        yield "weight_only_linear", api.Linear(input=x[:rows], weight=weight)


def spilled_bytes(binary):
    """The memory that each thread needs for what does not fit in its registers."""
    if "amdgcn" in binary.asm:
        return int(re.search(r"ScratchSize: (\d+)", binary.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.kernel)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(rb"STACK:(\d+)", subprocess.check_output(command))[1])


def main(architecture):
    if architecture.startswith("gfx"):
        platform, target = RocmPlatform(), GPUTarget("hip", architecture, 64)
    else:
        platform, target = CudaPlatform(), GPUTarget("cuda", int(architecture[3:]), 32)
    platform.architecture = lambda: architecture
    # With a driver that only names its target, Triton specializes arguments as a launch would.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    compiled = {}

    def build(kernel, grid, *args, **options):
        binary = kernel.warmup(*args, grid=grid, **options)
        compiled[name].append(
            {
                "hash": binary.hash,
                "spilled": spilled_bytes(binary),
                "bytes": len(binary.kernel),
                "shared": binary.metadata.shared,
                "assembly": binary.asm["amdgcn" if target.backend == "hip" else "ptx"],
            }
        )

    kernels = {kernel.name: kernel for kernel in platform.kernels()}
    with mock.patch.object(omni_triton.launch, "launch", build):
        for operator, call in calls():
            name = f"triton.{operator}"
            if architecture in kernels[name].limits.architectures:
                compiled.setdefault(name, [])
                kernels[name].load()(call)
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(sys.argv[1])
