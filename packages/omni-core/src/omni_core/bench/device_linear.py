"""Defines the suite that times quantized matrix products on an accelerator."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn import functional

from omni_core.api import Linear
from omni_core.bench.device import Comparison, DeviceSetup, device_suite
from omni_core.kernels.linear import linear_problem
from omni_core.weights.quantized.methods import quantize

# Rows, input features and output features.
_SHAPES = (
    (4096, 3072, 3072),  # An image transformer at 1024x1024: a projection, and its feed-forward.
    (4096, 3072, 12288),
    (4096, 12288, 3072),
    (32768, 1536, 1536),  # A small video transformer, and then a large one, at 480p.
    (32768, 1536, 8960),
    (32768, 5120, 5120),
    (1, 4096, 14336),  # A language model that decodes one token.
)
_METHODS = ("int8", "fp8", "int4")
_TRIAL_WIDTH = 64


def _products(setup: DeviceSetup) -> Iterator[Comparison]:
    for rows, inputs, outputs in _SHAPES:
        if setup.is_trial:
            inputs = _TRIAL_WIDTH
        x = setup.random(max(rows // setup.shrink, 1), inputs)
        matrix = setup.random(outputs // setup.shrink, inputs) * inputs**-0.5
        for method in _METHODS:
            yield _product(setup, x, matrix, method)


def _product(setup: DeviceSetup, x: Tensor, matrix: Tensor, method: str) -> Comparison:
    selector = setup.selector
    weight = quantize(matrix, method)
    bias = setup.random(len(matrix)) * 0.1
    call = Linear(input=x, weight=selector.platform.repack(weight), bias=bias)
    # The peer has the same weights, so omni's error is what its kernel adds.
    dense = weight.dequantize().to(x.dtype)
    return Comparison(
        f"{method}, {len(x):,} x {matrix.shape[1]:,} to {len(matrix):,}",
        partial(selector.apply, call),
        lambda: [selector.choose(linear_problem(call), None).kernel.name],
        {"torch, unquantized": partial(functional.linear, x, dense, bias)},
        x.dtype,
        added_error=weight.format.product_tolerance,
    )


SUITE = device_suite(_products)
