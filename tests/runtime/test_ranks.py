"""A replica of several ranks: real processes, on gloo."""

import os
import shutil
import signal
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing, suppress
from datetime import timedelta
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from omni_core import Omni
from omni_core.api import Cores, InputError, OmniError, Progress, Request
from omni_core.config.deploy.runnable import refuse_unrunnable
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.mesh.outcomes import OutOfStepError
from omni_core.mesh.world import Mesh
from omni_core.runtime.executors.base import Heartbeat, StageError
from omni_core.runtime.executors.placement import place_workers, visible_cores
from omni_core.runtime.executors.ranks import RanksExecutor
from omni_core.runtime.executors.serving import portable
from omni_core.stages.diffusion.batching import Batch, BatchMember
from omni_core.stages.diffusion.lockstep import Lockstep
from omni_core.stages.diffusion.model import LoadedModel
from support import models
from support import omni as command
from support.deploy import backends, one, resolved
from support.loaded import load
from support.loras import save_lora
from support.ranks import World
from support.runtime import eventually, is_gone, replicas


def _teams(ranks):
    groups = ranks.ulysses, ranks.pipeline, ranks.cfg, ranks.vae, ranks.weights
    return [list(group.members) for group in groups]


def test_four_ranks_form_teams_along_each_degree(tmp_path):
    world = World(4, tmp_path)
    try:
        # Ulysses, pipeline, guidance, VAE, and those that hold the same blocks.
        assert world.run(_teams, ulysses=2, cfg=2, vae=2)[3] == [
            [2, 3], [3], [1, 3], [2, 3], [0, 1, 2, 3]
        ]  # fmt: skip
        assert world.run(_teams, ulysses=2, pipeline=2)[1] == [[0, 1], [1, 3], [1], [1], [0, 1]]
        assert world.run(_teams, vae=4)[2] == [[2], [2], [2], [0, 1, 2, 3], [0, 1, 2, 3]]
    finally:
        world.close()


def _batches(ranks, scripts):
    """A script says what happens at a step: "1:2:refuse" is rank 1 refusing at step 2."""
    group, steps, outcomes = ranks.ulysses, [], []

    def serve(batch):
        for step in range(4):
            steps.append(step)
            batch.send(Progress(step=step, total=4))
            match batch.members[0].request.options.get(f"{group.rank}:{step}"):
                case "refuse":
                    raise InputError("It is bad.")
                case "break":
                    raise ZeroDivisionError("it broke")
            if "alone" not in batch.members[0].request.options:
                assert group.sum(torch.ones(1)) == 2

    def emit(chunk):
        if script.get("cancel") == chunk.step:
            raise KeyboardInterrupt

    lockstep = Lockstep(ranks, serve, patience=1)
    for script in scripts:
        batch = Batch([BatchMember(Request(seed=0, options=script), emit, None, 1)], Cores())
        steps.clear()
        try:
            lockstep.serve(None if group.rank else batch)
            outcomes.append((len(steps), "done"))
        except BaseException as error:
            outcomes.append((len(steps), f"{type(error).__name__} {error}".strip()))
    return outcomes, lockstep.cause_of_death


def test_a_request_ends_on_every_rank_at_once_and_the_next_one_works(two_ranks):
    scripts = [
        {"cancel": 1},
        {"0:2": "refuse", "1:2": "refuse"},
        {"1:0": "refuse", "alone": True},
        {"1:3": "break", "alone": True},
        {"0:1": "break", "alone": True},
        {},
    ]
    (first, death), (second, _) = two_ranks.run(_batches, scripts, ulysses=2)
    assert death is None
    assert first == [
        (2, "BatchCancelledError"),
        (3, "InputError It is bad."),
        (2, "InputError On rank 1: It is bad."),
        (4, "RuntimeError On rank 1: ZeroDivisionError: it broke"),
        (2, "ZeroDivisionError it broke"),
        (4, "done"),
    ]
    assert [steps for steps, _ in second] == [2, 3, 1, 4, 3, 4]


