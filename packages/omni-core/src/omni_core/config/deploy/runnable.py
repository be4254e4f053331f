"""What resolves, and can be planned, but cannot run in this release."""

from collections.abc import Iterator

from omni_core.config.deploy.documents import recipes
from omni_core.config.deploy.resolved import Deployment, SessionLimits, StageConfig
from omni_core.config.deploy.schema import KINDS
from omni_core.config.deploy.topology import installed_connectors
from omni_core.config.parallel import KEYS
from omni_core.plugin.errors import InputError
from omni_core.plugin.families import installed_topologies

_LATER = "is not available in this release"
MAX_RANKS = 64
_INSTEAD = {
    "data_parallel_size": "Use `num_replicas`",
    "ring_degree": "Use `ulysses_degree`",
    "allgather_degree": "Use `ulysses_degree`",
}
_TEXT_ALONE = "run the Thinker alone on vLLM, with no speech, as one stage of `kind: text`"


def refuse_unrunnable(deployment: Deployment) -> None:
    for obstacle in obstacles(deployment):
        raise InputError(obstacle)


def obstacles(deployment: Deployment) -> Iterator[str]:
    values = deployment.values
    sources = values.get("sources", {})
    if (pipeline := values.get("pipeline")) and pipeline not in (
        *recipes(),
        *installed_topologies(),
    ):
        yield (
            f"{sources['pipeline']}: `pipeline: {pipeline}` {_LATER}. Choose from "
            f"{', '.join(recipes())}, or remove it and give each stage a `kind` and a `model`."
        )
    for key, value in (values.get("duplex_session") or {}).items():
        if value is not None and not hasattr(SessionLimits, key):
            yield f"{sources['duplex_session']}: `duplex_session.{key}` {_LATER}. Remove it."
    if deployment.ray_address and not any(stage.on_ray for stage in deployment.stages):
        place = deployment.stages[0].sources["distributed_executor_backend"]
        yield (
            f"{place}: Every stage states another `distributed_executor_backend`, so none would "
            "use the Ray address. Change one to `ray`, or leave the address out."
        )
    thinkers = {n for stage in deployment.stages if stage.kind == "talker" for n in stage.inputs}
    for stage in deployment.stages:
        for key, problem in _of_stage(stage, stage.stage_id in thinkers):
            yield f"{stage.sources.get(key, 'the deployment')}: {problem}"


def _of_stage(stage: StageConfig, feeds_talker: bool) -> Iterator[tuple[str, str]]:
    values, name = stage.values, f"Stage {stage.stage_id}"
    if stage.model is None and (stage.kind is None or stage.kind in KINDS):
        yield "stage_id", f"{name} has no `model`. Give MODEL, or state it in the file."
    elif stage.kind is None:
        yield "stage_id", f"{name} has no `kind`. Choose from: {', '.join(KINDS)}."
    for problem in _of_degrees(stage):
        yield "parallel_config", problem
    if feeds_talker and values.get("engine") == "vllm":
        yield (
            "engine",
            f"`engine: vllm` gives a Talker no hidden states. Remove it, or {_TEXT_ALONE}.",
        )
    if stage.kind is not None and values.get("engine") != "vllm":
        remedy = "Remove it" + ", or use `engine: vllm` (`omni-core[vllm]`)" * (
            stage.kind == "text"
        )
        where = "the embedded engine" if stage.kind == "text" else f"a {stage.kind} stage"
        if feeds_talker:
            where, remedy = f"{where}, which speech needs", f"Remove it, or {_TEXT_ALONE}"
        for key in ("tensor_parallel_size", "quantization"):
            if values.get(key) not in (None, 1):
                yield key, f"`{key}: {values[key]}` is not available on {where}. {remedy}."
    if values.get("engine") == "embedded" and stage.settings.attention is not None:
        yield "attention_backend", "The embedded engine has one attention kernel. Name none."
    for connector in stage.inputs.values():
        if connector.name not in installed_connectors():
            yield "inputs", f"{connector.name} {_LATER}. Use SharedMemoryConnector."


def _of_degrees(stage: StageConfig) -> Iterator[str]:
    given, parallel = stage.values.get("parallel_config", {}), stage.parallel
    for key, value in given.items():
        name = f"`parallel_config.{key}`"
        if not (value is True or (value or 1) > 1):
            continue
        if key not in (*KEYS.values(), "sequence_parallel_size"):
            yield f"{name} {_LATER}. {_INSTEAD.get(key, 'Remove it')}."
        elif stage.kind not in ("diffusion", None):
            yield f"{name} is only for diffusion stages. Remove it."
    if stage.kind != "diffusion":
        return
    if given.get("sequence_parallel_size") not in (None, parallel.ulysses):
        yield "`sequence_parallel_size` and `ulysses_degree` disagree. Give only one of them."
    if parallel.cfg > 2:
        yield f"`cfg_parallel_size` is {parallel.cfg}, and guidance has two branches. Use 2."
    if parallel.denoisers > 1 and parallel.denoisers % parallel.vae:
        yield (
            f"The VAE uses the denoiser's {parallel.denoisers} ranks. Choose a "
            f"`vae_patch_parallel_size` that divides that, not {parallel.vae}."
        )
    if parallel.size > MAX_RANKS:
        yield f"A replica may have {MAX_RANKS} ranks, not {parallel.size}. Use `num_replicas`."
