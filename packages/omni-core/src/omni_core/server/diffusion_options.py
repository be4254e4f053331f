"""Vets a client's options for a diffusion stage, and encodes its pictures.

Any argument of any diffusers pipeline is an option, so they are told apart by their names.
"""

import asyncio
import io
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image
from starlette.datastructures import UploadFile

from omni_core.api import Picture, Tensors, Video
from omni_core.options.checks import clean_options
from omni_core.runtime.pool import Pool
from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.inputs import picture, reference
from omni_core.server.lora_folder import loras_in
from omni_core.server.service import Service
from omni_core.stages.diffusion.outputs import DEFAULT_FPS

MAX_PICTURES = 4
"""Among the options of one request."""
MAX_REFERENCES = 12
MAX_TOKENS = 2048
MAX_NUMBER = 10_000
"""For an option that no other limit covers."""

_RANGES = {
    "guidance_scale": (-100, 100),
    "true_cfg_scale": (-100, 100),
    "strength": (0, 1),
    "max_sequence_length": (1, MAX_TOKENS),
}
_OBJECTS = re.compile(r"callback|_kwargs$|embeds|(^|_)latents$")
_MEDIA = re.compile(r"(^|_)(image|video|audio|mask|frame|font|path|file|url|dir)s?(_|$)")
_SECONDS = re.compile(r"seconds|duration$|_s$")
_TOKENS = re.compile(r"max_\w*(length|tokens)$")
_SIDES = re.compile(r"resolution$|_(width|height)$|image_size$")
_LIMITS = {
    "max_steps": re.compile(r"(^|_)steps(_|$)"),
    "max_frames": re.compile(r"(^|_)frames(_|$)|(video|frame)_length$"),
    "max_pixels": re.compile(r"_area$"),
    "max_n": re.compile(r"_per_prompt$|^(layers|ensemble_size|prompt_reps)$"),
}


async def diffusion_options(
    service: Service, route: Route, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Options that another stage of the route names, such as a text stage's, pass as they are."""
    others = {name for pool in route if not is_diffusion(pool) for name in pool.info.options or ()}
    options = {name: value for name, value in given.items() if value is not None}
    if options.get("size") == "auto":
        del options["size"]
    pictures = [n for n, v in options.items() if n.endswith("_image") and not isinstance(v, bool)]
    if len(pictures) > MAX_PICTURES:
        raise ApiError(f"Give at most {MAX_PICTURES} pictures as options.", param=pictures[-1])
    for name, value in options.items():
        if name not in {*others, *pictures, "lora", "references"}:
            _check_option(service, route, name, value)
    options = clean_options(options)
    check_pixels(service, options, defaults_of(route))
    if "lora" in options:
        folder = service.settings.lora_dir
        options["lora"] = await asyncio.to_thread(loras_in, folder, options["lora"])
    for name in pictures:
        options[name] = await given_picture(service, options[name], name)
    if "control_image" in pictures:
        check_pixels(service, with_missing_side(options, options["control_image"]), {})
    if (sources := options.get(name := "references")) is not None:
        sources = sources if isinstance(sources, list) else [sources]
        if len(sources) > MAX_REFERENCES:
            raise ApiError(f"Give at most {MAX_REFERENCES} references.", param=name)
        options[name] = [await reference(service, _source(own, name), name) for own in sources]
    return options


def defaults_of(route: Route) -> dict[str, Any]:
    """The size, frames and frame rate of a request that states none, as far as they are known."""
    last = next(filter(is_diffusion, reversed(route)), route[-1])
    parts = [pool for pool in route if is_diffusion(pool) and pool.info.makes is Tensors]
    known: dict[str, Any] = {"fps": DEFAULT_FPS}
    for pool in (*parts, last):
        known |= pool.info.effective.get("default_sampling_params", {})
        known |= clean_options(pool.config.values.get("default_sampling_params") or {})
    return known


def check_pixels(service: Service, options: Mapping[str, Any], rest: Mapping[str, Any]) -> None:
    """A side that is left out comes from `rest`, or else counts as equal to the other."""
    if asked := [name for name in ("width", "height") if name in options]:
        sides = {**dict.fromkeys(("width", "height"), options[asked[0]]), **rest, **options}
        param = "size" if asked[1:] else asked[0]
        service.check_limit("max_pixels", sides["width"] * sides["height"], param)


def with_missing_side(options: Mapping[str, Any], picture: Image.Image | None) -> dict[str, Any]:
    """For checking limits: a side that is left out follows the picture's shape, as in the stage."""
    sides = dict(options)
    if picture is not None and "width" in options:
        sides.setdefault("height", options["width"] * picture.height // picture.width)
    elif picture is not None and "height" in options:
        sides["width"] = options["height"] * picture.width // picture.height
    return sides


async def given_picture(service: Service, source: object, param: str) -> Image.Image:
    """From an upload's bytes, a data URI or URL, or OpenAI's {"image_url": ...}."""
    return await picture(service, _source(source, param), param)


def _source(source: object, param: str) -> UploadFile | str:
    for key in ("image_url", "url"):
        if isinstance(source, dict) and source.keys() == {key}:
            source = source[key]
    if isinstance(source, bytes):
        source = UploadFile(io.BytesIO(source))
    if not isinstance(source, str | UploadFile):
        message = f"`{param}` must be one picture or file: an upload, a data URI or an `image_url`."
        raise ApiError(message, param=param)
    return source


def is_diffusion(pool: Pool) -> bool:
    return pool.info.is_diffusion or issubclass(pool.info.makes, Picture | Video)


def _check_option(service: Service, route: Route, name: str, value: Any) -> None:
    is_guard = "safety" in name  # The operator's to turn off, and not a client's.
    if is_guard or _OBJECTS.search(name) or (isinstance(value, str) and _MEDIA.search(name)):
        message = f"`{name}` cannot be given like this over HTTP. Leave it out."
        raise ApiError(message, code="unsupported_parameter", param=name)
    if isinstance(value, str):
        if _TOKENS.search(name) or _limit_of(route, name, 0):
            raise ApiError(f"`{name}` must be a number, not text.", param=name)
        return
    numbers = value if isinstance(value, list) and 0 < len(value) <= MAX_NUMBER else [value]
    if not all(isinstance(own, int | float) and abs(own) < 2**63 for own in numbers):
        message = f"`{name}` must be text, true or false, a finite number or a list of numbers."
        raise ApiError(message, param=name)
    if re.search("timesteps|sigmas|schedule", name):  # These have one number for each step.
        service.check_limit("max_steps", len(numbers), name)
    most = MAX_TOKENS if _TOKENS.search(name) else MAX_NUMBER
    low, high = _RANGES.get(name, (-most, most))
    if limit := _limit_of(route, name, sum(map(abs, numbers))):
        service.check_limit(*limit, name)
    elif not low <= min(numbers) <= max(numbers) <= high:
        raise ApiError(f"`{name}` must be from {low} to {high}.", param=name)


def _limit_of(route: Route, name: str, amount: float) -> tuple[str, float] | None:
    if _SIDES.search(name):
        return "max_pixels", amount * amount
    if _SECONDS.search(name):
        if issubclass(route[-1].info.makes, Video):
            return "max_frames", amount * defaults_of(route)["fps"]
        return "max_audio_seconds", amount
    return next(((limit, amount) for limit, own in _LIMITS.items() if own.search(name)), None)
