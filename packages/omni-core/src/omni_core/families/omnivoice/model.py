"""Loads the makers' OmniVoice, and runs its `generate` seeded, bounded and without padding."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omni_core.api import InputError, MemoryEstimate, OmniError
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_model_quantization,
    explaining_failures,
    find_weights,
    load_weights,
)
from omni_core.checkpoints.repository import Repository
from omni_core.checkpoints.sizes import loaded_bytes
from omni_core.checkpoints.weights import TRANSFORMERS, WeightFiles, choose_weights
from omni_core.config.settings import Settings
from omni_core.integrations.routing import route
from omni_core.integrations.transformers_attention import ROUTED_SDPA
from omni_core.internals.attention_interface import set_attention_implementation
from omni_core.internals.voice_cloning import estimate_speech_frames, watching_speech_inputs
from omni_core.media.samples import Samples
from omni_core.planning.decoding_memory import DecoderShape
from omni_core.plugin.errors import summarize

MAX_MINUTES = 30
MAX_TOKENS = 4096
"""The most tokens in one pass: a piece of the text, the reference, and the sound being made."""

_BYTES_PER_LOGIT = 12  # In float32, with the copies that guidance makes.
_ROWWISE_ATTENTION = "omni_two_rows"
_CODEC_FOLDER = "audio_tokenizer"
_DEFAULT_CODEC = "eustlb/higgs-audio-v2-tokenizer"
"""The makers' choice of codec for a checkpoint that has none."""


def check_omnivoice(repository: Repository, settings: Settings) -> WeightFiles:
    """Checks the checkpoint without downloading its weights, and returns those to download."""
    check_model_quantization(repository)
    repository.download_metadata()
    repository.download_metadata(_CODEC_FOLDER)
    check_vocabulary(repository, "")
    return find_weights(repository, settings)


def estimate_omnivoice(repository: Repository, settings: Settings) -> MemoryEstimate:
    """Returns the memory of the model and its codec, and of the longest pass with guidance."""

    def codec_bytes(codec: Repository, subfolder: str = "") -> int:
        weights = choose_weights(codec, subfolder, _for_codec(settings), TRANSFORMERS)
        return loaded_bytes(weights, torch.float32)

    dtype = getattr(torch, settings.dtype)
    weight_bytes = loaded_bytes(find_weights(repository, settings), dtype)
    if repository.has_folder(_CODEC_FOLDER):
        weight_bytes += codec_bytes(repository, _CODEC_FOLDER)
    else:
        weight_bytes += open_model(_DEFAULT_CODEC, None, codec_bytes)
    config = repository.read_json("config.json")
    shape = DecoderShape.of(SimpleNamespace(**config["llm_config"]))
    tokens = 2 * MAX_TOKENS
    logits = tokens * config["num_audio_codebook"] * config["audio_vocab_size"]
    working_bytes = shape.activation_bytes(tokens, dtype.itemsize) + logits * _BYTES_PER_LOGIT
    return MemoryEstimate(weight_bytes=weight_bytes, working_bytes=working_bytes)


def _download(repository: Repository, settings: Settings) -> tuple[Path, Path]:
    """Returns the folders of the model and of its codec."""
    weights = check_omnivoice(repository, settings)
    if repository.has_folder(_CODEC_FOLDER):
        codec = _download_codec(repository, _CODEC_FOLDER, settings)
    else:
        codec = open_model(_DEFAULT_CODEC, None, lambda other: _download_codec(other, "", settings))
    weights.download()
    return repository.folder, codec


def _download_codec(repository: Repository, subfolder: str, settings: Settings) -> Path:
    repository.download_metadata(subfolder)
    choose_weights(repository, subfolder, _for_codec(settings), TRANSFORMERS).download()
    return repository.folder / subfolder


def _for_codec(settings: Settings) -> Settings:
    return replace(settings, dtype="float32")


