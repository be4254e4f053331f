"""What a pipeline can be asked for, and the stages that each kind of request goes through."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from omni_core.api import Actions, Audio, Chunk, Picture, Text, Video
from omni_core.runtime.model_names import upstream_of
from omni_core.runtime.pool import Pool

Ability = Literal["chat", "spoken chat", "transcription", "speech", "images", "videos", "actions"]
Route = tuple[Pool, ...]
"""In the pipeline's order."""

PATHS: Mapping[Ability, str] = {
    "chat": "/v1/chat/completions",
    "spoken chat": '/v1/chat/completions with "audio" in `modalities`',
    "transcription": "/v1/audio/transcriptions",
    "speech": "/v1/audio/speech",
    "images": "/v1/images/generations",
    "videos": "/v1/videos",
    "actions": "/v1/actions",
}


@dataclass(frozen=True)
class ServedModel:
    """What a request's `model` selects: the whole deployment, or one of the models in it."""

    name: str
    routes: Mapping[Ability, Route]


def routes_of(
    pools: Mapping[int, Pool], ends: Collection[int] | None = None
) -> dict[Ability, Route]:
    """The route for each ability. `ends` names the only stages at which a route may end."""
    finals = [pool for stage_id, pool in pools.items() if ends is None or stage_id in ends]

    def making(kind: type[Chunk], without: Callable[[Pool], bool]) -> list[Route]:
        """Each stage that makes this kind from a prompt, after the stages that feed it."""
        usable = {stage_id: pool for stage_id, pool in pools.items() if not without(pool)}
        makers = [pool for pool in finals if issubclass(pool.info.makes, kind)]
        routes = [_with_feeders(pool, usable) for pool in makers if not without(pool)]
        return [route for route in routes if issubclass(Text, route[0].info.takes)]

    transcribers: list[Route] = [(pool,) for pool in finals if _listens(pool)]
    candidates: dict[Ability, list[Route]] = {
        "chat": making(Text, _listens),
        "spoken chat": [route for route in making(Audio, _listens) if any(map(_writes, route))],
        "transcription": transcribers[:1],
        "speech": making(Audio, _writes),
        "images": making(Picture, _listens),
        "videos": making(Video, _listens),
        "actions": making(Actions, _writes),
    }
    return {ability: routes[-1] for ability, routes in candidates.items() if routes}


def _with_feeders(last: Pool, pools: Mapping[int, Pool]) -> Route:
    stage_ids = upstream_of(pools, {last.config.stage_id})
    return tuple(pool for stage_id, pool in pools.items() if stage_id in stage_ids)


def perceives(route: Route) -> bool:
    """Its first stage reads the pictures and recordings in `messages` itself."""
    about = route[0].info
    return {Picture, Audio} <= set(about.takes) and "messages" in (about.options or ())


def _writes(pool: Pool) -> bool:
    return issubclass(pool.info.makes, Text)


def _listens(pool: Pool) -> bool:
    return _writes(pool) and pool.info.takes == (Audio,)
