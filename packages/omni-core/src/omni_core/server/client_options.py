"""Holds a client's options to what the stages declare, and to the server's limits.

Stages take a string for a path, so this is also where a client's media is decoded.
"""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

from omni_core.options.checks import clean_options
from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.http import (
    MAX_SERVED_NUMBER,
    HttpRule,
    Quantity,
    UploadKind,
    ValueForm,
    http_rule_of,
)
from omni_core.options.request import DenoisingOptions
from omni_core.options.signature import rule_for_argument
from omni_core.options.speech import CloningOptions
from omni_core.plugin.errors import unknown
from omni_core.runtime.pool import Pool
from omni_core.server import inputs
from omni_core.server.abilities import Route, is_diffusion, makes_video
from omni_core.server.clips import check_videos
from omni_core.server.errors import ApiError
from omni_core.server.lora_folder import loras_in
from omni_core.server.service import Service
from omni_core.server.sizes import check_pixels, default_dimensions, with_missing_side
from omni_core.server.sounds import sound_field

MAX_PICTURES = 4
"""The most options of one request that have pictures, and the most pictures in each."""
MAX_FILES = 12
"""The most files in an option that takes several."""

_LARGEST_NUMBER = 2**63
_FORM_WORDS: Mapping[ValueForm, str] = {
    "text": "text",
    "numbers": "true or false, a finite number or a list of numbers",
    "structure": "a list or an object",
}
_SETTING_FOR: Mapping[Quantity, str] = {
    "steps": "max_steps",
    "frames": "max_frames",
    "seconds": "max_audio_seconds",
    "pixels": "max_pixels",
    "samples": "max_n",
}
_STANDARD_RULES = {
    "num_inference_steps": http_rule_of(DenoisingOptions.declared()["num_inference_steps"]),
    "ref_audio": http_rule_of(CloningOptions.declared()["ref_audio"]),
}
"""The rules that hold for these options on every stage, whatever else it declares."""


