"""A robot's next actions, from what it sees and what it is told."""

import time
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from omni_core.families.pi05.stage import MAX_CAMERAS
from omni_core.server.bodies import Body, Count, Seed
from omni_core.server.inputs import picture
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served, needs

router = APIRouter(dependencies=[needs("actions")])


class ActionsRequest(Body):
    instruction: Annotated[str, Field(max_length=4096)]
    images: Annotated[list[str], Field(min_length=1, max_length=MAX_CAMERAS)]
    state: Annotated[list[float], Field(max_length=1024)]
    n: Count | None = None
    seed: Seed | None = None
    num_inference_steps: Count | None = None


@router.post("/v1/actions")
async def create_actions(service: Served, body: ActionsRequest) -> Response:
    route, n = service.route("actions", body.model), body.n or 1
    service.check_limit("max_n", n, "n")
    service.check_limit("max_steps", body.num_inference_steps or 0, "num_inference_steps")
    options = body.extras() | body.model_dump(include={"state", "num_inference_steps"})
    pictures = [await picture(service, own, f"images.{i}") for i, own in enumerate(body.images)]
    flight = await service.prepare(
        route, body.instruction, input=pictures, n=n, seed=body.seed, options=options
    )
    result = await flight.result()
    data = [{"index": i, "actions": own.tolist()} for i, own in enumerate(result.actions)]
    name = service.model(body.model).name
    head = {"created": int(time.time()), "model": name, "seed": flight.seed}
    return JsonResponse(head | {"data": data})
