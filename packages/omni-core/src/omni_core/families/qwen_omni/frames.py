"""Turns the codes of one step of the Talker into frames, all at once, and feeds those back.

This happens on the engine's thread, before its next step. So requests that shared one step share
the next as well, without waiting for their own threads or for a timer.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from omni_core.api import OmniError
from omni_core.stages.text.engine import TokenDelivery
from omni_core.stages.text.sampler import Sampler


class FirstCode(NamedTuple):
    """A FirstCode is what the Talker drew for one request, with which a frame begins."""

    code: int
    hidden: Tensor | None
    """The Talker's hidden states, if they were asked for. The last row gave this code."""
    sampler: Sampler


class Frame(NamedTuple):
    """A Frame is the codes of one moment of speech, and the embedding that stands for them."""

    codes: list[int]
    embedding: Tensor


class FrameMaker(Protocol):
    """Makes one model's frames."""

    speaks_last_code: bool

    def frames(self, first_codes: Sequence[FirstCode]) -> Sequence[Frame | OmniError]:
        """Returns the frame that each code begins, or why there is none."""


class TalkerOutput(NamedTuple):
    """A TalkerOutput is what one step made for one request."""

    codes: list[int] | None
    """None if the speech ended without another frame."""
    finish_reason: str | None


class Utterance:
    """An Utterance joins one request's thread, which has the text, to the engine's.

    The Talker's next input is the sum of a frame and a row of text. Whichever thread brings the
    later of the two feeds it. The request gives one row for each output that it has taken, so a
    slow reader pauses its own speech and no other.
    """

    feed: Callable[[Tensor], None]
    """The engine's function for this sequence. It must be set before any text is added."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.outputs: queue.SimpleQueue[TalkerOutput | BaseException] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._first_half: Tensor | None = None

    def add_input(self, half: Tensor) -> None:
        """Takes either the next row of text, or the embedding of the next frame."""
        with self._lock:
            other_half = self._first_half
            self._first_half = half if other_half is None else None
        if other_half is not None:
            self.feed(other_half + half)


class FrameBatcher:
    """A FrameBatcher collects the deliveries of a step. Only the engine's thread calls it."""

    def __init__(self, maker: FrameMaker) -> None:
        self._maker = maker
        self._pending: dict[Utterance, TokenDelivery] = {}

    def deliver(self, utterance: Utterance, delivery: TokenDelivery | BaseException) -> None:
        """Keeps a code that begins a frame for `finish_step`, and passes anything else on."""
        if isinstance(delivery, BaseException):
            utterance.outputs.put(delivery)
            return
        reason = delivery.finish_reason
        if not reason or (reason == "length" and self._maker.speaks_last_code):
            self._pending[utterance] = delivery
        else:
            utterance.outputs.put(TalkerOutput(None, reason))

    def finish_step(self) -> None:
        """Makes a frame for every code that was kept. Any error goes to the requests."""
        pending, self._pending = self._pending, {}
        if not pending:
            return
        first_codes = [
            FirstCode(delivery.ids[0], delivery.hidden, utterance.sampler)
            for utterance, delivery in pending.items()
        ]
        try:
            frames = self._maker.frames(first_codes)
            for (utterance, delivery), frame in zip(pending.items(), frames, strict=True):
                if isinstance(frame, OmniError):
                    utterance.outputs.put(frame)
                    continue
                if not delivery.finish_reason:
                    utterance.add_input(frame.embedding)
                utterance.outputs.put(TalkerOutput(frame.codes, delivery.finish_reason))
        except BaseException as error:
            for utterance in pending:
                utterance.outputs.put(error)
