"""The routes of the Responses API."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NoReturn

from fastapi import APIRouter, Depends, Query, Request, Response

from omni_core.server.abilities import Route
from omni_core.server.errors import ApiError
from omni_core.server.messages import ChatInput, ChatMessage, read_chat
from omni_core.server.prompt_tokens import read_prompt, require_tokenizer
from omni_core.server.replies import EventStreamResponse, JsonResponse
from omni_core.server.responses.answer import ResponseAnswer
from omni_core.server.responses.body import USE_PREVIOUS_RESPONSE, ResponseRequest
from omni_core.server.responses.items import ItemReference, chat_messages, read_item
from omni_core.server.responses.store import (
    ResponseIds,
    ResponseStore,
    StoredItem,
    StoredResponse,
    check_conversation_size,
)
from omni_core.server.responses.truncation import truncated
from omni_core.server.service import Served, Service, keep_awake_for_request, needs
from omni_core.server.text_bodies import vet_text_options

router = APIRouter(dependencies=[needs("chat")])

MAX_PAGE = 100


async def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store


Store = Annotated[ResponseStore, Depends(_store)]


@router.post("/v1/responses")
async def create_response(service: Served, store: Store, body: ResponseRequest) -> Response:
    """Answers a conversation with text, reasoning and function calls."""
    route = service.route("chat", body.model)
    ids = ResponseIds()
    items = _conversation(store, body, ids)
    chat, options = await _read_request(service, route, body, items)
    stream = await service.prepare(
        route, chat.prompt, input=chat.picture, seed=body.seed, options=options
    )

    async def keep(response: dict[str, Any]) -> bool:
        return store.keep(ids.response, await asyncio.to_thread(StoredResponse.of, response, items))

    fields = {"model": service.model(body.model, "chat").name, **body.echoed_fields()}
    answer = ResponseAnswer(stream, ids, fields, chat.notices, keep)
    if body.stream:
        return EventStreamResponse(answer.events(), are_named=True)
    return JsonResponse(await answer.response())


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(service: Served, store: Store, body: ResponseRequest) -> Response:
    """Counts the tokens that a request for a response would give the model."""
    route = service.route("chat", body.model)[:1]
    require_tokenizer(route, "/v1/responses/input_tokens")
    items = _conversation(store, body, ResponseIds())
    chat, options = await _read_request(service, route, body, items)
    read = await read_prompt(service, route, chat.prompt, options)
    return JsonResponse({"object": "response.input_tokens", "input_tokens": len(read.tokens)})


@router.get("/v1/responses/{response_id}")
async def retrieve_response(store: Store, response_id: str, stream: bool = False) -> Response:
    """Returns a stored response."""
    if stream:
        message = "A stored response cannot be streamed again. Leave `stream` out."
        raise ApiError(message, code="unsupported_parameter", param="stream")
    return Response(store.get(response_id).json, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(store: Store, response_id: str) -> Response:
    """Forgets a stored response. Those that went on from it keep their copies of its items."""
    store.delete(response_id)
    return JsonResponse({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    store: Store,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Returns a page of the items that a stored response answered."""
    items = list(store.get(response_id).input_items)
    if order == "desc":
        items.reverse()
    if after is not None:
        item_ids = [item.id for item in items]
        if after not in item_ids:
            raise ApiError("`after` must be the id of one of these items.", param="after")
        items = items[item_ids.index(after) + 1 :]
    page = items[:limit]
    return JsonResponse(
        {
            "object": "list",
            "data": [item.record() for item in page],
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
            "has_more": len(items) > limit,
        }
    )


@router.post("/v1/responses/{response_id}/cancel", include_in_schema=False, response_model=None)
async def cancel_response() -> NoReturn:
    """Refuses, since only a background response can be cancelled."""
    message = "This server has no background responses. To stop a response, close its connection."
    raise ApiError(message, code="unsupported_route")


@router.post("/v1/responses/compact", include_in_schema=False, response_model=None)
async def compact_conversation() -> NoReturn:
    """Refuses, and names what there is in its place."""
    message = 'This server does not compact conversations. Use `truncation: "auto"`.'
    raise ApiError(message, code="unsupported_route")


@router.api_route(
    "/v1/conversations{rest:path}",
    methods=["GET", "POST", "DELETE"],
    include_in_schema=False,
    response_model=None,
)
async def use_conversation() -> NoReturn:
    """Refuses, and names what there is in its place."""
    message = f"This server keeps no conversations. {USE_PREVIOUS_RESPONSE}"
    raise ApiError(message, code="unsupported_route")


def _conversation(
    store: ResponseStore, body: ResponseRequest, ids: ResponseIds
) -> list[StoredItem]:
    """Returns all of the items to answer: the previous response's, and then the request's own."""
    items = []
    if body.previous_response_id is not None:
        items = store.get(body.previous_response_id, "previous_response_id").items()
    for item in body.input_items():
        if isinstance(item, ItemReference):
            items.append(store.item(item.id))
        else:
            items.append(StoredItem.of(item, ids.next_item(item.type)))
    check_conversation_size(items)
    if len({item.id for item in items}) < len(items):
        message = "An item_reference names an item that the conversation has already. Drop it."
        raise ApiError(message, param="input")
    return items


async def _read_request(
    service: Service, route: Route, body: ResponseRequest, items: Sequence[StoredItem]
) -> tuple[ChatInput, dict[str, Any]]:
    """Returns the chat to answer, and all of the request's options for the stages."""
    keep_awake_for_request(route)  # Truncation runs the stage before the answer does.
    options = await vet_text_options(service, route, body, body.options())
    messages = await asyncio.to_thread(_messages, body.instructions, items)
    chat = await read_chat(service, route, messages, language=None)
    if body.truncation == "auto":
        chat = await truncated(service, route, chat, options)
    return chat, options | chat.options()


def _messages(instructions: str | None, items: Sequence[StoredItem]) -> list[ChatMessage]:
    return chat_messages(instructions, [read_item(item.record()) for item in items])
