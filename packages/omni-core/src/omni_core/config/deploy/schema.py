"""Every key of a deploy file. Running this module prints `schema.json`."""

import json
import re
from dataclasses import fields
from importlib import resources
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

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

_PLANNED_ONLY = "A key of vLLM-Omni's, with which a file can be planned but not run"


def _key(description: str, default: object = None) -> Any:
    """Declares a key. Flags' help and the docs' tables are derived from its description."""
    return Field(default, description=description)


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
    tensor_parallel_size: Count | None = _key(
        "How many devices share each layer's weights, which needs vLLM"
    )
    pipeline_parallel_size: Count | None = _key("How many ranks share the denoiser's blocks")
    data_parallel_size: Count | None = _key(
        "vLLM-Omni's number of copies, for which omni has `num_replicas`"
    )
    cfg_parallel_size: Count | None = _key(
        "How many ranks share the guidance branches: 2 gives each branch a rank"
    )
    sequence_parallel_size: Count | None = _key("vLLM-Omni's other name for `ulysses_degree`")
    ulysses_degree: Count | None = _key("How many ranks share the denoiser's tokens")
    ring_degree: Count | None = _key("vLLM-Omni's degree of ring attention, which must be 1 to run")
    allgather_degree: Count | None = _key(
        "vLLM-Omni's degree of all-gather attention, which must be 1 to run"
    )
    vae_patch_parallel_size: Count | None = _key("How many ranks share the VAE's tiles")
    hsdp_shard_size: Annotated[int, Field(ge=-1)] | None = _key(
        "vLLM-Omni's number of weight shards, which must not exceed 1 to run"
    )
    hsdp_replicate_size: Count | None = _key(
        "vLLM-Omni's number of sharded copies, which must be 1 to run"
    )
    use_hsdp: bool | None = _key("vLLM-Omni's switch for sharded weights, which must be off to run")
    enable_expert_parallel: bool | None = _key(
        "vLLM-Omni's switch for expert parallelism, which must be off to run"
    )


