"""What only Ray does, on a real cluster of two nodes. The second platform is a stand-in."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from omni_core import Omni
from omni_core.api import InputError, OmniError, Request
from omni_core.cli import main
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.parallel import Parallel
from omni_core.media.audio_writer import write_audio
from omni_core.mesh.serialization import decode, encode
from omni_core.plugin.choice import record_of
from omni_core.runtime.executors.cluster import connection
from omni_core.runtime.executors.cluster.attachments import (
    with_attachments_saved,
    with_files_attached,
)
from omni_core.runtime.replay import RetryBuffer
from support import forget_platforms, python
from support import omni as command
from support.cluster import HAS_STAND_IN, assert_only_loopback, reserved, stored
from support.runtime import RAY, eventually, extras, is_gone, replicas, said, say
from support.speech import heard, spoken, words

ray_test = pytest.mark.ray
STAND_IN = {"platform": "npu-stand-in"}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (info := tmp_path / "more/stand_in-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[omni.backends]\nnpu-stand-in = support.cluster:BACKEND"
    )
    monkeypatch.syspath_prepend(info.parent)
    forget_platforms()
    yield
    forget_platforms()


def effective(omni, key):
    return [stage["effective"][key] for stage in omni.status()["stages"]]


def nodes(omni, stage):
    return [replica["node"] and replica["node"]["id"] for replica in replicas(omni, stage)]


def test_ray_is_imported_only_when_used_and_the_error_names_the_extra(deploy_file, monkeypatch):
    source = "import sys, omni_core.runtime.omni, omni_core.cli.plan; print('ray' in sys.modules)"
    assert python(source) == "False\n"
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"Install `omni-core\[ray\]`"):
        Omni(deploy=deploy_file(RAY))


def test_joining_ends_if_what_listens_there_is_not_ray(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(connection, "_JOIN_SECONDS", 0)
    monkeypatch.setattr(connection, "_connect", lambda *_: over.wait(60))
    with pytest.raises(OmniError, match="not its dashboard's"):
        connection._OurConnection("127.0.0.1:8265")
    over.set()


def test_reserved_devices_are_numbered_in_ascending_order_however_ray_lists_them(monkeypatch):
    context = SimpleNamespace(get_accelerator_ids=lambda: {"NPU": ["7", "10", "2"]})
    monkeypatch.setattr("ray.get_runtime_context", lambda: context)
    from omni_core.runtime.executors.cluster.reservation import _device_names

    assert _device_names("NPU") == ["2", "7", "10"]


def test_a_stage_on_a_platform_of_its_own_has_a_local_worker(start):
    omni = start({"platform": "reference"}, extras(mark="a"))
    assert say(omni, "x") == ["xa"]
    assert [stage["platform"] for stage in omni.status()["stages"]] == ["reference", "cpu"]
    assert effective(omni, "platform") == ["ReferencePlatform", "CpuPlatform"]
    assert [replicas(omni, n)[0]["pid"] == os.getpid() for n in (0, 1)] == [False, True]


def test_a_chunk_that_a_lost_replica_was_waiting_for_reaches_the_next():
    waiting, arrived = threading.Event(), threading.Event()

    def upstream():
        yield "a"
        waiting.set()
        arrived.wait()
        yield from "bc"

    replay = RetryBuffer(upstream())
    lost = replay.begin()
    assert next(lost) == "a"
    with ThreadPoolExecutor(1) as threads:
        late = threads.submit(next, lost)
        waiting.wait()
        assert replay.is_possible
        new = replay.begin()
        assert next(new) == "a"
        arrived.set()
    assert (late.result(), list(new), replay.is_possible) == ("b", ["b", "c"], False)


def test_files_among_the_options_go_along_and_on_to_other_ranks(tmp_path):
    (file := tmp_path / "a.png").write_text("a")
    options = {"references": [str(file)], "messages": [{"image": file}], "ref_text": str(file)}
    request = Request(seed=0, input=file, options=options | {"pose_video": str(file)})
    sent = with_files_attached(request, StageConfig(parallel=Parallel(cfg=2)), is_on_this_node=True)
    file.unlink()
    with with_attachments_saved(sent) as first:
        told = encode(first)
    other = decode(*told)  # The first rank's files are gone, as if on another node.
    names = other.input, *other.options["references"], other.options["messages"][0]["image"]
    paths = list(map(Path, [*names, other.options["pose_video"]]))
    assert [path.read_text() for path in paths] == ["a"] * 4
    assert other.options["ref_text"] == str(file)
    del other, names
    assert not any(path.parent.exists() for path in paths)


@ray_test
def test_stages_get_the_clusters_devices_from_a_driver_that_has_none(
    cluster, stand_in, deploy_file, caplog
):
    assert HAS_STAND_IN not in os.environ
    stages = {"platform": "cpu"}, {"devices": "1,0"}, {"devices": 1, "env": {"GREETING": "$HOME"}}
    with Omni(deploy=deploy_file(*stages), ray_address=cluster.address, **STAND_IN) as omni:
        assert say(omni, "x 2:warn=odd") == ["x", "done"]
        platforms = [stage["platform"] for stage in omni.status()["stages"]]
        assert platforms == ["cpu", "npu-stand-in", "npu-stand-in"]
        assert effective(omni, "platform") == ["CpuPlatform", "StandIn", "StandIn"]
        assert effective(omni, "ASCEND_RT_VISIBLE_DEVICES")[1:] == ["7,5", "7"]
        assert effective(omni, "GREETING")[2] == "$HOME"
        assert nodes(omni, 1) == nodes(omni, 2) == [cluster.second.node_id]
        assert [{"NPU": 2}] in [list(group["bundles"].values()) for group in reserved()]
        eventually(lambda: "It is odd." in caplog.text)
        say(omni, "2:warn=late")
    assert "It is late." in caplog.text
    eventually(lambda: not reserved())
    with pytest.raises(OmniError, match=r"'npu-stand-in' .* is not usable"):
        Omni(deploy=deploy_file(RAY, {}), **STAND_IN)


@ray_test
def test_a_placement_that_cannot_be_met_says_what_is_missing(
    cluster, stand_in, deploy_file, monkeypatch, capsys
):
    import ray

    for stage, message in (
        ({"num_replicas": 3, **STAND_IN}, "need 3 NPU, and the Ray cluster has 2"),
        ({"devices": "0,1,2"}, "Stage 0 needs 3 CPU for 'cpu' on one node, and the largest has 2"),
        # Ray counts a GPU on the head, but the backend's own probe finds none of its make.
        ({"platform": "rocm"}, r"needs a Ray node that runs 'rocm', and none does \(127.0.0.1: "),
    ):
        with pytest.raises(OmniError, match=message):
            Omni(deploy=deploy_file(stage | RAY))
    assert main(["plan", str(deploy_file(stage)), "--json", "--ray-address", cluster.address]) == 2
    plan = json.loads(capsys.readouterr().out)
    assert (plan["stages"][0]["platform"], len(plan["cannot_run"])) == ("rocm", 1)

    monkeypatch.setattr("omni_core.runtime.executors.cluster.reservation.WAIT_SECONDS", 1)
    others = ray.util.placement_group([{"NPU": 2}])
    assert others.wait(60)
    with pytest.raises(OmniError, match=r"waited 1 s for 1 NPU .* Stop other jobs"):
        Omni(deploy=deploy_file(STAND_IN | RAY))
    ray.util.remove_placement_group(others)
    eventually(lambda: not reserved())
    with pytest.raises(InputError, match="This process is connected to the Ray at"):
        Omni(deploy=deploy_file({}), ray_address="local")


@ray_test
def test_a_group_that_waits_for_devices_holds_up_no_other(cluster, stand_in, monkeypatch):
    import ray

    from omni_core.runtime.executors.cluster.reservation import Reservations

    monkeypatch.setattr("omni_core.runtime.executors.cluster.reservation.WAIT_SECONDS", 120)
    stage = StageConfig(replicas=((0,), (1,)), **STAND_IN)
    reservations = Reservations([stage], {stage.platform: record_of(stage.platform)}, {})
    with ThreadPoolExecutor(1) as threads, closing(reservations):
        first, waiting = reservations.place_actor((0, 0, 0), stage, bool), threading.Event()
        others = ray.util.placement_group([{"NPU": 1}])
        assert others.wait(60)
        second = threads.submit(reservations.place_actor, (0, 1, 0), stage, waiting.set)
        assert waiting.wait(120)
        reservations.place_actor((0, 0, 0), stage, bool)
        ray.util.remove_placement_group(others)
        shown = {one.environment["ASCEND_RT_VISIBLE_DEVICES"] for one in (first, second.result())}
        assert shown == {"5", "7"}


@ray_test
def test_a_request_that_has_sent_nothing_is_retried_once_with_all_of_its_input(
    cluster, start, tmp_path
):
    omni = start({}, {**RAY, **extras(holds=True)})
    assert say(omni, f"x y 1:once={tmp_path}/died z") == ["x", "y", "done", "z"]
    assert said(1) == ["x", "y", "x", "y", "done", "z"]
    assert replicas(omni, 1)[0]["restarts"] == 1
    with pytest.raises(OmniError, match=r"Stage 1 .* its Ray actor .* was lost .* Try the request"):
        omni.generate("poison 1:exit")
    assert said(1).count("poison") == 2
    omni.close()

    # A connector's `get` is called once for a ticket.
    known = {"files": {"name": "Files", "extra": {"folder": str(tmp_path)}}}
    omni = start({}, {**RAY, "input_connectors": {"from_stage_0": "files"}}, connectors=known)
    with pytest.raises(OmniError, match="was lost"):
        omni.generate(f"1:once={tmp_path}/again")


@ray_test
def test_tensors_and_files_cross_nodes_and_nothing_stays_in_the_store(
    cluster, stand_in, start, tmp_path, monkeypatch
):
    from omni_core.runtime.executors.cluster import executor, wire

    fetched, unpack = [], wire.unpack
    monkeypatch.setattr(
        executor,
        "unpack",
        lambda packed, *rest: unpack(fetched.append(type(packed)) or packed, *rest),
    )
    omni = start({"kind": "tensors"}, {"kind": "sums", **STAND_IN}, max_queued_chunks=4, **RAY)
    assert nodes(omni, 0) + nodes(omni, 1) == [cluster.head.node_id, cluster.second.node_id]
    assert say(omni, "x", repeat=20) == [str(number + 1) for number in range(20)]
    assert bytes in fetched
    assert wire.StoredValue not in fetched, "the driver read a tensor"
    gc.disable()  # Nothing may wait for a collection.
    try:
        stream = omni.stream("x", repeat=10_000)
        next(stream)
        eventually(stored)
        stream.close()
        eventually(lambda: not stored())
    finally:
        gc.enable()
    omni.close()

    omni = start({"kind": "reads", **STAND_IN, **RAY})
    monkeypatch.chdir(tmp_path)
    Path("long.txt").write_text("hello".ljust(2**20))
    Path("empty.txt").touch()
    text, folder = say(omni, None, input="long.txt")
    assert (text, Path(folder).name[:11], Path(folder).exists()) == ("hello", "omni-input-", False)
    with pytest.raises(InputError, match=r"^empty.txt is empty"):
        omni.generate(input=Path("empty.txt"))
    with pytest.raises(InputError, match="cannot be sent"), Path("long.txt").open() as file:
        omni.generate(input=file)


@ray_test
def test_two_ranks_on_two_nodes_give_one_ranks_picture(cluster, checkpoint, tmp_path):
    folder, options = checkpoint("stable_diffusion"), {"num_inference_steps": 3, "seed": 0}
    with Omni(folder) as alone:
        alone.generate("a", **options)[0].images[0].save(first := tmp_path / "first.png")
        expected = np.asarray(alone.generate("a", input=first, **options)[0].images[0], float)
    # Two cores each, so neither node holds both.
    with Omni(folder, cfg_parallel_size=2, devices="0,1,2,3", **RAY) as omni:
        assert effective(omni, "parallel_config") == [{"cfg_parallel_size": 2}]
        (group,) = reserved()
        assert (group["strategy"], len(set(group["bundles_to_node_id"].values()))) == ("PACK", 2)
        stream = omni.stream("a", num_inference_steps=900)
        next(stream)
        stream.close()
        assert replicas(omni)[0]["restarts"] == 0
        # It has sent only progress, so it starts again on new ranks.
        stream = omni.stream("a", **options | {"num_inference_steps": 200})
        next(stream)
        os.kill(omni._runtime.supervisors[0].executor.ranks[1].pid, signal.SIGKILL)
        assert hasattr(list(stream)[-1], "image")
        assert replicas(omni)[0]["restarts"] == 1
        picture = omni.generate("a", input=first, **options)[0].images[0]
        assert abs(np.asarray(picture, float) - expected).max() <= 1


@ray_test
def test_voice_chat_outlives_a_node_that_is_killed_under_load(cluster, tmp_path):
    write_audio(spoken("What is the capital of France?"), question := tmp_path / "q.wav")
    outcomes, done = [], threading.Event()

    def ask():
        return omni.generate(input=question, max_tokens=10, temperature=0)[0]

    def client():
        while not done.is_set():
            try:
                outcomes.append(ask())
            except OmniError as error:
                outcomes.append(error)

    def all_are_on(*ids):
        return all(sorted(map(str, nodes(omni, stage))) == sorted(ids) for stage in range(3))

    with Omni("voice-chat", num_replicas=2, platform="cpu", breaker_failures=1, **RAY) as omni:
        assert all_are_on(cluster.head.node_id, cluster.second.node_id)
        expected = ask()
        assert "paris" in words(heard(expected.audio))
        with ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(client) for _ in range(4)]
            try:
                eventually(lambda: len(outcomes) >= 2)
                cluster.kill(cluster.second)
                before = len(outcomes)
                eventually(lambda: len(outcomes) >= before + 8)
            finally:
                done.set()
        assert not any(client.exception() for client in clients)
        eventually(lambda: all_are_on(cluster.head.node_id, cluster.head.node_id))
        cluster.add_second()
        outcomes += [ask(), ask()]
        assert omni.status()["healthy"]
    failures = [str(outcome) for outcome in outcomes if isinstance(outcome, OmniError)]
    assert len(failures) <= 4, "only those that were running may fail"
    assert all("was lost" in failure and "Try" in failure for failure in failures), failures
    answers = [outcome for outcome in outcomes if not isinstance(outcome, OmniError)]
    assert {(answer.transcript, answer.text) for answer in answers} == {
        (expected.transcript, expected.text)
    }
    assert all(answer.audio.waveform.size for answer in answers)


PRIVATE = """
import os, sys, threading
from omni_core import Omni
made = []
opener = threading.Thread(target=lambda: made.append(Omni(deploy=sys.argv[1])))
opener.start(), opener.join()
print(made[0].generate("first")[0].text, flush=True)
input()
made.pop().close()
print(sys.modules["ray"].is_initialized(), flush=True)
input()
omni = Omni(deploy=sys.argv[1])
print(omni.status()["stages"][0]["effective"]["HOME"] == os.environ["HOME"], flush=True)
input()
"""


@ray_test
def test_a_private_ray_stays_on_loopback_and_ends_with_its_owner(deploy_file, tmp_path):
    assert_only_loopback()
    environment = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen(
        [sys.executable, "-c", PRIVATE, deploy_file(RAY)], env=environment, **pipes
    ) as owner:

        def answer():
            print(file=owner.stdin, flush=True)
            return owner.stdout.readline().strip()

        try:
            assert owner.stdout.readline().strip() == "first"
            family = owner.children(recursive=True)
            living = [process for process in (owner, *family) if not is_gone(process.pid)]
            bound = {socket.laddr.ip for process in living for socket in process.net_connections()}
            assert {address.removeprefix("::ffff:") for address in bound} == {"127.0.0.1"}
            (store,) = (process for process in living if process.name() == "gcs_server")
            home = Path(store.environ()["HOME"])  # Ray asks no metadata service if it has this.
            assert (home / "ray_bootstrap_config.yaml").is_file()
            assert answer() == "False"
            eventually(lambda: all(is_gone(process.pid) for process in family))
            assert not home.exists()
            assert answer() == "True"
            family = owner.children(recursive=True)
        finally:
            owner.kill()
    eventually(lambda: all(is_gone(process.pid) for process in family))


PROBED = """
import os, signal, sys, time
from omni_core.cli import main
os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # As omni does, when it imports Ray itself.
from omni_core.runtime.executors.cluster import nodes
driver = os.getpid()
def probe(*arguments):
    os.kill(driver, signal.SIGTERM)
    time.sleep(60)
