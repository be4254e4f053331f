"""Finds what resolves, and can be planned, but cannot run in this release."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni_core.config import keys, parallel
from omni_core.config.deploy.documents import is_known_pipeline, recipes
from omni_core.config.deploy.resolved import Deployment, SessionLimits, StageConfig, shown
from omni_core.config.deploy.topology import hidden_state_sources, installed_connectors
from omni_core.plugin.errors import InputError

MAX_RANKS = 64
_GUIDANCE_BRANCHES = 2
_NOT_YET = "is not available in this release"
_SUPPORTED_DEGREES = (*parallel.PARALLEL_KEYS, "sequence_parallel_size")
_REMEDY_BY_DEGREE = {
    "data_parallel_size": "Use `num_replicas`",
    "ring_degree": "Use `ulysses_degree`",
    "allgather_degree": "Use `ulysses_degree`",
}
_TEXT_ALONE = "run the text stage alone on vLLM, with no speech, as one stage of `kind: text`"


def refuse_unrunnable(deployment: Deployment) -> None:
    """Raises `InputError` for the first of a deployment's `obstacles`."""
    first = next(obstacles(deployment), None)
    if first is not None:
        raise InputError(first)


def obstacles(deployment: Deployment) -> Iterator[str]:
    """Yields each setting that stops a deployment from running, with its source and a remedy."""
    yield from _top_level_obstacles(deployment)
    feeding_talkers = hidden_state_sources(
        {stage.stage_id: stage.kind for stage in deployment.stages},
        {stage.stage_id: stage.inputs for stage in deployment.stages},
    )
    for stage in deployment.stages:
        for key, problem in _stage_obstacles(stage, stage.stage_id in feeding_talkers):
            yield f"{stage.sources.get(key, 'the deployment')}: {problem}"


def _top_level_obstacles(deployment: Deployment) -> Iterator[str]:
    values, sources = deployment.values, deployment.sources
    pipeline = values.get("pipeline")
    if pipeline and not is_known_pipeline(pipeline):
        yield (
            f"{sources['pipeline']}: `pipeline: {pipeline}` {_NOT_YET}. Choose from "
            f"{', '.join(recipes())}, or remove it and give each stage a `kind` and a `model`."
        )
    for key, value in (values.get("duplex_session") or {}).items():
        if value is not None and not hasattr(SessionLimits, key):
            yield f"{sources['duplex_session']}: `duplex_session.{key}` {_NOT_YET}. Remove it."
    if deployment.ray_address and not any(stage.on_ray for stage in deployment.stages):
        source = deployment.stages[0].sources[keys.EXECUTOR]
        yield (
            f"{source}: Every stage states another `distributed_executor_backend`, so none would "
            "use the Ray address. Change one to `ray`, or leave the address out."
        )


def _stage_obstacles(stage: StageConfig, feeds_talker: bool) -> Iterator[tuple[str, str]]:
    """Yields (key, problem) pairs. The message will point at that key's source."""
    name = f"Stage {stage.stage_id}"
    if stage.model is None and (stage.kind is None or stage.kind in keys.KINDS):
        yield "stage_id", f"{name} has no `model`. Give MODEL, or state it in the file."
    elif stage.kind is None:
        kinds = ", ".join(keys.kinds_with_models())
        yield "stage_id", f"{name} has no `kind`. Choose from: {kinds}."
    for problem in _degree_problems(stage):
        yield "parallel_config", problem
    yield from _engine_obstacles(stage, feeds_talker)
    for connector in stage.inputs.values():
        if connector.name not in installed_connectors():
            yield "inputs", f"{connector.name} {_NOT_YET}. Use SharedMemoryConnector."


