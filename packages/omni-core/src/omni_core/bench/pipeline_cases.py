"""The work of the pipeline suites. Each function loads what it needs, and returns what to time.

That returns its output, and any times of its own, in seconds.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_core.api import Audio, Text
from omni_core.media.audio import read_audio
from omni_core.runtime.omni import Omni
from omni_core.stages.speech.voices import HUB_VOICES, Catalog

Run = Callable[[], dict[str, Any]]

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
_EXACTLY: dict[str, Any] = {"min_tokens": TOKENS, "max_tokens": TOKENS}
_STEPS: dict[str, Any] = {"num_inference_steps": 10}


def chat_inputs(tokenizer: Any, prompts: tuple[str, ...], *before: dict[str, str]) -> Any:
    chats = [[*before, {"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_tensors="pt", padding=True
    )


def stock_text_model() -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(TEXT_MODEL, padding_side="left")


def _stock_tokens(model: Any, inputs: Any) -> Any:
    return model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)[:, -TOKENS:]


def transformers_text(count: int) -> Run:
    model, tokenizer = stock_text_model()
    prompts = PROMPTS[:count]
    return lambda: {"output": _stock_tokens(model, chat_inputs(tokenizer, prompts)).tolist()}


def omni_text(count: int, platform: str) -> Run:
    # Each round asks the same, so a prefix cache would flatter it.
    omni = Omni(TEXT_MODEL, platform=platform, dtype="float32", enable_prefix_caching=False)

    def run() -> dict[str, Any]:
        tokens: list[list[int]] = [[] for _ in range(count)]
        for chunk in omni.stream(PROMPTS[:count], **_EXACTLY):
            tokens[chunk.request] += chunk.tokens if isinstance(chunk, Text) else ()
        return {"output": tokens}

    return run


def save_question(folder: Path) -> None:
    with Omni(HUB_VOICES) as omni:
        omni.generate(QUESTION, seed=0)[0].save(folder / "question.wav")


def sequential_voice(folder: Path) -> Run:
    from piper import PiperVoice
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    ears = WhisperForConditionalGeneration.from_pretrained(name := "openai/whisper-tiny")
    processor, (model, tokenizer) = WhisperProcessor.from_pretrained(name), stock_text_model()
    catalog = Catalog(HUB_VOICES)
    voice = PiperVoice.load(*catalog.files(catalog.default))

    def run() -> dict[str, Any]:
        sound = np.concatenate(list(read_audio(folder / "question.wav", 16000)))
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        heard = processor.decode(ears.generate(features)[0], skip_special_tokens=True).strip()
        inputs = chat_inputs(tokenizer, (heard,), {"role": "system", "content": _SYSTEM})
        answer = tokenizer.decode(_stock_tokens(model, inputs)[0], skip_special_tokens=True)
        list(voice.synthesize(answer))
        return {"output": answer}

    return run


def omni_voice(folder: Path, platform: str) -> Run:
    omni = Omni("voice-chat", platform=platform, system_prompt=_SYSTEM, enable_prefix_caching=False)

    def run() -> dict[str, Any]:
        started, answer, arrivals, lengths = time.perf_counter(), "", [], []
        for chunk in omni.stream(input=folder / "question.wav", seed=0, **_EXACTLY):
            answer += chunk.text if isinstance(chunk, Text) else ""
            if isinstance(chunk, Audio):
                arrivals.append(time.perf_counter() - started)
                lengths.append(chunk.waveform.shape[1] / chunk.sample_rate)
        spare = arrivals[0] + np.cumsum(lengths[:-1]) - arrivals[1:]
        return {"output": answer, "first_audio_s": arrivals[0], "least_sound_ahead_s": min(spare)}

    return run


def omni_pictures(concurrently: bool, platform: str) -> Run:
    omni, threads = Omni(PICTURE_MODEL, platform=platform), ThreadPoolExecutor(8)

    def ask(seed: int, n: int = 1) -> Any:
        return np.array(omni.generate(seed=seed, n=n, **_STEPS)[0].images)

    if concurrently:
        return lambda: {"output": np.concatenate(list(threads.map(ask, range(8))))}
    return lambda: {"output": ask(0, 8)}


def diffusers_pictures() -> Run:
    from diffusers import DDPMPipeline

    pipeline = DDPMPipeline.from_pretrained(PICTURE_MODEL)
    pipeline.set_progress_bar_config(disable=True)

    def ask(seed: int) -> Any:
        return pipeline(generator=torch.Generator().manual_seed(seed), **_STEPS).images[0]

    return lambda: {"output": np.array([ask(seed) for seed in range(8)])}
