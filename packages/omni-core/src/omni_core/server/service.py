"""Gives the routes the running pipeline, with its names, its abilities and the settings."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import HTTPConnection

from omni_core.config.server import ServerSettings, flag_of
from omni_core.runtime.async_stream import AsyncRequestStream
from omni_core.runtime.model_names import stages_by_name, upstream_of
from omni_core.runtime.omni import Omni, pipeline_of
from omni_core.runtime.pool import Pool
from omni_core.runtime.sleep_gate import Hold
from omni_core.server.abilities import (
    PATHS,
    Ability,
    Route,
    ServedModel,
    routes_of,
    routes_of_listed,
)
from omni_core.server.errors import ApiError
from omni_core.server.metrics import Metrics
from omni_core.server.model_names import served_names
from omni_core.server.provenance import for_client

PICTURES_AT_ONCE = 16
"""Open requests' pictures may come to this many times --max-pixels, or its default if more."""
_DEFAULT_MAX_PIXELS = ServerSettings().max_pixels


class Service:
    """A Service is what every route is given: the running pipeline, its names and its limits."""

    def __init__(
        self, omni: Omni, settings: ServerSettings, model: str | None, deploy: str | None
    ) -> None:
        self._omni = omni  # The pipeline closes when this is collected.
        self.pipeline = pipeline_of(omni)
        self.settings = settings
        self.metrics = Metrics(self.pipeline)
        self.arguments = tuple(name for name in (model, deploy) if name)
        """MODEL and --deploy as they were typed. Either may name a deploy file."""
        self.started = int(time.time())
        self.draining = asyncio.Event()
        """It is set on SIGTERM. No new work may start then."""
        self.open_requests = 0
        """How many requests and sockets are open."""
        self._open_pixels = 0

        self.models: dict[str, ServedModel] = {}
        """What /v1/models lists."""
        self.routes: dict[Ability, Route] = {}
        """A route for each ability that any model has."""
        self._aliases: set[str | None] = set()
        if self.pipeline.deployment.models:
            self._name_listed_models()
        else:
            self._name_deployment(model, deploy)
        self.name = next(iter(self.models))

    def _name_deployment(self, model: str | None, deploy: str | None) -> None:
        """Lists the whole deployment, and then each of its independent models."""
        pools = self.pipeline.pools
        stage_models = [pool.config.model for pool in pools.values() if pool.config.model]
        only_model = stage_models[0] if stage_models and len(pools) == 1 else None
        deploy_name = Path(deploy or "").stem
        names = self.settings.served_model_name or (model or only_model or deploy_name,)
        self._aliases = {*stage_models, model, deploy_name}
        self.routes = routes_of(pools)
        self.models = {name: ServedModel(name, self.routes) for name in names}
        for name, stage_ids in stages_by_name(pools).items():
            routes = routes_of(pools, stage_ids)
            if name in (*names, model, deploy_name):  # It names the whole deployment too.
                routes = self.routes | routes
            self.models[name] = ServedModel(name, routes)

    def _name_listed_models(self) -> None:
        """Lists the models of `omni serve A B C`. No name stands for all of them."""
        pools, listed = self.pipeline.pools, self.pipeline.deployment.models
        names = served_names([model.name for model in listed], self.settings)
        video_models = []
        for name, model in zip(names, listed, strict=True):
            routes = routes_of_listed(pools, model.stage_ids)
            self.models[name] = ServedModel(name, routes)
            for ability, route in routes.items():
                self.routes.setdefault(ability, route)
            if "videos" in routes:
                video_models.append(model.name)
        for model in listed:  # A deploy file among them may hold several models itself.
            own = {stage_id: pools[stage_id] for stage_id in model.stage_ids}
            for name, stage_ids in stages_by_name(own).items():
                self.models.setdefault(name, ServedModel(name, routes_of(own, stage_ids)))
        # These choose the job store, which must not change with the other models or their order.
        self.arguments = tuple(sorted(video_models))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Marks a request or a socket as open. Draining waits for it, up to --drain-timeout."""
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def model(self, name: str | None, ability: Ability | None = None) -> ServedModel:
        """Returns the model that a request names. With no name, it is the whole deployment.

        Where several models were listed, no name means the only one that has `ability`. With no
        `ability` either, it is a model called "" that has the routes of them all.
        """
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
        if self.pipeline.deployment.models:
            return self._only_model_with(ability)
        return self.models[self.name]

    def _only_model_with(self, ability: Ability | None) -> ServedModel:
        able = [model for model in self.models.values() if ability in model.routes]
        # A deploy file's name shares its routes with the names of the models in it.
        if ability and len({model.routes[ability] for model in able}) > 1:
            names = " or ".join(repr(model.name) for model in able)
            message = f"Several models here can do {ability}. Give `model`: {names}."
            raise ApiError(message, code="model_required", param="model")
        return able[0] if able else ServedModel("", self.routes)

    def require(self, *abilities: Ability, model: str | None = None) -> Ability:
        """Returns the first of these abilities that the model has, or says what it can do."""
        served = self.model(model)
        for ability in abilities:
            if ability in served.routes:
                return ability
        wanted = abilities[0]
        able = "; ".join(f"{ability}, at {PATHS[ability]}" for ability in served.routes)
        subject = served.name or "This server"
        message = f"{subject} cannot do {wanted}. It can do: {able or 'nothing over HTTP'}."
        others = [name for name, other in self.models.items() if wanted in other.routes]
        if others:
            message += f" For {wanted}, ask for {' or '.join(map(repr, others))}."
        raise ApiError(message, code="unsupported_route")

    def route(self, ability: Ability, model: str | None = None) -> Route:
        """Returns the stages that serve an ability.

        It refuses a full queue or a stage that is down or asleep, so call it before decoding media.
        """
        self.require(ability, model=model)
        return require_room(self.model(model, ability).routes[ability])

    def transcriber_for(self, route: Route) -> Route:
        """Returns the transcriber for a chat's recordings: the one that feeds it, or the first."""
        pools = self.pipeline.pools
        feeders = upstream_of(pools, {pool.config.stage_id for pool in route})
        transcriber = routes_of(pools, feeders).get("transcription")
        return require_room(transcriber or self.routes[self.require("transcription")])

    def check_limit(self, limit: str, value: float, param: str) -> None:
        """Refuses a value that is over a field of the settings, such as "max_steps"."""
        most = getattr(self.settings, limit)
        if value > most:
            amount = f"{value:.1f}" if isinstance(value, float) else f"{value}"[:40]
            raise ApiError(
                f"`{param}` comes to {amount}, over this server's {flag_of(limit)} of "
                f"{most:.12g}. Ask for less.",
                code="limit_exceeded",
                param=param,
            )

    def hold_pixels(self, count: int) -> None:
        """Counts decoded pixels against the server's limit, until the request's task ends.

        A few KiB of PNG can decode to 64 MiB, and then wait in a queue.
        """
        most = PICTURES_AT_ONCE * max(self.settings.max_pixels, _DEFAULT_MAX_PIXELS)
        if self._open_pixels + count > most:
            raise ApiError("Too many large pictures are open. Try again later.", 429, "queue_full")

        def release(_: object) -> None:
            self._open_pixels -= count

        if request := asyncio.current_task():
            self._open_pixels += count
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
        """Has each stage check a request, and returns a stream that has yet to be started.

        Stages take a string for a path, so a client's media must be decoded or bytes by now, in
        `input` and in the options.
        """
        assert not isinstance(input, str)
        self.check_limit("max_n", n, "n")
        arrival_time = time.perf_counter()
        stage_ids = [pool.config.stage_id for pool in route]
        seed, runs = await asyncio.to_thread(
            self.pipeline.prepare_prompts, prompt, input, n, seed, dict(options or {}), stage_ids
        )
        name = self._name_of(route) if self.settings.served_model_name else None
        edit = partial(for_client, served_name=name, sent={**(options or {}), "prompt": prompt})
        return AsyncRequestStream(self.pipeline, self.metrics, seed, runs, arrival_time, edit)

    def _name_of(self, route: Route) -> str:
        if self.pipeline.deployment.models:
            for name, model in self.models.items():
                if route in model.routes.values():
                    return name
        return self.name


def require_room(route: Route) -> Route:
    """Returns the route, or raises if one of its stages is down, is asleep or has a full queue."""
    for pool in route:
        pool.check_room()
    return route


def is_awake(stages: Iterable[Pool]) -> bool:
    """Says whether none of these stages is asleep, or on its way there or back."""
    return all(pool.gate.is_awake for pool in stages)


def keeping_awake(route: Route) -> Hold:
    """Makes a sleep wait for work that needs this route later, or raises if it is too late."""
    return Hold(pool.gate for pool in route).for_this_task()


def keep_awake_for_request(route: Route) -> None:
    """Does as `keeping_awake` does, until the request's task ends. A stream outlasts its route."""
    if request := asyncio.current_task():
        hold = keeping_awake(route)
        request.add_done_callback(lambda _: hold.release())


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]


def needs(*abilities: Ability) -> Any:
    """Returns a dependency that refuses a route that no model serves, whatever its body holds."""

    async def check(service: Served) -> None:
        service.require(*abilities)

    return Depends(check)
