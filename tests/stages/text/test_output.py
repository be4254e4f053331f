"""From an engine's deliveries to `emit`, with the test as the engine."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from omni_core.api import Emitter, Text
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.engine import TokenDelivery
from omni_core.stages.text.output import OutputThread, SampleDecoder, TextAnswer
from support.runtime import eventually


class Reader(Emitter):
    """Reads one request, whose tokens are characters. It writes what happens to a shared log."""

    def __init__(self, log, requests, output_thread, samples=1, stops=()):
        self.log, self.chunks, self.aborted, self.delivers = log, [], [], []
        self.has_room = threading.Event()
        self.has_room.set()
        detokenizers = [SampleDecoder(Detokenizer(self.decode, stops)) for _ in range(samples)]
        answer = TextAnswer(detokenizers, 7, self)
        self.ended = requests.submit(answer.run, self.submit, output_thread)
        eventually(lambda: len(self.delivers) == samples)

    def decode(self, tokens):
        return bytes(tokens).decode()

    def submit(self, sample, deliver):
        self.delivers.append(deliver)
        return lambda: self.aborted.append(sample)

    def deliver(self, text, finish_reason=None, sample=0):
        self.delivers[sample](TokenDelivery(tuple(text.encode("latin-1")), finish_reason))

    def __call__(self, chunk):
        if isinstance(chunk, Text):
            self.has_room.wait()
            self.log.append("emit")
            self.chunks.append(chunk)

    def offer(self, chunk):
        if not self.has_room.is_set():
            self.log.append("refuse")
            return False
        self.log.append("offer")
        self.chunks.append(chunk)
        return True

    def flush(self):
        self.log.append("flush")

    def text(self, sample=0):
        self.ended.result(120)
        return "".join(chunk.text for chunk in self.chunks if chunk.sample == sample)


@pytest.fixture
def output_thread():
    with closing(OutputThread()) as thread:
        yield thread


@pytest.fixture
def log():
    return []


@pytest.fixture
def reader(log, output_thread):
    readers = []
    with ThreadPoolExecutor(8) as requests:

        def start(**settings):
            readers.append(Reader(log, requests, output_thread, **settings))
            return readers[-1]

        yield start
        for unfinished in readers:
            unfinished.has_room.set()
            unfinished.delivers[-1](RuntimeError("The test is over."))


def test_a_step_is_offered_whole_before_any_of_it_is_flushed(reader, log):
    holder, *readers = [reader() for _ in range(5)]
    is_held, released = threading.Event(), threading.Event()
    holder.flush = lambda: is_held.set() or released.wait()
    holder.deliver("x")
    is_held.wait()
    log.clear()
    for each, text in zip(readers, "abcd", strict=True):
        each.deliver(text, "length")
    released.set()
    assert [each.text() for each in readers] == list("abcd")
    eventually(lambda: len(log) == 8)
    assert log == ["offer"] * 4 + ["flush"] * 4
    last = Text(sample=0, text="a", tokens=(97,), finish_reason="length", prompt_tokens=7)
    assert readers[0].chunks == [last]


def test_a_reader_that_is_behind_keeps_its_order_and_holds_up_no_other(reader, log):
    slow, quick = reader(), reader()
    slow.has_room.clear()
    for text in "abc":
        slow.deliver(text)
    quick.deliver("z", "length")
    assert quick.text() == "z"
    assert log.count("refuse") == 1, "a later chunk could have overtaken the refused one"
    slow.has_room.set()
    eventually(lambda: len(slow.chunks) == 3)
    eventually(lambda: slow.deliver("d") or log.count("offer") > 1)  # It has caught up.
    slow.deliver("e", "length")
    assert slow.text().replace("d", "") == "abce"


def test_a_stop_string_aborts_its_sample_and_drops_the_later_tokens(reader):
    answer = reader(samples=2, stops=["!"])
    for text in "a!b":
        answer.deliver(text)
    assert eventually(lambda: answer.aborted) == [0]
    answer.deliver("c", "length", sample=1)
    assert (answer.text(0), answer.text(1), answer.aborted) == ("a", "c", [0, 1])


def test_an_error_of_the_engine_or_the_tokenizer_fails_only_its_own_request(reader):
    failed, undecodable, other = reader(samples=2), reader(), reader()
    failed.delivers[0](ZeroDivisionError())
    undecodable.deliver("\xff")
    other.deliver("a", "length")
    assert isinstance(failed.ended.exception(120), ZeroDivisionError)
    assert sorted(failed.aborted) == [0, 1]
    assert isinstance(undecodable.ended.exception(120), UnicodeDecodeError)
    assert other.text() == "a"
