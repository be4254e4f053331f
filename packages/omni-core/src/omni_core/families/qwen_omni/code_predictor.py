"""Runs Qwen3-Omni's code predictor, which completes a codec frame from its first code."""

import math
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import Cores, Linear
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.steps import SequenceChunk
from omni_core.kernels.selection import Selector
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.loading import decoder_of
from omni_core.stages.text.sampler import Sampler

_GREEDY = Sampling(seed=0, max_tokens=1)
_RANDOM = replace(_GREEDY, temperature=1, top_k=50, top_p=0.8)  # Fixed, in transformers too.


class _Headless(Backbone):
    """A backbone whose output is its hidden state, so that one graph serves for every code.

    Each code has its own head and embedding table, which are applied outside the graph.
    """

    def __init__(self, body: Any) -> None:
        width = body.config.hidden_size
        identity = nn.Linear(width, width, bias=False, device="meta")
        identity.weight = nn.Parameter(torch.eye(width).to(body.norm.weight), requires_grad=False)
        super().__init__(body, identity)

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()[0]


class CodePredictor:
    """A CodePredictor draws the remaining codes of a frame, with one decoder step for each."""

    def __init__(self, stock: Any, config: StageConfig, selector: Selector, cores: Cores) -> None:
        replays = not config.values.get("enforce_eager")
        self.decoder = decoder_of(_Headless(stock.model), config.settings, selector, replays)
        heads = stock.lm_head
        tables = stock.model.get_input_embeddings()
        blocks = range(math.ceil((len(heads) + 1) / self.decoder.layout.block_tokens))
        self.decoder.allocate(len(blocks))
        # The first step reads two embeddings, and each later one reads one. The ids are unused.
        pieces = [SequenceChunk([0, 0], 0, blocks, True)]
        pieces += [
            SequenceChunk([0], position, blocks, True) for position in range(2, len(heads) + 1)
        ]
        self._steps = [
            (self.decoder.step_of([piece]), head.weight, table.weight)
            for piece, head, table in zip(pieces, heads, tables, strict=True)
        ]
        self._cores = cores
        self._cache_lock = threading.Lock()  # All requests share one KV cache.

    def __call__(
        self, hidden: Tensor, first_embedding: Tensor, talker_sampler: Sampler
    ) -> tuple[list[int], Tensor]:
        """Returns a frame's other codes, and the sum of the embeddings of all its codes.

        It is given the Talker's hidden state, and the embedding of the code that the Talker chose.
        It draws from the Talker's generator, as transformers does.
        """
        sampler = Sampler(_RANDOM if talker_sampler.sampling.temperature else _GREEDY)
        sampler.generator = talker_sampler.generator
        codes = []
        embeddings = [first_embedding]
        inputs = torch.stack([hidden, first_embedding])
        with self._cores.turn(), self._cache_lock:
            for step, head, table in self._steps:
                state = self.decoder(replace(step, embeddings=inputs))
                logits = self.decoder.apply(Linear(input=state, weight=head), len(head))
                code = sampler(logits[0].float().cpu(), (), 0)
                codes.append(code)
                embeddings.append(table[code])
                inputs = embeddings[-1][None]
            return codes, torch.stack(embeddings).sum(0)
