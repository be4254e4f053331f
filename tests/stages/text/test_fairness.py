"""No long prompt or large `n` starves a short request. Steps are counted, never timed."""

import asyncio
import random
import threading
from contextlib import ExitStack

import pytest
import torch

from omni_core import Omni
from omni_core.api import Text
from omni_core.config.deploy.resolved import StageConfig, Supervision
from omni_core.runtime.executors.base import StageInfo
from omni_core.runtime.pool import Pool
from omni_core.runtime.replica import Replica
from omni_core.stages.text.engine import Prompt
from omni_core.stages.text.scheduler import Scheduler, SchedulerConfig, Sequence
from omni_core.stages.text.vllm_slots import SequenceSlots
from support.runtime import eventually
from support.text import save_model

KV_BLOCK_TOKENS = 16
STEP = 256
DEFAULTS = {"max_num_seqs": 16, "max_num_batched_tokens": STEP, "replayable": True}
DEFAULTS |= {"enable_chunked_prefill": True, "enable_prefix_caching": True}


class Simulation:
    """The real scheduler, with a KV cache that holds each position's whole history as a number."""

    def __init__(self, blocks=4096, **policy):
        self.scheduler = Scheduler(SchedulerConfig(**DEFAULTS | policy), blocks, KV_BLOCK_TOKENS)
        self.sizes, self._lengths, self._cache = [], {}, {}

    def add(self, tokens, n=1, length=20, salt=None):
        prompt = Prompt(tokens=tokens, cache_salt=salt)
        added = [Sequence(list(tokens), len(tokens), None, print, prompt) for _ in range(n)]
        self._lengths |= dict.fromkeys(added, length)
        self.scheduler.waiting.extend(added)
        return added

    def step(self):
        batch = self.scheduler.schedule()
        assert len(batch) <= self.scheduler.config.max_num_seqs
        self.sizes.append(sum(len(piece.tokens) for piece in batch.values()))
        for sequence, piece in batch.items():
            for position in range(piece.position, piece.position + len(piece.tokens)):
                self._cache[self._slot(piece, position)] = self._entry(sequence, position)
        for sequence, piece in batch.items():
            if piece.is_last:
                for position in range(len(sequence.tokens)):
                    assert self._cache[self._slot(piece, position)] == self._entry(
                        sequence, position
                    )
                sequence.tokens.append(random.randrange(9))
                sequence.ended = sequence.generated == self._lengths[sequence]

    def steps_until(self, condition, each_step=bool, most=5000):
        start = len(self.sizes)
        while not condition():
            assert len(self.sizes) - start < most
            each_step()
            self.step()
        return len(self.sizes) - start

    def finish(self):
        return self.steps_until(lambda: all(sequence.ended for sequence in self._lengths))

    def _slot(self, piece, position):
        return piece.blocks[position // KV_BLOCK_TOKENS], position % KV_BLOCK_TOKENS

    def _entry(self, sequence, position):
        tokens = sequence.tokens
        return sequence.prompt.cache_salt, position, tokens[0], tokens[position]


def words(count, first):
    return [first] + [7] * (count - 1)


@pytest.mark.parametrize("head_start", [0, 1, 3])
@pytest.mark.parametrize(("length", "n"), [(2000, 1), (47, 16), (47, 64), (2000, 16)])
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_hi_is_answered_in_the_next_step(length, n, head_start, enable_prefix_caching):
    simulation = Simulation(enable_prefix_caching=enable_prefix_caching)
    simulation.add(words(length, 1), n)
    for _ in range(head_start):
        simulation.step()
    (hi,) = simulation.add(words(31, 2))
    assert simulation.steps_until(lambda: hi.generated) == 1
    assert simulation.sizes[-1] <= (STEP // 2 if length > STEP else STEP)
    assert simulation.steps_until(lambda: hi.ended) == 19


def test_a_stream_of_short_requests_starves_no_long_one():
    simulation, firsts = Simulation(), iter(range(2, 10**6))
    (long,) = simulation.add(words(2000, 1))

    def arrive():
        simulation.add(words(250, next(firsts)), length=1)

    assert simulation.steps_until(lambda: long.generated, arrive) <= 2000 / (STEP / 4) + 1


def test_a_long_prompt_that_waits_for_blocks_is_overtaken_only_so_often():
    simulation, firsts = Simulation(blocks=20), iter(range(2, 10**6))
    simulation.add(words(20, 0), length=3)
    simulation.step()
    (long,), (hi,) = (
        simulation.add(words(19 * KV_BLOCK_TOKENS, 1)),
        simulation.add(words(20, 10**6)),
    )
    assert simulation.steps_until(lambda: hi.generated) == 1
    simulation.steps_until(
        lambda: long.generated, lambda: simulation.add(words(20, next(firsts)), length=3), most=40
    )


@pytest.mark.parametrize(
    ("length", "n", "steps", "tokens"),
    [(2000, 1, 8 + 19, 2000 + 19), (37, 16, 20, 32 + 16 * 24), (2001, 16, 8 + 19, 2000 + 16 * 20)],
)
def test_alone_a_request_takes_no_extra_step_or_token(length, n, steps, tokens):
    simulation = Simulation()
    simulation.add(words(length, 1), n)
    assert (simulation.finish(), sum(simulation.sizes)) == (steps, tokens)


def test_prompts_that_arrive_together_read_their_common_start_once():
    simulation = Simulation()
    for last in range(10, 18):
        simulation.add(words(1024, 1) + [last] * last, length=1)
    simulation.finish()
    assert sum(simulation.sizes) == 1024 + sum(range(10, 18))


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_ends_with_the_right_cache_and_every_block_given_back(seed):
    draw = random.Random(seed)
    policy = {name: draw.random() < 0.7 for name in DEFAULTS if name.startswith("enable")}
    policy |= {"max_num_seqs": draw.choice([1, 3, 16])}
    policy |= {"max_num_batched_tokens": draw.choice([1, 7, 64])}
    simulation = Simulation(blocks := draw.choice([9, 20, 400]), **policy)
    for _ in range(12):
        prompt, salt = words(draw.randint(1, 100), draw.randrange(3)), draw.choice(["a", "b"])
        simulation.add(prompt, draw.choice([1, 1, 5]), draw.randint(1, 30), salt)
        for _ in range(draw.randrange(6)):
            simulation.step()
    simulation.finish()
    simulation.step()
    assert simulation.scheduler.blocks.free == blocks
    if policy["enable_chunked_prefill"]:
        assert max(simulation.sizes) <= policy["max_num_batched_tokens"]


def test_after_a_failed_step_nobody_keeps_the_blocks_that_it_never_wrote():
    simulation = Simulation(max_num_batched_tokens=40)
    simulation.add(words(40, 1), n=2)
    failed = simulation.scheduler.schedule()
    assert (len(failed), len(simulation.scheduler.running)) == (1, 2)
    simulation.scheduler.discard(failed)
    for sequence in failed:
        sequence.ended = True
    simulation.finish()


def test_a_free_place_goes_to_the_call_that_holds_the_fewest():
    about = StageInfo(
        makes=Text, takes=(), streams_input=False, options=(), concurrency=2, effective={}
    )
    pool = Pool(StageConfig(stage_id=0, kind="words", model=None, replicas=((),)), Supervision())
    pool.publish([Replica(0, None, about, Supervision())])
    many, hi, served, threads = lambda: None, lambda: None, [], []

    def wait_for_a_place(call):
        with pool.place(call):
            served.append(call)

    with pool.place(many):
        with pool.place(many):
            for call in (many, many, hi):
                threads.append(threading.Thread(target=wait_for_a_place, args=[call]))
                threads[-1].start()
                eventually(lambda: len(pool._waiters) == len(threads))
        for thread in threads:
            thread.join()
    assert served == [hi, many, many]


@pytest.mark.parametrize(("max_num_seqs", "at_once"), [(1, 1), (4, 3), (32, 30)])
def test_a_large_n_leaves_one_of_vllms_places_for_hi(max_num_seqs, at_once):
    async def run():
        places, started, may_end = SequenceSlots(max_num_seqs), [], asyncio.Event()

        async def sample(group):
            async with places.hold(group):
                started.append(group)
                await may_end.wait()

        tasks = [asyncio.create_task(sample(group)) for group in ["many"] * 64 + ["hi"]]
        await asyncio.sleep(0)
        assert started == ["many"] * at_once + ["hi"]
        for aborted in (tasks[0], tasks[63]):  # One holds a place, and one waits.
            aborted.cancel()
        may_end.set()
        await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60)
        assert started.count("many") == 63

    asyncio.run(run())


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    with Omni(save_model(folder, "llama", torch.float32, max_position_embeddings=4096)) as omni:
        yield omni


@pytest.mark.parametrize(
    "others",
    [
        [{"prompt": " fog" * 2000, "max_tokens": 2}],
        [{"prompt": "Once", "n": 16, "max_tokens": 5}],
        [{"prompt": "Once", "max_tokens": 5}] * 16,  # As a pipeline sends a request's samples.
    ],
    ids=["long", "n", "samples"],
)
def test_through_the_runtime_hi_takes_two_steps_and_no_seed_is_moved(omni, others, monkeypatch):
    engine, options = omni._stage.engine, {"seed": 5, "temperature": 1.0, "ignore_eos": True}
    crowd, step = sum(other.get("n", 1) for other in others), engine._step
    hi, steps, is_running = {"prompt": "Hi", "max_tokens": 3}, [], threading.Event()
    texts = {}

    def arrived():
        return len({*list(engine.scheduler.waiting), *engine.scheduler.running})

    def held_step(batch):
        """The first step waits for the crowd, and the second for "Hi"."""
        if len(steps) == 1:
            is_running.set()
        if len(steps) < 2:
            eventually(lambda: arrived() == crowd + len(steps))
        steps.append([sequence.prompt.cache_salt for sequence in batch])
        step(batch)

    def ask(number, request, salt):
        texts[number] = omni.generate(**request, **options, cache_salt=salt)[0].texts

    monkeypatch.setattr(engine, "_step", held_step)
    with ExitStack() as stack:
        for number, request in enumerate([*others, hi]):
            if request is hi:
                assert is_running.wait(60)
            salt = "hi" if request is hi else "crowd"
            (thread := threading.Thread(target=ask, args=[number, request, salt])).start()
            stack.callback(thread.join)
    monkeypatch.undo()
    assert "hi" in steps[2]
    assert texts[0] == omni.generate(**others[0], **options)[0].texts
    assert texts[len(others)] == omni.generate(**hi, **options)[0].texts
