"""The record by which a family states what a diffusers pipeline's signature does not say."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omni_core.internals.media_traits import MediaTraits
from omni_core.plugin.families import family_table

_Values = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class PipelineTraits:
    """PipelineTraits describe how a pipeline behaves, where its signature does not show it.

    Every field is optional. One that is set wins over what omni would infer by searching the
    pipeline's source text. A family's `pipeline_traits` table maps a regular expression, which
    must match the whole name of a pipeline class, to one of these records:

        PIPELINE_TRAITS = {"Acme.*Pipeline": PipelineTraits(combines_pictures=True)}
    """

    # Loading
    loads_as: str | None = None
    """The diffusers class that loads it, if published checkpoints name one that diffusers lacks."""
    needed_extras: Callable[[Mapping[str, Any]], Mapping[str, str]] | None = None
    """Given its model_index.json, returns the modules that it needs, with omni-core's extras."""

    # Calling
    default_options: Callable[[_Values, _Values], _Values] | None = None
    """Given its denoiser's configuration and a request's options, returns the defaults that replace
    its own. This is for a class that serves several models, whose makers' defaults differ."""
    call: Callable[[Any, dict[str, Any]], Any] | None = None
    """Given the pipeline and its arguments, returns its output. The stage uses this in place of a
    plain call, and has set the pipeline's `progress_bar` by then."""
    samples_without_generator: bool | None = None
    """Whether some of its randomness ignores `generator`. Its samples then cannot share a call."""

    # Memory
    chunk_frames: int | None = None
    """How many frames it makes at a time, if it makes a video in chunks. Memory is planned for one
    chunk, and its `call` must return exactly `num_frames`, which may then be any number."""
    activation_factor: float | None = None
    """How many times the usual estimate its denoiser's activations take."""

    # Sizes
    side_multiple: int | None = None
    """What its sides must be multiples of, beyond what its VAE and its patches need."""
    default_sizes: Mapping[str, int] | None = None
    """The `width`, `height` and `num_frames` that it uses when those arguments are None."""
    has_default_size: bool | None = None
    """Whether it chooses a size when none is given. If not, it follows its input picture."""
    trained_sizes: Sequence[tuple[int, int]] | None = None
    """The only (width, height) pairs at which it reads a picture. Empty if it reads any."""
    made_size: Callable[[Any, _Values], tuple[int, int]] | None = None
    """Given the pipeline and all its arguments, returns the width and height that it will make.
    This is for one that may put another size in place of the one that it is given."""

    # Input pictures
    combines_pictures: bool | None = None
    """Whether a list of pictures conditions every sample. If not, it takes a list as a batch."""
    stretches_input: bool | None = None
    """Whether it resizes its picture to the result's size, or rounds the picture's sides down."""
    reads_transparency: bool | None = None
    """Whether it takes its picture as RGBA. The others get white behind what is transparent."""
    swaps_sides: bool | None = None
    """Whether it resizes its picture to `height` by `width`, the wrong way round."""
    needs_resized_input: bool | None = None
    """Whether it takes a size, and then fails unless its picture already has that size."""
    masks_first_frame: bool | None = None
    """Whether this image-to-video pipeline holds its first frame still with a mask, and so can
    run on the weights of its text-to-video sibling."""
    ignores_input_for_one_frame: bool | None = None
    """Whether it leaves its picture unused when it is asked for a single frame."""

    # Video and sound
    media: MediaTraits | None = None
    """How it takes videos and sounds, and how long its result is."""

    # Prompts
    max_sequence_length: int | None = None
    """The largest `max_sequence_length` that it accepts."""
    slices_embeddings: bool | None = None
    """Whether it cuts a prompt's embeddings to `max_sequence_length` after encoding it."""
    slices_multi_image_embeddings: bool | None = None
    """The same, for a pipeline that keeps its prompt's template under "multiple_images"."""
    slices_token_ids: bool | None = None
    """Whether it cuts a prompt's token ids to its `tokenizer_max_length` after tokenizing it."""

    # Guidance
    guidance_off_scale: int | None = None
    """The `guidance_scale` that turns guidance off. For most pipelines it is 1."""
    batches_guidance: bool | None = None
    """Whether it runs the prompt and the negative prompt through the denoiser as one batch."""
    uses_true_cfg_scale: bool | None = None
    """Whether `true_cfg_scale` sets its guidance, and `guidance_scale` is only an embedding."""

    # Scheduler and decoding
    scheduler_calls: Mapping[str, Collection[str]] | None = None
    """The methods that it calls on its scheduler, each with the keywords that it passes."""
    decodes_whole_video: bool | None = None
    """Whether it calls `vae.decode(latents).sample`, and so needs all the frames at once."""
    supports_bfloat16: bool | None = None
    """Whether it runs in bfloat16. It cannot if it hands its output straight to numpy."""


_NOTHING_DECLARED = PipelineTraits()


def declared_traits(pipeline_class: type) -> PipelineTraits:
    """Returns what the installed families state about a pipeline class."""
    return traits_by_name(pipeline_class.__name__)


def declared_defaults(pipeline_class: type, denoiser_config: _Values, options: _Values) -> _Values:
    """Returns the defaults that a family states for a request, in place of the pipeline's own."""
    default_options = declared_traits(pipeline_class).default_options
    return {} if default_options is None else default_options(denoiser_config, options)


def traits_by_name(class_name: str) -> PipelineTraits:
    """Returns what the installed families state about the pipeline class that has this name.

    All the records that match are merged. Where two disagree, the longer pattern wins.
    """
    table = family_table("pipeline_traits")
    merged = _NOTHING_DECLARED
    for pattern in sorted(table, key=len):
        if re.fullmatch(pattern, class_name):
            fields = vars(table[pattern]).items()
            merged = replace(merged, **{name: value for name, value in fields if value is not None})
    return merged
