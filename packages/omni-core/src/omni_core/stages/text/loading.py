"""Loads a causal language model for the embedded engine, and proves that it can run it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from omni_core.api import InputError, Linear, OmniError
from omni_core.config.settings import Settings
from omni_core.integrations.backbone import Backbone
from omni_core.integrations.decoder import Decoder, Piece, Step, unsupported
from omni_core.integrations.fused_decoder import FusedDecoder, is_fusable, reads_bfloat16
from omni_core.kernels.selection import Selector
from omni_core.plugin.errors import summarize

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


@torch.no_grad()
def load_decoder(folder: Path, settings: Settings, selector: Selector, replays: bool) -> Decoder:
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = getattr(torch, settings.dtype)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
        raise unsupported(f"it has {min(others)} layers")
    if getattr(config, "attn_temperature_tuning", False):
        raise unsupported("it takes a token's place in the batch for its position")
    fused = is_fusable(config)
    narrow = fused and dtype == torch.float32 and reads_bfloat16(selector) and _is_bfloat16(folder)
    stored = torch.bfloat16 if narrow else dtype
    model = load_weights(AutoModelForCausalLM, folder, config, settings, stored)
    model.to(selector.platform.device())
    if not model.is_backend_compatible():
        raise unsupported("it does not use transformers' attention interface")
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


def _is_bfloat16(folder: Path) -> bool:
    """By its files, since a configuration's word may be out of date."""
    found = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return found == {"BF16"}


def load_weights(
    kind: Any,
    folder: Path,
    config: Any,
    settings: Settings,
    dtype: torch.dtype,
    attention: str = "eager",
) -> Any:
    try:
        model, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation=attention,
            use_safetensors=None if settings.allow_pickle else True,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
    except (OmniError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"Could not load {folder} ({summarize(error)}). Check that it is complete, and made "
            "for the installed transformers."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder} lacks weights such as {missing[0]}. Download it again.")
    return model.eval().requires_grad_(False)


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
