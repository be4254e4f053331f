"""Lists the checks for a backend or a family, in the order in which they run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from omni_core.api.kernel import OPERATORS
from omni_core.runtime.recognition import kinds_of
from omni_core.testing import contract, family, kernels, offload, pipelines, stages, vae
from omni_core.testing.subject import Check, record_of


def checks(backend: str, models: Sequence[str] = ()) -> list[Check]:
    """Returns a backend's checks. `models` are more models to run its stages on.

    Listing them does not need the backend's device.
    """
    record = record_of(backend)
    platform: Any = record.factory()
    suite = [Check(f"contract/{name}", run) for name, run in contract.CHECKS.items()]

    # A kernel for an unknown operator fails every check, as the platform then does not open.
    backend_kernels = [kernel for kernel in platform.kernels() if kernel.operator in OPERATORS]
    for kernel in backend_kernels:
        run = partial(kernels.check, kernel.operator, kernel.name)
        suite.append(Check(f"{kernel.operator}/{kernel.name}", run, kernel.name))
    suite.append(Check("attention/automatic", partial(kernels.check, "attention", None)))
    for operator in vae.OPERATORS:
        if any(kernel.operator == operator for kernel in backend_kernels):
            suite.append(Check(f"{operator}/tiled", partial(vae.check_tiled, operator)))

    for name, build in pipelines.tiny_models().items():
        suite.append(Check(f"pipeline/{name}", partial(pipelines.check, build)))
    for name in platform.offload_strategies():
        suite.append(Check(f"offload/{name}", partial(offload.check, name)))

    kinds_with_a_model = {kinds_of(model)[0] for model in models}
    for kind in record.stages:
        # Without a tiny model this check is "not run", which is untrue if `models` covers the kind.
        if kind in stages.TINY_CHECKPOINTS or kind not in kinds_with_a_model:
            suite.append(Check(f"stage/{kind}", partial(stages.check_backend_stage, kind)))
    for model in models:
        suite.append(Check(f"stage/{model}", partial(stages.check_backend_stage_on, model)))
    return suite


def family_checks(name: str, models: Sequence[str] = ()) -> list[Check]:
    """Returns a family's checks. `models` are more models to run its stages on."""
    installed = family.family_named(name)
    suite = [
        Check("family/record", partial(family.check_record, installed)),
        Check("family/references", partial(family.check_references, installed)),
        Check("family/recipes", partial(family.check_recipes, installed)),
        Check("family/recognition", partial(family.check_recognition, installed)),
        Check("stage/seeded", partial(family.check_stages, installed)),
    ]
    for model in models:
        suite.append(Check(f"stage/{model}", partial(family.check_stages_on, model, installed)))
    return suite
