"""Defines the typed views of a resolved deployment. The runtime and the stages read only these."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from omni_core.config.keys import EXECUTOR, core_keys_of, default_of
from omni_core.config.parallel import Parallel, RankAssignment
from omni_core.config.settings import Settings
from omni_core.config.sources import CORE, Source, SourceKind
from omni_core.config.table import Table
from omni_core.config.values import Frozen

SHARED_MEMORY = "SharedMemoryConnector"
INPUT_PREFIX = "from_stage_"
MEMORY_SHARE = "memory_share_bytes"
"""The runtime adds this to the values of a stage that shares an accelerator, as it starts."""
CACHE_SHARE = "kv_cache_share_bytes"
"""It adds this too, if it knows how much of that share is left for a KV cache."""


@dataclass(frozen=True, kw_only=True)
class ConnectorConfig:
    """A ConnectorConfig names the connector of one edge, and holds its options."""

    name: str = SHARED_MEMORY
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """Supervision holds a stage's limits on time, restarts and queues. See `SharedKeys`."""

    stage_init_timeout: float = default_of("stage_init_timeout")
    step_timeout: float = default_of("step_timeout")
    heartbeat_timeout: float = default_of("heartbeat_timeout")
    max_restarts: int = default_of("max_restarts")
    breaker_failures: int = default_of("breaker_failures")
    breaker_cooldown: float = default_of("breaker_cooldown")
    max_queued_requests: int = default_of("max_queued_requests")
    max_queued_chunks: int = default_of("max_queued_chunks")


@dataclass(frozen=True, kw_only=True)
class SessionLimits:
    """SessionLimits holds the keys of `duplex_session` that live voice honours. See its schema."""

    idle_ttl_s: float = 300
    cold_open_timeout_s: float = 300
    open_timeout_s: float = 30
    max_sessions: int = 16
    max_pending_input_bytes_per_session: int = 16 * 2**20
    max_pending_turns_per_session: int = 8
    max_silence_s: int = 30


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """A StageConfig is the typed view of one stage's resolved keys, and of where it runs."""

    stage_id: int = 0
    kind: str | None = None
    """None if nothing states the topology. Such a stage can be planned, but not run."""
    model: str | None = None
    inputs: Mapping[int, ConnectorConfig] = field(default_factory=dict)
    """The connector from each stage that it reads, by that stage's id."""
    replicas: tuple[tuple[int, ...], ...] = ((),)
    """Each replica's devices, as indices into the visible ones. On a CPU they are cores. A replica
    with an empty tuple is not confined."""
    parallel: Parallel = field(default_factory=Parallel)
    rank_assignment: RankAssignment | None = None
    """The runtime sets this, in the copy that it gives to each of several ranks."""
    platform: str = ""
    """The stage's own platform, or else the deployment's."""
    in_process: bool = True
    on_ray: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    supervision: Supervision = field(default_factory=Supervision)
    settings: Settings = field(default_factory=Settings)
    values: Mapping[str, Any] = field(default_factory=dict)
    """Every key that applies to its kind, by the deploy file's names. None is the engine's choice.
    The fields above are typed views of these."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    """Where each of `values` came from."""
    not_applying: tuple[str, ...] = ()
    """The keys that were given, and that its engine has no use for."""
    loaded_pipeline: Any = field(default=None, repr=False, compare=False)
    """The diffusers pipeline that was given to `Omni`, if it runs that. `model` only names it."""

    @property
    def title(self) -> str:
        """Its name at the start of a message."""
        return f"Stage {self.stage_id} ({self.kind})"

    def source_of(self, key: str) -> Source:
        """Returns where a key's value came from."""
        return self.sources.get(key, CORE)

    def is_core_default(self, key: str) -> bool:
        """Returns whether nobody chose a key's value: no user, recipe or backend."""
        return self.source_of(key).kind is SourceKind.CORE

    def defaults_in_force(self) -> list[str]:
        """Returns a line for each value that is its backend's default, with the vendor's reason."""
        return [
            f"{key}: {shown(value)} ({self.sources[key]})"
            for key, value in self.values.items()
            if self.source_of(key).kind is SourceKind.PLATFORM and value not in (None, {})
        ]

    def placement(self) -> dict[str, Any]:
        """Returns the fields that are no keys, but that `omni plan` and a `StageSpec` list too."""
        return {
            "replicas": self.replicas,
            "in_process": self.in_process,
            "not_applying": self.not_applying,
        }

    @classmethod
    def from_keys(
        cls,
        values: Table,
        *,
        replicas: Sequence[Sequence[int]] = ((),),
        in_process: bool = True,
        not_applying: Sequence[str] = (),
        rank: RankAssignment | None = None,
    ) -> Self:
        """Returns the view of a stage's canonical keys. Any but `stage_id` may be left out."""
        kind = values.get("kind")
        inputs = {
            int(name.removeprefix(INPUT_PREFIX)): ConnectorConfig(**connector)
            for name, connector in (values.get("input_connectors") or {}).items()
        }
        supervision = values.only([declared.name for declared in fields(Supervision)])
        return cls(
            stage_id=values["stage_id"],
            kind=kind,
            model=values.get("model"),
            inputs=Frozen(inputs),
            replicas=tuple(map(tuple, replicas)),
            parallel=Parallel.of_stage(values),
            rank_assignment=rank,
            platform=values.get("platform") or "",
            in_process=in_process,
            on_ray=values.get(EXECUTOR) == "ray",
            env=Frozen(values.get("env") or {}),
            supervision=Supervision(**supervision),
            settings=_settings_of(values),
            values=Frozen(values),
            sources=Frozen(values.sources),
            not_applying=tuple(dict.fromkeys(not_applying)),
        )

    def spec_fields(self) -> dict[str, Any]:
        """Returns the fields of the public `StageSpec` that describes this stage."""
        # A config that was made by hand may have typed fields with no keys behind them.
        values = self._keys_of_typed_fields()
        for key, value in self.values.items():
            values.put(key, value, self.source_of(key))
        return {
            "stage_id": self.stage_id,
            "kind": self.kind or "",
            "model": self.model,
            "settings": Frozen(values | self.placement()),
            "sources": Frozen(values.sources),
            "rank": self.rank_assignment.rank if self.rank_assignment else 0,
            "rendezvous": self.rank_assignment.rendezvous if self.rank_assignment else None,
        }

    @classmethod
    def from_spec(cls, spec: Any) -> Self:
        """Returns the typed view of a `StageSpec`, which omni's own stages read.

        It reads only the spec's public fields. Their type is not imported, since it needs torch.
        """
        settings = dict(spec.settings)
        placement = {name: settings.pop(name) for name in cls().placement() if name in settings}
        settings.update(stage_id=spec.stage_id, kind=spec.kind or None, model=spec.model)
        values = Table()
        for key, value in settings.items():
            source = spec.sources.get(key, CORE)
            # Another package may have written a source as plain text, which counts as a file.
            values.put(key, value, source if isinstance(source, Source) else Source(source))
        rank = None
        if spec.rendezvous is not None:
            rank = RankAssignment(rank=spec.rank, rendezvous=spec.rendezvous)
        return cls.from_keys(values, **placement, rank=rank)

    def _keys_of_typed_fields(self) -> Table:
        keys = {
            "platform": self.platform or self.settings.platform,
            "input_connectors": connector_keys(self.inputs),
            "parallel_config": self.parallel.as_config(),
            "env": dict(self.env),
            EXECUTOR: "ray" if self.on_ray else None,
            **asdict(self.supervision),
        }
        return Table.of(keys, CORE).merged(self.settings.to_keys(core_keys_of(self.kind)))


