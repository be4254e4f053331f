"""The work that is measured on an accelerator. On a CPU it is shrunk, to try the suites out."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import (
    GroupNorm,
    GroupNormSilu,
    InputError,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
)
from omni_core.bench import memory_cases
from omni_core.bench.device import Comparison
from omni_core.config.settings import resolve
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.optimize import optimize
from omni_core.kernels import reference
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.selection import Selector


class _Setting:
    def __init__(self, selector: Selector) -> None:
        torch.manual_seed(0)
        self.device = selector.platform.device()
        self.dtype = getattr(torch, resolve({}, selector.backend.defaults).dtype)
        self.shrink = 64 if self.device.type == "cpu" else 1

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def _attention(
    selector: Selector, title: str, qkv: Tensor, dense: dict[str, Any], **options: Any
) -> Comparison:
    q, k, v = qkv
    request = AttentionRequest(q, k, v, **options)
    peers: dict[str, Callable[[], Tensor]] = {"SDPA": partial(_sdpa, q, k, v, **dense)}
    skipped = {}
    # Each kernel is also a peer, called directly on inputs that are already prepared.
    for kernel in selector.ranking("attention")[:-1] if "spans" not in options else ():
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


def _dense_attention(selector: Selector) -> Iterator[Comparison]:
    on = _Setting(selector)
    for dim, causal, length in product((64, 128), (False, True), (512, 2048, 16384)):
        batch, length, heads = 16384 // length, length // on.shrink, 2048 // dim
        title = f"{batch} x {length:,} tokens, {heads} heads of {dim}{', causal' * causal}"
        qkv = on.random(3, batch, length, heads, dim)
        yield _attention(selector, title, qkv, {"is_causal": causal}, causal=causal)


def _spans(selector: Selector) -> Iterator[Comparison]:
    on = _Setting(selector)
    length = 16384 // on.shrink
    first, last = length * 3 // 8, length * 5 // 8
    mask = torch.ones(length, length, dtype=torch.bool, device=on.device).tril()
    mask[first:last, :last] = True
    title = f"{length:,} tokens, 8 heads of 128, a span of a quarter; SDPA has the dense mask"
    qkv = on.random(3, 1, length, 8, 128)
    yield _attention(selector, title, qkv, {"attn_mask": mask}, spans=[[(first, last)]])


def _operators(selector: Selector) -> Iterator[Comparison]:
    on = _Setting(selector)
    tokens, width, dtype = 32768 // on.shrink, 4096, on.dtype
    x, other, weight = on.random(1, tokens, width), on.random(1, tokens, width), on.random(width)
    cos, sin = on.random(2, 1, tokens, 128).float()
    heads, image = x.view(1, tokens, -1, 128), x.view(1, 128, -1, 1024)
    norm = GroupNorm(groups=32, epsilon=1e-6, weight=weight[:128], bias=weight[:128])
    # With the passes over a tensor of x's size that each cannot avoid.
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


def _h3_vae(selector: Selector) -> Iterator[Comparison]:
    from diffusers import AutoencoderKLMiniMaxH3

    on = _Setting(selector)
    small = {"decoder_num_layers": 1, "decoder_num_attention_heads": 2} if on.shrink > 1 else {}
    with on.device:
        stock = AutoencoderKLMiniMaxH3(**small).eval()
    for name, weight in stock.named_parameters():
        if name.endswith(("scale1", "scale2")):  # They start at zero, which would hide errors.
            weight.detach().normal_(std=0.1)
    height, width = (4, 6) if small else (28, 40)
    latents = on.random(1, 24, 7, height, width).float()
    optimized = optimize(copy.deepcopy(stock), platform=selector.backend.name)

    def decode(vae: Any) -> Any:
        with torch.autocast(on.device.type, on.dtype, enabled=on.dtype != torch.float32):
            return vae.decode(latents).sample

    yield Comparison(
        f"MiniMax-H3 VAE decode to 22x{height * 16}x{width * 16}, float32 weights under autocast",
        partial(decode, optimized),
        lambda: sorted(kernel_calls(optimized)),
        {"eager": partial(decode, stock)},
        on.dtype,
    )


def _layer_offload(selector: Selector) -> Iterator[Comparison]:
    on, name = _Setting(selector), selector.backend.name
    # Long enough, by arithmetic, for a block's compute to outlast its copy on an H100.
    heads, layers, lengths = (1, 3, [64]) if on.shrink > 1 else (24, 10, [16_384, 32_761])
    with on.device:
        model = torch.nn.Module.to(memory_cases.transformer(heads, layers), on.dtype)
    ours = optimize(copy.deepcopy(model), platform=name, offload="layer")
    theirs = copy.deepcopy(model).cpu()
    theirs.enable_group_offload(on.device, num_blocks_per_group=1, use_stream=on.shrink == 1)
    peers = {"resident": optimize(model, platform=name), "diffusers' groups": theirs}
    for tokens in lengths:
        yield Comparison(
            f"layer offload, {layers} blocks of {heads} heads, {tokens:,} tokens",
            memory_cases.step(ours, tokens, on.device),
            lambda: sorted(kernel_calls(ours)),
            {title: memory_cases.step(peer, tokens, on.device) for title, peer in peers.items()},
            on.dtype,
        )


SUITES: dict[str, Callable[[Selector], Iterator[Comparison]]] = {
    "device-attention": _dense_attention,
    "device-spans": _spans,
    "device-operators": _operators,
    "device-vae": _h3_vae,
    "device-offload": _layer_offload,
}
