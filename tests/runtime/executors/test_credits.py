"""How a worker's chunks reach the driver: a step in one message, and no more than its credit."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_core.api import OmniError, Text
from omni_core.mesh.channel import Channel
from omni_core.runtime.executors import process
from omni_core.runtime.executors.base import CancelledError
from omni_core.runtime.executors.messages import Credits, StopRun, pack_chunk, unpack_chunk
from omni_core.runtime.executors.outbox import Outbox, WorkerEmitter
from support.runtime import WORKER, eventually, on_both, replicas, said, say

WINDOW = 4


@pytest.fixture
def sent(monkeypatch):
    """The messages that this process has sent on any channel."""
    messages, send = [], Channel.send

    def record(channel, message):
        send(channel, message)
        messages.append(message)

    monkeypatch.setattr(Channel, "send", record)
    return messages


def settles_at(count, expected):
    eventually(lambda: count() >= expected)
    threading.Event().wait(0.2)
    return count() == expected


def test_a_step_of_a_batch_is_one_message_and_no_chunk_is_answered(start, sent, monkeypatch):
    omni = start({"kind": "steps", "max_num_seqs": 8, **WORKER})
    chunks_in_messages, pass_on = [], process.pass_on

    def count_chunks(items, relays):
        chunks_in_messages.append(sum(isinstance(item, bytes) for _, item in items))
        return pass_on(items, relays)

    monkeypatch.setattr(process, "pass_on", count_chunks)
    prompts = ["".join(f"{letter}{step} " for step in range(40)) for letter in "abcdefgh"]
    assert [result.text for result in omni.generate(prompts)] == prompts
    assert list(filter(None, chunks_in_messages)) == [8] * 40
    # Each request gets credit back once, at half of its window of 64.
    credits = [message.passed_on for message in sent if isinstance(message, Credits)]
    assert [count for passed_on in credits for count in passed_on.values()] == [32] * 8


@on_both
def test_paused_readers_use_up_only_their_own_credit_and_still_hear_of_an_end(start):
    omni = start({"max_num_seqs": 4, **WORKER}, max_queued_chunks=WINDOW)
    streams = {word: omni.stream(word, repeat=500) for word in ("resumed", "closed", "lost")}
    for stream in streams.values():
        next(stream)
    # The driver has passed on 5, and given credit for 4 of them. One more is in the stage's hand.
    assert settles_at(lambda: len(said(0)), 3 * (4 + WINDOW + 1))
    assert say(omni, "other", repeat=300) == ["other"] * 300
    assert [chunk.text for chunk in streams["resumed"]] == ["resumed "] * 499
    streams["closed"].close()
    assert said(0).count("closed") == said(0).count("lost") == 4 + WINDOW + 1
    os.kill(replicas(omni)[0]["pid"], signal.SIGKILL)
    with pytest.raises(OmniError, match=r"killed by signal 9|actor .* was lost"):
        list(streams["lost"])


def test_large_chunks_go_one_at_a_time_and_keep_their_place_among_small_ones(start):
    omni = start({"kind": "mixed", "max_num_seqs": 2, **WORKER}, max_queued_chunks=WINDOW)
    paused = omni.stream("large", repeat=100)
    next(paused)
    # One was read, one waits for room in the queue, and one is in the stage's hand.
    assert settles_at(lambda: len(said(0)), WINDOW + 3)

    words = "small large small small large large small"
    chunks = omni.generate(words, repeat=20)[0].tensors
    arrived = [(word, t.unique().item()) for chunk in chunks for word, t in chunk.tensors.items()]
    assert arrived == [(word, number) for number, word in enumerate(words.split() * 20)]

    with pytest.raises(ValueError, match="it cannot be unpickled"):
        omni.generate("small unreadable", repeat=100)
    assert len(list(paused)) == 99
    assert replicas(omni)[0]["restarts"] == 0


def test_a_connector_holds_no_more_than_the_queue_and_one_chunk_at_each_end(start, tmp_path):
    (folder := tmp_path / "carried").mkdir()
    known = {"files": {"name": "Files", "extra": {"folder": str(folder)}}}
    reader = {"input_connectors": {"from_stage_0": "files"}}
    omni = start(WORKER, reader, connectors=known, max_queued_chunks=WINDOW)
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(say, omni, f"1:hang={tmp_path}/go" + " x" * 50)
        try:
            assert settles_at(lambda: len(list(folder.iterdir())), WINDOW + 3)
        finally:
            (tmp_path / "go").touch()
    assert answer.result() == ["done"] + ["x"] * 50


def test_a_stop_reaches_a_stage_before_its_next_chunk(start, sent, tmp_path):
    omni = start(WORKER)
    silent = omni.stream("x 0:poll")
    next(silent)
    silent.close()  # The stage emits only bare chunks, which never leave the worker.

    sent.clear()
    stream = omni.stream(f"y 0:hang={tmp_path}/go never")
    next(stream)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(stream.close)
        try:
            eventually(lambda: any(isinstance(message, StopRun) for message in sent))
            omni.stream("z")  # The worker answers this check after it has read the stop.
        finally:
            (tmp_path / "go").touch()
    assert said(0) == ["x", "y", "done"]


class HeldChannel:
    """Records each message's chunks. Sending waits while `is_open` is clear."""

    def __init__(self):
        self.batches, self.is_open = [], threading.Event()
        self.is_open.set()

    def send(self, batch):
        self.batches.append([unpack_chunk(item).text for _, item in batch.items])
        self.thread = threading.current_thread()
        self.is_open.wait()


def test_a_lone_run_sends_at_once_and_runs_that_only_call_emit_share_messages():
    control = HeldChannel()
    outbox = Outbox(control)
    first, *others = [WorkerEmitter(number, None, outbox, 64) for number in range(9)]
    for text in "ab":
        first(Text(sample=0, text=text))
        assert (control.batches.pop(), control.thread) == ([text], threading.current_thread())

    control.is_open.clear()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(first, Text(sample=0, text="c"))
        eventually(lambda: control.batches)
        for text in "de":
            for emit in others:
                emit(Text(sample=0, text=text))
        control.is_open.set()
    eventually(lambda: len(control.batches) == 2)
    assert control.batches == [["c"], ["d"] * 8 + ["e"] * 8]


def test_an_offer_is_refused_without_credit_when_large_and_after_a_stop():
    emit = WorkerEmitter(0, None, Outbox(HeldChannel()), 2)
    chunk = Text(sample=0, text="a")
    assert not emit.offer(Text(sample=0, text="a" * 2**16))
    assert [emit.offer(chunk) for _ in range(3)] == [True, True, False]
    emit.credit.note_passed_on(1)
    assert [emit.offer(chunk) for _ in range(2)] == [True, False]
    emit.credit.note_passed_on(3)
    emit.credit.stop()
    assert not emit.offer(chunk)
    with pytest.raises(CancelledError):
        emit(chunk)


def test_every_field_of_a_text_crosses():
    counts = {"request": 1, "stage": 2, "sample": 3, "prompt_tokens": 4, "cached_tokens": 5}
    chunk = Text(text="é\ud800", tokens=(6, 7), finish_reason="stop", **counts)
    assert unpack_chunk(pack_chunk(chunk)) == chunk
