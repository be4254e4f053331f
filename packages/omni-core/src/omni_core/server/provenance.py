"""The field with which a client says what its files may tell of how they were made."""

from typing import Annotated

from pydantic import Field

from omni_core.media.metadata import ProvenanceLevel

ProvenanceField = Annotated[
    ProvenanceLevel | None,
    Field(description="What a file says of how it was made. `settings` leaves out the prompts."),
]
