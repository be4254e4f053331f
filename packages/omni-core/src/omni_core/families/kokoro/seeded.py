"""Saves stand-ins for Kokoro's files, for conformance and tests. They make no speech."""

import json
import string
from pathlib import Path

import numpy as np

from omni_core.families.kokoro.voices import DEFAULT_VOICE, STYLE_WIDTH

_STYLES = 510


def save_voice(folder: Path, name: str = DEFAULT_VOICE, seed: int = 0) -> None:
    """Saves a voice of small random style vectors, with which the real model babbles."""
    styles = np.random.default_rng(seed).normal(0, 0.1, (_STYLES, STYLE_WIDTH))
    (folder / "voices").mkdir(parents=True, exist_ok=True)
    styles.astype("<f4").tofile(folder / "voices" / f"{name}.bin")


def save_kokoro(folder: Path) -> Path:
    """Saves a graph that has Kokoro's inputs and output, and makes a buzz for each phoneme."""
    import onnx
    import onnx.parser

    graph = f"""
        <ir_version: 8, opset_import: ["" : 17]>
        stand_in (int64[1, n] input_ids, float[1, {STYLE_WIDTH}] style, float[1] speed)
            => (float[1, samples] waveform) {{
            ids = Cast <to = 1> (input_ids)
            column = Transpose (ids)
            phases = MatMul (column, style)
            scaled = Mul (phases, speed)
            buzzes = Sin (scaled)
            waveform = Flatten <axis = 0> (buzzes)
        }}
    """
    save_voice(folder)
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(onnx.parser.parse_model(graph), folder / "onnx" / "model.onnx")
    vocabulary = {symbol: i for i, symbol in enumerate(f"$ ,.{string.ascii_letters}")}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    (folder / "config.json").write_text(json.dumps({"model_type": "style_text_to_speech_2"}))
    return folder
