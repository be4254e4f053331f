"""Turns an engine's tokens into text chunks, and emits those of one step together.

One thread does that for all of a stage's requests. Waking a thread for each token would cost
several times as much as the work itself. A request's own thread does only what may have to wait.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue

from omni_core.api import Chunk, Emitter, Text, TokenLogprob
from omni_core.stages.text.answers.reader import AnswerReader
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.engine import Deliver, StepLogprobs, TokenDelivery

OnTokens = Callable[[TokenDelivery, Detokenizer, bool], None]
"""Is given each delivery after its text is emitted, and whether more are waiting."""

_POLL_SECONDS = 0.05

_Delivery = TokenDelivery | BaseException
_Arrival = tuple[Callable[[Emitter, int, _Delivery], None], Emitter, int, _Delivery]


class OutputThread:
    """An OutputThread takes deliveries off the engine's thread, which can start its next step."""

    def __init__(self) -> None:
        self.arrivals: SimpleQueue[_Arrival | None] = SimpleQueue()
        """It holds each delivery with the function that takes it, or None to end the thread."""
        self._thread = threading.Thread(target=self._serve, name="omni-text-output", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Ends the thread."""
        self.arrivals.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while self._pass_on_step():
            pass

    def _pass_on_step(self) -> bool:
        """Offers all that has arrived and then flushes it, or returns False once it is closed.

        An engine delivers a step without releasing the interpreter's lock, so it is all here.
        """
        arrivals = [self.arrivals.get()]
        arrivals += [self.arrivals.get() for _ in range(self.arrivals.qsize())]
        emitters = set()
        for offer, emit, sample, delivery in filter(None, arrivals):
            offer(emit, sample, delivery)
            emitters.add(emit)
        for emit in emitters:
            emit.flush()
        return None not in arrivals


@dataclass(frozen=True)
class SampleDecoder:
    """A SampleDecoder turns the deliveries of one sample into its chunks."""

    detokenizer: Detokenizer
    reader: AnswerReader | None = None
    """It takes the text apart, if that may hold reasoning or tool calls."""
    token_bytes: Callable[[int], bytes] | None = None
    """It is given if the request wants log-probabilities."""

    def chunk_of(self, sample: int, delivery: TokenDelivery) -> Text:
        """Returns the chunk for one delivery, up to any stop string."""
        detokenizer = self.detokenizer
        text = ""
        count = text_count = 0
        for count, token in enumerate(delivery.ids, 1):
            is_stop_token = delivery.finish_reason == "stop" and count == len(delivery.ids)
            if not is_stop_token:
                text += detokenizer.add(token)
                text_count = count
            if detokenizer.stopped:
                break
        if delivery.finish_reason:
            text += detokenizer.finish()
        chunk = Text(
            sample=sample,
            text=text,
            tokens=delivery.ids[:count],
            logprobs=self._logprobs(delivery, text_count) if self.token_bytes else (),
            finish_reason="stop" if detokenizer.stopped else delivery.finish_reason,
        )
        if self.reader is None:
            return chunk
        return self.reader.read(chunk, is_cut=detokenizer.stopped or chunk.finish_reason != "stop")

    def _logprobs(self, delivery: TokenDelivery, count: int) -> tuple[TokenLogprob, ...]:
        return tuple(map(self._logprob, delivery.ids[:count], delivery.logprobs))

    def _logprob(self, token: int, step: StepLogprobs) -> TokenLogprob:
        assert self.token_bytes is not None
        top = tuple(
            TokenLogprob(token=other, utf8=self.token_bytes(other), logprob=logprob)
            for other, logprob in step.top
        )
        return TokenLogprob(token=token, utf8=self.token_bytes(token), logprob=step.chosen, top=top)


class TextAnswer:
    """A TextAnswer emits the text of one request's samples, as the engine delivers their tokens."""

    def __init__(
        self,
        decoders: Sequence[SampleDecoder],
        prompt_tokens: int,
        emit: Callable[[Chunk], None],
        on_tokens: OnTokens | None = None,
    ) -> None:
        self._unfinished = dict(enumerate(decoders))
        self._begun: set[int] = set()
        self._prompt_tokens = prompt_tokens
        self._emit = emit
        self._on_tokens = on_tokens
        self._aborts: dict[int, Callable[[], None]] = {}
        self._deferred: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """The work that is left to the request's own thread."""
        # Each count has one writer. While they differ, only the request's thread may emit.
        self._deferred_count = 0
        self._done_count = 0

    def run(
        self, submit: Callable[[int, Deliver], Callable[[], None]], output_thread: OutputThread
    ) -> None:
        """Submits each sample, and returns when all have finished.

        `submit` takes a sample's number, and returns the function that aborts it.
        """
        try:
            for sample in list(self._unfinished):
                self._aborts[sample] = submit(sample, self._deliver_for(sample, output_thread))
            while self._aborts:
                try:
                    work = self._deferred.get(timeout=_POLL_SECONDS)
                except Empty:
                    self._emit(Chunk())
                    continue
                work()
                self._done_count += 1
        finally:
            while self._aborts:
                self._aborts.popitem()[1]()

    def _deliver_for(self, sample: int, output_thread: OutputThread) -> Deliver:
        emit = self._emit
        if isinstance(emit, Emitter) and self._on_tokens is None:
            return lambda delivery: output_thread.arrivals.put(
                (self._offer, emit, sample, delivery)
            )
        return lambda delivery: self._deferred.put(partial(self._emit_delivery, sample, delivery))

    def _offer(self, emit: Emitter, sample: int, delivery: _Delivery) -> None:
        """Passes a delivery on from the output thread, which must never wait or raise."""
        if self._deferred_count != self._done_count or isinstance(delivery, BaseException):
            self._defer(partial(self._emit_delivery, sample, delivery))
            return
        if sample not in self._unfinished:  # A stop string ended it before the engine did.
            return
        try:
            chunk = self._text_of(sample, delivery)
            if not emit.offer(chunk):
                self._defer(partial(self._emit_text, chunk))
            elif chunk.finish_reason:
                self._defer(partial(self._abort, sample))
        except BaseException as error:
            self._defer(partial(_raise, error))

    def _defer(self, work: Callable[[], None]) -> None:
        self._deferred_count += 1
        self._deferred.put(work)

    def _emit_delivery(self, sample: int, delivery: _Delivery) -> None:
        decoder = self._unfinished.get(sample)
        if decoder is None:
            return
        if isinstance(delivery, BaseException):
            raise delivery
        chunk = self._text_of(sample, delivery)
        self._emit_text(chunk)
        if self._on_tokens:
            has_more = not chunk.finish_reason and not self._deferred.empty()
            self._on_tokens(delivery, decoder.detokenizer, has_more)

    def _emit_text(self, chunk: Text) -> None:
        if chunk.finish_reason:
            self._abort(chunk.sample)
        self._emit(chunk)

    def _abort(self, sample: int) -> None:
        self._aborts.pop(sample)()

    def _text_of(self, sample: int, delivery: TokenDelivery) -> Text:
        chunk = self._unfinished[sample].chunk_of(sample, delivery)
        if sample not in self._begun:
            self._begun.add(sample)
            chunk = replace(chunk, prompt_tokens=self._prompt_tokens)
        if not chunk.finish_reason:
            return chunk
        del self._unfinished[sample]
        return replace(chunk, prompt_tokens=self._prompt_tokens, cached_tokens=delivery.cached)


def _raise(error: BaseException) -> None:
    raise error
