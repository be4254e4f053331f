"""Which replica a pool chooses, and that choosing does not grow with their number."""

import random
from contextlib import ExitStack

import pytest

from omni_core.api import Text
from omni_core.config.deploy.resolved import StageConfig, Supervision
from omni_core.runtime.executors.base import StageInfo
from omni_core.runtime.pool import Pool
from omni_core.runtime.replica import Replica

ABOUT = StageInfo(
    makes=Text, takes=(), streams_input=False, options=(), concurrency=3, effective={}
)


class Watched(Replica):
    reads = 0

    def __getattribute__(self, name):
        Watched.reads += 1
        return super().__getattribute__(name)


def replica():
    return Watched(0, None, ABOUT, Supervision())


def pool_of(count):
    config = StageConfig(stage_id=0, kind="words", model=None, replicas=((),) * count)
    pool, roster = Pool(config, Supervision()), [replica() for _ in range(count)]
    pool.publish(roster)
    return pool, roster


@pytest.mark.parametrize("count", [1, 2, 7, 40])
@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_that_of_a_plain_scan(count, seed):
    (pool, roster), running, draw = pool_of(count), [], random.Random(seed)
    for step in range(3000):
        live = [member for member in roster if member.loss is None]
        expected = min(live, key=lambda member: (member.load, member.last_used), default=None)
        assert pool.least_loaded() is expected
        luck, arrivals = draw.random(), 0.7 if step % 600 < 300 else 0.3
        if luck < 0.01 and live:
            draw.choice(live).lose("it died")  # The pool is told only later.
        elif luck < 0.02:
            roster = live + [replica() for _ in range(draw.randint(0, count - len(live)))]
            pool.publish(roster)
        elif luck < arrivals and expected and expected.load < ABOUT.concurrency:
            running.append(request := ExitStack())
            assert request.enter_context(pool.place(bool)) is expected
        elif running:
            running.pop(draw.randrange(len(running))).close()


@pytest.mark.parametrize("busy", [0, 0.5, 2.5])
def test_a_request_looks_at_as_few_of_1000_replicas_as_of_2(busy):
    def reads_for_a_request(count, requests=4000):
        pool, _ = pool_of(count)
        with ExitStack() as others:
            for _ in range(int(busy * count)):
                others.enter_context(pool.place(bool))
            Watched.reads = 0
            for _ in range(requests):
                pool.least_loaded()
                with pool.place(bool):
                    pass
            assert len(pool._ranking) <= 4 * count + 1
            return Watched.reads / requests

    assert 0 < reads_for_a_request(1000) < 1.5 * reads_for_a_request(2)
