"""Kokoro, a small and natural voice model, as exported to ONNX."""

from collections.abc import Sequence
from pathlib import Path

from omni_core.plugin import Family, ModelFiles, Recipe, model_config

_FOLDER = Path(__file__).parent


def _recognize(files: ModelFiles) -> Sequence[str]:
    is_kokoro = model_config(files).get("model_type") == "style_text_to_speech_2"
    return ("speech",) if is_kokoro else ()


KOKORO = Family(
    name="kokoro",
    contract="1.4",
    title="Kokoro",
    recipes=[Recipe(_FOLDER / "kokoro.yaml", {"kokoro": "piper-tts"})],
    recognize=_recognize,
    stages={"speech": f"{__name__}.stage:KokoroStage"},
    seeded_checkpoint=f"{__name__}.seeded:save_kokoro",
)
