"""Serves OpenAI's embeddings."""

import asyncio
from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field, field_validator

from omni_core.api import Chunk, Embedding, InputError, Notice
from omni_core.options.embed import EmbedOptions
from omni_core.options.model import MAX_TEXT_LENGTH
from omni_core.server.bodies import Body, option_field
from omni_core.server.client_options import vet_options
from omni_core.server.errors import ApiError
from omni_core.server.notices import notices_field
from omni_core.server.replies import dumps
from omni_core.server.service import Served, needs

MAX_INPUTS = 2048
MAX_CHARACTERS = 4_000_000
"""The most characters in all of a request's inputs."""
_VECTORS_ON_THE_LOOP = 8
"""More than this are written on a thread, so that other requests go on meanwhile."""

router = APIRouter(dependencies=[needs("embeddings")])

_Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]


class EmbeddingsRequest(Body):
    """An EmbeddingsRequest asks for the vector of one text, or of each of several."""

    input: _Text | Annotated[list[_Text], Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = option_field(EmbedOptions, "dimensions")
    prompt_name: str | None = option_field(EmbedOptions, "prompt_name")
    truncate: bool | None = option_field(EmbedOptions, "truncate")

    @field_validator("input", mode="before")
    @classmethod
    def _check_list(cls, value: object) -> object:
        if not isinstance(value, list):
            return value
        if any(type(item) in (int, list) for item in value):
            raise InputError(
                "`input` holds token ids, which may be another tokenizer's and would then give "
                "wrong vectors. Send text. In LangChain, set `check_embedding_ctx_length=False`."
            )
        if not 1 <= len(value) <= MAX_INPUTS:
            raise InputError(f"`input` has {len(value)} texts. Send from 1 to {MAX_INPUTS}.")
        return value


@router.post("/v1/embeddings")
async def create_embeddings(service: Served, body: EmbeddingsRequest) -> Response:
    """Turns texts into vectors."""
    route = service.route("embeddings", body.model)
    texts = [body.input] if isinstance(body.input, str) else body.input
    if (characters := sum(map(len, texts))) > MAX_CHARACTERS:
        message = f"`input` has {characters} characters. Send up to {MAX_CHARACTERS} at a time."
        raise ApiError(message, code="limit_exceeded", param="input")
    options = body.options()
    if "texts" in options:
        raise ApiError("`texts` is called `input` here. Give only that.", param="texts")
    options = await vet_options(service, route, options)
    with await service.prepare(route, options=options | {"texts": texts}) as stream:
        chunks = [chunk async for chunk in stream]

    model = service.model(body.model, "embeddings").name
    if len(texts) <= _VECTORS_ON_THE_LOOP:
        content = _reply(chunks, body.encoding_format, model)
    else:
        content = await asyncio.to_thread(_reply, chunks, body.encoding_format, model)
    return Response(content, media_type="application/json")


def _reply(chunks: Sequence[Chunk], encoding_format: str | None, model: str) -> bytes:
    """Returns the JSON. Each vector is written apart, since one long call would hold the GIL."""
    embeddings = [chunk for chunk in chunks if isinstance(chunk, Embedding)]
    entries = []
    for embedding in sorted(embeddings, key=lambda embedding: embedding.sample):
        vector: Any
        if encoding_format == "base64":
            vector = b64encode(embedding.vector.astype("<f4").tobytes()).decode()
        else:
            vector = embedding.vector.tolist()
        entry = {"object": "embedding", "index": embedding.sample, "embedding": vector}
        entries.append(dumps(entry))
    tokens = sum(embedding.prompt_tokens for embedding in embeddings)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    notices = notices_field(chunk for chunk in chunks if isinstance(chunk, Notice))
    others = dumps({"object": "list", "model": model, "usage": usage, **notices})
    return f'{{"data":[{",".join(entries)}],{others.removeprefix("{")}'.encode()
