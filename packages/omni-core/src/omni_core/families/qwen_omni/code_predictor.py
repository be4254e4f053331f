"""Qwen3-Omni's code predictor, which completes a codec frame from its first code."""

import math
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Cores, Linear
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import BLOCK, Piece, Step
from omni_core.kernels.selection import Selector
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.loading import decoder_of
from omni_core.stages.text.sampler import Sampler

_GREEDY = Sampling(seed=0, max_tokens=1)
_RANDOM = replace(_GREEDY, temperature=1, top_k=50, top_p=0.8)  # Fixed, in transformers too.


class _Headless(Backbone):
    """Each code has a head and a table of its own, so one step's graph can hold neither."""

    def __init__(self, body: Any) -> None:
        like, width = body.norm.weight, body.config.hidden_size
        identity = nn.Linear(width, width, bias=False, device="meta")
        identity.weight = nn.Parameter(torch.eye(width).to(like), requires_grad=False)
        super().__init__(body, identity)

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()[0]


class CodePredictor:
    def __init__(self, stock: Any, config: StageConfig, selector: Selector, cores: Cores) -> None:
        replays = not config.values.get("enforce_eager")
        self.decoder = decoder_of(_Headless(stock.model), config.settings, selector, replays)
        heads, tables = stock.lm_head, stock.model.get_input_embeddings()
        blocks = range(math.ceil((len(heads) + 1) / BLOCK))
        self.decoder.allocate(len(blocks))
        pieces = [Piece([0, 0], 0, blocks, True)]
        pieces += [Piece([0], position, blocks, True) for position in range(2, len(heads) + 1)]
        self._steps = [
            (Step.of([piece], self.decoder.device), head.weight, table.weight)
            for piece, head, table in zip(pieces, heads, tables, strict=True)
        ]
        self._cores, self._lock = cores, threading.Lock()  # There is one cache.

    def __call__(self, hidden: Tensor, first: Tensor, talkers: Sampler) -> tuple[list[int], Tensor]:
        """Given the Talker's state and its code's embedding: the other codes, and the sum of all
        the embeddings. It draws from the Talker's generator, as transformers does."""
        sampler = Sampler(_RANDOM if talkers.sampling.temperature else _GREEDY)
        sampler.generator = talkers.generator
        codes, rows, x = [], [first], torch.stack([hidden, first])
        with self._cores.turn(), self._lock:
            for step, head, table in self._steps:
                state = self.decoder(replace(step, embeddings=x))
                logits = self.decoder.apply(Linear(input=state, weight=head), len(head))
                codes.append(sampler(logits[0].float().cpu(), (), 0))
                rows.append(table[codes[-1]])
                x = rows[-1][None]
            return codes, torch.stack(rows).sum(0)
