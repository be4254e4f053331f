"""Infers how a diffusers pipeline behaves, by searching its source text.

There is one function for each decision, and each takes the pipeline's class. A family can
override a decision with the `PipelineTraits` field of the same name.
"""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, TypeVar

from omni_core.internals.pipeline_calls import calls_of, whole_call
from omni_core.internals.pipeline_traits import declared_traits
from omni_core.internals.syntax import parse_method

_Answer = TypeVar("_Answer")

_DEFAULT_SIZE = re.compile(r"^ +(width|height|num_frames) = (?:\1 or )?(\d+)$", re.MULTILINE)


def _overridable(search: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """Makes the `PipelineTraits` field that has the function's name win over the function."""

    @wraps(search)
    def decide(pipeline_class: type) -> _Answer:
        declared: _Answer | None = getattr(declared_traits(pipeline_class), search.__name__)
        return search(pipeline_class) if declared is None else declared

    return decide


@lru_cache(256)
def _source(pipeline_class: type, method: str = "__call__") -> str:
    """Returns a method's source text, which is empty if it is absent or cannot be read.

    A `__call__` that passes its keywords on is followed by those that it passes them to.
    """
    if method == "__call__":
        return "".join(map(_text_of, calls_of(pipeline_class)))
    return _text_of(getattr(pipeline_class, method, None))


def _text_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


@_overridable
def default_sizes(pipeline_class: type) -> Mapping[str, int]:
    """Returns the `width`, `height` and `num_frames` that it puts in place of None."""
    return {name: int(number) for name, number in _DEFAULT_SIZE.findall(_source(pipeline_class))}


@_overridable
def has_default_size(pipeline_class: type) -> bool:
    """Returns whether it chooses a size when none is given. The others follow their picture."""
    height = inspect.signature(whole_call(pipeline_class)).parameters.get("height")
    if height is None:
        return False
    if height.default is not None:
        return True
    return bool(re.search(r"height = (height or|calculated_height)", _source(pipeline_class)))


@_overridable
def trained_sizes(pipeline_class: type) -> Sequence[tuple[int, int]]:
    """Returns the only sizes at which it reads a picture, if its module lists any."""
    module = sys.modules[pipeline_class.__call__.__module__]
    return getattr(module, "PREFERRED_KONTEXT_RESOLUTIONS", ())


@_overridable
def combines_pictures(pipeline_class: type) -> bool:
    """Returns whether a list of pictures goes into each sample. Most take a list as a batch."""
    return bool(re.search("condition_images|vae_images|references = ", _source(pipeline_class)))


@_overridable
def stretches_input(pipeline_class: type) -> bool:
    """Returns whether it resizes its picture to the result's size, or rounds its sides down."""
    resizing = r"preprocess\(\s*image(\s*\)|,\s*(height=)?height,)"
    return bool(re.search(resizing, _source(pipeline_class)))


@_overridable
def swaps_sides(pipeline_class: type) -> bool:
    """Returns whether it resizes its picture to `height` by `width`, the wrong way round."""
    return bool(re.search(r"preprocess\(\w+, width, height\)", _source(pipeline_class)))


@_overridable
def masks_first_frame(pipeline_class: type) -> bool:
    """Returns whether an image-to-video pipeline holds its first frame still with a mask."""
    return "conditioning_mask" in _source(pipeline_class)


@_overridable
def max_sequence_length(pipeline_class: type) -> int | None:
    """Returns the largest `max_sequence_length` that it accepts, if it has such a limit."""
    match = re.search(r"max_sequence_length > (\d+)", _source(pipeline_class, "check_inputs"))
    return int(match[1]) if match else None


@_overridable
def slices_embeddings(pipeline_class: type) -> bool:
    """Returns whether it cuts a prompt's embeddings after encoding, where no tokenizer sees it."""
    return "[:, :max_sequence_length]" in _source(pipeline_class, "encode_prompt")


@_overridable
def slices_multi_image_embeddings(pipeline_class: type) -> bool:
    """Returns whether it cuts the embeddings of a prompt that comes with several pictures."""
    return "[:, -max_sequence_length:" in _source(pipeline_class, "encode_prompt_multiple_images")


@_overridable
def slices_token_ids(pipeline_class: type) -> bool:
    """Returns whether it cuts a prompt's token ids itself, after its tokenizer returns them."""
    return "[: self.tokenizer_max_length]" in _source(pipeline_class, "_encode_prompt")


@_overridable
def batches_guidance(pipeline_class: type) -> bool:
    """Returns whether it doubles its latents, to run both passes of guidance as one batch."""
    return bool(re.search(r"cat\(\[\w+\] \* 2", _source(pipeline_class)))


@_overridable
def uses_true_cfg_scale(pipeline_class: type) -> bool:
    """Returns whether it scales its guidance by `true_cfg_scale`."""
    return "true_cfg_scale * " in _source(pipeline_class)


@_overridable
def scheduler_calls(pipeline_class: type) -> Mapping[str, Collection[str]]:
    """Returns the methods that it calls on `self.scheduler`, with the keywords that it passes."""
    try:
        tree = parse_method(_source(pipeline_class))
    except SyntaxError:
        return {}
    calls: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Call):
            continue
        receiver, _, method = ast.unparse(node.func).rpartition(".")
        if receiver == "self.scheduler":
            keywords = [keyword.arg for keyword in node.keywords if keyword.arg]
            calls.setdefault(method, set()).update(keywords)
    return calls


@_overridable
def decodes_whole_video(pipeline_class: type) -> bool:
    """Returns whether it calls `vae.decode(latents).sample`, which needs all frames at once."""
    return bool(re.search(r"vae\.decode\(\w+\)\.sample", _source(pipeline_class)))


@_overridable
def supports_bfloat16(pipeline_class: type) -> bool:
    """Returns False if it hands its last tensor straight to numpy, which has no bfloat16."""
    source = _source(pipeline_class)
    return ".numpy()" not in source or ".float()" in source


def tokenized_pieces(pipeline_class: type, prompt: str) -> list[str]:
    """Returns the pieces that a pipeline which slices token ids tokenizes one by one.

    LongCat-Image tokenizes a prompt's quotations letter by letter. Others take the prompt whole.
    """
    encode: Any = getattr(pipeline_class, "_encode_prompt", pipeline_class)
    split_quotation = getattr(sys.modules[encode.__module__], "split_quotation", None)
    if split_quotation is None:
        return [prompt]
    pieces: list[str] = []
    for text, is_quotation in split_quotation(prompt):
        pieces += list(text) if is_quotation else [text]
    return pieces
