"""Declares the keys of a stage, by kind. Flags, Python arguments and deploy files share them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from omni_core.config.validation import Section, key
from omni_core.plugin.errors import OmniError
from omni_core.plugin.families import InstalledFamily, installed_families

log = logging.getLogger("omni_core")

MAX_REPLICAS = 1024
EXECUTOR = "distributed_executor_backend"
CONNECTION_KEYS = ("inputs", "input_connectors", "output_connectors")
VLLM_ARGUMENTS = frozenset(
    resources.files(__package__).joinpath("deploy/vllm_arguments.txt").read_text().split()
)
COMMON_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "max_tokens", "min_tokens", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_token_ids", "ignore_eos"),
    *("num_inference_steps", "guidance_scale", "true_cfg_scale", "negative_prompt"),
    *("num_frames", "width", "height", "scheduler", "strength"),
    *("voice", "language", "speed"),
)
"""The usual keys of `default_sampling_params`. A model may have others."""

Count = Annotated[int, Field(ge=1, le=2**31)]
ShardCount = Annotated[int, Field(ge=-1)]
Index = Annotated[int, Field(ge=0, le=65_535)]
Seconds = Annotated[float, Field(gt=0, le=1_000_000)]
Name = Annotated[str, Field(min_length=1)]
AnyMapping = dict[str, Any]
QuantizationValue = Name | AnyMapping | Literal[False]


def same_key(section: type[Section], name: str) -> Any:
    """Declares a key that another section has too, with that one's description and no default."""
    return Field(None, description=section.model_fields[name].description)


class ParallelConfig(Section):
    """ParallelConfig declares the keys of `parallel_config`."""

    tensor_parallel_size: Count | None = key("How many ranks share each layer's weights and work")
    pipeline_parallel_size: Count | None = key("How many ranks share the denoiser's blocks")
    data_parallel_size: Count | None = key(
        "vLLM-Omni's number of copies, for which omni has `num_replicas`"
    )
    cfg_parallel_size: Count | None = key(
        "How many ranks share the guidance branches: 2 gives each branch a rank"
    )
    sequence_parallel_size: Count | None = key("vLLM-Omni's other name for `ulysses_degree`")
    ulysses_degree: Count | None = key("How many ranks share the denoiser's tokens")
    ring_degree: Count | None = key("vLLM-Omni's degree of ring attention, which must be 1 to run")
    allgather_degree: Count | None = key(
        "vLLM-Omni's degree of all-gather attention, which must be 1 to run"
    )
    vae_patch_parallel_size: Count | None = key("How many ranks share the VAE's tiles")
    use_hsdp: bool | None = key("Shard the denoiser's weights among the ranks")
    hsdp_shard_size: ShardCount | None = key(
        "How many ranks hold one copy of the denoiser. With -1, the other degrees decide"
    )
    hsdp_replicate_size: Count | None = key("How many sharded copies of the denoiser there are")
    enable_expert_parallel: bool | None = key(
        "vLLM-Omni's switch for expert parallelism, which must be off to run"
    )


