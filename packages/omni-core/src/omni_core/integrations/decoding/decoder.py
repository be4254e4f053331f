"""Runs a stock causal language model on several sequences at once, with a paged KV cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import CacheLayout, InputError, PagedAttention, Problem, RmsNormalization
from omni_core.integrations.decoding.adapters import AdaptedRows
from omni_core.integrations.decoding.division import Segments, division_of, run_segments
from omni_core.integrations.decoding.graphs import DecodeGraphs
from omni_core.integrations.decoding.steps import DecoderStep, SequenceChunk, StepTable, table_width
from omni_core.integrations.patch import Patch, Routing
from omni_core.internals.attention_interface import swap_attention_implementation
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.selection import Choice, Selector

_IMPLEMENTATION = "omni_paged"
_IGNORED_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "output_attentions", "dropout"}
_MAX_CACHED_CHOICES = 4096

_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
"""The function that attends for the forward that is running."""


class KvLayer(NamedTuple):
    """Describes the keys and values of one attention call of a model."""

    heads: int
    key_heads: int
    head_dim: int
    window: int | None
    """The length of its sliding window, if it has one."""
    softcap: float | None = None


class Decoder:
    """Runs a model's stock forward, with paged attention behind transformers' interface."""

    def __init__(self, model: Any, selector: Selector, dtype: torch.dtype, replays: bool) -> None:
        """With `replays`, decode steps are captured as graphs wherever that is possible."""
        _register_with_transformers()
        self.replays = replays
        self.model = model
        self.division = division_of(model)
        self.selector = selector
        self.dtype = dtype
        self.device = selector.platform.device()
        self.hidden_layer: int | None = getattr(model, "hidden_layer", None)
        """The layer whose hidden states are kept, if the model is a `Backbone` that names one."""
        self.hidden: Any = None
        """That layer's states in the last step, as [tokens, width]."""
        self.adapters: AdaptedRows | None = None
        """The LoRAs of the step that is running, if it has any."""
        self.layout = CacheLayout()
        self.caches: list[tuple[Tensor, Tensor]] = []
        """Each layer's keys and values."""
        self.spare_block = 0
        """The block after those that were asked for. The padding of a batch is written there."""
        self._graphs: DecodeGraphs | None = None
        self.patch: Patch = _KernelCounts(model, "", Routing(selector.backend.name))
        self.patch.attach()
        self._choices: dict[object, Choice] = {}
        self._retired = selector.retired()
        self.layers = self._measure_layers()
        self.layout = self._best_layout()

    @property
    def block_bytes(self) -> int:
        """The memory that one block takes, over all layers and with its hidden states."""
        values_per_token = sum(2 * layer.key_heads * layer.head_dim for layer in self.layers)
        token_bytes = (values_per_token + self._hidden_width) * self.dtype.itemsize
        return token_bytes * self.layout.block_tokens

    @property
    def keeps_hidden(self) -> bool:
        """Whether hidden states are stored beside the KV cache. Only the first rank needs them."""
        return self.hidden_layer is not None and self.division.ranks.rank == 0

    @property
    def _hidden_width(self) -> int:
        return int(self.model.config.hidden_size) if self.keeps_hidden else 0

    def allocate(self, blocks: int) -> None:
        """Makes a KV cache of so many blocks. On a CPU, a block takes memory only once used."""
        # A vendor's kernel may multiply an unwritten slot by zero, which would not hide a NaN.
        make = torch.empty if self.device.type == "cpu" else torch.zeros
        blank = partial(make, dtype=self.dtype, device=self.device)
        self.spare_block = blocks
        self.caches = []
        for layer in self.layers:
            keys, values = self.layout.shapes(blocks + 1, layer.key_heads, layer.head_dim)
            self.caches.append((blank(keys), blank(values)))
        self.hidden_cache = blank(blocks * self.layout.block_tokens, self._hidden_width)
        self._graphs = DecodeGraphs(self) if self.replays else None

    def release(self) -> None:
        """Drops the KV cache and the graphs that read it. No step may run until `allocate`."""
        self.caches = []
        self.hidden_cache = torch.empty(0)
        self.hidden = self._graphs = None

    def step_of(self, pieces: Sequence[SequenceChunk]) -> DecoderStep:
        """Packs the new tokens of several sequences, and sends them to the device in one copy."""
        block_tokens = self.layout.block_tokens
        table = StepTable(pieces, block_tokens, table_width(pieces, block_tokens))
        return table.step_in(self.selector.platform.upload(table.tensor))

    def keep_hidden(self, step: DecoderStep) -> None:
        """Stores the last step's hidden states beside its keys, where a later prompt finds both."""
        self.hidden_cache[step.batch.slots] = self.hidden

    def kept_hidden(self, slots: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        """Returns a copy of the stored hidden states for each list of places in the KV cache."""
        index = self.selector.platform.upload(torch.tensor(list(chain.from_iterable(slots))))
        states, sizes = self.hidden_cache[index], list(map(len, slots))
        # torch's type stub says that this returns nothing.
        return torch.split_with_sizes_copy(states, sizes)  # type: ignore[func-returns-value, return-value]

    def __call__(self, step: DecoderStep) -> Tensor:
        """Runs a step, and returns its wanted tokens' logits, valid until the next call."""
        self._forget_retired_kernels()
        if self._graphs is not None and step.is_decode and self._can_capture(step):
            return self._whole_logits(self._graphs(step, self.inputs_of(step)))
        return self.forward(step)

    def forward_adapted(self, step: DecoderStep, adapters: AdaptedRows) -> Tensor:
        """Runs a step in which some rows have LoRAs. No graph holds those."""
        self._forget_retired_kernels()
        self.adapters = adapters
        try:
            return self.forward(step)
        finally:
            self.adapters = None

    def forward(self, step: DecoderStep) -> Tensor:
        """Runs a step without any graph of its own, so that a caller may capture it in theirs."""
        step.batch.shared.clear()  # A graph must not read what was derived before its capture.
        return self._whole_logits(self.run(step, self.inputs_of(step)))

    def inputs_of(self, step: DecoderStep) -> Sequence[Tensor]:
        """Returns what is computed before a graph is replayed, each with a row for every token."""
        return ()

    def run(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Tensor:
        """Runs the part of a step that a graph holds, given the result of `inputs_of`."""
        return run_segments(self.segments(step, inputs), self.division.ranks.sum)

    def segments(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Segments:
        """Does the work of `run`, and leaves the sums over the ranks to its caller."""
        yield from ()  # The stock forward cannot pause, so the hooks of its layers make the sums.
        return self._stock_forward(step, partial(self.attend, step, iter(self.caches)))

    def _whole_logits(self, logits: Tensor) -> Tensor:
        return logits  # The head's hook has joined them.

    def _forget_retired_kernels(self) -> None:
        """Drops the choices and graphs that may hold a kernel which has since proved wrong."""
        retired = self.selector.retired()
        if retired != self._retired:
            self._retired = retired
            self._choices.clear()
            self._graphs = DecodeGraphs(self) if self.replays else None

    def _can_capture(self, step: DecoderStep) -> bool:
        # The stock forward calls torch, whose operations only an accelerator's graphs can hold.
        return self.device.type != "cpu" and step.embeddings is None

    def attend(
        self,
        step: DecoderStep,
        caches: Iterator[tuple[Tensor, Tensor]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        """Adds the new keys and values to the next layer's cache, and attends over that cache."""
        key_cache, value_cache = next(caches)
        call = PagedAttention(
            input=query,
            key=key,
            value=value,
            key_cache=key_cache,
            value_cache=value_cache,
            blocks=step.batch.blocks,
            sequences=step.sequences,
            positions=step.positions,
            layout=self.layout,
            batch=step.batch,
            **options,
        )
        return self.apply(call, (call.window, call.blocks.shape[1], step.batch.is_decode))

    def apply(self, call: Fused, variant: object = None) -> Tensor:
        """Runs an operator on the kernel that was chosen for the first such call.

        Layers are alike, so one choice serves every call with this operator and input shape.
        `variant` is whatever else may need another kernel, such as a linear layer's weight format.
        """
        key = call.operator, variant, call.input.shape
        choice = self._choices.get(key)
        if choice is not None:
            output = choice.function(call)
        else:
            output, choice = self.selector.run(self.problem_of(call), None, lambda kernel: call)
            if len(self._choices) >= _MAX_CACHED_CHOICES:
                self._choices.clear()
            if choice.check.has_passed:
                self._choices[key] = choice
        self.patch.routes[choice.route] += 1
        return output

    def problem_of(self, call: Fused) -> Problem:
        """Returns a call's problem, for which a kernel that no batch can affect is preferred."""
        return fused_problem(call)._replace(prefers_invariance=True)

    def normalize(self, norm: Any, x: Tensor) -> Tensor:
        """Runs one of the model's RMSNorm layers."""
        epsilon = norm.variance_epsilon
        return self.apply(
            RmsNormalization(input=x, epsilon=epsilon, weight=norm.weight, dtype=x.dtype)
        )

    def _stock_forward(self, step: DecoderStep, attend: Callable[..., Tensor]) -> Tensor:
        inputs: dict[str, Any] = {
            "position_ids": step.positions[None].long() if step.rope is None else step.rope
        }
        if step.embeddings is None:
            inputs["input_ids"] = step.tokens[None].long()
        else:
            inputs["inputs_embeds"] = step.embeddings[None]
        if step.deepstack:
            mask, additions = step.deepstack
            inputs |= {"visual_pos_masks": mask[None], "deepstack_visual_embeds": additions}
        token = _ATTEND.set(attend)
        previous = swap_attention_implementation(self.model.config, _IMPLEMENTATION)
        try:
            with self.adapters.hooked() if self.adapters else nullcontext():
                output = self.model(**inputs, use_cache=False, logits_to_keep=step.logit_indices)
        finally:
            swap_attention_implementation(self.model.config, previous)
            _ATTEND.reset(token)
        self.hidden = getattr(output, "hidden", None)
        logits: Tensor = output.logits[0]
        return logits

    def _measure_layers(self) -> list[KvLayer]:
        """Describes the model's attention calls, by running it on one token."""
        layers = []

        def record(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            sizes = query.shape[1], key.shape[1], key.shape[2]
            layers.append(KvLayer(*sizes, options["window"], options["softcap"]))
            return query

        one_token = SequenceChunk(tokens=[0], position=0, blocks=[0], is_last=True)
        self._stock_forward(self.step_of([one_token]), record)
        return layers

    def attends_with_reference(self) -> bool:
        """Returns whether any layer's attention is left to the reference kernel."""
        return any(self._best_attention(layer).is_reference for layer in self.layers)

    def _best_layout(self) -> CacheLayout:
        """Returns the layout of the best kernel that takes any of the model's attention calls."""
        for layer in self.layers:
            choice = self._best_attention(layer)
            if not choice.is_reference:
                return choice.kernel.limits.cache_layout
        # The reference reads whole tokens, which it need not transpose in this layout.
        return CacheLayout(tokens_first=True)

    def _best_attention(self, layer: KvLayer) -> Choice:
        features = frozenset(name for name in ("window", "softcap") if getattr(layer, name))
        shape = (1, layer.heads, layer.head_dim)
        problem = Problem("paged_attention", self.device.type, self.dtype, features, shape, True)
        return self.selector.choose(problem, None)


class _KernelCounts(Patch):
    """Holds a decoder's counts where `explain` looks for them. It replaces no forward."""

    operator = "paged_attention"


class NotPageableError(InputError):
    """The paged engine cannot hold a model, for a `reason` such as "it has conv layers"."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This stage needs the paged engine, which cannot run this model: {reason}. Leave out "
            "any `tensor_parallel_size`, or install `omni-core[vllm]` and set `engine: vllm`."
        )
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.reason,)


@cache
def _register_with_transformers() -> None:
    from transformers import AttentionInterface

    # No mask function has this name, so transformers builds no mask.
    AttentionInterface.register(_IMPLEMENTATION, _paged_attention)


def _paged_attention(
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
    """Takes a call from transformers' attention interface, and passes it to the running decoder."""
    extra_tensors = [
        name
        for name, argument in others.items()
        if isinstance(argument, Tensor) and name not in _IGNORED_ARGUMENTS
    ]
    if extra_tensors:
        names = ", ".join("sinks" if name == "s_aux" else f"`{name}`" for name in extra_tensors)
        raise NotPageableError(f"its attention has {names}")
    if attention_mask is not None or key.shape != value.shape:
        raise NotPageableError("its attention has a mask, or values unlike its keys")
    tokens_first = (x[0].transpose(0, 1) for x in (query, key.to(query), value.to(query)))
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    output = _ATTEND.get()(*tokens_first, scale=scale, window=sliding_window, softcap=softcap)
    return output[None], None
