"""What a pipeline can be asked for, and the stages that each kind of request goes through."""

from collections.abc import Callable, Mapping
from typing import Literal

from omni_core.api import Actions, Audio, Chunk, Picture, Text, Video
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


def routes_of(pools: Mapping[int, Pool]) -> dict[Ability, Route]:
    def last(kind: type[Chunk], without: Callable[[Pool], bool]) -> Route:
        """The last stage that makes this kind, and those that feed it."""
        others = [pool for pool in pools.values() if not without(pool)]
        route = [pool for pool in others if issubclass(pool.about.makes, kind)][-1:]
        for pool in reversed(others):
            if any(pool.config.stage_id in later.config.inputs for later in route):
                route.insert(0, pool)
        return tuple(route) if route and issubclass(Text, route[0].about.takes) else ()

    chat, spoken = last(Text, _listens), last(Audio, _listens)
    routes: dict[Ability, Route] = {
        "chat": chat,
        "spoken chat": spoken if any(map(_writes, spoken)) else (),
        "transcription": tuple(filter(_listens, pools.values()))[:1],
        "speech": last(Audio, _writes),
        "images": last(Picture, _listens),
        "videos": last(Video, _listens),
        "actions": last(Actions, _writes),
    }
    return {ability: route for ability, route in routes.items() if route}


def perceives(route: Route) -> bool:
    """Its first stage reads the pictures and recordings in `messages` itself."""
    about = route[0].about
    return {Picture, Audio} <= set(about.takes) and "messages" in (about.options or ())


def _writes(pool: Pool) -> bool:
    return issubclass(pool.about.makes, Text)


def _listens(pool: Pool) -> bool:
    return _writes(pool) and pool.about.takes == (Audio,)
