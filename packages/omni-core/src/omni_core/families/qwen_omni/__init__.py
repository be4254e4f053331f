"""Qwen3-Omni and Qwen2.5-Omni, each as three stages: a Thinker, a Talker and a vocoder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from omni_core.plugin import Family, ModelFiles, Recipe, model_config

_FOLDER = Path(__file__).parent
_WITH_SPEECH = ("text", "talker", "vocoder")
_TEXT_ALONE = ("text",)
_STAGES = {
    "text": f"{__name__}.thinker:ThinkerStage",
    "talker": f"{__name__}.talker:TalkerStage",
    "vocoder": f"{__name__}.vocoder:VocoderStage",
}


def _recognize(model_type: str, files: ModelFiles) -> Sequence[str]:
    config = model_config(files)
    if config.get("model_type") != model_type:
        return ()
    return _WITH_SPEECH if config.get("enable_audio_output", True) else _TEXT_ALONE


QWEN3_OMNI = Family(
    name="qwen3-omni",
    contract="1.4",
    title="Qwen3-Omni",
    recipes=[Recipe(_FOLDER / "qwen3-omni.yaml", {"vision": "torchvision"})],
    recognize=partial(_recognize, "qwen3_omni_moe"),
    topologies={"qwen3_omni_moe": _WITH_SPEECH, "qwen3_omni_moe_thinker_only": _TEXT_ALONE},
    stages=_STAGES,
    seeded_checkpoint=f"{__name__}.seeded:save_qwen3_omni",
    sample_request=f"{__name__}.conformance:sample_request",
    benchmarks={"families/family-qwen-omni": f"{__name__}.benchmark:SUITE"},
)

QWEN25_OMNI = Family(
    name="qwen2.5-omni",
    contract="1.4",
    title="Qwen2.5-Omni",
    recipes=[Recipe(_FOLDER / "qwen2.5-omni.yaml", {"vision": "torchvision"})],
    recognize=partial(_recognize, "qwen2_5_omni"),
    topologies={"qwen2_5_omni": _WITH_SPEECH, "qwen2_5_omni_thinker_only": _TEXT_ALONE},
    stages=_STAGES,
    seeded_checkpoint=f"{__name__}.seeded:save_qwen2_5_omni",
    sample_request=f"{__name__}.conformance:sample_request",
)
