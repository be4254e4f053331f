"""What every route is given: the running pipeline, its names and abilities, and the settings."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import HTTPConnection

from omni_core.config.server import ServerSettings, flag_of
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.runtime.model_names import stages_by_name, upstream_of
from omni_core.runtime.omni import Omni
from omni_core.server.abilities import PATHS, Ability, Route, ServedModel, routes_of
from omni_core.server.errors import ApiError
from omni_core.server.metrics import Metrics

PICTURES_AT_ONCE = 16
"""Open requests' pictures may come to this many times --max-pixels, or its default if more."""


class Service:
    def __init__(
        self, omni: Omni, settings: ServerSettings, model: str | None, deploy: str | None
    ) -> None:
        self.pipeline, self.settings, self._omni = omni._runtime, settings, omni
        self.routes = routes_of(self.pipeline.pools)
        self.metrics = Metrics(self.pipeline, omni._selector.platform)
        models = [pool.config.model for pool in self.pipeline.pools.values() if pool.config.model]
        lone = models[0] if models and len(self.pipeline.pools) == 1 else None
        stem = Path(deploy or "").stem
        self.names = settings.served_model_name or (model or lone or stem,)
        self.name = self.names[0]
        self.models = {name: ServedModel(name, self.routes) for name in self.names}
        """What /v1/models lists: the whole deployment, and then each of its independent models."""
        for name, stage_ids in stages_by_name(self.pipeline.pools).items():
            routes = routes_of(self.pipeline.pools, stage_ids)
            if name in (*self.names, model, stem):  # It is a name of the whole deployment too.
                routes = self.routes | routes
            self.models[name] = ServedModel(name, routes)
        self._aliases = {*models, model, stem}
        self.arguments = tuple(name for name in (model, deploy) if name)
        """MODEL and --deploy as they were typed. Either may name a deploy file."""
        self.started = int(time.time())
        self.draining = asyncio.Event()
        """Set on SIGTERM. No new work may start."""
        self.work = self._pixels = 0

    @contextmanager
    def working(self) -> Iterator[None]:
        """Draining waits for this, up to --drain-timeout. Requests and sockets are counted."""
        self.work += 1
        try:
            yield
        finally:
            self.work -= 1

    def model(self, name: str | None) -> ServedModel:
        """The model that a request names. With no name, it is the whole deployment."""
        if name and name in self.models:
            return self.models[name]
        if name and name not in self._aliases:
            listed = " or ".join(map(repr, self.models))
            raise ApiError(
                f"The model {name!r:.300} is not served here. Ask for {listed}, or start the "
                "server with that --served-model-name.",
                404,
                "model_not_found",
                "model",
            )
        return self.models[self.name]

    def require(self, *abilities: Ability, model: str | None = None) -> Ability:
        """The first of these abilities that the model has."""
        served = self.model(model)
        for ability in abilities:
            if ability in served.routes:
                return ability
        able = "; ".join(f"{ability}, at {PATHS[ability]}" for ability in served.routes)
        message = f"{served.name} cannot do {abilities[0]}. It can do: "
        message += f"{able or 'nothing over HTTP'}."
        if others := [name for name, other in self.models.items() if abilities[0] in other.routes]:
            message += f" For {abilities[0]}, ask for {' or '.join(map(repr, others))}."
        raise ApiError(message, code="unsupported_route")

    def route(self, ability: Ability, model: str | None = None) -> Route:
        """Refuses a full queue or a stage that is down, so call it before decoding any media."""
        return with_room(self.model(model).routes[self.require(ability, model=model)])

    def transcriber_for(self, route: Route) -> Route:
        """For the recordings in a chat: the transcriber that feeds the route, or else any other."""
        pools = self.pipeline.pools
        feeders = upstream_of(pools, {pool.config.stage_id for pool in route})
        if transcriber := routes_of(pools, feeders).get("transcription"):
            return with_room(transcriber)
        return self.route("transcription")

    def check_limit(self, limit: str, value: float, param: str) -> None:
        """`limit` is a field of the settings, such as "max_steps"."""
        if value > (most := getattr(self.settings, limit)):
            amount = f"{value:.1f}" if isinstance(value, float) else f"{value}"[:40]
            raise ApiError(
                f"`{param}` comes to {amount}, over this server's {flag_of(limit)} of "
                f"{most:.12g}. Ask for less.",
                code="limit_exceeded",
                param=param,
            )

    def hold_pixels(self, count: int) -> None:
        """Until the request's task ends. A few KiB of PNG can decode to 64 MiB, and then wait."""
        most = PICTURES_AT_ONCE * max(self.settings.max_pixels, ServerSettings.max_pixels)
        if self._pixels + count > most:
            raise ApiError("Too many large pictures are open. Try again later.", 429, "queue_full")

        def release(_: object) -> None:
            self._pixels -= count

        if request := asyncio.current_task():
            self._pixels += count
            request.add_done_callback(release)

    async def prepare(
        self,
        route: Route,
        prompt: str | None = None,
        *,
        input: object = None,
        n: int = 1,
        seed: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> AsyncRequestStream:
        """Has each stage check the request. Stages take a string for a path, so a client's media
        must be decoded or bytes by now, in `input` and in the options."""
        assert not isinstance(input, str)
        self.check_limit("max_n", n, "n")
        since, through = time.perf_counter(), [pool.config.stage_id for pool in route]
        request = prompt, input, n, seed, dict(options or {})
        seed, jobs = await asyncio.to_thread(self._omni._prepare, *request, through)
        return AsyncRequestStream(self.pipeline, self.metrics, seed, jobs, since)


def with_room(route: Route) -> Route:
    """Raises if one of the route's stages is down or has a full queue."""
    for pool in route:
        pool.check_room()
    return route


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]


def needs(*abilities: Ability) -> Any:
    """A route's dependency. It answers before the body's own faults do."""

    async def check(service: Served) -> None:
        service.require(*abilities)

    return Depends(check)
