"""Has CLIP read a long prompt in chunks, for denoisers that attend to any number of tokens."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from omni_core.stages.diffusion.prompts import texts_of, tokenizers_of, too_long
from omni_core.stages.diffusion.signature import denoiser_config

MAX_CHUNKS = 32
"""About how many a prompt may fill. Each one adds to the time and memory of every step."""
_BLANK = " "  # An empty `prompt_2` would be taken for none, and replaced by `prompt`.


def reads_in_chunks(pipeline: Any) -> bool:
    """Whether CLIP is its only kind of text encoder, and the denoiser attends to its tokens."""
    encoders = [
        getattr(part, "_orig_mod", part)
        for name, part in pipeline.components.items()
        if name.startswith("text_encoder") and part is not None
    ]
    only_clip = encoders and all(type(part).__name__.startswith("CLIPText") for part in encoders)
    config = denoiser_config(pipeline)
    attends = config.get("cross_attention_dim") or config.get("joint_attention_dim")
    return bool(only_clip and attends and hasattr(pipeline, "encode_prompt"))


def check_chunked_length(pipeline: Any, arguments: Mapping[str, Any]) -> None:
    """Refuses a prompt that would need too many chunks."""
    for name, text in texts_of(arguments):
        for tokenizer in tokenizers_of(pipeline):
            tokens, limit = _count(tokenizer, text), MAX_CHUNKS * _room(tokenizer)
            if tokens > limit:
                raise too_long(name, tokens, limit)


@contextmanager
def long_prompts_in_chunks(pipeline: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """While in force, `encode_prompt` takes texts of any length. It changes nothing for short ones.

    Lists of prompts are left alone: padding a short prompt to a long one's chunks would change its
    picture. Such a batch fails its check, and then its requests run one by one.
    """
    tokenizers = tokenizers_of(pipeline) if reads_in_chunks(pipeline) else []

    def fits(text: str) -> bool:
        return all(_count(tokenizer, text) <= _room(tokenizer) for tokenizer in tokenizers)

    if all(fits(text) for _, text in texts_of(arguments)):
        yield
        return
    check_chunked_length(pipeline, arguments)
    length = min(tokenizer.model_max_length for tokenizer in tokenizers)
    pipeline.encode_prompt = partial(_encode_in_chunks, pipeline.encode_prompt, fits, length)
    try:
        yield
    finally:
        del pipeline.encode_prompt


def _encode_in_chunks(
    encode: Callable[..., Any], fits: Callable[[str], bool], length: int, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    """Calls the pipeline's own `encode_prompt` for each chunk, and joins the results."""
    given = inspect.signature(encode).bind(*args, **kwargs).arguments
    chunks = {name: _split(text, fits) for name, text in given.items() if _is_prompt(name, text)}
    results = []
    # Guidance runs both prompts in one batch, so the shorter is padded with blank chunks.
    for index in range(max(map(len, chunks.values()), default=1)):
        texts = {n: parts[index] if index < len(parts) else _BLANK for n, parts in chunks.items()}
        results.append(encode(**given | texts))
    return tuple(_joined(parts, length) for parts in zip(*results, strict=True))


def _is_prompt(name: str, value: object) -> bool:
    return "prompt" in name and isinstance(value, str) and value != ""


def _joined(parts: tuple[Any, ...], length: int) -> Any:
    """Embeddings of tokens are put end to end. A pooled embedding is the first chunk's."""
    first = parts[0]
    has_tokens = torch.is_tensor(first) and first.ndim == 3 and first.shape[1] >= length
    return torch.cat(parts, dim=1) if has_tokens else first


def _split(text: str, fits: Callable[[str], bool]) -> list[str]:
    """The fewest pieces that each fit, cut between words wherever there are spaces."""
    chunks, rest = [], " ".join(text.split())
    while not fits(rest):
        end = _longest_fit(rest, fits)
        if (space := rest.rfind(" ", 0, end + 1)) > 0:
            end = space
        chunks.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*chunks, rest or _BLANK]


def _longest_fit(text: str, fits: Callable[[str], bool]) -> int:
    """How many of the text's first characters fit, and at least one."""
    first_too_long = bisect_left(range(len(text)), True, key=lambda end: not fits(text[:end]))
    return max(first_too_long - 1, 1)


def _count(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _room(tokenizer: Any) -> int:
    """How many tokens of text one chunk holds, between its start and end tokens."""
    return int(tokenizer.model_max_length - tokenizer.num_special_tokens_to_add())