def load_omnivoice(name: str, settings: Settings, device: torch.device) -> Any:
    """Loads the model, its codec and its tokenizer onto the device.

    It follows the steps of the makers' loader, which itself accepts pickles and missing weights.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # pydub misses an ffmpeg that it never runs.
            from omnivoice.models import omnivoice as makers
    except (ImportError, OSError) as error:
        raise OmniError(
            f"OmniVoice needs its makers' package ({summarize(error)}). Install "
            "`omni-core[omnivoice]`."
        ) from error
    folder, codec = open_model(name, settings.revision, partial(_download, settings=settings))
    # With `train`, the makers' loader stops after the model's own weights.
    loader = SimpleNamespace(from_pretrained=partial(makers.OmniVoice.from_pretrained, train=True))
    model = load_weights(loader, folder, None, settings, getattr(torch, settings.dtype), "sdpa")
    codec_class = makers.HiggsAudioV2TokenizerModel
    model.audio_tokenizer = load_weights(
        codec_class, codec, None, _for_codec(settings), torch.float32
    )
    with explaining_failures(name):
        model.text_tokenizer = makers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if "<|text_start|>" not in model.text_tokenizer.get_vocab():
        raise InputError(f"{name!r} lacks OmniVoice's tokenizer. Download it again.")
    model.sampling_rate = model.audio_tokenizer.config.sample_rate
    model.duration_estimator = makers.RuleDurationEstimator()
    model.audio_tokenizer.semantic_model.set_attn_implementation("sdpa")
    route(model.to(device), settings)
    makers.AttentionInterface.register(_ROWWISE_ATTENTION, _attend_apart)
    set_attention_implementation(model.llm.config, _ROWWISE_ATTENTION)
    return model


def speak(model: Any, seed: int, on_step: Callable[[], None], **arguments: Any) -> Samples:
    """Returns the sound that the model's `generate` makes with these arguments and this seed.

    It patches the model meanwhile, so only one call may run at a time.
    """
    _check_duration(model, **arguments)
    stock_forward = model.forward
    noise = _SeededNoise(seed)
    frames = 0

    def note_inputs(tokens: int, target_frames: int) -> None:
        nonlocal frames
        frames = target_frames
        if tokens > MAX_TOKENS:
            raise InputError(
                f"One stretch of the text comes to {tokens} tokens with its sound, over "
                f"{MAX_TOKENS}. Add punctuation, and check that `ref_text` is the whole transcript."
            )

    def forward(input_ids: Tensor, audio_mask: Tensor, attention_mask: Tensor) -> Any:
        with noise.suspended():
            on_step()
            return SimpleNamespace(
                logits=unpadded_logits(stock_forward, input_ids, audio_mask, frames)
            )

    vars(model)["forward"] = forward
    try:
        with watching_speech_inputs(model, note_inputs), noise:
            sound: Samples = model.generate(**arguments)[0]
    except ValueError as error:
        if "zero-size array" not in str(error):
            raise
        return np.zeros(0, np.float32)  # All of it was silence, which is cut.
    finally:
        del vars(model)["forward"]
    return sound.astype(np.float32)


def _check_duration(model: Any, text: str, voice_clone_prompt: Any, speed: float, **_: Any) -> None:
    reference_text = reference_frames = None
    if voice_clone_prompt:
        reference_text = voice_clone_prompt.ref_text
        reference_frames = voice_clone_prompt.ref_audio_tokens.shape[-1]
    frames = estimate_speech_frames(model, text, reference_text, reference_frames, speed)
    minutes = frames / model.audio_tokenizer.config.frame_rate / 60
    if minutes > MAX_MINUTES:
        raise InputError(
            f"The speech would last {minutes:.0f} minutes, over {MAX_MINUTES}. Shorten the text, "
            "and check that `ref_text` is the whole transcript."
        )


def unpadded_logits(
    forward: Callable[..., Any], ids: Tensor, is_audio: Tensor, frames: int
) -> Tensor:
    """Returns the logits of both rows of a guided step, without computing any padding.

    The second row has only the frames that are being made. The makers pad it to the length of the
    first, which also has the text and the reference. Here the two go end to end instead.
    """
    length = ids.shape[-1]
    positions = torch.arange(length + frames, device=ids.device)
    logits: Tensor = forward(
        input_ids=torch.cat([ids[:1], ids[1:, :, :frames]], dim=-1),
        audio_mask=torch.cat([is_audio[:1], is_audio[1:, :frames]], dim=-1),
        attention_mask={"full_attention": [length, frames]},  # It reaches `_attend_apart` as it is.
        position_ids=(positions % length)[None],
    ).logits[0]
    if logits.isnan().any():
        raise OmniError(f"OmniVoice made NaN in {logits.dtype}. Choose the dtype float32.")
    rows = logits.new_zeros(2, len(logits), length, logits.shape[-1])
    rows[0] = logits[:, :length]
    rows[1, :, :frames] = logits[:, length:]
    return rows


def _attend_apart(
    module: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], **others: Any
) -> tuple[Tensor, None]:
    """Attends within each of the rows that lie end to end. Fast kernels would refuse a mask."""
    from transformers import AttentionInterface

    implementations = AttentionInterface()
    attend = implementations.get(ROUTED_SDPA) or implementations["sdpa"]
    options = others | {"is_causal": False}
    queries, keys, values = (tensor.split_with_sizes(lengths, 2) for tensor in (query, key, value))
    rows = zip(queries, keys, values, strict=True)
    return torch.cat([attend(module, *row, None, **options)[0] for row in rows], dim=1), None


class _SeededNoise(TorchFunctionMode):
    """Seeds the makers' draws, which would use the global generator that other threads share."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator("cpu").manual_seed(seed)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Leaves the mode for a block that draws nothing, since a mode slows every torch call."""
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.rand_like:
            return func(*args, **kwargs or {})
        drawn = torch.empty_like(args[0], device="cpu").uniform_(generator=self._generator)
        return drawn.to(args[0].device)
