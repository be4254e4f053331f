"""Declares the layout of a deploy file. Running this module prints `schema.json`.

The keys of its stages are declared in `config.keys`, and by the installed families.
"""

import json
import re
from typing import Annotated, Literal

from pydantic import Field
from pydantic.fields import FieldInfo

from omni_core.config.deploy.resolved import SHARED_MEMORY
from omni_core.config.keys import (
    COMMON_OPTIONS,
    AnyMapping,
    Count,
    Index,
    Name,
    ParallelConfig,
    PlacementKeys,
    QuantizationValue,
    Seconds,
    SharedKeys,
    StageKeys,
    family_keys,
    same_key,
)
from omni_core.config.validation import Section, key

VERSION = 1
MAX_STAGES = 64
_PLANNED_ONLY = "A key of vLLM-Omni's, with which a file can be planned but not run"


class StageOverride(StageKeys):
    """A StageOverride is one stage's entry in `--stage-overrides`."""

    platform: Name | None = key("A backend for this stage alone")
    inputs: list[Index] | None = key(
        "The ids of the stages that it reads. The default is the one before it"
    )
    input_connectors: dict[str, Name] | None = key(
        "The connector of each input, such as `{from_stage_0: local}`"
    )
    output_connectors: dict[str, Name] | None = key(
        "The connector to each reader, such as `{to_stage_2: local}`"
    )
    engine_args: StageKeys | None = key(
        "Stage keys in vLLM-Omni's nested form, which beat the flat ones"
    )
    runtime: PlacementKeys | None = key(
        "Placement keys in vLLM-Omni's nested form, which beat the flat ones"
    )


class StageEntry(StageOverride):
    """A StageEntry is one item of a file's `stages`."""

    stage_id: Index = Field(
        description="The number by which overlays, connections and overrides name the stage"
    )


class Overlay(SharedKeys):
    """An Overlay holds stages and their shared defaults, for a file or for one platform."""

    stages: Annotated[list[StageEntry], Field(max_length=MAX_STAGES)] | None = key(
        "The stages, which are merged with those of lower files by `stage_id`"
    )
    enable_prefix_caching: bool | None = same_key(StageKeys, "enable_prefix_caching")
    enable_chunked_prefill: bool | None = same_key(StageKeys, "enable_chunked_prefill")
    quantization: QuantizationValue | None = same_key(StageKeys, "quantization")
    model_runner: Literal["v1", "v2"] | None = same_key(StageKeys, "model_runner")


class ConnectorEntry(Section):
    """A ConnectorEntry defines one alias under `connectors`."""

    name: Name | None = key(
        "`SharedMemoryConnector`, or an `omni.connectors` entry point", SHARED_MEMORY
    )
    extra: AnyMapping | None = key("Options that are passed to the connector unchanged")


class EdgeEntry(Section):
    """An EdgeEntry is one item of `edges`."""

    source: Index = Field(alias="from", description="The id of the stage that is read")
    to: Index = Field(description="The id of the stage that reads")


class DuplexSession(Section):
    """DuplexSession declares the keys of `duplex_session`."""

    idle_ttl_s: Seconds | None = key("Seconds with no event and no answer before a session closes")
    disconnect_grace_s: Seconds | None = key(_PLANNED_ONLY)
    reaper_interval_s: Seconds | None = key(_PLANNED_ONLY)
    resume_replay_ttl_s: Seconds | None = key(_PLANNED_ONLY)
    resume_replay_max_bytes_per_session: Count | None = key(_PLANNED_ONLY)
    max_pending_input_bytes_per_session: Count | None = key(
        "Bytes of audio that may wait for a stage"
    )
    max_pending_turns_per_session: Count | None = key("How many turns may wait to be transcribed")
    max_sessions: Count | None = key("How many live sessions may be open at once")
    completed_append_cache_size: Count | None = key(_PLANNED_ONLY)
    server_vad_model_path: Name | None = key(_PLANNED_ONLY)
    warmup_frames: int | None = key(_PLANNED_ONLY)
    cold_open_timeout_s: Seconds | None = key(
        "Seconds for the first session to open since a stage started"
    )
    open_timeout_s: Seconds | None = key("Seconds for a later session to open")
    max_silence_s: Index | None = key(
        "Seconds of silence that a full-duplex stage is given for one answer"
    )


class DeployFile(Overlay):
    """A DeployFile says which stages a pipeline of omni has, and how each one runs."""

    version: Literal[1] | None = key("The format of the file", 1)
    base_config: Name | None = key("A file to inherit from, relative to this one")
    pipeline: Name | None = key("A recipe, or a family's topology, that this file goes on top of")
    platforms: dict[str, Overlay | None] | None = key(
        "By platform, an overlay of `stages` and of the defaults for all stages"
    )
    connectors: dict[str, ConnectorEntry | None] | None = key(
        "Connectors by alias, for `input_connectors` and `output_connectors`"
    )
    edges: list[EdgeEntry] | None = key("Which stages read which, such as `[{from: 0, to: 1}]`")
    async_chunk: bool | None = key(
        "Start a stage on its input's first chunk. If false, it waits for the last", True
    )
    session_mode: Literal["turn", "duplex"] | None = key(
        "vLLM-Omni's mode of sessions. Live voice is offered in either", "turn"
    )
    duplex_session: DuplexSession | None = key("The limits of live voice sessions")


def stage_keys() -> dict[str, FieldInfo]:
    """Returns the declaration of every key of a stage, with those of the installed families."""
    return family_keys() | ParallelConfig.model_fields | StageEntry.model_fields


def is_known_key(name: str) -> bool:
    """Returns whether some part of a deploy file has a key of this name."""
    if name in COMMON_OPTIONS:
        return True
    return any(name in section.known_keys() for section in (DeployFile, StageEntry, ConnectorEntry))


def json_schema() -> str:
    """Returns the JSON Schema of a deploy file, with one line for each key."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    text = json.dumps(dialect | DeployFile.model_json_schema(), indent=1)
    # Lines that are indented more deeply than a key join that key's line.
    return re.sub(r"\n {5,}|\n {4}(?=})", " ", text) + "\n"


if __name__ == "__main__":
    print(json_schema(), end="")
