"""The stage graph, on stages in this process and on Ray."""

import asyncio
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_core import AsyncOmni, Omni
from omni_core.api import Cores, InputError, OmniError, Progress, Text
from omni_core.runtime.coordinator import Coordinator
from support.runtime import eventually, extras, is_gone, on_both, replicas, said, say


@on_both
def test_stages_pass_chunks_on_and_share_this_process_unless_on_ray(start, on_ray):
    omni = start(extras(mark="a"), extras(mark="b", streams=False))
    assert [result.text for result in omni.generate(["x y", "z"], repeat=1)] == ["xab yab ", "zab "]
    assert {chunk.stage for chunk in omni.stream("x")} == {1}
    assert len({replicas(omni, stage)[0]["pid"] for stage in (0, 1)}) == 1 + on_ray


@on_both
def test_each_sample_goes_through_with_its_own_seed(start):
    omni = start(*({"default_sampling_params": {"seed": seed}} for seed in (40, 50)))
    assert omni.generate("0:seed 1:seed", n=3, seed=5)[0].texts == ["5 5 ", "6 6 ", "7 7 "]
    assert say(omni, "0:seed 1:seed") == ["40", "50"]


@pytest.mark.parametrize("async_chunk", [True, False])
@on_both
def test_a_stage_starts_on_the_first_chunk_unless_told_not_to(start, tmp_path, async_chunk):
    omni = start({}, {}, async_chunk=async_chunk)
    stream = omni.stream(f"first 0:wait={tmp_path}/go")
    for _ in range(10):
        assert next(stream).stage in (0, 1)
    if async_chunk:
        eventually(lambda: said(1))
    assert said(1) == ["first"] * async_chunk
    (tmp_path / "go").touch()
    list(stream)
    assert said(1) == ["first", "done"]


@on_both
def test_branches_part_and_join_under_load(start):
    join = {"inputs": [1, 2], **extras(streams=False)}
    omni = start(
        {}, extras(mark="a"), {"inputs": [0], **extras(mark="b")}, join, max_queued_chunks=1
    )
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda i: say(omni, f"{i} " * 8), range(12)))
    assert answers == [[f"{i}a"] * 8 + [f"{i}b"] * 8 for i in range(12)]


@on_both
def test_a_slow_reader_holds_the_stages_back_but_not_another_request(start, on_ray):
    omni = start({}, {}, max_queued_chunks=2)
    stream = omni.stream("x", repeat=500)
    next(stream)
    eventually(lambda: len(said(0)) >= 7)  # Two queues, one read, and one in each stage's hand.
    threading.Event().wait(0.2)
    assert len(said(0)) <= 7 + 2 * 2 * on_ray  # An actor has a queue too.
    assert say(omni, "y") == ["y"]
    assert len(list(stream)) == 499


@on_both
def test_a_full_stage_refuses_and_a_long_list_still_runs(start, tmp_path):
    omni = start({}, max_queued_requests=1)
    with ThreadPoolExecutor(2) as threads:
        held = [threads.submit(say, omni, f"0:wait={tmp_path}/go") for _ in range(2)]
        eventually(lambda: omni.status()["stages"][0]["requests"] == 2)
        with pytest.raises(OmniError, match=r"full \(`max_queued_requests`\)"):
            omni.generate("x")
        (tmp_path / "go").touch()
    assert [future.result() for future in held] == [["done"]] * 2
    assert [r.text for r in omni.generate(list("abcdefgh"))] == [f"{c} " for c in "abcdefgh"]


@on_both
def test_bad_requests_fail_alone_and_never_open_the_breaker(start):
    omni = start({"max_num_seqs": 4}, {"max_num_seqs": 4}, breaker_failures=1)
    with ThreadPoolExecutor(4) as threads:
        sent = [threads.submit(say, omni, p, repeat=20) for p in ("x", "1:reject", "refuse", "y")]
    assert [type(future.exception()) for future in sent[1:3]] == [InputError] * 2
    assert (sent[0].result(), sent[3].result()) == (["x"] * 20, ["y"] * 20)
    with pytest.raises(InputError, match=r"Unknown option 'repaet'. Did you mean 'repeat'"):
        omni.stream("x", repaet=2)
    assert omni.status()["healthy"]