class Shared(Section):
    """Keys of every kind that the top level may set too."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = _key(
        "The type of the weights and activations, or `auto` for the platform's"
    )
    trust_remote_code: bool | None = _key("Let the model run code of its own")
    allow_pickle: bool | None = _key("Load pickled weights, which can run code")
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = _key(
        "Where it runs: in the calling process (`uni`), in workers (`mp`) or on Ray (`ray`)"
    )
    stage_init_timeout: Seconds | None = _key(
        "Seconds for a stage to start", Supervision.stage_init_timeout
    )
    step_timeout: Seconds | None = _key(
        "Seconds for which a replica may have work and make nothing", Supervision.step_timeout
    )
    heartbeat_timeout: Seconds | None = _key(
        "Seconds for which a worker may be silent", Supervision.heartbeat_timeout
    )
    max_restarts: Index | None = _key(
        "How many restarts in a row are tried, with no request served between them",
        Supervision.max_restarts,
    )
    breaker_failures: Count | None = _key(
        "How many failures make a stage refuse requests", Supervision.breaker_failures
    )
    breaker_cooldown: Annotated[float, Field(ge=0, le=1e6)] | None = _key(
        "Seconds for which a stage refuses requests after those failures",
        Supervision.breaker_cooldown,
    )
    max_queued_requests: Count | None = _key(
        "How many requests may wait for a stage", Supervision.max_queued_requests
    )
    max_queued_chunks: Count | None = _key(
        "How many chunks may wait for a slow reader", Supervision.max_queued_chunks
    )


class Placement(Section):
    devices: Index | str | list[Index | str] | None = _key(
        "Indices into the visible devices, such as `0,1`. On a CPU they are cores"
    )
    num_replicas: Annotated[int, Field(ge=1, le=1024)] | None = _key(
        "How many copies of the stage share its requests", 1
    )
    env: dict[str, str | int | float | bool] | None = _key(
        "Environment variables for the stage's worker processes", {}
    )


class AnyKind(Shared, Placement):
    kind: Name | None = _key(
        "The kind of stage, such as `text` or `diffusion`. By default the model's files tell"
    )
    model: Name | None = _key("A Hugging Face id, a folder or a file")
    revision: Name | None = _key(
        "The model's branch, tag or commit. The default is its main branch"
    )
    variant: Name | None = _key(
        "Which weight files to load, such as `fp16`. By default the dtype chooses"
    )
    attention: Name | None = _key(
        "The attention kernel to use. The stage fails if that kernel cannot run"
    )
    attention_backend: Name | None = _key(
        "A kernel's name, `TORCH_SDPA`, or `FLASH_ATTN` or `CUDNN_ATTN` where the platform has it"
    )
    graph_capture: bool | None = _key("Capture repeated steps as device graphs, and replay them")
    enforce_eager: bool | None = _key(
        "True turns graph capture off, and false leaves it to the platform"
    )
    max_num_seqs: Count | None = _key("How many requests the stage works on at once")
    parallel_config: Parallel | None = _key("The degrees of parallelism within one replica", {})
    default_sampling_params: Options | None = _key(
        "Request options for when a request leaves them out", {}
    )
    engine_extras: Options | None = _key(
        "Keys that only a kind of stage from another package reads", {}
    )


class Large(Section):
    tensor_parallel_size: Count | None = _key(
        "How many devices share each layer's weights, which needs vLLM"
    )
    quantization: Name | None = _key("The quantization method, which needs vLLM")


class Decoding(Large):
    max_model_len: Count | None = _key("The most tokens in one request, with its answer")
    max_num_batched_tokens: Count | None = _key("The most tokens in one step")
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = _key(
        "The share of the device's memory to use. It does not apply on a CPU"
    )
    kv_cache_memory_bytes: Annotated[int, Field(ge=1)] | str | None = _key(
        "The size of the KV cache, in bytes or as a size such as `2GiB`"
    )
    enable_prefix_caching: bool | None = _key(
        "Reuse the KV cache of a prefix that prompts share", True
    )
    enable_chunked_prefill: bool | None = _key("Spread a long prompt's prefill over several steps")
    replayable: bool | None = _key(
        "Recompute a request that loses its KV cache. If false, such a request fails", True
    )


class Text(Decoding):
    passed = VLLM_ARGUMENTS
    engine: Literal["embedded", "vllm"] | None = _key(
        "The text engine. The default is `vllm` on an accelerator, if it is installed"
    )
    system_prompt: str | None = _key("Text that goes before each prompt")
    override_generation_config: Options | None = _key(
        "Replaces fields of the model's generation config, such as `{num_beams: 1}`"
    )


class Transcribe(Section):
    language: Name | None = _key("The language of the recordings, as a code such as `en`")


class Speech(Section):
    voice: Name | None = _key("The voice that speaks when a request names none")
    transcribe_model: Name | None = _key(
        "The Whisper model that transcribes a reference recording that has no text"
    )


class Talker(Decoding):
    voice: Name | None = _key("The voice that speaks when a request names none")


class Vocoder(Section):
    enable_prefix_caching: bool | None = _key("Always off, since a vocoder has no KV cache")


class Diffusion(Large):
    """`config.settings` reads most of these, and checks what is inside them."""

    passed = frozenset({"pipeline_parallel_size"})  # A text stage gives it to vLLM.
    ulysses_degree: Count | None = _key("How many ranks share the denoiser's tokens")
    cfg_parallel_size: Count | None = _key(
        "How many ranks share the guidance branches: 2 gives each branch a rank"
    )
    vae_patch_parallel_size: Count | None = _key("How many ranks share the VAE's tiles")
    offload: bool | str | Options | None = _key(
        "Where weights wait: `auto`, `none`, `module`, `layer`, or a backend's own strategy"
    )
    diffusion_offload_config: str | Options | None = _key(
        'Offload in full, such as `{"mode": "layer", "components": ["dit"]}`'
    )
    enable_cpu_offload: bool | None = _key("Offload whole modules, the VAE included")
    enable_layerwise_offload: bool | None = _key("Offload layer by layer")
    enable_distributed_layerwise_offload: bool | None = _key(
        "Offload layer by layer, with the weights shared among the ranks"
    )
    max_memory: int | str | None = _key(
        "The memory to plan for, such as `8GiB`. The default is the free memory"
    )
    vae_tiling: bool | int | str | Options | None = _key(
        'VAE tiling: `on`, `off`, a tile\'s side in pixels, or `{"tile": 512, "overlap": 32}`'
    )
    vae_use_tiling: bool | None = _key("The same as `vae_tiling: on`")
    vae_use_slicing: bool | None = _key("Decode one sample at a time")
    lora: bool | str | Options | list[str | Options] | None = _key(
        "A LoRA's file or folder, or several to stack"
    )
    lora_path: str | list[str] | None = _key("vLLM-Omni's name for `lora`")
    lora_scale: float | list[float] | None = _key("One scale for all the LoRAs, or one for each")
    cache: bool | str | Options | None = _key(
        "A step cache's name, or a mapping of its `backend` and its options"
    )
    cache_backend: str | None = _key("A step cache, such as `first_block_cache`")
    cache_config: str | Options | None = _key(
        'The step cache\'s options, such as `{"threshold": 0.1}`'
    )
    diffusion_attention_backend: Name | None = _key(
        "`attention_backend` for diffusion stages only, such as `FLASH_ATTN` or `TORCH_SDPA`"
    )
    task_type: Literal["t2va", "fl2va", "ref2va", "combined"] | None = _key(
        "Which denoiser to load: for text and frames, for references, or both"
    )
    model_stage: Literal["encoder", "denoiser", "decoder"] | None = _key(
        "The one part of the model that this stage runs"
    )


class Unclaimed(Section):
    """Keys of vLLM-Omni's stages that no kind here reads."""

    model_runner: Literal["v1", "v2"] | None = _key(
        "vLLM-Omni's choice of model runner, which is listed as not applying"
    )
    default_pooling_params: Options | None = _key(
        "vLLM-Omni's pooling options, which are listed as not applying"
    )
    subtalker_sampling_params: Options | None = _key(
        "vLLM-Omni's options for a code predictor, which are listed as not applying"
    )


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
    platform: Name | None = _key("A backend for this stage alone")
    inputs: list[Index] | None = _key(
        "The ids of the stages that it reads. The default is the one before it"
    )
    input_connectors: dict[str, Name] | None = _key(
        "The connector of each input, such as `{from_stage_0: local}`"
    )
    output_connectors: dict[str, Name] | None = _key(
        "The connector to each reader, such as `{to_stage_2: local}`"
    )
    engine_args: Values | None = _key(
        "Stage keys in vLLM-Omni's nested form, which beat the flat ones"
    )
    runtime: Placement | None = _key(
        "Placement keys in vLLM-Omni's nested form, which beat the flat ones"
    )


