"""Loads a causal language model for the embedded engine, and proves whether paging holds it."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from omni_core.api import InputError, Linear, OmniError
from omni_core.checkpoints.headers import read_headers
from omni_core.checkpoints.pretrained import (
    check_model_quantization,
    find_weights,
    read_config,
)
from omni_core.checkpoints.quantized.declaration import declaration_of
from omni_core.checkpoints.quantized.find import names_gguf
from omni_core.checkpoints.quantized.language_model import QuantizedLanguageModel
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.text import (
    EngineCheck,
    TextModel,
    causal_skeleton,
    check_text_model,
    open_quantized,
    open_text_model,
)
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.distributed.language_model import divide_language_model
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import Decoder, NotPageableError
from omni_core.integrations.decoding.division import division_of
from omni_core.integrations.decoding.fused_decoder import (
    FusedDecoder,
    is_fusable,
    reads_narrow_weights,
)
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.integrations.patch import Routing, patch_of
from omni_core.integrations.routing import route_linears
from omni_core.internals.generation import use_default_attention
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.kernels.selection import Selector
from omni_core.mesh.world import Mesh
from omni_core.planning.decoding_memory import (
    DEFAULT_CONTEXT_LENGTH,
    context_length,
    longrope_length,
)
from omni_core.plugin.errors import summarize
from omni_core.stages.text.quantization import check_quantization, load_causal_model
from omni_core.stages.text.ranks import check_division, turn_to_load
from omni_core.weights.quantized.conversion import quantize_model
from omni_core.weights.quantized.layers import QuantizedLinear, repack_layers

log = logging.getLogger("omni_core")

NAN_OUTPUT = "The model's output has NaNs. Try --dtype float32, and check the weights."
NO_LORA_ON_RANKS = (
    "The embedded engine takes no `lora` with `tensor_parallel_size`. Remove one of them, or set "
    "`engine: vllm`."
)

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_PRODUCT_ERRORS_IN_A_MODEL = 4
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


class UnpagedModel(NamedTuple):
    """An UnpagedModel is a loaded model that the paged engine cannot hold, and the reason."""

    model: Any
    reason: str


def open_for_engine(config: StageConfig, builds_backbone: bool = False) -> TextModel:
    """Opens a stage's model, and refuses what its engine cannot run before the weights download.

    A stage that builds a `Backbone` for the embedded engine vouches for the architecture itself.
    """
    check = _engine_check(config, builds_backbone)
    return open_text_model(config.model or "", config.settings, check)


def check_for_engine(config: StageConfig, builds_backbone: bool = False) -> None:
    """Refuses what `open_for_engine` would, and downloads no weights."""
    check = _engine_check(config, builds_backbone)
    folder = check_text_model(config.model or "", config.settings, check)
    if config.parallel.tensor > 1 and folder is not None and not builds_backbone:
        stored = open_quantized(folder, config.settings)
        if stored is not None:  # Only its files say where its weights can be cut.
            check_division(stored.skeleton(), config)


def _engine_check(config: StageConfig, builds_backbone: bool) -> EngineCheck | None:
    def check(repository: Repository, model_config: Any) -> None:
        is_read_by_omni = config.settings.quantized_files or declaration_of(repository)
        if builds_backbone or not is_read_by_omni:
            check_model_quantization(repository)
        check_quantization(model_config, config.settings, builds_backbone)
        if not builds_backbone:
            _check_is_causal(model_config, config.settings)
        if config.parallel.tensor > 1 and config.settings.lora:
            raise InputError(NO_LORA_ON_RANKS)
        if config.parallel.tensor > 1 and not builds_backbone:
            if reason := reason_not_to_page(model_config, config.settings):
                raise NotPageableError(reason)
            skeleton = causal_skeleton(model_config, config.settings)
            if skeleton is not None:
                check_division(skeleton, config)

    if config.values.get("engine") != "vllm":
        return check
    if names_gguf(config.model or ""):
        raise InputError(
            f"{config.model!r} is a GGUF file, which only the embedded engine loads. Set "
            "`engine: embedded`, or give vLLM the model's original folder or id."
        )
    return None


def _check_is_causal(config: Any, settings: Settings) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not _has_own_class(config, settings):
        raise InputError(
            f"transformers has no causal language model for {config.model_type}. Choose another "
            "model, or call this one yourself, after optimize()."
        )


def _has_own_class(config: Any, settings: Settings) -> bool:
    return settings.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def reason_not_to_page(config: Any, settings: Settings) -> str | None:
    """Returns why the paged engine cannot hold a causal model, if its config and class show it."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if reason := _reason_in_config(config):
        return reason
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if _has_own_class(config, settings):
        model_class = causal_skeleton(config, settings)
    if model_class is not None and not model_class.is_backend_compatible():
        return "it does not use transformers' attention interface"
    return None


