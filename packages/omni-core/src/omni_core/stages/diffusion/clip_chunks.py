"""Lets CLIP read a long prompt in chunks, for denoisers that attend to any number of tokens."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any

import torch

from omni_core.internals.torch_modules import unwrapped
from omni_core.stages.diffusion.overrides import overriding
from omni_core.stages.diffusion.prompts import texts_of, tokenizers_of, too_long
from omni_core.stages.diffusion.signature import denoiser_config

MAX_CHUNKS = 32
"""About how many chunks a prompt may fill. Each one adds to the time and memory of every step."""
_BLANK = " "  # An empty `prompt_2` would be taken for none, and replaced by `prompt`.


def reads_in_chunks(pipeline: Any) -> bool:
    """Returns whether its text encoders are all CLIP, and its denoiser attends to their tokens."""
    encoders = [
        unwrapped(component)
        for name, component in pipeline.components.items()
        if name.startswith("text_encoder") and component is not None
    ]
    if not encoders or not hasattr(pipeline, "encode_prompt"):
        return False
    if not all(type(encoder).__name__.startswith("CLIPText") for encoder in encoders):
        return False
    config = denoiser_config(pipeline)
    return bool(config.get("cross_attention_dim") or config.get("joint_attention_dim"))


def check_chunked_length(pipeline: Any, arguments: Mapping[str, Any]) -> None:
    """Refuses a prompt that would need too many chunks."""
    for name, text in texts_of(arguments):
        for tokenizer in tokenizers_of(pipeline):
            tokens = _token_count(tokenizer, text)
            limit = MAX_CHUNKS * _chunk_capacity(tokenizer)
            if tokens > limit:
                raise too_long(name, tokens, limit)


@contextmanager
def long_prompts_in_chunks(pipeline: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Lets `encode_prompt` take texts of any length, within the block. Short ones are unchanged.

    Lists of prompts are left alone: padding a short prompt to a long one's chunks would change its
    picture. Such a batch fails its check, and then its requests run one by one.
    """
    tokenizers = tokenizers_of(pipeline) if reads_in_chunks(pipeline) else []

    def fits(text: str) -> bool:
        return all(
            _token_count(tokenizer, text) <= _chunk_capacity(tokenizer) for tokenizer in tokenizers
        )

    def can_cut(left: str, right: str) -> bool:
        """A textual inversion's name may have spaces, and is read as other tokens if it is cut."""
        return all(
            _token_ids(tokenizer, left) + _token_ids(tokenizer, right)
            == _token_ids(tokenizer, left + right)
            for tokenizer in tokenizers
        )

    if all(fits(text) for _, text in texts_of(arguments)):
        yield
        return
    check_chunked_length(pipeline, arguments)
    length = min(tokenizer.model_max_length for tokenizer in tokenizers)
    split = partial(_split, fits=fits, can_cut=can_cut)
    encode = partial(_encode_in_chunks, pipeline.encode_prompt, split, length)
    with overriding(pipeline, "encode_prompt", encode):
        yield


def _encode_in_chunks(
    encode: Callable[..., Any],
    split: Callable[[str], list[str]],
    length: int,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Calls the pipeline's `encode_prompt` for each chunk of `length` tokens, and joins them."""
    arguments = inspect.signature(encode).bind(*args, **kwargs).arguments
    chunks_by_name = {
        name: split(text) for name, text in arguments.items() if _is_prompt(name, text)
    }
    # Guidance runs both prompts in one batch, so the shorter is padded with blank chunks.
    rounds = list(zip_longest(*chunks_by_name.values(), fillvalue=_BLANK)) or [()]
    results = []
    for texts in rounds:
        chunk_arguments = dict(zip(chunks_by_name, texts, strict=True))
        results.append(encode(**arguments | chunk_arguments))
    return tuple(_join(outputs, length) for outputs in zip(*results, strict=True))


def _is_prompt(name: str, value: object) -> bool:
    return "prompt" in name and isinstance(value, str) and value != ""


def _join(outputs: tuple[Any, ...], length: int) -> Any:
    """Puts the chunks' token embeddings end to end. A pooled embedding is the first chunk's."""
    first = outputs[0]
    has_tokens = torch.is_tensor(first) and first.ndim == 3 and first.shape[1] >= length
    return torch.cat(outputs, dim=1) if has_tokens else first


def _split(
    text: str, fits: Callable[[str], bool], can_cut: Callable[[str, str], bool]
) -> list[str]:
    """Returns the fewest pieces that each fit, cut between words wherever there are spaces."""
    chunks = []
    rest = " ".join(text.split())
    while not fits(rest):
        end = _longest_fit(rest, fits)
        space = rest.rfind(" ", 0, end + 1)
        if space > 0:
            end = space
        while (space := rest.rfind(" ", 0, end)) > 0 and not can_cut(rest[:end], rest[end:]):
            end = space
        chunks.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*chunks, rest or _BLANK]


def _longest_fit(text: str, fits: Callable[[str], bool]) -> int:
    """Returns how many of the text's first characters fit, and at least one."""
    first_too_long = bisect_left(range(len(text)), True, key=lambda end: not fits(text[:end]))
    return max(first_too_long - 1, 1)


def _token_count(tokenizer: Any, text: str) -> int:
    return len(_token_ids(tokenizer, text))


def _token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _chunk_capacity(tokenizer: Any) -> int:
    """Returns how many tokens of text one chunk holds, between its start and end tokens."""
    return int(tokenizer.model_max_length - tokenizer.num_special_tokens_to_add())
