"""Works out what a pipeline can be asked for, and which stages each request goes through."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from omni_core.api import Actions, Audio, Chunk, Embedding, Picture, Text, Video
from omni_core.runtime.model_names import upstream_of
from omni_core.runtime.pool import Pool

Ability = Literal[
    "chat", "spoken chat", "transcription", "speech", "images", "videos", "actions", "embeddings"
]
Route = tuple[Pool, ...]
"""The stages that one kind of request goes through, in the pipeline's order."""

PATHS: Mapping[Ability, str] = {
    "chat": "/v1/chat/completions",
    "spoken chat": '/v1/chat/completions with "audio" in `modalities`',
    "transcription": "/v1/audio/transcriptions",
    "speech": "/v1/audio/speech",
    "images": "/v1/images/generations",
    "videos": "/v1/videos",
    "actions": "/v1/actions",
    "embeddings": "/v1/embeddings",
}


@dataclass(frozen=True)
class ServedModel:
    """A ServedModel is what a request's `model` selects: the deployment, or one model in it."""

    name: str
    routes: Mapping[Ability, Route]


def routes_of(
    pools: Mapping[int, Pool], ends: Collection[int] | None = None
) -> dict[Ability, Route]:
    """Returns the route for each ability. `ends` names the only stages at which one may end."""
    last_stages = [pool for stage_id, pool in pools.items() if ends is None or stage_id in ends]

    def routes_to(output: type[Chunk], leave_out: Callable[[Pool], bool]) -> list[Route]:
        """Returns a route from a prompt to each stage that makes this output."""
        usable = {stage_id: pool for stage_id, pool in pools.items() if not leave_out(pool)}
        routes = [
            _with_upstream(pool, usable)
            for pool in last_stages
            if issubclass(pool.info.makes, output) and not leave_out(pool)
        ]
        return [route for route in routes if issubclass(Text, route[0].info.takes)]

    transcribers: list[Route] = [(pool,) for pool in last_stages if _is_transcriber(pool)]
    to_audio = routes_to(Audio, leave_out=_is_transcriber)
    candidates: dict[Ability, list[Route]] = {
        "chat": routes_to(Text, leave_out=_is_transcriber),
        "spoken chat": [route for route in to_audio if any(map(writes_text, route))],
        "transcription": transcribers[:1],
        "speech": routes_to(Audio, leave_out=writes_text),
        "images": routes_to(Picture, leave_out=_is_transcriber),
        "videos": routes_to(Video, leave_out=_is_transcriber),
        "actions": routes_to(Actions, leave_out=writes_text),
        "embeddings": routes_to(Embedding, leave_out=writes_text),
    }
    return {ability: routes[-1] for ability, routes in candidates.items() if routes}


def routes_of_listed(pools: Mapping[int, Pool], stage_ids: Collection[int]) -> dict[Ability, Route]:
    """Returns the routes of one of several models. Another may be the voice of its answers."""
    own = {stage_id: pool for stage_id, pool in pools.items() if stage_id in stage_ids}
    readers = {
        stage_id: pool for stage_id, pool in pools.items() if own.keys() & pool.config.inputs
    }
    routes = routes_of(own)
    if spoken_chat := routes_of(own | readers).get("spoken chat"):
        routes["spoken chat"] = spoken_chat
    return routes


def reads_media_in_messages(route: Route) -> bool:
    """Returns whether a route's first stage reads the pictures and sounds in `messages` itself."""
    info = route[0].info
    return {Picture, Audio} <= set(info.takes) and "messages" in (info.options or ())


def is_diffusion(pool: Pool) -> bool:
    """Returns whether a stage takes sizes and steps, as any that makes pictures or video may."""
    return pool.info.is_diffusion or issubclass(pool.info.makes, Picture | Video)


def makes_video(route: Route) -> bool:
    """Returns whether a route ends in a video."""
    return issubclass(route[-1].info.makes, Video)


def writes_text(pool: Pool) -> bool:
    """Returns whether a stage's main output is text."""
    return issubclass(pool.info.makes, Text)


def _is_transcriber(pool: Pool) -> bool:
    return writes_text(pool) and pool.info.takes == (Audio,)


def _with_upstream(last: Pool, pools: Mapping[int, Pool]) -> Route:
    stage_ids = upstream_of(pools, {last.config.stage_id})
    return tuple(pool for stage_id, pool in pools.items() if stage_id in stage_ids)
