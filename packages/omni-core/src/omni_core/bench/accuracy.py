"""Measures how far quantization on load moves the predictions of models with real weights."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from omni_core.api import GgufFormat, QuantizedWeight
from omni_core.bench.pipeline_cases import PICTURE_MODEL, TEXT_MODEL
from omni_core.bench.suite import Result, Suite, SuiteRun
from omni_core.bench.tables import format_table
from omni_core.config.quantization import METHODS
from omni_core.integrations.explain import routes
from omni_core.integrations.optimize import optimize
from omni_core.media.audio import read_audio
from omni_core.runtime.omni import Omni
from omni_core.stages.speech.voices import HUB_VOICES
from omni_core.weights.offload.structure import parameter_bytes
from omni_core.weights.quantized.layers import QuantizedLinear

PLAIN_Q4_0 = "gguf's Q4_0"
"""The contender whose layers are int4's, but as the `gguf` package rounds them."""
MAX_INT8_KL = 0.005

_T5 = "google/flan-t5-small"
_VIT = "google/vit-base-patch16-224"
_WHISPER = "openai/whisper-small"
_TOPICS = (
    "objects",
    "execmodel",
    "exceptions",
    "customization",
    "function",
    "import",
    "types",
    "try",
)
_PASSAGE_TOKENS = 256
_ANSWER_TOKENS = 48
_PICTURES = 16
_RECORDINGS = 3
_SPOKEN_WORDS = 50
_WHISPER_RATE = 16000


@dataclass(frozen=True, kw_only=True)
class Case:
    """A Case is a float32 model, and the inputs on which its predictions are compared."""

    title: str
    model: nn.Module
    inputs: Sequence[Mapping[str, Any]]
    """The arguments of each call of the model."""
    contenders: Sequence[str] = ("int8",)
    max_kl: Mapping[str, float] = field(default_factory=dict)
    """By contender, the divergence that the project promises to stay under."""


