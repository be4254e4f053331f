"""Decides which of the discovered backends runs."""

from collections.abc import Sequence

from omni_core.plugin.discovery import Candidate, detected_hardware, discover, known_backends
from omni_core.plugin.errors import InputError, OmniError, unknown
from omni_core.plugin.host import Host
from omni_core.plugin.record import Backend

HOW_TO_CHOOSE = "--platform (or OMNI_PLATFORM, or the `platform` argument)"


def choose(candidates: Sequence[Candidate], host: Host, requested: str | None) -> Candidate:
    """Returns the backend that was requested, or else the best one that is usable here.

    It raises rather than leave detected hardware unused, or pick between equals.
    """
    if requested is not None:
        candidate = installed(candidates, requested)
        if not candidate.available:
            raise OmniError(candidate.problem)
        return candidate
    usable = [candidate for candidate in candidates if candidate.available]
    has_usable_accelerator = any(map(_is_accelerator, usable))
    hardware = detected_hardware(host)
    for candidate in candidates:
        if candidate.record is None:
            leaves_hardware_idle = candidate.name in hardware
        else:
            is_present_accelerator = candidate.finding.present and _is_accelerator(candidate)
            leaves_hardware_idle = is_present_accelerator and not has_usable_accelerator
        if leaves_hardware_idle:
            raise OmniError(f"{candidate.problem} {how_to_run_without(candidates, candidate)}")
    return best(usable)


def best(usable: Sequence[Candidate]) -> Candidate:
    """Returns the highest in rank: any accelerator before a CPU, and then by priority."""
    top = max(map(_rank, usable))
    tied = [candidate for candidate in usable if _rank(candidate) == top]
    if len(tied) > 1:
        names = " and ".join(repr(candidate.name) for candidate in tied)
        raise InputError(f"Backends {names} are equally preferred. Pick one with {HOW_TO_CHOOSE}.")
    return tied[0]


def how_to_run_without(candidates: Sequence[Candidate], failed: Candidate) -> str:
    """Returns a sentence that tells the user how to run on another backend than a failed one."""
    others = ", ".join(
        other.name for other in candidates if other.available and other is not failed
    )
    return f"To run without it, set {HOW_TO_CHOOSE} to one of: {others}."


def notices(candidates: Sequence[Candidate], host: Host) -> list[str]:
    """Returns the problems that the user should hear about, though they stop nothing."""
    problems = []
    runs_on_cpu = not any(_is_accelerator(other) for other in candidates if other.available)
    for candidate in candidates:
        is_unready = candidate.finding.present and not candidate.available
        may_be_missed = candidate.finding.uncertain and runs_on_cpu
        if candidate.record is None or is_unready or may_be_missed:
            problems.append(candidate.problem)
    return problems + missing_backends(candidates, host)


def missing_backends(candidates: Sequence[Candidate], host: Host) -> list[str]:
    """Returns a sentence for each kind of hardware that is here without its backend."""
    installed_names = {candidate.name for candidate in candidates}
    return [
        f"This machine has {hardware}, but no backend for it: install `omni-core[{name}]`."
        for name, hardware in detected_hardware(host).items()
        if name not in installed_names
    ]


def installed(candidates: Sequence[Candidate], name: str) -> Candidate:
    """Returns the backend of that name, if its record loads. Its hardware may be absent."""
    candidate = {candidate.name: candidate for candidate in candidates}.get(name)
    if candidate is None and name in known_backends():
        raise InputError(f"Platform {name!r} is not installed. Install `omni-core[{name}]`.")
    if candidate is None:
        raise unknown("platform", name, (candidate.name for candidate in candidates))
    if candidate.record is None:
        raise OmniError(candidate.problem)
    return candidate


def record_of(name: str) -> Backend:
    """Returns the record of an installed backend, whose hardware may be on another machine."""
    record = installed(discover(Host()), name).record
    assert record is not None
    return record


def _is_accelerator(candidate: Candidate) -> bool:
    return candidate.record is not None and candidate.record.device_type != "cpu"


def _rank(candidate: Candidate) -> tuple[bool, int]:
    assert candidate.record is not None
    return _is_accelerator(candidate), candidate.record.priority
