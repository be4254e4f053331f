"""A real Ray cluster on loopback, and a stand-in accelerator for it."""

import os
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest

HAS_STAND_IN = "TEST_HAS_STAND_IN"
_forever = ExitStack()


def assert_only_loopback():
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert up == ["lo"], "Ray is only started where it can reach nothing else. Run ci/ray."


class Nodes:
    def __init__(self, cluster, environment):
        self._cluster, self._environment = cluster, environment
        self.head = self.add(num_gpus=1, include_dashboard=False, _system_config=_QUICK_TO_NOTICE)
        self.address = cluster.address

    def add(self, environment=(), **options):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (self._environment | dict(environment)).items():
                patch.setenv(name, value)
            return self._cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1", **options)

    def add_second(self):
        """Ray counts two NPUs on it. They are its 5 and 7, as a container might see them."""
        environment = {HAS_STAND_IN: "1", "ASCEND_RT_VISIBLE_DEVICES": "5,7"}
        self.second = self.add(environment, resources={"NPU": 2})

    def kill(self, node):
        self._cluster.remove_node(node, allow_graceful=False)


_QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two nodes of two cores each. This process is on the head, and its children find it."""
    assert_only_loopback()
    from huggingface_hub.constants import HF_HOME

    # Without this file, Ray asks the clouds' metadata services where it runs.
    ((home := tmp_path_factory.mktemp("home")) / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray
        from ray.cluster_utils import Cluster

        ray_cluster = Cluster()
        try:
            nodes = Nodes(
                ray_cluster, {"RAY_enable_worker_prestart": "0", "RAY_worker_niceness": "0"}
            )
            ray.init(nodes.address, log_to_driver=False)
            nodes.add_second()
            patch.setenv("RAY_ADDRESS", nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            ray_cluster.shutdown()


def stored():
    """Bytes, in every node's object store."""
    import ray

    name = "object_store_memory"
    return ray.cluster_resources()[name] - ray.available_resources()[name]


def reserved():
    from ray.util import placement_group_table

    return [group for group in placement_group_table().values() if group["state"] != "REMOVED"]


def __getattr__(name):
    """BACKEND is omni-npu's record, with its stand-in for a platform. It is not hardware."""
    if name != "BACKEND":
        raise AttributeError(name)
    from omni_core.plugin import Finding
    from omni_npu import BACKEND

    def factory():
        from support.stand_ins import on_host_tensors
        from support.vendors import ROOT, stand_in_of

        stand_in = stand_in_of(ROOT / "packages/omni-npu/tests/any.py")["stand_in"]
        with on_host_tensors():
            return _forever.enter_context(stand_in())

    def probe(host):
        return Finding(present=HAS_STAND_IN in os.environ, reason="a test says so")

    return replace(BACKEND, name="npu-stand-in", probe=probe, factory=factory)
