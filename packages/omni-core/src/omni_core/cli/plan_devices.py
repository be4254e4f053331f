"""The part of `omni plan` that says what each stage takes, and whether each device holds it all."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from omni_core.api import MemoryEstimate
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.values import format_bytes
from omni_core.kernels.platforms import open_platform
from omni_core.planning.margin import margin
from omni_core.planning.shares import context_bytes, divide, unshared_cache_room
from omni_core.plugin import OmniError
from omni_core.plugin.choice import installed, record_of
from omni_core.plugin.discovery import Candidate
from omni_core.runtime.tenants import (
    HOST_KEY,
    DeviceKey,
    Tenant,
    claim_of,
    given_utilization,
    process_count,
    tenants_by_device,
)
from omni_core.weights.memory.free import free_on_host

_WORKER_HOST_BYTES = 700 * 2**20  # Python and its libraries.


@dataclass(frozen=True)
class DeviceFit:
    """A DeviceFit compares what one device's tenants need with what it has."""

    key: DeviceKey
    tenants: Sequence[Tenant]
    estimates: Mapping[int, MemoryEstimate | None]
    """By stage id."""
    available: float
    """What one process finds free on it. It is infinite if that is unknown, as is `total`."""
    total: float

    @property
    def needs(self) -> list[int | None]:
        """The least that each tenant takes, or None where that is unknown."""
        claims = [claim_of(t.stage, self.estimates[t.stage.stage_id]) for t in self.tenants]
        if self.key == HOST_KEY or math.isinf(self.total):  # A fraction then means nothing.
            return [claim.estimate.needed_bytes if claim.estimate else None for claim in claims]
        return [None if c.is_unknown else c.needed_bytes(self.total) for c in claims]

    @property
    def process_bytes(self) -> int:
        """What processes take by themselves, beyond the one that `available` leaves out."""
        if self.key == HOST_KEY:
            return _WORKER_HOST_BYTES * sum(not tenant.stage.in_process for tenant in self.tenants)
        return context_bytes(self.total) * (process_count(self.tenants) - 1)

    @property
    def needed_bytes(self) -> int:
        """The least that the tenants with an estimate take together."""
        return self.process_bytes + sum(need or 0 for need in self.needs)

    @property
    def margin_bytes(self) -> int:
        """What is left unused if it can be."""
        return margin(self.total, is_accelerator=self.key != HOST_KEY)

    @property
    def fits(self) -> bool | None:
        """None if the device's size, or an estimate that could change the answer, is unknown."""
        if self.needed_bytes > self.available:
            return False
        return None if math.isinf(self.available) or None in self.needs else True

    def shares(self) -> dict[int, int]:
        """Returns each stage's share, by its id. Only an accelerator with several has any."""
        if self.key == HOST_KEY or len(self.tenants) == 1 or math.isinf(self.available):
            return {}
        claims = [claim_of(t.stage, self.estimates[t.stage.stage_id]) for t in self.tenants]
        usable = self.available - self.process_bytes - self.margin_bytes
        shares = zip(self.tenants, claims, divide(claims, self.total, usable), strict=True)
        return {t.stage.stage_id: share for t, claim, share in shares if not claim.is_unknown}

    def unshared_cache_bytes(self) -> int | None:
        """Returns the size of the KV cache, if an embedded engine has an accelerator to itself."""
        if self.key == HOST_KEY or len(self.tenants) > 1 or math.isinf(self.available):
            return None
        stage = self.tenants[0].stage
        estimate = self.estimates[stage.stage_id]
        if estimate is None or not estimate.cache_bytes or not self.fits:
            return None
        if stage.values.get("engine") != "embedded" or given_utilization(stage) is not None:
            return None
        free = int(self.available) - estimate.weight_bytes
        room = unshared_cache_room(free, self.total, estimate.working_bytes)
        wanted = estimate.useful_bytes - estimate.weight_bytes - estimate.working_bytes
        return max(int(min(wanted, room)), estimate.cache_bytes)

    def remedy(self) -> str | None:
        """Returns what to change, starting with the largest stage, unless it may fit as it is."""
        if self.fits is not False:
            return None
        largest = max(zip(self.tenants, self.needs, strict=True), key=lambda pair: pair[1] or 0)
        stage = largest[0].stage
        estimate = self.estimates[stage.stage_id]
        advice = (estimate and estimate.remedy) or "choose a smaller model or dtype"
        if claim_of(stage, estimate).fraction is not None and self.key != HOST_KEY:
            advice = "lower or remove `gpu_memory_utilization`"
        elif stage.values.get("kv_cache_memory_bytes") is not None:
            advice = f"lower `kv_cache_memory_bytes`, or {advice}"
        remedy = f"{stage.title} takes the most: {advice}."
        if self.key == HOST_KEY and len(stage.replicas) > 1:
            remedy += " Or lower its `num_replicas`."
        elif self.key != HOST_KEY and len(self.tenants) > 1:
            remedy += " Or move a stage to another device, with `devices`."
        return remedy

    def report(self) -> dict[str, Any]:
        """Returns its entry in `--json`."""
        return {
            "device": str(self.key),
            "tenants": [
                {"stage_id": tenant.stage.stage_id, "replica": tenant.replica, "needed_bytes": need}
                for tenant, need in zip(self.tenants, self.needs, strict=True)
            ],
            "process_bytes": self.process_bytes,
            "needed_bytes": self.needed_bytes,
            "margin_bytes": self.margin_bytes,
            "available_bytes": None if math.isinf(self.available) else int(self.available),
            "fits": self.fits,
            "remedy": self.remedy(),
        }

    def table(self) -> str:
        """Returns its part of the printed plan."""
        rows = []
        shares = self.shares()
        for stage in {tenant.stage.stage_id: tenant.stage for tenant in self.tenants}.values():
            needs = [n for t, n in zip(self.tenants, self.needs, strict=True) if t.stage is stage]
            text = "unknown" if needs[0] is None else f"needs {format_bytes(needs[0])}"
            if len(needs) > 1:
                text += f", {len(needs)} times"
            if stage.stage_id in shares:
                text += f", and its share is {format_bytes(shares[stage.stage_id])}"
            if cache_bytes := self.unshared_cache_bytes():
                text += f", and its KV cache will have {format_bytes(cache_bytes)}"
            rows.append((f"stage {stage.stage_id} ({stage.kind})", text))
        if self.process_bytes:
            rows.append(("further processes", format_bytes(self.process_bytes)))
        rows.append(("fits", self._verdict()))
        return "\n".join([f"device {self.key}", *(f"  {name:28} {text}" for name, text in rows)])

    def _verdict(self) -> str:
        needed = format_bytes(self.needed_bytes)
        if math.isinf(self.available):
            return f"unknown: at least {needed} are needed. Give --device-memory"
        figures = f"{needed} of {format_bytes(int(self.available))}"
        if self.fits is None:
            return f"unknown: the stages that have an estimate need {figures}"
        if not self.fits:
            return f"no: it needs {figures}. {self.remedy()}"
        if self.needed_bytes + self.margin_bytes > self.available:
            return f"barely: it needs {figures}, which leaves less than the margin"
        return f"yes: it needs {figures}"