class SharedKeys(Section):
    """SharedKeys are the keys of every kind of stage that a file's top level may set too."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = key(
        "The type of the weights and activations, or `auto` for the platform's"
    )
    trust_remote_code: bool | None = key("Let the model run code of its own")
    allow_pickle: bool | None = key("Load pickled weights, which can run code")
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = key(
        "Where it runs: in the calling process (`uni`), in workers (`mp`) or on Ray (`ray`)"
    )
    stage_init_timeout: Seconds | None = key("Seconds for a stage to start", 1800)
    step_timeout: Seconds | None = key(
        "Seconds for which a replica may have work and make nothing", 1800
    )
    heartbeat_timeout: Seconds | None = key("Seconds for which a worker may be silent", 30)
    max_restarts: Index | None = key(
        "How many restarts in a row are tried, with no request served between them", 3
    )
    breaker_failures: Count | None = key("How many failures make a stage refuse requests", 5)
    breaker_cooldown: Annotated[float, Field(ge=0, le=1e6)] | None = key(
        "Seconds for which a stage refuses requests after those failures", 10
    )
    max_queued_requests: Count | None = key("How many requests may wait for a stage", 256)
    max_queued_chunks: Count | None = key("How many chunks may wait for a slow reader", 64)
    enable_sleep_mode: bool | None = key(
        "Let the server's clients put the stage to sleep and wake it", False
    )


class PlacementKeys(Section):
    """PlacementKeys say where a stage's replicas run."""

    devices: Index | str | list[Index | str] | None = key(
        "Indices into the visible devices, such as `0,1`. On a CPU they are cores"
    )
    num_replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] | None = key(
        "How many copies of the stage share its requests", 1
    )
    env: dict[str, str | int | float | bool] | None = key(
        "Environment variables for the stage's worker processes", {}
    )


class CommonKeys(SharedKeys, PlacementKeys):
    """CommonKeys are the keys that every kind of stage has."""

    kind: Name | None = key(
        "The kind of stage, such as `text` or `diffusion`. By default the model's files tell"
    )
    model: Name | None = key("A Hugging Face id, a folder or a file")
    revision: Name | None = key("The model's branch, tag or commit. The default is its main branch")
    variant: Name | None = key(
        "Which weight files to load, such as `fp16`. By default the dtype chooses"
    )
    attention: Name | None = key(
        "The attention kernel to use. The stage fails if that kernel cannot run"
    )
    attention_backend: Name | None = key(
        "A kernel's name, `TORCH_SDPA`, or `FLASH_ATTN` or `CUDNN_ATTN` where the platform has it"
    )
    graph_capture: bool | None = key("Capture repeated steps as device graphs, and replay them")
    enforce_eager: bool | None = key(
        "True turns graph capture off, and false leaves it to the platform"
    )
    max_num_seqs: Count | None = key("The most requests that the stage works on at once")
    parallel_config: ParallelConfig | None = key(
        "The degrees of parallelism within one replica", {}
    )
    default_sampling_params: AnyMapping | None = key(
        "Request options for when a request leaves them out", {}
    )
    engine_extras: AnyMapping | None = key(
        "Keys that only a kind of stage from another package reads", {}
    )


class QuantizationKeys(Section):
    """QuantizationKeys are the keys of a stage that can quantize its model as it loads."""

    quantization: QuantizationValue | None = key(
        "Quantize on load: `int8`, `fp8`, `int4`, or a mapping by component, which may name "
        "quantized files. vLLM has its own names"
    )


class LargeModelKeys(QuantizationKeys):
    """LargeModelKeys are the ways of fitting a large model on its devices."""

    tensor_parallel_size: Count | None = same_key(ParallelConfig, "tensor_parallel_size")


class DecodingKeys(LargeModelKeys):
    """DecodingKeys set up a stage that decodes tokens with a KV cache."""

    max_model_len: Count | None = key("The most tokens in one request, with its answer")
    max_num_batched_tokens: Count | None = key("The most tokens in one step")
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = key(
        "The fraction of the device's memory to use, in place of its share. Not on a CPU"
    )
    kv_cache_memory_bytes: Annotated[int, Field(ge=1)] | str | None = key(
        "The size of the KV cache, in bytes or as a size such as `2GiB`"
    )
    enable_prefix_caching: bool | None = key(
        "Reuse the KV cache of a prefix that prompts share", True
    )
    enable_chunked_prefill: bool | None = key("Spread a long prompt's prefill over several steps")
    replayable: bool | None = key(
        "Recompute a request that loses its KV cache. If false, such a request fails", True
    )


