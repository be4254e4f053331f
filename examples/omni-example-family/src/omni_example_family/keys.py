"""The key that Swirl adds to deploy files. `omni plan` reads this file, so it imports no torch."""

from pydantic import BaseModel, Field


class PaintKeys(BaseModel):
    """Sets how carefully a `paint` stage paints."""

    supersampling: int = Field(
        default=1, ge=1, le=4, description="Points computed along each side of a pixel"
    )
