"""Defines the messages between a text stage and the process that hosts its vLLM.

The stage sends `StartVllm`, and the host answers with the effective settings or an `OmniError`.
Then the stage sends any number of `SubmitSequence` and `AbortSequence`, and None to end the host.
After each step, the host sends a list with a `SequenceUpdate` for each sequence that has new tokens
or has failed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_core.api import OmniError
from omni_core.stages.text.engine import Sampling, TokenDelivery
from omni_core.stages.text.vllm_adapter import LoraFolder


class StartVllm(NamedTuple):
    """Asks the host to start an engine, which must run on this type of device."""

    arguments: dict[str, Any]
    device_type: str
    replayable: bool


class SubmitSequence(NamedTuple):
    """Asks for an answer to a prompt. Later messages refer to it by `sequence_id`."""

    sequence_id: int
    prompt: list[int]
    sampling: Sampling
    cache_salt: str | None
    media: Mapping[str, Any] | None
    lora: LoraFolder | None = None


class AbortSequence(NamedTuple):
    """Asks the host to stop a sequence, which may already have ended."""

    sequence_id: int


class SequenceUpdate(NamedTuple):
    """Reports a sequence's new tokens, or its failure."""

    sequence_id: int
    delivery: TokenDelivery | OmniError
