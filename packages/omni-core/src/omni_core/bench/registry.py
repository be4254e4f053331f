"""Lists the benchmark suites: omni's own, and those that the installed families add."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from omni_core.bench.suite import Suite
from omni_core.plugin.errors import OmniError, unknown
from omni_core.plugin.families import installed_families

DEFAULT_GROUP = "all"
"""The group that runs when none is named. It holds only the suites for single model calls."""
DEVICE_GROUP = "device"

_GROUPS_WITH_VARIANTS = (DEFAULT_GROUP, "speech")
"""In these, the last part of a suite's name may be left out, to choose all of its variants."""

# In the form of `Family.benchmarks`. A suite's module is imported only when it is chosen.
_BUILT_IN = {
    "all/unet-8": "models:UNET_8",
    "all/unet-1": "models:UNET_1",
    "all/attention": "models:ATTENTION",
    "blocks/blocks": "real_size.blocks:SUITE",
    "device/device-attention": "device_cases:ATTENTION",
    "device/device-spans": "device_cases:SPANS",
    "device/device-operators": "device_cases:OPERATORS",
    "device/device-linear": "device_linear:SUITE",
    "device/device-blocks": "device_blocks:SUITE",
    "device/device-text": "device_text:SUITE",
    "device/device-offload": "device_cases:OFFLOAD",
    "gguf/gguf-135m": "gguf.suites:REAL",
    "gguf/gguf-1.6b": "gguf.suites:SEEDED",
    "accuracy/accuracy": "accuracy:SUITE",
    "embeddings/embeddings": "embeddings:SUITE",
    "host-time/host-time": "host_time:SUITE",
    "memory/offload": "offload:SUITE",
    "memory/tiling": "tiling:SMALL",
    "memory/tiling-large": "tiling:LARGE",
    "memory/plan": "plan:SUITE",
    "pipelines/text": "pipelines:TEXT",
    "pipelines/structured": "structured:SUITE",
    "pipelines/voice": "pipelines:VOICE",
    "pipelines/batching": "pipelines:BATCHING",
    "pipelines/joining": "joining:SUITE",
    "pipelines/hand-off": "pipelines:HAND_OFF",
    "speech/speech-short-base": "speech.suites:SHORT_BASE",
    "speech/speech-short-small": "speech.suites:SHORT_SMALL",
    "speech/speech-long-base": "speech.suites:LONG_BASE",
    "speech/speech-long-small": "speech.suites:LONG_SMALL",
    "speech/speech-accuracy-base": "speech.suites:ACCURACY_BASE",
    "speech/speech-accuracy-small": "speech.suites:ACCURACY_SMALL",
    "serving/served": "serving:SERVED",
    "serving/crowd": "serving:CROWD",
    "serving/soak": "serving:SOAK",
    "scaling/replicas": "scaling.replicas:SUITE",
    "scaling/routing": "scaling.routing:SUITE",
    "scaling/streams": "scaling.streams:SUITE",
    "scaling/ulysses": "scaling.ulysses:SUITE",
    "scaling/allgather": "scaling.allgather:SUITE",
    "scaling/ray": "scaling.ray_cost:SUITE",
    "scaling/ray-streams": "scaling.streams:ON_RAY",
}


@dataclass
class SuiteEntry:
    """A SuiteEntry is a suite that has been declared, but not yet imported."""

    group: str
    name: str
    loaders: list[Callable[[], Any]] = field(default_factory=list)
    """Each imports the suite itself, or a workload for it."""

    @property
    def selectors(self) -> set[str]:
        """The values of SUITE that choose it. "unet" chooses both "unet-1" and "unet-8"."""
        names = {self.group, self.name}
        if self.group in _GROUPS_WITH_VARIANTS:
            names.add(self.name.rsplit("-", 1)[0])
        return names

    def load(self) -> tuple[Suite, list[Any]]:
        """Imports and returns the suite, and the workloads that families supply to it."""
        loaded = [load() for load in self.loaders]
        suites = [value for value in loaded if isinstance(value, Suite)]
        if len(suites) != 1:
            raise OmniError(
                f"The installed families declare {len(suites)} suites for the benchmark "
                f"'{self.group}/{self.name}', which needs exactly one. Correct their `benchmarks`."
            )
        return suites[0], [value for value in loaded if not isinstance(value, Suite)]


def installed_suites() -> list[SuiteEntry]:
    """Returns every suite, omni's own first."""
    entries: dict[str, SuiteEntry] = {}

    def add(key: str, loader: Callable[[], Any]) -> None:
        group, _, name = key.partition("/")
        entries.setdefault(key, SuiteEntry(group, name)).loaders.append(loader)

    for key, reference in _BUILT_IN.items():
        add(key, partial(pkgutil.resolve_name, f"omni_core.bench.{reference}"))
    for family in installed_families():
        for key, reference in family.record.benchmarks.items():
            add(key, partial(family.load, reference))
    return list(entries.values())


def select_suites(selector: str) -> list[SuiteEntry]:
    """Returns the suite of this name, or the suites of this group."""
    entries = installed_suites()
    selected = [entry for entry in entries if selector in entry.selectors]
    if not selected:
        raise unknown("suite", selector, set().union(*(entry.selectors for entry in entries)))
    return selected
