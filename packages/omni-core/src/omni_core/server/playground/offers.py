"""Works out the playground's panels and their fields from what the stages declare."""

from collections.abc import Mapping
from typing import Any

from omni_core.api import Picture
from omni_core.runtime.pool import Pool
from omni_core.server.abilities import PATHS, Ability, Route, ServedModel, is_diffusion
from omni_core.server.messages import MAX_PICTURES
from omni_core.server.service import Service, is_awake

Fields = dict[str, str]
"""By the name of each field that a form offers, whether it is "optional" or "required"."""

_PANELS: Mapping[Ability, str] = {
    "chat": "chat",
    "images": "pictures",
    "videos": "video",
    "speech": "speak",
    "transcription": "transcribe",
}
_DIFFUSION_OPTIONS = (
    "size",
    "num_frames",
    "num_inference_steps",
    "guidance_scale",
    "class_labels",
    "strength",
    "partial_images",
)


def describe_offers(service: Service) -> dict[str, Any]:
    """Returns the models that the page lets its user choose from, with the panels of each."""
    distinct: list[ServedModel] = []
    for model in service.models.values():
        if not any(model.routes == other.routes for other in distinct):  # One may have many names.
            distinct.append(model)
    return {
        "started": service.started,
        "max_body_size": service.settings.max_body_size,
        "models": [_describe_model(service, model) for model in distinct],
    }


def _describe_model(service: Service, model: ServedModel) -> dict[str, Any]:
    routes = model.routes
    panels: dict[str, dict[str, Any]] = {}
    for ability, route in routes.items():
        if ability in _PANELS:
            fields = _diffusion_fields(route) if ability in ("images", "videos") else {}
            panels[_PANELS[ability]] = {"fields": fields, "asleep": not is_awake(route)}
    if "chat" in routes:
        panels["chat"] |= _describe_chat(routes["chat"], can_speak="spoken chat" in routes)
        if transcriber := routes.get("transcription") or service.routes.get("transcription"):
            stages = (*transcriber, *routes.get("spoken chat", routes["chat"]))
            panels["talk"] = {"fields": {}, "asleep": not is_awake(stages)}
    without_panel = [ability for ability in routes if ability not in (*_PANELS, "spoken chat")]
    return {
        "id": model.name,
        "panels": panels,
        "other_routes": {ability: PATHS[ability] for ability in without_panel},
    }


def _describe_chat(route: Route, can_speak: bool) -> dict[str, Any]:
    first = route[0].info
    fields: Fields = {}
    if can_speak:
        fields["aloud"] = "optional"
    if Picture in first.takes:
        fields["image"] = "optional"
    # Any other stage gets one picture as its input, which must be in the last message.
    sees_earlier_pictures = Picture in first.takes and "messages" in (first.options or ())
    return {
        "fields": fields,
        "reads_history": bool(_readers_of(route, "messages")),
        "sees_earlier_pictures": sees_earlier_pictures,
        "max_pictures": MAX_PICTURES if sees_earlier_pictures else 1,
        "max_model_len": first.effective.get("max_model_len"),
    }


def _diffusion_fields(route: Route) -> Fields:
    """Returns the first stage's inputs, and the options that every stage given them would take."""
    fields: Fields = {}
    first = _fields_of(route[0])
    for name in ("prompt", "image"):
        if name in first:
            fields[name] = first[name]
    for name in _DIFFUSION_OPTIONS:
        readers = _readers_of(route, "width" if name == "size" else name)
        needs = {_fields_of(pool).get(name) for pool in readers}
        if needs and None not in needs:
            fields[name] = "required" if "required" in needs else "optional"
    return fields


def _fields_of(pool: Pool) -> Fields:
    """Returns what a stage says that it takes, or else what follows from its other declarations."""
    info = pool.info
    if declared := info.effective.get("request_fields"):
        return dict(declared)
    names = {"prompt"}
    if info.options is not None:
        names.update(info.options)
    elif is_diffusion(pool):
        names.update(_DIFFUSION_OPTIONS)
        names.remove("class_labels")  # Few models have classes.
    if "width" in names:
        names.add("size")
    if Picture in info.takes:
        names.add("image")
    return dict.fromkeys(names, "optional")


def _readers_of(route: Route, option: str) -> list[Pool]:
    """Returns the stages that name an option, or else those that take any option."""
    readers = [pool for pool in route if option in (pool.info.options or ())]
    return readers or [pool for pool in route if pool.info.options is None]
