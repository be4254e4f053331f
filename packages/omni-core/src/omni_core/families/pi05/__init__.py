"""Pi0.5, which plans a robot's next actions from its cameras and an instruction."""

from collections.abc import Sequence
from pathlib import Path

from omni_core.plugin import Family, ModelFiles, Recipe, model_config

_FOLDER = Path(__file__).parent


def _recognize(files: ModelFiles) -> Sequence[str]:
    config = model_config(files)
    # LeRobot's layout has the first key, and transformers' has the second.
    return ("action",) if "pi05" in (config.get("type"), config.get("model_type")) else ()


PI05 = Family(
    name="pi05",
    contract="1.4",
    title="Pi0.5",
    recipes=[Recipe(_FOLDER / "pi05.yaml", {"vision": "torchvision"})],
    recognize=_recognize,
    stages={"action": f"{__name__}.stage:ActionStage"},
    keys={"action": f"{__name__}.keys:Pi05Keys"},
    seeded_checkpoint=f"{__name__}.seeded:save_pi05",
    sample_request=f"{__name__}.conformance:sample_request",
    benchmarks={"families/family-pi05": f"{__name__}.benchmark:SUITE"},
)
