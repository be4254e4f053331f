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

from platformdirs.unix import Unix

from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.jobs.job import JobOwner, VideoObject
from omni_core.server.service import Service


def video_routes(service: Service) -> list[Route]:
    """Returns a route for each model that makes video. The first takes requests that name none."""
    routes = (model.routes.get("videos") for model in service.models.values())
    return list(dict.fromkeys(route for route in routes if route))


def owner_of(route: Route) -> JobOwner:
    """Returns the identity under which this route's jobs are stored."""
    return JobOwner(json.dumps(_real_models(route)), route[-1].config.stage_id)


def default_root() -> Path:
    """Returns the folder of the default stores: omni/jobs in $XDG_STATE_HOME or ~/.local/state."""
    # Stores have always followed the Unix convention, on macOS too.
    return Unix("omni").user_state_path / "jobs"


def default_folder(service: Service) -> Path:
    """Returns a deployment's store, which depends only on its deploy files and video models."""
    paths = (os.path.expanduser(argument) for argument in service.arguments)  # noqa: PTH111
    deploy_files = [os.path.realpath(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113
    models = sorted({model for route in video_routes(service) for model in _real_models(route)})
    label = Path(deploy_files[0]).stem if deploy_files else Path(models[0]).name
    return _folder(label, json.dumps([deploy_files, models]), digits=16)


def format_1_folder(served_name: str) -> Path:
    """Returns the default store of format 1, which every server of this name shared."""
    name = os.path.realpath(served_name) if os.path.isdir(served_name) else served_name  # noqa: PTH112
    return _folder(Path(name).name, name, digits=12)


def format_1_owner(service: Service, folder: Path, video: VideoObject) -> JobOwner | None:
    """Returns the model of a job that format 1 stored, if it is known to be this server's.

    Such a job has only the name that its request used, and the name of its folder.
    """
    name = str(video["model"])
    adopted = service.settings.adopt_job
    named_route: Route | None = None
    with suppress(ApiError):
        named_route = service.model(name).routes.get("videos") if name else None
    if "all" in adopted or video["id"] in adopted:
        return owner_of(named_route or video_routes(service)[0])
    # The operator chose this folder for this server, so the names in it are this server's.
    if folder.parent != default_root().resolve() and folder == service.settings.job_dir:
        return owner_of(named_route) if named_route else None
    # Otherwise only a route of one model qualifies, if the request or the folder names that model.
    routes = video_routes(service)
    if named_route:
        routes.insert(0, named_route)
    for route in routes:
        match _real_models(route):
            case [model] if model == name or format_1_folder(model).name == folder.name:
                return owner_of(route)
    return None


def route_for(owner: JobOwner, served: Mapping[Route, JobOwner]) -> Route | None:
    """Returns the route that may finish this owner's jobs, even if its stage was renumbered."""
    matching = [route for route in served if served[route].models == owner.models]
    if len(matching) > 1:
        matching = [route for route in matching if served[route] == owner]
    return matching[0] if matching else None


def _real_models(route: Route) -> list[str]:
    """Returns the route's models, each once. A last stage with no model is named by its kind."""
    models = []
    for pool in route:
        model = pool.config.model
        if not model:
            continue
        path = os.path.expanduser(model)  # noqa: PTH111
        models.append(os.path.realpath(path) if os.path.exists(path) else model)  # noqa: PTH110
    if route[-1].config.model is None:  # Stored jobs and folder names hold this spelling.
        models.append(f"kind:{route[-1].config.kind}")
    return list(dict.fromkeys(models))


def _folder(label: str, identity: str, digits: int) -> Path:
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:digits]
    return default_root() / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', label)[:64]}-{digest}"
