"""Defines omni's own suites for an accelerator: attention, the fused operators, and offload."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from omni_core.api import (
    GroupNorm,
    GroupNormSilu,
    InputError,
    PagedAttention,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
)
from omni_core.bench.device import Comparison, DeviceSetup, device_suite
from omni_core.bench.model_calls import sdpa, span_and_mask
from omni_core.bench.offload import OffloadWorkload
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.optimize import optimize
from omni_core.kernels import reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.selection import Selector

_BATCH_TOKENS = 16384
_ATTENTION_WIDTH = 2048


def _attention(
    selector: Selector, title: str, qkv: Tensor, sdpa_options: dict[str, Any], **options: Any
) -> Comparison:
    q, k, v = qkv
    request = AttentionRequest(q, k, v, **options)
    peers: dict[str, Callable[[], Tensor]] = {"SDPA": partial(sdpa, q, k, v, **sdpa_options)}
    skipped = {}
    if "spans" not in options:
        # Each kernel but the reference is also a peer, called directly on prepared inputs.
        for kernel in selector.ranking("attention")[:-1]:
            try:
                choice = selector.choose(request.problem(), kernel.name)
                peers[kernel.name] = partial(choice.function, request.prepare(kernel))
            except InputError as refusal:
                skipped[kernel.name] = str(refusal)
    return Comparison(
        title,
        lambda: AttentionRequest(q, k, v, **options).run(selector, None)[0],
        lambda: [selector.choose(request.problem(), None).kernel.name],
        peers,
        q.dtype,
        skipped=skipped,
    )


def _dense_attention(setup: DeviceSetup) -> Iterator[Comparison]:
    for head_size, causal, full_length in product((64, 128), (False, True), (512, 2048, 16384)):
        batch = _BATCH_TOKENS // full_length
        length = full_length // setup.shrink
        heads = _ATTENTION_WIDTH // head_size
        title = f"{batch} x {length:,} tokens, {heads} heads of {head_size}"
        if causal:
            title += ", causal"
        qkv = setup.random(3, batch, length, heads, head_size)
        yield _attention(setup.selector, title, qkv, {"is_causal": causal}, causal=causal)


def _span_attention(setup: DeviceSetup) -> Iterator[Comparison]:
    length = _BATCH_TOKENS // setup.shrink
    span, mask = span_and_mask(length, setup.device)
    title = f"{length:,} tokens, 8 heads of 128, a span of a quarter; SDPA has the dense mask"
    qkv = setup.random(3, 1, length, 8, 128)
    yield _attention(setup.selector, title, qkv, {"attn_mask": mask}, spans=[[span]])


def _operators(setup: DeviceSetup) -> Iterator[Comparison]:
    selector = setup.selector
    dtype = setup.dtype
    tokens, width = 32768 // setup.shrink, 4096
    x = setup.random(1, tokens, width)
    other = setup.random(1, tokens, width)
    weight = setup.random(width)
    cos, sin = setup.random(2, 1, tokens, 128).float()
    heads = x.view(1, tokens, -1, 128)
    image = x.view(1, 128, -1, 1024)
    norm = GroupNorm(groups=32, epsilon=1e-6, weight=weight[:128], bias=weight[:128])
    # Each call, with the passes over a tensor of x's size that it cannot avoid.
    calls: list[tuple[Fused, int]] = [
        (RmsNormalization(input=x, epsilon=1e-6, weight=weight, dtype=dtype), 2),
        (Rope(input=heads, cos=cos, sin=sin, epsilon=1e-6, weight=weight[:128]), 2),
        (SwiGlu(input=x, gate=other), 3),
        (ScaledResidual(input=x, scale=weight.expand_as(x), residual=other, dtype=dtype), 3),
        (GroupNormSilu(input=image, norm=norm, dtype=dtype), 3),
    ]

    def run(call: Fused) -> Tensor:
        return selector.run(fused_problem(call), None, lambda kernel: call)[0]

    def kernels(call: Fused) -> list[str]:
        return [selector.choose(fused_problem(call), None).kernel.name]

    for call, passes in calls:
        yield Comparison(
            f"{call.operator}, {list(call.input.shape)}",
            partial(run, call),
            partial(kernels, call),
            {"reference": partial(reference.JUDGES[call.operator], call)},
            dtype,
            bytes_moved=passes * x.nbytes,
        )
    yield from _paged_decoding(setup)


def _paged_decoding(setup: DeviceSetup) -> Iterator[Comparison]:
    """Yields decode steps with an 8B model's heads, each of which reads 512 MiB of KV cache."""
    selector = setup.selector
    layout = selector.ranking("paged_attention")[0].limits.cache_layout
    indices = partial(torch.tensor, dtype=torch.int32, device=setup.device)
    for sequences, length in [(1, 512)] if setup.is_trial else [(4, 32768), (64, 2048)]:
        blocks = sequences * length // layout.block_tokens
        key_shape, value_shape = layout.shapes(blocks, key_heads=8, dim=128)
        call = PagedAttention(
            input=setup.random(sequences, 32, 128),
            key=setup.random(sequences, 8, 128),
            value=setup.random(sequences, 8, 128),
            key_cache=setup.random(*key_shape),
            value_cache=setup.random(*value_shape),
            blocks=indices(torch.randperm(blocks).view(sequences, -1).numpy()),
            sequences=indices(range(sequences)),
            positions=indices([length - 1] * sequences),
            scale=128**-0.5,
            layout=layout,
        )
        kernel = selector.choose(fused_problem(call), None).kernel.name
        yield Comparison(
            f"paged_attention, decoding {sequences} x {length:,} tokens",
            partial(selector.apply, call),
            partial(list, [kernel]),
            {"reference": partial(reference.JUDGES[call.operator], call)},
            setup.dtype,
            bytes_moved=(call.key.nbytes + call.value.nbytes) * length,
        )


def _layer_offloads(setup: DeviceSetup) -> Iterator[Comparison]:
    for workload in setup.workloads:
        yield from _layer_offload(setup, workload)


def _layer_offload(setup: DeviceSetup, workload: OffloadWorkload) -> Iterator[Comparison]:
    platform = setup.selector.backend.name
    device = setup.device
    # Long enough, by arithmetic, for a block's compute to outlast its copy on an H100.
    heads, layers, lengths = (1, 3, [64]) if setup.is_trial else (24, 10, [16_384, 32_761])
    with device:
        model = torch.nn.Module.to(workload.build(heads, layers), setup.dtype)
    offloaded = optimize(copy.deepcopy(model), platform=platform, offload="layer")
    grouped = copy.deepcopy(model).cpu()
    grouped.enable_group_offload(device, num_blocks_per_group=1, use_stream=not setup.is_trial)
    peers = {"resident": optimize(model, platform=platform), "diffusers' groups": grouped}
    for tokens in lengths:
        yield Comparison(
            f"layer offload, {layers} blocks of {heads} heads, {tokens:,} tokens",
            workload.step(offloaded, tokens, device),
            lambda: sorted(kernel_calls(offloaded)),
            {name: workload.step(peer, tokens, device) for name, peer in peers.items()},
            setup.dtype,
        )


ATTENTION = device_suite(_dense_attention)
SPANS = device_suite(_span_attention)
OPERATORS = device_suite(_operators)
OFFLOAD = device_suite(_layer_offloads)
