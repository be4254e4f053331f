"""Reads a body that may come as JSON or as a form.

FastAPI gives a route only one encoding, and does not know the SDK's `lora[scale]`.
"""

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request

from omni_core.server.bodies import Body
from omni_core.server.cache_salt import CACHE_FIELDS
from omni_core.server.errors import ApiError
from omni_core.server.middleware import MAX_JSON_MARKS
from omni_core.server.service import Service

_MULTIPART = "multipart/form-data"
_FORM_TYPES = (_MULTIPART, "application/x-www-form-urlencoded")
_MAX_FILES = 16
_MAX_FIELDS = 2000
_KEY = re.compile(r"([^][]+)(\[\])?(?:\[([^][]+)\](\[\])?)?")
"""Matches `name`, `name[]`, `name[member]`, `name[][member]` and `name[member][]`."""
_TEXT_KEY = re.compile(r"(^|\[|_)prompt(_\d)?\]?$|^(model|size)$|\[(name|path)\]$")
"""Matches the keys whose value stays text even if it looks like JSON, as the prompt 1984 does."""

_BodyT = TypeVar("_BodyT", bound=Body)


async def read_body(service: Service, request: Request, body_class: type[_BodyT]) -> _BodyT:
    """Returns a request's validated body, from whichever encoding it has."""
    if request.headers.get("content-type", "").lower().startswith(_FORM_TYPES):
        items = await _form_items(service, request)
        return body_class.model_validate(await asyncio.to_thread(_unflatten, items), strict=False)
    try:
        fields = await asyncio.to_thread(json.loads, await request.body())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ApiError("The body must be multipart/form-data, or one JSON object.")
    return body_class.model_validate(fields)


def openapi_body(body_class: type[Body]) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route that calls `read_body`."""
    schema = body_class.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline_references(node: Any) -> Any:
        if isinstance(node, list):
            return [inline_references(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline_references(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline_references(value) for key, value in node.items()}

    encodings = (_MULTIPART, "application/json")
    content = {encoding: {"schema": inline_references(schema)} for encoding in encodings}
    return {"requestBody": {"required": True, "content": content}}


async def _form_items(service: Service, request: Request) -> list[tuple[str, str | bytes]]:
    max_size = service.settings.max_body_size
    try:
        async with request.form(
            max_files=_MAX_FILES, max_fields=_MAX_FIELDS, max_part_size=max_size
        ) as form:
            return [
                (key, value if isinstance(value, str) else await value.read())
                for key, value in form.multi_items()
            ]
    except (ValueError, LookupError):
        raise ApiError("The form is damaged. Send it as multipart/form-data.") from None


def _unflatten(items: Sequence[tuple[str, str | bytes]]) -> dict[str, Any]:
    """Rebuilds the lists and objects that the SDK sends as `a[b]`, `a[]` and `a[][b]`."""
    _check_json_marks([value for _, value in items if isinstance(value, str)])
    values_by_key: dict[str, list[Any]] = {}
    for key, value in items:
        values_by_key.setdefault(key, []).append(_parse_value(key, value))
    body: dict[str, Any] = {}
    for key, values in values_by_key.items():
        match = _KEY.fullmatch(key)
        if not match:
            raise _ambiguous(key)
        name, is_list, member, is_inner_list = match.groups()
        is_plural = is_list or is_inner_list or len(values) > 1
        field_value = values if is_plural else values[0]
        if member is None:
            if name in body:
                raise _ambiguous(name)
            body[name] = field_value
        elif is_list:
            objects = body.setdefault(name, [{} for _ in values])
            _set_member(name, objects if isinstance(objects, list) else [objects], member, values)
        else:
            _set_member(name, [body.setdefault(name, {})], member, [field_value])
    return body


def _set_member(name: str, objects: list[Any], member: str, values: list[Any]) -> None:
    # A form does not say which objects of a list lack a member, so all must have the same ones.
    if len(objects) != len(values) or not all(isinstance(item, dict) for item in objects):
        raise _ambiguous(name)
    for item, value in zip(objects, values, strict=True):
        item[member] = value


def _check_json_marks(texts: list[str]) -> None:
    marks = sum(text.count(",") + text.count("[") + text.count("{") for text in texts)
    if marks > MAX_JSON_MARKS:
        message = f"The form has over {MAX_JSON_MARKS} commas and brackets. Send less."
        raise ApiError(message, 413, "request_too_large")


def _parse_value(key: str, value: str | bytes) -> Any:
    """Reads a form's text as JSON where it can be, unless its field takes text."""
    if isinstance(value, str) and key not in CACHE_FIELDS and not _TEXT_KEY.search(key):
        with suppress(ValueError, RecursionError):
            return json.loads(value or "null")
    return value


def _ambiguous(name: str) -> ApiError:
    message = f"The form's `{name:.300}` is ambiguous. Give it as one field that holds JSON."
    return ApiError(message, param=name)
