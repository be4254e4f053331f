"""What the resolver gives. Guards and workers read only this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.config.settings import Settings

SHARED_MEMORY = "SharedMemoryConnector"


@dataclass(frozen=True, kw_only=True)
class ConnectorConfig:
    name: str = SHARED_MEMORY
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """Times are in seconds."""

    stage_init_timeout: float = 1800
    step_timeout: float = 1800
    """A replica that has work and makes nothing for this long has hung."""
    heartbeat_timeout: float = 30
    max_restarts: int = 3
    """In a row, with no request served between them."""
    breaker_failures: int = 5
    breaker_cooldown: float = 10
    max_queued_requests: int = 256
    max_queued_chunks: int = 64


@dataclass(frozen=True, kw_only=True)
class SessionLimits:
    """The keys of `duplex_session` that live voice honours."""

    idle_ttl_s: float = 300
    cold_open_timeout_s: float = 300
    """For an open whose stages have answered no earlier one since they started."""
    open_timeout_s: float = 30
    max_sessions: int = 16
    max_pending_input_bytes_per_session: int = 16 * 2**20
    max_pending_turns_per_session: int = 8
    max_silence_s: int = 30
    """How much a full-duplex stage is given for one answer."""


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    stage_id: int = 0
    kind: str | None = None
    """None if nothing states the topology. Such a stage can be planned, but not run."""
    model: str | None = None
    inputs: Mapping[int, ConnectorConfig] = field(default_factory=dict)
    """By the id of each stage that it reads."""
    replicas: tuple[tuple[int, ...], ...] = ((),)
    """Each one's devices, as indices into the visible ones. On a CPU they are cores. An empty
    tuple is not confined."""
    parallel: Parallel = field(default_factory=Parallel)
    seat: RankAssignment | None = None
    """Set by the runtime, in the copy that each of several ranks is given."""
    platform: str = ""
    """Its own, or else the deployment's."""
    in_process: bool = True
    on_ray: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    supervision: Supervision = field(default_factory=Supervision)
    settings: Settings = field(default_factory=Settings)
    values: Mapping[str, Any] = field(default_factory=dict)
    """Every key that applies to its kind, by the deploy file's names. None is the engine's choice.
    The fields above are typed views of these."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where each of `values` came from."""
    not_applying: tuple[str, ...] = ()
    """Keys that were given, and that its engine has no use for."""

    @property
    def title(self) -> str:
        return f"Stage {self.stage_id} ({self.kind})"

    def spec_fields(self) -> dict[str, Any]:
        """Returns the fields of the public `StageSpec` that describes this stage."""
        settings = _Settings(self.values)
        settings.config = self
        return {
            "stage_id": self.stage_id,
            "kind": self.kind or "",
            "model": self.model,
            "settings": settings,
            "sources": self.sources,
        }

    @classmethod
    def from_spec(cls, spec: Any) -> "StageConfig":
        """Returns the typed view of a `StageSpec`, which omni's own stages read."""
        config: StageConfig = spec.settings.config
        return config


class _Settings(dict[str, Any]):
    config: StageConfig


@dataclass(frozen=True, kw_only=True)
class Deployment:
    platform: str
    stages: tuple[StageConfig, ...]
    """Each comes after those that it reads."""
    ray_address: str | None = None
    async_chunk: bool = True
    """Otherwise no stage starts before those that it reads have ended."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The other keys of the top level, such as `session_mode`."""

    @property
    def sessions(self) -> SessionLimits:
        """Of a deployment that can run."""
        given = self.values.get("duplex_session") or {}
        return SessionLimits(**{key: own for key, own in given.items() if own is not None})