@on_both
def test_the_breaker_refuses_after_repeated_failures_and_recovers(start, on_ray):
    omni = start({}, {}, {}, breaker_failures=2, breaker_cooldown=1000)
    for _ in range(2):
        with pytest.raises(OmniError if on_ray else ZeroDivisionError, match="it broke"):
            omni.generate("1:raise")
    with pytest.raises(OmniError, match=r"Stage 1 \(words\) failed 2 times in a row.*it broke"):
        omni.generate("never")
    assert "never" not in said(0)
    assert [stage["healthy"] for stage in omni.status()["stages"]] == [True, False, True]
    omni._runtime.pools[1]._breaker_open_until -= 1000
    assert say(omni, "x") == ["x"]
    assert omni.status()["healthy"]


@on_both
def test_a_stage_that_hangs_is_replaced_a_limited_number_of_times(start, tmp_path):
    broken = tmp_path / "broken"
    limits = {"step_timeout": 1, "max_restarts": 2, "breaker_cooldown": 0.2}
    omni = start({}, {**limits, **extras(broken_while=str(broken))}, {})
    broken.touch()
    with pytest.raises(OmniError, match=r"Stage 1 .* made nothing for 1 s"):
        omni.generate(f"x 1:hang={tmp_path}/go")
    eventually(lambda: replicas(omni, 1)[0]["state"] == "down")
    assert replicas(omni, 1)[0]["restarts"] >= 2
    assert not omni.status()["healthy"]
    with pytest.raises(OmniError, match=r"past its restarts.*its weights are gone"):
        omni.generate("x")
    broken.unlink()
    (tmp_path / "go").touch()
    eventually(lambda: omni.status()["healthy"])
    assert say(omni, "x") == ["x"]


@on_both
def test_a_slow_start_ends_at_its_deadline(start):
    with pytest.raises(OmniError, match=r"Stage 1 .* took over 0.2 s. Raise --stage-init-timeout"):
        start({}, {"stage_init_timeout": 0.2, **extras(start_seconds=2)})


@on_both
def test_an_edge_whose_kinds_do_not_fit_is_refused_at_start_up(start):
    with pytest.raises(InputError, match=r"Stage 1 \(words\) takes Text, but .* makes Tensors"):
        start({"kind": "tensors"}, {})


@on_both
def test_another_packages_connector_carries_an_edge_and_a_broken_one_fails_alone(start, tmp_path):
    (folder := tmp_path / "carried").mkdir()
    known = {
        "files": {"name": "Files", "extra": {"folder": str(folder)}},
        "bad": {"name": "Broken"},
    }
    omni = start({}, {"input_connectors": {"from_stage_0": "files"}}, connectors=known)
    assert say(omni, "x y z") == ["x", "y", "z"]
    assert len(list(folder.iterdir())) == 3
    with pytest.raises(OmniError, match="'Broken', of the package scripted, cannot be imported"):
        start({}, {"input_connectors": {"from_stage_0": "bad"}}, connectors=known)


@on_both
def test_every_ending_releases_the_stages_and_their_threads(deploy_file, tmp_path, on_ray):
    before, file = set(threading.enumerate()), deploy_file({}, {})
    omni = Omni(deploy=file)
    stream = omni.stream(f"1:wait={tmp_path}/never")
    pids = {replicas(omni, stage)[0]["pid"] for stage in (0, 1)} - {os.getpid()}
    next(stream)
    omni.close()
    with pytest.raises(OmniError, match="closed"):
        list(stream)
    Omni(deploy=file)
    gc.collect()
    # An actor that is busy is killed, as a worker is.
    eventually(lambda: all(len(said(stage, ".closed")) >= 2 - on_ray for stage in (0, 1)))
    eventually(lambda: all(map(is_gone, pids)))
    eventually(lambda: set(threading.enumerate()) <= before)