def _reason_in_config(config: Any) -> str | None:
    config = config.get_text_config()
    other_types = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if other_types:
        return f"it has {min(other_types)} layers"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the cache"
    if getattr(config, "kv_lora_rank", None):
        return "it has latent attention"
    return None


@torch.no_grad()
def load_model(
    folder: Path, settings: Settings, selector: Selector, replays: bool, ranks: Mesh
) -> Decoder | UnpagedModel:
    """Loads a causal language model, and returns a checked decoder if paging can hold it.

    `folder` may also be a GGUF file. With `replays`, the decoder may capture its steps and replay
    them. Each of several `ranks` keeps only its share of the model, which then must be paged.
    """
    dtype = getattr(torch, settings.dtype)
    quantized = open_quantized(folder, settings)
    if quantized:
        config = quantized.config
    else:
        config = read_config(str(folder), folder, settings.trust_remote_code)
    reason = reason_not_to_page(config, settings)
    may_fuse = not reason and is_fusable(config)
    # Weights that are stored in bfloat16 lose nothing by staying so, and are quicker to read.
    keeps_bfloat16 = (
        may_fuse
        and not longrope_length(config)  # Its long sequences run on the stock forward.
        and dtype == torch.float32
        and reads_narrow_weights(selector, torch.bfloat16)
        and (quantized is not None or _is_stored_in_bfloat16(folder, settings))
    )
    with turn_to_load(ranks, folder):
        if quantized:
            model = _load_quantized(quantized, settings, selector, keeps_bfloat16)
        else:
            weight_dtype = torch.bfloat16 if keeps_bfloat16 else dtype
            # A decoder is checked against eager attention, which ignores none of a layer's options.
            attention = None if reason else "eager"
            model = load_causal_model(folder, config, settings, weight_dtype, attention)
            if settings.quantization:
                quantize_model(model, settings.quantization, selector.platform, dtype)
        divide_language_model(model, ranks.tensor)
        model.to(selector.platform.device())
    repack_layers(model, selector.platform)
    if keeps_bfloat16:
        for parameter in model.parameters():
            if parameter.ndim == 1 and parameter.is_floating_point():
                parameter.data = parameter.data.float()
    try:
        if reason:
            raise NotPageableError(reason)
        return verified_decoder(model, selector, dtype, replays, may_fuse, keeps_bfloat16)
    except NotPageableError as error:
        if ranks.tensor.size > 1:
            raise
        if not reason:  # Its configuration gave no cause, so the fault may be in a kernel.
            log.warning("The model runs on the slower, unpaged engine, since %s.", error.reason)
        use_default_attention(model)
        return UnpagedModel(model, error.reason)


def _load_quantized(
    stored: QuantizedLanguageModel, settings: Settings, selector: Selector, keeps_bfloat16: bool
) -> Any:
    """Loads a model from quantized files. A GGUF file of plain floats may be quantized next."""
    dtype = getattr(torch, settings.dtype)
    kept = {torch.bfloat16} if keeps_bfloat16 else set()
    if settings.quantization_on_load is None:
        return stored.load(dtype, unwidened=kept)
    model = stored.load(dtype, unwidened={torch.bfloat16, torch.float16})
    quantize_model(model, settings.quantization_on_load, selector.platform, dtype)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dtype not in kept:
            parameter.data = parameter.data.to(dtype)
    return model


@torch.no_grad()
def decoder_of(model: Backbone, settings: Settings, selector: Selector, replays: bool) -> Decoder:
    """Returns a decoder for a backbone that is already loaded, after checking it."""
    may_fuse = model.config.hidden_act == "silu"
    return verified_decoder(
        model, selector, getattr(torch, settings.dtype), replays, may_fuse, keeps_bfloat16=False
    )


