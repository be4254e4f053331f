"""Says which store belongs to a deployment, and which model a job belongs to.

A served name says neither, since two projects may use one name, and an operator may change it. A
real model is a real path or a hub id.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.jobs.job import Owner, VideoObject
from omni_core.server.service import Service


def video_routes(service: Service) -> list[Route]:
    """One for each model that makes video. The first takes the requests that name no model."""
    routes = (model.routes.get("videos") for model in service.models.values())
    return list(dict.fromkeys(route for route in routes if route))


def owner_of(route: Route) -> Owner:
    return Owner(json.dumps(_real_models(route)), route[-1].config.stage_id)


def default_root() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    state = state if state.is_absolute() else Path.home() / ".local/state"
    return state / "omni/jobs"


def default_folder(service: Service) -> Path:
    """It follows the deploy files and the models that make video, and no setting."""
    paths = (os.path.expanduser(argument) for argument in service.arguments)  # noqa: PTH111
    deploy_files = [os.path.realpath(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113
    models = sorted({model for route in video_routes(service) for model in _real_models(route)})
    readable = Path(deploy_files[0]).stem if deploy_files else Path(models[0]).name
    return _folder(readable, json.dumps([deploy_files, models]), digits=16)


def format_1_folder(served_name: str) -> Path:
    """Where a store of format 1 was by default. Every server of that name used the same one."""
    name = os.path.realpath(served_name) if os.path.isdir(served_name) else served_name  # noqa: PTH112
    return _folder(Path(name).name, name, digits=12)


def format_1_owner(service: Service, folder: Path, video: VideoObject) -> Owner | None:
    """The model of a job that format 1 stored, if it is known to be one of this server's.

    Such a job has only the name that its request used, and the name of its folder.
    """
    name, adopted = str(video["model"]), service.settings.adopt_job
    named: Route | None = None
    with suppress(ApiError):
        named = service.model(name).routes.get("videos") if name else None
    if "all" in adopted or video["id"] in adopted:
        return owner_of(named or video_routes(service)[0])
    # The operator chose this folder for this server, so the names in it are this server's.
    if folder.parent != default_root().resolve() and folder == service.settings.job_dir:
        return owner_of(named) if named else None
    for route in filter(None, [named, *video_routes(service)]):
        match _real_models(route):
            case [model] if model == name or format_1_folder(model).name == folder.name:
                return owner_of(route)
    return None


def route_for(owner: Owner, served: Mapping[Route, Owner]) -> Route | None:
    """The route that may finish this owner's jobs. Its stage may have been given another number."""
    matching = [route for route in served if served[route].models == owner.models]
    if len(matching) > 1:
        matching = [route for route in matching if served[route] == owner]
    return matching[0] if matching else None


def _real_models(route: Route) -> list[str]:
    """Each is named once. If the stage that makes the video has no model, its kind stands in."""
    models = []
    for model in filter(None, (pool.config.model for pool in route)):
        path = os.path.expanduser(model)  # noqa: PTH111
        models.append(os.path.realpath(path) if os.path.exists(path) else model)  # noqa: PTH110
    if route[-1].config.model is None:
        models.append(f"kind:{route[-1].config.kind}")
    return list(dict.fromkeys(models))


def _folder(readable: str, identity: str, digits: int) -> Path:
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:digits]
    return default_root() / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', readable)[:64]}-{digest}"