nodes._probe = probe
sys.exit(main())
"""


@ray_test
def test_sigterm_while_the_nodes_are_probed_ends_cleanly(cluster, deploy_file):
    arguments = "plan", deploy_file({}), "--ray-address", cluster.address
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", PROBED, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert "Traceback" not in done.stderr
    assert "SIGTERM" not in done.stderr


@ray_test
def test_the_command_joins_a_cluster_and_leaves_it_running(cluster, deploy_file):
    def generate(address):
        path = os.pathsep.join(sys.path)
        flags = "--prompt", "0:pid", "--ray-address", address
        return command("generate", deploy_file({}), *flags, PYTHONPATH=path)

    done = generate(cluster.address)
    assert (done.returncode, done.stdout.strip().isdecimal()) == (0, True), done.stderr
    assert "on cpu (Ray)" in done.stderr
    eventually(lambda: is_gone(int(done.stdout)) and not reserved())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        done = generate(f"127.0.0.1:{silent.getsockname()[1]}")
    assert (done.returncode, "No Ray answers at" in done.stderr) == (1, True)


UNDER_UV = """
import sys
from omni_core import Omni
with Omni(deploy=sys.argv[1], ray_address=sys.argv[2]):
    print(sys.modules["ray"].get_runtime_context().runtime_env.get("working_dir"))
"""


@ray_test
def test_under_uv_run_the_current_folder_is_not_uploaded(cluster, deploy_file, tmp_path):
    uv_run = [Path(__file__).parents[3] / "ci/uv", "run", "--no-project", "--offline"]
    done = subprocess.run(
        [*uv_run, sys.executable, "-c", UNDER_UV, deploy_file({}), cluster.address],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "None\n"), done.stderr
