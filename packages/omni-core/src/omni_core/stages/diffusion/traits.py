"""What a diffusers pipeline's signature does not say about it."""

import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from omni_core.api import InputError, Notice
from omni_core.planning.work import source_of


def combines_pictures(pipeline: Any) -> bool:
    """Whether a list of pictures goes into each sample. Most take a list for a batch."""
    return "condition_images" in source_of(pipeline.__class__)


def first_frame_class(pipeline: Any) -> Any:
    """Its image-to-video sibling's, if that runs on the same weights, or else None.

    Those hold the first frame still with a mask. The others need a denoiser with more inputs.
    """
    import diffusers

    name = type(pipeline).__name__.replace("Pipeline", "ImageToVideoPipeline")
    kind, config = getattr(diffusers, name, None), pipeline.config
    shares = kind and (config.get("expand_timesteps") or "conditioning_mask" in source_of(kind))
    return kind if shares else None


def from_first_frame(pipeline: Any) -> Any:
    """That sibling. `from_pipe` would cast the weights, which the two share."""
    kind, known = first_frame_class(pipeline), {**pipeline.config, **pipeline.components}
    return kind(**{own: known[own] for own in inspect.signature(kind).parameters if own in known})


def leaves_its_input_unresized(pipeline: Any) -> bool:
    """These take a size, and then fail unless their input already has it."""
    return type(pipeline).__name__ in ("ZImageImg2ImgPipeline", "ZImageInpaintPipeline")


def stretches_its_input(pipeline: Any) -> bool:
    """Whether it resizes its picture to the result's size, or rounds the picture's sides down."""
    to_size = r"preprocess\(\s*image(\s*\)|,\s*(height=)?height,)"
    return bool(re.search(to_size, source_of(pipeline.__class__)))


def has_default_size(pipeline: Any) -> bool:
    """Whether it makes a size of its own when none is given. The others follow their picture."""
    height = inspect.signature(pipeline.__call__).parameters.get("height")
    if height is None:
        return False
    fills_it_in = re.search(
        r"height = (height or|calculated_height)", source_of(pipeline.__class__)
    )
    return height.default is not None or bool(fills_it_in)


def trained_sizes(pipeline: Any) -> list[tuple[int, int]]:
    """The only sizes at which it reads a picture. Empty if it takes any."""
    config = getattr(getattr(pipeline, "transformer", None), "config", {})
    if config.get("use_learned_positional_embeddings") and config.get("sample_width"):
        scale = pipeline.vae_scale_factor_spatial
        return [(config["sample_width"] * scale, config["sample_height"] * scale)]
    module = sys.modules[pipeline.__call__.__module__]
    return list(getattr(module, "PREFERRED_KONTEXT_RESOLUTIONS", ()))


def longest_sequence(pipeline: Any) -> int | None:
    """The largest `max_sequence_length` that it accepts, if it has such a limit."""
    checks = _method_source(pipeline.__class__, "check_inputs")
    match = re.search(r"max_sequence_length > (\d+)", checks)
    return int(match[1]) if match else None


def template_before_slice(pipeline: Any, text: str) -> int | None:
    """The tokens of the template around `text`, if its embeddings are cut to `max_sequence_length`.

    Qwen-Image and JoyImage do that after their encoder has run, where no tokenizer sees it.
    """
    kind = pipeline.__class__
    template: Any = getattr(pipeline, "prompt_template_encode", None)
    tokens: Any = getattr(pipeline, "prompt_template_encode_start_idx", None)
    if "[:, -max_sequence_length:" in _method_source(kind, "encode_prompt_multiple_images"):
        template, tokens = template["multiple_images"], tokens["multiple_images"]
    elif "[:, :max_sequence_length]" not in _method_source(kind, "encode_prompt"):
        return None
    is_prompt = isinstance(template, str) and text.startswith(template.partition("{}")[0])
    return tokens if is_prompt and isinstance(tokens, int) else None


def tokens_before_slice(pipeline: Any, text: str) -> int | None:
    """The text's tokens, if it cuts their ids to `tokenizer_max_length` by itself.

    LongCat-Image does, after tokenizing the text in pieces and its quotations letter by letter.
    """
    kind = pipeline.__class__
    if "[: self.tokenizer_max_length]" not in _method_source(kind, "_encode_prompt"):
        return None
    split_quotation = sys.modules[kind._encode_prompt.__module__].split_quotation
    pieces: list[str] = []
    for part, is_quotation in split_quotation(text):
        pieces += list(part) if is_quotation else [part]
    return sum(map(len, pipeline.tokenizer(pieces, add_special_tokens=False).input_ids))


@lru_cache(64)
def _method_source(pipeline_class: type, name: str) -> str:
    with suppress(AttributeError, OSError, TypeError):
        return inspect.getsource(getattr(pipeline_class, name))
    return ""


def guides_above(pipeline: Any) -> int:
    """The scale that turns guidance off. Z-Image counts from 0."""
    return 0 if type(pipeline).__name__.startswith("ZImage") else 1


def without_karras(scheduler: Any) -> Any:
    """Karras sigmas, which Cosmos3 is published with, would silently win over a flow shift."""
    config = getattr(scheduler, "config", {})
    if config.get("use_karras_sigmas") and config.get("use_flow_sigmas"):
        return type(scheduler).from_config(config, use_karras_sigmas=False)
    return scheduler


def ignored_options(pipeline: Any, arguments: Mapping[str, Any]) -> list[Notice]:
    """Not a refusal: scripts pass one scale to every model, and the result is the model's own."""
    config = getattr(getattr(pipeline, "transformer", None), "config", {})
    is_plain = config.get("guidance_embeds") is False
    is_plain &= "true_cfg_scale * " in source_of(pipeline.__class__)
    messages = []
    if is_plain and arguments.get("guidance_scale", 0) > 1:
        messages.append("This model ignores `guidance_scale`. Use `true_cfg_scale` instead.")
    if arguments.get("true_cfg_scale", 0) > 1 and _lacks_negative(pipeline, arguments):
        messages.append("`true_cfg_scale` has no effect without a `negative_prompt`. Give one.")
    return [Notice(code="ignored_option", message=message) for message in messages]


def _lacks_negative(pipeline: Any, arguments: Mapping[str, Any]) -> bool:
    parameters = inspect.signature(pipeline.__call__).parameters.items()
    own = [arguments.get(n, p.default) for n, p in parameters if n.startswith("negative_prompt")]
    return bool(own) and all(value is None for value in own)


def check_ignored(pipeline: Any, arguments: Mapping[str, Any]) -> None:
    """Refuses what these pipelines accept and then leave unused."""
    is_still = arguments.get("num_frames") == 1
    if is_still and "image" in arguments and type(pipeline).__name__.startswith("Cosmos3"):
        raise InputError("This model ignores its input for one frame. Ask for more frames.")
    if "last_image" in arguments and pipeline.config.get("expand_timesteps"):
        raise InputError("This model takes only a first frame. Leave `last_image` out.")
