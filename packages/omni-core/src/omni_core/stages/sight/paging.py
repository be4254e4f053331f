"""Finds out at start-up how much of an image-text-to-text model the paged engine can run."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import Decoder, NotPageableError
from omni_core.integrations.decoding.fused_decoder import is_fusable
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.kernels.selection import Selector
from omni_core.plugin.errors import OmniError, summarize
from omni_core.stages.sight.embedding import PromptEmbedder
from omni_core.stages.text.engine import Prompt
from omni_core.stages.text.inputs import StepInputs, with_inputs
from omni_core.stages.text.loading import is_machine_fault, tolerance_of, verified_decoder

_PROBE_TOKENS = [3, 1, 4, 1, 5]
_FUSABLE_LAYER = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}


@dataclass(frozen=True)
class Paging:
    """Paging says which requests the paged engine takes. The rest use transformers' own cache."""

    decoder: Decoder | None
    """Runs text, unless the paged engine cannot hold the language model."""
    embedder: PromptEmbedder | None
    """Prepares pictures for that decoder, unless they need more than it gives."""
    reason: str = ""
    """Why either is missing."""


class _LanguageModel(Backbone):
    """The language model of a larger one, which embeds its own tokens."""

    has_multimodal_rope = False

    def __init__(self, model: Any) -> None:
        super().__init__(model.get_decoder(), model.get_output_embeddings())
        self.whole_forward: Any = None
        """The larger model's forward, if that does more to text than its two parts do."""

    def forward(
        self, input_ids: Tensor | None = None, logits_to_keep: Any = slice(None), **inputs: Any
    ) -> Any:
        if self.whole_forward is not None:
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else 0
            return self.whole_forward(input_ids=input_ids, logits_to_keep=kept, **inputs)
        states = self.model(input_ids=input_ids, **inputs).last_hidden_state
        return SimpleNamespace(logits=self.lm_head(states[:, logits_to_keep]))


@torch.no_grad()
def plan_paging(
    model: Any, probe: Mapping[str, Any] | None, config: StageConfig, selector: Selector
) -> Paging:
    """Returns what of the model has proved to give its stock results on the paged engine.

    `probe` is the processor's output for some picture, without its pixels, if there is a processor.
    """
    try:
        language_model = _language_model_of(model)
    except Exception as error:  # A model may raise anything when it is given no picture.
        return Paging(None, None, _reason_of(error))
    embedder, prompt, reason = None, None, ""
    if probe is not None:
        try:
            embedder, prompt = _embed_without_pixels(model, language_model, probe)
        except Exception as error:
            reason = _reason_of(error)
    if reason:
        widen_weights(model, getattr(torch, config.settings.dtype))
    language_model.has_multimodal_rope = prompt is not None and prompt.positions is not None
    try:
        decoder = _decoder_of(language_model, config, selector)
    except Exception as error:
        return Paging(None, None, _reason_of(error))
    if prompt is None or _matches_on_pictures(decoder, prompt):
        return Paging(decoder, embedder, reason)
    widen_weights(model, decoder.dtype)
    language_model.has_multimodal_rope = False
    decoder = _decoder_of(language_model, config, selector)
    return Paging(decoder, None, "its logits for pictures differ on the paged engine")


def widen_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Gives a float32 model's matrices that dtype, since only our kernels read narrower ones."""
    if dtype == torch.float32:
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.dtype == torch.bfloat16:
                layer.weight.data = layer.weight.data.float()


def _reason_of(error: Exception) -> str:
    """Returns why a trial failed, or raises its error again if the model is not the cause."""
    if is_machine_fault(error):
        raise error
    if isinstance(error, NotPageableError):
        return error.reason
    return f"it fails a trial without pixels ({summarize(error)})"


def _language_model_of(model: Any) -> _LanguageModel:
    from transformers import GenerationMixin

    if model.config.is_encoder_decoder:
        raise NotPageableError("it is an encoder-decoder model")
    if type(model).generate is not GenerationMixin.generate:
        raise NotPageableError("it has a `generate` of its own")
    if model.get_decoder() is model or not hasattr(model.get_decoder(), "layers"):
        raise NotPageableError("its language model is not a module of the usual form")
    language_model = _LanguageModel(model)
    ids = torch.tensor([_PROBE_TOKENS], device=model.device)
    with _WideningLinears():
        stock = model(input_ids=ids, use_cache=False).logits
        if not torch.equal(language_model(ids, use_cache=False).logits.to(stock), stock):
            language_model.whole_forward = model.forward  # It may cap or scale the logits.
    return language_model


