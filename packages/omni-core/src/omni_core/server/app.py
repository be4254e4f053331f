"""Puts the routes together."""

from importlib import metadata
from typing import NoReturn

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from omni_core.server import (
    actions,
    chat,
    images,
    operations,
    playground,
    speech,
    transcriptions,
    videos,
)
from omni_core.server.middleware import RequestMiddleware
from omni_core.server.realtime import route as realtime
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Service

_ERROR = {"description": 'An error, as {"error": {"message", "type", "param", "code"}}.'}


def build_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="omni",
        version=metadata.version("omni-core"),
        docs_url=None,  # Those pages load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=JsonResponse,
        responses={"default": _ERROR},
        exception_handlers={HTTPException: _pass_on, RequestValidationError: _pass_on},
    )
    app.state.service, app.state.jobs = service, videos.open_jobs(service)
    models = chat, images, videos, speech, transcriptions, actions, realtime
    for part in (*models, operations, playground):
        app.include_router(part.router)
    app.add_middleware(RequestMiddleware, service=service)
    if origins := service.settings.allow_origin:
        every = ["*"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=every,
            allow_headers=every,
            expose_headers=every,
        )
    return app


async def _pass_on(request: object, error: Exception) -> NoReturn:
    """`RequestMiddleware` words every error."""
    raise error
