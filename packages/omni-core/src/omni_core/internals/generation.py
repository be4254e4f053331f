"""Runs transformers' `generate` one forward pass at a time, so that sequences can take turns.

`generate` prepares everything as usual, and is stopped where its loop would begin. Each pass then
makes the calls that the loop makes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN_DECODING = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "max_length": None,
    "min_length": None,
    "min_new_tokens": None,
    "stop_strings": None,
    "token_healing": False,
    "cache_implementation": None,
    "prefill_chunk_size": None,
    "output_attentions": False,
    "output_hidden_states": False,
}
"""It overrides the model's generation config, since the caller chooses the tokens and the end."""

_Slot = tuple[dict[str, Any], str, Any]
"""A module's table of attributes or of buffers, a name in it, and a value for that."""


class _Prepared(BaseException):
    """Carries the loop's arguments out of `generate`, past whatever a model does afterwards."""


def _stop_before_the_loop(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> None:
    raise _Prepared(model, input_ids, generation_config, model_kwargs)


class ModuleState:
    """ModuleState keeps apart what sequences leave on a model's modules, and not in its cache.

    Examples are Qwen-VL's `rope_deltas`, RecurrentGemma's states and dynamic RoPE's frequencies.
    """

    def __init__(self, model: nn.Module) -> None:
        self._initial: list[_Slot] = []
        for module in model.modules():
            for name, value in vars(module).items():
                # A flag is left alone: it may record a change to the weights, which all share.
                if value is None or type(value) in (int, float, Tensor):
                    self._initial.append((vars(module), name, value))
            self._initial += [(module._buffers, *entry) for entry in module._buffers.items()]

    @contextmanager
    def using(self, changes: list[_Slot]) -> Iterator[None]:
        """Puts one sequence's `changes` on the modules, and then takes them back, updated."""
        for table, name, value in changes:
            table[name] = value
        try:
            yield
        finally:
            changes.clear()
            for table, name, initial in self._initial:
                if (value := table.get(name, initial)) is not initial:
                    changes.append((table, name, value))
                    table[name] = initial


class Generation:
    """A Generation is one call of `generate`, whose caller runs it and chooses its tokens."""

    def __init__(self, model: Any, modules: ModuleState) -> None:
        self._model = model
        self._modules = modules
        self._changes: list[_Slot] = []
        self._arguments: dict[str, Any] = {}
        self._outputs: Any = None

    def begin(self, inputs: Mapping[str, Any], max_new_tokens: int) -> Tensor:
        """Runs the model on the inputs of `generate`, and returns the next logits, as a row."""
        with self._modules.using(self._changes):
            try:
                self._model.generate(
                    **{**inputs, **_PLAIN_DECODING},
                    max_new_tokens=max_new_tokens,
                    custom_generate=_stop_before_the_loop,
                )
            except _Prepared as prepared:
                # The model may be another now, if the first only wraps a language model.
                self._model, self._input_ids, config, self._arguments = prepared.args
            else:
                raise RuntimeError("The model's `generate` has a loop of its own.")
            self._outputs = self._model._prefill(self._input_ids, config, self._arguments)
        return self._logits()

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """Appends tokens, and returns the logits after the last. Not all models take several."""
        model = self._model
        several = {"num_new_tokens": len(tokens)} if len(tokens) > 1 else {}
        tuning = nullcontext() if several else model._optimize_model_for_decode()
        with self._modules.using(self._changes), tuning:
            self._arguments = model._update_model_kwargs_for_generation(
                self._outputs,
                self._arguments,
                is_encoder_decoder=model.config.is_encoder_decoder,
                **several,
            )
            self._input_ids = torch.cat([self._input_ids, self._input_ids.new_tensor([tokens])], -1)
            inputs = model.prepare_inputs_for_generation(
                self._input_ids,
                next_sequence_length=len(tokens) if self._arguments["use_cache"] else None,
                **self._arguments,
            )
            self._outputs = model(**inputs, return_dict=True)
        return self._logits()

    def held_bytes(self) -> int:
        """Returns the memory of its cache, and of all else that it keeps between passes."""
        sizes = {}
        seen = set()
        pending = [self._arguments, self._outputs, [value for _, _, value in self._changes]]
        while pending:
            item = pending.pop()
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Tensor):
                storage = item.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
            elif isinstance(item, Mapping):
                pending += item.values()
            elif isinstance(item, list | tuple):
                pending += item
            elif _is_cache(item):
                pending += vars(item).values()
        return sum(sizes.values())

    def _logits(self) -> Tensor:
        logits: Tensor = self._outputs.logits[:, -1].to(torch.float32, copy=True)
        self._outputs.logits = logits[:, None]  # Some models give those of the whole prompt.
        return logits


def _is_cache(item: object) -> bool:
    """Goes by names, since some models' caches and their layers have no base class in common."""
    is_named_so = any("Cache" in base.__name__ for base in type(item).__mro__)
    return is_named_so and hasattr(item, "__dict__")


def use_default_attention(model: Any) -> None:
    """Gives a model that was loaded with eager attention what transformers would have chosen."""
    if model._supports_sdpa and model._can_set_attn_implementation():
        model.set_attn_implementation("sdpa")
