"""Helios, which makes long videos a chunk at a time, from text, a picture or a video."""

from collections.abc import Sequence
from pathlib import Path

from omni_core.plugin import Family, ModelFiles, Recipe

_FOLDER = Path(__file__).parent
_INDEX = "model_index.json"
_PIPELINE_CLASSES = ("HeliosPipeline", "HeliosPyramidPipeline")


def _recognize(files: ModelFiles) -> Sequence[str]:
    is_ours = files.has(_INDEX) and files.read_json(_INDEX).get("_class_name") in _PIPELINE_CLASSES
    return ("diffusion",) if is_ours else ()


HELIOS = Family(
    name="helios",
    contract="1.4",
    title="Helios",
    recipes=[
        Recipe(_FOLDER / "helios.yaml"),
        Recipe(_FOLDER / "helios-mid.yaml"),
        Recipe(_FOLDER / "helios-distilled.yaml"),
    ],
    recognize=_recognize,
    stages={"diffusion": f"{__name__}.stage:HeliosStage"},
    fusions=f"{__name__}.fusions:FUSIONS",
    ulysses_plans=f"{__name__}.parallel:ULYSSES_PLANS",
    cfg_plans=f"{__name__}.parallel:CFG_PLANS",
    pipeline_traits=f"{__name__}.traits:PIPELINE_TRAITS",
    seeded_checkpoint=f"{__name__}.seeded:save_checkpoint",
    sample_request=f"{__name__}.conformance:sample_request",
    conformance_models=f"{__name__}.conformance:CONFORMANCE_MODELS",
    benchmarks={"families/family-helios": f"{__name__}.benchmark:SUITE"},
)