def uses_omni_kernels(values: Mapping[str, Any]) -> bool:
    """Returns whether a stage's `attention_backend` is the name of one of our kernels.

    vLLM has attention backends of its own, and a stage of no kind may turn out to be vLLM's.
    """
    return values.get("kind") is not None and values.get("engine") != "vllm"


def connector_keys(inputs: Mapping[int, ConnectorConfig]) -> dict[str, Any]:
    """Returns a stage's inputs as the value of `input_connectors`, with each alias written out."""
    return {
        f"{INPUT_PREFIX}{stage_id}": asdict(connector) for stage_id, connector in inputs.items()
    }


def shown(value: object) -> str:
    """Returns a key's value on one line: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def _settings_of(values: Table) -> Settings:
    keys = set(core_keys_of(values.get("kind")))  # A family's kind may give a name another meaning.
    if not uses_omni_kernels(values):
        keys.discard("attention_backend")
    # If nobody named a platform, each tensor's device chooses its kernels.
    if values.sources.get("platform", CORE).kind is SourceKind.IMPLIED:
        keys.discard("platform")
    return Settings.from_keys(values.only(keys))


@dataclass(frozen=True)
class ListedModel:
    """A ListedModel is one of several models that were named side by side, with its stages."""

    name: str
    """As it was typed."""
    stage_ids: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A Deployment is everything that was resolved: the stages, and the keys of the top level."""

    platform: str
    stages: tuple[StageConfig, ...]
    """Each stage comes after those that it reads."""
    ray_address: str | None = None
    async_chunk: bool = True
    """If false, no stage starts before those that it reads have ended."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The other keys of the top level, such as `session_mode`."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    """Where `async_chunk` and each of `values` came from."""
    models: tuple[ListedModel, ...] = ()
    """It is empty unless several models were named, as in `omni serve A B C`."""

    @property
    def sessions(self) -> SessionLimits:
        """The limits of live sessions. Only a deployment that can run has them."""
        limits = self.values.get("duplex_session") or {}
        return SessionLimits(**{key: value for key, value in limits.items() if value is not None})