def verified_decoder(
    model: Any,
    selector: Selector,
    dtype: torch.dtype,
    replays: bool,
    may_fuse: bool,
    keeps_bfloat16: bool,
) -> Decoder:
    """Returns the fastest decoder that gives the same logits as the model's own forward.

    Raises:
        NotPageableError: There is none.
    """
    if reason := _reason_in_config(model.config):
        raise NotPageableError(reason)
    routing = Routing(selector.backend.name)
    if may_fuse:
        if _quantization_error(model):  # The stock forward would expand every matrix.
            route_linears(model, routing)
        fused_decoder = FusedDecoder(model, selector, dtype, replays)
        if _matches_stock(fused_decoder):
            return fused_decoder
    route_linears(model, routing)
    replays = replays and not division_of(model).is_divided  # No graph may hold its hooks' sums.
    reason = "in a batch, its logits differ from those that it gives alone"
    try:
        decoder = Decoder(model.float() if keeps_bfloat16 else model, selector, dtype, replays)
        if _matches_stock(decoder):
            return decoder
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, OmniError) or is_machine_fault(error):
            raise
        reason = f"its forward fails on a packed batch ({summarize(error)})"
    raise NotPageableError(reason)


def is_machine_fault(error: BaseException) -> bool:
    """Returns whether memory or the device failed, so that a trial says nothing about a model."""
    device_error = getattr(torch, "AcceleratorError", MemoryError)
    is_host_full = "DefaultCPUAllocator" in str(error)  # torch has no class for this.
    return isinstance(error, MemoryError | device_error) or is_host_full or is_out_of_memory(error)


def longest_sequence(decoder: Decoder) -> int:
    """Returns the longest sequence that the decoder can run.

    Beyond it, the model has no positions, or a result would depend on the batch.
    """
    config = decoder.model.config.get_text_config()
    limits = [context_length(config) or DEFAULT_CONTEXT_LENGTH]
    limits.append(longrope_length(config) or limits[0])
    layer_types = getattr(config, "layer_types", None)
    may_slide = not layer_types or "sliding_attention" in layer_types
    # The decoder applies only the windows that layers state, so it must stay within any other.
    if may_slide and not any(layer.window for layer in decoder.layers):
        limits.append(getattr(config, "sliding_window", None) or limits[0])
    return int(min(limits))


def _is_stored_in_bfloat16(folder: Path, settings: Settings) -> bool:
    """Reads the files' headers, since the dtype in a configuration may be out of date."""
    files = find_weights(Repository.local(folder), settings).downloaded_files()
    return {header.dtype for header in read_headers(files).values()} == {"BF16"}


def _matches_stock(decoder: Decoder) -> bool:
    """Returns whether the decoder gives the logits of the model's own forward.

    It runs a sequence in two steps, beside another, which exposes any state that the model keeps
    outside the KV cache.
    """
    tokens = [3, 1, 4, 1, 5]
    neighbour = [2, 7]
    decoder.allocate(2)
    first_step = [SequenceChunk(neighbour, 0, [0], True), SequenceChunk(tokens[:3], 0, [1], False)]
    second_step = [
        SequenceChunk(neighbour[:1], 2, [0], True),
        SequenceChunk(tokens[3:], 3, [1], True),
    ]
    decoder(decoder.step_of(first_step))
    logits = decoder(decoder.step_of(second_step))[1].float()
    with _MixedPrecision(decoder):
        output = decoder.model(torch.tensor([tokens], device=decoder.device), use_cache=False)
    expected = output.logits[0, -1].float()
    pairs = [(logits, expected)]
    if decoder.hidden_layer is not None:
        pairs.append((decoder.hidden[-1].float(), output.hidden[-1].float()))
    for module in decoder.model.modules():
        if (patch := patch_of(module)) is not None:
            patch.routes.clear()
    if not expected.isfinite().all():
        raise OmniError(NAN_OUTPUT)
    tolerance = tolerance_of(decoder)
    matches = all((ours - stock).norm() <= tolerance * stock.norm() for ours, stock in pairs)
    return all(decoder.division.ranks.all_gather_values(matches))


def tolerance_of(decoder: Decoder) -> float:
    """Returns how far two right computations of a decoder's logits may differ, for their norm."""
    return tolerance_of_model(decoder.model, decoder.dtype)


def tolerance_of_model(model: Any, dtype: torch.dtype) -> float:
    """Returns the same for any model that computes in this dtype."""
    return _TOLERANCE[dtype] + _quantization_error(model)


def _quantization_error(model: Any) -> float:
    """Returns how far two right results may differ because kernels quantize their inputs.

    The least difference in an input can change how it is rounded, and each layer adds such errors.
    """
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    one_product = max((layer.format.product_tolerance for layer in layers), default=0.0)
    return _PRODUCT_ERRORS_IN_A_MODEL * one_product


class _MixedPrecision(TorchFunctionMode):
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
