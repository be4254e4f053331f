"""Every key of a deploy file. Running this module prints `schema.json`."""

import json
import re
from dataclasses import fields
from importlib import resources
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from omni_core.config.deploy.resolved import SHARED_MEMORY, Supervision
from omni_core.config.table import Table

VERSION = 1
VLLM_ARGUMENTS = frozenset(
    resources.files(__package__).joinpath("vllm_arguments.txt").read_text().split()
)
_OPTIONS = (
    "temperature top_k top_p min_p max_tokens min_tokens repetition_penalty presence_penalty "
    "frequency_penalty stop stop_token_ids ignore_eos seed num_inference_steps guidance_scale "
    "true_cfg_scale negative_prompt num_frames width height scheduler strength voice language speed"
)
COMMON_OPTIONS = _OPTIONS.split()
"""The usual keys of `default_sampling_params`. A model may have others."""

Count = Annotated[int, Field(ge=1, le=2**31)]
Index = Annotated[int, Field(ge=0, le=65_535)]
Seconds = Annotated[float, Field(gt=0, le=1_000_000)]
Name = Annotated[str, Field(min_length=1)]
Options = dict[str, Any]


class UnknownKeyError(Exception):
    """No `ValueError`, so that pydantic lets it through. Holds the table, key and section."""


def _close(schema: dict[str, Any], section: type["Section"]) -> None:
    schema["additionalProperties"] = False
    if passed := sorted(section.passed - schema["properties"].keys()):
        schema["patternProperties"] = {f"^({'|'.join(passed)})$": {}}
    for field in schema["properties"].values():
        field.pop("title", None)


class Section(BaseModel):
    model_config = ConfigDict(
        strict=True,
        extra="allow",
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),
        json_schema_extra=_close,
    )
    passed: ClassVar[frozenset[str]] = frozenset()
    """Further keys, whose values another program checks."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: object) -> object:
        if isinstance(given, Table):
            known = cls.passed.union(cls.names())
            for key in given:
                if key not in known:
                    raise UnknownKeyError(given, key, cls)
        return given


class Parallel(Section):
    tensor_parallel_size: Count | None = None
    pipeline_parallel_size: Count | None = None
    data_parallel_size: Count | None = None
    cfg_parallel_size: Count | None = None
    sequence_parallel_size: Count | None = None
    ulysses_degree: Count | None = None
    ring_degree: Count | None = None
    allgather_degree: Count | None = None
    vae_patch_parallel_size: Count | None = None
    hsdp_shard_size: Annotated[int, Field(ge=-1)] | None = None
    hsdp_replicate_size: Count | None = None
    use_hsdp: bool | None = None
    enable_expert_parallel: bool | None = None


class Shared(Section):
    """Keys of every kind that the top level may set too."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    trust_remote_code: bool | None = None
    allow_pickle: bool | None = None
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = None
    stage_init_timeout: Seconds | None = Supervision.stage_init_timeout
    step_timeout: Seconds | None = Supervision.step_timeout
    heartbeat_timeout: Seconds | None = Supervision.heartbeat_timeout
    max_restarts: Index | None = Supervision.max_restarts
    breaker_failures: Count | None = Supervision.breaker_failures
    breaker_cooldown: Annotated[float, Field(ge=0, le=1e6)] | None = Supervision.breaker_cooldown
    max_queued_requests: Count | None = Supervision.max_queued_requests
    max_queued_chunks: Count | None = Supervision.max_queued_chunks


class Placement(Section):
    devices: Index | str | list[Index | str] | None = None
    num_replicas: Annotated[int, Field(ge=1, le=1024)] | None = 1
    env: dict[str, str | int | float | bool] | None = {}


class AnyKind(Shared, Placement):
    kind: Name | None = None
    model: Name | None = None
    revision: Name | None = None
    variant: Name | None = None
    attention: Name | None = None
    attention_backend: Name | None = None
    graph_capture: bool | None = None
    enforce_eager: bool | None = None
    max_num_seqs: Count | None = None
    parallel_config: Parallel | None = {}  # type: ignore[assignment]
    default_sampling_params: Options | None = {}
    engine_extras: Options | None = {}


class Large(Section):
    tensor_parallel_size: Count | None = None
    quantization: Name | None = None


class Decoding(Large):
    max_model_len: Count | None = None
    max_num_batched_tokens: Count | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    kv_cache_memory_bytes: Annotated[int, Field(ge=1)] | str | None = None
    enable_prefix_caching: bool | None = True
    enable_chunked_prefill: bool | None = None
    replayable: bool | None = True


class Text(Decoding):
    passed = VLLM_ARGUMENTS
    engine: Literal["embedded", "vllm"] | None = None
    system_prompt: str | None = None
    override_generation_config: Options | None = None