@on_both
def test_async_requests_run_together_and_are_aborted_queued_or_running(deploy_file, tmp_path):
    async def main():
        async with AsyncOmni(deploy=deploy_file({}, extras(mark="b"))) as omni:
            running = omni.stream(f"0:wait={tmp_path}/never", request_id="running")
            assert isinstance(await anext(running), Progress)
            queued = asyncio.ensure_future(omni.generate("queued", request_id="queued"))
            cancelled = asyncio.ensure_future(omni.generate("cancelled"))
            while (await omni.status())["stages"][0]["requests"] < 3:
                await asyncio.sleep(0.01)
            with pytest.raises(InputError, match="is running"):
                await omni.generate("x", request_id="queued")
            cancelled.cancel()
            await omni.abort("queued")
            await asyncio.wait([queued, cancelled])
            assert "aborted" in str(queued.exception())
            await omni.abort("running")
            with pytest.raises(OmniError, match="aborted"):
                [chunk async for chunk in running]
            assert said(0) == []
            results = await asyncio.gather(*(omni.generate(str(i)) for i in range(20)))
            assert [result.text for (result,) in results] == [f"{i}b " for i in range(20)]
            assert [c async for c in omni.stream("x")] == [Text(sample=0, text="xb ", stage=1)]

    asyncio.run(main())


def test_a_replica_that_registers_during_a_publication_is_published_next():
    class Member:
        def tick(self, seconds):
            pass

    first, late, published = Member(), Member(), []

    def publish(roster):
        if not published:
            coordinator.register(late)
        published.append(roster)

    coordinator = Coordinator(publish)
    coordinator.register(first)
    eventually(lambda: len(published) == 2)
    coordinator.close()
    assert published[:2] == [(first,), (first, late)]


def test_stages_take_turns_on_the_cores():
    cores, inside, most = Cores(shared=True), [], []

    def work(_):
        for _ in range(20):
            with cores.turn():
                inside.append(1)
                threading.Event().wait(0.001)
                most.append(len(inside))
                inside.pop()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert most == [1] * 60


@on_both
def test_a_paused_reader_stays_bounded_beside_others_whom_it_does_not_hold_up(start, on_ray):
    omni = start({"max_num_seqs": 4}, max_queued_chunks=2)
    streams = [omni.stream(word, repeat=500) for word in "xy"]
    for stream in streams:
        next(stream)
    assert len(say(omni, "z", repeat=200)) == 200
    assert len(said(0)) <= 200 + 2 * (4 + 2 * on_ray)


@on_both
def test_a_stream_that_is_collected_under_a_lock_is_cancelled(start):
    omni = start({})
    stream = omni.stream("0:wait=/never")
    next(stream)
    with omni._runtime.pools[0]._lock:
        del stream
    assert say(omni, "x") == ["x"]


@on_both
def test_a_lost_replica_counts_once_and_later_requests_wait_for_its_restart(start, tmp_path):
    omni = start({"max_num_seqs": 4, **extras(start_seconds=0.3)}, breaker_failures=2)
    streams = [omni.stream("x 0:wait=/never") for _ in range(4)]
    assert [next(stream).text for stream in streams] == ["x "] * 4  # So Ray retries none.
    with ThreadPoolExecutor(4) as threads:
        sent = [threads.submit(list, stream) for stream in streams]
        omni._runtime.supervisors[0].replica.lose("a test says so")
    assert all("a test says so" in str(future.exception()) for future in sent)
    with pytest.raises(InputError, match="Say something else"):
        omni.generate("refuse")
    assert say(omni, "x") == ["x"]
