"""Answers the questions about a loaded diffusers pipeline that its signature leaves open.

The answers come from its configuration, from its family's `PipelineTraits`, and failing those
from its source text.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from omni_core.api import InputError, Notice
from omni_core.internals import pipeline_source
from omni_core.internals.pipeline_traits import declared_traits
from omni_core.stages.diffusion.signature import parameters_of


def combines_pictures(pipeline: Any) -> bool:
    """Returns whether a list of pictures goes into each sample. Most take a list as a batch."""
    return pipeline_source.combines_pictures(pipeline.__class__)


def first_frame_class(pipeline: Any) -> Any:
    """Returns the class of its image-to-video sibling, if that can run on the same weights.

    It can if it conditions on the first frame by masking it. Any other sibling needs a denoiser
    with more input channels, and then this returns None.
    """
    import diffusers

    name = type(pipeline).__name__.replace("Pipeline", "ImageToVideoPipeline")
    sibling_class = getattr(diffusers, name, None)
    if sibling_class is None:
        return None
    if pipeline.config.get("expand_timesteps") or pipeline_source.masks_first_frame(sibling_class):
        return sibling_class
    return None


def from_first_frame(pipeline: Any) -> Any:
    """Builds its image-to-video sibling."""
    return on_same_weights(pipeline, first_frame_class(pipeline))


def on_same_weights(pipeline: Any, sibling_class: type) -> Any:
    """Builds another class from its parts. `from_pipe` would cast the weights that they share."""
    available = {**pipeline.config, **pipeline.components}
    parameters = inspect.signature(sibling_class).parameters
    return sibling_class(**{name: available[name] for name in parameters if name in available})


def trained_sizes(pipeline: Any) -> list[tuple[int, int]]:
    """Returns the only sizes at which it reads a picture. The list is empty if it reads any."""
    config = _transformer_config(pipeline)
    has_one_size = config.get("use_learned_positional_embeddings") and config.get("sample_width")
    if has_one_size and declared_traits(pipeline.__class__).trained_sizes is None:
        scale = pipeline.vae_scale_factor_spatial
        return [(config["sample_width"] * scale, config["sample_height"] * scale)]
    return list(pipeline_source.trained_sizes(pipeline.__class__))


def template_tokens_before_slice(pipeline: Any, text: str) -> int | None:
    """Returns how many tokens of `text` are template, if its embeddings will be cut.

    Some pipelines drop the template's embeddings and cut the rest to `max_sequence_length` after
    their encoder has run, where no tokenizer sees it. For all others this returns None.
    """
    template: Any = getattr(pipeline, "prompt_template_encode", None)
    tokens: Any = getattr(pipeline, "prompt_template_encode_start_idx", None)
    if pipeline_source.slices_multi_image_embeddings(pipeline.__class__):
        template = template["multiple_images"]
        tokens = tokens["multiple_images"]
    elif not pipeline_source.slices_embeddings(pipeline.__class__):
        return None
    if template is None and declared_traits(pipeline.__class__).slices_embeddings:
        return 0  # Its family says that it slices, and it has no template.
    is_prompt = isinstance(template, str) and text.startswith(template.partition("{}")[0])
    return tokens if is_prompt and isinstance(tokens, int) else None


def tokens_before_slice(pipeline: Any, text: str) -> int | None:
    """Returns the text's length in tokens, if it cuts their ids to `tokenizer_max_length`."""
    if not pipeline_source.slices_token_ids(pipeline.__class__):
        return None
    pieces = pipeline_source.tokenized_pieces(pipeline.__class__, text)
    return sum(len(ids) for ids in pipeline.tokenizer(pieces, add_special_tokens=False).input_ids)


def guidance_off_scale(pipeline: Any) -> int:
    """Returns the `guidance_scale` that turns guidance off. Any higher one turns it on."""
    declared = declared_traits(pipeline.__class__).guidance_off_scale
    return 1 if declared is None else declared


def without_karras(scheduler: Any) -> Any:
    """Returns the scheduler without Karras sigmas, which would silently win over a flow shift."""
    config = getattr(scheduler, "config", {})
    if config.get("use_karras_sigmas") and config.get("use_flow_sigmas"):
        return type(scheduler).from_config(config, use_karras_sigmas=False)
    return scheduler


def ignored_options(pipeline: Any, arguments: Mapping[str, Any]) -> list[Notice]:
    """Returns a notice for each guidance option that will have no effect.

    They are not refused, because scripts pass one scale to every model, and the result is what
    the model itself would give.
    """
    messages = []
    if arguments.get("guidance_scale", 0) > 1 and _ignores_guidance_scale(pipeline):
        messages.append("This model ignores `guidance_scale`. Use `true_cfg_scale` instead.")
    if arguments.get("true_cfg_scale", 0) > 1 and _lacks_negative_prompt(pipeline, arguments):
        messages.append("`true_cfg_scale` has no effect without a `negative_prompt`. Give one.")
    return [Notice(code="ignored_option", message=message) for message in messages]


def check_ignored(pipeline: Any, arguments: Mapping[str, Any]) -> None:
    """Refuses an input picture that the pipeline would accept and then leave unused."""
    is_still_from_picture = arguments.get("num_frames") == 1 and "image" in arguments
    if is_still_from_picture and declared_traits(pipeline.__class__).ignores_input_for_one_frame:
        raise InputError("This model ignores its input for one frame. Ask for more frames.")
    if "image" in arguments and "video" in arguments:
        raise InputError("This model starts from a picture or from a video. Give only one.")
    if "last_image" in arguments and pipeline.config.get("expand_timesteps"):
        raise InputError("This model takes only a first frame. Leave `last_image` out.")


def _transformer_config(pipeline: Any) -> Any:
    return getattr(getattr(pipeline, "transformer", None), "config", {})


def _ignores_guidance_scale(pipeline: Any) -> bool:
    lacks_embedding = _transformer_config(pipeline).get("guidance_embeds") is False
    return lacks_embedding and pipeline_source.uses_true_cfg_scale(pipeline.__class__)


def _lacks_negative_prompt(pipeline: Any, arguments: Mapping[str, Any]) -> bool:
    """Returns whether it has arguments for a negative prompt, and all of them are None."""
    values = [
        arguments.get(name, parameter.default)
        for name, parameter in parameters_of(pipeline).items()
        if name.startswith("negative_prompt")
    ]
    return bool(values) and all(value is None for value in values)
