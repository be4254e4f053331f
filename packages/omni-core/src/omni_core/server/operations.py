"""Serves the routes for operators: the list of models, health and metrics."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omni_core.server.access import has_key
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served, Service, is_awake

router = APIRouter()


@router.get("/v1/models")
async def list_models(service: Served) -> JsonResponse:
    """Lists the models that a request may name, with what each can do."""
    return JsonResponse(
        {"object": "list", "data": [_describe_model(service, name) for name in service.models]}
    )


@router.get("/v1/models/{model:path}")
async def retrieve_model(service: Served, model: str) -> JsonResponse:
    """Describes one model."""
    return JsonResponse(_describe_model(service, model or service.name))


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: Served, request: Request, ready: bool = False) -> JsonResponse:
    """Answers 200, or 503 while a stage is down, no video job can start, or the server drains.

    Sleep is no fault, so only with `ready` is it 503 while sleep leaves no route to serve.
    The details, such as each stage's retired kernels, need the API key if there is one.
    """
    status = service.pipeline.status()
    is_healthy = status["healthy"]
    details = {"platform": status["platform"], "stages": status["stages"]}
    jobs = request.app.state.jobs
    if jobs is not None:
        details["video_jobs"] = {"healthy": jobs.fault is None, "error": jobs.fault}
        is_healthy = is_healthy and jobs.fault is None
    state = _wakefulness(service) if is_healthy else "down"
    if service.draining.is_set():
        state = "draining"
    shown = details if has_key(request, service.settings) else {}
    passes = state in ("ok", "partly_asleep") or (state == "asleep" and not ready)
    return JsonResponse({"status": state, **shown}, 200 if passes else 503)


@router.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    """Gives the metrics in Prometheus's text format."""
    text = await asyncio.to_thread(generate_latest, service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _wakefulness(service: Service) -> str:
    if is_awake(service.pipeline.pools.values()):
        return "ok"
    routes = (route for model in service.models.values() for route in model.routes.values())
    return "partly_asleep" if any(map(is_awake, routes)) else "asleep"


def _describe_model(service: Service, name: str) -> dict[str, Any]:
    routes = service.model(name).routes
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "omni",
        "abilities": list(routes),
        "asleep": not all(map(is_awake, routes.values())),
    }
