"""Sleep and wake, on scripted stages: in this process, in workers, on several ranks and on Ray."""

import asyncio
import gc
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_core import AsyncOmni, StageAsleepError, StillBusyError, WakeError, explain, optimize
from omni_core.api import InputError, OmniError
from omni_core.cli import main
from omni_core.config.parallel import Parallel
from support.runtime import WORKER, eventually, extras, is_gone, on_both, replicas, said, say

NAPS = {"kind": "naps"}


def stage(omni, index=0):
    return omni.status()["stages"][index]


def levels(acks):
    return {ack.stage_id: ack.metadata["level"] for ack in acks}


@pytest.fixture(autouse=True, scope="module")
def frozen_again():
    """A sleep at level 2 thaws the libraries' objects, which would slow every later collection."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_any_stage_sleeps_by_being_closed_and_refuses_by_name(start, caplog):
    omni = start({"breaker_failures": 1})
    assert levels(omni.sleep(level=1)) == {0: 2}
    assert "Stage 0 (words) sleeps at level 2, since this kind of stage" in caplog.text
    assert said(0, ".closed") == ["closed"]
    for _ in range(3):
        with pytest.raises(StageAsleepError, match=r"Stage 0 \(words\) is asleep. .*wake_up"):
            say(omni, "a")
    with pytest.raises(StageAsleepError):
        optimize(omni)
    assert "cannot report: it is asleep" in explain(omni)
    assert omni.status()["healthy"]
    assert (stage(omni)["state"], stage(omni)["sleep_level"]) == ("asleep", 2)
    assert (replicas(omni)[0]["state"], replicas(omni)[0]["pid"]) == ("asleep", None)

    assert levels(omni.wake_up()) == {0: 2}
    assert say(omni, "a") == ["a"]
    assert (stage(omni)["state"], stage(omni)["sleep_level"]) == ("awake", None)
    assert replicas(omni)[0]["restarts"] == 0
    assert omni.wake_up() == []


def test_repeated_calls_change_nothing_but_may_deepen_the_sleep(start):
    omni = start(NAPS)
    assert [levels(omni.sleep([0], level)) for level in (1, 1, 2, 1)] == [{0: 1}] * 2 + [{0: 2}] * 2
    assert (said(0, ".naps"), said(0, ".closed")) == (["sleep0"], ["closed"])
    omni.wake_up([0])
    assert say(omni, "a") == ["a"]


@pytest.mark.parametrize("engine", ["embedded", "vllm"])
def test_the_key_is_omnis_own_on_either_text_engine(tmp_path, capsys, engine):
    stage = {"stage_id": 0, "kind": "text", "engine": engine, "enable_sleep_mode": True}
    (file := tmp_path / "deploy.yaml").write_text(json.dumps({"stages": [stage]}))
    main(["plan", "--deploy", str(file), "--platform", "cuda", "--json"])
    (planned,) = json.loads(capsys.readouterr().out)["stages"]
    assert planned["enable_sleep_mode"] is True
    assert planned["not_applying"] == []
    assert planned["engine_args"] == {}


def test_bad_arguments_put_nothing_to_sleep(start):
    omni = start({})
    for arguments, message in [
        ({"stage_ids": [0, 7]}, "no stage 7. Choose from: 0"),
        ({"stage_ids": 0}, "must be a list"),
        ({"stage_ids": [False]}, "must be a list"),
        ({"level": 0}, "no sleep `level` 0"),
        ({"timeout": float("nan")}, "`timeout` must be"),
    ]:
        with pytest.raises(InputError, match=message):
            omni.sleep(**arguments)
    assert omni.sleep([]) == []
    assert say(omni, "a") == ["a"]


def test_running_queued_and_pending_requests_all_finish_first(start, threads, tmp_path):
    omni = start({}, NAPS)
    gate = tmp_path / "gate"
    # Of a call's many prompts, only the first few are in a stage's queue at a time.
    prompts = [f"0:wait={gate} first", *(f"word{number}" for number in range(6))]
    batch = threads.submit(omni.generate, prompts)
    eventually(lambda: stage(omni)["requests"] == 2)
    queued = threads.submit(say, omni, "queued")
    eventually(lambda: stage(omni)["requests"] == 3)

    with pytest.raises(StillBusyError, match=r"Stage 0 \(words\) still has a request"):
        omni.sleep(timeout=0.05)
    assert [stage(omni, index)["state"] for index in (0, 1)] == ["awake", "awake"]

    sleeping = threads.submit(omni.sleep, [1], 1)
    eventually(lambda: stage(omni, 1)["state"] == "draining")
    with pytest.raises(StageAsleepError, match=r"Stage 1 \(naps\) is going to sleep"):
        say(omni, "late")
    assert said(1, ".naps") == []
    gate.touch()
    assert levels(sleeping.result()) == {1: 1}
    assert [result.text.split()[-1] for result in batch.result()] == ["first", *prompts[1:]]
    assert queued.result() == ["queued"]


def test_calls_and_requests_from_many_threads_are_served_or_refused(start, threads):
    omni = start(NAPS | {"max_num_seqs": 2, "breaker_failures": 1})

    def switch():
        for _ in range(4):
            omni.sleep(level=1)
            omni.wake_up()

    switches = [threads.submit(switch) for _ in range(2)]

    def ask():
        while not all(each.done() for each in switches):
            try:
                assert say(omni, "a") == ["a"]
            except StageAsleepError:
                time.sleep(0.005)

    for work in [*(threads.submit(ask) for _ in range(3)), *switches]:
        work.result()
    events = said(0, ".naps")
    assert events == ["sleep0", "wake0"] * (len(events) // 2)
    assert say(omni, "a") == ["a"]


@pytest.mark.parametrize("level", [1, 2])
def test_a_failed_wake_leaves_the_stage_asleep_to_be_woken_later(start, tmp_path, level):
    obstacle = tmp_path / "obstacle0"
    omni = start(NAPS | extras(full_while=str(tmp_path / "obstacle"), broken_while=str(obstacle)))
    omni.sleep(level=level)
    obstacle.touch()
    for _ in range(2):
        with pytest.raises(WakeError, match=r"still asleep: .*(is full|weights are gone)"):
            omni.wake_up()
        assert (stage(omni)["state"], stage(omni)["sleep_level"]) == ("asleep", level)
    obstacle.unlink()
    omni.wake_up()
    assert say(omni, "a") == ["a"]


def test_a_stage_that_is_past_its_restarts_sleeps_and_starts_afresh(start, tmp_path):
    broken = tmp_path / "broken"
    omni = start({"max_restarts": 0, "breaker_cooldown": 600} | extras(broken_while=str(broken)))
    omni._runtime.supervisors[0].replica.lose("a test said so")
    eventually(lambda: replicas(omni)[0]["state"] == "down")
    assert levels(omni.sleep(level=1)) == {0: 2}
    omni.wake_up()
    assert say(omni, "a") == ["a"]


@on_both
def test_a_worker_sleeps_at_either_level_and_may_die_meanwhile(start):
    omni = start(NAPS | WORKER | {"heartbeat_timeout": 3})
    (pid,) = map(int, say(omni, "0:pid"))
    assert levels(omni.sleep(level=1)) == {0: 1}
    assert replicas(omni)[0]["pid"] == pid
    omni.wake_up()
    assert say(omni, "0:pid") == [str(pid)]

    omni.sleep(level=1)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: stage(omni)["sleep_level"] == 2)
    assert (replicas(omni)[0]["state"], replicas(omni)[0]["restarts"]) == ("asleep", 0)
    omni.wake_up()
    (second,) = map(int, say(omni, "0:pid"))
    assert (second != pid, replicas(omni)[0]["restarts"]) == (True, 1)

    assert levels(omni.sleep()) == {0: 2}
    eventually(lambda: is_gone(second))
    omni.wake_up()
    (third,) = map(int, say(omni, "0:pid"))
    omni.sleep(level=1)
    omni.close()
    eventually(lambda: is_gone(third))
    with pytest.raises(OmniError, match="closed"):
        omni.wake_up()


@on_both
def test_ranks_wake_together_or_not_at_all_and_one_may_die(start, threads, tmp_path, monkeypatch):
    # No key gives ranks to a scripted kind.
    monkeypatch.setattr(Parallel, "of_stage", lambda values: Parallel(tensor=2))
    full, slow = tmp_path / "full", tmp_path / "slow"
    omni = start(NAPS | WORKER | extras(full_while=str(full), slow_while=str(slow)))
    first, second = (rank.pid for rank in omni._runtime.supervisors[0].executor.ranks)
    omni.sleep(level=1)
    (tmp_path / "full1").touch()
    with pytest.raises(WakeError, match="The device is full"):
        omni.wake_up()
    assert said(0, ".naps") == ["sleep0", "sleep1", "wake0", "sleep0"]
    (tmp_path / "full1").unlink()

    (tmp_path / "slow1").touch()
    waking = threads.submit(omni.wake_up)
    eventually(lambda: "waking1" in said(0, ".naps"))
    with pytest.raises(StageAsleepError, match="is waking"):
        say(omni, "a")
    os.kill(second, signal.SIGKILL)
    waking.result()
    assert say(omni, "a") == ["a"]
    eventually(lambda: is_gone(first))


def test_closing_ends_a_wake_that_hangs(start, threads, tmp_path):
    omni = start(NAPS | extras(slow_while=str(tmp_path / "slow")))
    omni.sleep(level=1)
    (tmp_path / "slow0").touch()
    waking = threads.submit(omni.wake_up)
    eventually(lambda: "waking0" in said(0, ".naps"))
    omni.close()
    with pytest.raises(OmniError, match="This Omni is closed"):
        waking.result()
    (tmp_path / "slow0").unlink()


def test_a_cancelled_task_does_not_leave_a_stage_half_asleep(deploy_file, tmp_path):
    async def scenario():
        async with AsyncOmni(deploy=deploy_file(NAPS)) as omni:

            async def until(key, value):
                while (await omni.status())["stages"][0][key] != value:
                    await asyncio.sleep(0.01)

            request = asyncio.create_task(omni.generate(f"0:wait={tmp_path / 'gate'}"))
            await until("requests", 1)
            sleeping = asyncio.create_task(omni.sleep(level=1))
            await until("state", "draining")
            sleeping.cancel()
            (tmp_path / "gate").touch()
            assert (await request)[0].text == "done "
            await until("state", "asleep")
            with pytest.raises(StageAsleepError):
                await omni.generate("a")
            assert levels(await omni.wake_up()) == {0: 1}
            assert (await omni.generate("a"))[0].text == "a "

    asyncio.run(asyncio.wait_for(scenario(), 120))