class LoraKeys(Section):
    """LoraKeys name the LoRAs that a stage applies, unless a request names others."""

    lora: bool | str | AnyMapping | list[str | AnyMapping] | None = key(
        "A LoRA's file or folder, or several to stack"
    )
    lora_path: str | list[str] | None = key("vLLM-Omni's name for `lora`")
    lora_scale: float | list[float] | None = key("One scale for all the LoRAs, or one for each")


class TextKeys(LoraKeys, DecodingKeys):
    """TextKeys are the keys of a text stage."""

    passed_on = VLLM_ARGUMENTS
    engine: Literal["embedded", "vllm"] | None = key(
        "The text engine. The default is `vllm` on an accelerator, if it is installed"
    )
    system_prompt: str | None = key("Text that goes before each prompt")
    chat_template: Name | None = key(
        "A file with a Jinja chat template, or the template itself, in place of the model's"
    )
    response_template: Name | None = key(
        "A JSON file that tells transformers how to read the model's reasoning and tool calls"
    )
    mm_processor_kwargs: AnyMapping | None = key(
        "Arguments for the processor of a model that reads pictures, such as "
        "`{do_image_splitting: false}`"
    )
    override_generation_config: AnyMapping | None = key(
        "Replaces fields of the model's generation config, such as `{num_beams: 1}`"
    )


class TranscribeKeys(QuantizationKeys):
    """TranscribeKeys are the keys of a transcribe stage."""

    language: Name | None = key("The language of the recordings, as a code such as `en`")


class EmbedKeys(QuantizationKeys):
    """EmbedKeys are the keys of an embed stage."""

    max_model_len: Count | None = key("The most tokens in one text, in place of the model's limit")
    max_num_batched_tokens: Count | None = key(
        "The most tokens in one step, unless one text alone has more"
    )


class SpeechKeys(Section):
    """SpeechKeys are the keys of a speech stage."""

    voice: Name | None = key("The voice that speaks when a request names none")


class TalkerKeys(SpeechKeys, DecodingKeys):
    """TalkerKeys are the keys of a talker stage."""


class VocoderKeys(Section):
    """VocoderKeys are the keys of a vocoder stage."""

    enable_prefix_caching: bool | None = key("Always off, since a vocoder has no KV cache")


