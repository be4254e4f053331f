"""One step's frames are made together and fed back at once, and no request can harm another."""

from functools import partial
from types import SimpleNamespace

import torch

from omni_core.api import OmniError
from omni_core.families.qwen_omni.frames import Frame, FrameBatcher, Utterance
from omni_core.stages.text.engine import TokenDelivery

BAD_CODE, FATAL_CODE = 13, 99


def make_frames(batches, first_codes):
    codes = [first.code for first in first_codes]
    batches.append(codes)
    if FATAL_CODE in codes:
        raise torch.OutOfMemoryError
    return [OmniError("bad") if c == BAD_CODE else Frame([c], torch.tensor(c)) for c in codes]


def begin(requests):
    """Returns a batcher, the batches that it makes, its requests, and what each has been fed."""
    batches, utterances, fed = [], [], []
    maker = SimpleNamespace(speaks_last_code=False, frames=partial(make_frames, batches))
    for _ in range(requests):
        utterances.append(Utterance(sampler=None))
        fed.append([])
        utterances[-1].feed = fed[-1].append
    return FrameBatcher(maker), batches, utterances, fed


def test_a_step_is_one_batch_and_feeds_all_whose_text_has_come():
    batcher, batches, (early, late, failing, ending), fed = begin(4)
    for utterance in (early, failing, ending):
        utterance.add_input(torch.tensor(100))
    for utterance, code in ((early, 1), (late, 2), (failing, BAD_CODE)):
        batcher.deliver(utterance, TokenDelivery((code,)))
    batcher.deliver(ending, TokenDelivery((4,), "stop"))
    batcher.finish_step()
    assert batches == [[1, 2, BAD_CODE]]
    assert fed == [[101], [], [], []]
    assert [each.outputs.get_nowait() for each in (early, late)] == [([1], None), ([2], None)]
    assert isinstance(failing.outputs.get_nowait(), OmniError)
    assert ending.outputs.get_nowait() == (None, "stop")
    late.add_input(torch.tensor(200))
    assert fed == [[101], [202], [], []]


def test_a_batch_that_raises_fails_only_its_own_requests():
    batcher, batches, (lost, later), _ = begin(2)
    for utterance, code in ((lost, FATAL_CODE), (later, 1)):
        batcher.deliver(utterance, TokenDelivery((code,)))
        batcher.finish_step()
    assert batches == [[FATAL_CODE], [1]]
    assert isinstance(lost.outputs.get_nowait(), torch.OutOfMemoryError)
    assert later.outputs.get_nowait() == ([1], None)