async def vet_options(
    service: Service, route: Route, requested: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a client's options as the route's stages take them, with their media decoded.

    Raises:
        ApiError: An option may not be set over HTTP, or is over one of the server's limits.
    """
    has_diffusion = any(is_diffusion(pool) for pool in route)
    if has_diffusion and requested.get("size") == "auto":
        requested = {**requested, "size": None}
    options = clean_options(requested)
    uploads: dict[str, UploadKind] = {}
    for name, value in options.items():
        for pool in _readers_of(route, name):
            for rule in _rules_for(pool, name, value, has_diffusion):
                if rule.upload:
                    uploads[name] = rule.upload
                else:
                    _check_form(name, value, rule)
                    _check_limits(service, route, name, value, rule)
    pictures = [name for name, upload in uploads.items() if upload == "image"]
    if len(pictures) > MAX_PICTURES:
        raise ApiError(f"Give at most {MAX_PICTURES} pictures as options.", param=pictures[-1])
    if has_diffusion:
        check_pixels(service, options, default_dimensions(route))
    for name, upload in uploads.items():
        options[name] = await _receive(service, upload, name, options[name])
    videos = {name: options[name] for name, upload in uploads.items() if upload == "video"}
    await check_videos(service, route, videos, options)
    if "control_image" in pictures:  # A side that is left out follows this picture's shape.
        control = options["control_image"]
        first = control[0] if isinstance(control, list) else control
        check_pixels(service, with_missing_side(options, first), defaults={})
    return options


def _readers_of(route: Route, name: str) -> list[Pool]:
    """Returns the stages that would be given an option. If none, the runtime refuses it."""
    readers = [pool for pool in route if name in (pool.info.options or ())]
    return readers or [pool for pool in route if pool.info.options is None]


def _rules_for(pool: Pool, name: str, value: object, has_diffusion: bool) -> list[HttpRule]:
    """Returns the rules that an option must meet. With none, its stage is the only judge."""
    rules = []
    if name in _STANDARD_RULES:
        rules.append(_STANDARD_RULES[name])
    elif is_diffusion(pool) and name in DiffusionOptions.declared():
        rules.append(rule_for_argument(name))
    declared = pool.info.http_rules
    if declared is not None and name in declared:
        return [*rules, declared[name]]
    # An undeclared option counts as an argument of a diffusers pipeline that has no annotation.
    guessed = rule_for_argument(name, bool if isinstance(value, bool) else Any)
    if declared is not None:
        # It may belong to the image-to-image or inpainting form of the stage's pipeline, which is
        # built when it is first needed. Those add numbers and pictures, and no text.
        if isinstance(value, str) and not guessed.upload:
            allowed = [option for option, rule in declared.items() if rule.forms or rule.upload]
            message = str(unknown("option over HTTP:", name, allowed))
            raise ApiError(message, code="unsupported_parameter", param=name)
        return [*rules, guessed]
    takes_any_option = pool.info.options is None
    if is_diffusion(pool) or (has_diffusion and (takes_any_option or guessed.upload)):
        return [*rules, guessed]
    return rules


def _check_form(name: str, value: object, rule: HttpRule) -> None:
    if not rule.forms:
        message = f"`{name}` cannot be given over HTTP. Leave it out."
        raise ApiError(message, code="unsupported_parameter", param=name)
    if not any(_has_form(value, form) for form in rule.forms):
        allowed = ", or ".join(words for form, words in _FORM_WORDS.items() if form in rule.forms)
        raise ApiError(f"`{name}` must be {allowed} over HTTP.", param=name)


def _has_form(value: object, form: ValueForm) -> bool:
    match form:
        case "text":
            return isinstance(value, str)
        case "structure":
            return isinstance(value, list | dict)
        case "numbers":
            if isinstance(value, list):
                return 0 < len(value) <= MAX_SERVED_NUMBER and all(map(_is_finite_number, value))
            return _is_finite_number(value)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER


def _check_limits(service: Service, route: Route, name: str, value: object, rule: HttpRule) -> None:
    """Holds a value to its rule's limits, which cover every item of a list or an object too."""
    if rule.max_length is not None:
        length = max((len(item) for item in _scalars_in(value) if isinstance(item, str)), default=0)
        if length > rule.max_length:
            message = f"`{name}` has {length} characters. Shorten it to {rule.max_length}."
            raise ApiError(message, param=name)
    if rule.counts is None and rule.range is None:
        return
    numbers = [item for item in _scalars_in(value) if isinstance(item, int | float)]
    if not all(map(_is_finite_number, numbers)):
        raise ApiError(f"`{name}` must have only finite numbers.", param=name)
    if rule.counts:
        service.check_limit(*_limit_and_amount(route, rule.counts, numbers), name)
    if rule.range and not all(rule.range.low <= number <= rule.range.high for number in numbers):
        raise ApiError(f"`{name}` must be from {rule.range.low} to {rule.range.high}.", param=name)


def _scalars_in(value: object) -> Iterator[object]:
    """Yields a value, or the items at any depth of a list or an object."""
    pending = [value]  # A client's JSON may be nested too deeply for recursion.
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
        else:
            yield item


def _limit_and_amount(route: Route, quantity: Quantity, numbers: list[float]) -> tuple[str, float]:
    """Returns the setting that limits a quantity, and how much of it these numbers ask for."""
    total = sum(abs(number) for number in numbers)
    if quantity == "schedule":
        return "max_steps", len(numbers)
    if quantity == "side":
        return "max_pixels", total * total
    if quantity == "seconds" and makes_video(route):
        return "max_frames", total * default_dimensions(route)["fps"]
    return _SETTING_FOR[quantity], total


async def _receive(service: Service, upload: UploadKind, name: str, value: Any) -> object:
    """Returns what the stage is given for an option that takes media."""
    match upload:
        case "image" if not isinstance(value, list) or name == "mask_image":
            return await inputs.picture_field(service, value, name)
        case "image" | "images":  # Several ControlNets, say, take a picture each.
            pictures = value if isinstance(value, list) else [value]
            if not 1 <= len(pictures) <= MAX_PICTURES:
                raise ApiError(f"Give 1 to {MAX_PICTURES} pictures as `{name}`.", param=name)
            return [await inputs.picture_field(service, picture, name) for picture in pictures]
        case "video":
            return await inputs.media_bytes(service, inputs.source_of(value, name), name)
        case "lora":
            return await asyncio.to_thread(loras_in, service.settings.lora_dir, value)
        case "audio":
            return await sound_field(service, value, name)
        case "files":
            files = value if isinstance(value, list) else [value]
            if len(files) > MAX_FILES:
                raise ApiError(f"Give at most {MAX_FILES} {name}.", param=name)
            sources = [inputs.source_of(file, name) for file in files]
            return [await inputs.reference(service, source, name) for source in sources]
