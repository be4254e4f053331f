"""Serves a robot's next actions, from what it sees and what it is told."""

import time
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from omni_core.options.action import MAX_CAMERAS, ActionOptions
from omni_core.options.request import RequestOptions
from omni_core.server import inputs
from omni_core.server.bodies import Body, option_field
from omni_core.server.client_options import vet_options
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served, needs

router = APIRouter(dependencies=[needs("actions")])


class ActionsRequest(Body):
    """An ActionsRequest has an instruction, a picture from each camera and the robot's state."""

    instruction: Annotated[str, Field(max_length=4096)]
    images: Annotated[list[str], Field(min_length=1, max_length=MAX_CAMERAS)]
    state: Annotated[list[float], Field(max_length=1024)]
    n: int | None = option_field(RequestOptions, "n")
    num_inference_steps: int | None = option_field(ActionOptions, "num_inference_steps")


@router.post("/v1/actions")
async def create_actions(service: Served, body: ActionsRequest) -> Response:
    """Plans a robot's next actions."""
    route = service.route("actions", body.model)
    n = body.n or 1
    service.check_limit("max_n", n, "n")
    options = await vet_options(service, route, body.options() | {"state": body.state})
    pictures = [
        await inputs.picture(service, source, f"images.{index}")
        for index, source in enumerate(body.images)
    ]
    stream = await service.prepare(
        route, body.instruction, input=pictures, n=n, seed=body.seed, options=options
    )
    result = await stream.result()
    plans = [{"index": i, "actions": plan.tolist()} for i, plan in enumerate(result.actions)]
    model = service.model(body.model, "actions").name
    return JsonResponse(
        {"created": int(time.time()), "model": model, "seed": stream.seed, "data": plans}
    )