def _left_in_a_collective(ranks):
    def serve(batch):
        if ranks.ulysses.rank:
            raise MemoryError("no room")

    # Its collective is one that returns before it has run, as an accelerator's does.
    ranks.ulysses.calls += not ranks.ulysses.rank
    lockstep = Lockstep(ranks, serve, patience=60)
    with pytest.raises(OutOfStepError, match="out of step"):
        lockstep.serve(None if ranks.ulysses.rank else Batch([], Cores()))
    return lockstep.cause_of_death


def test_ranks_that_made_different_collective_calls_ask_to_be_restarted(two_ranks):
    first, second = two_ranks.run(_left_in_a_collective, ulysses=2)
    assert "On rank 1: MemoryError: no room" in first
    assert "MemoryError: no room" in second


def _unanswered(ranks):
    def serve(batch):
        raise MemoryError("no room")

    if ranks.ulysses.rank:
        ranks.control.broadcast_value(0, None)
        # It went on to agree on a VAE's tiles. Taken for a meeting, that would abort the process.
        agreeing = ranks.control.all_gather(torch.zeros(2), torch.zeros(1), async_op=True)
        with suppress(RuntimeError):
            agreeing.wait(timedelta(seconds=1))
        return None
    lockstep = Lockstep(ranks, serve, patience=0.5)
    with pytest.raises(OutOfStepError, match="out of step"):
        lockstep.serve(Batch([], Cores()))
    return lockstep.cause_of_death


def test_a_rank_that_fails_alone_does_not_wait_for_ever(two_ranks):
    assert "MemoryError: no room" in two_ranks.run(_unanswered, ulysses=2)[0]
    two_ranks.close()


def _after_a_lone_failure(ranks):
    held, recover = [], Mock()

    def serve(batch):
        activations = torch.zeros(1)
        held.append(weakref.ref(activations))
        if ranks.ulysses.rank:
            raise MemoryError("no room")

    lockstep = Lockstep(ranks, serve, patience=60, recover=recover)
    with pytest.raises(Exception, match="no room"):
        lockstep.serve(None if ranks.ulysses.rank else Batch([], Cores()))
    return held[0](), recover.call_count


def test_a_failure_frees_its_tensors_and_every_rank_plans_anew(two_ranks):
    assert two_ranks.run(_after_a_lone_failure, ulysses=2) == [(None, 1)] * 2


def _unseeded(ranks, folder):
    torch.seed()
    platform = open_platform("cpu").platform
    with LoadedModel(folder, resolve({}), platform, None, ranks).serving(Request(seed=5)):
        return torch.rand(4).tolist()


def test_ranks_draw_alike_where_a_pipeline_passes_no_generator(two_ranks, checkpoint):
    first, second = two_ranks.run(_unseeded, str(checkpoint("stable_diffusion")), vae=2)
    assert first == second


def stand_ins():
    """An executor of two ranks that are mocks."""
    stage = one("ulysses_degree: 2", "diffusion")
    return closing(RanksExecutor(stage, lambda *_: Mock(heartbeat=Heartbeat)))


def test_a_replica_is_lost_as_soon_as_its_ranks_are_out_of_step(here):
    with stand_ins() as replica:
        replica.ranks[0].run.side_effect = portable(OutOfStepError("it fell out of step (no room)"))
        with pytest.raises(StageError):
            replica.run(None, None, print)
        with pytest.raises(StageError, match=r"^it fell out of step.*no room"):
            replica.heartbeat()


def test_an_error_that_only_quotes_those_words_loses_no_replica(here):
    quoted = ValueError("Cannot draw 'it fell out of step with the other ranks'")
    with stand_ins() as replica:
        replica.ranks[0].run.side_effect = portable(quoted)
        with pytest.raises(StageError):
            replica.run(None, None, print)
        replica.heartbeat()


def test_a_rank_that_cannot_start_is_named(here):
    with stand_ins() as replica:
        replica.ranks[1].start.side_effect = StageError("it has no device")
        with pytest.raises(StageError, match="on rank 1, it has no device"):
            replica.start()


def _loading(ranks, folders):
    with pytest.raises(InputError) as refusal:
        load(folders[ranks.control.rank], ranks)
    return str(refusal.value)


