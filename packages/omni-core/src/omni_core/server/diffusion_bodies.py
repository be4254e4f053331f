"""What picture and video requests share: their fields, read from JSON or from a form."""

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import Field, WithJsonSchema

from omni_core.options.checks import MAX_PROMPT
from omni_core.server.bodies import Body, Count, Name, Part, Seed
from omni_core.server.cache_salt import CACHE_FIELDS
from omni_core.server.errors import ApiError
from omni_core.server.middleware import MAX_JSON_MARKS
from omni_core.server.service import Service

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_MAX_FILES = 16
_MAX_FIELDS = 2000
_KEY = re.compile(r"([^][]+)(\[\])?(?:\[([^][]+)\](\[\])?)?")
_TEXT_KEY = re.compile(r"(^|\[|_)prompt(_\d)?\]?$|^(model|size)$|\[(name|path)\]$")

Prompt = Annotated[str, Field(max_length=MAX_PROMPT)]
Media = Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
"""What `given_picture` takes."""


class Lora(Part):
    name: Name | None = None
    path: str | None = None
    scale: float | None = None
    component: Name | None = None


class DiffusionBody(Body):
    prompt: Prompt | None = None
    seed: Seed | None = None
    size: Name | None = None
    width: Count | None = None
    height: Count | None = None
    negative_prompt: Prompt | None = None
    num_inference_steps: Count | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    flow_shift: float | None = None
    lora: Lora | list[Lora | str] | str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    def options(self, *more: str) -> dict[str, Any]:
        """For the stages. `more` are a subclass's fields."""
        names = DiffusionBody.model_fields.keys() - {
            *Body.model_fields,
            *CACHE_FIELDS,
            "prompt",
            "seed",
        }
        return self.model_dump(include={*names, *more}, exclude_none=True) | self.extras()


_Kind = TypeVar("_Kind", bound=DiffusionBody)


async def read_body(service: Service, request: Request, kind: type[_Kind]) -> _Kind:
    """FastAPI gives a route one encoding, and does not know the SDK's `lora[scale]`."""
    if not request.headers.get("content-type", "").lower().startswith(_FORMS):
        try:
            given = await asyncio.to_thread(json.loads, await request.body())
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise ApiError("The body must be multipart/form-data, or one JSON object.")
        return kind.model_validate(given)
    most = service.settings.max_body_size
    try:
        form = request.form(max_files=_MAX_FILES, max_fields=_MAX_FIELDS, max_part_size=most)
        async with form as parts:
            items = [
                (key, part if isinstance(part, str) else await part.read())
                for key, part in parts.multi_items()
            ]
    except (ValueError, LookupError):
        raise ApiError("The form is damaged. Send it as multipart/form-data.") from None
    return kind.model_validate(await asyncio.to_thread(_nested, items), strict=False)


def documented(kind: type[Body]) -> dict[str, Any]:
    """The `openapi_extra` of a route that calls `read_body`."""
    schema = kind.model_json_schema()
    parts = schema.pop("$defs", {})

    def whole(node: Any) -> Any:
        if isinstance(node, dict) and "$ref" in node:
            return whole(parts[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: whole(value) for key, value in node.items()}
        return list(map(whole, node)) if isinstance(node, list) else node

    content = {name: {"schema": whole(schema)} for name in (_FORMS[0], "application/json")}
    return {"requestBody": {"required": True, "content": content}}


def _nested(items: Sequence[tuple[str, str | bytes]]) -> dict[str, Any]:
    """Undoes the SDK's `a[b]`, `a[]` and `a[][b]`."""
    texts = (value for _, value in items if isinstance(value, str))
    if sum(text.count(mark) for text in texts for mark in ",[{") > MAX_JSON_MARKS:
        message = f"The form has over {MAX_JSON_MARKS} commas and brackets. Send less."
        raise ApiError(message, 413, "request_too_large")
    columns: dict[str, list[Any]] = {}
    for key, part in items:
        columns.setdefault(key, []).append(_parsed(key, part))
    body: dict[str, Any] = {}
    for key, values in columns.items():
        if not (match := _KEY.fullmatch(key)):
            raise _unclear(key)
        name, is_list, member, is_inner_list = match.groups()
        value: Any = values if is_list or is_inner_list or values[1:] else values[0]
        if member is None:
            if name in body:
                raise _unclear(name)
            body[name] = value
            continue
        # Which objects of a list lack a member is lost, so all must have the same ones.
        shares = values if is_list else [value]
        holder = body.setdefault(name, [{} for _ in shares] if is_list else {})
        objects: list[Any] = holder if is_list and isinstance(holder, list) else [holder]
        if len(objects) != len(shares) or not all(isinstance(own, dict) for own in objects):
            raise _unclear(name)
        for own, share in zip(objects, shares, strict=True):
            own[member] = share
    return body


def _parsed(key: str, value: str | bytes) -> Any:
    """A form has only text. It is read as JSON where it can be, unless its field takes text."""
    if isinstance(value, str) and key not in CACHE_FIELDS and not _TEXT_KEY.search(key):
        with suppress(ValueError, RecursionError):
            return json.loads(value or "null")
    return value


def _unclear(name: str) -> ApiError:
    message = f"The form's `{name:.300}` is ambiguous. Give it as one field that holds JSON."
    return ApiError(message, param=name)