def device_fits(
    stages: Sequence[StageConfig],
    estimates: Mapping[int, MemoryEstimate | None],
    candidates: Sequence[Candidate],
    device_memory: int | None,
) -> list[DeviceFit]:
    """Returns how each device is used. `device_memory` is the size to assume for every device."""
    backends = {stage.platform: record_of(stage.platform) for stage in stages}
    by_device = tenants_by_device(stages, backends, estimates)
    has_accelerator = any(key != HOST_KEY for key in by_device)
    fits = []
    for key, tenants in by_device.items():
        available: float
        total: float
        if key == HOST_KEY:
            available = total = (not has_accelerator and device_memory) or free_on_host()
        elif device_memory:
            available, total = device_memory - context_bytes(device_memory), device_memory
        else:
            available, total = _measure(key, candidates)
        fits.append(DeviceFit(key, tenants, estimates, available, total))
    return fits


def _measure(key: DeviceKey, candidates: Sequence[Candidate]) -> tuple[float, float]:
    """Returns an accelerator's available and total bytes, which are infinite unless it is here."""
    assert key.platform is not None
    if key.on_ray or key.visible is not None or not installed(candidates, key.platform).available:
        return math.inf, math.inf
    try:
        platform = open_platform(key.platform).platform
        with torch.accelerator.device_index(key.number) if key.number else nullcontext():
            free, total = platform.memory()
    except (OmniError, RuntimeError):
        return math.inf, math.inf
    return min(free, total - context_bytes(total)), total


def estimate_report(estimate: MemoryEstimate | None, unknown_reason: str | None) -> dict[str, Any]:
    """Returns the keys that `--json` has for one stage's estimate."""
    if estimate is None:
        return {"memory_estimate": None, "memory_note": unknown_reason}
    names = ("weight_bytes", "working_bytes", "cache_bytes", "needed_bytes", "on_host")
    figures = {name: getattr(estimate, name) for name in names}
    return {"memory_estimate": figures, "memory_note": estimate.note}


def describe_estimate(estimate: MemoryEstimate | None, unknown_reason: str | None) -> str:
    """Returns one stage's estimate, as the printed plan has it."""
    if estimate is None:
        return f"unknown: {unknown_reason}"
    parts = [
        f"{format_bytes(estimate.weight_bytes)} of weights",
        f"{format_bytes(estimate.working_bytes)} to work in",
    ]
    if estimate.cache_bytes:
        parts.append(f"{format_bytes(estimate.cache_bytes)} of KV cache")
    note = f" ({estimate.note})" if estimate.note else ""
    return f"{format_bytes(estimate.needed_bytes)}: {', '.join(parts)}{note}"