class DiffusionKeys(LoraKeys, LargeModelKeys):
    """DiffusionKeys are the keys of a diffusion stage. The resolver checks inside their values."""

    pipeline_parallel_size: Count | None = same_key(ParallelConfig, "pipeline_parallel_size")
    ulysses_degree: Count | None = same_key(ParallelConfig, "ulysses_degree")
    cfg_parallel_size: Count | None = same_key(ParallelConfig, "cfg_parallel_size")
    vae_patch_parallel_size: Count | None = same_key(ParallelConfig, "vae_patch_parallel_size")
    use_hsdp: bool | None = same_key(ParallelConfig, "use_hsdp")
    hsdp_shard_size: ShardCount | None = same_key(ParallelConfig, "hsdp_shard_size")
    hsdp_replicate_size: Count | None = same_key(ParallelConfig, "hsdp_replicate_size")
    offload: bool | str | AnyMapping | None = key(
        "Where weights wait: `auto`, `none`, `module`, `layer`, or a backend's own strategy"
    )
    diffusion_offload_config: str | AnyMapping | None = key(
        'Offload in full, such as `{"mode": "layer", "components": ["dit"]}`'
    )
    enable_cpu_offload: bool | None = key("Offload whole modules, the VAE included")
    enable_layerwise_offload: bool | None = key("Offload layer by layer")
    enable_distributed_layerwise_offload: bool | None = key(
        "Offload layer by layer, with the weights shared among the ranks"
    )
    max_memory: int | str | None = key(
        "The memory to plan for, such as `8GiB`. The default is the free memory"
    )
    vae_tiling: bool | int | str | AnyMapping | None = key(
        'VAE tiling: `on`, `off`, a tile\'s side in pixels, or `{"tile": 512, "overlap": 32}`'
    )
    vae_use_tiling: bool | None = key("The same as `vae_tiling: on`")
    vae_use_slicing: bool | None = key("Decode one sample at a time")
    base_model: Name | None = key(
        "The pipeline, as a folder or an id, from which a single-file checkpoint takes its "
        "configurations and tokenizers"
    )
    components: Literal[False] | AnyMapping | list[str] | None = key(
        "Components to replace or add, each from a folder, an id or a file, such as "
        "`{vae: stabilityai/sd-vae-ft-mse}`"
    )
    ip_adapter: Literal[False] | str | AnyMapping | list[str | AnyMapping] | None = key(
        "An IP-Adapter's file, here or on the hub, or several to use together"
    )
    ip_adapter_scale: float | list[float] | None = key(
        "One scale for all the IP-Adapters, or one for each"
    )
    ip_adapter_encoder: Name | None = key(
        "The IP-Adapters' image encoder, as a folder or an id. The default is the folder "
        "`image_encoder` beside the first one's file"
    )
    textual_inversion: Literal[False] | str | AnyMapping | list[str | AnyMapping] | None = key(
        "A textual inversion's file, folder or id, or several"
    )
    cache: bool | str | AnyMapping | None = key(
        "A step cache's name, or a mapping of its `backend` and its options"
    )
    cache_backend: str | None = key("A step cache, such as `first_block_cache`")
    cache_config: str | AnyMapping | None = key(
        'The step cache\'s options, such as `{"threshold": 0.1}`'
    )
    diffusion_quantization_config: QuantizationValue | None = key(
        '`quantization` for diffusion stages only, such as `{"method": "fp8"}`'
    )
    diffusion_attention_backend: Name | None = key(
        "`attention_backend` for diffusion stages only, such as `FLASH_ATTN` or `TORCH_SDPA`"
    )


class UnreadKeys(Section):
    """UnreadKeys are keys of vLLM-Omni's stages that no kind of stage here reads."""

    model_runner: Literal["v1", "v2"] | None = key(
        "vLLM-Omni's choice of model runner, which is listed as not applying"
    )
    request_batch_max_wait_ms: Annotated[float, Field(ge=0)] | None = key(
        "How long vLLM-Omni waits to fill a batch, which is listed as not applying"
    )
    default_pooling_params: AnyMapping | None = key(
        "vLLM-Omni's pooling options, which are listed as not applying"
    )
    subtalker_sampling_params: AnyMapping | None = key(
        "vLLM-Omni's options for a code predictor, which are listed as not applying"
    )


class StageKeys(UnreadKeys, DiffusionKeys, SpeechKeys, TranscribeKeys, TextKeys, CommonKeys):
    """StageKeys are the keys of all kinds together, for a stage whose kind is not yet known.

    It accepts the installed families' keys by name. Their own models check their values.
    """

    @classmethod
    def known_keys(cls) -> frozenset[str]:
        return super().known_keys().union(family_keys())

    @classmethod
    def plugin_properties(cls) -> dict[str, Any]:
        properties = {}
        for declared in family_key_models():
            schema = declared.model.model_json_schema()
            for name, declaration in schema["properties"].items():
                # A reference to one of the family's definitions would dangle in our schema.
                description = {"description": declaration.get("description", "")}
                properties[name] = description if "$defs" in schema else declaration
        return properties


ONLY_FOR_VLLM = (VLLM_ARGUMENTS - set(StageKeys.names())) | {"pipeline_parallel_size"}
"""The keys that a text stage does not read itself, and passes on to vLLM."""


@dataclass(frozen=True)
class StageKind:
    """A StageKind holds the keys of one of omni's own kinds of stage, and the rules for them."""

    keys: type[Section] = Section
    always_off: tuple[str, ...] = ()
    """Switches that are off for this kind. One that is turned on is listed as not applying."""
    only_options: tuple[str, ...] | None = None
    """The only keys of `default_sampling_params` that it reads. None allows any."""
    reads_hidden_states: bool = False
    """It reads the hidden states of the text stage that feeds it, which vLLM does not give."""


