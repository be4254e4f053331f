from collections.abc import Mapping

from torch import nn

from omni_core.api import InputError
from omni_core.config.parallel import Parallel
from omni_core.config.settings import Settings
from omni_core.ranks.world import Ranks


def check(
    parallel: Parallel, settings: Settings, pipeline_class: type, parts: Mapping[str, nn.Module]
) -> None:
    raise InputError("This kind of parallelism is not available in this release.")


def install(pipeline: object, parts: Mapping[str, nn.Module], ranks: Ranks) -> None:
    raise NotImplementedError
