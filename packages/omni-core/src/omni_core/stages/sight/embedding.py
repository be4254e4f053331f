"""Runs a stock model only as far as its language model, and keeps what that would be given.

No model needs code of its own here: its forward encodes the pictures, merges them with the text and
places them for rope, and is stopped before the first decoder layer.
"""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.integrations.decoding.decoder import NotPageableError
from omni_core.stages.text.engine import Prompt

_ROPE_AXES = 3
_KNOWN_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("visual_pos_masks", "deepstack_visual_embeds"),
    *("cache", "past_key_values", "use_cache", "kwargs", "flash_attn_kwargs"),
    *("output_attentions", "output_hidden_states", "return_dict", "logits_to_keep"),
}

_PAUSE: ContextVar[Callable[[], None] | None] = ContextVar("pause", default=None)
"""It is set while this thread embeds a prompt. The engines' threads run the model in full."""


class _ArgumentsCaught(BaseException):
    """Ends a forward. It is no Exception, so that no handler inside a model can swallow it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class PromptEmbedder:
    """A PromptEmbedder turns a processor's output into a prompt for the paged engine."""

    def __init__(self, model: Any, body: nn.Module) -> None:
        """`body` is the model's language model, without its head."""
        from transformers import GradientCheckpointingLayer

        self._model = model
        self.takes_positions = True
        """Whether the decoder reads a prompt's positions. If not, they must count the tokens."""
        self._parameter_names = list(inspect.signature(body.forward).parameters)
        body.register_forward_pre_hook(self._catch, with_kwargs=True)
        for layer in set(model.modules()) - set(body.modules()):
            if isinstance(layer, GradientCheckpointingLayer):
                layer.register_forward_pre_hook(_pause)

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Any], pause: Callable[[], None]) -> Prompt:
        """Returns the prompt. It calls `pause` before each of the vision tower's layers.

        Raises:
            NotPageableError: The language model would be given more than a `Prompt` holds.
        """
        if unknown := set(self._parameter_names) - _KNOWN_ARGUMENTS:
            raise NotPageableError(f"its language model reads `{min(unknown)}`")
        token = _PAUSE.set(pause)
        try:
            self._model(**inputs, use_cache=False)
        except _ArgumentsCaught as caught:
            arguments = caught.arguments
        else:
            raise NotPageableError("its forward does not call its language model")
        finally:
            _PAUSE.reset(token)
        return self._prompt_of(inputs["input_ids"][0], arguments)

    def _catch(self, body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _PAUSE.get() is not None:
            raise _ArgumentsCaught(dict(zip(self._parameter_names, args, strict=False)) | kwargs)

    def _prompt_of(self, ids: Tensor, arguments: Mapping[str, Any]) -> Prompt:
        _check_arguments(arguments, len(ids))
        embeddings = arguments["inputs_embeds"][0]
        table = self._model.get_input_embeddings()
        is_known = ids < table.num_embeddings  # A placeholder may lie past the table's end.
        is_replaced = ~is_known | (embeddings != table(ids * is_known)).any(1)
        deepstack = None
        if (additions := arguments.get("deepstack_visual_embeds")) is not None:
            is_visual = arguments["visual_pos_masks"][0]
            is_replaced |= is_visual
            deepstack = embeddings.new_zeros(len(ids), len(additions), embeddings.shape[1])
            deepstack[is_visual] = torch.stack(list(additions), 1).to(embeddings)
            deepstack = deepstack[is_replaced]
        positions = _multimodal_positions(arguments.get("position_ids"), len(ids))
        if positions is not None and not self.takes_positions:
            raise NotPageableError("it places pictures for rope only when it is given their pixels")
        return Prompt(
            tokens=ids.where(is_known, -1).tolist(),
            embeddings=embeddings[is_replaced] if is_replaced.any() else None,
            rows=is_replaced.nonzero()[:, 0].tolist(),
            deepstack=deepstack,
            positions=positions,
        )


def _pause(layer: nn.Module, args: tuple[Any, ...]) -> None:
    if (pause := _PAUSE.get()) is not None:
        pause()


def _check_arguments(arguments: Mapping[str, Any], length: int) -> None:
    embeddings = arguments.get("inputs_embeds")
    if embeddings is None or embeddings.shape[:2] != (1, length):
        raise NotPageableError("its language model is not given one embedding for each token")
    mask = arguments.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all()):
        raise NotPageableError("it makes its own attention mask for pictures")
    for name, value in arguments.items():
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == (1, length)
        if is_per_token and name not in _KNOWN_ARGUMENTS:
            raise NotPageableError(f"its language model is given `{name}`")


def _multimodal_positions(positions: Tensor | None, length: int) -> Tensor | None:
    """Returns positions as [3, tokens], or None if they only count the tokens."""
    if positions is None:
        return None
    if positions.ndim == 2 and positions[0].tolist() == list(range(length)):
        return None
    # The paged engine has the answer's positions count on from the prompt's last.
    if positions.shape == (_ROPE_AXES, 1, length) and (positions[..., -1] == positions.max()).all():
        return positions[:, 0]
    raise NotPageableError("it gives pictures positions of an unusual kind")