def test_ranks_with_different_copies_of_a_model_are_refused(two_ranks, checkpoint, tmp_path):
    other = shutil.copytree(folder := checkpoint("stable_diffusion"), tmp_path / "other")
    models.shaken(models.conditional_unet()).save_pretrained(other / "unet")
    for message in two_ranks.run(_loading, [folder, other], cfg=2):
        assert "Ranks 0 and 1 have different weights" in message


def _serving_with_a_lora(ranks, folder, homes):
    model = load(folder, ranks)
    with chdir(homes[ranks.control.rank]):  # As if on a node of its own.
        try:
            with model.serving(Request(seed=0, options={"lora": "a.safetensors"})):
                return "served"
        except InputError as error:
            return str(error)


def test_ranks_with_different_copies_of_a_lora_are_refused(two_ranks, checkpoint, tmp_path):
    for name, seed in (("first", 0), ("other", 1)):
        (tmp_path / name).mkdir()
        save_lora(tmp_path / name / "a.safetensors", {"unet": models.conditional_unet()}, seed)
    shutil.copytree(tmp_path / "first", tmp_path / "same")
    (tmp_path / "none").mkdir()

    def outcomes(second):
        homes = [tmp_path / "first", tmp_path / second]
        return two_ranks.run(_serving_with_a_lora, checkpoint("stable_diffusion"), homes, cfg=2)

    assert outcomes("same") == ["served"] * 2
    for message in (*outcomes("other"), *outcomes("none")):
        assert "Ranks 0 and 1 do not have the same LoRA at 'a.safetensors'" in message


def test_a_request_that_is_not_data_is_refused_before_any_other_rank_hears_of_it():
    lockstep = Lockstep(ranks := Mesh(), Mock(), patience=1)
    member = BatchMember(Request(seed=0, options={"callback_on_step_end": print}), Mock(), None, 1)
    with pytest.raises(InputError, match="cannot be sent to the other ranks"):
        lockstep.serve(Batch([member], Cores()))
    assert (ranks.control.calls, lockstep.cause_of_death) == (0, None)


def workers():
    living = [child for child in psutil.Process().children() if not is_gone(child.pid)]
    return {child.pid for child in living if os.getsid(child.pid) == child.pid}


def pixels(result):
    return np.asarray(result.images[0], float)


