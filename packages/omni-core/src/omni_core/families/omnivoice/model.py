"""Loads the makers' OmniVoice, and runs its `generate` seeded, bounded and without padding."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_stated_quantization,
    explaining_failures,
    find_weights,
    load_weights,
)
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.weights import TRANSFORMERS, Weights, choose_weights
from omni_core.config.settings import Settings
from omni_core.integrations.routing import route
from omni_core.integrations.transformers_attention import IMPLEMENTATION
from omni_core.media.audio import Samples
from omni_core.plugin.errors import summarize

MAX_MINUTES = 30
MAX_TOKENS = 4096
"""In one pass: a piece of the text, the reference, and the sound that is being made."""

_TWO_ROWS = "omni_two_rows"
_CODEC_FOLDER = "audio_tokenizer"
_CODEC = "eustlb/higgs-audio-v2-tokenizer"  # The makers' choice for a checkpoint that has none.


def check_omnivoice(repository: Repository, settings: Settings) -> Weights:
    """Refuses what needs no weights to know, and returns the weights to download."""
    check_stated_quantization(repository)
    repository.download_metadata()
    repository.download_metadata(_CODEC_FOLDER)
    check_vocabulary(repository, "")
    return find_weights(repository, settings)


def _download(repository: Repository, settings: Settings) -> tuple[Path, Path]:
    """Returns the folders of the model and of its codec."""
    weights = check_omnivoice(repository, settings)
    if repository.has_folder(_CODEC_FOLDER):
        codec = _download_codec(repository, _CODEC_FOLDER, settings)
    else:
        codec = open_model(_CODEC, None, lambda other: _download_codec(other, "", settings))
    weights.download()
    return repository.folder, codec


def _download_codec(repository: Repository, subfolder: str, settings: Settings) -> Path:
    repository.download_metadata(subfolder)
    choose_weights(repository, subfolder, _for_codec(settings), TRANSFORMERS).download()
    return repository.folder / subfolder


def _for_codec(settings: Settings) -> Settings:
    return replace(settings, dtype="float32")


def load_omnivoice(name: str, settings: Settings, device: torch.device) -> Any:
    """In the steps of the makers' loader, which would accept pickles and missing weights."""
    try:
        with warnings.catch_warnings(action="ignore"):  # pydub misses an ffmpeg that it never runs.
            from omnivoice.models import omnivoice as makers
    except (ImportError, OSError) as error:
        raise OmniError(
            f"OmniVoice needs its makers' package ({summarize(error)}). Install "
            "`omni-core[omnivoice]`."
        ) from error
    folder, codec = open_model(name, settings.revision, partial(_download, settings=settings))
    bare = SimpleNamespace(from_pretrained=partial(makers.OmniVoice.from_pretrained, train=True))
    model = load_weights(bare, folder, None, settings, getattr(torch, settings.dtype), "sdpa")
    kind = makers.HiggsAudioV2TokenizerModel
    model.audio_tokenizer = load_weights(kind, codec, None, _for_codec(settings), torch.float32)
    with explaining_failures(name):
        model.text_tokenizer = makers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if "<|text_start|>" not in model.text_tokenizer.get_vocab():
        raise InputError(f"{name!r} lacks OmniVoice's tokenizer. Download it again.")
    model.sampling_rate = model.audio_tokenizer.config.sample_rate
    model.duration_estimator = makers.RuleDurationEstimator()
    model.audio_tokenizer.semantic_model.set_attn_implementation("sdpa")
    route(model.to(device), settings)
    makers.AttentionInterface.register(_TWO_ROWS, _attend_apart)
    model.llm.config._attn_implementation_internal = _TWO_ROWS
    return model


