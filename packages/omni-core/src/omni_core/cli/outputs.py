"""Matches the output that `omni generate` was given with what its model can make."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from omni_core.config.deploy.resolved import Deployment
from omni_core.plugin import InputError
from omni_core.runtime.destination import Destination

if TYPE_CHECKING:
    from omni_core.api import Request
    from omni_core.runtime.pipeline import Pipeline
    from omni_core.runtime.pool import Pool

_KIND_OF_CHUNK = {
    "Picture": "image",
    "Video": "video",
    "Audio": "audio",
    "Text": "text",
    "Actions": "actions",
    "Embedding": "embeddings",
}
"""By the name of a chunk's class, the kind of file that it is saved as."""
_KINDS_OF_STAGE = {
    "transcribe": ("text", "transcript"),
    "text": ("text",),
    "speech": ("audio",),
    "diffusion": ("image", "video", "audio"),
    "action": ("actions",),
    "embed": ("embeddings",),
}
"""By each of omni's own kinds of stage, the kinds of file that it may make."""


def check_before_loading(
    deployment: Deployment, destination: Destination, request: "Request", prompts: Sequence[str]
) -> None:
    """Refuses an output that is sure to fail, before any weights are downloaded or loaded.

    No stage has started, so this goes by omni's own kinds of stage, and lets any other pass.
    """
    stages = [stage.kind or "" for stage in deployment.stages]
    reads_each_input = stages[0] == "transcribe" or (stages[0] == "speech" and not prompts)
    if reads_each_input and isinstance(request.input, list) and not destination.is_folder:
        format = destination.suffix.removeprefix(".")
        raise InputError(
            f"{destination.path} is one file, but each of the {len(request.input)} inputs has a "
            f"result. Give a folder, as in `-o out/{f' --format {format}' if format else ''}`."
        )
    if not set(stages) <= _KINDS_OF_STAGE.keys():
        return
    # The result is the last stage's, or else the last text on the way to it.
    writers = [stage for stage in stages if "text" in _KINDS_OF_STAGE[stage]]
    last_stages = dict.fromkeys([stages[-1], *writers[-1:]])
    destination.check_format([kind for stage in last_stages for kind in _KINDS_OF_STAGE[stage]])
    if stages[-1] == "transcribe" and destination.asks_for("transcript"):
        _require_timestamps(request.options, destination)


def wants_timed_lines(deployment: Deployment, options: Mapping[str, Any]) -> bool:
    """Returns whether the user asked for `timestamps`, by a flag or in a deploy file."""
    defaults = [stage.values.get("default_sampling_params") or {} for stage in deployment.stages]
    return bool(options.get("timestamps", any(each.get("timestamps") for each in defaults)))


def result_kind(
    pipeline: "Pipeline", destination: Destination, options: Mapping[str, Any]
) -> str | None:
    """Returns the kind of file that the request makes, which is usually the last stage's."""
    pools = list(pipeline.pools.values())
    last_kind = _kind_of(pools[-1])
    writers = [pool for pool in pools if _kind_of(pool) == "text"]
    is_timed = bool(writers) and _gives_times(writers[-1])
    if (
        is_timed
        and destination.asks_for("transcript")
        and last_kind not in ("actions", "embeddings")
    ):
        return "transcript"
    if writers and "modalities" not in options and destination.asks_for("text"):
        return "text"
    if options.get("modalities") in ("text", ["text"]):
        return "text"
    if last_kind == "video" and options.get("num_frames") == 1 and destination.asks_for("image"):
        return "image"
    return last_kind


def options_for_output(
    kind: str | None,
    pipeline: "Pipeline",
    destination: Destination,
    options: Mapping[str, Any],
    shows_times: bool,
) -> dict[str, Any]:
    """Returns the options, with those added that make the stages do only what the output needs."""
    implied: dict[str, Any] = {}
    if kind == "transcript":
        _require_timestamps(options, destination)
    if kind in ("text", "transcript") and destination.asks_for(kind):
        implied["modalities"] = ["text"]  # A text file needs no speech.
    if any("timestamps" in (pool.info.options or ()) for pool in pipeline.pools.values()):
        implied["timestamps"] = shows_times or kind == "transcript"
    return implied | dict(options)


def _kind_of(pool: "Pool") -> str | None:
    return _KIND_OF_CHUNK.get(pool.info.makes.__name__)


def _gives_times(pool: "Pool") -> bool:
    return pool.info.transcribes or "timestamps" in (pool.info.options or ())


def _require_timestamps(options: Mapping[str, Any], destination: Destination) -> None:
    if options.get("timestamps") is False:
        raise InputError(
            f"A {destination.suffix} file needs times. Leave out `--option timestamps=false`."
        )