KINDS = {
    "text": StageKind(TextKeys),
    "transcribe": StageKind(TranscribeKeys),
    "speech": StageKind(SpeechKeys),
    # Its input comes from another stage at each step, so its KV cache can be neither looked up by
    # its tokens nor recomputed.
    "talker": StageKind(
        TalkerKeys, always_off=("enable_prefix_caching", "replayable"), reads_hidden_states=True
    ),
    # vLLM-Omni's files give it a language model's sampling options.
    "vocoder": StageKind(
        VocoderKeys, always_off=("enable_prefix_caching",), only_options=("seed",)
    ),
    "diffusion": StageKind(DiffusionKeys),
    "action": StageKind(),
    "embed": StageKind(EmbedKeys),
}


def rules_of(kind: str | None) -> StageKind:
    """Returns a kind's keys and rules. A stage whose kind is not known yet may have any key."""
    return StageKind(StageKeys) if kind is None else KINDS.get(kind, StageKind())


@dataclass(frozen=True)
class FamilyKeyModel:
    """A FamilyKeyModel is the pydantic model of the keys that one family adds to one kind."""

    family: InstalledFamily
    kind: str
    model: type[BaseModel]

    @property
    def fields(self) -> Mapping[str, FieldInfo]:
        """The keys' declarations, by the names that a deploy file gives them."""
        return {field.alias or name: field for name, field in self.model.model_fields.items()}

    def defaults(self) -> dict[str, Any]:
        """Returns each key's default as JSON could hold it. A required key's is None."""
        dumped = self.model.model_construct().model_dump(mode="json", by_alias=True)
        return {name: dumped.get(name) for name in self.fields}


def family_key_models(kind: str | None = None) -> list[FamilyKeyModel]:
    """Returns the installed families' models of keys for one kind, or for all kinds."""
    models = []
    for family in installed_families():
        for its_kind, reference in family.record.keys.items():
            if kind not in (None, its_kind):
                continue
            try:
                model = family.load(reference)
            except OmniError as error:  # One broken package must not stop the others' models.
                warn_once(str(error))
                continue
            if isinstance(model, type) and issubclass(model, BaseModel):
                models.append(FamilyKeyModel(family, its_kind, model))
            else:
                warn_once(
                    f"The keys of the family {family.record.name!r}, {reference}, are not a "
                    f"pydantic model. Upgrade or uninstall {family.package}."
                )
    return models


def family_keys(kind: str | None = None) -> dict[str, FieldInfo]:
    """Returns the keys that the installed families add to one kind, or to any kind."""
    fields: dict[str, FieldInfo] = {}
    for declared in family_key_models(kind):
        fields |= declared.fields
    return fields


@cache
def core_keys_of(kind: str | None) -> frozenset[str]:
    """Returns the keys that omni itself gives a kind of stage. None stands for all kinds."""
    section = rules_of(kind).keys
    return section.passed_on.union(
        section.names(), CommonKeys.names(), CONNECTION_KEYS, ["platform"]
    )


def keys_of(kind: str | None) -> frozenset[str]:
    """Returns every key of a kind of stage, with those that families add to it."""
    return core_keys_of(kind).union(family_keys(kind))


def kinds_with_models() -> list[str]:
    """Returns omni's own kinds of stage, and then those that the installed families add."""
    kinds = list(KINDS)
    for family in installed_families():
        kinds += [kind for kind in family.record.stages if kind not in kinds]
    return kinds


def default_of(name: str) -> Any:
    """Returns the core's default for one of its keys."""
    return StageKeys.model_fields[name].get_default()


@cache
def warn_once(message: str) -> None:
    """Logs a warning only once, however often settings are resolved or a file is read."""
    log.warning("%s", message)
