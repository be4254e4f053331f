"""Loads a causal language model for the embedded engine, and proves that it can run it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from omni_core.api import Linear, OmniError
from omni_core.checkpoints.pretrained import check_stated_quantization, find_weights, load_weights
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.text import TextModel, open_text_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import Decoder, Piece, Step, unsupported
from omni_core.integrations.decoding.fused_decoder import FusedDecoder, is_fusable, reads_bfloat16
from omni_core.kernels.selection import Selector

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_NO_ATTENTION_INTERFACE = "it does not use transformers' attention interface"
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def open_for_engine(config: StageConfig, weights: bool = True) -> TextModel:
    """Opens a stage's model. What its engine cannot run is refused before the weights download."""
    is_embedded = config.values.get("engine") != "vllm"
    check = partial(_check_embedded, settings=config.settings) if is_embedded else None
    return open_text_model(config.model or "", config.settings, check, weights)


def _check_embedded(repository: Repository, config: Any, settings: Settings) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    check_stated_quantization(repository)
    if hasattr(config, "thinker_config"):
        return  # The Thinker's stage hands the engine a decoder of its own making.
    if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
        raise unsupported(f"it has {min(others)} layers")
    if getattr(config, "attn_temperature_tuning", False):
        raise unsupported("it takes a token's place in the batch for its position")
    if settings.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return  # Its class is known only once its own code has run.
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(f"transformers has no causal language model for {config.model_type}")
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not kind.is_backend_compatible():
        raise unsupported(_NO_ATTENTION_INTERFACE)


@torch.no_grad()
def load_decoder(folder: Path, settings: Settings, selector: Selector, replays: bool) -> Decoder:
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = getattr(torch, settings.dtype)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    fused = is_fusable(config)
    narrow = (
        fused
        and dtype == torch.float32
        and reads_bfloat16(selector)
        and _is_bfloat16(folder, settings)
    )
    stored = torch.bfloat16 if narrow else dtype
    model = load_weights(AutoModelForCausalLM, folder, config, settings, stored)
    model.to(selector.platform.device())
    if not model.is_backend_compatible():
        raise unsupported(_NO_ATTENTION_INTERFACE)
    for parameter in model.parameters():
        if narrow and parameter.ndim == 1:
            parameter.data = parameter.data.float()
    return _proven(model, selector, dtype, replays, fused, narrow)


@torch.no_grad()
def decoder_of(model: Backbone, settings: Settings, selector: Selector, replays: bool) -> Decoder:
    fused = model.config.hidden_act == "silu"
    return _proven(model, selector, getattr(torch, settings.dtype), replays, fused, narrow=False)


def _proven(
    model: Any, selector: Selector, dtype: torch.dtype, replays: bool, fused: bool, narrow: bool
) -> Decoder:
    if fused and _matches_stock(decoder := FusedDecoder(model, selector, dtype, replays)):
        return decoder
    if _matches_stock(stock := Decoder(model.float() if narrow else model, selector, dtype)):
        return stock
    raise unsupported("in a batch, its logits differ from those that it gives alone")


def longest_sequence(decoder: Decoder) -> int:
    """Beyond it, the model has no positions, or a result would depend on the batch."""
    config = decoder.model.config.get_text_config()
    limits = [getattr(config, "max_position_embeddings", None) or 2048]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # It changes every position's angle past this one.
        limits.append(rope.get("original_max_position_embeddings") or limits[0])
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and not any(window for *_, window in decoder.layers):  # Only its mask would say so.
        limits.append(getattr(config, "sliding_window", None) or limits[0])
    return int(min(limits))


def _is_bfloat16(folder: Path, settings: Settings) -> bool:
    """By its files, since a configuration's word may be out of date."""
    found = set()
    for path in find_weights(Repository.local(folder), settings).files_at_hand():
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return found == {"BF16"}


def _matches_stock(decoder: Decoder) -> bool:
    """A sequence in two steps, beside another. That shows any state kept outside the KV cache."""
    tokens, other = [3, 1, 4, 1, 5], [2, 7]
    decoder.allocate(2)
    first = [Piece(other, 0, [0], True), Piece(tokens[:3], 0, [1], False)]
    second = [Piece(other[:1], 2, [0], True), Piece(tokens[3:], 3, [1], True)]
    ours = [decoder(Step.of(pieces, decoder.device)) for pieces in (first, second)][1][1].float()
    with _Widened(decoder):
        output = decoder.model(torch.tensor([tokens], device=decoder.device), use_cache=False)
    expected = output.logits[0, -1].float()
    pairs = [(ours, expected)]
    if decoder.hidden_layer is not None:
        pairs.append((decoder.hidden[-1].float(), output.hidden[-1].float()))
    decoder.patch.routes.clear()
    if not expected.isfinite().all():
        raise OmniError("The model's output has NaNs. Try --dtype float32, and check the weights.")
    return all((x - y).norm() <= _TOLERANCE[decoder.dtype] * y.norm() for x, y in pairs)


class _Widened(TorchFunctionMode):
    """Lets the stock forward compute in float32 with matrices that are kept in bfloat16."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._decoder = decoder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and args[0].dtype != args[1].dtype:
            return self._linear(*args)
        output = func(*args, **kwargs or {})
        return output.to(self._decoder.dtype) if func is functional.embedding else output

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        call = Linear(input=x.flatten(0, -2), weight=weight, bias=bias)
        return self._decoder.apply(call, len(weight)).view(*x.shape[:-1], -1)