def test_a_replica_of_ranks_batches_cancels_and_outlives_a_dead_or_frozen_rank(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder, steps = checkpoint("stable_diffusion"), {"num_inference_steps": 3}
    with Omni(folder) as alone:
        expected = [pixels(alone.generate("a", seed=seed, **steps)[0]) for seed in range(3)]

    def is_right(seed):
        return abs(pixels(omni.generate("a", seed=seed, **steps)[0]) - expected[seed]).max() <= 1

    others = workers()
    with Omni(folder, cfg_parallel_size=2, heartbeat_timeout=10) as omni:
        effective = omni.status()["stages"][0]["effective"]
        assert effective["parallel_config"] == {"cfg_parallel_size": 2}
        sockets = [c for pid in workers() - others for c in psutil.Process(pid).net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        with ThreadPoolExecutor(3) as threads:
            assert all(threads.map(is_right, range(3)))
        stream = omni.stream("a", num_inference_steps=900)
        next(stream)
        stream.close()
        with pytest.raises(InputError, match="guidance_rescale"):
            omni.generate("a", guidance_rescale="much", **steps)
        assert is_right(0)
        assert replicas(omni)[0]["restarts"] == 0

        for how, said in ((signal.SIGKILL, "rank"), (signal.SIGSTOP, "no heartbeat")):
            ranks = workers() - others
            (second,) = ranks - {replicas(omni)[0]["pid"]}
            stream = omni.stream("a", num_inference_steps=900)
            next(stream)
            os.kill(second, how)
            with pytest.raises(OmniError, match=f"Stage 0 .* failed: .*{said}"):
                list(stream)
            eventually(lambda ranks=ranks: all(map(is_gone, ranks)))
            assert is_right(1)
        assert len(list(tmp_path.glob("omni-ranks-*"))) == 1
    assert workers() == others
    assert not list(tmp_path.glob("omni-ranks-*"))


def test_the_command_line_runs_ranks_and_a_refusal_is_bad_input(checkpoint, tmp_path):
    flags = "--steps", 2, "--seed", 0, "--cfg-parallel-size", 2, "-o", "a.png"
    done = command(
        "generate", checkpoint("stable_diffusion"), "--prompt", "a", *flags, cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (0, "a.png\n"), done.stderr
    with Omni(checkpoint("stable_diffusion")) as alone:
        expected = pixels(alone.generate("a", seed=0, num_inference_steps=2)[0])
    assert abs(np.asarray(Image.open(tmp_path / "a.png"), float) - expected).max() <= 1
    done = command("generate", checkpoint("ddpm"), *flags, cwd=tmp_path)
    assert done.returncode == 2
    assert "cfg_parallel_size" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_flag_joins_the_files_degrees(here):
    stage = one(
        "parallel_config: {cfg_parallel_size: 2, ulysses_degree: 4}", "diffusion", ulysses_degree=2
    )
    assert stage.parallel == Parallel(ulysses=2, cfg=2)
    assert stage.values["parallel_config"] == {"cfg_parallel_size": 2, "ulysses_degree": 2}
    assert not stage.in_process
    assert one("pipeline_parallel_size: 3", "diffusion").parallel == Parallel(pipeline=3)
    assert one("parallel_config: {sequence_parallel_size: 2}", "diffusion").parallel.ulysses == 2
    text, picture = resolved(
        "stages: [{stage_id: 0, model: text}, {stage_id: 1, model: diffusion}]", ulysses_degree=2
    ).stages
    assert (text.parallel.size, picture.parallel.size) == (1, 2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("cfg_parallel_size: 3", "guidance has two branches"),
        ("parallel_config: {ring_degree: 2}", "ring_degree.*Use `ulysses_degree`"),
        ("parallel_config: {data_parallel_size: 2}", "Use `num_replicas`"),
        ("parallel_config: {use_hsdp: true}", "use_hsdp"),
        ("parallel_config: {ulysses_degree: 2, sequence_parallel_size: 4}", "disagree"),
        ("parallel_config: {ulysses_degree: 2, vae_patch_parallel_size: 3}", "divides"),
        ("ulysses_degree: 128", "may have 64 ranks"),
        ("pipeline_parallel_size: two", "pipeline_parallel_size"),
        ("distributed_executor_backend: uni\nulysses_degree: 2", "needs one of its own"),
        ("devices: 0\nulysses_degree: 2", "lists 1"),
    ],
)
def test_refused_degrees(here, keys, message):
    text = "stages:\n- stage_id: 0\n" + textwrap.indent(keys, "  ")
    with pytest.raises(InputError, match=f"a.yaml:3: .*{message}"):
        refuse_unrunnable(resolved(text, "diffusion"))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, ["4", "5"]),
        ({"HIP_VISIBLE_DEVICES": "6,7", "CUDA_VISIBLE_DEVICES": "4,5"}, ["6", "7"]),
        # ROCR's list filters first, and the others index what it leaves.
        ({"ROCR_VISIBLE_DEVICES": "4,5"}, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "CUDA_VISIBLE_DEVICES": "2,1"}, ["2", "1"]),
    ],
)
def test_rocm_workers_get_the_devices_that_the_user_left_visible(
    here, monkeypatch, variables, expected
):
    """Placement code only: no AMD GPU reads these variables here."""
    for vendor in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    places, _ = place_workers(
        [one("num_replicas: 2", "diffusion", on="rocm")], backends()["rocm"], 8
    )
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        assert [worker.environment[name] for worker in places.values()] == expected
    assert not any("ROCR_VISIBLE_DEVICES" in worker.environment for worker in places.values())


def test_each_rank_has_a_device_or_cores_of_its_own(here, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stage = one("num_replicas: 2\ndevices: 3,2,1,0\nulysses_degree: 2", "diffusion")
    places, _ = place_workers([stage], backends()["cuda"], 8)
    assert [worker.environment["CUDA_VISIBLE_DEVICES"] for worker in places.values()] == list(
        "3210"
    )
    places, _ = place_workers(
        [one("devices: 0,1\nulysses_degree: 2", "diffusion", on="cpu")], REFERENCE, 2
    )
    assert [worker.cores for worker in places.values()] == [(core,) for core in visible_cores()[:2]]
