"""Loads a Whisper model onto its device, with its weights in the form that decodes fastest."""

from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Problem
from omni_core.checkpoints.whisper import load_whisper
from omni_core.config.settings import Settings
from omni_core.integrations.decoding.fused_decoder import reads_narrow_weights
from omni_core.kernels.selection import Selector
from omni_core.stages.transcribe.model import WhisperModel
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.pages import release
from omni_core.weights.offload.weight import forget, materialize, weight_of
from omni_core.weights.quantized.conversion import quantize_model
from omni_core.weights.quantized.layers import QuantizedLinear, repack_layers
from omni_core.weights.quantized.methods import quantize

_ROWS_AT_ONCE = 512


@torch.no_grad()
def load_model(name: str, settings: Settings, selector: Selector) -> tuple[WhisperModel, Any]:
    """Returns the model and its processor."""
    platform = selector.platform
    dtype = getattr(torch, settings.dtype)
    if settings.attention is not None:
        selector.named("attention", settings.attention)  # It refuses an unknown name.
    model, processor = load_whisper(name, settings)
    if settings.quantization:
        quantize_model(model, settings.quantization, platform, dtype)
    is_head_quantized = settings.quantization and settings.quantization.compact() == "int8"
    if is_head_quantized and platform.device_type == "cpu":
        _quantize_head(model, dtype)

    narrowed = []
    if dtype is torch.float32 and reads_narrow_weights(selector, torch.float16):
        narrowed = [weights for weights in _step_weights(model) if _narrow(weights)]
    for parameter in set(model.parameters()).difference(*narrowed):
        materialize(parameter)
        forget(parameter)
    _give_keys_a_bias(model)
    model.to(platform.device())
    repack_layers(model, platform)
    whisper = WhisperModel(model, selector, dtype, settings.attention)
    if settings.quantization and dtype is torch.float32 and _reads_float16_cache(selector, whisper):
        whisper.audio_cache_dtype = torch.float16
    trim()
    return whisper, processor


def _reads_float16_cache(selector: Selector, whisper: WhisperModel) -> bool:
    """Returns whether a kernel attends from float32 to an audio cache in float16.

    A batch reads more of that cache than of the weights. Beside quantized weights, its rounding
    is slight.
    """
    layer = whisper.layers[0]
    features = frozenset({"read_only", "float16_cache"})
    shape = (1, layer.heads, layer.head_dim)
    problem = Problem("paged_attention", whisper.device.type, torch.float32, features, shape)
    return not selector.choose(problem, None).is_reference


def _quantize_head(model: Any, dtype: torch.dtype) -> None:
    """Gives the head an int8 copy of the embedding that it shares.

    Up to whisper-base it is larger than the rest of the decoder, and each step reads all of it.
    """
    embedding = model.proj_out.weight
    model.proj_out = QuantizedLinear(quantize(embedding, "int8"), None, dtype)
    release(embedding)


def _step_weights(model: Any) -> list[list[Tensor]]:
    """Returns the float matrices that each decode step reads, by the product that reads them."""
    products = [[model.proj_out]]
    for layer in model.model.decoder.layers:
        own, cross = layer.self_attn, layer.encoder_attn
        products.append([own.q_proj, own.k_proj, own.v_proj])
        others = (own.out_proj, cross.q_proj, cross.out_proj, layer.fc1, layer.fc2)
        products += [[linear] for linear in others]
    return [
        [linear.weight for linear in product]
        for product in products
        if all(type(linear) is nn.Linear for linear in product)
    ]


def _narrow(parameters: list[Tensor]) -> bool:
    """Stores these matrices in float16 if that loses nothing, and returns whether it did.

    Whisper was trained in float16, and some of its checkpoints hold those values as float32. A
    step's speed is that of reading its weights, and the arithmetic stays in float32.
    """
    stored = [weight_of(parameter).base for parameter in parameters]
    narrow = [matrix.half() for matrix in stored]
    for matrix, copy in zip(stored, narrow, strict=True):
        pieces = zip(matrix.split(_ROWS_AT_ONCE), copy.split(_ROWS_AT_ONCE), strict=True)
        if not all(torch.equal(piece, rounded.to(piece.dtype)) for piece, rounded in pieces):
            return False
    for parameter, matrix, copy in zip(parameters, stored, narrow, strict=True):
        forget(parameter)
        parameter.data = copy
        release(matrix)
    return True


def _give_keys_a_bias(model: Any) -> None:
    """Adds biases of zero, so that on an accelerator K can join Q and V in one product."""
    for module in model.modules():
        if hasattr(module, "k_proj"):
            zeros = torch.zeros_like(module.v_proj.bias)
            module.k_proj.bias = nn.Parameter(zeros, requires_grad=False)