def speak(model: Any, seed: int, on_step: Callable[[], None], **arguments: Any) -> Samples:
    """`arguments` are those of `generate`. One call at a time."""
    _check_duration(model, **arguments)
    stock_forward, stock_inputs = model.forward, model._prepare_inference_inputs
    noise, frames = _Noise(seed), 0

    def inputs(text: str, target_frames: int, *others: Any) -> Any:
        nonlocal frames
        made, frames = stock_inputs(text, target_frames, *others), target_frames
        if (length := made["input_ids"].shape[-1]) > MAX_TOKENS:
            raise InputError(
                f"One stretch of the text comes to {length} tokens with its sound, over "
                f"{MAX_TOKENS}. Add punctuation, and check that `ref_text` is the whole transcript."
            )
        return made

    def forward(input_ids: Tensor, audio_mask: Tensor, attention_mask: Tensor) -> Any:
        noise.__exit__(None, None, None)  # type: ignore[no-untyped-call]  # It slows every call.
        try:
            on_step()
            return SimpleNamespace(logits=_unpadded(stock_forward, input_ids, audio_mask, frames))
        finally:
            noise.__enter__()  # type: ignore[no-untyped-call]

    vars(model).update(forward=forward, _prepare_inference_inputs=inputs)
    try:
        with noise:
            sound: Samples = model.generate(**arguments)[0]
    except ValueError as error:
        if "zero-size array" not in str(error):
            raise
        return np.zeros(0, np.float32)  # All of it was silence, which is cut.
    finally:
        del vars(model)["forward"], vars(model)["_prepare_inference_inputs"]
    return sound.astype(np.float32)


def _check_duration(model: Any, text: str, voice_clone_prompt: Any, speed: float, **_: Any) -> None:
    voice = voice_clone_prompt
    pace = (voice.ref_text, voice.ref_audio_tokens.shape[-1]) if voice else (None, None)
    frames = model._estimate_target_tokens(text, *pace, speed)
    if (minutes := frames / model.audio_tokenizer.config.frame_rate / 60) > MAX_MINUTES:
        raise InputError(
            f"The speech would last {minutes:.0f} minutes, over {MAX_MINUTES}. Shorten the text, "
            "and check that `ref_text` is the whole transcript."
        )


def _unpadded(forward: Callable[..., Any], ids: Tensor, is_audio: Tensor, frames: int) -> Tensor:
    """The second row, for guidance, has only the frames that are being made. The makers pad it to
    the length of the first, which also has the text and the reference. Here they go end to end."""
    length = ids.shape[-1]
    places = torch.arange(length + frames, device=ids.device)
    logits: Tensor = forward(
        input_ids=torch.cat([ids[:1], ids[1:, :, :frames]], dim=-1),
        audio_mask=torch.cat([is_audio[:1], is_audio[1:, :frames]], dim=-1),
        attention_mask={"full_attention": [length, frames]},  # It reaches `_attend_apart` as it is.
        position_ids=(places % length)[None],
    ).logits[0]
    if logits.isnan().any():
        raise OmniError(f"OmniVoice made NaN in {logits.dtype}. Choose the dtype float32.")
    rows = logits.new_zeros(2, len(logits), length, logits.shape[-1])
    rows[0], rows[1, :, :frames] = logits[:, :length], logits[:, length:]
    return rows


def _attend_apart(
    module: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], **others: Any
) -> tuple[Tensor, None]:
    """Each row sees all of itself, so no mask is needed, which fast kernels would refuse."""
    from transformers import AttentionInterface

    known, others = AttentionInterface(), others | {"is_causal": False}
    attend = known.get(IMPLEMENTATION) or known["sdpa"]
    rows = zip(*(own.split_with_sizes(lengths, 2) for own in (query, key, value)), strict=True)
    return torch.cat([attend(module, *row, None, **others)[0] for row in rows], dim=1), None


class _Noise(TorchFunctionMode):
    """The makers draw from the device's global generator, which other threads share."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.rand_like:
            return func(*args, **kwargs or {})
        drawn = torch.empty_like(args[0], device="cpu").uniform_(generator=self._generator)
        return drawn.to(args[0].device)