class Transcribe(Section):
    language: Name | None = None


class Speech(Section):
    voice: Name | None = None
    transcribe_model: Name | None = None


class Talker(Decoding):
    voice: Name | None = None


class Vocoder(Section):
    enable_prefix_caching: bool | None = None


class Diffusion(Large):
    """`config.settings` reads most of these, and checks what is inside them."""

    passed = frozenset({"pipeline_parallel_size"})  # A text stage gives it to vLLM.
    ulysses_degree: Count | None = None
    cfg_parallel_size: Count | None = None
    vae_patch_parallel_size: Count | None = None
    offload: bool | str | Options | None = None
    diffusion_offload_config: str | Options | None = None
    enable_cpu_offload: bool | None = None
    enable_layerwise_offload: bool | None = None
    enable_distributed_layerwise_offload: bool | None = None
    max_memory: int | str | None = None
    vae_tiling: bool | int | str | Options | None = None
    vae_use_tiling: bool | None = None
    vae_use_slicing: bool | None = None
    lora: bool | str | Options | list[str | Options] | None = None
    lora_path: str | list[str] | None = None
    lora_scale: float | list[float] | None = None
    cache: bool | str | Options | None = None
    cache_backend: str | None = None
    cache_config: str | Options | None = None
    diffusion_attention_backend: Name | None = None
    task_type: Literal["t2va", "fl2va", "ref2va", "combined"] | None = None
    model_stage: Literal["encoder", "denoiser", "decoder"] | None = None


class Unclaimed(Section):
    """Keys of vLLM-Omni's stages that no kind here reads."""

    model_runner: Literal["v1", "v2"] | None = None
    default_pooling_params: Options | None = None
    subtalker_sampling_params: Options | None = None


KINDS: dict[str, type[Section]] = {
    "text": Text,
    "transcribe": Transcribe,
    "speech": Speech,
    "talker": Talker,
    "vocoder": Vocoder,
    "diffusion": Diffusion,
    "action": Section,
}


class Values(Unclaimed, Diffusion, Speech, Transcribe, Text, AnyKind):
    passed = VLLM_ARGUMENTS


class Override(Values):
    platform: Name | None = None
    inputs: list[Index] | None = None
    input_connectors: dict[str, Name] | None = None
    output_connectors: dict[str, Name] | None = None
    engine_args: Values | None = None
    runtime: Placement | None = None


class Stage(Override):
    stage_id: Index


class Overlay(Shared):
    stages: Annotated[list[Stage], Field(max_length=64)] | None = None
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    quantization: Name | None = None
    model_runner: Literal["v1", "v2"] | None = None


class Connector(Section):
    name: Name | None = SHARED_MEMORY
    extra: Options | None = None


class Edge(Section):
    source: Index = Field(alias="from")
    to: Index


class DuplexSession(Section):
    idle_ttl_s: Seconds | None = None
    disconnect_grace_s: Seconds | None = None
    reaper_interval_s: Seconds | None = None
    resume_replay_ttl_s: Seconds | None = None
    resume_replay_max_bytes_per_session: Count | None = None
    max_pending_input_bytes_per_session: Count | None = None
    max_pending_turns_per_session: Count | None = None
    max_sessions: Count | None = None
    completed_append_cache_size: Count | None = None
    server_vad_model_path: Name | None = None
    warmup_frames: int | None = None
    cold_open_timeout_s: Seconds | None = None
    open_timeout_s: Seconds | None = None
    max_silence_s: Index | None = None


class DeployFile(Overlay):
    """A deploy file of omni."""

    version: Literal[1] | None = 1
    base_config: Name | None = None
    pipeline: Name | None = None
    platforms: dict[str, Overlay | None] | None = None
    connectors: dict[str, Connector | None] | None = None
    edges: list[Edge] | None = None
    async_chunk: bool | None = True
    session_mode: Literal["turn", "duplex"] | None = "turn"
    duplex_session: DuplexSession | None = None


SUPERVISION = tuple(field.name for field in fields(Supervision))


def is_known_key(name: str) -> bool:
    """Whether some part of a deploy file has a key of this name."""
    sections = (DeployFile, Stage, Connector)
    in_a_section = any(name in section.names() for section in sections)
    return in_a_section or name in VLLM_ARGUMENTS or name in COMMON_OPTIONS


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    text = json.dumps(dialect | DeployFile.model_json_schema(), indent=1)
    return re.sub(r"\n {5,}|\n {4}(?=})", " ", text) + "\n"  # One line for each key.


if __name__ == "__main__":
    print(json_schema(), end="")
