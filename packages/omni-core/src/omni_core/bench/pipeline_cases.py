"""Loads the contenders of the pipeline suites. Each loader returns the `Run` to time."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_core.api import Audio, Text
from omni_core.bench.speech.narrator import voice_files
from omni_core.bench.suite import Result
from omni_core.bench.worker import Run
from omni_core.media.audio import read_audio
from omni_core.runtime.omni import Omni

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PICTURE_MODEL = "google/ddpm-cifar10-32"
TOKENS = 64
PROMPTS = (
    "Tell me a story about a lighthouse.",
    "Explain how a rainbow forms.",
    "Write a short poem about the sea.",
    "How do I boil an egg?",
    "What is the difference between a list and a tuple in Python?",
    "Describe the planet Mars.",
    "Give me three tips for sleeping well.",
    "Why do leaves change colour in autumn?",
)
QUESTION = "Can you tell me how a rainbow forms?"
_SYSTEM = "You are a voice assistant. Answer in a few short, plain sentences."
EXACT_LENGTH: dict[str, Any] = {"min_tokens": TOKENS, "max_tokens": TOKENS}
PICTURE_OPTIONS: dict[str, Any] = {"num_inference_steps": 10}
_PICTURES = 8
_WHISPER = "openai/whisper-tiny"
_WHISPER_RATE = 16000
_VOICE = "en_US-ljspeech-medium"


def chat_inputs(tokenizer: Any, prompts: tuple[str, ...], *earlier_turns: dict[str, str]) -> Any:
    """Returns a padded batch of token ids, with one chat for each prompt."""
    chats = [[*earlier_turns, {"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_tensors="pt", padding=True
    )


def stock_text_model() -> tuple[Any, Any]:
    """Returns transformers' text model in float32, and its tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(TEXT_MODEL, padding_side="left")


def _stock_tokens(model: Any, inputs: Any) -> Any:
    return model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)[:, -TOKENS:]


def transformers_text(count: int) -> Run:
    """Loads transformers, to answer `count` prompts in one batch."""
    model, tokenizer = stock_text_model()
    prompts = PROMPTS[:count]
    return lambda: {"output": _stock_tokens(model, chat_inputs(tokenizer, prompts)).tolist()}


def omni_text(count: int, platform: str) -> Run:
    """Loads omni, to answer `count` prompts at once."""
    # Each round asks the same, so a prefix cache would flatter it.
    omni = Omni(TEXT_MODEL, platform=platform, dtype="float32", enable_prefix_caching=False)

    def run() -> Result:
        tokens: list[list[int]] = [[] for _ in range(count)]
        for chunk in omni.stream(PROMPTS[:count], **EXACT_LENGTH):
            if isinstance(chunk, Text):
                tokens[chunk.request] += chunk.tokens
        return {"output": tokens}

    return run


def sequential_voice(recording: Path) -> Run:
    """Loads a plain script that transcribes, answers and speaks, one after another."""
    from piper import PiperVoice
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    whisper = WhisperForConditionalGeneration.from_pretrained(_WHISPER)
    processor = WhisperProcessor.from_pretrained(_WHISPER)
    model, tokenizer = stock_text_model()
    voice = PiperVoice.load(*voice_files(_VOICE))

    def run() -> Result:
        sound = np.concatenate(list(read_audio(recording, _WHISPER_RATE)))
        features = processor(sound, sampling_rate=_WHISPER_RATE, return_tensors="pt").input_features
        question = processor.decode(whisper.generate(features)[0], skip_special_tokens=True).strip()
        inputs = chat_inputs(tokenizer, (question,), {"role": "system", "content": _SYSTEM})
        answer = tokenizer.decode(_stock_tokens(model, inputs)[0], skip_special_tokens=True)
        list(voice.synthesize(answer))
        return {"output": answer}

    return run


def omni_voice(recording: Path, platform: str) -> Run:
    """Loads the voice-chat recipe. A run also reports how early its sound arrives."""
    omni = Omni("voice-chat", platform=platform, system_prompt=_SYSTEM, enable_prefix_caching=False)

    def run() -> Result:
        started = time.perf_counter()
        answer = ""
        arrivals = []
        durations = []
        for chunk in omni.stream(input=recording, seed=0, **EXACT_LENGTH):
            if isinstance(chunk, Text):
                answer += chunk.text
            elif isinstance(chunk, Audio):
                arrivals.append(time.perf_counter() - started)
                durations.append(chunk.waveform.shape[1] / chunk.sample_rate)
        # How much sound is still left to play when each later chunk arrives.
        leads = arrivals[0] + np.cumsum(durations[:-1]) - arrivals[1:]
        return {"output": answer, "first_audio_s": arrivals[0], "least_sound_ahead_s": min(leads)}

    return run


def omni_pictures(platform: str, concurrently: bool) -> Run:
    """Loads omni, to make the pictures in concurrent requests, or else in one request."""
    omni = Omni(PICTURE_MODEL, platform=platform)
    threads = ThreadPoolExecutor(_PICTURES)

    def ask(seed: int, n: int = 1) -> Any:
        return np.array(omni.generate(seed=seed, n=n, **PICTURE_OPTIONS)[0].images)

    if concurrently:
        return lambda: {"output": np.concatenate(list(threads.map(ask, range(_PICTURES))))}
    return lambda: {"output": ask(0, _PICTURES)}


def diffusers_pictures() -> Run:
    """Loads diffusers, to make the pictures one by one."""
    from diffusers import DDPMPipeline

    pipeline = DDPMPipeline.from_pretrained(PICTURE_MODEL)
    pipeline.set_progress_bar_config(disable=True)

    def ask(seed: int) -> Any:
        return pipeline(generator=torch.Generator().manual_seed(seed), **PICTURE_OPTIONS).images[0]

    return lambda: {"output": np.array([ask(seed) for seed in range(_PICTURES)])}