class Stage(Override):
    stage_id: Index = Field(
        description="The number by which overlays, connections and overrides name the stage"
    )


class Overlay(Shared):
    stages: Annotated[list[Stage], Field(max_length=64)] | None = _key(
        "The stages, which are merged with those of lower files by `stage_id`"
    )
    enable_prefix_caching: bool | None = _key("Reuse the KV cache of a prefix that prompts share")
    enable_chunked_prefill: bool | None = _key("Spread a long prompt's prefill over several steps")
    quantization: Name | None = _key("The quantization method, which needs vLLM")
    model_runner: Literal["v1", "v2"] | None = _key(
        "vLLM-Omni's choice of model runner, which is listed as not applying"
    )


class Connector(Section):
    name: Name | None = _key(
        "`SharedMemoryConnector`, or an `omni.connectors` entry point", SHARED_MEMORY
    )
    extra: Options | None = _key("Options that are passed to the connector unchanged")


class Edge(Section):
    source: Index = Field(alias="from", description="The id of the stage that is read")
    to: Index = Field(description="The id of the stage that reads")


class DuplexSession(Section):
    idle_ttl_s: Seconds | None = _key("Seconds with no event and no answer before a session closes")
    disconnect_grace_s: Seconds | None = _key(_PLANNED_ONLY)
    reaper_interval_s: Seconds | None = _key(_PLANNED_ONLY)
    resume_replay_ttl_s: Seconds | None = _key(_PLANNED_ONLY)
    resume_replay_max_bytes_per_session: Count | None = _key(_PLANNED_ONLY)
    max_pending_input_bytes_per_session: Count | None = _key(
        "Bytes of sound that may wait for a stage"
    )
    max_pending_turns_per_session: Count | None = _key("How many turns may wait to be transcribed")
    max_sessions: Count | None = _key("How many live sessions may be open at once")
    completed_append_cache_size: Count | None = _key(_PLANNED_ONLY)
    server_vad_model_path: Name | None = _key(_PLANNED_ONLY)
    warmup_frames: int | None = _key(_PLANNED_ONLY)
    cold_open_timeout_s: Seconds | None = _key(
        "Seconds for the first session to open since a stage started"
    )
    open_timeout_s: Seconds | None = _key("Seconds for a later session to open")
    max_silence_s: Index | None = _key(
        "Seconds of silence that a full-duplex stage is given for one answer"
    )


class DeployFile(Overlay):
    """A deploy file of omni."""

    version: Literal[1] | None = _key("The format of the file", 1)
    base_config: Name | None = _key("A file to inherit from, relative to this one")
    pipeline: Name | None = _key("A recipe, or a family's topology, that this file goes on top of")
    platforms: dict[str, Overlay | None] | None = _key(
        "By platform, an overlay of `stages` and of the defaults for all stages"
    )
    connectors: dict[str, Connector | None] | None = _key(
        "Connectors by alias, for `input_connectors` and `output_connectors`"
    )
    edges: list[Edge] | None = _key("Which stages read which, such as `[{from: 0, to: 1}]`")
    async_chunk: bool | None = _key(
        "Start a stage on its input's first chunk. If false, it waits for the last", True
    )
    session_mode: Literal["turn", "duplex"] | None = _key(
        "vLLM-Omni's mode of sessions. Live voice is offered in either", "turn"
    )
    duplex_session: DuplexSession | None = _key("The limits of live voice sessions")


SUPERVISION = tuple(field.name for field in fields(Supervision))


def stage_keys() -> dict[str, FieldInfo]:
    """Returns the declaration of every key of a stage, with those of the installed families."""
    return Parallel.model_fields | Stage.model_fields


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