def _embed_without_pixels(
    model: Any, language_model: _LanguageModel, probe: Mapping[str, Any]
) -> tuple[PromptEmbedder, Prompt]:
    """Tries the probe's tokens and sizes, which settle masks and positions, on the model.

    Its pixels are left out, since a vision tower can take most of a minute on a CPU.
    """
    if language_model.whole_forward is not None:
        raise NotPageableError("it changes its language model's inputs or logits")
    ids = probe["input_ids"]
    inputs = {**probe, "input_ids": ids * (ids < model.get_input_embeddings().num_embeddings)}
    embedder = PromptEmbedder(model, language_model.model)
    prompt = embedder(inputs, pause=lambda: None)
    embedder.takes_positions = prompt.positions is not None
    return embedder, prompt


def _decoder_of(language_model: _LanguageModel, config: StageConfig, selector: Selector) -> Decoder:
    dtype = getattr(torch, config.settings.dtype)
    replays = not config.values.get("enforce_eager")
    is_narrow = dtype == torch.float32 and language_model.lm_head.weight.dtype == torch.bfloat16
    may_fuse = language_model.whole_forward is None and (
        is_fusable(language_model.config) or _is_fusable_but_for_rope(language_model)
    )
    return verified_decoder(language_model, selector, dtype, replays, may_fuse, is_narrow)


def _is_fusable_but_for_rope(language_model: _LanguageModel) -> bool:
    """Returns whether it has Llama's layers, with multimodal rope over whole heads."""
    config = language_model.config
    rope = getattr(config, "rope_parameters", None) or {}
    if "mrope_section" not in rope or rope.get("partial_rotary_factor", 1) != 1:
        return False
    return getattr(config, "hidden_act", None) == "silu" and all(
        dict(layer.named_children()).keys() == _FUSABLE_LAYER
        and hasattr(layer.mlp, "gate_proj")
        and hasattr(layer.self_attn, "q_proj")
        for layer in language_model.model.layers
    )


def _matches_on_pictures(decoder: Decoder, prompt: Prompt) -> bool:
    """Returns whether embeddings, at a picture's positions, give the stock model's logits."""
    rows = np.unique(np.linspace(0, len(prompt.tokens) - 1, decoder.layout.block_tokens, dtype=int))
    ids = torch.arange(len(rows), device=decoder.device)
    embeddings = decoder.model.get_input_embeddings()(ids).flip(1).to(decoder.dtype)
    rope = np.tile(np.arange(len(rows)), (3, 1))
    stock_inputs = {"inputs_embeds": embeddings[None], "use_cache": False}
    if prompt.positions is not None:
        rope = prompt.positions.cpu().numpy()[:, rows]
        stock_inputs["position_ids"] = prompt.positions[:, None, rows]
    everywhere = np.arange(len(rows))
    inputs = StepInputs(rope.astype(np.float32), everywhere, embeddings, everywhere[:0], None)
    step = decoder.step_of([SequenceChunk([0] * len(rows), 0, [0], True)])
    try:
        logits = decoder(with_inputs(step, decoder, inputs))[0].float()
    except (OmniError, RuntimeError, ValueError, IndexError) as error:
        if is_machine_fault(error):
            raise
        return False
    with _WideningLinears():
        # With a mask, transformers does not take jumps in the positions for several sequences.
        mask = torch.ones_like(ids)[None]
        stock = decoder.model(**stock_inputs, attention_mask=mask).logits[0, -1].float()
    return bool((logits - stock).norm() <= tolerance_of(decoder) * stock.norm())


class _WideningLinears(TorchFunctionMode):
    """Lets a stock forward compute in float32 with matrices that are kept in bfloat16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            args = (args[0], args[1].to(args[0].dtype), *args[2:])
        return func(*args, **kwargs or {})
