"""The options that every request has, and the one that every denoising model shares."""

from omni_core.options.http import Counts
from omni_core.options.model import MAX_TEXT_LENGTH, Options, option

MAX_SAMPLES = 1024
MAX_SEED = 2**63 - 1


class RequestOptions(Options):
    """RequestOptions are the fields of `Request` that a caller sets, whatever the stage."""

    subject = "a request"

    prompt: str | None = option(
        "The text that the model answers, speaks or depicts", max_length=MAX_TEXT_LENGTH
    )
    n: int = option("How many samples to make", Counts("samples"), default=1, ge=1, le=MAX_SAMPLES)
    seed: int | None = option(
        "The seed of the first sample, so that sample i uses the seed plus i",
        default_text="random",
        ge=0,
        le=MAX_SEED,
    )


class DenoisingOptions(Options):
    """DenoisingOptions is the base of the options of any model that denoises in steps."""

    num_inference_steps: int | None = option(
        "How many denoising steps to take",
        Counts("steps"),
        default_text="the model's",
        ge=1,
        le=10_000,
    )
