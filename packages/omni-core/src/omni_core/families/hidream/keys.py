"""Declares the keys of a deploy file that only HiDream-I1 reads."""

from pydantic import BaseModel, Field

MAKERS_LLAMA = "meta-llama/Meta-Llama-3.1-8B-Instruct"


class HiDreamKeys(BaseModel):
    """HiDreamKeys say where the text encoder that the checkpoint lacks comes from."""

    auxiliary_text_encoder: str | None = Field(
        None,
        min_length=1,
        description="The folder or id of the Llama that is its fourth text encoder. Without it, "
        f"that is the checkpoint's own, or else {MAKERS_LLAMA}",
    )
