"""Puts the routes and the middleware together as one app."""

from importlib import metadata
from typing import NoReturn

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from omni_core.server import (
    actions,
    chat,
    completions,
    embeddings,
    images,
    operations,
    playground,
    sleep,
    speech,
    tokenize,
    transcriptions,
    videos,
)
from omni_core.server.middleware import RequestMiddleware
from omni_core.server.realtime import route as realtime
from omni_core.server.replies import JsonResponse
from omni_core.server.responses import route as responses
from omni_core.server.responses.store import ResponseStore
from omni_core.server.service import Service

_ERROR_RESPONSE = {"description": 'An error, as {"error": {"message", "type", "param", "code"}}.'}


def build_app(service: Service) -> FastAPI:
    """Returns the ASGI app that serves a running pipeline."""
    app = FastAPI(
        title="omni",
        version=metadata.version("omni-core"),
        docs_url=None,  # Those pages load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=JsonResponse,
        responses={"default": _ERROR_RESPONSE},
        exception_handlers={HTTPException: _reraise, RequestValidationError: _reraise},
    )
    app.state.service = service
    app.state.jobs = videos.open_jobs(service)
    app.state.responses = ResponseStore()
    text_routes = (chat, responses, completions, tokenize, embeddings)
    model_routes = (*text_routes, images, videos, speech, transcriptions, actions, realtime)
    for module in (*model_routes, operations, sleep, playground):
        app.include_router(module.router)
    app.add_middleware(RequestMiddleware, service=service)
    if service.settings.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.settings.allow_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


async def _reraise(request: object, error: Exception) -> NoReturn:
    """Replaces FastAPI's handlers, so that `RequestMiddleware` words every error."""
    raise error
