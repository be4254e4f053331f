"""Decides what the files that clients get may tell of how they were made."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from omni_core.api import Audio, Chunk, Picture, Video
from omni_core.media.metadata import ProvenanceLevel

ProvenanceField = Annotated[
    ProvenanceLevel | None,
    Field(description="What a file says of how it was made. `settings` leaves out the prompts."),
]


def for_client(chunk: Chunk, served_name: str | None, sent: Mapping[str, object]) -> Chunk:
    """Returns a chunk whose provenance has none of the operator's adapters, parts or prompts.

    `sent` has the client's own prompt and options. An earlier stage may have rewritten that prompt.
    """
    if not isinstance(chunk, Picture | Video | Audio) or chunk.provenance is None:
        return chunk
    record = chunk.provenance
    public = replace(
        record,
        model=served_name or record.model,
        loras=record.loras if "lora" in sent else (),
        components={},
        prompts={name: text for name in record.prompts if isinstance(text := sent.get(name), str)},
    )
    return replace(chunk, provenance=public)
