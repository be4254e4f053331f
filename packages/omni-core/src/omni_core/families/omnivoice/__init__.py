"""OmniVoice, which speaks in a voice that is cloned from a recording or described in words."""

from collections.abc import Sequence
from pathlib import Path

from omni_core.plugin import Family, ModelFiles, Recipe, model_config

_FOLDER = Path(__file__).parent


def _recognize(files: ModelFiles) -> Sequence[str]:
    return ("speech",) if model_config(files).get("model_type") == "omnivoice" else ()


OMNIVOICE = Family(
    name="omnivoice",
    contract="1.4",
    title="OmniVoice",
    recipes=[Recipe(_FOLDER / "omnivoice.yaml", {"omnivoice": "omnivoice"})],
    recognize=_recognize,
    stages={"speech": f"{__name__}.stage:OmniVoiceStage"},
    keys={"speech": f"{__name__}.keys:OmniVoiceKeys"},
    seeded_checkpoint=f"{__name__}.seeded:save_omnivoice",
    sample_request=f"{__name__}.conformance:sample_request",
    benchmarks={"families/family-omnivoice": f"{__name__}.benchmark:SUITE"},
)
