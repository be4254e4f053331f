"""Runs Qwen3-Omni's code predictor, which completes codec frames from their first codes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from omni_core.api import Captured, GraphGroup, Linear, OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni.frames import FirstCode, Frame
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.integrations.decoding.graphs import REPLAYED, can_capture
from omni_core.integrations.decoding.steps import DecoderStep, SequenceChunk
from omni_core.kernels.selection import Route, Selector
from omni_core.stages.text.device_sampler import NO_TOKEN, DeviceSampler
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.loading import decoder_of
from omni_core.stages.text.sampler import NOT_FINITE, Sampler, TokenDraw, sample_on_host

_GREEDY = Sampling(seed=0, max_tokens=1)
_RANDOM = replace(_GREEDY, temperature=1, top_k=50, top_p=0.8)  # Fixed, in transformers too.

_Prediction = tuple[Tensor, Tensor]
"""The codes after each frame's first, [rows, codes], and the frames' embeddings, [rows, width]."""


class _Headless(Backbone):
    """A backbone whose output is its hidden state, since each code has a head of its own.

    A decoder always ends with a head, so this one's is the identity matrix.
    """

    def __init__(self, body: Any) -> None:
        width = body.config.hidden_size
        identity = nn.Linear(width, width, bias=False, device="meta")
        identity.weight = nn.Parameter(torch.eye(width).to(body.norm.weight), requires_grad=False)
        super().__init__(body, identity)

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()[0]


class CodePredictor:
    """A CodePredictor draws the remaining codes of many frames, with one decoder step a code.

    It draws from each request's own generator. On a CPU it does so as transformers does. On an
    accelerator the whole loop is one graph, and the codes are read once, at its end.
    """

    def __init__(self, talker: Any, config: StageConfig, selector: Selector) -> None:
        stock = talker.code_predictor
        self._platform = selector.platform
        sizes = self._platform.decoding_sizes()
        replays = bool(sizes.graph_batch_sizes) and not config.values.get("enforce_eager")
        self.decoder = decoder_of(_Headless(stock.model), config.settings, selector, replays)
        self._first_table = talker.get_input_embeddings().weight
        self._heads = [head.weight for head in stock.lm_head]
        self._tables = [table.weight for table in stock.model.get_input_embeddings()]

        most_rows = config.values.get("max_num_seqs") or sizes.max_num_seqs
        powers_of_two = (2**power for power in range(most_rows.bit_length()))
        usual_sizes = sorted({*sizes.graph_batch_sizes, *powers_of_two})
        self._batch_sizes = [*(size for size in usual_sizes if size < most_rows), most_rows]
        self._blocks_per_row = math.ceil((len(self._heads) + 1) / self.decoder.layout.block_tokens)
        self.decoder.allocate(most_rows * self._blocks_per_row)
        self._steps_by_rows: dict[int, list[DecoderStep]] = {}
        self._graphs: dict[tuple[int, bool], _LoopGraph] = {}
        self._graph_group = GraphGroup()
        self._device_sampler = None
        if self.decoder.device.type != "cpu":
            self._device_sampler = DeviceSampler(self._platform, len(self._heads[0]))

    def __call__(self, first_codes: Sequence[FirstCode]) -> list[Frame | OmniError]:
        """Returns the frame that each of one step's codes begins, or why there is none."""
        if self._device_sampler is None:
            codes, embeddings = self._predict_on_host(first_codes)
        else:
            codes, embeddings = self._predict_on_device(first_codes, self._device_sampler)
        rows = zip(first_codes, codes.tolist(), embeddings, strict=False)  # Padding is dropped.
        return [
            OmniError(NOT_FINITE) if NO_TOKEN in others else Frame([first.code, *others], summed)
            for first, others, summed in rows
        ]

    def _predict_on_host(self, first_codes: Sequence[FirstCode]) -> _Prediction:
        draws = []
        for first in first_codes:
            sampler = Sampler(_sampling_for(first))
            sampler.generator = first.sampler.generator
            draws.append(TokenDraw(sampler, (), 0))

        def draw(index: int, logits: Tensor) -> Tensor:
            outcomes = sample_on_host(logits, draws)
            return torch.tensor([code if isinstance(code, int) else NO_TOKEN for code in outcomes])

        codes = torch.tensor([first.code for first in first_codes])
        return self._loop(self.decoder, draw, _last_hidden(first_codes), codes)

    def _predict_on_device(
        self, first_codes: Sequence[FirstCode], sampler: DeviceSampler
    ) -> _Prediction:
        rows = next(size for size in self._batch_sizes if size >= len(first_codes))
        padding = rows - len(first_codes)
        padded = [*first_codes, *[first_codes[-1]] * padding]
        upload = self._platform.upload
        inputs = [_last_hidden(padded), upload(torch.tensor([first.code for first in padded]))]
        samplings = [_sampling_for(first) for first in padded]
        is_random = _RANDOM in samplings
        if is_random:
            keys = [
                sampler.keys(first.sampler.generator, len(self._heads)) for first in first_codes
            ]
            keys += [keys[-1]] * padding
            inputs += [upload(sampler.filters(samplings)), upload(torch.stack(keys, 1))]

        if (rows, is_random) not in self._graphs:
            loop = partial(self._random_loop, sampler) if is_random else self._greedy_loop
            self._graphs[rows, is_random] = _LoopGraph(self.decoder, loop, self._graph_group)
        return self._graphs[rows, is_random](*inputs)

    def _random_loop(
        self, sampler: DeviceSampler, hidden: Tensor, codes: Tensor, filters: Tensor, keys: Tensor
    ) -> _Prediction:
        candidates = sampler.candidates([_RANDOM])

        def draw(index: int, logits: Tensor) -> Tensor:
            return sampler.draw(logits.float(), filters, keys[index], candidates)

        return self._loop(self.decoder.forward, draw, hidden, codes)

    def _greedy_loop(self, hidden: Tensor, codes: Tensor) -> _Prediction:
        def draw(index: int, logits: Tensor) -> Tensor:
            best, likeliest = logits.max(1)
            return likeliest.where(best.isfinite(), NO_TOKEN)

        return self._loop(self.decoder.forward, draw, hidden, codes)

    def _loop(
        self,
        forward: Callable[[DecoderStep], Tensor],
        draw: Callable[[int, Tensor], Tensor],
        hidden: Tensor,
        first_codes: Tensor,
    ) -> _Prediction:
        """Runs every step. `draw` takes a step's index and logits, and returns its codes."""
        codes = []
        embeddings = [embedding(first_codes, self._first_table)]
        inputs = torch.stack([hidden, embeddings[0]], 1).flatten(0, 1)
        for index, step in enumerate(self._steps(len(hidden))):
            state = forward(replace(step, embeddings=inputs))
            head = self._heads[index]
            codes.append(
                draw(index, self.decoder.apply(Linear(input=state, weight=head), len(head)))
            )
            inputs = embedding(codes[-1].clamp(min=0), self._tables[index])  # It may be NO_TOKEN.
            embeddings.append(inputs)
        return torch.stack(codes, 1), torch.stack(embeddings).sum(0)

    def _steps(self, rows: int) -> list[DecoderStep]:
        """Returns the steps for so many frames. They never change, so a graph may read them."""
        if rows not in self._steps_by_rows:
            size = self._blocks_per_row
            blocks_by_row = [range(row * size, (row + 1) * size) for row in range(rows)]
            # The first step reads two embeddings, and each later one reads one. The ids are unused.
            spans = [([0, 0], 0), *(([0], position) for position in range(2, len(self._heads) + 1))]
            self._steps_by_rows[rows] = [
                self.decoder.step_of(
                    [SequenceChunk(*span, blocks, True) for blocks in blocks_by_row]
                )
                for span in spans
            ]
        return self._steps_by_rows[rows]