def language_case(passages: int = len(_TOPICS)) -> Case:
    """Returns SmolLM2, reading passages of prose."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(TEXT_MODEL)
    texts = _passages()[:passages]
    tokens = [_encode(tokenizer, text) for text in texts]
    return Case(
        title=f"SmolLM2-135M, on {len(texts)} passages of Python's language reference",
        model=AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32),
        inputs=[{"input_ids": ids, "use_cache": False} for ids in tokens],
        contenders=(*METHODS, PLAIN_Q4_0),
        max_kl={"int8": MAX_INT8_KL},
    )


def _t5_case() -> Case:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(_T5)
    model = AutoModelForSeq2SeqLM.from_pretrained(_T5, dtype=torch.float32)
    inputs = []
    for text in _passages():
        ids = _encode(tokenizer, f"Summarize: {text}")
        answer = model.generate(ids, min_new_tokens=_ANSWER_TOKENS, max_new_tokens=_ANSWER_TOKENS)
        inputs.append({"input_ids": ids, "decoder_input_ids": answer[:, :-1]})
    title = f"FLAN-T5 small, along its own summaries of {len(inputs)} such passages"
    return Case(title=title, model=model, inputs=inputs)


def _vit_case(platform: str) -> Case:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    with Omni(PICTURE_MODEL, platform=platform, dtype="float32") as omni:
        result = omni.generate(n=_PICTURES, seed=0, scheduler="ddim", num_inference_steps=20)[0]
    load_processor: Any = AutoImageProcessor.from_pretrained
    pixels = load_processor(_VIT)(list(result.images), return_tensors="pt").pixel_values
    return Case(
        title=f"ViT-B/16, classifying {_PICTURES} pictures that the CIFAR-10 DDPM draws",
        model=AutoModelForImageClassification.from_pretrained(_VIT, dtype=torch.float32),
        inputs=[{"pixel_values": batch} for batch in pixels.split(4)],
    )


def _whisper_case() -> Case:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor: Any = WhisperProcessor.from_pretrained(_WHISPER)
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    inputs = []
    with Omni(HUB_VOICES) as omni, tempfile.TemporaryDirectory() as folder:
        for index, text in enumerate(_passages()[:_RECORDINGS]):
            words = " ".join(word for word in text.split()[:_SPOKEN_WORDS] if "*" not in word)
            file = Path(folder, f"{index}.wav")
            omni.generate(words, seed=0)[0].save(file)
            sound = np.concatenate(list(read_audio(file, _WHISPER_RATE)))
            heard = processor(sound, sampling_rate=_WHISPER_RATE, return_tensors="pt")
            tokens = _encode(processor.tokenizer, f" {words}")[:, :-1]
            inputs.append({"input_features": heard.input_features, "decoder_input_ids": tokens})
    return Case(
        title=f"Whisper small, along the words of {_RECORDINGS} passages that a Piper voice reads",
        model=WhisperForConditionalGeneration.from_pretrained(_WHISPER, dtype=torch.float32),
        inputs=inputs,
    )


def _passages() -> list[str]:
    """Returns prose that every Python has: the topics of its `help`, less their headings."""
    from pydoc_data.topics import topics

    return [" ".join(topics[name].split("\n", 2)[2].split()) for name in _TOPICS]


def _encode(tokenizer: Any, text: str) -> Tensor:
    encoded = tokenizer(text, truncation=True, max_length=_PASSAGE_TOKENS, return_tensors="pt")
    ids: Tensor = encoded.input_ids
    return ids


@torch.no_grad()
def measure(case: Case, platform: str) -> Result:
    """Returns each contender's mean KL divergence from the stock model's float32 predictions."""
    expected = [_log_probabilities(case.model, arguments) for arguments in case.inputs]
    rows = {}
    for name in case.contenders:
        model = _quantized(case.model, name, platform)
        divergences, agreements = [], []
        for arguments, theirs in zip(case.inputs, expected, strict=True):
            ours = _log_probabilities(model, arguments)
            divergences.append((theirs.exp() * (theirs - ours)).sum(dim=-1))
            agreements.append(ours.argmax(dim=-1) == theirs.argmax(dim=-1))
        rows[name] = {
            "kl": float(torch.cat(divergences).mean()),
            "max_kl": case.max_kl.get(name),
            "same_top_choice": float(torch.cat(agreements).float().mean()),
            "weight_share": parameter_bytes(model) / parameter_bytes(case.model),
            "kernels": _quantized_kernels(model),
        }
    return {"title": case.title, "predictions": sum(map(len, expected)), "methods": rows}


def _log_probabilities(model: nn.Module, arguments: Mapping[str, Any]) -> Tensor:
    logits: Tensor = model(**arguments).logits
    return logits.flatten(0, -2).log_softmax(dim=-1)


def _quantized(stock: nn.Module, name: str, platform: str) -> nn.Module:
    method = "int4" if name == PLAIN_Q4_0 else name
    # The copy shares the stock model's tensors, which quantizing never writes.
    shared = {id(weight): nn.Parameter(weight.data, False) for weight in stock.parameters()}
    model = optimize(deepcopy(stock, shared), platform=platform, quantization=method)
    if name == PLAIN_Q4_0:
        for path, layer in model.named_modules():
            if isinstance(layer, QuantizedLinear):
                layer.set_quantized(plain_q4_0(stock.get_parameter(f"{path}.weight")))
        optimize(model, platform=platform, quantization=method)  # This repacks the new matrices.
    return model


def plain_q4_0(matrix: Tensor) -> QuantizedWeight:
    """Returns a matrix as the `gguf` package quantizes it, which is as llama.cpp does."""
    import gguf

    blocks = gguf.quantize(matrix.detach().numpy(), gguf.GGMLQuantizationType.Q4_0)
    outputs, inputs = matrix.shape
    return QuantizedWeight(
        GgufFormat("Q4_0"), (outputs, inputs), {"blocks": torch.from_numpy(blocks)}
    )


def _quantized_kernels(model: nn.Module) -> list[str]:
    """Returns the kernels that ran the quantized layers. The reference rounds no activation."""
    layers = nn.ModuleList(layer for layer in model.modules() if isinstance(layer, QuantizedLinear))
    used = (route for route, calls in routes(layers).items() if calls)
    return sorted({route.kernel or "not routed" for route in used if route.operator == "linear"})


def _run(run: SuiteRun) -> Iterator[Result]:
    cases: list[Callable[[], Case]] = [
        language_case,
        _t5_case,
        lambda: _vit_case(run.platform),
        _whisper_case,
    ]
    for make_case in cases:
        yield measure(make_case(), run.platform)


def _table(result: Result) -> str:
    columns = {
        "KL from float32": lambda row: f"{row['kl']:.5f}",
        "same top choice": lambda row: f"{row['same_top_choice']:.1%}",
        "of the weights' bytes": lambda row: f"{row['weight_share']:.0%}",
        "kernels": lambda row: ", ".join(row["kernels"]),
    }
    title = f"{result['title']} ({result['predictions']} predictions)"
    return format_table(title, result["methods"], columns)


def fault(key: str, result: Result) -> str | None:
    """Returns which promise of accuracy a result breaks, if any."""
    rows = result["methods"]
    for name, row in rows.items():
        if row["max_kl"] is not None and not row["kl"] < row["max_kl"]:
            return f"{name}'s divergence on {key} is {row['kl']:.4f}, over {row['max_kl']}."
    if PLAIN_Q4_0 in rows and not rows["int4"]["kl"] <= rows[PLAIN_Q4_0]["kl"]:
        return f"int4 is less accurate than {PLAIN_Q4_0} on {key}."
    return None


SUITE = Suite(run=_run, table=_table, fault=fault)
