"""HiDream-I1, which makes pictures with a mixture of experts and four text encoders."""

from collections.abc import Sequence
from pathlib import Path

from omni_core.plugin import Family, ModelFiles, Recipe

_FOLDER = Path(__file__).parent
_INDEX = "model_index.json"


def _recognize(files: ModelFiles) -> Sequence[str]:
    class_name = files.read_json(_INDEX).get("_class_name") if files.has(_INDEX) else None
    return ("diffusion",) if class_name == "HiDreamImagePipeline" else ()


HIDREAM = Family(
    name="hidream",
    contract="1.4",
    title="HiDream-I1",
    recipes=[
        Recipe(_FOLDER / "hidream.yaml"),
        Recipe(_FOLDER / "hidream-dev.yaml"),
        Recipe(_FOLDER / "hidream-fast.yaml"),
    ],
    recognize=_recognize,
    stages={"diffusion": f"{__name__}.stage:HiDreamStage"},
    keys={"diffusion": f"{__name__}.keys:HiDreamKeys"},
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request=f"{__name__}.conformance:sample_request",
    conformance_models=f"{__name__}.conformance:CONFORMANCE_MODELS",
    benchmarks={"families/family-hidream": f"{__name__}.benchmark:SUITE"},
)