def _engine_obstacles(stage: StageConfig, feeds_talker: bool) -> Iterator[tuple[str, str]]:
    engine = stage.values.get("engine")
    if engine == "vllm" and feeds_talker:
        problem = f"`engine: vllm` gives a talker no hidden states. Remove it, or {_TEXT_ALONE}."
        yield "engine", problem
    quantization = stage.settings.quantization
    if engine == "vllm" and quantization and not isinstance(quantization.compact(), str):
        problem = "vLLM takes only a method's name as `quantization`."
        yield "quantization", f"{problem} Give one, or use `engine: embedded`."
    if engine == "vllm" or stage.kind is None:
        return

    where = "the embedded engine"
    if feeds_talker:
        where += ", which speech needs"
        remedy = f"Remove it, or {_TEXT_ALONE}"
    elif engine == "embedded":
        remedy = "Remove it, or use `engine: vllm` (`omni-core[vllm]`)"
    else:
        where = f"a {stage.kind} stage"
        remedy = "Remove it"
    if stage.kind == "talker" and stage.values.get("tensor_parallel_size") not in (None, 1):
        yield (
            "tensor_parallel_size",
            "`tensor_parallel_size` is not available on a talker stage. Give it to the text stage "
            """alone, as in --stage-overrides '{"0": {"tensor_parallel_size": 2}}'.""",
        )
    if feeds_talker or stage.kind == "talker":
        method = stage.values.get("quantization")
        if method is not None:
            problem = f"`quantization: {shown(method)}` is not available on {where}."
            yield "quantization", f"{problem} {remedy}."
    elif quantization is not None:
        try:
            quantization.check_methods()
        except InputError as error:
            vllms = " vLLM's own methods need `engine: vllm`." if engine == "embedded" else ""
            yield "quantization", f"{error}{vllms}"
    if engine == "embedded" and stage.settings.attention is not None:
        yield "attention_backend", "The embedded engine has one attention kernel. Name none."


def _degree_problems(stage: StageConfig) -> Iterator[str]:
    parallel_config, degrees = stage.values.get("parallel_config", {}), stage.parallel
    for key, value in parallel_config.items():
        is_on = value is True or (value or 1) > 1
        if is_on and key not in _SUPPORTED_DEGREES:
            yield f"`parallel_config.{key}` {_NOT_YET}. {_REMEDY_BY_DEGREE.get(key, 'Remove it')}."
        elif is_on and stage.kind == "text" and key == "tensor_parallel_size":
            yield f"Move `{key}` out of `parallel_config`, to the text stage's own keys."
        elif is_on and stage.kind not in ("diffusion", None):
            yield f"`parallel_config.{key}` is only for diffusion stages. Remove it."
    if degrees.size > MAX_RANKS:
        yield f"A replica may have {MAX_RANKS} ranks, not {degrees.size}. Use `num_replicas`."
    if stage.kind != "diffusion":
        return
    if parallel_config.get("sequence_parallel_size") not in (None, degrees.ulysses):
        yield "`sequence_parallel_size` and `ulysses_degree` disagree. Give only one of them."
    if degrees.cfg > _GUIDANCE_BRANCHES:
        yield f"`cfg_parallel_size` is {degrees.cfg}, and guidance has two branches. Use 2."
    if degrees.denoisers > 1 and degrees.denoisers % degrees.vae:
        yield (
            f"The VAE uses the denoiser's {degrees.denoisers} ranks. Choose a "
            f"`vae_patch_parallel_size` that divides that, not {degrees.vae}."
        )
    yield from _hsdp_problems(parallel_config, degrees)


def _hsdp_problems(parallel_config: Mapping[str, Any], degrees: parallel.Parallel) -> Iterator[str]:
    shard_size = parallel_config.get("hsdp_shard_size")
    if not parallel_config.get("use_hsdp"):
        for key in ("hsdp_shard_size", "hsdp_replicate_size"):
            if (parallel_config.get(key) or 1) > 1:
                yield f"`{key}` does nothing without `use_hsdp`. Add that, or remove it."
        return
    for key, degree in (("tensor", degrees.tensor), ("pipeline", degrees.pipeline)):
        if degree > 1:
            yield f"`use_hsdp` and `{key}_parallel_size` both divide the weights. Choose one."
    ranks = degrees.hsdp_shards * degrees.hsdp_copies
    if degrees.hsdp_shards == 1 and degrees.hsdp_copies >= degrees.denoisers > 1:
        yield (
            f"An `hsdp_replicate_size` of {degrees.hsdp_copies} would leave the whole denoiser on "
            f"each of its {degrees.denoisers} ranks. Lower it, or remove `use_hsdp`."
        )
    elif degrees.hsdp_shards == 1 or shard_size == 0:
        yield (
            "`use_hsdp` would leave the whole denoiser on each rank. Give an `hsdp_shard_size` of "
            "2 or more, or remove `use_hsdp`."
        )
    elif degrees.denoisers > 1 and ranks != degrees.denoisers:
        yield (
            f"HSDP uses the denoiser's {degrees.denoisers} ranks, but `hsdp_shard_size` times "
            f"`hsdp_replicate_size` is {ranks}. Change one of them."
        )
    elif ranks % degrees.vae:
        yield (
            f"The VAE uses HSDP's {ranks} ranks. Choose a `vae_patch_parallel_size` that divides "
            f"that, not {degrees.vae}."
        )
