"""Runs a stock causal language model on several sequences at once, with a paged KV cache."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_core.api import InputError, PagedAttention
from omni_core.integrations.patch import ATTRIBUTE, Patch, Routing
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.selection import Choice, Selector

BLOCK = PagedAttention.BLOCK
IMPLEMENTATION = "omni_paged"
_HARMLESS = {"position_ids", "cache_position", "use_cache", "output_attentions", "dropout"}
_MAX_CHOICES = 4096

_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


class Piece(NamedTuple):
    """One sequence's new tokens."""

    tokens: Sequence[int]
    position: int
    blocks: Sequence[int]
    is_last: bool
    """It ends the sequence so far, so its logits are wanted."""


@dataclass
class Step:
    tokens: Tensor
    positions: Tensor
    sequences: Tensor
    blocks: Tensor
    wanted: Tensor
    embeddings: Tensor | None = None
    """In place of the tokens' own. This and the next two are for a `Backbone`."""
    rope: Tensor | None = None
    """[3, 1, tokens]"""
    deepstack: tuple[Tensor, Sequence[Tensor]] | None = None
    """A mask of tokens, and what is added to them after each of the first layers."""

    @classmethod
    def of(cls, pieces: Sequence[Piece], device: torch.device) -> "Step":
        columns = [
            (token, piece.position + offset, number)
            for number, piece in enumerate(pieces)
            for offset, token in enumerate(piece.tokens)
        ]
        table = np.zeros((len(pieces), max(len(piece.blocks) for piece in pieces)), np.int32)
        for row, piece in zip(table, pieces, strict=True):
            row[: len(piece.blocks)] = piece.blocks
        ends = np.cumsum([len(piece.tokens) for piece in pieces]) - 1
        arrays = (*np.array(columns, np.int32).T.copy(), table, ends[[p.is_last for p in pieces]])
        tokens, positions, sequences, blocks, wanted = (
            torch.from_numpy(array).to(device) for array in arrays
        )
        return cls(tokens, positions, sequences, blocks, wanted)


class Decoder:
    """The stock forward, with our function behind transformers' attention interface."""

    def __init__(self, model: Any, selector: Selector, dtype: torch.dtype) -> None:
        _register()
        self.model, self.selector, self.dtype = model, selector, dtype
        self.device = selector.platform.device()
        self.hidden_layer: int | None = getattr(model, "hidden_layer", None)
        self.hidden: Any = None
        """That layer's states in the last step, [tokens, width]."""
        self.caches: list[tuple[Tensor, Tensor]] = []
        self.patch = vars(model)[ATTRIBUTE] = _Counts(model, "", Routing(selector.backend.name))
        self._choices: dict[object, Choice] = {}
        self.layers = self._measure()
        """Each attention call's key heads, head size and window."""

    @property
    def block_bytes(self) -> int:
        values = sum(2 * heads * dim for heads, dim, _ in self.layers) + self._hidden_width
        return values * BLOCK * self.dtype.itemsize

    @property
    def _hidden_width(self) -> int:
        return 0 if self.hidden_layer is None else int(self.model.config.hidden_size)

    def allocate(self, blocks: int) -> None:
        """On a CPU, a block takes memory only once it is used."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        self.caches = [
            (like.new_empty(blocks, heads, dim, BLOCK), like.new_empty(blocks, heads, BLOCK, dim))
            for heads, dim, _ in self.layers
        ]
        self.hidden_cache = like.new_empty(blocks, BLOCK, self._hidden_width)

    def keep_hidden(self, step: Step) -> None:
        """Puts the last step's beside its keys, where a later prompt may find both."""
        blocks = step.blocks[step.sequences, step.positions // BLOCK]
        self.hidden_cache[blocks, step.positions % BLOCK] = self.hidden

    def kept_hidden(self, blocks: Sequence[int], start: int, stop: int) -> Tensor:
        """A copy, for those positions of a sequence."""
        own = self.hidden_cache[list(blocks[start // BLOCK : -(-stop // BLOCK)])]
        return own.flatten(0, 1)[start % BLOCK :][: stop - start].clone()

    def __call__(self, step: Step) -> Tensor:
        """The logits of the wanted tokens."""
        caches = iter(self.caches)
        return self._forward(step, lambda *args, **own: self.attend(step, caches, *args, **own))

    def attend(
        self,
        step: Step,
        caches: Iterator[tuple[Tensor, Tensor]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        keys, values = next(caches)
        call = PagedAttention(
            input=query,
            key=key,
            value=value,
            key_cache=keys,
            value_cache=values,
            blocks=step.blocks,
            sequences=step.sequences,
            positions=step.positions,
            **options,
        )
        return self.apply(call, call.window)

    def apply(self, call: Fused, site: object = None) -> Tensor:
        """Layers are alike, so one choice serves a `site` in all of them."""
        key = call.operator, site, call.input.shape
        if (choice := self._choices.get(key)) is not None:
            output = choice.function(call)
        else:
            if len(self._choices) >= _MAX_CHOICES:
                self._choices.clear()
            output, choice = self.selector.run(fused_problem(call), None, lambda kernel: call)
            self._choices[key] = choice
        self.patch.routes[choice.route] += 1
        return output

    def _forward(self, step: Step, attend: Callable[..., Tensor]) -> Tensor:
        inputs: dict[str, Any] = {
            "position_ids": step.positions[None].long() if step.rope is None else step.rope
        }
        if step.embeddings is None:
            inputs["input_ids"] = step.tokens[None].long()
        else:
            inputs["inputs_embeds"] = step.embeddings[None]
        if step.deepstack:
            mask, added = step.deepstack
            inputs |= {"visual_pos_masks": mask[None], "deepstack_visual_embeds": added}
        config, token = self.model.config, _ATTEND.set(attend)
        earlier, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        try:
            output = self.model(**inputs, use_cache=False, logits_to_keep=step.wanted)
        finally:
            config._attn_implementation = earlier
            _ATTEND.reset(token)
        self.hidden = getattr(output, "hidden", None)
        logits: Tensor = output.logits[0]
        return logits

    def _measure(self) -> list[tuple[int, int, int | None]]:
        layers = []

        def note(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            layers.append((key.shape[1], key.shape[2], options["window"]))
            return query

        self._forward(Step.of([Piece([0], 0, [0], True)], self.device), note)
        return layers


class _Counts(Patch):
    """Where `explain` looks."""

    operator = "paged_attention"


def unsupported(reason: str) -> InputError:
    return InputError(
        f"The embedded engine cannot run this model: {reason}. Install `omni-core[vllm]` and set "
        "`engine: vllm`, or call the model yourself, after optimize()."
    )


@cache
def _register() -> None:
    """With no mask function of this name, transformers builds no mask."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attention)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    extras = [n for n, x in others.items() if isinstance(x, Tensor) and n not in _HARMLESS]
    if extras or attention_mask is not None or key.shape != value.shape:
        raise unsupported(f"its attention has {extras or 'a mask, or values unlike its keys'}")
    tokens_first = (x[0].transpose(0, 1) for x in (query, key.to(query), value.to(query)))
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    output = _ATTEND.get()(*tokens_first, scale=scale, window=sliding_window, softcap=softcap)
    return output[None], None