class _LoopGraph:
    """Captures a loop of a decoder's steps, if its first run shows that every kernel allows it."""

    def __init__(
        self, decoder: Decoder, loop: Callable[..., _Prediction], group: GraphGroup
    ) -> None:
        self._group = group
        self._decoder = decoder
        self._loop = loop
        self._captured: Captured | None = None
        self._routes: Counter[Route] = Counter()
        """The kernel calls of one run."""

    def __call__(self, *inputs: Tensor) -> _Prediction:
        decoder = self._decoder
        routes_before = decoder.patch.routes.copy()
        if self._captured is None:
            prediction = self._loop(*inputs)
            self._routes = decoder.patch.routes - routes_before
            if decoder.replays and all(can_capture(decoder.selector, r) for r in self._routes):
                self._captured = Captured(self._loop, decoder.selector.platform, self._group)
            return prediction
        replays_before = self._captured.replays
        codes, embeddings = self._captured(*inputs)
        # A replay counts no kernel calls by itself, and a capture counts them twice.
        replays = Counter({REPLAYED: self._captured.replays - replays_before})
        decoder.patch.routes = routes_before + self._routes + replays
        return codes, embeddings


def _sampling_for(first: FirstCode) -> Sampling:
    return _RANDOM if first.sampler.sampling.temperature else _GREEDY


def _last_hidden(first_codes: Sequence[FirstCode]) -> Tensor:
    """Returns the Talker's state that gave each code, as [rows, width]."""
    rows = []
    for first in first_codes:
        assert first.hidden is not None
        rows.append(first.hidden[-1])
    return torch.stack(rows)
