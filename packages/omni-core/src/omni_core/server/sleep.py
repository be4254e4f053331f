"""Serves the routes that put stages to sleep and wake them, as vLLM-Omni's clients call them."""

import asyncio
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from pydantic import Field

from omni_core.runtime.sleep import DEFAULT_LEVEL, MAX_TIMEOUT, SleepAck
from omni_core.server.access import check_operator
from omni_core.server.bodies import ClosedObject
from omni_core.server.errors import ApiError
from omni_core.server.replies import JsonResponse
from omni_core.server.service import Served, Service

_SKIPPED = {"status": "SKIPPED", "reason": "Target stages are not sleeping."}


async def _check_caller(service: Served, request: Request) -> None:
    check_operator(request, service.settings)


router = APIRouter(dependencies=[Depends(_check_caller)])


class WakeupBody(ClosedObject):
    """A WakeupBody names the stages to wake."""

    stage_ids: list[int] | None = Field(None, description="The stages, or all if it is left out")


class SleepBody(WakeupBody):
    """A SleepBody names the stages to put to sleep, and says how deeply."""

    level: int = Field(
        DEFAULT_LEVEL, description="1 keeps the weights on the host, and 2 frees everything"
    )
    timeout: Annotated[float, Field(ge=0, le=MAX_TIMEOUT)] | None = Field(
        None, description="Seconds for accepted work to end, or --drain-timeout if it is left out"
    )


@router.post("/v1/omni/sleep")
async def sleep(service: Served, body: SleepBody) -> JsonResponse:
    """Lets the stages' work finish, and then frees their devices."""
    _check_enabled(service, body.stage_ids)
    timeout = body.timeout
    if timeout is None:
        timeout = min(service.settings.drain_timeout, MAX_TIMEOUT)
    call = service.pipeline.sleep_control.sleep(body.stage_ids, body.level, timeout)
    return _success(await asyncio.wrap_future(call))


@router.post("/v1/omni/wakeup")
async def wake_up(service: Served, request: Request, body: WakeupBody) -> JsonResponse:
    """Answers once the stages take requests again."""
    _check_enabled(service, body.stage_ids)
    acks = await asyncio.wrap_future(service.pipeline.sleep_control.wake_up(body.stage_ids))
    if jobs := request.app.state.jobs:
        jobs.wake.set()
    return _success(acks) if acks else JsonResponse(_SKIPPED)


def _check_enabled(service: Service, stage_ids: list[int] | None) -> None:
    for pool in service.pipeline.sleep_control.pools_named(stage_ids):
        if not pool.config.values.get("enable_sleep_mode"):
            raise ApiError(
                f"{pool.title} may not be put to sleep. Start the server with --enable-sleep-mode, "
                "or give that stage `enable_sleep_mode: true`.",
                403,
                "sleep_not_enabled",
            )


def _success(acks: list[SleepAck]) -> JsonResponse:
    return JsonResponse({"status": "SUCCESS", "acks": [asdict(ack) for ack in acks]})
